"""What takes many experiments: searching settings, and comparing agents over tasks."""
