"""Faults of a backward pass in which each op is right: in custom functions, saved tensors and recomputations."""
