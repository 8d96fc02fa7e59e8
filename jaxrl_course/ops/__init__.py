"""Textbook functions: returns, losses and distributions."""
