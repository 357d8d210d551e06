"""From a fitted model to a verified graph."""
