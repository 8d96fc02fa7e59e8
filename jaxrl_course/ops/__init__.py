"""Small array functions, shared by every method."""
