"""One training step, and the microbatch size that fits it."""
