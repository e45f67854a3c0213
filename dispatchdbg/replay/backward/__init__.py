"""Checking custom backwards against their forwards, and confirming that a changed saved tensor matters."""
