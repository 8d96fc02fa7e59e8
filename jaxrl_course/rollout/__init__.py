"""The one rollout. `lanes` steps a batch of environments; `stream` and `episodes` schedule it."""
