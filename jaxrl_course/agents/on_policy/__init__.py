"""Policy-gradient methods, which learn from what the present policy did."""
