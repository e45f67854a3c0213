"""The places where torch tells the core of an event. `table.py` lists the functions that they replace."""
