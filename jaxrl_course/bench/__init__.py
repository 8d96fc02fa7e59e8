"""Benchmarks that need no other library. Each returns a report of plain data."""
