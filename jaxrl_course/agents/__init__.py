"""Deep learning methods, one to a file."""
