"""The whole batch's loss as a function, for the optimizers that call it."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaccum._base import checks
from jaccum._base.types import Path, Tree
from jaccum._call.call import Call
from jaccum._call.settings import Settings
from jaccum._core.loss import Loss
from jaccum._lower import lower
from jaccum._rows.slices import densify
from jaccum._step import trees


def loss_of(value: Loss | Array | tuple[Loss | Array, ...]) -> Loss | Array:
    """The loss in `value_and_grad`'s value, which may also hold state and aux."""
    return value[0] if isinstance(value, tuple) else value


def scalar(loss: Loss | Array) -> Array:
    return loss.value if isinstance(loss, Loss) else loss


def functions(
    settings: Settings, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Callable[..., object]]:
    """optax's `value_fn`, `obj_fn` and `grad_fn`, each of which runs in microbatches.

    They also take a part of the parameters, as `optax.masked` passes it.
    """
    model, *rest = args

    def evaluate(params: Tree) -> tuple[Array, Tree]:
        _check_leaves(params, model)
        given = trees.merge(model, params), *rest
        value, grads = lower.value_and_grad(Call(settings, given, dict(kwargs)))
        by_path = dict(jax.tree.leaves_with_path(densify(grads)))

        def gradient_of(path: Path, x: Array) -> Array:
            return by_path[path].astype(x.dtype)

        return scalar(loss_of(value)), jax.tree.map_with_path(gradient_of, params)

    # JAX's own derivative of the loop would hold every microbatch's activations. With
    # this one, a Hessian-vector product is the loop's forward derivative.
    value_fn = jax.custom_jvp(lambda params: evaluate(params)[0])

    @value_fn.defjvp
    def _(primals: tuple[object], tangents: tuple[object]) -> tuple[Array, Array]:
        value, grads = evaluate(primals[0])
        terms = jax.tree.map(lambda g, t: jnp.sum(g * t).real, grads, tangents[0])
        return value, jnp.asarray(optax.tree.sum(terms), value.dtype)

    return {
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": lambda params, _step=None: evaluate(params)[1],
    }


def _check_leaves(params: object, model: object) -> None:
    shapes = {p: x.shape for p, x in jax.tree.leaves_with_path(trees.floats(model))}
    for path, x in jax.tree.leaves_with_path(params):
        if shapes.get(path) != x.shape:
            name = checks.leaf_name("params", path)
            raise ValueError(
                f"The optimizer evaluates the loss at a {name} of shape {x.shape}, "
                "which `fun` does not take. Remove the wrapper that rearranges the "
                "parameters, such as `optax.flatten`."
            )
