"""Functions from observations to outputs: Flax modules, and what feeds them."""
