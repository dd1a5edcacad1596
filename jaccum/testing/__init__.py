"""Run your own training step under every way of distributing it.

The strategies, by how their names start:

- `default_strategy` and `one_device_strategy` are not mapped. One step sees the whole
  batch, and `axis_name` is `None`. `_on_worker_1` is the second device.
- `mirrored_strategy` is a `shard_map`. `_with_cpu_1_and_2` takes three devices.
- `central_storage_strategy` is one whose state returns to the host between steps.
  `_with_gpu_and_cpu` has one replica.
- `tpu_strategy` is one on all local cores, or on `_one_core`. It runs two steps in a
  `scan`, or `_one_step`.
- `pmap_strategy` is a `pmap` on two CPUs. `sharded_jit_strategy` is plain `jit` on a
  batch that two CPUs share, and is not mapped.

`shard_map` has its checks off, so `jax.grad` in a mapped step is per replica. Mode
`"eager"` is slow. The GPU and TPU strategies have not run on their hardware.

The names are those of TensorFlow's `strategy_combinations`, but for these:

- `graph_and_eager_modes` is `modes`, with `"jit"` for `"graph"`.
- For `all_strategies` and its subsets, filter `strategies_minus_tpu + tpu_strategies`,
  as by `num_replicas`.
- `mirrored_strategy_with_two_cpus` is `mirrored_strategy_with_cpu_1_and_2`.
- For `*_no_merge_call`, `tpu_strategy_packed_var` and `cloud_tpu_strategy`, take the
  plain strategy. The nearest to `tpu_strategy_spmd` is `sharded_jit_strategy`.
- For `*_optimizer_*_fn` and `optimizers_*`, `optimizers` has `"sgd"`, `"adagrad"`,
  `"rmsprop"`, and `"adam"` with optax's epsilon. Take others from optax.
- `distributions_and_*_optimizers` is `strategies_and_optimizers`.
- There is no `mirrored_strategy_with_gpu_and_cpu`, since a mesh cannot mix them. There
  is no `multi_worker_*`, `multiworker_strategies`, `parameter_server_*` or
  `DEFAULT_PARTITIONER`, since strategies run in one process.
"""

from jaccum.testing._combinations import (
    all_strategy_combinations,
    all_strategy_combinations_minus_default,
    all_strategy_minus_default_and_tpu_combinations,
    central_storage_strategy_with_gpu_and_cpu,
    central_storage_strategy_with_two_cpus,
    central_storage_strategy_with_two_gpus,
    default_strategy,
    mirrored_strategy_with_cpu_1_and_2,
    mirrored_strategy_with_one_cpu,
    mirrored_strategy_with_one_gpu,
    mirrored_strategy_with_two_gpus,
    one_device_strategy,
    one_device_strategy_gpu,
    one_device_strategy_gpu_on_worker_1,
    one_device_strategy_on_worker_1,
    optimizers,
    pmap_strategy,
    sharded_jit_strategy,
    strategies_and_optimizers,
    strategies_minus_tpu,
    strategy_minus_tpu_combinations,
    tpu_strategies,
    tpu_strategy,
    tpu_strategy_combinations,
    tpu_strategy_one_core,
    tpu_strategy_one_step,
    tpu_strategy_one_step_one_core,
)
from jaccum.testing._devices import set_virtual_cpus_to_at_least
from jaccum.testing._strategy import Strategy, modes

__all__ = [
    "Strategy",
    "all_strategy_combinations",
    "all_strategy_combinations_minus_default",
    "all_strategy_minus_default_and_tpu_combinations",
    "central_storage_strategy_with_gpu_and_cpu",
    "central_storage_strategy_with_two_cpus",
    "central_storage_strategy_with_two_gpus",
    "default_strategy",
    "mirrored_strategy_with_cpu_1_and_2",
    "mirrored_strategy_with_one_cpu",
    "mirrored_strategy_with_one_gpu",
    "mirrored_strategy_with_two_gpus",
    "modes",
    "one_device_strategy",
    "one_device_strategy_gpu",
    "one_device_strategy_gpu_on_worker_1",
    "one_device_strategy_on_worker_1",
    "optimizers",
    "pmap_strategy",
    "set_virtual_cpus_to_at_least",
    "sharded_jit_strategy",
    "strategies_and_optimizers",
    "strategies_minus_tpu",
    "strategy_minus_tpu_combinations",
    "tpu_strategies",
    "tpu_strategy",
    "tpu_strategy_combinations",
    "tpu_strategy_one_core",
    "tpu_strategy_one_step",
    "tpu_strategy_one_step_one_core",
]
