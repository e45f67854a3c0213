"""Running one op of a trace by itself, as recorded or changed. `client` is the parent's side; `bench` the worker's."""
