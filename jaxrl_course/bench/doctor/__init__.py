"""`jaxrl doctor`: whether the engine works on this hardware, and how fast."""
