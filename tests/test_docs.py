"""Runs the manual's examples and the notebooks."""

import os
import pathlib
import re
import subprocess
import sys

import jax
import nbclient
import nbformat
import numpy as np
import pytest

import jaccum
import jaccum.nnx

ROOT = pathlib.Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))

# Runs the program on its standard input, with the warnings that pytest would fail on.
INTERPRETER = """
import sys, warnings
warnings.simplefilter("error")
others = "(chex|equinox|flax|keras|optax|orbax)"
warnings.filterwarnings("ignore", category=DeprecationWarning, module=others)
exec(compile(sys.stdin.buffer.read(), sys.argv[1], "exec"), {"__name__": "__main__"})
"""


def program(page):
    """A page's Python blocks, each on the lines where it stands in the page."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", page.read_text("utf-8"))
    parts[::2] = ["\n" * prose.count("\n") for prose in parts[::2]]
    return "".join(parts)


PAGES = [page for page in [ROOT / "README.md", *MANUAL] if program(page).strip()]


@pytest.mark.grid(page=[ROOT / "README.md"])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs_when_pasted(page, tmp_path):
    # This process may hold the accelerator. A page must ask for its own devices.
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run(
        [sys.executable, "-c", INTERPRETER, str(page)],
        input=program(page),
        cwd=tmp_path,
        env=env | {"PYTHONPATH": str(ROOT), "KERAS_HOME": str(tmp_path)},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert result.returncode == 0, result.stderr


def test_the_pages_examples_check_themselves():
    assert [p.name for p in PAGES if "assert" not in program(p)] == ["README.md"]


def test_the_readmes_example_is_one_big_batch():
    names = {}
    exec(program(ROOT / "README.md"), names)
    grads = jax.grad(names["loss_fn"])(names["params"], names["batch"])
    np.testing.assert_allclose(names["trained"], -grads, atol=1e-7)


def test_the_readme_lists_every_page():
    linked = re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8"))
    assert set(linked) == {page.name for page in MANUAL}


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaccum\.(\S+)", (ROOT / "docs/api.md").read_text(), re.M)
    of_nnx = [f"nnx.{name}" for name in jaccum.nnx.__all__]
    assert sorted(listed) == sorted([*jaccum.__all__, *of_nnx, "testing"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name
)
def test_the_notebook_runs_and_plots(path):
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
