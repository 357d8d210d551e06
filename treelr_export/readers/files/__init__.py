"""Model files and tables, from disk and to it."""
