"""Compiled regions: capturing their graphs as data, running those again, and judging the results.

The recorder, the shadow and the replay share it. It imports torch's compiler, so they import it only on demand.
"""
