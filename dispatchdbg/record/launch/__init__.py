"""Recording a script, or each Python process that a command starts."""
