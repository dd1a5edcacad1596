"""Many calls, one update: the optax transformations."""
