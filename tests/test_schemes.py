"""Folders for servers: against stock transformers, and against the layout that llmcompressor writes."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from entrenar import Pipeline, compress, evaluate, quantize
from entrenar.calibration.activations import changing_inputs
from entrenar.errors import EntrenarError, MissingExtraError
from entrenar.models.loading import load_model
from entrenar.steps import Quantize
from entrenar.steps import quantize as quantize_step
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

SCHEMES = ["fp8", "fp8-block", "w8a8", "nvfp4", "mxfp4"]
# What llmcompressor 0.15.0 wrote of the two models below: each config, and each tensor's shape and type.
THEIRS = json.loads((Path(__file__).parent / "llmcompressor.json").read_bytes())
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_key_value_heads": 4, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
IDS, DATA = torch.arange(4, 36)[None], [sample_text(3000)]
SMALL = {"seq_len": 32, "max_windows": 4, "evaluate": False}


def model_of(family, **sizes):
    return tiny_model(family, **WIDE | (EXPERTS if "moe" in family else {}) | sizes).bfloat16()


def quantized(model, **options):
    return quantize(model, DATA, tokenizer=tiny_tokenizer(), **SMALL | {"samples": 12} | options)


@torch.no_grad()
def in_transformers(folder):
    is_fp4 = "fp4-pack" in (folder / "config.json").read_text()
    dtype = torch.bfloat16 if is_fp4 else torch.float32
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not info["missing_keys"]
    model(IDS)
    return torch.nn.Module.float(model)(IDS).logits


@torch.no_grad()
def as_measured(run, exact=()):
    "The logits of the model that a report measures, without the rounding at the places that have one of `exact`."
    model = load_model(run.folder, torch.float32)
    rounded = {place: how for place, how in run.model.roundings.items() if not any(part in place for part in exact)}
    with changing_inputs(model, rounded):
        return model(IDS).logits


def settings_in(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def what_loaders_read(value):
    "Without what says only how it was made, or says nothing."
    if not isinstance(value, dict):
        return value
    kept = {key: part for key, part in value.items() if key not in ("version", "observer", "ignore")}
    return {key: what_loaders_read(part) for key, part in kept.items() if part not in (None, {})}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_has_llmcompressors_layout_and_the_logits_that_were_measured(family, scheme):
    run = quantized(model := model_of(family), scheme=scheme, kv_cache="fp8" if scheme == "fp8" else None)
    theirs, tensors = THEIRS[f"{family} {scheme}"], load_file(run.folder / "model.safetensors")
    assert {key: f"{t.dtype} {list(t.shape)}" for key, t in tensors.items()} == theirs["tensors"]
    assert what_loaders_read(settings_in(run.folder)) == what_loaders_read(theirs["config"])
    for name in theirs["config"]["ignore"]:
        assert any(re.fullmatch(ours.removeprefix("re:"), name) for ours in settings_in(run.folder)["ignore"])

    logits, exact = as_measured(run), model.float()(IDS).logits
    assert 0 < (logits - exact).norm() / exact.norm() < (0.35 if "4" in scheme else 0.1)
    if (family, scheme) != ("qwen3_moe", "w8a8"):
        assert_close(in_transformers(run.folder), as_measured(run, exact=["experts"]), atol=1e-4, rtol=0)
    assert logits.equal(as_measured(run, exact=["experts"])) == (family == "llama")


def test_the_file_gives_the_logits_of_the_model_that_was_calibrated(monkeypatch):
    solve, logits = quantize_step.quantize_model, []

    def noting(model, *args):
        result = solve(model, *args)
        with changing_inputs(copy := type(model)(model.config).eval(), result.inputs), torch.no_grad():
            copy.load_state_dict(model.state_dict())
            logits.append(copy.float()(IDS).logits)
        return result

    monkeypatch.setattr(quantize_step, "quantize_model", noting)
    run = quantized(model_of("llama", num_hidden_layers=2), scheme="nvfp4", kv_cache="fp8")
    assert_close(in_transformers(run.folder), logits[0], atol=1e-4, rtol=0)
    tensors = load_file(run.folder / "model.safetensors")
    for fused in ("[qkv]_proj", "(gate|up)_proj"):
        for side in ("weight", "input"):
            assert (
                len({float(t) for key, t in tensors.items() if re.search(rf"\.1\..*{fused}.{side}_global", key)}) == 1
            )


def test_calibration_makes_up_for_rounded_activations(monkeypatch):
    model, solve = model_of("llama", num_hidden_layers=2, initializer_range=0.06), quantize_step.quantize_model
    options = {"scheme": "mxfp4", "samples": 80}

    def unaware(*args):
        (result := solve(*args[:-1])).inputs = args[-1]
        return result

    runs = [quantized(model, **options)]
    monkeypatch.setattr(quantize_step, "quantize_model", unaware)
    runs.append(quantized(model, **options))
    ids = torch.tensor(tiny_tokenizer()(sample_text(4000)[3000:]).input_ids[:960]).view(-1, 32)
    aware, blind = ((run.model.float()(ids).logits - model.float()(ids).logits).norm() for run in runs)
    assert aware < 0.97 * blind


@pytest.mark.parametrize(
    ("family", "scheme", "size"),
    [("llama", "nvfp4", 500_000), ("qwen3_moe", None, 480_000), ("llama", "w4a16", 500_000)],
)
def test_a_size_mixes_schemes_and_keeps_fused_layers_together(family, scheme, size):
    model, choice = model_of(family, num_hidden_layers=2), {"scheme": scheme} if scheme else {"format": "vllm"}
    options = SMALL | choice | {"size": size, "keep": 1, "calibration_samples": 12, "calibration_seq_len": 32}
    run = compress(model, DATA, tokenizer=tiny_tokenizer(), **options)
    types = run.report["quantization"]["types"]
    assert 0.92 * size < (run.folder / "model.safetensors").stat().st_size <= size and len(set(types.values())) > 1
    for fused in (r"\.0\..*[qkv]_proj", r"\.1\..*[qkv]_proj", r"\.0\.mlp\.(gate|up)_proj|experts"):
        assert len({kind for name, kind in types.items() if re.search(fused, name)}) == 1
    assert_close(
        in_transformers(run.folder),
        as_measured(run, exact=["experts"]),
        atol=5e-3 if scheme == "w4a16" else 1e-4,
        rtol=0,
    )


def test_a_report_counts_the_activations_and_evaluate_agrees(tmp_path):
    model_of("llama").save_pretrained(tmp_path / "original")
    tiny_tokenizer().save_pretrained(tmp_path / "original")
    held, options = [sample_text(3200)[3000:]], {"seq_len": 32, "max_windows": 16}
    run = quantize(tmp_path / "original", DATA, tmp_path / "out", eval_data=held, scheme="FP8", samples=12, **options)
    again = evaluate(tmp_path / "out", held, against=tmp_path / "original", **options).report
    assert again["after"]["kl"] == pytest.approx(run.report["after"]["kl"], rel=1e-3)
    assert "latency_ms" not in again["after"] and "not run" in again["protocol"]["simulated"]
    assert "Hopper" in str(run) and "vllm serve" in (tmp_path / "out" / "README.md").read_text()


def test_a_wrapper_keeps_its_towers_and_a_cache_goes_with_four_bit_weights():
    model = tiny_model("gemma3")
    run = Pipeline([Quantize(kv_cache="fp8", calibration_samples=8, calibration_seq_len=32)]).run(
        model, DATA, tokenizer=tiny_tokenizer(), **SMALL
    )
    scaled = [key for key in load_file(run.folder / "model.safetensors") if key.endswith("_scale")]
    assert any(key.endswith("k_scale") for key in scaled) and not any("vision" in key for key in scaled)
    assert settings_in(run.folder)["format"] == "pack-quantized"
    assert_close(in_transformers(run.folder), as_measured(run), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"scheme": "fp8-block"}, "multiples of 128.*takes any width"),
        ("llama", {"scheme": "nvfp8"}, "nvfp4"),
        ("llama", {"scheme": "fp8", "bits": 4}, "not both"),
        ("llama", {"scheme": "nvfp4", "steps": 5}, "cannot be trained"),
        ("gpt2", {"scheme": "fp8"}, "Conv1D"),
        ("gpt_oss", {"scheme": "mxfp4"}, "no scheme"),
        ("t5", {"kv_cache": "fp8"}, "causal model"),
    ],
)
def test_what_cannot_be_made_is_refused_before_the_work(family, options, message, monkeypatch):
    monkeypatch.setattr(Quantize, "run", None)
    with pytest.raises(EntrenarError, match=message):
        quantized(tiny_model(family, "seq2seq" if family == "t5" else "causal"), **options)


def test_a_missing_extra_is_named_before_the_work(monkeypatch):
    monkeypatch.setattr(Quantize, "run", None)
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(MissingExtraError, match=r"entrenar\[quantize\]"):
        quantized(tiny_model(), scheme="fp8")


def test_a_mix_needs_no_width_of_a_scheme_that_it_lacks_and_counts_the_bits_of_its_layers():
    model = model_of("llama", hidden_size=96, intermediate_size=96, head_dim=24)
    size = 2 * model.num_parameters() - 70_000
    how = SMALL | {"scheme": "nvfp4", "size": size, "steps": 0, "keep": 1}
    run = compress(model, DATA, tokenizer=tiny_tokenizer(), **how)
    assert run.report["after"]["bytes"] <= size
    assert 4.5 <= float(re.search(r"([\d.]+) bits a weight", json.dumps(run.report["goal"]))[1]) <= 8


def test_the_scales_of_a_cache_are_not_carried_into_a_folder_without_one():
    first = quantized(model_of("llama"), scheme="fp8", kv_cache="fp8", samples=2)
    second = quantize(first.folder, DATA, scheme="nvfp4", samples=2, **SMALL)
    had, has = (sum("k_scale" in key for key in load_file(run.folder / "model.safetensors")) for run in (first, second))
    assert (had, has) == (1, 0)
    with pytest.raises(EntrenarError, match="is fixed in nvfp4"):
        quantized(model_of("llama"), scheme="nvfp4", group_size=64)
