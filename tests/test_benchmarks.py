"""Runs the timed benchmarks at sizes that show only that they work."""

import json
import shutil

import jax
import numpy as np
import pytest

from benchmarks import padded, pages, report, tracing
from benchmarks.accelerators import one_call
from benchmarks.gpu import __main__ as gpu

pytestmark = pytest.mark.slow

TRIM = "| _ | GSM8K | Instructions |\n|-|-|-|\n| Speed-up over optax | 7x | 9x |"


def run(folder, *options):
    gpu.main(["--tiny", f"--output={folder / 'results.json'}", *options])
    return report.read_results(folder / "results.json")


def test_the_report_builds_its_tables_from_a_results_file(tmp_path):
    results = run(tmp_path, "--rows=^unrolled|step`, scanned$|gsm8k")
    for rows in results["tables"].values():
        for found in rows.values():
            assert all(x["seconds"] > 0 for x in found.values())
            assert found["jaccum"]["error"] < 1e-5
    assert results["tables"]["trim"]["GSM8K"]["by hand"]["error"] < 1e-5

    page = tmp_path / shutil.copy(report.PAGE, tmp_path)
    readme = tmp_path / shutil.copy(report.ROOT / "README.md", tmp_path)
    pages.write(page, "trim", TRIM)
    report.rewrite(page, readme, results)
    found = results["tables"]["one-call"]["Unrolled"]
    ratio = pytest.approx(found["optax"]["seconds"] / found["jaccum"]["seconds"], 0.05)
    [row], headline = pages.read(page, "gpu"), pages.read(readme, "headline")
    assert float(row["Speed-up over optax"][:-1]) == ratio
    assert float(headline[0]["Speed over optax's"][:-1]) == ratio

    report.rewrite(page, readme, None)
    assert "No GPU figure has been timed" in page.read_text("utf-8")
    assert pages.read(readme, "headline")[0]["Speed over optax's"] == "7x"


def test_a_wrong_gradient_fails_the_run_and_the_report(tmp_path, monkeypatch):
    def first_row_only(model, size):
        whole = one_call.unsplit(model, size)
        return lambda params, x: whole(params, jax.tree.map(lambda x: x[:1], x))

    contestants = {"jaccum": first_row_only, "unsplit": one_call.unsplit}
    monkeypatch.setattr(one_call, "CONTESTANTS", contestants)
    with pytest.raises(SystemExit, match="Unrolled, jaccum: off by"):
        run(tmp_path, "--rows=^unrolled")
    with pytest.raises(ValueError, match="wrong gradients"):
        report.read_results(tmp_path / "results.json")


@pytest.mark.parametrize(
    ("option", "reason"), [("--seconds=0", "no time"), ("--memory=0", "does not fit")]
)
def test_what_exceeds_a_budget_is_skipped(tmp_path, monkeypatch, option, reason):
    monkeypatch.setattr(one_call, "CONTESTANTS", {"jaccum": one_call.unsplit})
    run(tmp_path, "--rows=^unrolled", option)
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert tables == {"one-call": {"Unrolled": {"jaccum": {"skipped": reason}}}}


@pytest.mark.parametrize("name", padded.REAL)
def test_buckets_by_hand_hold_every_row_whole(name):
    work = padded.WORKLOADS[name]
    buckets = list(padded.buckets(work, work.lengths))
    rows = np.concatenate([rows for _, rows in buckets])
    assert sorted(rows) == list(range(len(work.lengths)))
    for length, rows in buckets:
        assert work.lengths[rows].max() <= length
        assert length * len(rows) == work.size * work.full


def test_tracing_prints_its_table(capsys):
    tracing.main(["--tiny"])
    assert capsys.readouterr().out.count(" ms |") == 9
