"""The manual's tables, from the contents of a results file."""

from benchmarks import harness, logits, padded
from benchmarks.harness import gib, ms, times

PEER = "`optax.microbatch`"
TITLES = {
    "one-call": (
        "One call",
        {
            "jaccum": "jaccum",
            "optax": PEER,
            "with_refs": "`with_refs`",
            "unsplit": "Unsplit",
        },
    ),
    "many-calls": (
        "A window of 8 calls",
        {"jaccum": "jaccum", "optax": "`MultiSteps`", "unsplit": "Unsplit"},
    ),
    "trim": ("Lengths", padded.TITLES),
    "tiles": ("Logits", logits.TITLES),
}


def wrong_gradients(results):
    return [
        f"{table}, {row}, {name}: off by {x['error']:.1e}"
        for table, rows in results["tables"].items()
        for row, found in rows.items()
        for name, x in found.items()
        if x.get("error") is not None and not x["error"] <= results["tolerance"]
    ]


def speed_up(found, other):
    """Of jaccum over another contestant, or `None` unless both were timed."""
    ours, theirs = (found.get(name, {}).get("seconds") for name in ("jaccum", other))
    return times(theirs / ours) if ours and theirs else None


def _cell(x):
    if x is None:
        return "-"
    if "skipped" in x:
        return x["skipped"].partition(":")[0].capitalize()
    return f"{ms(x['seconds'])}, {gib(x['temporaries'])}"


def _row(row, found, names):
    error = found["jaccum"].get("error")
    return (
        row,
        *(_cell(found.get(name)) for name in names),
        *(speed_up(found, name) or "-" for name in ("optax", "unsplit")),
        "Not checked" if error is None else f"{error:.0e}",
    )


def markdown(results):
    model = ", a tiny model" if results["tiny"] else ""
    parts = [
        f"*{results['device']}{model}: time and temporaries; "
        f"jax {results['jax']}, optax {results['optax']}*\n"
    ]
    for table, (first, titles) in TITLES.items():
        if not (rows := results["tables"].get(table)):
            continue
        ratios = "Speed-up over optax", "Over unsplit"
        header = [first, *titles.values(), *ratios, "Gradient error"]
        cells = (_row(row, found, titles) for row, found in rows.items())
        parts.append(harness.markdown(header, cells))
    return "\n".join(parts)
