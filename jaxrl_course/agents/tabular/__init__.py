"""Bandits, and learning with tables or tiles."""
