"""Runs benchmarks, and rewrites their tables, the plots and the README's figures."""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import time

from benchmarks import gpu, headline, pages, plot
from benchmarks.gpu import tables

ROOT = pathlib.Path(__file__).parents[1]
PAGE = ROOT / "docs/benchmarks.md"
NO_GPU = "**No GPU figure has been timed.** The command has run only with `--tiny`."
COMPILED = {
    "h100": [
        "one-call",
        "many-calls",
        "auto",
        "stages",
        "tiles",
        "lengths",
        "meshes",
    ],
    "v5p": ["one-call", "many-calls", "meshes"],
}
TIMED = [
    "trim",
    "tiles",
    "optimizer",
    "replicas",
    "microbatch",
    "sizes",
    "stages",
    "sparse",
    "tracing",
    "finetune",
]
# Whose Python runs a section, the module and its arguments, and the environment.
SECTIONS = {
    **{
        f"{target}-{name}": (target, ["benchmarks.accelerators", target, name], {})
        for target, names in COMPILED.items()
        for name in names
    },
    **{name: ("cpu", [f"benchmarks.{name}"], {}) for name in TIMED},
    "held-out": ("cpu", ["examples.finetune"], {"PYTHONPATH": "examples"}),
}


def read_results(path):
    """A GPU's results, if there are any."""
    if not path.exists():
        return None
    results = json.loads(path.read_text("utf-8"))
    if wrong := tables.wrong_gradients(results):
        raise ValueError(f"{path} has wrong gradients: {'; '.join(wrong)}.")
    return results


def rewrite(page, readme, results):
    """Writes what is not measured here: a GPU's tables, the plots and the headline."""
    pages.write(page, "gpu", tables.markdown(results) if results else NO_GPU)
    try:
        plot.draw(page, page.with_suffix(".png"))
        plot.draw_lengths(page, page.with_name("memory.png"))
        pages.write(readme, "headline", headline.markdown(page, results))
    except LookupError as error:
        print(f"The README's figures are as they were. {error}", file=sys.stderr)


def make_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.report", description=__doc__
    )
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{', '.join(SECTIONS)}; or all those of cpu, h100 or v5p. "
        "By default, all that have a Python",
    )
    for target in COMPILED:
        about = f"a Python with the `{target}` extra"
        parser.add_argument(f"--{target}", metavar="PYTHON", help=about)
    parser.add_argument("--redraw", action="store_true", help="measure nothing")
    return parser


def main():
    parser = make_parser()
    args = parser.parse_args()
    pythons = {"h100": args.h100, "v5p": args.v5p, "cpu": sys.executable}
    if unknown := set(args.sections) - {*SECTIONS, *pythons}:
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    asked = args.sections or [target for target, path in pythons.items() if path]
    chosen = {
        name: section
        for name, section in SECTIONS.items()
        if (name in asked or section[0] in asked) and not args.redraw
    }
    for name, (target, _, _) in chosen.items():
        if not pythons[target]:
            parser.error(f"{name} needs --{target} PYTHON")

    for name, (target, command, env) in chosen.items():
        python, start = os.path.abspath(pythons[target]), time.monotonic()
        output = subprocess.check_output(
            [python, "-m", *command], cwd=ROOT, env=os.environ | env, text=True
        )
        print(f"{output}{name} took {time.monotonic() - start:.0f} s.\n", flush=True)
        pages.write(PAGE, name, output)
    rewrite(PAGE, ROOT / "README.md", read_results(gpu.RESULTS))


if __name__ == "__main__":
    main()
