"""The public functions with a declared reduction: `fun` runs on each microbatch."""

import functools

import jaccum

value_and_grad = functools.partial(jaccum.value_and_grad, reduction="mean")
train_step = functools.partial(jaccum.train_step, reduction="mean")
microbatch = functools.partial(jaccum.microbatch, out_reduction=None)
