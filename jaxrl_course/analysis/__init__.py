"""What is done with results: statistics, exact planning, estimates from logs, and pictures."""
