"""Which rows a loss masks out, so that a microbatch of such rows can add nothing."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaccum._loop.results import Output, output
from jaccum._lower.passes import Passes
from jaccum._partition import arrange, zeros
from jaccum._partition.counts import Count, Counts
from jaccum._partition.graph import Value


class Masked(NamedTuple):
    """The masks of a loss.

    Attributes:
        masks: Each has rows.
        zero: The values that are zero wherever all of them are.
        is_proved: Whether the loss's sums are among those. If not, they are only left
            out where they are not finite, and so would spoil the whole batch's.
    """

    masks: list[Value]
    zero: set[Value]
    is_proved: bool

    def counts(self, rows: Array, sums: Sequence[Array]) -> Array:
        """Whether a microbatch with these `counted_rows` and `sums` is to be added."""
        finite = [jnp.isfinite(x).all() for x in sums if not self.is_proved]
        return jnp.any(rows) | (jnp.stack(finite).all() if finite else False)

    def counted_rows(self, passes: Passes) -> Array:
        """For each row, whether it has an entry in any of the masks."""
        passes.make(self.masks)
        count = passes.reading.call.num_rows

        def counts(x: Value) -> Array:
            assert x.fact.rows is not None
            mask = arrange.by_row(jnp.asarray(passes.read(x)), x.fact.rows, count)
            return jnp.any(mask != 0, tuple(range(1, mask.ndim)))

        return functools.reduce(operator.or_, map(counts, self.masks))


def find(
    passes: Passes, counts: Sequence[Count], sums: Sequence[Value]
) -> Masked | None:
    """The masks of a `Loss`, and those of `counts` if they hide all of `sums`."""
    partition = passes.reading.partition
    reader = Counts(partition.makers)

    def of_weight(x: Value) -> Count | None:
        node = partition.makers.get(x)  # A sum's weight is selected from its count.
        return next(
            filter(None, map(reader.read, [x, *(node.inputs if node else ())])), None
        )

    weights = [of_weight(x.weight) for x in passes.reading.terms]
    found = dict.fromkeys(x.mask for x in (*counts, *weights) if x)
    masks = [
        x
        for x in found
        if x.fact.rows
        and x.fact.rows.total == partition.total
        and not passes.stages.of(x)
    ]
    if not (masks and sums):
        return None
    zero = zeros.find(list(partition.kinds), masks, reader)
    is_proved = zero.issuperset(sums)
    return Masked(masks, zero, is_proved) if is_proved or any(weights) else None


def marker(masked: Masked | None, counted: Array | None) -> Output:
    """The loss of a loop that is given its cotangents. If empty it weighs 0."""
    one = jnp.ones((), jnp.float32)
    found = output(
        "", 0 * one, one if counted is None else counted.astype(one.dtype), "sum"
    )
    if counted is None:
        return dataclasses.replace(found, vanishes=True)
    # With a total, the loop does not run the model to look for the empty ones first.
    total = None if masked and masked.is_proved else one
    return dataclasses.replace(
        found, is_loss=True, may_be_empty=True, vanishes=True, total=total
    )
