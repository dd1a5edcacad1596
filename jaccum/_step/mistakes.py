"""Mistakes in how a step is set up, which JAX and optax would pass over or garble."""

import contextlib
import sys
from collections.abc import Collection, Iterator

import jax
import optax
from jax import Array
from jax.tree_util import DictKey

from jaccum._base import checks
from jaccum._base.types import Path
from jaccum._base.warn import warn
from jaccum._jaxpr import flow, jaxprs
from jaccum._jaxpr.flow import Labels
from jaccum._jaxpr.jaxprs import Equation
from jaccum._optimizer import keywords
from jaccum._optimizer.state import WindowState
from jaccum._step import trees


@contextlib.contextmanager
def naming_a_foreign_state(
    tx: optax.GradientTransformation, state: object, params: object
) -> Iterator[None]:
    """Explains a failure of `tx` if its state is not the one that it makes.

    That is asked only then, because it costs a trace, and because a state that differs
    may well work.
    """
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        own = jax.eval_shape(tx.init, params)
        if _outline(own) == _outline(state):
            raise
        raise ValueError(
            "`opt_state` is not a state of this optimizer for these parameters: "
            f"{_difference(own, state)}. Make it with `step.init(params)`, and restore "
            "a checkpoint into that."
        ) from error


def _outline(state: object) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [getattr(x, "shape", ()) for x in leaves]


def _difference(own: object, state: object) -> str:
    expected, found = (
        dict(zip(checks.leaf_names("", x), _outline(x)[1], strict=True))
        for x in (own, state)
    )
    for name in [*expected, *found]:
        if name not in found or name not in expected:
            return f"it {'lacks' if name in expected else 'has an unexpected'} {name}"
        if expected[name] != found[name]:
            return f"its {name} has shape {found[name]}, and not {expected[name]}"
    return f"it is {jax.tree.structure(state)}, and not {jax.tree.structure(own)}"


def refuse_per_example_optimizer(state: object) -> None:
    if checks.find(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "`dpsgd` and `differentially_private_aggregate` need a gradient for each "
            "row, and would take axis 0 of the batch's gradient for the rows. Pass "
            "`microbatch_size=1` and a `transform` that clips one gradient, and chain "
            "`optax.add_noise` and a plain optimizer instead."
        )


def refuse_evaluation_in_window(state: object, given: Collection[str]) -> None:
    """Refuses an optimizer in a window that calls the loss, unless it is `given`."""
    windows = checks.find(state, (WindowState, optax.MultiStepsState))
    if needed := keywords.functions_needed(windows).difference(given):
        raise ValueError(
            f"The optimizer evaluates the loss again, through `{min(needed)}`, but a "
            "window does not keep its earlier batches, so it cannot run in one. Leave "
            "the window out, and pass the whole batch to `train_step` with a "
            "`microbatch_size`."
        )


def warn_of_trained_statistics(
    tx: optax.GradientTransformation,
    state: object,
    params: object,
    frozen: Collection[Path] = (),
) -> None:
    """Warns if `tx` trains what Flax marks as state, such as running averages."""
    leaves = dict(jax.tree.leaves_with_path(params))
    found = {p: leaves[p] for p in _statistics(params) if p in leaves.keys() - frozen}
    if found and _trains(tx, state, params, found):
        warn(
            f"{checks.leaf_name('params', next(iter(found)))} is state and not a "
            "parameter, but `train_step` trains every floating-point array in argument "
            "0. For an NNX model use `jaccum.nnx.train_step`. Otherwise pass it in "
            "another argument, or freeze it in the optimizer."
        )


def _statistics(params: object) -> list[Path]:
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    found = [path for path in paths if DictKey("batch_stats") in path[:1]]  # Linen's.
    nnx = sys.modules.get("flax.nnx")  # Whoever has such a model has imported it.
    if nnx is None:
        return found
    # A whole model holds all kinds of state. An `nnx.State` was chosen by a filter.
    kind = nnx.Variable if checks.find(params, nnx.Module) else nnx.BatchStat
    for path, x in jax.tree.leaves_with_path(params, lambda x: isinstance(x, kind)):
        if isinstance(x, kind) and not isinstance(x, nnx.Param):
            found += [path + rest for rest, _ in jax.tree.leaves_with_path(x)]
    return found


def _trains(
    tx: optax.GradientTransformation,
    state: object,
    params: object,
    leaves: dict[Path, Array],
) -> bool:
    """Whether the updates of `leaves` follow their gradients. A frozen one's do not."""

    def updates(grads: list[Array]) -> list[Array]:
        given = trees.replace(params, dict(zip(leaves, grads, strict=True)))
        new, _ = keywords.update(tx, given, state, params, {"value": 0.0}, {})
        return [x for path, x in jax.tree.leaves_with_path(new) if path in leaves]

    with contextlib.suppress(Exception):  # It needs more than this trial gives it.
        program, _ = jaxprs.trace(updates, list(leaves.values()))
        return any(_Values().run(program, [frozenset({"gradient"})] * len(leaves)))
    return False


class _Values(flow.Flow):
    """Follows gradients, but not into the test of whether they are finite."""

    def operation(self, eqn: Equation, operands: list[Labels]) -> list[Labels]:
        if jaxprs.name(eqn) == "is_finite":
            return [flow.NONE]
        return super().operation(eqn, operands)
