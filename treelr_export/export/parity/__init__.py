"""Proof that a graph agrees with the Python model: rows at its edges, the comparison, and the report."""
