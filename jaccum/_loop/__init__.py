"""One call, many microbatches: `value_and_grad` and `microbatch`, on one fold."""
