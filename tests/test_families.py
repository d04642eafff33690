"""Every verb on a tiny model of each family: it gives a model that reloads and generates, or exits 2 before the work.

`make test` runs the families in QUICK, and `make sweep` all of them. The table on the page of supported models is
read from TABLE, which these tests hold to the truth. To write it afresh, or only the rows of some families:
python tests/test_families.py [FAMILY ...]
"""

import io
import json
import re
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import safe_open
from simulated_gpu import simulated_gpu
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from entrenar.cli import main
from entrenar.formats.gguf_file import read_gguf
from entrenar.models.anatomy import expert_modules, linear_layers
from entrenar.models.carried import add_tensors
from entrenar.testing import sample_text, save_tiny
from entrenar.tiny_wrappers import WRAPPERS

TABLE = Path(__file__).parent.parent / "nbs" / "reference" / "families.json"
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
GEMMA4 = {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
GEMMA4 |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 8}
KINDS = {
    "Dense": {
        **dict.fromkeys(["llama", "mistral", "qwen3", "gemma", "phi", "phi3"], {}),
        "qwen2": {"vocab_size": 272},  # its tokenizer class adds a token
        **dict.fromkeys(["gemma2", "gemma3_text"], {"query_pre_attn_scalar": 8}),
        **dict.fromkeys(["granite", "olmo2", "cohere", "starcoder2", "stablelm", "smollm3", "gpt2", "gpt_neox"], {}),
        "gemma4_text": {**GEMMA4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "ministral3": {},
        "opt": {},
        "bloom": {"num_key_value_heads": 4},
        "gptj": {"rotary_dim": 4, "num_key_value_heads": 4},
        "gpt_bigcode": {},
        "falcon": {},
    },
    "Mixture of experts": {
        "mixtral": {},
        "qwen3_moe": {**EXPERTS, "norm_topk_prob": True},
        "olmoe": EXPERTS,
        "granitemoe": {"num_local_experts": 4},
        "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
        "deepseek_v3": {**EXPERTS, **LATENT, **ROUTED},
        "glm4_moe": {**EXPERTS, **ROUTED},
    },
    "Hybrid": {
        "lfm2": {"full_attn_idxs": [1, 3]},
        "qwen3_5_text": DELTA,
        "qwen3_5_moe_text": {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 32},
        "qwen3_next": {**DELTA, **EXPERTS, "shared_expert_intermediate_size": 32},
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
        "bamba": {**MAMBA2, "attn_layer_indices": [1, 3]},
        "falcon_h1": {**MAMBA2, "mamba_d_ssm": 64},
        "recurrent_gemma": {"lru_width": 32, "attention_window_size": 32, "intermediate_size": 128},
    },
    "State-space and recurrent": {
        "mamba": {"time_step_rank": 4},
        "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
        "falcon_mamba": {"time_step_rank": 4},
        "rwkv": {},
    },
    "With a vision tower": dict.fromkeys(["smolvlm", "gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_5"], {}),
}
FAMILIES = {family: sizes for families in KINDS.values() for family, sizes in families.items()}
QUICK = ["llama", "falcon", "deepseek_v3", "lfm2", "mamba"]

BLOCKS = r"^(?!.*(vis|audio)).*\b(layers|h|blocks)\."
DATA = "--data text.txt --seq-len 16 --max-windows 2 --batch-size 2"
COMMANDS = {
    "compress": f"compress model {DATA} --calibration-samples 4 --calibration-seq-len 16 --steps 1 --out out",
    "distill": f"distill model {DATA} --steps 1 --out out",
    "LoRA": f"distill model --student other {DATA} --steps 1 --finetune lora --out out",
    "prefix": f"distill model --student other {DATA} --steps 1 --finetune prefix --prefix-length 2 --out out",
    "prune 2:4": f"prune model {DATA} --samples 4 --method sparsegpt --pattern 2:4 --out out",
    "prune width": f"prune model {DATA} --samples 4 --method width --sparsity 0.1 --out out",
    "prune experts": f"prune model {DATA} --samples 4 --method experts --sparsity 0.2 --out out",
    "quantize": f"quantize model {DATA} --samples 4 --out out",
    "merge": "merge model other --out out",
    "merge LoRA": "merge adapter --out out",
    "export": "export model --out out",
    "evaluate": f"evaluate other --against model {DATA}",
    "estimate": "estimate model --student other",
}


def stock(folder, **options):
    is_wrapper = AutoConfig.from_pretrained(folder).model_type in WRAPPERS
    return (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(folder, **options)


def prepare(family):
    Path("text.txt").write_text(sample_text(1500), encoding="utf-8")
    for seed, name in enumerate(["model", "other"]):
        save_tiny(name, family, seed=seed, **FAMILIES[family])
        add_tensors(Path(name), {"mtp.norm.weight": torch.ones(7), "extra_head.weight": torch.ones(3, 5)})
    model = stock("model")
    linear = list(linear_layers(model, exclude=expert_modules(model)))
    get_peft_model(model, LoraConfig(r=2, target_modules=linear[:1], init_lora_weights=False)).save_pretrained(
        "adapter"
    )


def reloaded(out):
    "By stock transformers and peft; a GGUF by our own reader, which test_llama_cpp.py compares with llama.cpp."
    if out.is_file():
        return read_gguf(out, AutoConfig.from_pretrained("model"))
    model, info = stock(out, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    config = out / "adapter" / "adapter_config.json"
    return (
        PeftModel.from_pretrained(model, config.parent) if config.exists() and "PREFIX" in config.read_text() else model
    )


def roles(folder):
    "The names of the stored tensors, without the numbers of blocks and experts, and as they are before packing."
    keys = [key for file in Path(folder).glob("model*.safetensors") for key in safe_open(file, "pt").offset_keys()]
    packing = "(?<=weight)_(packed|scale|shape|zero_point)$|(?<=proj)_(blocks|scales)$"
    return {re.sub(rf"\.\d+(?=\.)|{packing}", "", key) for key in keys}


def check_nothing_is_lost(out):
    "Only with its last block may a kind of tensor go."
    depths = {AutoConfig.from_pretrained(folder).get_text_config().num_hidden_layers for folder in (out, "model")}
    lost = {name for name in roles("model") - roles(out) if len(depths) == 1 or not re.search(BLOCKS, name)}
    assert not lost and roles(out) <= roles("model"), (lost, roles(out) - roles("model"))


def works(command, out):
    "True if the command gives a sound result, and False if it is refused in time. Anything else is a failure."
    with (
        patch("entrenar.report.page.figures_html", return_value=""),  # these three take most of a tiny run's time
        patch("entrenar.evaluation.comparison.measure_latency", side_effect=lambda models, *_: [1.0] * len(models)),
        patch(
            "entrenar.evaluation.comparison.measure_token_latency", side_effect=lambda models, *_: [1.0] * len(models)
        ),
        redirect_stdout(io.StringIO()),
        redirect_stderr(said := io.StringIO()),
    ):
        status = main(command.replace("--out out", f"--out {out}").split())
    if status:
        began = [line for line in said.getvalue().splitlines() if line.endswith("...")]
        assert status == 2 and not began and not out.exists(), said.getvalue()
        print(said.getvalue().strip())
    elif "--out" in command:
        model, ids = reloaded(out), torch.tensor([[5, 6, 7]])
        assert model(input_ids=ids).logits.isfinite().all()
        assert model.generate(input_ids=ids, max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (1, 6)
        if out.is_dir():
            check_nothing_is_lost(out)
    return status == 0


@pytest.fixture(
    scope="module", params=[pytest.param(f, marks=[pytest.mark.sweep] * (f not in QUICK)) for f in FAMILIES]
)
def family(request, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp(request.param)):
        prepare(request.param)
        yield request.param


def recorded():
    return {family: row for rows in json.loads(TABLE.read_bytes()).values() for family, row in rows.items()}


@pytest.mark.parametrize("verb", COMMANDS)
def test_it_works_or_is_refused_as_the_table_says(family, verb, tmp_path):
    assert works(COMMANDS[verb], tmp_path / "out") == (verb not in recorded()[family]["refused"])


@pytest.mark.sweep
@pytest.mark.parametrize("verb", COMMANDS)
def test_the_table_holds_on_a_card(family, verb, tmp_path):
    with simulated_gpu():
        assert works(COMMANDS[verb], tmp_path / "out") == (verb not in recorded()[family]["refused"])


def test_the_table_has_every_family():
    assert recorded().keys() == FAMILIES.keys() and len(FAMILIES) >= 25


def row(family):
    print(f"{family}:")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        prepare(family)
        done = {verb: works(command, Path(f"out{n}")) for n, (verb, command) in enumerate(COMMANDS.items())}
    return {"works": [verb for verb in done if done[verb]], "refused": [verb for verb in done if not done[verb]]}


if __name__ == "__main__":
    rows = recorded() | {family: row(family) for family in sys.argv[1:] or FAMILIES}
    table = {kind: {family: rows[family] for family in families} for kind, families in KINDS.items()}
    TABLE.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")
