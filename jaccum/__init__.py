"""Gradient accumulation for JAX: an accumulated update equals one big batch's."""

from jaccum._accumulator import (
    AccumulatorState,
    apply,
    init,
    num_accumulated,
    set_global_step,
    take,
)
from jaccum._blocking import AccumulatorClosedError, ConditionalAccumulator
from jaccum._layout import merge_replicas, split_replicas
from jaccum._lazy import apply_updates, lazy
from jaccum._loss import Loss, get_loss_reduction, reduce_loss, replica_loss
from jaccum._microbatch.api import value_and_grad
from jaccum._optimizer import accumulate
from jaccum._reduction import ReduceOp
from jaccum._sparse.slices import IndexedSlices, densify
from jaccum._window import WindowState, from_multi_steps, has_updated

__all__ = [
    "AccumulatorClosedError",
    "AccumulatorState",
    "ConditionalAccumulator",
    "IndexedSlices",
    "Loss",
    "ReduceOp",
    "WindowState",
    "accumulate",
    "apply",
    "apply_updates",
    "densify",
    "from_multi_steps",
    "get_loss_reduction",
    "has_updated",
    "init",
    "lazy",
    "merge_replicas",
    "num_accumulated",
    "reduce_loss",
    "replica_loss",
    "set_global_step",
    "split_replicas",
    "take",
    "value_and_grad",
]
