"""Bandits, exact planning, and learning with tables or tiles."""
