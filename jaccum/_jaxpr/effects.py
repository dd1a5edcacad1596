"""A program's side effects: finding them, and running it without them."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from jaccum._base import mapped
from jaccum._base.types import Axes
from jaccum._jaxpr import jaxprs
from jaccum._jaxpr.jaxprs import Equation, Jaxpr, Program, Variable


def _effects(program: Program) -> Iterator[Hashable | None]:
    """For each one, the axis that it exchanges values over, if any."""
    for eqn in jaxprs.walk(program):
        # These two name a mapped axis, but exchange nothing over it.
        if jaxprs.name(eqn) in ("pvary", "axis_index") or jaxprs.subprograms(eqn):
            continue
        yield from (getattr(x, "name", None) for x in eqn.effects)
        named = eqn.params.get("axis_name", ())  # `ppermute` declares no effect.
        yield from named if isinstance(named, tuple | list) else [named]


def has_effects(program: Program) -> bool:
    """Whether it prints, calls back, writes to a reference or has a collective."""
    return any(True for _ in _effects(program))


def collective_axes(program: Program) -> set[Hashable]:
    """The mapped axes over which it exchanges values."""
    return {name for name in _effects(program) if name is not None}


def uses_axes(program: Program, axes: Axes) -> bool:
    return not collective_axes(program).isdisjoint(axes)


def names_axes(program: Program, axes: Axes) -> bool:
    """Whether it has a collective over one of `axes`, or asks for its index there."""
    indices = (x for x in jaxprs.walk(program) if jaxprs.name(x) == "axis_index")
    named = (mapped.as_axes(x.params["axis_name"]) for x in indices)
    return bool(axes) and (
        uses_axes(program, axes) or any({*x} & {*axes} for x in named)
    )


def calls_back(program: Program) -> bool:
    return any(jaxprs.name(eqn) == "io_callback" for eqn in jaxprs.walk(program))


def reads_own_writes(program: Program, outputs: Sequence[int]) -> bool:
    """Whether `outputs` may come from an outer reference that `program` writes."""
    if not any(jaxprs.name(x) in ("swap", "addupdate") for x in jaxprs.walk(program)):
        return False
    part = silence(program._replace(outputs=[program.outputs[i] for i in outputs]))
    outer = filter(jaxprs.is_reference, (*program.constants, *program.inputs))
    read = (x for eqn in part.equations for x in jaxprs.variables(eqn.invars))
    return not {*outer}.isdisjoint(read)


def needed(
    program: Program, keep: Callable[[Equation], bool] = lambda x: bool(x.effects)
) -> list[Equation]:
    """The equations that make its outputs or are to `keep`: those with an effect."""
    used, kept = set(jaxprs.variables(program.outputs)), []
    for eqn in reversed(program.equations):
        if keep(eqn) or not used.isdisjoint(eqn.outvars):
            used.update(jaxprs.variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def silence(program: Program) -> Program:
    """Drops what no output needs, even a side effect such as `jax.debug.print`."""
    outer = {*program.constants, *program.inputs}
    return program._replace(equations=_silence(program, outer))


def _silence(program: Program, outer: set[Variable]) -> list[Equation]:
    def writes(eqn: Equation) -> bool:
        """Whether it may write to a reference that the program itself reads."""
        own = (x for x in jaxprs.variables(eqn.invars) if x not in outer)
        return bool(eqn.effects) and any(map(jaxprs.is_reference, own))

    return [_silence_inside(x) if x.effects else x for x in needed(program, writes)]


def _silence_inside(eqn: Equation) -> Equation:
    def remaining(owner: Equation | Jaxpr, inside: Sequence[Equation]) -> set[object]:
        kinds = {type(effect) for inner in inside for effect in inner.effects}
        return {effect for effect in owner.effects if type(effect) in kinds}

    def quiet(jaxpr: Jaxpr) -> Jaxpr:
        equations = _silence(jaxprs.program(jaxpr), set())
        return jaxprs.edit(jaxpr, eqns=equations, effects=remaining(jaxpr, equations))

    if not jaxprs.subprograms(eqn):
        return eqn
    if jaxprs.is_high_level(eqn) and jaxprs.remat_options(eqn):
        body = jaxprs.body(eqn)
        return jaxprs.with_body(eqn, body._replace(equations=_silence(body, set())))
    eqn = eqn.replace(params=jaxprs.map_params(eqn, jaxprs.is_jaxpr, quiet))
    inside = [inner for sub in jaxprs.subprograms(eqn) for inner in sub.equations]
    return eqn.replace(effects=remaining(eqn, inside))
