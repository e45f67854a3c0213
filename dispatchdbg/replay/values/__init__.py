"""Rebuilding the tensors of one op, by replaying only what they depend on."""
