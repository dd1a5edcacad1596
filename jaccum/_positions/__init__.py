"""The axes along which `trim` cuts, and what the cut does to a program."""
