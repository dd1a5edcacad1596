"""`value_and_grad` with `reduction="auto"`.

The loops are handed another loss, the sum of the head's results times their seeds. It
adds up over microbatches exactly, and has the gradient of the caller's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import arrays, checks, jit, mapped
from jaccum._base.types import PyTree
from jaccum._call.call import Call, Inputs
from jaccum._core.loss import Loss, is_loss, replica_loss
from jaccum._core.rules import ReduceOp
from jaccum._jaxpr import jaxprs
from jaccum._loop import gradient, outputs, parameters
from jaccum._loop.gradient import Added
from jaccum._loop.parameters import Parameter
from jaccum._lower import advice, head, replicas, traces
from jaccum._lower.cut import Cut
from jaccum._lower.head import Extras
from jaccum._lower.passes import Passes
from jaccum._lower.tail import Tail
from jaccum._partition import graph, proof
from jaccum._partition.derivatives import StaleRuleError

_Lookups = dict[int, tuple[Array, Array]]
"""For a table's position among the shared inputs, some rows and their gradients."""


class _StandIn(NamedTuple):
    """The call that the loop runs, and how to make `fun`'s result of its `aux`."""

    call: Call
    result: Callable[[list[Array]], PyTree]


def value_and_grad(call: Call) -> tuple[PyTree, PyTree]:
    problem = _Problem(call, parameters.find(call), in_window=False)
    stand_in = problem.stand_in()
    (_, exports), grads = gradient.value_and_grad(stand_in.call)
    return problem.join(stand_in.result(exports)), grads


def add_to(
    call: Call, params: Sequence[Parameter], sums: Sequence[Array | None]
) -> Added:
    """Like `gradient.add_to`. `call.settings.reduction` is the window's."""
    problem = _Problem(call, params, in_window=True)
    stand_in = problem.stand_in()
    added = gradient.add_to(stand_in.call, params, sums)
    result = stand_in.result(added.value[1])
    loss, own = outputs.unpack(call, result)[0], added.loss
    value = jnp.astype(loss.value if is_loss(loss) else loss, own.value.dtype)
    if own.reduction is ReduceOp.SUM:
        value /= call.replicas.count(call.replicas.unbound)
    own = Loss(jnp.zeros_like(own.value) + value, own.weight, own.reduction)
    return added._replace(value=problem.join(result), loss=own)


class _Problem:
    """One call, on the batch of one replica that the caller has mapped."""

    def __init__(
        self, call: Call, params: Sequence[Parameter], in_window: bool
    ) -> None:
        self._call, self._params, self._in_window = call, params, in_window
        self._inputs = replicas.own_inputs(call, {x.position for x in params})
        self._reduction = call.settings.reduction
        self._count = sum(x is not None for x in call.param_positions())
        self._is_part = call.settings.in_window or replicas.are_several(call)
        self._cut: Cut | None = None

    def stand_in(self) -> _StandIn:
        call, trained = self._call, {x.position for x in self._params}
        types = jax.tree.map(jax.typeof, self._inputs)
        if not traces.is_split(call):
            self._cut = advice.try_cut(call, types, trained) if self._is_part else None
            self._check_weights()
            return self._unsplit()
        try:
            self._cut = cut = Cut(call, types, trained)
            tables = {cut.inputs[x.position]: x.name for x in self._params if x.sparse}
            tail = Tail(cut, self._objective, tables)
        except StaleRuleError:
            advice.warn_of_stale_rule()
            return self._unsplit()
        advice.warn_of_cut(cut)
        self._check_weights()
        return self._split(cut, tail, Passes(call, cut, self._inputs, trained))

    def _check_weights(self) -> None:
        call, cut = self._call, self._cut
        if cut is None or not self._is_part:
            return
        loss = outputs.unpack(call, cut.trace.result(cut.outputs))[0]
        if isinstance(loss, graph.Value):
            if advice.is_plain(loss, ReduceOp.MEAN) and loss.fact.averaged:
                self._reduction = ReduceOp.MEAN
            advice.warn_unless_plain(
                cut, loss, self._reduction, call.settings.in_window
            )

    def _objective(self, result: PyTree) -> tuple[Array, Array]:
        """The scalar that this replica differentiates, and its weight in a window."""
        loss, bound = outputs.unpack(self._call, result)[0], self._call.replicas.bound
        value = _scalar(loss.value if is_loss(loss) else loss)
        weight = jnp.float32(self._call.num_rows)
        if is_loss(loss):
            self._reduction = loss.terms[0].reduction
        if self._in_window and is_loss(loss):
            weight = jnp.astype(loss.weight, value.dtype)
        elif bound and is_loss(loss):
            value = replica_loss(mapped.vary(loss, mapped.checked(bound)), bound)
        elif bound and not self._in_window:
            value /= lax.axis_size(bound)
        return mapped.vary(value, mapped.checked(bound)), lax.stop_gradient(weight)

    def _term(self, total: Array, weight: Array, rows: int) -> Array | Loss:
        """One microbatch's `total`, as a loss that a window can take."""
        if not self._in_window or self._reduction is ReduceOp.SUM:
            return total
        count = self._call.num_rows
        return Loss(total * (count / rows), weight * rows / count)

    def _loop(
        self,
        fun: Callable[[Inputs, PyTree], object],
        more: object,
        axes: object,
        **changes: object,
    ) -> Call:
        """The call of `fun(inputs, more)`, with the parameters as argument 0."""
        inputs = self._inputs

        def loss(params: PyTree, batch: tuple[Inputs, object]) -> object:
            own = list(filter(jit.is_data, jax.tree.leaves(params)))
            return fun(batch[0]._replace(shared=own + batch[0].shared), batch[1])

        settings = dataclasses.replace(
            self._call.settings,
            fun=loss,
            batch_argnums=(1,),
            batch_axes=((head.axes_of(self._call), axes),),
            key_argnums=(),
            has_aux=True,
            state_argnum=None,
            state_reduction=None,
            reduction=ReduceOp.SUM,
            reduction_is_given=True,
            is_auto=False,
            in_window=False,
            **changes,
        )
        others = inputs._replace(shared=inputs.shared[self._count :])
        return Call(settings, (self._call.params, (others, more)), {})

    def _unsplit(self) -> _StandIn:
        """`fun` itself, whose whole result comes back as `aux`."""
        call, found = self._call, []

        def fun(inputs: Inputs, _: None) -> tuple[Array | Loss, list[Array]]:
            result = advice.run(call, inputs)
            leaves, structure = jax.tree.flatten(jit.hide(result, checks.is_array))
            found[:] = structure, list(map(jax.typeof, leaves))
            loss = self._term(*self._objective(result), call.num_rows)
            is_unread = self._is_part and self._cut is None
            if is_unread and not is_loss(outputs.unpack(call, result)[0]):
                finding = f"cannot be shown to be a plain {self._reduction.value}"
                advice.warn_of_weights(
                    finding, self._reduction, call.settings.in_window
                )
            return loss, list(map(head.as_numbers, leaves))

        def result(stacks: list[Array]) -> PyTree:
            pairs = zip(found[1], stacks, strict=True)
            leaves = (head.restore(graph.Value(like), x[0]) for like, x in pairs)
            return jit.reveal(found[0].unflatten(leaves))

        loop = self._loop(
            fun, None, None, microbatch_size=None, trim=None, aux_reduction="stack"
        )
        loop.replicas = call.replicas._replace(mapped=(), axes=call.replicas.bound)
        return _StandIn(loop, result)

    def _split(self, cut: Cut, tail: Tail, passes: Passes) -> _StandIn:
        call = self._call
        # A first pass that has to run the model may as well give all of its results.
        runs_model = any(x.fact.trained for x in passes.from_loop(tail.first))
        passes.make(tail.reads if runs_model else tail.first)
        weight, seeds, tables = tail.start(passes.env)
        passes.head([*passes.from_loop(tail.reads), *seeds], silent=False)
        wanted = passes.from_loop(tail.reads)
        part = passes.head([*wanted, *seeds], silent=False)
        extras, axes = part.extras(passes.env, seeds)
        looked_up: _Lookups = {
            cut.inputs.index(x): (grad.indices, grad.values)
            for x, grad in tables.items()
            if grad.indices.size
        }
        bound = call.replicas.bound

        def fun(
            inputs: Inputs, more: tuple[Extras, _Lookups, Array]
        ) -> tuple[Array | Loss, list[Array]]:
            own, looked_up, weight = more
            results = part.run(inputs, own)
            terms = list(map(_dot, results[len(wanted) :], own.seeds))
            for i, (indices, grads) in looked_up.items():
                rows = jnp.take(inputs.shared[i], indices, 0, mode="fill", fill_value=0)
                terms.append(_dot(rows, jnp.where(jnp.any(own.ids == 0), grads, 0)))
            total = functools.reduce(_add, terms, jnp.zeros((), jnp.float32))
            exports = [
                y if x.fact.rows else replicas.keep_apart(y, bound)
                for x, y in zip(wanted, results, strict=False)
            ]
            return self._term(total, weight, len(own.ids)), exports

        def result(exports: list[Array]) -> PyTree:
            for x, y in zip(wanted, exports, strict=True):
                own = y if x.fact.rows else replicas.take_own(y, bound)
                passes.env[x] = replicas.vary_like(head.restore(x, own), x.aval)
            passes.make(tail.reads)
            return tail.finish(passes.env)

        loop = self._loop(
            fun,
            (extras, looked_up, weight),
            (axes, None, None),
            trim=passes.trim(self._count),
            aux_reduction=list(map(head.rule, wanted)),
            optimize=call.settings.optimize or self._needs_rules_read(part.nodes),
        )
        return _StandIn(loop, result)

    def _needs_rules_read(self, nodes: Sequence[graph.Node]) -> bool:
        """Whether the plain loop could get a backward rule wrong.

        In a window it gives a rule the cotangent of a microbatch's own mean. And it
        counts a gradient that is injected inside `rowwise` once for each microbatch.
        """
        unsure = (x for x in graph.walk(nodes) if self._in_window or x.members)
        return any(jaxprs.has_rule(eqn) for x in unsure for eqn in proof.equations(x))

    def join(self, result: PyTree) -> PyTree:
        """`fun`'s result, over the replicas that the caller has mapped."""
        call = self._call
        loss, state, aux = outputs.unpack(call, result)
        state = jit.numbers_to_arrays(state)
        if call.replicas.bound:
            state = replicas.join_state(call, self._inputs.state, state)
            cut = self._cut
            likes = cut and outputs.unpack(call, cut.trace.result(cut.outputs))[2]
            loss = replicas.join(loss, call.replicas.bound, self._reduction)
            aux = replicas.join(aux, call.replicas.bound, self._reduction, likes)
        value = [loss if is_loss(loss) else jnp.asarray(loss)]
        value += [] if call.settings.state_argnum is None else [state]
        value += [aux] if call.settings.has_aux else []
        return tuple(value) if len(value) > 1 else value[0]


def _scalar(loss: object) -> Array:
    if not checks.is_numeric(loss) or jnp.ndim(loss):
        raise TypeError(
            f"The loss is {checks.describe(loss)}, but must be a scalar or a `Loss` of "
            "scalars. Reduce per-example losses, and set `has_aux=True` if `fun` "
            "returns more than its loss."
        )
    loss = jnp.asarray(loss)
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(f"The loss has dtype {loss.dtype}. Return a real float.")
    return loss.astype(arrays.at_least_float32(loss.dtype))


def _dot(x: Array, seed: Array) -> Array:
    """A scalar whose gradient by `x` is exactly `seed`."""
    wide = arrays.at_least_float32(x.dtype)
    return jnp.sum(x.astype(wide) * seed.astype(wide)).real


def _add(a: Array, b: Array) -> Array:
    wide = arrays.promote(a.dtype, b.dtype)
    return a.astype(wide) + b.astype(wide)
