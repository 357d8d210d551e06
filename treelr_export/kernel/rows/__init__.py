"""What the kernel does to a block of rows before and after the trees: category look-ups, terms, and any link.

- `row_format` defines the row tables, `row_packing` writes them, and `row_checks` checks them.
- `passes` has the loops over a block that the rest is made of.
- `reading` reads a caller's column in place, and `lookup` finds its categories. `spellings` notices a value that may
  be another spelling of a category, for Python to decide.
- `terms` runs those for each column, fills the trees' matrix and adds up the terms. `link_steps` applies a link.
"""
