"""Recording a program. docs/architecture.md shows who owns whom."""
