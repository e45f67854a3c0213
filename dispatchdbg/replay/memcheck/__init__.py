"""Finding out-of-bounds reads and writes, by running each op with its tensors next to guard pages."""
