"""Runs benchmarks, and rewrites their tables, the plot and the README's figures."""

import argparse
import os
import pathlib
import subprocess
import sys

from benchmarks import headline, pages, plot

ROOT = pathlib.Path(__file__).parents[1]
PAGE = ROOT / "docs/benchmarks.md"
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
COMPILED = {
    "h100": ["one-call", "many-calls", "meshes", "fit"],
    "v5p": ["one-call", "many-calls", "meshes"],
}
TIMED = [
    "optimizer",
    "replicas",
    "microbatch",
    "sizes",
    "encoder",
    "padding",
    "sparse",
    "blocking",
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
    "allocator": ("cpu", ["benchmarks.optimizer", "--first-table"], KEEP_MEMORY),
}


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
        python = os.path.abspath(pythons[target])
        output = subprocess.check_output(
            [python, "-m", *command], cwd=ROOT, env=os.environ | env, text=True
        )
        print(output, flush=True)
        pages.write(PAGE, name, output)
    try:
        plot.draw(PAGE, PAGE.with_suffix(".png"))
        pages.write(ROOT / "README.md", "headline", headline.markdown(PAGE))
    except LookupError as error:
        print(f"The README's figures are as they were. {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
