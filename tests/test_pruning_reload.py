"""Structurally pruned models load in a process that has only stock transformers."""

import subprocess
import sys

import torch
from safetensors.torch import save_file

from entrenar.models.anatomy import block_parameters
from entrenar.options.pruning import BudgetOptions
from entrenar.pruning.structured import prune_structured
from entrenar.testing import tiny_model

RELOAD = """
import sys
from pathlib import Path

sys.modules["entrenar"] = None  # any import of it fails
import torch, transformers
from safetensors.torch import load_file

for folder in sorted(Path(sys.argv[1]).iterdir()):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), (folder.name, info)
    expected = load_file(folder / "expected.tensors")
    torch.testing.assert_close(model(expected["ids"]).logits, expected["logits"], msg=folder.name)
    if model.can_generate():
        cached, plain = (model.generate(expected["ids"], max_new_tokens=4, use_cache=use) for use in (True, False))
        assert torch.equal(cached, plain), folder.name
    print(folder.name)
"""
EVERYTHING = BudgetOptions(keep=0.45, width_multiple=8)
CASES = [
    *[(family, "causal", EVERYTHING) for family in ("gpt2", "gpt_neox", "opt", "llama", "mistral")],
    ("bert", "classification", EVERYTHING),
    ("distilbert", "masked", BudgetOptions(keep=0.8, shrink="neurons")),
    ("gemma3_text", "causal", BudgetOptions(keep=0.75, shrink="blocks")),
    ("qwen2", "causal", BudgetOptions(keep=0.9, shrink="heads")),
    ("qwen3", "causal", BudgetOptions(keep=0.55, shrink=("neurons", "heads"))),  # needs both
]


def test_pruned_models_reload_with_the_same_logits(tmp_path):
    ids = torch.randint(4, 260, (8, 24), generator=torch.Generator().manual_seed(0))
    for family, task, budget in CASES:
        model = tiny_model(family, task)
        before = block_parameters(model)
        result = prune_structured(model, [ids], budget)
        assert block_parameters(model) == before - result.pruned <= budget.keep * before
        model.save_pretrained(tmp_path / family)
        save_file({"ids": ids, "logits": model(ids).logits.detach()}, tmp_path / family / "expected.tensors")
    done = subprocess.run([sys.executable, "-c", RELOAD, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == sorted(family for family, _, _ in CASES)
