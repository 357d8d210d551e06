"""Online learning: a correction to a frozen model's head, learned one row at a time (He et al. 2014)."""
