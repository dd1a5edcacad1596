"""One microbatch's forward and backward pass, as two programs."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaccum._base import arrays, mapped
from jaccum._base.types import Shaped
from jaccum._call.call import Inputs
from jaccum._jaxpr import flow, jaxprs, linearity, lookups
from jaccum._loop.model import Apply, Model
from jaccum._loop.plan import Shape
from jaccum._loop.results import Result
from jaccum._rows.slices import Gradient

Cotangents = list[tuple[Array, ...]]
"""For each output that is differentiated, those of its value and any weight."""


class Targets(NamedTuple):
    """What to differentiate, and with respect to what.

    Attributes:
        shared: The positions of the shared inputs that get gradients.
        tables: The names of those among them that get `IndexedSlices`.
        maxima: Those among them whose gradients are not summed.
        rows: The positions of the batch's leaves that get gradients, after those.
        outputs: The positions of the outputs to differentiate, if not the loss's terms.
    """

    shared: Sequence[int]
    tables: Mapping[int, str]
    maxima: Collection[int] = ()
    rows: Sequence[int] = ()
    outputs: Sequence[int] | None = None

    @property
    def summed(self) -> set[int]:
        return {*self.shared} - {*self.maxima}

    def also(self, shared: int) -> "Targets":
        return self._replace(shared=[*self.shared, shared])

    def of(self, result: Result) -> Cotangents:
        if result.seeds:
            return [(x.value,) for x in result.seeds]
        chosen, outputs = result.terms, result.outputs
        chosen = chosen if self.outputs is None else [outputs[i] for i in self.outputs]
        return [(x.value, x.weight) for x in chosen]


def _value_and_pullback(
    targets: Targets, shape: Shape, apply: Apply, inputs: Inputs, cotangents: Cotangents
) -> tuple[Result, list[Gradient]]:
    def fun(
        tables: dict[str, Array], dense: tuple[dict[int, Array], dict[int, Array]]
    ) -> tuple[Cotangents, Result]:
        new = dense[0] | {i: tables[k] for i, k in targets.tables.items()}
        shared = [new.get(i, x) for i, x in enumerate(inputs.shared)]
        rows = [dense[1].get(i, x) for i, x in enumerate(inputs.rows)]
        result = apply(shape, inputs._replace(shared=shared, rows=rows), new.keys())
        return targets.of(result), result

    tables = {k: inputs.shared[i] for i, k in targets.tables.items()}
    shared = {i: inputs.shared[i] for i in targets.shared if i not in targets.tables}
    rows = {i: inputs.rows[i] for i in targets.rows}
    pull_back, result = lookups.vjp(fun, tables, (shared, rows))
    found, (shared, rows) = pull_back(cotangents)
    shared = {**shared, **{i: found[k] for i, k in targets.tables.items()}}
    return result, [
        *(shared[i] for i in targets.shared),
        *(rows[i] for i in targets.rows),
    ]


class Backward:
    """The derivative of `fun` on a microbatch of one shape.

    The cotangents depend on the weights that the forward pass gives, so the two passes
    are run one after the other.

    Attributes:
        result: The types of `fun`'s result.
        grads: The types of the gradients, in the order of the targets.
        program: The backward pass, from `arguments` to the gradients' leaves.
        tiles: The loops over tiles in the two passes.
    """

    def __init__(self, model: Model, shape: Shape, targets: Targets) -> None:
        both = functools.partial(_value_and_pullback, targets, shape)
        cotangents = targets.of(model.variants[shape].traced.types())
        variant = model.variants[shape]
        active = [at for at, i in enumerate(variant.positions) if i in targets.shared]
        active += [len(variant.positions) + i for i in targets.rows]
        whole, self.tiles = model.with_tiles(
            shape, active, lambda x: x.differentiate(shape, both, cotangents)
        )
        self.result, self.grads = whole.types()
        self._targets, self._cotangents = targets, targets.of(self.result)
        self._result, self._grads = whole.structure.children()
        late, early = len(jax.tree.leaves(cotangents)), self._result.num_leaves
        self._forward, self.program = jaxprs.split(whole.program, late, early)

    def forward(self, inputs: Inputs) -> tuple[Result, list[Array]]:
        """Returns `fun`'s result, and what the backward pass needs."""
        outputs = jaxprs.run(self._forward, jax.tree.leaves(inputs))
        count = self._result.num_leaves
        return self._result.unflatten(outputs[:count]), outputs[count:]

    def backward(self, saved: list[Array], cotangents: Cotangents) -> list[Gradient]:
        arguments = self.arguments(saved, cotangents)
        return self.gradients(jaxprs.run(self.program, arguments))

    def arguments(self, saved: list[Array], cotangents: Cotangents) -> list[Array]:
        typed = jax.tree.map(_typed_like, cotangents, self._cotangents)
        return [*saved, *jax.tree.leaves(typed)]

    def gradients(self, outputs: list[Array]) -> list[Gradient]:
        return self._grads.unflatten(outputs)

    @functools.cached_property
    def output_positions(self) -> list[int]:
        """Where each gradient's values are, among the program's outputs."""
        numbered = self._grads.unflatten(range(self._grads.num_leaves))
        return [jax.tree.leaves(x)[0] for x in numbered]

    @functools.cached_property
    def labels(self) -> flow.Labels:
        """How the gradients that are summed depend on the cotangents."""
        count = len(jax.tree.leaves(self._cotangents))
        labels = linearity.of_outputs(self.program, count)
        shared, maxima = self._targets.shared, self._targets.maxima
        left_out = {i for i, position in enumerate(shared) if position in maxima}
        positions = enumerate(self.output_positions)
        return flow.union(labels[at] for i, at in positions if i not in left_out)


def _typed_like(cotangent: Array, like: Shaped) -> Array:
    """Types a cotangent for its output. One that replicas share gets all of theirs."""
    # In a map without checks, an operand keeps its type while results lose theirs.
    extra = mapped.checked(tuple(mapped.varying(cotangent) - mapped.varying(like)))
    return arrays.cast_like(mapped.psum(cotangent, tuple(sorted(extra, key=str))), like)
