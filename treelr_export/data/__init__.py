"""Frames and tables, in and out."""
