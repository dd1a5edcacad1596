"""The named strategies and optimizers, and lists of them to parametrize tests with."""

import functools
from collections.abc import Callable, Sequence

import optax

from jaccum.testing._strategy import Strategy, modes

_mirrored = functools.partial(Strategy, _mapping="shard_map")
_central = functools.partial(_mirrored, _carry_on_host=True)

default_strategy = Strategy("default_strategy")
one_device_strategy = Strategy("one_device_strategy", "cpu")
one_device_strategy_gpu = Strategy("one_device_strategy_gpu", "gpu")
one_device_strategy_on_worker_1 = Strategy(
    "one_device_strategy_on_worker_1", "cpu", (1,)
)
one_device_strategy_gpu_on_worker_1 = Strategy(
    "one_device_strategy_gpu_on_worker_1", "gpu", (1,)
)
mirrored_strategy_with_one_cpu = _mirrored("mirrored_strategy_with_one_cpu", "cpu")
mirrored_strategy_with_cpu_1_and_2 = _mirrored(
    "mirrored_strategy_with_cpu_1_and_2", "cpu", (1, 2)
)
mirrored_strategy_with_one_gpu = _mirrored("mirrored_strategy_with_one_gpu", "gpu")
mirrored_strategy_with_two_gpus = _mirrored(
    "mirrored_strategy_with_two_gpus", "gpu", (0, 1)
)
central_storage_strategy_with_two_cpus = _central(
    "central_storage_strategy_with_two_cpus", "cpu", (0, 1)
)
central_storage_strategy_with_two_gpus = _central(
    "central_storage_strategy_with_two_gpus", "gpu", (0, 1)
)
central_storage_strategy_with_gpu_and_cpu = _central(
    "central_storage_strategy_with_gpu_and_cpu", "gpu"
)
pmap_strategy = Strategy("pmap_strategy", "cpu", (0, 1), "pmap")
sharded_jit_strategy = Strategy("sharded_jit_strategy", "cpu", (0, 1))
tpu_strategy = _mirrored("tpu_strategy", "tpu", None, _steps_per_scan=2)
tpu_strategy_one_step = _mirrored(
    "tpu_strategy_one_step", "tpu", None, _steps_per_scan=1
)
tpu_strategy_one_core = _mirrored("tpu_strategy_one_core", "tpu", _steps_per_scan=2)
tpu_strategy_one_step_one_core = _mirrored(
    "tpu_strategy_one_step_one_core", "tpu", _steps_per_scan=1
)

strategies_minus_tpu = [
    default_strategy,
    one_device_strategy,
    one_device_strategy_gpu,
    one_device_strategy_on_worker_1,
    one_device_strategy_gpu_on_worker_1,
    mirrored_strategy_with_one_cpu,
    mirrored_strategy_with_cpu_1_and_2,
    mirrored_strategy_with_one_gpu,
    mirrored_strategy_with_two_gpus,
    central_storage_strategy_with_two_cpus,
    central_storage_strategy_with_two_gpus,
    central_storage_strategy_with_gpu_and_cpu,
    pmap_strategy,
    sharded_jit_strategy,
]
"""Every strategy that needs no TPU."""

tpu_strategies = [
    tpu_strategy,
    tpu_strategy_one_step,
    tpu_strategy_one_core,
    tpu_strategy_one_step_one_core,
]
"""Every strategy that needs a TPU."""

optimizers: dict[str, Callable[[], optax.GradientTransformation]] = {
    "sgd": lambda: optax.sgd(0.2),
    "adagrad": lambda: optax.adagrad(0.001),
    "adam": lambda: optax.adam(0.001),
    "rmsprop": lambda: optax.rmsprop(0.001),
}
"""Functions of no arguments that build an optimizer, by name."""


def _minus_default(pairs: Sequence[tuple[Strategy, str]]) -> list[tuple[Strategy, str]]:
    return [pair for pair in pairs if pair[0] is not default_strategy]


def strategy_minus_tpu_combinations() -> list[tuple[Strategy, str]]:
    """Every `(strategy, mode)` that needs no TPU."""
    return [(strategy, mode) for strategy in strategies_minus_tpu for mode in modes]


def tpu_strategy_combinations() -> list[tuple[Strategy, str]]:
    """Every TPU strategy, with the mode `"jit"`: its steps run in a compiled loop."""
    return [(strategy, "jit") for strategy in tpu_strategies]


def all_strategy_combinations() -> list[tuple[Strategy, str]]:
    """Every `(strategy, mode)`."""
    return strategy_minus_tpu_combinations() + tpu_strategy_combinations()


def all_strategy_combinations_minus_default() -> list[tuple[Strategy, str]]:
    """Every `(strategy, mode)` but those of `default_strategy`."""
    return _minus_default(all_strategy_combinations())


def all_strategy_minus_default_and_tpu_combinations() -> list[tuple[Strategy, str]]:
    """Every `(strategy, mode)` that needs no TPU, but those of `default_strategy`."""
    return _minus_default(strategy_minus_tpu_combinations())


def strategies_and_optimizers() -> list[tuple[Strategy, str, str]]:
    """Every `(strategy, mode, name)`, where `name` is a key of `optimizers`."""
    return [
        (*pair, name) for pair in all_strategy_combinations() for name in optimizers
    ]
