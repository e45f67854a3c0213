"""The native front end: a C++ kernel in the dispatcher (csrc/), its build, and the Python that it calls back."""
