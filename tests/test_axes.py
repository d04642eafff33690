"""Experts are removed from each kind of mixture, the other verbs take the result, and a stopped run resumes."""

import itertools
from unittest.mock import patch

import pytest
import torch
from test_families import FAMILIES, recorded
from transformers import AutoModelForCausalLM

import entrenar
from entrenar.distillation.engine import Engine
from entrenar.formats.gguf_file import read_gguf
from entrenar.models.anatomy import block_parameters
from entrenar.options.pruning import PruningOptions
from entrenar.pruning.structured import prune_structured
from entrenar.testing import sample_text, save_tiny, tiny_model

IDS = torch.randint(4, 260, (16, 16), generator=torch.Generator().manual_seed(0))
SMALL = {"seq_len": 16, "max_windows": 2, "batch_size": 2}
QUICK = ["granitemoe"]
CASES = [
    pytest.param(family, marks=[pytest.mark.sweep] * (family not in QUICK))
    for family, row in recorded().items()
    if "prune experts" in row["works"]
]


@pytest.fixture(autouse=True)
def no_figures():
    with patch("entrenar.report.page.figures_html", return_value=""):
        yield


@pytest.mark.parametrize("family", CASES)
@torch.no_grad()
def test_stock_transformers_loads_the_same_function(family, tmp_path):
    model = tiny_model(family, **FAMILIES[family])
    total, original = block_parameters(model), model(IDS).logits
    result = prune_structured(model, [IDS], PruningOptions(method="experts", sparsity=0.2))
    model.save_pretrained(tmp_path)
    stock, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and block_parameters(stock) == total - result.pruned < total
    torch.testing.assert_close(stock(IDS).logits, model(IDS).logits)
    assert (model(IDS).logits - original).norm() < 0.7 * original.norm()
    assert torch.equal(*(stock.generate(IDS[:1], max_new_tokens=3, use_cache=use) for use in (True, False)))


def test_a_run_that_is_stopped_in_training_resumes_exactly(tmp_path):
    source = save_tiny(tmp_path / "model", "mixtral", num_local_experts=8, tie_word_embeddings=True)
    options = SMALL | {"method": "experts", "sparsity": 0.25, "samples": 16, "steps": 4, "save_every": 2}
    options |= {"hidden_weight": 0.5, "alpha": 0.5}
    update, calls = Engine.update, itertools.count(1)

    def interrupted(engine, *args):
        if engine.learner.config.output_dir and next(calls) == 4:  # a trial step has no folder
            raise KeyboardInterrupt
        return update(engine, *args)

    whole = entrenar.prune(source, [sample_text()], tmp_path / "whole", **options)
    with patch.object(Engine, "update", interrupted):
        with pytest.raises(KeyboardInterrupt):
            entrenar.prune(source, [sample_text()], tmp_path / "again", **options)
        again = entrenar.prune(source, [sample_text()], tmp_path / "again", resume=True, **options)
    assert next(calls) <= 7 and not whole.report["training"].get("kept_untrained")  # it did not start over
    assert (whole.folder / "model.safetensors").read_bytes() == (again.folder / "model.safetensors").read_bytes()


def test_fewer_experts_go_into_gguf(tmp_path):
    source = save_tiny(tmp_path / "model", "granitemoe", num_local_experts=8)
    options = SMALL | {"keep": 0.8, "shrink": "experts", "steps": 0, "format": "gguf"}
    run = entrenar.compress(source, [sample_text()], tmp_path / "out", calibration_samples=16, **options)
    layers = read_gguf(run.folder / "model.gguf", run.model.config).model.layers
    assert [len(layer.block_sparse_moe.experts.down_proj) for layer in layers] == [6] * 4
