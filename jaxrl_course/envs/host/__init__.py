"""Simulators that are not written in JAX, stepped on the host for a compiled program."""
