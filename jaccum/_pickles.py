"""The names under which pickles find jaccum's classes.

A pickle stores the module and the name of each class. New ones name `jaccum` itself, so
files can move: public classes through their metaclass, and private ones through the
names below. Older ones name private modules, which live on as aliases.
"""

import sys
import types

from jaccum._core.accumulator import AccumulatorState
from jaccum._core.loss import Loss, LossSum
from jaccum._core.rules import Largest, ReduceOp
from jaccum._optimizer.lazy import LazyState
from jaccum._optimizer.state import WindowState
from jaccum._rows.buffer import build as row_buffer
from jaccum._rows.slices import IndexedSlices

_NAMES = {
    "_Largest": Largest,
    "_LazyState": LazyState,
    "_LossSum": LossSum,
    "_row_buffer": row_buffer,
}
_OLD_MODULES = {
    "_accumulator": {"AccumulatorState": AccumulatorState},
    "_lazy": {"LazyState": LazyState},
    "_loss": {"Loss": Loss},
    "_reduction": {"ReduceOp": ReduceOp},
    "_sparse": {},
    "_sparse.buffer": {"_build": row_buffer},
    "_sparse.slices": {"IndexedSlices": IndexedSlices},
    "_window": {"WindowState": WindowState},
}


def register() -> None:
    for name, stored in _NAMES.items():
        stored.__module__, stored.__qualname__ = "jaccum", name
        setattr(sys.modules["jaccum"], name, stored)
    for name, contents in _OLD_MODULES.items():
        alias = sys.modules[f"jaccum.{name}"] = types.ModuleType(f"jaccum.{name}")
        vars(alias).update(contents, __path__=[])
