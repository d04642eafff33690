"""What `export`, `quantize` and `compress` do by default to get the best file, and what they refuse."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import gguf
import pytest
import torch
from launching import in_two_processes
from safetensors.torch import load_file
from test_families import DELTA
from transformers import AutoModelForCausalLM

import entrenar
from entrenar.artifact import Artifact
from entrenar.errors import EntrenarError
from entrenar.formats.base import FORMATS
from entrenar.testing import sample_text, save_tiny, tiny_chat_model, tiny_model, tiny_tokenizer

TEXT, HELD_OUT = [sample_text(4000)], [sample_text(4600)[4000:]]
QUICK = {"seq_len": 64, "samples": 8, "max_windows": 4}
WEIGHTS = "model.safetensors"
WIDE = {"num_hidden_layers": 1, "intermediate_size": 256, "initializer_range": 0.1}


@pytest.fixture(autouse=True)
def measured_in_torch(monkeypatch):
    monkeypatch.setenv("PATH", "")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), **WIDE)


@pytest.mark.parametrize("kind", ["q4_k_m", "q4_0", "q6_k"])
def test_few_bits_are_calibrated_even_with_no_data(kind, tmp_path):
    model, tokenizer = tiny_chat_model(num_hidden_layers=1, intermediate_size=256)
    default, quick = (
        entrenar.export(model, out=tmp_path / f"{how}.gguf", type=kind, method=how, tokenizer=tokenizer, **QUICK)
        for how in (None, "rtn")
    )
    assert (default.report["export"]["method"], quick.report["export"]["method"]) == ("gptq", "rtn")
    assert default.file.stat().st_size <= quick.file.stat().st_size
    assert default.report["protocol"]["written"] and "written" not in quick.report["protocol"]


def test_eight_bits_need_no_calibration(model, tmp_path):
    assert entrenar.export(model, out=tmp_path / "model.gguf").report["export"]["method"] == "rtn"


def test_too_little_data_is_filled_up_and_still_beats_rounding(model, tmp_path):
    default, rounded = (
        entrenar.export(
            model,
            ["Too little to learn from."],
            tmp_path / f"{how}.gguf",
            eval_data=HELD_OUT,
            type="q4_0",
            method=how,
            **QUICK,
        ).report
        for how in (None, "rtn")
    )
    assert default["export"]["calibration_tokens"] >= 256 and default["after"]["kl"] < rounded["after"]["kl"]


@pytest.fixture(scope="module")
def pruned(model, tmp_path_factory):
    return entrenar.prune(model, TEXT, tmp_path_factory.mktemp("pruned"), method="magnitude", sparsity=0.5, **QUICK)


@pytest.mark.parametrize(
    "options",
    [
        {"type": "iq4_nl", "steps": 2},
        {"type": "q4_k_m"},
        {"type": "q2_k", "method": "rtn"},
        {"type": "iq4_xs", "method": "rtn"},
        {"size": "40kB"},
        {"size": "40kB", "method": "rtn"},
    ],
)
def test_pruned_weights_stay_zero_in_any_gguf_type(options, pruned, tmp_path):
    stored = entrenar.export(pruned.folder, TEXT, tmp_path / "model.gguf", **options, **QUICK).model.state_dict()
    zeros = {name: weight == 0 for name, weight in pruned.model.state_dict().items() if name.endswith("proj.weight")}
    assert all(mask.float().mean() == 0.5 and not stored[name][mask].any() for name, mask in zeros.items())


@pytest.mark.parametrize("options", [{"type": "q4_0"}, {"type": "q4_k_m", "method": "rtn"}, {"size": "40kB"}])
def test_four_bit_weights_are_not_rounded_to_few_bits_again(options, model, tmp_path):
    packed = entrenar.quantize(model, TEXT, tmp_path / "packed", method="rtn", **QUICK).folder
    with pytest.raises(EntrenarError, match="quantized"):
        entrenar.export(packed, out=tmp_path / "model.gguf", **options)
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ({"hidden_size": 128, "head_dim": 32, "intermediate_size": 336}, {}, {None}),
        ({"hidden_size": 64, "head_dim": 16, "intermediate_size": 192}, {"bits": 8}, {64}),
        ({"hidden_size": 48, "head_dim": 12, "intermediate_size": 336}, {}, {None}),
        ({"hidden_size": 64, "head_dim": 16, "intermediate_size": 96}, {"group_size": 100}, {32}),
    ],
)
def test_groups_have_a_size_that_kernels_take(sizes, options, expected, tmp_path):
    source = save_tiny(tmp_path / "model", num_hidden_layers=1, **sizes)
    run = entrenar.quantize(source, TEXT, tmp_path / "out", **options, **QUICK)
    schemes = json.loads((run.folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert {scheme["weights"]["group_size"] for scheme in schemes} == expected
    ids = torch.arange(4, 36)[None]
    ours, original = (AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in (run.folder, source))
    assert 0 < (ours - original).norm() < 0.3 * original.norm()


@pytest.mark.parametrize("options", [{"keep": 0.9}, {"keep": 0.9, "type": "f16"}, {"keep": 0.9, "size": "45kB"}])
def test_a_prefix_is_not_trained_for_a_file_that_cannot_hold_it(options, model, tmp_path):
    with pytest.raises(EntrenarError, match="prefix"):
        entrenar.compress(
            model, TEXT, tmp_path / "out", format="gguf", finetune="prefix", steps=2, seq_len=32, **options
        )
    assert not (tmp_path / "out").exists()


def test_a_run_that_fails_while_writing_resumes_from_its_tuned_grids(model, tmp_path):
    options = {
        "format": "gguf",
        "type": "q3_k_m",
        "steps": 2,
        "seq_len": 64,
        "calibration_samples": 8,
        "max_windows": 2,
    }
    entrenar.compress(model, TEXT, tmp_path / "whole", **options)
    with patch("entrenar.formats.gguf_file.write_gguf", side_effect=RuntimeError), pytest.raises(RuntimeError):
        entrenar.compress(model, TEXT, tmp_path / "stopped", **options)
    report = entrenar.compress(model, TEXT, tmp_path / "stopped", resume=True, **options).report
    assert [step["name"] for step in report["steps"] if step["reused"]] == ["quantizing", "tuning the scales"]
    assert (tmp_path / "stopped/model.gguf").read_bytes() == (tmp_path / "whole/model.gguf").read_bytes()


def work(root):
    options = {"type": "q4_0", "steps": 8, "lr": 1e-3, "device": "cpu", "seq_len": 64}
    report = entrenar.export(root / "model", TEXT, root / "files" / "model.gguf", samples=8, **options).report
    if report:
        (root / "export.json").write_text(json.dumps(report))
    entrenar.compress(root / "model", TEXT, root / "run", format="gguf", calibration_samples=8, **options)


def test_two_processes_round_and_tune_one_file(tmp_path):
    save_tiny(tmp_path / "model", **WIDE)
    in_two_processes(__file__, tmp_path)
    for name in ("export.json", "run/report.json"):
        export = json.loads((tmp_path / name).read_text())["export"]
        assert export["best_step"] > 0 and gguf.GGUFReader(export["file"]).tensors
    assert [path.name for path in (tmp_path / "files").iterdir()] == ["model.gguf"]


if __name__ == "__main__":
    work(Path(sys.argv[1]))


def test_a_hybrids_most_damaged_recurrent_layers_are_spared_within_the_promised_size(tmp_path):
    model = tiny_model("qwen3_5_text", initializer_range=0.1, **DELTA)
    with torch.no_grad():  # an outlier that only rounding notices
        model.model.layers[0].input_layernorm.weight[0] = -1
        model.model.layers[0].linear_attn.in_proj_b.weight.mul_(4)[:, 0] = 100
    promised = FORMATS["transformers"].size(Artifact.of(model.bfloat16(), tiny_tokenizer()), "w4a16")
    run = entrenar.quantize(model, TEXT, tmp_path / "out", tokenizer=tiny_tokenizer(), evaluate=False, **QUICK)
    gates, stored = [f"model.layers.0.linear_attn.in_proj_{gate}" for gate in "ab"], load_file(run.folder / WEIGHTS)
    assert sorted(run.report["quantization"]["float_layers"]) == gates  # runtimes fuse the two
    assert all(stored[f"{name}.weight"].equal(model.get_submodule(name).weight) for name in gates)
    assert "model.layers.1.linear_attn.in_proj_b.weight_packed" in stored
    assert (run.folder / WEIGHTS).stat().st_size <= promised


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_transposed_weights_stay_on_their_grids_in_training(family, tmp_path):
    sizes = {"num_local_experts": 4} if family == "gpt_oss" else {}
    model = tiny_model(family, num_hidden_layers=1, initializer_range=0.1, **sizes).bfloat16()
    original, options = (
        Artifact.of(model, tiny_tokenizer()),
        {"method": "rtn", "steps": 4, "lr": 1e-3, "evaluate": False},
    )
    run = entrenar.quantize(model, TEXT, tmp_path / "out", tokenizer=tiny_tokenizer(), **options, **QUICK)
    assert not run.report["training"].get("kept_untrained")
    assert (run.folder / WEIGHTS).stat().st_size <= FORMATS["transformers"].size(original, "w4a16")
