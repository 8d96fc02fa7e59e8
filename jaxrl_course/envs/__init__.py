"""Tasks: pure functions of a state, an action and a key."""
