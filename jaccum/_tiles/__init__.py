"""Running an output layer on a few positions at a time, so that no logits are whole.

A *stretch* starts at a product that makes a wide array, and ends where each position's
part is a few numbers. `stretches` finds them, with the proofs in `one_position`, and
`function` makes each a function of one position. `loops` runs that on tiles, and
`rewrite` puts it in the program. `skipping` then leaves out the work that no result
needs.
"""
