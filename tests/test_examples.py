"""Runs the example programs, offline."""

import json

import finetune
import gpt2
import numpy as np
import quickstart
import safetensors.numpy

from tests import support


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
