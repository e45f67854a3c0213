"""The process that outlives a crash, and that reports findings while the program runs."""
