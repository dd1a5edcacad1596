"""Runs the manual's examples, the notebooks and the example programs."""

import json
import pathlib
import re

import finetune
import gpt2
import nbclient
import nbformat
import numpy as np
import optax
import pytest
import quickstart
import safetensors.numpy

import jaccum
from tests import support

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
    assert sorted(listed) == sorted([*jaccum.__all__, "testing"])


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name
)
def test_the_notebook_runs_and_plots(path):
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_quickstart_learns_and_matches_big_batches():
    results = quickstart.main()
    accuracy, distance = results["jaccum.accumulate"]
    assert accuracy > 0.95
    assert distance < 1e-4 < results["optax.MultiSteps"][1]


def test_fine_tuning_learns_and_resumes_exactly(tmp_path):
    text = "\n\n".join("the quick brown fox "[: 3 + i % 17] + str(i) for i in range(40))
    (tmp_path / "text.txt").write_text(text)
    vocabulary = {char: i for i, char in enumerate(sorted(set(text)))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    weights = gpt2.random_weights(vocabulary=256, width=16, layers=1, positions=16)
    saved = {f"transformer.{name}": np.asarray(x) for name, x in weights.items()}
    safetensors.numpy.save_file(saved, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_head": 2, "n_positions": 16}))

    def run(*options):
        paths = ["--model", str(tmp_path), "--text", str(tmp_path / "text.txt")]
        return finetune.main([*paths, "--length=16", "--learning-rate=0.01", *options])

    unbroken, before, after = run("--steps=8")
    _, _, halfway = run("--steps=3", f"--checkpoint={tmp_path / 'run'}")
    resumed, restored, _ = run("--steps=8", f"--checkpoint={tmp_path / 'run'}")
    assert after < halfway == restored < before
    support.assert_same(resumed, unbroken)
