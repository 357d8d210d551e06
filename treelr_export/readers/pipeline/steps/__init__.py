"""The steps that come before trees or a head, each read as a function of single input columns."""
