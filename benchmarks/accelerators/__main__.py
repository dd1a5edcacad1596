"""Compiles for an accelerator that need not be there, and prints the costs."""

import argparse
import dataclasses
import pathlib

import jax
import optax

from benchmarks.accelerators import decoder, one_call, tables
from benchmarks.accelerators.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accelerators", description=__doc__
    )
    add, names = parser.add_argument, list(one_call.CONTESTANTS)
    add("target", choices=TARGETS)
    add("sections", nargs="*", metavar="SECTION", help=", ".join(tables.SECTIONS))
    add("--rows", default="", metavar="REGEX", help="only the rows that match")
    add("--only", nargs="+", choices=names, default=names, help="these contestants")
    add("--small", action="store_true", help="the tests' narrow decoder")
    add("--dump", type=pathlib.Path, metavar="FOLDER", help="write the optimized HLO")
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in tables.SECTIONS]:
        parser.error(f"no section {unknown[0]!r}: choose from {list(tables.SECTIONS)}")

    target = dataclasses.replace(TARGETS[args.target], dump=args.dump)
    print(
        f"*{target.title}, compiled and not timed; "
        f"jax {jax.__version__}, optax {optax.__version__}*\n"
    )
    for name in args.sections or tables.SECTIONS:
        tables.SECTIONS[name](
            target,
            decoder.SMALL if args.small else decoder.FULL,
            tables.Chosen(args.rows, tuple(args.only)),
        )


if __name__ == "__main__":
    main()
