"""What adds, drops, divides and resets."""
