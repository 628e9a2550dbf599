"""Which examples each step has, and their random draws. It is all arithmetic: no I/O, and no torch."""
