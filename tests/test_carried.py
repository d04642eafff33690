"""Every verb keeps the tensors that transformers does not load, in the shapes that the result's config gives them."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BertForPreTraining

import entrenar
from entrenar.artifact import Artifact
from entrenar.errors import ModelError
from entrenar.formats.folder import TransformersFolder
from entrenar.models.carried import add_tensors
from entrenar.steps import Export, Merge, Prune, TakeBlocks
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, trained_tokenizer

TEXT, SHORT = [{"text": sample_text(1500)}], {"seq_len": 16, "evaluate": False}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
FAMILIES = {
    "deepseek_v3": {**EXPERTS, **LATENT, **ROUTED},
    "glm4_moe": {**EXPERTS, **ROUTED},
    "qwen3_5_text": DELTA,
    "qwen3_next": {**DELTA, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64},
}
STALE = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}


def stored(folder):
    return {key: t for file in Path(folder).glob("model*.safetensors") for key, t in load_file(file).items()}


def mtp_layer(folder, seed=0):
    "The tensors that a published checkpoint with the config in `folder` has besides its model's, under their names."
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    depth, width, rows = config.num_hidden_layers, config.hidden_size, config.vocab_size
    if is_qwen := "qwen" in config.model_type:
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    else:
        config.num_hidden_layers += 1
    torch.manual_seed(seed + 100)
    AutoModelForCausalLM.from_config(config).save_pretrained(deeper := Path(f"{folder}-deeper"))
    last, start = (
        f"model.layers.{config.num_hidden_layers - 1}.",
        "mtp.layers.0." if is_qwen else f"model.layers.{depth}.",
    )
    layer = {key.replace(last, start): tensor for key, tensor in stored(deeper).items() if key.startswith(last)}
    norms = (
        ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] if is_qwen else ["enorm", "hnorm", "shared_head.norm"]
    )
    shapes = dict.fromkeys(norms, (width,)) | {"fc" if is_qwen else "eh_proj": (width, 2 * width)}
    shapes |= {} if is_qwen else dict.fromkeys(["embed_tokens", "shared_head.head"], (rows, width))
    return layer | {f"{'mtp.' if is_qwen else start}{name}.weight": torch.randn(s) for name, s in shapes.items()}


def published(folder, family, seed=0, tokenizer=None):
    "A checkpoint whose MTP layer is a file of its own, as GLM's is. Returns that layer."
    save_tiny(folder, family, seed=seed, **FAMILIES[family], vocab_size=len(tokenizer or tiny_tokenizer()))
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    layer, places = mtp_layer(folder, seed), dict.fromkeys(stored(folder), "model-00001-of-00001.safetensors")
    save_file(layer | STALE, folder / "mtp.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": places | dict.fromkeys(layer | STALE, "mtp.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return layer


def carried(folder):
    "What the result has of an MTP layer. Its names and shapes must be those that the result's config calls for."
    _, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    tensors, expected = stored(folder), mtp_layer(folder)
    depth = AutoConfig.from_pretrained(folder).num_hidden_layers
    extra = {key: t for key, t in tensors.items() if "mtp" in key or int([*re.findall(r"\.(\d+)", key), 0][0]) >= depth}
    assert {key: t.shape for key, t in extra.items()} == {key: t.shape for key, t in expected.items()}
    return extra


def by_role(tensors):
    return {re.sub(r"layers\.\d+", "", key): tensor for key, tensor in tensors.items()}


FEW = {"samples": 4, **SHORT}
VERBS = {  # and whether the layer keeps its values
    "distill": (entrenar.distill, {"steps": 1, "student_layers": 3, **SHORT}, True),
    "quantize": (entrenar.quantize, FEW, True),
    "sparse": (entrenar.prune, {"method": "wanda", "include": ["o_proj"], **FEW}, True),
    "depth": (entrenar.prune, {"method": "depth", "sparsity": 0.1, **FEW}, True),
    "width": (entrenar.prune, {"method": "width", "sparsity": 0.1, **FEW}, False),
    "experts": (entrenar.prune, {"method": "experts", "sparsity": 0.25, **FEW}, False),
    "compress": (entrenar.compress, {"keep": 0.7, "steps": 1, "calibration_samples": 4, **SHORT}, False),
}
QUICK = [("deepseek_v3", "depth"), ("deepseek_v3", "experts"), ("qwen3_5_text", "width"), ("glm4_moe", "quantize")]
CASES = [(family, verb) for family in FAMILIES for verb in VERBS if (family, verb) != ("qwen3_5_text", "experts")]


@pytest.mark.parametrize(
    ("family", "verb"), [pytest.param(*case, marks=[pytest.mark.sweep] * (case not in QUICK)) for case in CASES]
)
def test_an_mtp_layer_follows_the_model(family, verb, tmp_path):
    layer, (function, options, is_same) = published(tmp_path / "model", family), VERBS[verb]
    run = function(str(tmp_path / "model"), TEXT, tmp_path / "out", **options)
    ours = carried(run.folder)
    if is_same:
        torch.testing.assert_close(by_role(ours), by_role(layer), rtol=0, atol=0)
    elif verb != "compress":
        assert any("cut to match" in note for note in run.report["notes"])
    if verb == "quantize":
        from compressed_tensors.utils import match_name

        ignored = json.loads((run.folder / "config.json").read_bytes())["quantization_config"]["ignore"]
        for key, tensor in stored(run.folder).items():
            is_ignored = any(match_name(key.rpartition(".")[0], pattern) for pattern in ignored)
            assert is_ignored if key in ours and tensor.ndim > 1 else not (is_ignored and "packed" in key), key


def test_transformers_drafts_with_a_layer_that_was_cut_and_renumbered(tmp_path):
    published(tmp_path / "model", "deepseek_v3")
    steps = [TakeBlocks(student_layers=3), Prune(method="experts", sparsity=0.25, calibration_samples=4)]
    run = entrenar.Pipeline(steps).run(str(tmp_path / "model"), TEXT, tmp_path / "out", **SHORT)
    assert json.loads((run.folder / "config.json").read_bytes())["num_nextn_predict_layers"] == 1
    model, ids = AutoModelForCausalLM.from_pretrained(run.folder), torch.tensor([[5, 6, 7]])
    if not hasattr(model.generation_config, "use_mtp"):
        pytest.skip("This transformers runs no MTP layer.")
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # where it looks for the layer
    assert model.generate(ids, max_new_tokens=6, use_mtp=True).equal(model.generate(ids, max_new_tokens=6))


@pytest.mark.sweep
def test_a_wrapper_with_a_layer_whose_experts_are_stored_apart(tmp_path):
    start, folder = "model.language_model.layers.3.", Path(save_tiny(tmp_path / "model", "qwen3_5_moe"))

    def last_block(place):
        return {key.replace(start, "mtp.layers.0."): t.clone() for key, t in stored(place).items() if start in key}

    add_tensors(folder, last_block(folder))
    run = entrenar.prune(str(folder), TEXT, tmp_path / "out", method="experts", sparsity=0.25, **FEW)
    ours = {key: tensor.shape for key, tensor in stored(run.folder).items() if "mtp" in key}
    assert ours == {key: t.shape for key, t in last_block(run.folder).items()} and 0 < len(ours) < len(
        last_block(folder)
    )


def test_a_trimmed_vocabulary_trims_its_tables(tmp_path):
    layer = published(tmp_path / "model", "glm4_moe", tokenizer=(tokenizer := trained_tokenizer("BPE")))
    options = {"method": "vocabulary", "sparsity": 0.2, **SHORT}
    run = entrenar.prune(str(tmp_path / "model"), [{"text": sample_text(300)}], tmp_path / "out", **options)
    kept = tokenizer.convert_tokens_to_ids(run.tokenizer.convert_ids_to_tokens(range(len(run.tokenizer))))
    head = "model.layers.4.shared_head.head.weight"
    assert len(kept) < len(tokenizer) and carried(run.folder)[head].equal(layer[head][kept])


@pytest.mark.parametrize("options", [{"shrink": ["heads"]}, {"shrink": ["hidden"]}])
def test_a_cut_that_it_cannot_follow_is_refused_before_the_work(options, tmp_path):
    published(tmp_path / "model", "glm4_moe")
    with patch.object(Prune, "run") as run, pytest.raises(ModelError, match=r"model\.layers\.4.*save_pretrained"):
        entrenar.compress(str(tmp_path / "model"), TEXT, tmp_path / "out", keep=0.95, **options, **SHORT)
    assert not run.called


@pytest.mark.parametrize("type", ["auto", "bfloat16", "w4a16"])
def test_the_predicted_size_counts_it(type, tmp_path):
    layer = published(tmp_path / "model", "glm4_moe")
    artifact, target = Artifact.of(str(tmp_path / "model")), TransformersFolder()
    target.write(artifact, tmp_path / "out", type)
    written = target.stored_size(artifact.stored(tmp_path / "out"))
    assert layer.keys() <= stored(tmp_path / "out").keys() and written <= target.size(artifact, type) < 1.04 * written


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}])
def test_a_goal_meets_its_size_with_it(options, tmp_path):
    published(tmp_path / "model", "qwen3_5_text")
    size = 180_000 if options else 100_000
    run = entrenar.compress(
        str(tmp_path / "model"), TEXT, tmp_path / "out", size=f"{size}B", steps=1, seq_len=16, **options
    )
    assert carried(run.folder) and (run.folder / "model.safetensors").stat().st_size <= size


def test_a_merge_merges_it_and_a_resumed_run_still_has_it(tmp_path):
    layers = [published(tmp_path / str(seed), "glm4_moe", seed) for seed in (0, 1)]
    mean = {key: (tensor + layers[1][key]) / 2 for key, tensor in layers[0].items()}
    models, pipeline = [str(tmp_path / "0"), str(tmp_path / "1")], entrenar.Pipeline([Merge(), TakeBlocks()])
    with patch.object(Export, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pipeline.run(models, TEXT, tmp_path / "out", **SHORT)
    with patch.object(Merge, "run"), patch.object(TakeBlocks, "run"):
        run = pipeline.run(models, TEXT, tmp_path / "out", resume=True, **SHORT)
    torch.testing.assert_close(by_role(carried(run.folder)), by_role(mean))

    run = entrenar.merge(models, out=tmp_path / "shards", shard_mb=0.3)
    torch.testing.assert_close(carried(run.folder), mean)
    assert json.loads((run.folder / "model.safetensors.index.json").read_bytes())["weight_map"].keys() >= mean.keys()


def test_an_adapter_is_merged_into_a_base_that_keeps_it(tmp_path):
    layer = published(tmp_path / "model", "qwen3_5_text")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).save_pretrained(
        tmp_path / "a"
    )
    torch.testing.assert_close(carried(entrenar.merge([str(tmp_path / "a")], out=tmp_path / "out").folder), layer)


@pytest.mark.parametrize(
    "verb", [pytest.param(v, marks=[pytest.mark.sweep] * (v != "width")) for v in VERBS if v != "experts"]
)
def test_bert_keeps_its_pooler_and_its_other_head(verb, tmp_path):
    config, (function, options, _) = tiny_model("bert", "masked").config, VERBS[verb]
    (model := BertForPreTraining(config)).save_pretrained(folder := tmp_path / "model")
    config.architectures = ["BertForMaskedLM"]  # as Google's checkpoints say
    config.save_pretrained(folder), tiny_tokenizer().save_pretrained(folder)
    old = {key: tensor.clone() for key, tensor in stored(folder).items()}
    save_file(old | {"bert.embeddings.position_ids": torch.arange(128)[None]}, folder / "model.safetensors")

    run = function(str(folder), TEXT, tmp_path / "out", **{k: v for k, v in options.items() if k != "include"})
    heads = {key: tensor for key, tensor in model.state_dict().items() if "pooler" in key or "seq_relation" in key}
    torch.testing.assert_close({key: load_file(run.folder / "model.safetensors")[key] for key in heads}, heads)
