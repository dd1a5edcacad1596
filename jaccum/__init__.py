"""Gradient accumulation for JAX: an accumulated update equals one big batch's."""

from jaccum import _pickles
from jaccum._api import check, microbatch, value_and_grad
from jaccum._blocking import AccumulatorClosedError, ConditionalAccumulator
from jaccum._call.trim import Trim
from jaccum._core.accumulator import (
    AccumulatorState,
    apply,
    init,
    num_accumulated,
    set_global_step,
    take,
)
from jaccum._core.loss import Loss, get_loss_reduction, reduce_loss, replica_loss
from jaccum._core.rules import ReduceOp
from jaccum._optimizer.api import accumulate
from jaccum._optimizer.lazy import lazy
from jaccum._optimizer.replicas import merge_replicas, split_replicas
from jaccum._optimizer.state import WindowState, from_multi_steps, has_updated
from jaccum._partition.rowwise import rowwise
from jaccum._rows.slices import IndexedSlices, densify
from jaccum._rows.updates import apply_updates
from jaccum._step.fit import fit_microbatch_size
from jaccum._step.train import train_step

__all__ = [
    "AccumulatorClosedError",
    "AccumulatorState",
    "ConditionalAccumulator",
    "IndexedSlices",
    "Loss",
    "ReduceOp",
    "Trim",
    "WindowState",
    "accumulate",
    "apply",
    "apply_updates",
    "check",
    "densify",
    "fit_microbatch_size",
    "from_multi_steps",
    "get_loss_reduction",
    "has_updated",
    "init",
    "lazy",
    "merge_replicas",
    "microbatch",
    "num_accumulated",
    "reduce_loss",
    "replica_loss",
    "rowwise",
    "set_global_step",
    "split_replicas",
    "take",
    "train_step",
    "value_and_grad",
]

_pickles.register()
