"""Rows instead of tables."""
