"""One microbatch's forward and backward pass, as two programs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaccum._base import arrays, mapped
from jaccum._base.types import ArrayTree, Fun, Leaf, PyTree, Shaped
from jaccum._microbatch.call import Inputs
from jaccum._microbatch.model import Model
from jaccum._microbatch.outputs import Result
from jaccum._programs import in_place, jaxprs, linearity, lookups
from jaccum._rows.slices import is_slices


class Targets(NamedTuple):
    """What to differentiate, and with respect to what.

    Attributes:
        outputs: The positions of the outputs whose value and weight get cotangents.
        shared: The positions of the shared inputs that get gradients.
        tables: The names of those among them that get `IndexedSlices`.
        rows: The positions of the batch's leaves that get gradients, after those.
    """

    outputs: Sequence[int]
    shared: Sequence[int]
    tables: Mapping[int, str]
    rows: Sequence[int] = ()


class Backward:
    """The derivative of `fun` on a microbatch of one size.

    Attributes:
        result: The types of `fun`'s result.
        grads: The types of the gradients, in the order of the targets.
    """

    def __init__(self, model: Model, size: int, targets: Targets) -> None:
        def seeded(result: Result) -> list[ArrayTree]:
            outputs = result.outputs
            return [(outputs[i].value, outputs[i].weight) for i in targets.outputs]

        def both(run: Fun, inputs: Inputs, cotangents: list[ArrayTree]) -> PyTree:
            def apply(tables: dict[str, Array], dense: ArrayTree) -> PyTree:
                new = dense[0] | {i: tables[k] for i, k in targets.tables.items()}
                shared = [new.get(i, x) for i, x in enumerate(inputs.shared)]
                rows = [dense[1].get(i, x) for i, x in enumerate(inputs.rows)]
                given = inputs._replace(shared=shared, rows=rows)
                result = run(size, given, new.keys())
                return seeded(result), result

            tables = {k: inputs.shared[i] for i, k in targets.tables.items()}
            shared = {
                i: inputs.shared[i] for i in targets.shared if i not in targets.tables
            }
            rows = {i: inputs.rows[i] for i in targets.rows}
            pull_back, result = lookups.vjp(apply, tables, (shared, rows))
            tables, (shared, rows) = pull_back(cotangents)
            shared |= {i: tables[k] for i, k in targets.tables.items()}
            return result, [
                *(shared[i] for i in targets.shared),
                *(rows[i] for i in targets.rows),
            ]

        cotangents = seeded(model.result_types(size))
        whole = model.differentiate(size, both, cotangents)
        self.result, self.grads = whole.types()
        self._seeds = seeded(self.result)
        self._result, self._grads = whole.structure.children()
        late, early = 2 * len(cotangents), self._result.num_leaves
        self._forward, self._backward = jaxprs.split(whole.program, late, early)
        # The compiler decides where the devices of these axes add their gradients.
        mesh = model.view.local_mesh
        self._spread = not model.view.axes and any(
            mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes)
        )

    @property
    def _marks(self) -> list[bool]:
        late = 2 * len(self._seeds)
        return [False] * (len(self._backward.inputs) - late) + [True] * late

    @property
    def is_safe_at_zero(self) -> bool:
        """Whether cotangents of zero make no NaN out of finite activations."""
        return not linearity.divides_by(self._backward, self._marks)

    @property
    def may_inject(self) -> bool:
        """Whether a custom rule may add a gradient that no cotangent has a part in."""
        return linearity.adds_to(self._backward, self._marks)

    def forward(self, inputs: Inputs) -> tuple[Result, list[Leaf]]:
        """Returns `fun`'s result, and what `backward` needs."""
        outputs = jaxprs.run(self._forward, jax.tree.leaves(inputs))
        count = self._result.num_leaves
        return self._result.unflatten(outputs[:count]), outputs[count:]

    def backward(
        self,
        saved: list[Leaf],
        cotangents: list[ArrayTree],
        sums: Mapping[int, Array],
        weight: Array | None,
        sharded: Mapping[int, frozenset[int]] | None = None,
    ) -> list[Leaf]:
        """Gives gradient `i`, or `sums[i] + weight * gradient` if it has a sum."""
        sizes = [2 if is_slices(x) else 1 for x in self.grads]
        at = {i: sum(sizes[:i]) for i in sums}
        outputs = in_place.run(
            self._backward,
            [*saved, *jax.tree.leaves(jax.tree.map(_fit, cotangents, self._seeds))],
            {at[i]: total for i, total in sums.items()},
            weight,
            sharded={at[i]: axes for i, axes in (sharded or {}).items() if i in at},
            reduced=self._spread,
        )
        return self._grads.unflatten(outputs)


def _fit(cotangent: Array, like: Shaped) -> Array:
    """Types a cotangent for its output. One that replicas share gets all of theirs."""
    extra = mapped.varying(cotangent) - mapped.varying(like)
    return arrays.cast_like(mapped.psum(cotangent, tuple(sorted(extra, key=str))), like)
