"""Estimators, heads, online learners and metrics."""
