"""Notebook cells as source files. A kernel names a cell's file by a hash, which tells a reader nothing."""

import linecache
import sys


def register(number: int, lines: list[str]) -> str:
    """A name for a cell, under which its lines are found."""
    name = f"In[{number}]"
    linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # with no time, it is never evicted
    return name


def readable_name(file: str) -> str:
    """`In[3]` for a cell, and any other file's own name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(file)
    return register(number, linecache.getlines(file)) if number else file
