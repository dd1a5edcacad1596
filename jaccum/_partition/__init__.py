"""Finding what treats the entries of an axis by themselves, and running it on fewer.

`graph` lays a program out, `layouts` has a rule for each primitive, and `proof` applies
them. `stages` says which loop runs each operation, and `replay` runs it on a
microbatch. The axis is whichever one the inputs are labelled with, and its entries are
called rows.
"""
