"""Checks the options of `value_and_grad` and `microbatch`, and makes `Settings`."""

import dataclasses
import numbers
import operator
from collections.abc import Mapping, Sequence

import jax

from jaccum._base import checks, mapped
from jaccum._base.types import AxisName, Fun, Leaf, Prefix, PyTree
from jaccum._call import results
from jaccum._call.settings import Argument, Settings, TileSize
from jaccum._call.trim import Trim
from jaccum._core.rules import ReduceOp

Arguments = Argument | Sequence[Argument]


def with_loss(**options: PyTree) -> Settings:
    """From all the arguments of `value_and_grad`."""
    given = options["reduction"]
    is_declared = not (given is None or _is_auto(given))
    if options["carry_state"] is None:
        options["carry_state"] = is_declared
    for option, rules, owner in [
        ("aux_reduction", results.RULES, "has_aux"),
        ("state_reduction", results.STATE_RULES, "state_argnum"),
    ]:
        options[option] = results.check_rules(option, options[option], rules)
        if jax.tree.leaves(options[option]) and not options[owner]:
            raise ValueError(f"`{option}` has nothing to act on. Set `{owner}` too.")
    for option in ("dtype", "grad_dtype"):
        options[option] = checks.float_dtypes(option, options[option])
    try:
        options["reduction"] = ReduceOp(given if is_declared else "mean")
    except ValueError as error:
        raise ValueError(f"{error} For any other loss, leave it out.") from None
    return _settings(**options, has_loss=True, is_declared=is_declared)


def without_loss(out_reduction: Prefix, **options: PyTree) -> Settings:
    """From all the arguments of `microbatch`."""
    is_auto = _is_auto(out_reduction)
    rules = None if is_auto else out_reduction
    if any(map(_is_auto, jax.tree.leaves(rules))):
        raise ValueError(
            "`out_reduction` has 'auto' for a part of the result, but that needs no "
            "other rule beside it. Leave `out_reduction` out."
        )
    return _settings(
        **options,
        aux_reduction=results.check_rules("out_reduction", rules, results.RULES),
        is_declared=not is_auto,
    )


def _is_auto(reduction: object) -> bool:
    return isinstance(reduction, str) and reduction.lower() == "auto"


def _settings(
    fun: Fun,
    microbatch_size: int | None,
    batch_argnums: Arguments,
    batch_axes: Prefix,
    key_argnums: Arguments,
    axis_name: AxisName,
    **options: PyTree,
) -> Settings:
    if microbatch_size is not None:
        microbatch_size = checks.size("microbatch_size", microbatch_size)
    options["tile_size"] = _tile_size(options["tile_size"], options["optimize"])
    batch, keys = _as_tuple(batch_argnums), _as_tuple(key_argnums)
    state, first = options.get("state_argnum"), int(options.get("has_loss", False))
    named = [*batch, *keys, *([] if state is None else [state])]
    valid = all(isinstance(x, str) or (type(x) is int and x >= first) for x in named)
    if not (batch and valid and len(set(named)) == len(named)):
        raise ValueError(
            f"batch_argnums={batch}, key_argnums={keys} and state_argnum={state} must "
            f"be distinct names, or positions from {first} up, with at least one batch."
            + " Argument 0 is the parameters."
            * first
        )
    batch_axes = _batch_axes(batch_axes, batch_argnums)
    if (trim := options["trim"]) is not None:
        _check_trim(trim, microbatch_size, options)
        if not _is_sequence(batch_argnums):
            options["trim"] = dataclasses.replace(trim, axes=(trim.axes,))
    axes = mapped.as_axes(axis_name)
    return Settings(fun, microbatch_size, batch, batch_axes, keys, axes, **options)


def _tile_size(given: object, optimize: bool) -> TileSize:
    if isinstance(given, str) and not _is_auto(given):
        raise ValueError(
            f'`tile_size` is {given!r}. Pass a number of positions, "auto" or None.'
        )
    if given is not None:
        given = "auto" if _is_auto(given) else checks.size("tile_size", given)
    return given if optimize else None


def _check_trim(trim: object, size: int | None, options: Mapping[str, object]) -> None:
    if not isinstance(trim, Trim):
        raise TypeError(
            f"`trim` is {checks.describe(trim)}. Pass "
            "`jaccum.Trim(lambda batch: batch['mask'])`."
        )
    if size is None:
        problem = (
            "needs a `microbatch_size`, which counts rows of full length. Pass one"
        )
    elif options.get("transform") is not None:
        problem = (
            "changes which rows share a microbatch, and so what `transform` would see. "
            "Leave that out"
        )
    elif "stack" in jax.tree.leaves(options["aux_reduction"]):
        problem = (
            "has a number of microbatches that depends on the data, so 'stack' has no "
            "shape. Use 'concat' with one entry for each row"
        )
    else:
        return
    raise ValueError(f"`trim` {problem}, or leave `trim` out.")


def _is_sequence(x: Leaf) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str)


def _as_tuple(entries: Leaf) -> tuple[Argument, ...]:
    return tuple(entries) if _is_sequence(entries) else (entries,)


def _batch_axes(given: Prefix, batch_argnums: Arguments) -> tuple[Prefix, ...]:
    """One prefix tree for each batch argument."""
    for path, axis in jax.tree.leaves_with_path(given):
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(
                f"{checks.leaf_name('batch_axes', path)} is {checks.describe(axis)}. "
                "Pass the axis of the rows as an int, or None for a leaf that has none."
            )
    given, count = jax.tree.map(operator.index, given), len(_as_tuple(batch_argnums))
    if not _is_sequence(batch_argnums) or given is None or isinstance(given, int):
        return (given,) * count
    if not _is_sequence(given) or len(given) != count:
        raise ValueError(
            f"`batch_axes` is {given}, but `batch_argnums` is a sequence of {count}. "
            "Pass one axis for all, or a tuple with an entry for each argument."
        )
    return tuple(given)
