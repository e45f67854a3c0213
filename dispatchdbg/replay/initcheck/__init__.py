"""Finding results that depend on uninitialized memory, by replaying with two fill patterns and comparing."""
