"""Checkpoints in FP8 and MXFP4, with the tensor names that the published ones have, in every verb."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import entrenar
from entrenar.models.loading import load_model
from entrenar.steps import Export, TakeBlocks
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from llama_cpp import stock_perplexity, their_perplexity

TEXT, SHORT = [{"text": sample_text(1500)}], {"seq_len": 16, "evaluate": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
FORMS = {  # a family, its sizes, its quantization_config, and the rows and columns that share a scale
    "blocks": ("qwen3_moe", EXPERTS, {"quant_method": "fp8", "weight_block_size": [16, 16]}, (16, 16)),
    "whole": ("mistral", {}, {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}, (0, 0)),
    "rows": (
        "llama",
        {},
        {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
        | {"ignore": ["lm_head"], "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_ROWS}}},
        (1, 0),
    ),
    "mxfp4": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, {"quant_method": "mxfp4"}, None),
}


def in_fp8(key, weight, block):
    rows, columns = (side or size for side, size in zip(block, weight.shape, strict=True))
    blocks = weight.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes, scales = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn), scales[:, 0, :, 0].contiguous()
    if block == (0, 0):
        return {key: codes, f"{key}_scale_inv": scales[0, 0], key.replace("weight", "activation_scale"): torch.ones(())}
    return {key: codes, f"{key}_scale" + "_inv" * all(block): scales}


def in_mxfp4(key, stack):
    shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
    blocks = torch.randint(256, (*shape, 16)).byte()
    blocks[:, ::3] &= 0xBB  # these have only small codes, so their values do not tell their scale
    return {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(119, 123, shape).byte()}


def published(folder, form, seed=0, **overrides):
    family, sizes, settings, block = FORMS[form]
    tiny_model(family, seed=seed, **sizes | overrides).bfloat16().save_pretrained(folder)
    (tokenizer := tiny_tokenizer()).chat_template = None
    tokenizer.save_pretrained(folder), torch.manual_seed(seed)
    tensors = {}
    for key, tensor in stored(folder).items():
        is_matrix = block and key.endswith("_proj.weight")
        tensors |= (
            in_fp8(key, tensor, block) if is_matrix else in_mxfp4(key, tensor) if tensor.ndim == 3 else {key: tensor}
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_bytes()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def stored(folder):
    return {key: tensor.clone() for key, tensor in load_file(Path(folder, "model.safetensors")).items()}


def as_bytes(tensors):
    return {key: tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for key, tensor in tensors.items()}


def stock(folder, dtype="auto"):
    "As transformers expands it on a CPU."
    is_compressed = "compressed-tensors" in Path(folder, "config.json").read_text()
    given = {"quantization_config": CompressedTensorsConfig(dequantize=True)} if is_compressed else {}
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **given)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model


def weights(model):
    return {name: weight.data for name, weight in model.named_parameters() if "scale" not in name}


@pytest.mark.parametrize("form", FORMS)
def test_it_expands_as_in_transformers(form, tmp_path):
    folder = published(tmp_path, form)
    exact = {"rtol": 2**-7 if form == "rows" else 0, "atol": 0}  # compressed-tensors multiplies in bfloat16
    for mapped in (False, True):
        torch.testing.assert_close(weights(load_model(folder, mapped=mapped)), weights(stock(folder)), **exact)


@pytest.mark.parametrize("form", FORMS)
def test_blocks_that_are_kept_keep_their_bytes(form, tmp_path):
    folder = published(tmp_path / "model", form, **({"layer_types": ["full_attention"] * 4} if form == "mxfp4" else {}))
    run = entrenar.Pipeline([TakeBlocks(student_layers=2)]).run(folder, None, tmp_path / "out", **SHORT)
    old = {
        key.replace("layers.3", "layers.1"): t
        for key, t in stored(folder).items()
        if not {"1", "2"} & {*key.split(".")[2:3]}
    }
    assert as_bytes(stored(run.folder)) == as_bytes(old) and not [n for n in run.report["notes"] if "came in" in n]
    assert "stored_in" not in (run.folder / "config.json").read_text() and stock(run.folder)


FEW = {"samples": 4, **SHORT}
VERBS = {
    "sparse": (entrenar.prune, {"method": "wanda", "include": ["o_proj"], **FEW}),
    "depth": (entrenar.prune, {"method": "depth", "sparsity": 0.2, **FEW}),
    "distill": (entrenar.distill, {"steps": 1, "lr": 0.01, **SHORT}),
    "compress": (entrenar.compress, {"keep": 0.7, "steps": 1, "calibration_samples": 4, "seq_len": 16}),
    "quantize": (entrenar.quantize, {"bits": 8, **FEW}),
}
QUICK = [("blocks", "sparse"), ("mxfp4", "distill"), ("whole", "quantize")]


@pytest.mark.parametrize(
    ("form", "verb"),
    [
        pytest.param(form, verb, marks=[pytest.mark.sweep] * ((form, verb) not in QUICK))
        for form in FORMS
        for verb in VERBS
    ],
)
def test_a_verb_gives_what_it_gives_for_the_expanded_model(form, verb, tmp_path):
    folder, (function, options) = published(tmp_path / "model", form), VERBS[verb]
    options = options | ({"exclude": ["experts"]} if (form, verb) == ("mxfp4", "quantize") else {})
    plain = entrenar.Pipeline([Export(type="bfloat16")]).run(folder, None, tmp_path / "plain", **SHORT).folder
    assert "quantization_config" not in (plain / "config.json").read_text()
    ours, theirs = (function(str(source), TEXT, f"{source}-out", **options) for source in (folder, plain))
    torch.testing.assert_close(
        weights(stock(ours.folder)), weights(stock(theirs.folder)), rtol=2**-7 * (form == "rows"), atol=0
    )
    is_small = {key: tensor.itemsize == 1 for key, tensor in stored(ours.folder).items()}
    if verb == "sparse":
        assert all(small for key, small in is_small.items() if key.endswith(("up_proj.weight", "_blocks")))
    assert verb == "quantize" or any("came in" in note for note in ours.report["notes"]) or any(is_small.values())


def test_fewer_experts_are_still_mxfp4(tmp_path):
    folder = published(tmp_path / "model", "mxfp4")
    run = entrenar.prune(folder, TEXT, tmp_path / "out", method="experts", sparsity=0.25, **FEW)
    old, new = (stock(place).model.layers[0].mlp.experts.down_proj for place in (folder, run.folder))
    assert len(stored(run.folder)["model.layers.0.mlp.experts.down_proj_blocks"]) == 3
    assert all(any(map(expert.equal, old)) for expert in new)


@pytest.mark.parametrize("form", ["blocks", "mxfp4"])
def test_an_adapter_changes_only_its_own_layers(form, tmp_path):
    folder, ids = published(tmp_path / "model", form), torch.arange(4, 20)[None]
    adapted = get_peft_model(
        stock(folder, torch.float32), LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    run = entrenar.merge([str(tmp_path / "adapter")], out=tmp_path / "out")
    ours, theirs = (as_bytes({k: t for k, t in stored(at).items() if "attn" not in k}) for at in (run.folder, folder))
    assert ours == theirs
    torch.testing.assert_close(stock(run.folder, torch.float32)(ids).logits, adapted(ids).logits, atol=0.01, rtol=0)


def test_two_models_merge_by_their_values_and_are_compared_by_them(tmp_path):
    folders = [published(tmp_path / str(seed), "blocks", seed) for seed in (0, 1)]
    first, second = (weights(stock(folder, torch.float32)) for folder in folders)
    run = entrenar.merge(folders, out=tmp_path / "out", dtype="float32")
    torch.testing.assert_close(weights(stock(run.folder)), {name: (first[name] + second[name]) / 2 for name in first})
    report = entrenar.evaluate(folders[0], TEXT, against=folders[0], seq_len=16, max_windows=2).report
    assert report["after"]["kl"] < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {"type": "q8_0"},
        {"size": "110KB"},
        *(pytest.param({"type": t}, marks=pytest.mark.sweep) for t in ("f16", "q4_k_m")),
    ],
    ids=str,
)
def test_a_gguf_file_has_the_experts_bit_for_bit(options, tmp_path):
    folder = published(tmp_path / "model", "mxfp4", head_dim=16, initializer_range=0.1)
    data = TEXT if options.get("type") not in ("q8_0", "f16") else None
    run = entrenar.export(folder, data, tmp_path / "model.gguf", **options, **SHORT)
    source, model = stored(folder), stock(folder, torch.float32)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(run.file).tensors}
    for role, rows in {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}.items():
        ours, name = (
            tensors[f"blk.2.ffn_{role}_exps.weight"],
            f"model.layers.2.mlp.experts.{'gate_up' if rows.step else role}_proj",
        )
        values = model.get_parameter(name).data.mT[:, rows].contiguous().numpy()
        assert ours.tensor_type.name == "MXFP4" and np.array_equal(gguf.dequantize(ours.data, ours.tensor_type), values)
        blocks, theirs = ours.data.reshape(*values.shape[:2], -1, 17), source[f"{name}_blocks"][:, rows].numpy()
        assert np.array_equal(blocks[..., 0], source[f"{name}_scales"][:, rows])
        codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
        assert np.array_equal(codes[..., ::2] | codes[..., 1::2] << 4, theirs)
    assert "size" not in options or run.file.stat().st_size <= 110_000
    if shutil.which("llama-perplexity"):
        text, reference = sample_text(400), model if options.get("type") == "f16" else run.model
        expected = stock_perplexity(reference, run.tokenizer, text, 64, 4)
        assert their_perplexity(run.file, text, 64, 4) == pytest.approx(expected, rel=0.01)


def test_experts_that_were_trained_are_rounded_like_any_matrix(tmp_path):
    steps = [entrenar.steps.Distill(steps=1, lr=0.01), Export(format="gguf", type="q8_0")]
    folder, student = (published(tmp_path / str(seed), "mxfp4", seed) for seed in (0, 1))
    run = entrenar.Pipeline(steps).run(folder, TEXT, tmp_path / "out", student=student, **SHORT)
    assert run.report["export"]["types"]["blk.0.ffn_up_exps.weight"] == "q8_0"
