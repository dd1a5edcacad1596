"""The one place that sends a call through "auto", or straight to the loops."""

from collections.abc import Sequence

from jax import Array

from jaccum._base.types import PyTree
from jaccum._call.call import Call
from jaccum._loop import gradient, mapping
from jaccum._loop.parameters import Parameter
from jaccum._lower import gradient as auto_gradient
from jaccum._lower import mapping as auto_mapping


def value_and_grad(call: Call) -> tuple[PyTree, PyTree]:
    return (auto_gradient if call.settings.is_auto else gradient).value_and_grad(call)


def add_to(
    call: Call, params: Sequence[Parameter], sums: Sequence[Array | None]
) -> gradient.Added:
    layer = auto_gradient if call.settings.is_auto else gradient
    return layer.add_to(call, params, sums)


def evaluate(call: Call) -> PyTree:
    return (auto_mapping if call.settings.is_auto else mapping).evaluate(call)
