"""`value_and_grad`, `train_step` and `check` for Flax NNX. Nothing else needs Flax."""

from collections.abc import Callable
from typing import ParamSpec

import optax

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        "`jaccum.nnx` needs Flax, which could not be imported. Run `pip install flax`, "
        "or install jaccum's `nnx` extra, which also picks a JAX that Flax runs on. "
        "The rest of jaccum works without it."
    ) from error

from jaccum import _api
from jaccum._base.types import PyTree
from jaccum._call.settings import Settings
from jaccum._nnx import gradient, rules
from jaccum._nnx.step import TrainStep
from jaccum._step import train

__all__ = ["check", "train_step", "value_and_grad"]

_P = ParamSpec("_P")


def value_and_grad(
    fun: Callable[_P, object],
    *,
    microbatch_size: int | None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    **options: object,
) -> Callable[_P, tuple[PyTree, nnx.State]]:
    """Like `nnx.value_and_grad` on the whole batch, in one microbatch's memory.

    It needs Flax, and `import jaccum.nnx`. It works inside and outside `nnx.jit`.

    Variables that `fun` changes, such as batch statistics, metrics and random streams,
    end as they would for the whole batch, in the model and in other NNX arguments.
    Variables that it only reads, such as a frozen base model, are not copied and have
    no sum. A parameter that a layer overwrites whatever the batch is, as
    `nnx.WeightNorm` does, is written back once.

    With a `reduction`, they are carried from one microbatch to the next, and streams
    differ per microbatch, replica and call. With `carry_state=False` too, every
    microbatch gets the variables that came in, so running averages move once a call.

    Args:
        fun: Takes the model first, and returns the loss or `(loss, aux)`. It may change
            the values of variables, but not add or remove any.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all.
        wrt: An NNX filter of the model's variables to differentiate.
        **options: Those of `jaccum.value_and_grad`. Masks and prefix trees are laid out
            like `nnx.state(model, wrt)`. Unless there is a `state_argnum`,
            `state_reduction` is one rule for all that changes, or a nested mapping
            from some of the model's attributes to rules: `{"router": {"load": "sum"}}`.

    Returns:
        A function of `fun`'s arguments that returns `(value, grads)`, where `grads` is
            laid out like `nnx.state(model, wrt)`.

    Examples:
        >>> from flax import nnx
        >>> import jaccum.nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> grad_fn = jaccum.nnx.value_and_grad(
        ...     lambda model, rows: model(rows).mean(), microbatch_size=2
        ... )
        >>> _, grads = grad_fn(model, jnp.arange(5.0)[:, None])
        >>> print(f"{grads['kernel'][0, 0]:.1f}")
        2.0
    """
    if "argnums" in options:
        raise TypeError(
            "`argnums` is not an option: the model is argument 0. For "
            "`argnums=nnx.DiffState(0, filter)`, write `wrt=filter`."
        )
    state_rules = rules.take(options)
    settings = _api.gradient_settings(fun, microbatch_size=microbatch_size, **options)
    return gradient.value_and_grad(settings, state_rules, wrt)


def train_step(
    fun: Callable[..., object],
    *,
    microbatch_size: int | None = None,
    donate: bool = False,
    **options: object,
) -> TrainStep:
    """One compiled step that equals `value_and_grad` and `optimizer.update`.

    It is `jaccum.train_step` with the `tx` and the `wrt` of an `nnx.Optimizer`, and
    works inside and outside `nnx.jit`. Over `accumulate` it passes each call's weight
    and value, and adds the gradient straight into the window's sum.

    - `step(model, optimizer, *args, flush=False, tx_kwargs=None, **kwargs)` returns
      `fun`'s value. It changes `model`, `optimizer` and the NNX objects among the
      arguments in place. `optimizer.step` counts calls.
    - `step.lower(...)` takes the same arguments, and gives the program, for
      `fit_microbatch_size` and `memory_analysis`.
    - `step.merge(optimizer)` is for `accumulate(axis_name=...)` on a mesh, where the
      first call gives each replica its own open window. It adds those up in place, so
      that a checkpoint fits a new optimizer on any number of devices.

    Args:
        fun: The loss, as in `value_and_grad`. It does not get the optimizer.
        microbatch_size: The most rows that `fun` sees at once, or `None` for all.
        donate: Reuse the buffers of the trained variables and of the optimizer. An
            earlier `nnx.state` or `nnx.clone` of them is then invalid.
        **options: Those of `value_and_grad`, but for `wrt`.

    Returns:
        The step.

    Examples:
        >>> from flax import nnx
        >>> import jaccum.nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> tx = jaccum.accumulate(optax.sgd(1.0), every=2)
        >>> optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> step = jaccum.nnx.train_step(lambda model, rows: model(rows).mean())
        >>> for _ in range(2):
        ...     value = step(model, optimizer, jnp.ones((4, 1)))
        ...     print(f"{model.bias[0]:.1f}")
        0.0
        -1.0
    """
    if "wrt" in options or "argnums" in options:
        raise TypeError(
            "The step trains the variables that its optimizer is for. Pass `wrt` to "
            "`nnx.Optimizer` alone."
        )
    state_rules = rules.take(options)

    def settings_for(tx: optax.GradientTransformation) -> Settings:
        return train.settings_for(fun, tx, microbatch_size, options)

    settings_for(optax.identity())  # Refuses bad options before the first call.
    return TrainStep(settings_for, state_rules, bool(donate))


def check(
    fun: Callable[..., object],
    model: object,
    *args: object,
    microbatch_size: int | None = 1,
    tolerance: float | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    **options: object,
) -> float:
    """`jaccum.check` for an NNX model, which it leaves as it is.

    Args:
        fun: The loss, as in `value_and_grad`.
        model: Its first argument.
        *args: The others, with a small batch.
        microbatch_size: As in `jaccum.check`.
        tolerance: As in `jaccum.check`.
        wrt: An NNX filter of the model's variables to differentiate.
        **options: Those of `value_and_grad`.

    Returns:
        The gradient's relative error.

    Raises:
        ValueError: If that is above `tolerance`, or other results differ.

    Examples:
        >>> from flax import nnx
        >>> import jaccum.nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> rows = jnp.arange(4.0)[:, None]
        >>> jaccum.nnx.check(lambda model, x: model(x).mean(), model, rows) < 1e-6
        True
    """
    state_rules = rules.take(options)
    settings = _api.gradient_settings(fun, microbatch_size=microbatch_size, **options)
    return gradient.check(settings, state_rules, wrt, (model, *args), tolerance)
