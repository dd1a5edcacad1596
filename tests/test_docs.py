"""Runs the manual's examples and the notebooks."""

import pathlib
import re

import nbclient
import nbformat
import numpy as np
import optax
import pytest

import jaccum

ROOT = pathlib.Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_examples_pass_their_own_checks(page):
    assert any("assert" in block for block in blocks(page))
    names = {"__name__": __name__}
    for block in [blocks(ROOT / "docs/index.md")[0], *blocks(page)]:
        exec(compile(block, str(page), "exec"), names)


def test_the_readmes_example_is_one_big_batch():
    rows = [
        np.arange(i + 1.0) - 2 for i in range(8)
    ]  # Unweighted, the sign would flip.
    names = {"jaccum": jaccum, "optax": optax, "params": np.float32(0)}
    names |= {"microbatches": rows, "grad_fn": lambda _, batch: batch.mean()}
    exec(blocks(ROOT / "README.md")[0], names)
    assert names["params"] == pytest.approx(-1e-3, rel=1e-3)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaccum\.(\w+)", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted([*jaccum.__all__, "nnx", "testing"])


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name
)
def test_the_notebook_runs_and_plots(path):
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
