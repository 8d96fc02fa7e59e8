"""From observations to actions: Flax modules, what feeds them, and the policy."""
