"""The hidden width is cut, and the other verbs take the result; or the family is refused by name."""

import json
from unittest.mock import patch

import pytest
import torch
from test_families import FAMILIES
from transformers import AutoModelForCausalLM

import entrenar
from entrenar.errors import ModelError
from entrenar.formats.gguf_file import read_gguf
from entrenar.models.anatomy import block_parameters
from entrenar.options.pruning import BudgetOptions, PruningOptions
from entrenar.pruning.axes.hidden import Hidden
from entrenar.pruning.structured import check_prunable, prune_structured
from entrenar.steps import Distill
from entrenar.testing import sample_text, save_tiny, tiny_model

IDS = torch.randint(4, 260, (16, 16), generator=torch.Generator().manual_seed(0))
WORKS = ["llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "smollm3", "mixtral", "qwen3_moe", "olmoe"]
WORKS += ["granitemoe", "gpt_oss", "deepseek_v3", "qwen3_5_text", "qwen3_next", "falcon_h1"]
QUICK = ["qwen3", "granitemoe", "olmo2"]
SMALL = {"seq_len": 16, "max_windows": 2, "batch_size": 2, "calibration_samples": 8, "calibration_seq_len": 16}


@pytest.fixture(autouse=True)
def no_figures():
    with patch("entrenar.report.page.figures_html", return_value=""):
        yield


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.sweep] * (f not in QUICK)) for f in FAMILIES])
@torch.no_grad()
def test_a_family_works_or_is_refused(family, tmp_path):
    model, options = tiny_model(family, **FAMILIES[family]), PruningOptions(method="hidden", sparsity=0.2)
    if family not in WORKS:
        with pytest.raises(ModelError, match=f"hidden width of {type(model).__name__} cannot be cut"):
            check_prunable(model, options)
        return
    total, original = block_parameters(model), model(IDS).logits
    prune_structured(model, [IDS], options)
    assert block_parameters(model) <= 0.8 * total
    model.save_pretrained(tmp_path)
    stock, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(stock(IDS).logits, model(IDS).logits)
    assert (model(IDS).logits - original).norm() < 0.7 * original.norm()
    assert torch.equal(*(stock.generate(IDS[:1], max_new_tokens=3, use_cache=use) for use in (True, False)))


def test_a_classifier():
    model = tiny_model("llama", "classification")
    prune_structured(model, [IDS], BudgetOptions(keep=0.8, shrink="hidden"))
    assert model.score.in_features == 24 and model(IDS).logits.shape == (16, 2)


def test_estimate_counts_a_narrower_student(tmp_path):
    source = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    run = entrenar.compress(source, [sample_text()], tmp_path / "out", keep=0.8, shrink="hidden", steps=0, **SMALL)
    assert run.model.config.hidden_size == 24
    assert entrenar.estimate(source, run.folder).report["student_parameters"] == run.report["after"]["parameters"]


def test_it_is_distilled_and_packed_and_resumes_exactly(tmp_path):
    source = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    options = SMALL | {"keep": 0.8, "shrink": "hidden", "steps": 2, "hidden_weight": 0.5, "bits": 8}
    whole = entrenar.compress(source, [sample_text()], tmp_path / "whole", **options)
    assert whole.model.config.hidden_size == 24 and "hidden width of 24" in json.dumps(whole.report)
    with patch.object(Distill, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        entrenar.compress(source, [sample_text()], tmp_path / "again", **options)
    with patch.object(Hidden, "prepare", side_effect=AssertionError("it was pruned again")):
        again = entrenar.compress(source, [sample_text()], tmp_path / "again", resume=True, **options)
    assert (whole.folder / "model.safetensors").read_bytes() == (again.folder / "model.safetensors").read_bytes()


def test_gguf_gets_rows_that_it_can_quantize_or_refuses_early(tmp_path):
    options = SMALL | {"keep": 0.8, "shrink": "hidden", "steps": 0, "format": "gguf"}
    source = save_tiny(tmp_path / "wide", hidden_size=128, num_hidden_layers=2)
    run = entrenar.compress(source, [sample_text()], tmp_path / "out", **options)
    assert read_gguf(run.folder / "model.gguf", run.model.config).config.hidden_size == 64
    with pytest.raises(ModelError, match="no hidden width under 32"):
        entrenar.compress(save_tiny(tmp_path / "narrow"), [sample_text()], tmp_path / "none", **options)
