"""Structurally pruned models load in a process that has only stock transformers."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from entrenar.errors import ConfigError, ModelError
from entrenar.models.anatomy import block_parameters, find_blocks
from entrenar.models.surgery import can_keep, keep_blocks, reconfigure, skeleton
from entrenar.options.pruning import AXIS_NAMES, BudgetOptions
from entrenar.pruning.axes.base import AXES, Axis, Fit
from entrenar.pruning.structured import check_prunable, prune_structured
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

    everything = BudgetOptions(keep=0.125, shrink=("blocks", "heads", outside_axis))
    prune_and_save(mixed, everything, tmp_path / "mixed")  # no plan fits that leaves one of the three alone
    assert mixed.config.num_hidden_layers == 1 and mixed.config.num_local_experts == 2
    assert mixed.config.num_attention_heads < 4
    assert reloaded(tmp_path) == ["alone", "mixed"]

    enough = [torch.randint(4, 260, (32, 64), generator=torch.Generator().manual_seed(0))]  # to judge blocks by
    plans = prune_structured(original, enough, BudgetOptions(keep=0.6, shrink=("blocks", outside_axis))).details[
        "plans"
    ]
    assert len({plan["kl"] for plan in plans if "experts" in plan["plan"]}) == 2 and all(p["kl"] > 0 for p in plans)
    assert prune_structured(tiny_model(), [IDS]).pruned  # a model without the axis is pruned as before


MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED = {"num_key_value_heads": 4, "head_dim": 16, "mamba_d_state": 8}
HYBRIDS = {
    "lfm2": {"full_attn_idxs": [2, 4]},
    "qwen3_5_text": DELTA,
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 2},
    "bamba": {**MAMBA, "attn_layer_indices": [1, 4]},
    "granitemoehybrid": {**MAMBA, "layer_types": ["mamba", "mamba", "attention"] * 2, "num_local_experts": 0},
    "nemotron_h": {
        "hybrid_override_pattern": "M-M*-M",
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "chunk_size": 8,
        "n_groups": 1,
        "ssm_state_size": 8,
    },
    "recurrent_gemma": {"lru_width": 32, "attention_window_size": 32},
    "zamba2": {**SHARED, "layers_block_type": ["mamba", "mamba", "hybrid"] * 2, "n_mamba_heads": 2, "chunk_size": 8},
}


def hybrid(family):
    return tiny_model(family, num_hidden_layers=6, **HYBRIDS[family])


@pytest.mark.sweep
def test_hybrids_lose_blocks_and_still_generate(tmp_path):
    for family in HYBRIDS:
        keep = 0.97 if family == "zamba2" else 0.55  # most of its weights are in one block that it runs twice
        result = prune_and_save(hybrid(family), BudgetOptions(keep=keep, shrink="blocks"), tmp_path / family)
        assert len(result.kept_blocks) < 6
    assert reloaded(tmp_path) == sorted(HYBRIDS)


@pytest.mark.parametrize("family", ["bamba", "recurrent_gemma", "zamba2"])
def test_a_config_that_names_its_attention_blocks_is_renumbered(family):
    model = hybrid(family)
    skip = lambda _, args, output: (args[0], *output[1:]) if isinstance(output, tuple) else args[0]  # noqa: E731
    find_blocks(model)[0].register_forward_hook(skip)
    expected = model(IDS, use_cache=False).logits
    keep_blocks(model, range(1, 6))
    torch.testing.assert_close(model(IDS).logits, expected)


def test_what_a_hybrid_cannot_spare_is_refused_before_the_work():
    stock = tiny_model("nemotron_h", num_hidden_layers=3, **HYBRIDS["nemotron_h"] | {"hybrid_override_pattern": "-M*"})
    try:  # whether a first block with no state breaks the cache depends on the version of transformers
        generates = torch.equal(*(stock.generate(IDS, max_new_tokens=4, use_cache=use) for use in (True, False)))
    except Exception:
        generates = False
    assert can_keep(hybrid("nemotron_h"), [1, 2, 3]) == generates and not can_keep(hybrid("jamba"), [1, 2, 3])
    with pytest.raises(ConfigError, match="must stay"):
        check_prunable(hybrid("lfm2"), BudgetOptions(keep=0.2, shrink="blocks"))
