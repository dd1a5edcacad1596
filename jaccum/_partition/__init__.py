"""Proving that part of a program treats each row by itself, and running it on fewer.

`graph` lays the program out, `layouts` has a rule for each primitive, and `proof`
applies them. `replay` runs what was proved on a microbatch, with `regions` for the code
that the caller vouches for.
"""
