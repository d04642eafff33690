"""Two processes must agree to save the untrained student when training harms it, and not when it helps.

This file is its own worker.
"""

import sys
from pathlib import Path

import pytest
from launching import in_two_processes
from safetensors.torch import load_file

import entrenar
from entrenar import Run
from entrenar.testing import sample_text, save_tiny

pytestmark = pytest.mark.sweep  # two strategies, for what test_ranks.py and the one-process tests show apart
RUNS = {
    "harmed": {"lr": 0.1, "eval_every": 2},
    "helped": {"lr": 3e-4, "eval_every": 2},
    "short-harmed": {"lr": 0.1},
    "short-cached-harmed": {"lr": 0.1},
    "short-helped": {"lr": 3e-4},
}


def work(root):
    model, text = root / "model", [sample_text()]
    sizes = {
        "method": "wanda",
        "samples": 4,
        "seq_len": 32,
        "max_windows": 2,
        "device": "cpu",
        "keep_intermediate": True,
    }
    for strategy in ("ddp", "fsdp"):
        for name, options in RUNS.items():
            out = root / f"{strategy}-{name}"
            cache = {"cache": root / f"{strategy}-cache"} if "cached" in name else {}
            entrenar.prune(model, text, out, steps=4, fsdp=strategy == "fsdp", **options, **cache, **sizes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("untrained")
    save_tiny(root / "model", initializer_range=0.1, num_hidden_layers=2)
    in_two_processes(__file__, root)
    return root


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", RUNS)
def test_the_untrained_student_is_saved_only_if_it_is_the_best(root, strategy, name):
    out, harmed = root / f"{strategy}-{name}", name.endswith("harmed")
    (pruned,) = out.glob("checkpoints/pruning-*/model")
    saved, untrained = (load_file(folder / "model.safetensors") for folder in (out, pruned))
    report = Run.open(out).report
    assert all(saved[key].equal(untrained[key]) for key in untrained) == harmed
    assert ("kept_untrained" in report["training"]) == harmed
    assert any("Training did not help" in note for note in report["notes"]) == harmed


if __name__ == "__main__":
    work(Path(sys.argv[1]))
