"""Checking what `fun` returns, and giving each leaf the rule that combines it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaccum._base import checks, jit, mapped
from jaccum._base.arrays import at_least_float32, nan_if
from jaccum._base.types import Prefix, PyTree
from jaccum._call.call import Call
from jaccum._core.loss import Loss, is_loss
from jaccum._rows import slices

RULES = ("mean", "sum", "max", "min", "concat", "stack")
STATE_RULES = ("mean", "sum", "max", "min")
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """One leaf of a microbatch's result, or one term of a `Loss` in it.

    Attributes:
        dtype: That of the combined result.
        is_loss: Whether it came as a `Loss`, with a weight of its own.
        may_be_empty: Whether a weight of 0 says that there is nothing in it.
    """

    value: Array
    weight: Array
    name: str = dataclasses.field(metadata=_STATIC)
    rule: str = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    is_loss: bool = dataclasses.field(default=False, metadata=_STATIC)
    may_be_empty: bool = dataclasses.field(default=False, metadata=_STATIC)


class Result(NamedTuple):
    """What `fun` returned, with an `Output` for each leaf of `loss` and `aux`."""

    loss: PyTree
    aux: PyTree
    state: list[Array]

    @property
    def outputs(self) -> list[Output]:
        return jax.tree.leaves((self.loss, self.aux), _is_output)

    @property
    def terms(self) -> list[Output]:
        return jax.tree.leaves(self.loss, _is_output)

    def with_values(self, values: Mapping[int, object]) -> tuple[PyTree, PyTree]:
        """The loss and `aux`, with these values in place of the outputs."""
        structure = jax.tree.structure((self.loss, self.aux), _is_output)
        return structure.unflatten(values[i] for i in range(len(values)))


def _is_output(x: object) -> bool:
    return isinstance(x, Output)


def _is_term(x: object) -> bool:
    return is_loss(x) and len(x.terms) == 1


def check_rules(option: str, given: Prefix, allowed: Sequence[str]) -> Prefix:
    for path, rule in jax.tree.leaves_with_path(given):
        if not isinstance(rule, str) or rule.lower() not in allowed:
            raise ValueError(
                f"{checks.leaf_name(option, path)} is {rule!r}. Pass one of {allowed}."
            )
    return jax.tree.map(lambda rule: rule.lower(), given)


def read(call: Call, returned: object, rows: int) -> Result:
    """Checks what `fun` has returned for a microbatch of `rows` rows."""
    settings = call.settings
    if not settings.has_loss:
        like = _output("", jnp.zeros(()), jnp.float32(rows), "mean")
        aux = _of_aux(
            "result", returned, "out_reduction", settings.aux_reduction, like, rows
        )
        return Result(None, aux, [])
    loss, state, aux = unpack(call, returned)
    checked = mapped.checked(settings.axes)

    def of_term(term: object) -> Output:
        x = _of_loss("The loss", term, settings.reduction.value, rows)
        dtype = slices.dtype_of(term.value if is_loss(term) else term)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"The loss has dtype {dtype}. Return a real float.")
        # A loss that `fun` has averaged over replicas still counts once on each.
        return dataclasses.replace(x, value=mapped.vary(x.value, checked))

    loss = (
        jax.tree.map(of_term, loss, is_leaf=_is_term)
        if is_loss(loss)
        else of_term(loss)
    )
    terms = jax.tree.leaves(loss, _is_output)
    like = next((x for x in terms if x.rule == "mean"), terms[0])
    aux = _of_aux("aux", aux, "aux_reduction", settings.aux_reduction, like, rows)
    return Result(loss, aux, state_arrays(call.state, state))


def unpack(call: Call, returned: object) -> tuple[PyTree, PyTree, PyTree]:
    has_aux, state_argnum = call.settings.has_aux, call.settings.state_argnum
    fields = ["loss"] + ["state"] * (state_argnum is not None) + ["aux"] * has_aux
    if len(fields) == 1:
        return returned, None, None
    is_sequence = isinstance(returned, tuple | list)
    if not is_sequence or len(returned) != len(fields):
        found = f"{len(returned)} values" if is_sequence else checks.describe(returned)
        raise TypeError(
            f"With has_aux={has_aux} and state_argnum={state_argnum}, `fun` must "
            f"return `({', '.join(fields)})`, but its result is {found}."
        )
    named = dict(zip(fields, returned, strict=True))
    return named["loss"], named.get("state"), named.get("aux")


def state_arrays(old: object, new: object) -> list[Array]:
    before, after = (
        jax.tree.map(lambda x: str(slices.shape_of(x)), s) for s in (old, new)
    )
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise ValueError(
            f"`fun` got a state of shapes {before}, but returned {after}. Return one "
            "of the same structure and shapes, second: `(loss, state)` or "
            "`(loss, state, aux)`."
        )
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return [jnp.asarray(x) for was, x in pairs if jit.is_data(was)]


def _of_loss(name: str, loss: object, rule: str, rows: int) -> Output:
    value, weight = (loss.value, loss.weight) if is_loss(loss) else (loss, rows)
    if not checks.is_numeric(value) or jnp.ndim(value) or jnp.ndim(weight):
        raise TypeError(
            f"{name} is {checks.describe(value)}, but must be a scalar or a `Loss` of "
            "scalars. Reduce per-example losses with `jaccum.reduce_loss`, and set "
            "`has_aux=True` if `fun` returns more than its loss."
        )
    value = jnp.asarray(value)
    own = jnp.astype(weight, at_least_float32(value.real.dtype))
    if not is_loss(loss):
        return _output(name, value, own, rule)
    # Dropping a microbatch of negative weight would give a silently partial result.
    x = _output(name, value, nan_if(own < 0, own), loss.reduction.value)
    empties = x.rule == "mean" or not checks.on_host(weight)
    return dataclasses.replace(x, is_loss=True, may_be_empty=empties)


def _output(name: str, value: Array, weight: Array, rule: str) -> Output:
    dtype = value.dtype
    if rule == "mean" or (rule == "sum" and jnp.issubdtype(dtype, jnp.inexact)):
        value = value.astype(at_least_float32(dtype))
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else value.dtype
    elif rule == "sum":
        dtype = jnp.sum(value).dtype  # Booleans and narrow integers widen.
        value = value.astype(dtype)
    if rule == "mean":
        value = mapped.vary(value, mapped.varying(weight))
    return Output(value, weight, name, rule, dtype)


def _of_aux(
    root: str, aux: object, option: str, given: object, like: Output, rows: int
) -> PyTree:
    """Gives every leaf its rule. Float scalars follow `like`, and means its weight."""

    def classify(name: str, leaf: object, rule: str | None) -> Output | Loss:
        if is_loss(leaf):
            return jax.tree.map(
                lambda x: _of_loss(name, x, "", rows), leaf, is_leaf=_is_term
            )
        if not (checks.is_array(leaf) or checks.is_numeric(leaf)):
            raise TypeError(
                f"{name} is {checks.describe(leaf)}, which no `{option}` can combine. "
                "Return only arrays and `Loss`es."
            )
        leaf = jnp.asarray(leaf, jnp.result_type(leaf))  # Not weakly typed.
        if rule is None and (leaf.ndim or not jnp.issubdtype(leaf.dtype, jnp.floating)):
            raise ValueError(
                f"{name} is {checks.describe(leaf)}, and only float scalars and "
                f"`Loss`es combine by themselves. Give it a rule in `{option}`: one of "
                f"{RULES}."
            )
        if rule == "concat" and leaf.shape[:1] != (rows,):
            raise ValueError(
                f"{name} has shape {leaf.shape}, but 'concat' needs one entry for each "
                f"of the microbatch's {rows} rows along axis 0. Move them there, or "
                f"give it another rule in `{option}`."
            )
        return _output(name, leaf, like.weight, rule or like.rule)

    leaves, structure = jax.tree.flatten(aux, is_loss)
    names = checks.leaf_names(root, aux, is_loss)
    chosen = checks.broadcast_prefix(option, given, root, aux, is_loss)
    return structure.unflatten(map(classify, names, leaves, chosen))


def check_shapes(full: Result, other: Result, cut: int) -> None:
    """Refuses results that those of another shape of microbatch do not combine with."""
    for x, y in zip(full.outputs, other.outputs, strict=True):
        skip = x.rule == "concat"
        a, b = x.value.shape[skip:], y.value.shape[skip:]
        lost = {m - n for m, n in zip(a, b, strict=False)}
        if len(a) != len(b) or not lost <= {0, cut * skip}:
            which = f"one that `trim` has cut by {cut}" if cut else "the last"
            raise ValueError(
                f"{x.name} has shape {x.value.shape} for a full microbatch and "
                f"{y.value.shape} for {which}, which {x.rule!r} cannot combine. Use "
                "'concat' for one entry a row, along axis 0"
                + ", and keep the positions on an axis of their own." * bool(cut)
                + "." * (not cut)
            )
