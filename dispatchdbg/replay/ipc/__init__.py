"""The worker process as the parent sees it, and the messages between the two. Needs no torch."""
