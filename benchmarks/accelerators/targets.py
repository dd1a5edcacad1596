"""Devices that can be compiled for, and the cost of a program on them."""

import dataclasses
import math
import pathlib
import re
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from benchmarks import hlo

# The accelerator's own back end would look for its hardware.
jax.config.update("jax_platforms", "cpu")


class Cost(NamedTuple):
    """One update on one device. `work` is an H100's bytes moved, or a v5p's cycles."""

    work: int
    temporaries: int
    peak: int
    communicated: int
    kernels: int


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    title: str
    memory: int
    quantity: str
    dump: pathlib.Path | None = None

    def mesh(self, axis_type=AxisType.Auto, **sizes):
        if self.name == "v5p":
            topology = topologies.get_topology_desc("v5p:2x2x1", "tpu")
        else:
            topology = topologies.get_topology_desc(
                self.name,
                "cuda",
                target_config=_H100.read_text(),
                topology=f"1x1x{math.prod(sizes.values())}",
            )
        devices = np.array(topology.devices[: math.prod(sizes.values())])
        shape, types = tuple(sizes.values()), (axis_type,) * len(sizes)
        return Mesh(devices.reshape(shape), tuple(sizes), axis_types=types)

    def on_one_device(self, tree):
        return place(tree, NamedSharding(self.mesh(device=1), jax.P()))

    def cost(self, lowered, label, calls=1, closes=True, trips=None):
        """Compiles a program, and counts `calls` of it, of which the last `closes`.

        The only conditional in one call's loop clears a batch that is all padding.
        """
        compiled = lowered.compile()
        if self.dump:
            name = "-".join(re.findall(r"\w+", f"{self.name} {label}".lower()))
            self.dump.mkdir(parents=True, exist_ok=True)
            (self.dump / f"{name}.hlo").write_text(compiled.as_text())
        idle, closing = (
            hlo.work(compiled, closing=x, trips=trips) for x in (False, closes)
        )
        pairs = zip(idle, closing, strict=True)
        total = hlo.Work(*((calls - 1) * a + b for a, b in pairs))
        return Cost(
            total.cycles if self.name == "v5p" else total.moved,
            hlo.temporaries(compiled),
            hlo.peak(compiled),
            total.communicated,
            total.kernels,
        )

    def show(self, work):
        return f"{work / 1e6:.1f}M" if self.name == "v5p" else f"{work / 1e9:.1f}"


_H100 = pathlib.Path(__file__).with_name("h100.textproto")
TARGETS = {
    "h100": Target("h100", "H100", 80 * 10**9, "GB moved"),
    "v5p": Target("v5p", "TPU v5p", 95 * 10**9, "Cycles"),
}


def place(tree, shardings):
    """The shapes of `tree`, with a prefix tree of shardings."""
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        tree,
        jax.tree.broadcast(shardings, tree),
    )
