"""Structurally pruned models load in a process that has only stock transformers."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from entrenar.errors import ModelError
from entrenar.models.anatomy import block_parameters, find_blocks
from entrenar.models.surgery import reconfigure, skeleton
from entrenar.options.pruning import AXIS_NAMES, BudgetOptions
from entrenar.pruning.axes.base import AXES, Axis, Fit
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
IDS = torch.randint(4, 260, (8, 24), generator=torch.Generator().manual_seed(0))


def prune_and_save(model, budget, folder):
    before = block_parameters(model)
    result = prune_structured(model, [IDS], budget)
    assert block_parameters(model) == before - result.pruned <= budget.keep * before
    model.save_pretrained(folder)
    save_file({"ids": IDS, "logits": model(IDS).logits.detach()}, folder / "expected.tensors")
    return result


def reloaded(folder):
    done = subprocess.run([sys.executable, "-c", RELOAD, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_pruned_models_reload_with_the_same_logits(tmp_path):
    for family, task, budget in CASES:
        prune_and_save(tiny_model(family, task), budget, tmp_path / family)
    assert reloaded(tmp_path) == sorted(family for family, _, _ in CASES)


@pytest.fixture
def outside_axis():
    @dataclass
    class FirstExperts(Axis):
        name = "first-experts"
        count: int
        each: int

        @classmethod
        def of(cls, model):
            if not (count := getattr(model.config, "num_local_experts", 0)):
                raise ModelError("It has no experts.")
            return cls(count, sum(p.numel() for p in find_blocks(model)[0].mlp.parameters()) // count)

        def sizes(self, model, budget):
            return range(self.count - 1, 1, -1)

        def remaining(self, counts, size):
            return [count - self.each * (self.count - size) for count in counts]

        def describe(self, size):
            return f"the first {size} experts"

        def measure(self, recording, index, targets):
            mlp = recording.blocks[index].mlp
            return lambda size: Fit(
                size, {(mlp.experts, "num_experts"): size, **{(p, "data"): p.data[:size] for p in mlp.parameters()}}
            )

        def cut(self, model, kept):
            reconfigure(model, {"num_local_experts": kept[0]}, skeleton(model, {}))

    yield FirstExperts.name
    del AXES.added[FirstExperts.name]
    AXIS_NAMES.remove(FirstExperts.name)


def test_an_axis_from_outside_is_planned_measured_and_cut(tmp_path, outside_axis):
    alone, mixed, original = (tiny_model("mixtral") for _ in range(3))
    result = prune_and_save(alone, BudgetOptions(keep=0.8, shrink=outside_axis), tmp_path / "alone")
    assert alone.config.num_local_experts == 3 and "4 of 4 blocks, the first 3 experts" in result.details["choice"]

    everything = BudgetOptions(keep=0.125, shrink=("blocks", "neurons", "heads", outside_axis))
    prune_and_save(mixed, everything, tmp_path / "mixed")  # no plan fits that leaves one of the three alone
    assert mixed.config.num_hidden_layers == 1 and mixed.config.num_local_experts == 2
    assert mixed.config.num_attention_heads < 4
    assert reloaded(tmp_path) == ["alone", "mixed"]

    plans = prune_structured(original, [IDS], BudgetOptions(keep=0.6, shrink=("blocks", outside_axis))).details["plans"]
    assert len({plan["kl"] for plan in plans if "experts" in plan["plan"]}) == 2 and all(p["kl"] > 0 for p in plans)
    assert prune_structured(tiny_model(), [IDS]).pruned  # a model without the axis is pruned as before
