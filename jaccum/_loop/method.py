"""The one place that chooses the loop's form. What is not proved gets the plain one."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaccum._base import mapped
from jaccum._base.types import Total
from jaccum._core import align, row_rules, rules
from jaccum._jaxpr import effects
from jaccum._loop import adders, custom_rules, empties, parameters, seeds, weights
from jaccum._loop.custom_rules import Needs
from jaccum._loop.empties import Totals
from jaccum._loop.loop import Loop
from jaccum._loop.model import Replica
from jaccum._loop.parameters import Parameter
from jaccum._loop.prepare import Prepared
from jaccum._loop.results import Output
from jaccum._loop.state import Keeper
from jaccum._loop.summing import Method
from jaccum._loop.tallies import Running, Tally
from jaccum._loop.weights import Whole


class Problem(NamedTuple):
    """All that the choice depends on.

    Attributes:
        rules: How each parameter's gradients combine.
        tallies: How each output does.
        window: For a call in a window, the parameters whose sums it brings. Gradients
            are then added times their weights, and not times their shares.
    """

    loop: Loop
    prepared: Prepared
    replica: Replica
    params: Sequence[Parameter]
    rules: Sequence[rules.Rule]
    tallies: Sequence[Tally]
    keeper: Keeper
    window: frozenset[int] | None

    @property
    def terms(self) -> list[Output]:
        return self.prepared.full.result.terms


def choose(problem: Problem) -> Method:
    replica, terms = problem.replica, problem.terms
    needs, can_be_empty = _needs(problem), _can_be_empty(problem)
    skips = problem.loop.skip_empty and can_be_empty
    is_mean, zero = terms[0].rule == "mean", jnp.zeros((), terms[0].weight.dtype)
    known, empty, seed, finish = None, None, _seeding(problem, needs), _as_they_are

    if not terms[0].is_loss:
        rows = replica.plan.shards * replica.plan.length * lax.axis_size(replica.axes)
        known = [Whole(zero + rows, zero)]
    elif not skips and (replica.plan.count == 1 or terms[0].total is not None):
        pass  # Each microbatch brings the total.
    elif len(terms) == 1 and not (skips or weights.can_total_first(replica.model)):
        known, seed = [Whole(zero + 1, zero)], seeds.own_loss_with_constant_weights
        if is_mean and problem.window is None:
            finish = functools.partial(_divided, replica)
    else:
        known, empty_rows = _total_weights(problem, skips)
        empty = empty_rows > 0
        if skips and seed is seeds.by_rows:
            seed = _by_rows_that_run(replica, empty_rows)

    def whole_of(running: Running, term: Output) -> Whole:
        if term.total is None:
            return (
                weights.over_batch(running, replica.axes)
                if term.rule == "mean"
                else Whole(zero, zero)
            )
        return Whole(term.total, zero)

    return Method(
        lambda running, terms: known or list(map(whole_of, running, terms)),
        seed,
        _times_total if is_mean and problem.window is not None else lambda _, x: x,
        _guard(problem, needs, empty) if can_be_empty else empties.Guard(),
        _adder(problem),
        functools.partial(
            parameters.shard, problem.params, replica.axes, problem.window
        ),
        finish,
    )


def _by_rows_that_run(replica: Replica, empty_rows: Array) -> seeds.Seeding:
    """An injected gradient counts once, however many microbatches are skipped."""
    skipped = weights.everywhere(empty_rows > 0, replica.coupled_axes)
    left_out = mapped.psum(jnp.where(skipped, empty_rows, 0).sum(), replica.axes)
    total = replica.plan.length * lax.axis_size(replica.axes)
    boost = total / jnp.maximum(total - left_out, 1)
    return lambda shares, rows: seeds.by_rows(shares, rows * boost)


def _as_they_are(totals: Totals) -> list[Total]:
    return totals.grads


def _divided(replica: Replica, totals: Totals) -> list[Total]:
    weight = mapped.psum(totals.outputs[0].weight, replica.axes)
    return row_rules.divide(totals.grads, weight)


def _times_total(whole: Whole, factor: Array | None) -> Array:
    """A window's sum outlives the call, so a bad weight adds nothing to it."""
    weight = jnp.where(whole.weight == 0, 1, whole.weight)  # As it was divided by.
    weight = weight if factor is None else rules.weigh(weight, factor)
    return jnp.where(jnp.isfinite(weight), weight, 0)


def _total_weights(problem: Problem, skips: bool) -> tuple[list[Whole], Array]:
    if not weights.can_total_first(problem.replica.model):
        raise ValueError(
            "`fun` gets data from an `io_callback`, or its weights from a `jax.Ref` "
            "that it writes. With `skip_empty` or several terms, a pass before the "
            "loop would repeat that callback, and leave out those writes. Pass the "
            "data in the batch, and what changes in `state_argnum`."
        )
    tallies = problem.tallies[: len(problem.terms)]
    return weights.total_weights(problem.replica, tallies, problem.keeper, skips)


def _needs(problem: Problem) -> Needs:
    if problem.loop.transform is not None:  # It asks for each one's own.
        return Needs(is_linear=False)
    return custom_rules.needs(problem.prepared.rules, problem.prepared.passes)


def _can_be_empty(problem: Problem) -> bool:
    """Whether a weight of 0 says that a replica's gradient may be left out."""
    terms, grads = problem.terms, problem.prepared.full.grads
    means = [x.weight for x in terms if x.is_loss and x.rule == "mean"]
    by_name = {x.name: grad for x, grad in zip(problem.params, grads, strict=False)}
    align.refuse_presummed(by_name, mapped.varying(means))
    is_own = all(weights.varying(terms) <= mapped.varying(x) for x in grads)
    return is_own and all(x.may_be_empty for x in terms)


def _seeding(problem: Problem, needs: Needs) -> seeds.Seeding:
    loop, (first, *others) = problem.loop, problem.terms
    if loop.transform is not None:
        if others:
            raise ValueError(
                f"`transform` needs one weight for a microbatch's gradient, but the "
                f"`Loss` has {len(others) + 1} terms. Give them the same weights, and "
                "add them before `reduce_loss`; or leave `transform` out."
            )
        return seeds.own_loss_with_constant_weights
    if any(x.keep_max for x in problem.params):  # FP8 state records its cotangents.
        return seeds.as_whole_batch
    if needs.row_weights:
        return seeds.by_rows
    # A gradient of several terms, or of several replicas' losses, has no one weight.
    if others or problem.replica.coupled_axes or problem.prepared.full.result.seeds:
        return seeds.as_whole_batch
    if not loop.optimize:
        return seeds.own_loss
    if first.dtype.itemsize < 4:
        return functools.partial(seeds.rounded, first.dtype)
    return seeds.as_whole_batch


def _guard(problem: Problem, needs: Needs, empty: Array | None) -> empties.Guard:
    replica, model = problem.replica, problem.replica.model
    coupled = replica.coupled_axes
    if empty is not None and problem.loop.skip_empty:
        empty = weights.everywhere(empty, coupled)
        others = {*model.view.local_mesh.manual_axes} - {*coupled}
        communicates = any(map(effects.collective_axes, model.programs))
        if others and (communicates or model.view.has_compiler_axes):
            skipped = weights.everywhere(empty, tuple(sorted(others, key=str)))
            return empties.SkippedTogether(skipped, empty)
        return empties.Skipped(empty)
    if needs.injects:  # The whole batch has that gradient from its masked rows too.
        return empties.Guard()
    if empty is not None and needs.is_linear and _takes_stand_ins(problem):
        return empties.StandIns.of(empty)
    return empties.Masked(coupled)


def _takes_stand_ins(problem: Problem) -> bool:
    """Whether a microbatch on another's rows, at a weight of 0, leaves no trace."""
    model, result = problem.replica.model, problem.prepared.full.result
    aux = result.outputs[len(result.terms) :]
    return (
        problem.loop.optimize
        and problem.window is None
        and len(model.variants) == 1
        and not result.state
        and not any(map(effects.has_effects, model.programs))
        and not any(x.sparse or x.keep_max for x in problem.params)
        and all(x.vanishes for x in result.outputs)
        and not any(x.is_loss for x in aux)
    )


def _adder(problem: Problem) -> adders.Adder:
    loop, params, replica = problem.loop, problem.params, problem.replica
    dense = {i for i, x in enumerate(problem.rules) if isinstance(x, rules.Sum)}
    if replica.plan.count == 1:  # A lone gradient has no sum to go into.
        dense &= problem.window or set()
    if loop.transform is not None:
        return adders.AddAfter(problem.rules, loop.transform)
    if loop.optimize and dense:
        sharded = {i: params[i].place.sharded for i in dense}
        return adders.AddInside(problem.rules, replica.model, dense, sharded)
    return adders.AddAfter(problem.rules)
