"""The mark `grid`, which keeps a few of a test's cases quick and marks the rest slow.

With `@pytest.mark.grid`, each value of each `parametrize` occurs in a quick case. With
`@pytest.mark.grid(seed=[0, 1])`, the other values of `seed` are left to the slow ones.
"""

import collections

import pytest


def mark_slow_cases(cases):
    """`cases` are all the items of one test function."""
    wanted = cases[0].get_closest_marker("grid").kwargs
    allowed = [
        case
        for case in cases
        if all(case.callspec.params[name] in values for name, values in wanted.items())
    ]
    for name, values in wanted.items():
        found = [case.callspec.params[name] for case in allowed]
        if missing := [x for x in values if x not in found]:
            raise ValueError(f"{cases[0].originalname} has no {name} in {missing}.")
    quick = _covering(allowed)
    for case in cases:
        if case not in quick:
            case.add_marker(pytest.mark.slow)


def _covering(cases):
    values, uses, chosen = {x: _values(x) for x in cases}, collections.Counter(), set()
    while missing := set().union(*values.values()) - set(uses):
        # Among equals, the values that were used least, so that each gets its share.
        best = max(
            cases,
            key=lambda x: (len(values[x] & missing), -sum(uses[v] for v in values[x])),
        )
        uses.update(values[best])
        chosen.add(best)
    return chosen


def _values(case):
    """One key for each `parametrize`. Values go by identity: many have no hash."""
    keys = set()
    for i, mark in enumerate(case.iter_markers("parametrize")):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        keys.add((i, *(id(case.callspec.params[name]) for name in names)))
    return keys
