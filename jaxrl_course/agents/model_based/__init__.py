"""Methods that learn how the task works, and plan in what they have learned."""
