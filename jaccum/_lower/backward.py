"""The derivative of what runs outside the loops, which gives each loop its cotangents.

Only what that derivative reads is made before the gradient's loop. So where that is
masks alone, as for a masked mean, the model runs once.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jaccum._base import arrays, mapped
from jaccum._base.types import PyTree
from jaccum._jaxpr import effects, jaxprs, lookups
from jaccum._lower.passes import Passes
from jaccum._partition import graph, replay, zeros
from jaccum._partition.graph import Node, Value
from jaccum._partition.replay import Values
from jaccum._rows.slices import Gradient

Objective = Callable[[list[Array]], Array]


def pull_back(
    passes: Passes,
    nodes: Sequence[Node],
    tables: Mapping[Value, str],
    outputs: Sequence[Value],
    cotangents: Sequence[Array] | Objective,
) -> dict[Value, Gradient]:
    """The cotangents of what `nodes` read, from those of some `outputs`.

    In their place there may be a scalar function of the outputs. A value on which it
    does not depend gets none: zeros would make a NaN of an infinite derivative, and
    would be as large as the logits in `aux`.
    """
    nodes, reads = graph.needed(nodes, outputs, known=_Inactive(passes))
    reads = [x for x in reads if x.constant is None]
    looked_up = {tables[x]: x for x in reads if x in tables}
    varied = [x for x in reads if x.fact.active and x not in tables]
    given = [] if callable(cotangents) else cotangents
    checked = mapped.checked(passes.reading.shared_axes)

    def derivative(values: list[Array], given: list[Array]) -> object:
        known = dict(zip(reads, values, strict=True))

        def run(by_name: dict[str, Array], dense: list[Array]) -> PyTree:
            env = known | dict(zip(varied, dense, strict=True))
            env |= {looked_up[name]: x for name, x in by_name.items()}
            jaxprs.evaluate(nodes, env, lambda *x: passes.step(*x, own_share=True))
            found = [jnp.asarray(jaxprs.read(env, x)) for x in outputs]
            found = [cotangents(found)] if callable(cotangents) else found
            return found, found

        by_name = {name: known[x] for name, x in looked_up.items()}
        back, found = lookups.vjp(run, by_name, [known[x] for x in varied])
        types = [jax.typeof(x).to_ct_aval() for x in found]
        return back(
            arrays.cast_like(given, types) if given else [arrays.full_like(types[0], 1)]
        )

    program, structure = jaxprs.trace(
        derivative, [_type(passes, x, checked) for x in reads], given
    )
    whole = graph.build(effects.silence(program), regions=False)
    steps, needs = graph.needed(whole.nodes, whole.outputs)
    names = dict(zip(whole.inputs, reads, strict=False))
    passes.make([names[x] for x in needs if x in names])
    env: Values = dict(zip(whole.inputs[len(reads) :], given, strict=True))
    for x in filter(names.__contains__, needs):
        env[x] = mapped.vary(passes.env[names[x]], mapped.varying(x.aval))
    jaxprs.evaluate(steps, env, replay.as_traced)
    by_name, dense = structure.unflatten(
        jnp.asarray(jaxprs.read(env, x)) for x in whole.outputs
    )
    makers = graph.makers(steps)
    found = zip(
        varied, dense, whole.outputs[len(whole.outputs) - len(dense) :], strict=True
    )
    return {
        **{looked_up[name]: x for name, x in by_name.items() if x.indices.size},
        **{x: grad for x, grad, own in found if not zeros.is_constant(own, makers)},
    }


class _Inactive:
    """The values that are read as they were made, and not traced again."""

    def __init__(self, passes: Passes) -> None:
        self._makers = passes.reading.partition.makers

    def __contains__(self, x: object) -> bool:
        assert isinstance(x, Value)
        return not x.fact.active or self._makers[x].is_impure


def _type(passes: Passes, x: Value, checked: frozenset[object]) -> ShapedArray:
    """That of this replica's `x`.

    Where replicas share a batch, each has the whole cotangent of what they all have.
    All is typed as varying, or else JAX would add those up.
    """
    if passes.reading.batch is None:
        return x.aval
    shape, rows = list(x.shape), x.fact.rows
    if rows:
        shape[rows.axis] = shape[rows.axis] // rows.total * passes.reading.call.num_rows
    kind = x.aval.manual_axis_type
    return x.aval.update(
        shape=tuple(shape), manual_axis_type=kind.update(varying=kind.varying | checked)
    )
