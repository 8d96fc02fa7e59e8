"""Methods for tasks with several agents."""
