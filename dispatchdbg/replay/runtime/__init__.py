"""Rebuilding a trace's tensors and running its ops in the worker. Every check builds on this."""
