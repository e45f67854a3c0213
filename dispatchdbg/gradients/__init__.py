"""Judging the gradient that a custom backward returned, the same way for the replay and the shadow."""
