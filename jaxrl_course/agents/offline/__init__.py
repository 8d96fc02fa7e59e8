"""Methods that learn from fixed data. For these, `steps` counts gradient updates."""
