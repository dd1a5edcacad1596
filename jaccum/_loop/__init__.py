"""The loop over microbatches: schedule, differentiate, add, reduce."""
