"""Checking each replayed op against its reference and against its recorded digests."""
