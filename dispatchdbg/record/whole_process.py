"""Whether `dispatchdbg run -- COMMAND` records this whole process, so that the program cannot start a recording too."""

is_recorded = False
