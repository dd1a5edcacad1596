"""The keywords that an optimizer's `update` needs, and those that it rejects.

optax declares neither, and a chain hands all of its keywords to every part. The classes
in the state tell which parts there are.
"""

import inspect
from collections.abc import Mapping

import optax
from optax import contrib

from jaccum._base import checks
from jaccum._base.types import PyTree, Tree
from jaccum._optimizer import sparse
from jaccum._rows.slices import IndexedSlices

_SEARCHES = (
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)
DROP_KEYWORDS = (
    contrib.SAMState,
    optax.LookaheadState,
    contrib.SplitRealAndImaginaryState,
)
"""The states of the wrappers that pass no keyword on."""

# No state shows whether a wrapper hides `value` from SAM, or a condition takes it.
_MAY_REJECT_VALUE = (
    contrib.SAMState,
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
)

_LIMITS: dict[tuple[type, ...], str] = {
    (contrib.SAMState,): "`sam` rejects every keyword but `grad_fn`",
    DROP_KEYWORDS: (
        "`sam`, `lookahead` and `split_real_and_imaginary` pass none inwards"
    ),
    _SEARCHES: (
        "a line search rejects all but `value`, `grad` and `value_fn`, and inside "
        "`masked` or `partition` it needs `mask_compatible_extra_args=True`"
    ),
}


def functions_needed(state: object) -> set[str]:
    """The functions of the parameters that an optimizer with this state calls."""
    needed = {
        "value_fn": checks.find(state, _SEARCHES),
        "obj_fn": checks.find(state, (contrib.SophiaState, contrib.HutchinsonState)),
        # Only in its opaque mode does it keep no copy of the parameters.
        "grad_fn": [x for x in checks.find(state, contrib.SAMState) if x.cache is None],
    }
    return {name for name, parts in needed.items() if parts}


def update(
    tx: optax.GradientTransformation,
    grads: object,
    state: Tree,
    params: object,
    offered: Mapping[str, object],
    given: Mapping[str, object],
) -> tuple[PyTree, Tree]:
    """`tx.update` with all the keywords `given`, and those `offered` that it takes.

    The sparse gradients that `tx` cannot take are made dense.
    """

    def run(grads: object) -> tuple[PyTree, Tree]:
        return _update(tx, grads, state, params, offered, given)

    return run(sparse.densify_for(run, state, grads))


def _update(
    tx: optax.GradientTransformation,
    grads: object,
    state: Tree,
    params: object,
    offered: Mapping[str, object],
    given: Mapping[str, object],
) -> tuple[PyTree, Tree]:
    if checks.find(state, _SEARCHES):
        offered = {"grad": grads, **offered}
    offered = {name: x for name, x in offered.items() if _takes(tx, name)}

    def attempt(offered: Mapping[str, object]) -> PyTree:
        return tx.update(grads, state, params, **{**offered, **given})  # pyright: ignore[reportArgumentType] - optax's types of trees

    try:
        try:
            return attempt(offered)
        except TypeError:
            if "value" not in offered or not checks.find(state, _MAY_REJECT_VALUE):
                raise
            return attempt({k: x for k, x in offered.items() if k != "value"})
    except (TypeError, ValueError) as error:
        if checks.find(grads, IndexedSlices):  # The cause is inside `lazy`.
            raise
        limits = [text for types, text in _LIMITS.items() if checks.find(state, types)]
        if not limits:
            raise
        raise ValueError(
            f"The optimizer failed with `{type(error).__name__}: {error}`\nIts parts "
            "cannot all be served if one needs a keyword that another rejects or "
            "holds back, because a chain gives all of them the same ones: "
            f"{'; '.join(limits)}. Take one of those parts out, or wrap one that needs "
            "no keyword as `optax.GradientTransformation(*part)`, which hides them."
        ) from error


def _takes(tx: optax.GradientTransformation, name: str) -> bool:
    has_extras = isinstance(tx, optax.GradientTransformationExtraArgs)
    # One that is declared to take keywords may well wrap one that takes none.
    parameters = inspect.signature(tx.update, follow_wrapped=not has_extras).parameters
    if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return True
    return has_extras and name in parameters
