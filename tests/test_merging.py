"""A merged adapter gives the logits of `PeftModel.from_pretrained(base, adapter)`, or is refused by name at the start.

Every field of `LoraConfig`, every initialisation and every type of adapter in the installed peft has to appear here.
A case is skipped only if the installed peft cannot make or run that adapter.
"""

import dataclasses
import json
import typing
from pathlib import Path

import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import entrenar
from entrenar.console import collect_warnings
from entrenar.errors import ModelError
from entrenar.merging.adapters import MERGED_TYPES, reference_model
from entrenar.merging.streaming import Merger
from entrenar.models.loading import load_config, load_model, load_tokenizer
from entrenar.options.verbs import MergingOptions
from entrenar.testing import save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[1, 5, 6, 40, 259, 7, 100, 9, 33, 2]])
TIED = {"tie_word_embeddings": True}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
IS_OLDER_PEFT = Version(peft.__version__) < Version("0.22")  # than the one that the cases were written for


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@torch.no_grad()
def logits(model, ids=IDS):
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, use_cache=False, **extra).logits


@torch.no_grad()
def train(model, config, folder="adapter", **saving):
    "Stand in for training: move every trainable weight, and save the adapter."
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder, **saving)
    return adapted


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def start(models=("adapter",), trust=False, **options):
    return Merger(list(models), MergingOptions(**options), trust_remote_code=trust)


def merged(models=("adapter",), trust=False, **options):
    start(models, trust, **options).save(Path("out"))
    return load_model("out", trust_remote_code=trust)


def agrees(load=lambda: load_model("base"), ids=IDS, trust=False):
    "Merge the adapter, compare it with peft's model on `load()`, and return the result."
    expected = logits(peft.PeftModel.from_pretrained(load(), "adapter"), ids)
    assert (expected - logits(load(), ids)).abs().max() > 1e-4, "the adapter changes too little to test"
    job = start(trust=trust)
    job.save(Path("out"))
    result = load_model("out", trust_remote_code=trust)
    assert_close(logits(result, ids), expected, atol=1e-5, rtol=1e-4)
    assert_close(logits(reference_model(job.models[0], torch.float32), ids), expected)
    return result


def stored_names(folder):
    return load_file(f"{folder}/model.safetensors").keys()


# Each case is LoRA's settings, then the family and the changes to its config.
MERGES = [
    ({"r": 3, "lora_alpha": 7, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"}, "llama", {}),
    ({"alpha_pattern": {"q_proj$": 64}}, "llama", {}),
    ({"alpha_pattern": {r"^model\.layers\.1\.self_attn\.q_proj": 64, r"[23]\..*_proj": 1}}, "llama", {}),
    ({"rank_pattern": {"v_proj$": 2}, "use_rslora": True}, "llama", {}),
    ({"use_dora": True, "target_modules": "all-linear"}, "llama", {}),
    ({"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]}, "llama", {}),
    ({"use_dora": True, "fan_in_fan_out": True}, "gpt2", {}),
    ({"fan_in_fan_out": True, "target_modules": ["c_proj", "lm_head", "wpe"]}, "gpt2", {}),
    ({"bias": "all"}, "gpt2", {}),
    ({"bias": "lora_only"}, "qwen2", {}),
    ({"lora_bias": True}, "qwen2", {}),
    ({"modules_to_save": ["norm", "mlp"]}, "llama", {}),
    ({"layers_to_transform": [1, 3], "layers_pattern": "layers", "target_modules": ["up_proj"]}, "llama", {}),
    ({"target_modules": r".*\.(q|o)_proj", "exclude_modules": ["layers.0.self_attn.q_proj"]}, "llama", {}),
    ({"layer_replication": [(0, 3), (2, 4)]}, "llama", {}),
    ({"layer_replication": [(2, 4), (0, 1)], "bias": "all"}, "qwen2", {}),
    ({"layer_replication": [(0, 2), (1, 4)], "target_modules": ["q_proj"]}, "mixtral", {}),
    ({"trainable_token_indices": [5, 259]}, "llama", {}),
    ({"trainable_token_indices": [5, 259]}, "llama", TIED),
    ({"trainable_token_indices": {"embed_tokens": [5], "lm_head": [6, 7]}}, "llama", TIED),
    ({"target_modules": ["embed_tokens"]}, "llama", TIED),
    ({"target_modules": ["embed_tokens", "q_proj"]}, "gemma3_text", {}),
    ({"target_modules": ["lm_head"]}, "llama", TIED),
    ({"target_modules": ["lm_head", "q"], "task_type": "SEQ_2_SEQ_LM"}, "t5", {}),
    ({"modules_to_save": ["embed_tokens", "lm_head"]}, "llama", TIED),
    ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, "llama", TIED),
    ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, "llama", TIED),
    ({"target_modules": "all-linear", "modules_to_save": ["lm_head"]}, "gpt_neox", {}),
    ({"target_modules": ["query", "decoder"]}, "bert", {}),
    ({"target_modules": ["in_proj", "x_proj"]}, "mamba", {}),
    ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "llama", {}),
    ({"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]}, "mixtral", {}),
    ({"target_modules": ["w1", "w2", "w3"]}, "mixtral", {}),
    ({"target_parameters": EXPERTS, "rank_pattern": {"down_proj": 2}}, "qwen3_moe", SMALL_EXPERTS),
    ({"target_modules": ["q_proj"], "target_parameters": EXPERTS}, "gpt_oss", {"num_local_experts": 4}),
    ({"use_qalora": True, "qalora_group_size": 8}, "llama", {}),
    ({"velora_config": {"num_groups": 4}}, "llama", {}),
    ({"monteclora_config": {"num_samples": 2}}, "llama", {}),
    ({"use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}}, "llama", {}),
    ({"init_lora_weights": "eva", "eva_config": {"rho": 1.0}}, "llama", {}),
    ({"init_lora_weights": "pissa", "use_dora": True, "alpha_pattern": {"c_attn": 3}}, "gpt2", {}),
    *[
        ({"init_lora_weights": init}, "llama", {})
        for init in (False, "gaussian", "orthogonal", "mica", "nora", "pissa", "olora")
    ],
]
# These are written into the config of a plain adapter, since most need data or another package to train.
REFUSALS = [
    ({"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
    ({"arrow_config": {"top_k": 2}}, "arrow_config"),
    ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
    ({"megatron_config": {"hidden_size": 32}, "megatron_core": "megatron.core"}, "megatron_config"),
    ({"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}}, "loftq"),
    ({"init_lora_weights": "corda", "corda_config": {"corda_method": "ipm"}}, "corda"),
    ({"init_lora_weights": "astra", "astra_config": {}}, "astra"),
    ({"init_lora_weights": "lora_ga", "lora_ga_config": {}}, "lora_ga"),
    ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
    ({"init_lora_weights": "of_next_year"}, "of_next_year"),
    ({"use_next_years_trick": True}, "use_next_years_trick"),
    ({"peft_type": "NEXT_YEAR"}, "NEXT_YEAR"),
    ({"target_modules": ["q_proj"]}, "has nothing that .*v_proj"),
    ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "has no .*k_proj"),
    ({"modules_to_save": ["lm_head"]}, "has no .*lm_head"),
    ({"r": 4}, "size mismatch"),
]
# Bookkeeping. peft's logits on a given base do not depend on it.
INERT = {"auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"}


def label(value):
    return ",".join(f"{key}={one}" for key, one in value.items())[:70] if isinstance(value, dict) else None


@pytest.mark.parametrize(("settings", "family", "overrides"), MERGES, ids=label)
def test_lora_gives_pefts_logits(settings, family, overrides):
    save_tiny("base", family, {"t5": "seq2seq", "bert": "masked"}.get(family, "causal"), **overrides)
    try:
        train(load_model("base"), peft.LoraConfig(**settings))
        logits(peft.PeftModel.from_pretrained(load_model("base"), "adapter"))
    except (TypeError, ValueError) as error:
        if not IS_OLDER_PEFT:
            raise
        pytest.skip(f"peft {peft.__version__} cannot make or run this adapter: {error}")
    agrees()
    if not overrides.get("tie_word_embeddings") and family in ("llama", "qwen3_moe", "mixtral", "gpt_neox"):
        assert stored_names("out") == stored_names("base") or "layer_replication" in settings


@pytest.mark.parametrize(("settings", "message"), REFUSALS, ids=label)
def test_lora_is_refused_by_name(settings, message):
    train(load_model(save_tiny("base")), peft.LoraConfig())
    edit("adapter/adapter_config.json", **settings)
    with pytest.raises(ModelError, match=message):
        start()


@pytest.mark.parametrize(
    ("settings", "family", "message"),
    [
        ({"lora_bias": True}, "llama", "lora_bias"),
        ({"target_modules": ["in_proj", "dt_proj"]}, "mamba", "dt_proj, whose weight the model reads"),
        ({"layer_replication": [(1, 4)]}, "gemma3_text", "layer_replication"),
        ({"layer_replication": [(0, 3), (2, 4)], "init_lora_weights": "pissa"}, "llama", "other layers share"),
    ],
    ids=label,
)
def test_lora_that_this_base_cannot_hold(settings, family, message):
    train(load_model(save_tiny("base", family)), peft.LoraConfig(**settings))
    with pytest.raises(ModelError, match=message):
        start()


def test_every_field_and_initialisation_of_lora_was_considered():
    cases = [settings for settings, *_ in MERGES + REFUSALS]
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - INERT - set().union(*cases) == set()
    _, named = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    tried = {settings.get("init_lora_weights") for settings in cases}
    assert {init.replace("[number of iters]", "4") for init in typing.get_args(named)} <= tried


OTHER_TYPES = {
    **{kind: {} for kind in ("BEFT", "DEFT", "DELORA", "GLORA", "HIRA", "HRA", "LOHA", "LOKR", "PEANUT")},
    **{kind: {"r": 4} for kind in ("GRALORA", "MISS", "PVERA", "RANDLORA", "SHIRA", "VERA")},
    "ADALORA": {"total_step": 10},
    "BOFT": {"boft_block_size": 4},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 50},
    "IA3": {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "OFT": {"oft_block_size": 8},
    "ROAD": {"group_size": 8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 259]},
    "UNILORA": {},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 50},
}
REFUSED_TYPES = {
    # They add positions or modules, or choose by input.
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE", "ADAPTION_PROMPT"),
    *("POLY", "XLORA", "LILY", "SHADOW"),
    # peft needs the base's real weights to set them up.
    *("ADAMSS", "FROD", "OSF", "PSOFT", "SUPERTUNING", "PACA", "TINYLORA"),
    "BONE",  # peft has withdrawn it for MISS
}


@pytest.mark.parametrize("kind", OTHER_TYPES)
def test_other_types_give_pefts_logits(kind):
    if IS_OLDER_PEFT and kind not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        pytest.skip(f"peft {peft.__version__} has no {kind}")
    settings = {"target_modules": ["q_proj", "v_proj"]} | OTHER_TYPES[kind]
    train(load_model(save_tiny("base", "qwen2")), peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**settings))
    agrees()


@pytest.mark.parametrize("kind", sorted(REFUSED_TYPES))
def test_other_types_are_refused_by_name(kind):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"peft_type": kind}))
    with pytest.raises(ModelError, match=f"of the type {kind}"):
        start(base=save_tiny("base"))


def test_every_type_was_considered():
    assert {"LORA", *OTHER_TYPES} == MERGED_TYPES
    assert {kind.value for kind in peft.PeftType} <= MERGED_TYPES | REFUSED_TYPES


def test_a_real_prefix_and_a_pickle_are_refused():
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    train(load_model(save_tiny("base")), prefix, "prefix")
    with pytest.raises(ModelError, match="PREFIX_TUNING"):
        start(["prefix"])
    train(load_model("base"), peft.LoraConfig(), safe_serialization=False)
    with pytest.raises(ModelError, match="loads no pickle"):
        start()


@pytest.mark.parametrize("given", [None, "acme/base"])
def test_the_revision_of_the_base_that_an_adapter_pins_is_used(monkeypatch, given):
    snapshots = {None: save_tiny("main", seed=1), "v2": save_tiny("v2")}
    monkeypatch.setattr("entrenar.models.weight_files.list_repo_files", lambda name: ["model.safetensors"])
    monkeypatch.setattr("entrenar.models.weight_files.hf_hub_download", lambda name, file: f"main/{file}")
    monkeypatch.setattr(
        "entrenar.models.weight_files.snapshot_download", lambda name, revision, **_: snapshots[revision]
    )
    for folder, revision in {"other": "v3", "adapter": "v2"}.items():
        adapted = train(load_model("v2"), peft.LoraConfig(), folder)
        edit(f"{folder}/adapter_config.json", base_model_name_or_path="acme/base", revision=revision)
    run = entrenar.merge(["adapter"], base=given)
    assert_close(logits(run.model), logits(adapted), atol=1e-5, rtol=1e-4)
    assert run.report["merge"]["base"] == "acme/base"
    with pytest.raises(ModelError, match="different revisions"):
        entrenar.merge(["adapter", "other"], base=given)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
        ("llama", {"rms_norm_eps": 0.1}),
        ("mistral", {"sliding_window": 4}),
        ("mixtral", {"num_experts_per_tok": 1}),
        ("gemma2", {"final_logit_softcapping": 3.0}),
        ("gpt2", {"activation_function": "relu"}),
    ],
    ids=label,
)
def test_models_that_compute_differently_are_refused(family, change):
    one, two, other = save_tiny("one", family), save_tiny("two", family, seed=1), save_tiny("other", family, **change)
    with pytest.raises(ModelError, match=f"cannot be merged: {next(iter(change))} is"):
        entrenar.merge([one, other], out="out")
    assert not Path("out").exists()
    start([one, two], base=other, method="ties")  # a base is only subtracted


def test_settings_that_change_no_output_may_differ():
    harmless = {"max_position_embeddings": 256, "attention_dropout": 0.1, "eos_token_id": 3, "a_trainers_note": 1}
    assert not entrenar.merge([save_tiny("one"), save_tiny("two", **harmless)]).report["notes"]


def test_embedders_that_pool_differently_are_refused():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    for name, pooling in {"one": "cls", "two": "cls", "other": "mean"}.items():
        Path(save_tiny("bert", "bert", "embedding"), "chat_template.jinja").unlink()
        encoder = Transformer("bert")
        SentenceTransformer(modules=[encoder, Pooling(32, pooling)], device="cpu").save(name, create_model_card=False)
    assert entrenar.merge(["one", "two"]).report["status"] == "complete"
    with pytest.raises(ModelError, match="pooling or dense layers differ"):
        entrenar.merge(["one", "other"])


@pytest.mark.parametrize("verb", ["export", "compress", "prune", "quantize", "distill", "merge"])
def test_no_verb_drops_a_trained_prefix(verb):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    train(load_model(save_tiny("tuned")), prefix, "tuned/adapter")
    with pytest.raises(ModelError, match="tuned has a trained prefix"):
        getattr(entrenar, verb)([save_tiny("plain"), "tuned"] if verb == "merge" else "tuned", out="out")
    assert not Path("out").exists()


def test_a_half_precision_base_is_rounded_once():
    tiny_model().bfloat16().save_pretrained(save_tiny("base"))
    train(load_model("base"), peft.LoraConfig(use_dora=True))
    exact = peft.PeftModel.from_pretrained(load_model("base", torch.float32), "adapter").merge_and_unload()
    assert_close(merged().state_dict(), exact.bfloat16().state_dict(), atol=0, rtol=0)


def resized(rows):
    model = load_model("base")
    model.resize_token_embeddings(rows, mean_resizing=False)
    return model


@pytest.mark.parametrize("overrides", [{}, TIED], ids=label)
@pytest.mark.parametrize(
    ("settings", "rows"),
    [
        ({}, 262),
        ({}, 320),  # padded
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, 262),
        ({"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, 262),
        ({"trainable_token_indices": [260, 261]}, 262),
    ],
    ids=label,
)
def test_added_tokens(settings, rows, overrides):
    save_tiny("base", **overrides)
    train(resized(rows), peft.LoraConfig(**settings))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<call>", "<done>"])
    tokenizer.save_pretrained("adapter")
    with collect_warnings(echo=False) as notes:
        result = agrees(lambda: resized(rows), torch.tensor([[1, 260, 5, 261, 9]]))
    assert result.config.vocab_size == rows and not notes
    assert load_tokenizer("out").convert_tokens_to_ids("<done>") == 261
    assert result.config.tie_word_embeddings == (result.lm_head.weight is result.model.embed_tokens.weight)
    with pytest.raises(ModelError, match=rf"embed_tokens.weight is \({rows}, 32\) in one and \(260, 32\)"):
        start(method="ties")


def test_padding_rows_that_were_cut_off():
    save_tiny("base", vocab_size=320)
    train(resized(262), peft.LoraConfig())
    assert agrees(lambda: resized(262)).config.vocab_size == 262


def test_added_tokens_without_the_embeddings():
    config = peft.LoraConfig(trainable_token_indices=[260, 261])
    save_tiny("base", **TIED)
    train(resized(262), config, save_embedding_layers=False)
    agrees(lambda: resized(262), torch.tensor([[1, 260, 5, 261, 9]]))
    save_tiny("base")  # the new rows of a head of its own were never saved
    with pytest.raises(ModelError, match="holds all of lm_head.weight"):
        start()


def classifier(labels):
    auto = transformers.AutoModelForSequenceClassification
    return auto.from_pretrained("base", num_labels=labels, ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("family", "task", "labels", "settings"),
    [
        ("llama", "causal", 3, {"task_type": "SEQ_CLS"}),
        ("llama", "causal", 1, {"modules_to_save": ["score"]}),
        ("gpt2", "causal", 2, {"task_type": "SEQ_CLS"}),
        ("bert", "classification", 5, {"task_type": "SEQ_CLS"}),
        ("bert", "masked", 3, {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]}),
        ("roberta", "masked", 3, {"task_type": "SEQ_CLS"}),
        ("distilbert", "masked", 3, {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}),
    ],
    ids=label,
)
def test_a_new_classification_head(family, task, labels, settings):
    save_tiny("base", family, task)
    train(classifier(labels), peft.LoraConfig(**settings))
    assert logits(agrees(lambda: classifier(labels))).shape == (1, labels)


def test_a_head_that_was_never_saved_is_refused():
    save_tiny("base", "bert", "masked")
    train(classifier(3), peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(ModelError, match="holds all of bert.pooler.dense.weight"):
        start()


def test_a_head_for_another_task_is_refused():
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(save_tiny("base"))
    train(tagger, peft.LoraConfig(task_type="TOKEN_CLS"))
    with pytest.raises(ModelError, match=r"nothing that .*score"):
        start()


def test_label_names_are_kept():
    save_tiny("base", "bert", "classification", id2label={0: "no", 1: "maybe", 2: "yes"})
    train(load_model("base"), peft.LoraConfig(task_type="SEQ_CLS"))
    assert agrees().config.id2label[2] == "yes"


def save_with_another_head(folder, seed=0):
    edit(Path(save_tiny(folder, seed=seed)) / "config.json", **TIED)
    return load_model(folder)


def test_a_head_that_is_tied_only_in_the_config():
    one, two = save_with_another_head("base"), save_with_another_head("two", seed=1)
    assert not one.lm_head.weight.equal(one.model.embed_tokens.weight), "transformers believes the file"
    assert_close(logits(merged(["base", "base"])), logits(one))
    assert not load_config("out").tie_word_embeddings

    tied = load_model(save_tiny("tied", seed=2, **TIED))
    for pair, (a, b) in {("base", "two"): (one, two), ("tied", "base"): (tied, one)}.items():
        mean = {name: (tensor + b.state_dict()[name]) / 2 for name, tensor in a.state_dict().items()}
        assert_close(merged(pair).state_dict(), mean)
    assert_close(merged(["base"], method="ties", base="tied", density=1).state_dict(), one.state_dict())
    assert merged(["tied", "tied"]).config.tie_word_embeddings and "lm_head.weight" not in stored_names("out")

    train(load_model("base"), peft.LoraConfig())
    agrees()


def test_a_t5_with_a_head_of_its_own():
    "As in Flan-T5: the config always says tied, and the encoder and the decoder do share their embeddings."
    file = Path(save_tiny("base", "t5", "seq2seq")) / "model.safetensors"
    save_file({k: t.clone() for k, t in load_file(file).items()} | {"lm_head.weight": torch.randn(260, 32)}, file)
    assert_close(logits(merged(["base", "base"])), logits(load_model("base")))
    assert stored_names("out") == stored_names("base")


def test_an_adapter_that_keeps_the_tie():
    config = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)
    adapted = train(load_model(save_tiny("base", **TIED)), config)
    is_kept = hasattr(adapted.base_model.model.lm_head, "lora_A")  # peft 0.18 adapts the embeddings alone
    assert is_kept or IS_OLDER_PEFT
    assert agrees().config.tie_word_embeddings == (stored_names("out") == stored_names("base")) == is_kept


@pytest.mark.skipif(Version(peft.__version__) < Version("0.19"), reason="this peft cannot load such an adapter")
def test_experts_adapted_one_by_one():
    "Before transformers stacked the experts, an adapter had two matrices for each of their layers."
    peft.LoraConfig(
        r=2, lora_alpha=4, target_modules=["w1", "w2", "w3"], base_model_name_or_path="base"
    ).save_pretrained("adapter")
    base, factors = load_file(Path(save_tiny("base", "mixtral")) / "model.safetensors"), {}
    expected = dict(base)
    for key in (key for key in base if ".experts." in key):
        B, A = 0.1 * torch.randn(len(base[key]), 2), 0.1 * torch.randn(2, base[key].shape[1])
        layer = "base_model.model." + key.removesuffix(".weight")
        factors |= {f"{layer}.lora_A.weight": A, f"{layer}.lora_B.weight": B}
        expected[key] = base[key] + 2 * B @ A
    save_file(factors, "adapter/adapter_model.safetensors")
    agrees()
    assert_close(load_file("out/model.safetensors"), expected)


@pytest.mark.parametrize("stacked", [False, True])
def test_adapted_experts_merge_with_a_full_model(stacked):
    for seed, folder in enumerate(["base", "full"]):
        tiny_model("mixtral", seed=seed).save_pretrained(save_tiny(folder, "mixtral"), save_original_format=not stacked)
    folded = train(load_model("base"), peft.LoraConfig(target_parameters=EXPERTS)).merge_and_unload().state_dict()
    mean = {name: (tensor + folded[name]) / 2 for name, tensor in load_model("full").state_dict().items()}
    assert_close(merged(["adapter", "full"]).state_dict(), mean)


OWN_CODE = {
    "configuration_own.py": """
from transformers import LlamaConfig


class OwnConfig(LlamaConfig):
    model_type = "own"
""",
    "gain.py": "GAIN = 3.0\n",
    "modeling_own.py": """
from transformers import LlamaForCausalLM

from .configuration_own import OwnConfig
from .gain import GAIN


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * GAIN
        return output
""",
}


def test_a_model_with_its_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name, code in OWN_CODE.items():
        (Path(save_tiny("base")) / name).write_text(code)
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit("base/config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    with pytest.raises(ModelError, match="its own Python code"):
        start(["base", "base"])

    assert_close(logits(merged(["base", "base"], trust=True)), 3 * logits(tiny_model()))
    assert {file.name: file.read_text() for file in Path("out").glob("*.py")} == OWN_CODE
    train(load_model("base", trust_remote_code=True), peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    agrees(lambda: load_model("base", trust_remote_code=True), trust=True)
