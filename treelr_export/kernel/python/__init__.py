"""CPython entry points, so that a call costs a C call rather than microseconds of ctypes, and a cell costs no Python.

They read the fields of Python's, NumPy's and Arrow's objects that their C headers expose.

- `binding` has those layouts, and the addresses that the code is given.
- `array_entry` scores a NumPy matrix. `column_entry` scores columns, each read in place.
- `sources` describes such a column to the kernel, and `objects` reads one that holds Python objects.
"""
