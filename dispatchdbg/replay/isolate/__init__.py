"""Running one op of a trace by itself, as recorded or changed."""
