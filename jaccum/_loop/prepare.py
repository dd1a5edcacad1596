"""All that a loop traces before it runs: the model, its derivative and its rules."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax import lax

from jaccum._base import mapped
from jaccum._base.types import Axes
from jaccum._call.call import Inputs
from jaccum._loop import custom_rules, penalties, views
from jaccum._loop import plan as _plan
from jaccum._loop.backward import Backward, Targets
from jaccum._loop.custom_rules import Rule
from jaccum._loop.loop import Loop
from jaccum._loop.model import Model
from jaccum._loop.penalties import Penalties
from jaccum._loop.plan import Plan, Shape
from jaccum._loop.tracing import Tracing
from jaccum._loop.views import View

_T = TypeVar("_T")


class Prepared(NamedTuple):
    """A loop that is ready to run.

    Attributes:
        inputs: The loop's, with the arrays that its body closes over among the shared.
        passes: For each shape, the derivative, if its targets were known.
        penalties: What is differentiated after the loop. Its taps are the last target.
        rules: The custom derivative rules that may not be linear.
    """

    plan: Plan
    inputs: Inputs
    model: Model
    passes: dict[Shape, Backward]
    penalties: Penalties | None
    rules: Sequence[Rule] = ()

    @property
    def full(self) -> Backward:
        """The derivative for a full microbatch."""
        return self.passes[self.plan.shapes[0]]


def prepare(loop: Loop, targets: Targets | None, varied: Collection[int]) -> Prepared:
    """Traces a loop. The shared inputs in `varied` may be differentiated."""
    plan, replicas = loop.plan, loop.replicas
    inputs = vary(loop.inputs, varied, replicas.bound)
    count = plan.count * replicas.count(replicas.mapped) * lax.axis_size(replicas.bound)

    errors = []
    for view in views.candidates(replicas):
        try:
            tracing, prepared = _trace(loop, inputs, plan, view, targets)
        except Warning:
            raise
        except Exception as error:
            errors.append(error)
            continue
        model, passes = prepared.model, prepared.passes
        if loop.reads_rules and count > 1 and custom_rules.may_matter(model, passes):
            twice = functools.partial(tracing.variant, Shape(2 * plan.size))
            summed = None if targets is None else targets.summed
            read = functools.partial(custom_rules.read, model, summed, twice)
            prepared = prepared._replace(rules=_as_mapped(view, read))
        return prepared

    def failure(view: View, plan: Plan) -> Exception | None:
        try:
            _trace(loop, inputs, plan, view, targets)
        except Exception as error:
            return error
        return None

    # The second view is the caller's own mesh, so its error is the easiest to read.
    error = errors[min(1, len(errors) - 1)]
    cause = _blame_split(error, loop, plan, failure)
    if isinstance(cause, str):
        raise ValueError(f"{cause}\nJAX says: {error}") from error
    raise cause


def _trace(
    loop: Loop, inputs: Inputs, plan: Plan, view: View, targets: Targets | None
) -> tuple[Tracing, Prepared]:
    def trace() -> tuple[Tracing, Prepared]:
        tracing = Tracing(loop, inputs, plan, view)
        dense = {*range(len(inputs.shared))} - {*(targets.tables if targets else ())}
        hoists = loop.optimize and plan.count > 1
        model = tracing.model(dense if hoists else None)
        given, own, found = tracing.snapshot(), targets, None
        is_seeded = bool(model.full.traced.types().seeds)
        if hoists and targets and not (loop.transform or is_seeded):
            found = penalties.split_off(model, targets)
        if found and targets:
            model, own = found.model, targets.also(len(given.shared))
            given.shared.append(found.taps)
        passes = {x: Backward(model, x, own) for x in tracing.plan.shapes if own}
        return tracing, Prepared(tracing.plan, given, model, passes, found)

    return _as_mapped(view, trace)


def vary(inputs: Inputs, varied: Collection[int], axes: Axes) -> Inputs:
    """Parameters that did not vary would have every microbatch's gradient reduced."""
    checked = mapped.checked(axes)
    shared = enumerate(inputs.shared)
    return inputs._replace(
        shared=[mapped.vary(x, checked) if i in varied else x for i, x in shared],
        keys=mapped.vary(inputs.keys, checked),
        state=mapped.vary(inputs.state, checked),
    )


def _as_mapped(view: View, trace: Callable[[], _T]) -> _T:
    """Traces as jaccum's `shard_map` will run, whatever the caller's map checks."""
    if not (view.axes and mapped.checked(view.mesh.manual_axes)):
        return trace()
    results = []
    jax.eval_shape(
        jax.shard_map(
            lambda: results.append(trace()),
            in_specs=(),
            out_specs=None,
            axis_names=set(view.axes),
            check_vma=False,
        )
    )
    return results[0]


def _blame_split(
    error: Exception,
    loop: Loop,
    plan: Plan,
    failure: Callable[[View, Plan], Exception | None],
) -> str | Exception:
    """Explains an `error` that the split has caused, or gives `fun`'s own."""
    mesh, _, unbound, axes, _ = replicas = loop.replicas
    rows = loop.inputs.rows[0].shape[plan.row_axes[0]]
    is_unbound = unbound != axes and isinstance(error, NameError)
    if is_unbound and not failure(View(mesh, unbound), plan):
        count = replicas.count(unbound)
        return (
            f"`fun` communicates over {unbound}, but {count} replicas cannot share "
            f"{rows} rows equally, so it runs without them. Pad the batch to "
            f"a multiple of {count} rows, and mask the padding."
        )
    shards = _plan.known_shards(loop.inputs.rows, plan.row_axes, replicas)
    if not axes and plan.shards >= shards:
        return error
    unsplit = Plan(1, rows, rows, plan.row_axes)
    found = failure(View(mesh, axes, mesh if axes else None), unsplit)
    if found is None and plan.shards < shards:
        return (
            f"`fun` needs its rows sharded {shards} ways, but microbatch_size is "
            f"{plan.size * plan.shards}. Make that at least {shards}, or pass "
            "`axis_name`, which makes it the size on each replica."
        )
    if isinstance(found, views.MapsAxis):
        remedy = f"{found} Leave"
    elif found is None and mesh.explicit_axes:
        remedy = (
            "If it names the axis, write its shardings as `jax.P(...)` and pass arrays "
            "as arguments, not by closure; or make every microbatch a multiple of the "
            "number of replicas. Otherwise, leave"
        )
    else:  # An Explicit axis may have refused the rows before `fun` got that far.
        return found if found and mesh.explicit_axes else error
    return (
        f"`fun` cannot run once for each replica of axis_name={axes}. {remedy} "
        "`axis_name` out: the result is the same, and gradients cross devices after "
        "every microbatch."
    )
