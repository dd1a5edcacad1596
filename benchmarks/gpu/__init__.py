"""The one-call, many-calls and `trim` tables, timed on a GPU into a results file."""

import pathlib

RESULTS = pathlib.Path(__file__).with_name("results.json")
