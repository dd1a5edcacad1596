"""Which rows a loss masks out, so that a microbatch of such rows can add nothing."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaccum._core.loss import is_loss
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
    """

    masks: list[Value]
    zero: set[Value]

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
    """The masks of `counts` and of a `Loss`, if they are proved to hide all of `sums`."""
    partition, loss = passes.reading.partition, passes.reading.values.loss
    reader = Counts(partition.makers)

    def of_weight(x: Value) -> Count | None:
        node = partition.makers.get(x)  # A sum's weight is selected from its count.
        return next(
            filter(None, map(reader.read, [x, *(node.inputs if node else ())])), None
        )

    weights = [of_weight(x.weight) for x in loss.terms] if is_loss(loss) else []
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
    return Masked(masks, zero) if zero.issuperset(sums) else None


def marker(counted: Array | None) -> Output:
    """Stands for the loss of a loop that is given its cotangents, and weighs 0 if empty."""
    weight = (
        jnp.ones((), jnp.float32) if counted is None else counted.astype(jnp.float32)
    )
    is_masked = counted is not None
    found = output("", jnp.zeros((), jnp.float32), weight, "sum")
    return dataclasses.replace(
        found, is_loss=is_masked, may_be_empty=is_masked, vanishes=True
    )
