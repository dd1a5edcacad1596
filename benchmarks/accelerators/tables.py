"""One table for each section. `chosen` says which rows and contestants to compile."""

import dataclasses
import functools
import re
import time
from typing import NamedTuple

import jax

import jaccum
from benchmarks import hlo, logits, padded, resnet
from benchmarks.accelerators import auto, many_calls, meshes, one_call
from benchmarks.accelerators.decoder import FULL, SMALL
from benchmarks.harness import gib, table, times

PAIR = ("jaccum", "optax")
BLANK = "-"


class Chosen(NamedTuple):
    rows: str = ""
    contestants: tuple[str, ...] = tuple(one_call.CONTESTANTS)

    def costs(self, cost, rows, contestants=PAIR):
        """Yields each row with its contestants' costs, `None` for those left out."""
        for row in rows:
            if re.search(self.rows, str(row), re.I):
                wanted = self.contestants
                yield row, [cost(row, c) if c in wanted else None for c in contestants]


def _cells(costs, field, show):
    return [show(getattr(cost, field)) if cost else BLANK for cost in costs]


def _in_gib(nbytes):
    return f"{nbytes / 2**30:.2f}"


def _ratio(a, b, field, least=1):
    if a and b and getattr(b, field) >= least:
        return f"{getattr(a, field) / getattr(b, field):.2f}x"
    return BLANK


def _work_and_memory(target, costs):
    ours, peer = costs[:2]
    return [
        *_cells(costs, "work", target.show),
        _ratio(peer, ours, "work"),
        *_cells(costs, "temporaries", _in_gib),
        _ratio(ours, peer, "temporaries", least=2**20),
    ]


def _header(target, *others):
    work = [f"{target.quantity}: jaccum", *others, "optax / jaccum"]
    return [*work, "Temporaries (GiB): jaccum", *others, "jaccum / optax"]


def one_call_table(target, decoder, chosen):
    cost = functools.partial(one_call.cost, target, decoder)
    rows = chosen.costs(cost, one_call.models(decoder), one_call.CONTESTANTS)
    table(
        ["Layers", *_header(target, "optax", "`with_refs`", "Unsplit")],
        ([row, *_work_and_memory(target, costs)] for row, costs in rows),
    )


def many_calls_table(target, decoder, chosen):
    cost = functools.partial(many_calls.cost, target, decoder)
    rows = chosen.costs(cost, [*many_calls.UPDATES, *many_calls.models(decoder)])
    table(
        ["A window of 8 calls", *_header(target, "`MultiSteps`")],
        ([row, *_work_and_memory(target, costs)] for row, costs in rows),
    )


def trim_table(target, decoder, chosen):
    """Bytes are left out: a loop's trips depend on the lengths, and not on the HLO."""

    def cost(row, trimmed):
        work = padded.WORKLOADS[row]
        model, start = work.model(decoder), time.process_time()
        arguments = model.params(), model.batch(len(work.lengths))
        grad_fn = one_call.ours(model, work.size, trim=padded.TRIM if trimmed else None)
        compiled = jax.jit(grad_fn).lower(*target.on_one_device(arguments)).compile()
        return hlo.temporaries(compiled), time.process_time() - start

    def cells(row, _):
        # The first pays for starting the compiler, which then counts against `trim`.
        (ours, slow), (plain, fast) = cost(row, True), cost(row, False)
        seconds = f"{slow:.0f} s", f"{fast:.0f} s", times(slow / fast)
        return _in_gib(ours), _in_gib(plain), times(ours / plain), *seconds

    rows = chosen.costs(cells, padded.REAL, ("jaccum",))
    versus = ["Without", "Ratio"]
    table(
        ["Lengths", "Temporaries (GiB): `trim`", *versus, "Compiling: `trim`", *versus],
        ((row, *found) for row, [found] in rows if found),
    )


def auto_table(target, decoder, chosen):
    def cells(row, costs):
        work, memory = (
            _cells(costs, "work", target.show),
            _cells(costs, "temporaries", _in_gib),
        )
        return (
            row,
            *work,
            _ratio(*costs, "work"),
            *memory,
            _ratio(*costs, "temporaries"),
        )

    cost, names = functools.partial(auto.cost, target, decoder), auto.CONTESTANTS
    rows = chosen._replace(contestants=names).costs(cost, auto.ROWS, names)
    others = ["Declared", "Ratio"]
    table(
        [
            "Loss",
            f"{target.quantity}: unchanged",
            *others,
            "Temporaries (GiB): unchanged",
            *others,
        ],
        (cells(*row) for row in rows),
    )


def stages_table(target, decoder, chosen):
    model = resnet.IMAGENET if decoder is FULL else resnet.TINY

    def cells(row, _):
        start = time.process_time()
        arguments = target.on_one_device(model.shapes())
        lowered = jax.jit(resnet.CONTESTANTS[row](model)).lower(*arguments)
        cost = target.cost(lowered, f"stages {row}", closes=False)
        seconds = f"{time.process_time() - start:.0f} s"
        return target.show(cost.work), _in_gib(cost.temporaries), seconds

    rows = chosen.costs(cells, resnet.CONTESTANTS, ("jaccum",))
    table(
        ["ResNet-18", target.quantity, "Temporaries (GiB)", "Compiling"],
        ((row, *found) for row, [found] in rows if found),
    )


def tiles_table(target, decoder, chosen):
    """Every position counts, so every tile runs."""
    models = {
        "Gemma-3-270M's": logits.GEMMA,
        "Qwen3-0.6B's, 2 rows": logits.QWEN,
        "Qwen's, 1 row": dataclasses.replace(logits.QWEN, length=logits.TOKENS),
    }
    if decoder is SMALL:
        models = dict.fromkeys(models, logits.SMALL)
    models["Gemma's, a policy's loss"] = logits.policy(models["Gemma-3-270M's"])

    def cost(row, contestant):
        model, start = models[row], time.process_time()
        size = logits.TOKENS // model.length
        arguments = target.on_one_device(
            (model.params(), model.batch(size * one_call.MICROBATCHES))
        )
        lowered = jax.jit(logits.contestants(model, size)[contestant]).lower(*arguments)
        trips = logits.trips(model)
        found = target.cost(
            lowered, f"tiles {row} {contestant}", closes=False, trips=trips
        )
        return found, time.process_time() - start

    def cells(row, found):
        costs = ours, _, peer = [x and x[0] for x in found]
        return (
            row,
            *_cells(costs, "work", target.show),
            _ratio(ours, peer, "work"),
            *_cells(costs, "temporaries", _in_gib),
            _ratio(ours, peer, "temporaries"),
            times(found[0][1] / found[1][1]) if found[0] and found[1] else BLANK,
        )

    wanted = (*chosen.contestants, *["untiled"] * ("jaccum" in chosen.contestants))
    table(
        [
            "Sizes",
            f"{target.quantity}: tiles",
            *("Without", "optax", "Bytes / optax's"),
            "Temporaries (GiB): tiles",
            *("Without", "optax", "Memory / optax's"),
            "Compiling: tiles / without",
        ],
        (
            cells(*x)
            for x in chosen._replace(contestants=wanted).costs(
                cost, models, logits.TITLES
            )
        ),
    )


def lengths_table(target, decoder, _):
    model = logits.GEMMA if decoder is FULL else logits.SMALL
    lengths = 1024, 2048, 4096, 8192

    def cell(contestant, length):
        own = dataclasses.replace(model, length=length)
        arguments = target.on_one_device(
            (own.params(), own.batch(one_call.MICROBATCHES))
        )
        lowered = jax.jit(logits.contestants(own, 1)[contestant]).lower(*arguments)
        return _in_gib(hlo.temporaries(lowered.compile()))

    table(
        ["Temporaries (GiB) by length", *map(str, lengths)],
        (
            [title, *(cell(name, n) for n in lengths)]
            for name, title in logits.TITLES.items()
        ),
    )


def meshes_table(target, _, chosen):
    decoder = SMALL  # Twenty programs of the full size would take long to compile.

    def cells(row, costs):
        gradient = hlo.nbytes(meshes.model_of(decoder, row).params())
        sent = _cells(costs, "communicated", lambda n: f"{n / gradient:.2f}")
        return row, *sent, *_cells(costs, "peak", _in_gib)

    rows = chosen.costs(functools.partial(meshes.cost, target, decoder), meshes.FORMS)
    table(
        [
            "Form",
            "Gradients communicated: jaccum",
            "optax",
            "Peak (GiB): jaccum",
            "optax",
        ],
        (cells(*row) for row in rows),
    )


def fit_table(target, decoder, chosen):
    sizes, tx = [1, 2, 4, 8, 16, 32, 64, 128, 256], many_calls.CLIPPED

    def fit(model):
        params = model.params()
        state, batch = jax.eval_shape(tx.init, params), model.batch(sizes[-1])

        @functools.cache
        def lower(size):
            step = jaccum.train_step(model.loss, tx, microbatch_size=size, donate=True)
            return step.lower(*target.on_one_device((params, state, batch)))

        size = jaccum.fit_microbatch_size(lower, sizes, memory=target.memory)
        tried = f"{lower.cache_info().currsize} of {len(sizes)}"
        return size, gib(hlo.peak(lower(size).compile())), gib(target.memory), tried

    models = {"Scanned and checkpointed": decoder}
    rows = chosen.costs(lambda row, _: fit(models[row]), models, ("jaccum",))
    table(
        ["Layers", "Size found", "Its peak memory", "Budget", "Sizes compiled"],
        ((row, *found) for row, [found] in rows if found),
    )


SECTIONS = {
    "one-call": one_call_table,
    "many-calls": many_calls_table,
    "auto": auto_table,
    "stages": stages_table,
    "trim": trim_table,
    "tiles": tiles_table,
    "lengths": lengths_table,
    "meshes": meshes_table,
    "fit": fit_table,
}
