"""Parts that were saved side by side, with no record of how they go together."""
