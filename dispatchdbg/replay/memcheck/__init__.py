"""Stray reads and writes, found by running each op against guard pages.

`search` is the parent's side, and `patrol` the worker's. `fence` moves one call's tensors against the guards.
"""
