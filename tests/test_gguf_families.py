"""The newer families' files, in the real llama.cpp, against stock transformers.

Each tiny model is saved by transformers, which gives its tensors the names that published checkpoints have.
"""

import os
import shutil
from dataclasses import replace
from functools import partial

import gguf
import pytest
import torch
import transformers
from transformers import AutoConfig

from entrenar import compress, export
from entrenar.errors import ConfigError
from entrenar.formats.gguf_file import read_gguf
from entrenar.formats.gguf_layout import FAMILIES
from entrenar.formats.gguf_runtime import in_llama_cpp
from entrenar.models.anatomy import expert_modules, find_blocks
from entrenar.models.wrappers import text_model
from entrenar.testing import sample_text, save_tiny, tiny_tokenizer
from entrenar.tiny_wrappers import WRAPPERS

pytestmark = pytest.mark.skipif(
    not shutil.which("llama-server") and os.environ.get("ENTRENAR_REQUIRE_LLAMA_CPP") != "1", reason="needs llama.cpp"
)


def rope(kind="default", **settings):
    stretched = {"factor": 8.0, "original_max_position_embeddings": 128} if kind == "yarn" else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **stretched, **settings}}


SLIDING, FULL = "sliding_attention", "full_attention"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "max_position_embeddings": 1024}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 6}
DELTA |= rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True)
SHARED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
SHARED |= {"routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1}
LATENT = SHARED | {"kv_lora_rank": 32, "q_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 24, "num_key_value_heads": 4}
GEMMA = {"global_head_dim": 32, "final_logit_softcapping": 6.0, "num_hidden_layers": 6}
GEMMA |= {"layer_types": [SLIDING, SLIDING, FULL] * 2, "hidden_size_per_layer_input": 0}
GEMMA["rope_parameters"] = {
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
}
SMALL_GEMMA = GEMMA | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
LARGE_GEMMA = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LARGE_GEMMA |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8, "num_attention_heads": 6}
OLMO3 = {
    "rope_parameters": {SLIDING: rope()["rope_parameters"], FULL: rope("yarn", attention_factor=1.4)["rope_parameters"]}
}
MODELS = {
    "qwen3.5": ("qwen3_5", DELTA),
    "qwen3.5, one key head to a value head": ("qwen3_5", DELTA | {"linear_num_value_heads": 2, "num_hidden_layers": 5}),
    "qwen3.5 mixture": ("qwen3_5_moe", DELTA | {"shared_expert_intermediate_size": 64}),
    "qwen3-vl": ("qwen3_vl", rope(mrope_section=[4, 2, 2], mrope_interleaved=True)),
    "qwen3-vl mixture": ("qwen3_vl_moe", rope(mrope_section=[4, 2, 2], mrope_interleaved=True)),
    "gemma4, small": ("gemma4", SMALL_GEMMA),
    "gemma4 mixture": ("gemma4", LARGE_GEMMA),
    "gemma4, unified": ("gemma4_unified_text", GEMMA | {"sliding_window": 8, "attention_k_eq_v": True}),
    "gemma4, uneven": (
        "gemma4",
        GEMMA | {"layer_types": [FULL, SLIDING, SLIDING] + [FULL] * 3, "final_logit_softcapping": None},
    ),
    "ministral3": ("mistral3", rope("yarn", llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0)),
    "ministral3, plain yarn": ("ministral3", rope("yarn", llama_4_scaling_beta=0.3)),
    "mistral small": ("mistral3", {"model_type": "mistral", "sliding_window": None} | rope()),
    "gpt-oss": ("gpt_oss", OSS | rope("yarn")),
    "lfm2": ("lfm2", {"full_attn_idxs": [1, 2], "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5}),
    "lfm2 mixture": (
        "lfm2_moe",
        EXPERTS | rope() | {"layer_types": ["conv", "conv", FULL, "conv"], "num_dense_layers": 1},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", OLMO3 | {"sliding_window": 8}),
    "deepseek v2": ("deepseek_v2", LATENT | {"q_lora_rank": None} | rope("yarn", mscale=0.707, mscale_all_dim=0.707)),
    "deepseek v3": (
        "deepseek_v3",
        LATENT
        | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
        | rope("yarn", mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4 mixture": ("glm4_moe", SHARED | {"attention_bias": True, "use_qk_norm": True, "num_attention_heads": 6}),
    "glm4 lite mixture": ("glm4_moe_lite", LATENT),
}


def checkpoint(folder, family, settings):
    "Save a model in which every weight shows, and give it as stock transformers loads it."
    settings = SIZES | {"initializer_range": 0.1} | settings
    save_tiny(folder, family, **{"text_config": settings} if family in WRAPPERS else settings)
    stock = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    model, generator = stock.from_pretrained(folder, dtype=torch.float32), torch.Generator().manual_seed(0)
    for name, weight in text_model(model).state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if "A_log" in name:  # slow decays, so that the state reaches far back
            weight.copy_(noise - 3)
        elif weight.ndim == 1 or name.endswith("bias"):
            weight.add_(0.2 * noise)
        else:
            weight.copy_((0.4 if "conv" in name and weight.ndim == 3 else 0.15) * noise)
        if "gemma4" in family and "q_norm" in name:  # its attention scores are not scaled down
            weight.mul_(0.3)
        weight.copy_(weight.half())
    model.save_pretrained(folder)
    return model


def errors(file, model):
    "The mean errors of llama.cpp's log-probabilities, at 12 tokens and at 600. Noise can tip a router, so a few may differ."
    ids, found = torch.tensor([tiny_tokenizer()(sample_text(600)).input_ids[:600]]), []
    with torch.no_grad(), in_llama_cpp(file, model.config, 640, torch.device("cpu")) as theirs:
        for row in (ids[:, :12], ids):
            meant = model(input_ids=row).logits[0].log_softmax(-1)
            found.append((theirs(row).logits[0].log_softmax(-1) - meant)[-300:].abs().mean(-1).quantile(0.75))
            found.append(min(head_error(theirs, row[0, :end], meant[end - 1]) for end in (len(meant), len(meant) - 1)))
    return [round(float(error), 4) for error in found]


def head_error(theirs, ids, meant):
    "Of the likeliest next tokens, from llama.cpp's own head."
    ask = {"prompt": ids.tolist(), "n_predict": 1, "n_probs": 20, "cache_prompt": False, "grammar": 'root ::= "a"'}
    top = theirs.server.ask("/completion", ask)["completion_probabilities"][0]["top_logprobs"]
    return torch.tensor([token["logprob"] - meant[token["id"]] for token in top]).abs().mean()


DATA = {"data": [sample_text(4000)], "seq_len": 64}


def exported(folder, **options):
    return export(folder, out=folder.with_suffix(".gguf"), **{"evaluate": False} | options)


def cases(*always):
    return [pytest.param(case, marks=() if case in always else pytest.mark.sweep) for case in MODELS]


@pytest.mark.parametrize(
    "case", cases("qwen3.5 mixture", "qwen3-vl", "gemma4, small", "ministral3", "gpt-oss", "lfm2", "deepseek v3")
)
def test_llama_cpp_computes_the_same_model(case, tmp_path):
    model = checkpoint(tmp_path / "model", *MODELS[case])
    limit = 0.025 if expert_modules(model) else 0.01  # a token that goes to another expert moves those after it too
    assert max(errors(exported(tmp_path / "model", type="f16").file, model)) < limit


@pytest.mark.parametrize("case", cases("qwen3.5", "gemma4, small"))
def test_a_calibrated_file_is_near_the_original_and_nearer_its_own_weights(case, tmp_path):
    model = checkpoint(tmp_path / "model", *MODELS[case])
    run = exported(tmp_path / "model", type="q5_k_m", samples=8, **DATA)
    assert run.report["export"]["method"] == "gptq"
    original, own = errors(run.file, model), errors(run.file, read_gguf(run.file, model.config))
    assert max(original) < 0.5 and max(own) < 0.15 and own[2] < original[2] / 2 < 0.1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "table", "key"),
    [
        ("qwen3.5", "transforms", "ssm_out"),
        ("qwen3.5", "transforms", "attn_qkv"),
        ("qwen3.5", "transforms", "ssm_beta"),
        ("gemma4, small", "settings", "freq_base_swa"),
        ("ministral3", "settings", "temperature_scale"),
        ("ministral3", "settings", "yarn_log_multiplier"),
        ("deepseek v2", "settings", "yarn_log_multiplier"),
        ("deepseek v3", "settings", "expert_group"),
        ("glm4 mixture", "settings", "expert_weights_scale"),
        ("olmo3", "settings", "attn_factor"),
    ],
)
def test_the_comparison_notices_an_entry_that_is_missing(case, table, key, tmp_path, monkeypatch):
    def spoilt(family, config):
        layout = family(config)
        return replace(
            layout, **{table: {name: value for name, value in getattr(layout, table).items() if key not in name}}
        )

    monkeypatch.setattr(
        FAMILIES, "members", {name: partial(spoilt, family) for name, family in FAMILIES.members.items()}
    )
    model = checkpoint(tmp_path / "model", *MODELS[case])
    assert max(errors(exported(tmp_path / "model", type="f16").file, model)) > 0.03


@pytest.mark.sweep
def test_bytes_go_to_the_recurrent_block_that_matters(tmp_path):
    model = checkpoint(tmp_path / "model", *MODELS["qwen3.5"])
    for block, gain in zip(text_model(model).model.layers, (3, 0.01), strict=False):
        block.linear_attn.out_proj.weight.data *= gain
    model.save_pretrained(tmp_path / "model")
    size = exported(tmp_path / "model", type="q5_0", method="rtn").file.stat().st_size
    file = exported(tmp_path / "model", size=f"{size / 1e6}MB", samples=8, overwrite=True, **DATA).file
    bits = {tensor.name: tensor.n_bytes / tensor.n_elements for tensor in gguf.GGUFReader(file).tensors}
    assert file.stat().st_size <= size
    for role in ("attn_qkv", "attn_gate", "ssm_beta", "ssm_out"):
        assert bits[f"blk.0.{role}.weight"] > bits[f"blk.1.{role}.weight"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "goal"), [("qwen3.5", {"size": "0.17MB"}), ("gpt-oss", {"keep": 0.8}), ("olmo3", {"keep": 0.8})]
)
def test_compress_keeps_the_blocks_that_llama_cpp_counts_on(case, goal, tmp_path):
    model = checkpoint(tmp_path / "model", *MODELS[case])
    run = compress(tmp_path / "model", out=tmp_path / "run", format="gguf", steps=0, **goal, **DATA)
    assert (
        len(find_blocks(run.model)) == len(find_blocks(model))
        and run.report["protocol"]["runtime"]["name"] == "llama.cpp"
    )
    with pytest.raises(ConfigError, match="cannot have blocks"):
        compress(tmp_path / "model", format="gguf", shrink=["blocks"], **goal, **DATA)
