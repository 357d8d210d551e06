"""Frozen array types, pure passes over them, and the NumPy evaluator that defines what they mean."""
