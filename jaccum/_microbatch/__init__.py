"""`value_and_grad`: one call, many microbatches."""
