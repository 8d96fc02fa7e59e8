"""The host side of training: plans, run folders and results."""
