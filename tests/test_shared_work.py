"""Two processes share one-shot work, and get what one gets alone.

This file is its own worker.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from launching import in_two_processes
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing import assert_close

import entrenar
from entrenar import Run
from entrenar.testing import sample_text, save_tiny

RUNS = {
    "sparse": ("prune", {"method": "sparsegpt", "samples": 32}),
    "narrow": ("prune", {"method": "width", "sparsity": 0.3, "samples": 32}),
    "int4": ("quantize", {"bits": 4, "samples": 32, "group_size": 16}),
    "int8": ("quantize", {"bits": 8, "samples": 32, "group_size": 16}),
    "one batch": ("prune", {"method": "wanda", "samples": 1, "max_windows": 1}),
}


@patch("entrenar.steps.evaluate.latency", lambda *_: {})  # whose passes are as many as fit in its time
def work(model, root):
    "Also counts the whole windows that go through an MLP, and the weights that a solver sweeps."
    counts, sizes = {}, {"seq_len": 64, "max_windows": 4, "batch_size": 1, "device": "cpu"}

    def note(module, args):
        if type(module).__name__ == "LlamaMLP" and args[0].shape[1] == 64:
            counts[name]["windows"] += len(args[0])

    for name, (verb, options) in RUNS.items():
        counts[name] = {"windows": 0}
        with register_module_forward_pre_hook(note), patch("torch.empty_like", wraps=torch.empty_like) as made:
            getattr(entrenar, verb)(model, [sample_text()], root / name, **sizes | options)
        counts[name]["swept"] = sum(
            call.args[0].numel() for call in made.call_args_list if call.args[0].ndim > 1
        )  # their changes
    (root / f"counts{os.environ.get('RANK', 0)}.json").write_text(json.dumps(counts))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    save_tiny(root / "model", initializer_range=0.1, num_hidden_layers=2)
    in_two_processes(__file__, root / "model", root / "two")
    work(root / "model", root / "one")
    return root


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_make_and_measure_what_one_does(root, name):
    one, two = (Run.open(root / count / name).report for count in ("one", "two"))
    assert two["protocol"]["tokens"] == one["protocol"]["tokens"]
    assert two["before"]["perplexity"] == pytest.approx(one["before"]["perplexity"], rel=1e-5)
    assert two["after"]["kl"] == pytest.approx(one["after"]["kl"], rel=0.15 if "int" in name else 0.02)
    section = "quantization" if "int" in name else "pruning"
    ours, theirs = (report[section].get("details", report[section])["layer_errors"] for report in (one, two))
    assert theirs == pytest.approx(ours, rel=0.1 if "int" in name else 0.02)
    if name == "narrow":
        assert_close(
            *(load_file(root / count / name / "model.safetensors") for count in ("one", "two")), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("name", ["sparse", "narrow", "int4", "int8"])
def test_each_process_does_a_part_of_the_work(root, name):
    files = ("one/counts0.json", "two/counts0.json", "two/counts1.json")
    alone, first, second = (json.loads((root / file).read_text())[name] for file in files)
    assert first["windows"] == second["windows"] <= (0.85 if name == "narrow" else 0.5) * alone["windows"]
    assert name == "narrow" or 0 < second["swept"] <= first["swept"] == alone["swept"] - second["swept"]


if __name__ == "__main__":
    work(Path(sys.argv[1]), Path(sys.argv[2]))
