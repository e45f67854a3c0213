"""Where an event was called from: lines, modules, and the forward op of a backward op."""
