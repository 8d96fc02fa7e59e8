"""Experience: `lanes` steps environments, `stream` and `episodes` schedule it, `replay` keeps it."""
