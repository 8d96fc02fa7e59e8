"""The pictures of `rl.plotting`."""
