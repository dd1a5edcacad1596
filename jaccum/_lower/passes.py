"""The whole batch's values, each made once: directly, or in microbatches."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import jax

from jaccum._call.call import Call, Inputs
from jaccum._call.settings import Settings
from jaccum._call.trim import Trim
from jaccum._loop import mapping
from jaccum._lower import head, trimming
from jaccum._lower.cut import Cut, Side
from jaccum._lower.head import Head
from jaccum._partition import graph, replay
from jaccum._partition.graph import Value
from jaccum._partition.replay import Values


class Passes:
    """Makes the values that come before the tail.

    All passes have the same microbatches, and so draw the same random numbers.

    Attributes:
        env: The values that are known.
    """

    def __init__(
        self, call: Call, cut: Cut, inputs: Inputs, trained: Collection[int] | None
    ) -> None:
        self._call, self._cut, self._inputs = call, cut, inputs
        types = jax.tree.map(jax.typeof, inputs)
        self._trimming = trimming.prepare(call, cut, types, trained)
        self.env: Values = dict(zip(cut.inputs, jax.tree.leaves(inputs), strict=True))
        self._direct = [
            node
            for node, side in cut.sides.items()
            if side is not Side.TAIL and node not in cut.looped
        ]

    def head(self, results: Sequence[Value], silent: bool) -> Head:
        """The head that makes `results`, once all that it reads has been made."""
        part = Head(self._call, self._cut, self._trimming, results, silent)
        if reads := part.reads:
            self.make(reads)
        return part

    def trim(self, skipped: int = 0) -> Trim | None:
        """For a batch of the call's `Inputs`, less some shared ones, and then more."""
        if self._trimming is None:
            return None
        trim, axes = self._trimming.trim, self._trimming.axes
        own = axes._replace(shared=axes.shared[skipped:])
        return dataclasses.replace(trim, axes=((own, None),))

    def from_loop(self, values: Iterable[Value]) -> list[Value]:
        """What is still needed from the microbatches, to make `values`."""
        _, reads = graph.needed(self._direct, values, self.env)
        return [x for x in reads if x in self._cut.makers and x not in self.env]

    def make(self, values: Collection[Value], silent: bool = True) -> None:
        """Adds `values` to `env`. Unless `silent`, the head prints what it prints."""
        self.head(self.from_loop(values), silent)
        part = self.head(self.from_loop(values), silent)  # Its reads may have had some.
        if part.nodes:
            self._run(part)
        replay.run_whole(graph.needed(self._direct, values, self.env)[0], self.env)

    def _run(self, part: Head) -> None:
        call, (extras, axes) = self._call, part.extras(self.env, {})
        settings = Settings(
            lambda batch: part.run(*batch),
            call.settings.microbatch_size,
            batch_argnums=(0,),
            batch_axes=((head.axes_of(call), axes),),
            key_argnums=(),
            axes=call.replicas.unbound,
            aux_reduction=list(map(head.rule, part.results)),
            optimize=call.settings.optimize,
            trim=self.trim(),
        )
        loop = Call(settings, [(self._inputs, extras)], {})
        # A gradient's own derivative is JAX's, which can be a Hessian-vector product.
        results = mapping.evaluate(loop, own_backward=not call.settings.has_loss)
        restored = map(head.restore, part.results, results)
        self.env.update(zip(part.results, restored, strict=True))
