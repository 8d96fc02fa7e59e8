"""Agents and tasks by name, with their tuned settings."""
