"""Sorting a call: its options, its arguments and what its function returns."""
