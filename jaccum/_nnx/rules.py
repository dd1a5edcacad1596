"""`state_reduction` for the variables of NNX objects."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
from flax import nnx
from flax.typing import PathParts

from jaccum._base import keys
from jaccum._call import results
from jaccum._nnx.objects import Arguments, Variables

Rules: TypeAlias = dict[PathParts, str]
"""Each rule, by the start of the paths that it is for."""


def take(options: dict[str, object]) -> Rules:
    """Takes `state_reduction` out of the options, unless it is for `state_argnum`."""
    if options.get("state_argnum") is not None:
        return {}
    given = options.pop("state_reduction", None)
    given = results.check_rules("state_reduction", given, results.STATE_RULES)
    if not isinstance(given, Mapping):
        return dict(((), rule) for rule in jax.tree.leaves(given))
    pairs = nnx.to_flat_state(nnx.State({0: given}))
    return {path: rule for path, x in pairs for rule in jax.tree.leaves(x)}


def check(rules: Rules, variables: Variables, arguments: Arguments) -> None:
    for start in rules:
        if not any(path[: len(start)] == start for path in variables):
            raise ValueError(
                f"`state_reduction` has a rule for {arguments.name(start)}, where the "
                "model has no variable. Use the keys of `nnx.state(model)`."
            )


def has_keys(x: object) -> bool:
    return any(map(keys.is_typed, jax.tree.leaves(x)))


def rule_of(path: PathParts, rules: Rules, variables: Variables) -> str | None:
    if has_keys(variables[path]):
        return None
    found = (rule for start, rule in rules.items() if path[: len(start)] == start)
    # The total and the count of an average add up, over replicas and over microbatches.
    is_average = path[-1] in ("total", "count") and all(
        isinstance(variables.get((*path[:-1], name)), nnx.metrics.MetricState)
        for name in ("total", "count")
    )
    return next(found, "sum" if is_average else None)
