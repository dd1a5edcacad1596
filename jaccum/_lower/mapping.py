"""`microbatch` with `out_reduction="auto"`. JAX differentiates its parts in turn."""

import jax

from jaccum._base import checks
from jaccum._base.types import PyTree
from jaccum._call.call import Call, Inputs
from jaccum._core.rules import ReduceOp
from jaccum._lower import advice, replicas, traces
from jaccum._lower.cut import Cut, Side
from jaccum._lower.passes import Passes
from jaccum._partition import graph, replay
from jaccum._partition.derivatives import StaleRuleError


def evaluate(call: Call) -> PyTree:
    floats = {i for i, x in enumerate(call.inputs.shared) if checks.is_inexact_array(x)}
    inputs, bound = replicas.own_inputs(call, floats), call.replicas.bound
    types, cut = jax.tree.map(jax.typeof, inputs), None
    if traces.is_split(call):
        try:
            cut = Cut(call, types, None)
        except StaleRuleError:
            advice.warn_of_stale_rule()
    if cut is None:
        result = advice.run(call, inputs)
    else:
        advice.warn_of_cut(cut)
        result = _split(call, cut, inputs)
    if not bound:
        return result
    cut = cut or advice.try_cut(call, types, None)
    if cut is None:
        return replicas.join(result, bound, ReduceOp.MEAN)
    likes = cut.trace.result(cut.outputs)
    for x in replicas.averaged(likes) if replicas.are_several(call) else ():
        advice.warn_unless_plain(cut, x, ReduceOp.MEAN, in_window=False)
    return replicas.join(result, bound, ReduceOp.MEAN, likes)


def _split(call: Call, cut: Cut, inputs: Inputs) -> PyTree:
    passes, tail = Passes(call, cut, inputs, None), cut.nodes(Side.TAIL)
    _, reads = graph.needed(tail, cut.outputs, keep=lambda _: True)
    passes.make(reads, silent=False)
    replay.run_whole(tail, passes.env)
    return cut.trace.result([replay.read(passes.env, x) for x in cut.outputs])
