"""Differentiating a float16 penalty once a call, and not once a microbatch.

A microbatch's share of a penalty's gradient can underflow where the whole does not. So
the loop only sums the penalty's cotangents, as the gradient of one more parameter, the
*taps*. They are pulled back to the real parameters afterwards.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.types import Total
from jaccum._call.call import Inputs
from jaccum._core import rules
from jaccum._jaxpr import effects, invariants, jaxprs
from jaccum._jaxpr.jaxprs import Program, Variable
from jaccum._loop import fold
from jaccum._loop.backward import Targets
from jaccum._loop.model import Model, Replica, Traced, Variant
from jaccum._loop.plan import Shape


class Penalties(NamedTuple):
    """A model's penalties.

    Attributes:
        model: The model, with the taps as its last shared input.
        taps: Zeros, one for each penalty of each shape of microbatch.
        variants: For each shape, a program that gives its penalties.
        trained: The shared inputs that they are differentiated by.
    """

    model: Model
    taps: Array
    variants: dict[Shape, Variant]
    trained: list[int]

    def add(
        self, sums: dict[int, Total], cotangents: Array, weight: Array, replica: Replica
    ) -> dict[int, Total]:
        """Adds their gradients to the sums of the shared inputs, by position.

        `cotangents` are one replica's share of the whole batch's, times `weight`.
        """
        scale = weight.astype(jnp.float32) / lax.axis_size(replica.axes)
        sums, given = dict(sums), rules.divide(cotangents, scale)
        plan, inputs = replica.plan, replica.inputs
        for shape, variant in self.variants.items():
            count = len(variant.traced.program.outputs)
            own, given = given[:count], given[count:]
            pull_back = functools.partial(_pull_back, variant, self.trained)
            derived = self.model.derive(
                shape, pull_back, self.model.shared[-1].update(shape=(count,))
            )
            part = fold.take(plan, inputs, shape, jnp.zeros((), jnp.int32))
            for i, grad in derived(part, own).items():
                sums[i] = rules.Sum().add(sums[i], grad, scale)
        return sums


def _pull_back(
    variant: Variant, trained: Sequence[int], inputs: Inputs, cotangents: Array
) -> dict[int, Array]:
    def penalties(varied: dict[int, Array]) -> list[Array]:
        shared = [varied.get(i, x) for i, x in enumerate(inputs.shared)]
        arguments = variant.arguments(inputs._replace(shared=shared))
        return jaxprs.run(variant.traced.program, arguments)

    program = variant.traced.program
    read = {x for eqn in program.equations for x in jaxprs.variables(eqn.invars)}
    used = {
        i for i, x in zip(variant.positions, program.inputs, strict=False) if x in read
    }
    values, pull_back = jax.vjp(
        penalties, {i: inputs.shared[i] for i in trained if i in used}
    )
    return pull_back([cotangents[i].astype(x.dtype) for i, x in enumerate(values)])[0]


def split_off(model: Model, targets: Targets) -> Penalties | None:
    trained = [i for i in targets.shared if i in targets.summed - {*targets.tables}]
    varying = mapped.varying([model.shared[i] for i in trained])
    found: dict[Shape, tuple[Program, list[Variable]]] = {}
    for shape, variant in model.variants.items():
        program, places = variant.traced.program, list(enumerate(variant.positions))
        own = {at for at, i in places if i in trained}
        fixed = {at for at, i in places if i not in targets.shared}
        if not invariants.has_any(program, own, fixed):
            return None
        inline = functools.partial(invariants.inline, program)
        flat, _ = model.view.trace(inline, [x.aval for x in program.inputs])
        scalars = invariants.last_ones(flat, own, fixed)
        found[shape] = flat, [x for x in scalars if mapped.varying(x.aval) == varying]
    if not (count := sum(len(scalars) for _, scalars in found.values())):
        return None

    taps = mapped.vary(jnp.zeros(count, jnp.float32), varying)
    shared, start = [*model.shared, model.view.type_of(taps)], 0
    tapped, alone = {}, {}
    for shape, (flat, scalars) in found.items():
        variant = model.variants[shape]
        divert = functools.partial(_divert, flat, scalars, start)
        program, _ = model.view.trace(divert, shared[-1], [x.aval for x in flat.inputs])
        traced = Traced(program, variant.traced.structure)
        tapped[shape] = Variant(
            traced, [len(model.shared), *variant.positions], variant.types
        )
        program = effects.silence(flat._replace(outputs=scalars))
        alone[shape] = variant._replace(
            traced=Traced(program, jax.tree.structure(scalars))
        )
        start += len(scalars)
    model = dataclasses.replace(model, variants=tapped, shared=shared)
    return Penalties(model, taps, alone, trained)


def _divert(
    program: Program,
    scalars: list[Variable],
    start: int,
    taps: Array,
    args: list[Array],
) -> list[Array]:
    own = {x: taps[i] for i, x in enumerate(scalars, start)}
    return invariants.divert(program, args, own)
