"""`fun` as a program: traced once for each size of microbatch, and then only re-run.

The loop needs it forwards, backwards and without its side effects. All three come from
the one trace, so Python sees no more calls than there are sizes.
"""

import contextlib
import functools
import warnings
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from jaccum._base import arrays
from jaccum._base.types import Axes, Fun, PyTree, Shaped
from jaccum._microbatch import outputs
from jaccum._microbatch.batch import Split
from jaccum._microbatch.call import Call, Inputs
from jaccum._microbatch.outputs import Result
from jaccum._microbatch.views import View
from jaccum._programs import casts, jaxprs
from jaccum._programs.jaxprs import Program


class Traced(NamedTuple):
    """A program, and the structure of its result."""

    program: Program
    structure: PyTree

    def __call__(self, *args: PyTree) -> PyTree:
        return self.structure.unflatten(jaxprs.run(self.program, jax.tree.leaves(args)))

    def types(self) -> PyTree:
        return self.structure.unflatten(map(jaxprs.type_of, self.program.outputs))


class Model:
    """`fun` on one replica's microbatches.

    Attributes:
        inputs: The call's, with the arrays that `fun` closes over among the shared.
    """

    def __init__(
        self, call: Call, split: Split, view: View, uncast: Collection[int] = ()
    ) -> None:
        """Traces `fun`. The casts of the shared inputs in `uncast` stay in the loop."""
        self.call, self.split, self.view = call, split, view
        self.inputs = call.inputs._replace(shared=list(call.inputs.shared))
        self._state = list(map(view.type_of, call.inputs.state))
        self._traced: dict[int, Traced] = {}
        self._closure: dict[int, list[int]] = {}
        first = self._trace(split.size)
        if self._settle_state(first):
            first = self._trace(split.size)
        if split.rest:
            outputs.check_shapes(first, self._trace(split.rest))
        self._casts = self._find_casts(uncast) if split.count > 1 else {}
        if call.shared_keys and (split.count > 1 or view.axes):
            warnings.warn(
                f"{call.shared_keys[0]} is a random key that every microbatch shares, "
                "so all would draw the same numbers. Name its argument in "
                "`key_argnums`. To share it, close over it, or put it in the batch "
                "with a `batch_axes` of None.",
                stacklevel=1,
            )

    def _trace(self, size: int) -> Result:
        call, replaced = self.call, []

        def traced(inputs: Inputs) -> PyTree:
            returned, changes = call.run(inputs)
            leaves = jax.tree.leaves(inputs)
            for name, old, _ in changes:
                replaced.append((name, [x is old for x in leaves].index(True)))
            result = outputs.read(call, returned, size * self.split.shards)
            return result, [new for *_, new in changes]

        types = self._types(size)
        types = types._replace(shared=types.shared[: len(call.inputs.shared)])
        program, structure = self.view.trace(traced, types)
        structure = structure.children()[0]
        count = structure.num_leaves
        for i, (name, position) in enumerate(replaced):
            # Flax's transforms write every array back, changed or not.
            if jaxprs.source(program, count + i) != position:
                _warn_of_change(name)
                break
        closed = {k: x for k, x in program.constants.items() if isinstance(x, Array)}
        self._closure[size] = list(map(self._share, closed.values()))
        program = Program(
            [*closed, *program.inputs],
            program.equations,
            program.outputs[:count],
            {k: x for k, x in program.constants.items() if k not in closed},
        )
        self._traced[size] = Traced(program, structure)
        return self._traced[size].types()

    def _share(self, x: Array) -> int:
        """The position of an array that `fun` closes over, among the shared inputs."""
        shared, start = self.inputs.shared, len(self.call.inputs.shared)
        if not any(x is y for y in shared[start:]):
            shared.append(x)
        return next(i for i in range(start, len(shared)) if shared[i] is x)

    def _settle_state(self, result: Result) -> bool:
        """Gives the state the types that it comes back with. Says if they differ."""

        def key(x: Shaped) -> PyTree:
            return x.dtype, x.manual_axis_type, arrays.sharded_over(x)

        returned: list[Shaped] = result.state
        settled = [
            old.update(
                dtype=new.dtype,
                weak_type=False,
                sharding=jax.typeof(new).sharding,
                manual_axis_type=max(
                    old.manual_axis_type,
                    new.manual_axis_type,
                    key=lambda x: len(x.varying),
                ),
            )
            for old, new in zip(self._state, returned, strict=True)
        ]
        changed = list(map(key, self._state)) != list(map(key, settled))
        self._state = settled if changed else self._state
        return changed

    def _types(self, size: int) -> Inputs:
        """The types of one microbatch's inputs, as the view has them."""
        view, split = self.view, self.split
        rows = [
            view.type_of_rows(
                x, axis, size * split.shards, split.count > 1 and split.shards == 1
            )
            for x, axis in zip(self.inputs.rows, self.call.row_axes, strict=True)
        ]
        shared, keys = (
            list(map(view.type_of, x)) for x in (self.inputs.shared, self.inputs.keys)
        )
        return Inputs(shared, rows, keys, self._state, {})

    def _positions(self, size: int) -> list[int]:
        """For each of the program's leading inputs, its place among the shared."""
        return [*self._closure[size], *range(len(self.call.inputs.shared))]

    def _find_casts(self, uncast: Collection[int]) -> dict[int, set[str]]:
        found: dict[int, set[str]] = {}
        for size, traced in self._traced.items():
            wanted = casts.wanted(traced.program)
            for i, dtypes in zip(self._positions(size), wanted, strict=False):
                on_device = dtypes and arrays.is_on_device(self.inputs.shared[i])
                if on_device and i not in uncast:
                    found.setdefault(i, set()).update(dtypes)
        return found

    def with_casts(self, inputs: Inputs) -> Inputs:
        """Makes the casts that every microbatch would, once."""
        narrow = {
            i: {dtype: inputs.shared[i].astype(dtype) for dtype in sorted(dtypes)}
            for i, dtypes in self._casts.items()
        }
        return inputs._replace(narrow=narrow)

    def apply(self, size: int, inputs: Inputs, varied: Collection[int] = ()) -> Result:
        """Runs `fun`, within `derive`. The shared inputs in `varied` have tangents."""
        program, structure = self._traced[size]
        positions = self._positions(size)
        args = [
            *(inputs.shared[i] for i in positions),
            *inputs.rows,
            *inputs.keys,
            *inputs.state,
        ]
        copies = [
            casts.Copies(inputs.narrow.get(i, {}), i in varied) for i in positions
        ]
        copies += [casts.Copies({})] * (len(args) - len(copies))
        return structure.unflatten(casts.run(program, args, copies))

    def result_types(self, size: int) -> Result:
        """The types of what `apply` returns."""
        return self._traced[size].types()

    def derive(self, size: int, fun: Fun, *types: PyTree) -> Traced:
        """Traces `fun(inputs, ...)` where the model was, for use on one replica."""
        given = self._types(size)
        shared: list[Shaped] = given.shared
        narrow = {
            i: {
                k: shared[i].update(dtype=jnp.dtype(k), weak_type=False) for k in dtypes
            }
            for i, dtypes in self._casts.items()
        }
        return Traced(*self.view.derive(fun, given._replace(narrow=narrow), *types))

    def differentiate(self, size: int, fun: Fun, *types: PyTree) -> Traced:
        """Derives `fun(run, inputs, ...)`, which differentiates a `run` like `apply`.

        A custom derivative's rule may close over the model's own values. Those ended
        with their trace, so such a model is called again.
        """
        replayed = functools.partial(fun, self.apply)
        if not self.call.settings.has_loss:  # A new call hides what it closes over.
            return self.derive(size, replayed, *types)
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            traced = self.derive(size, replayed, *types)
            if not any(
                isinstance(x, Tracer) for x in traced.program.constants.values()
            ):
                return traced

        def call_again(size: int, inputs: Inputs, _: Collection[int]) -> Result:
            returned = self.call.run(inputs)[0]
            return outputs.read(self.call, returned, size * self.split.shards)

        return self.derive(size, functools.partial(fun, call_again), *types)

    @functools.cached_property
    def forward(self) -> dict[int, Traced]:
        """`result = forward[size](inputs)`."""
        return {
            n: self.derive(n, functools.partial(self.apply, n)) for n in self._traced
        }

    @functools.cached_property
    def silent(self) -> dict[int, Traced]:
        """Like `forward`, but for what is run for its side effects alone."""
        return {
            size: Traced(jaxprs.silence(program), structure)
            for size, (program, structure) in self.forward.items()
        }

    @property
    def runs_once(self) -> bool:
        """Whether a pass without side effects could find other weights.

        It would repeat a callback that brings data, and miss a write to a `jax.Ref`.
        """
        if not self.has_effects:
            return False
        program, structure = self._traced[self.split.size]
        weights = [
            x.weight for x in structure.unflatten(range(len(program.outputs))).terms
        ]
        return jaxprs.reads_own_writes(program, weights) or any(
            jaxprs.calls_back(x.program) for x in self.silent.values()
        )

    @property
    def has_effects(self) -> bool:
        return any(jaxprs.has_effects(x.program) for x in self._traced.values())

    @property
    def has_custom_vjp(self) -> bool:
        return any(jaxprs.has_custom_vjp(x.program) for x in self._traced.values())

    def uses_axes(self, axes: Axes) -> bool:
        """Whether `fun` may exchange values over `axes`, so that replicas keep step."""
        return any(jaxprs.uses_axes(x.program, axes) for x in self._traced.values())

    def cast_state(self, state: list[Array]) -> list[Array]:
        """Gives a replica's state the types that the loop carries it in."""
        return arrays.cast_like(state, list(map(self.view.local_type, self._state)))


def _warn_of_change(name: str) -> None:
    warnings.warn(
        f"`fun` changes {name} in place, and the change is lost: dropout would repeat "
        "its mask, and batch statistics would never move. For a Flax NNX model, use "
        "`jaccum.nnx.value_and_grad`. Otherwise pass what changes in `state_argnum`.",
        stacklevel=1,
    )
