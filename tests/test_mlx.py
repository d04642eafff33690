"""MLX folders, in mlx-lm itself."""

import json
import sys

import pytest
import torch

from entrenar import compress, evaluate, export, quantize
from entrenar.errors import EntrenarError, MissingExtraError
from entrenar.formats import mlx as writer
from entrenar.formats.mlx_runtime import MlxModel
from entrenar.steps import Quantize
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

DATA, SMALL = [sample_text(2000)], {"seq_len": 32, "max_windows": 2, "evaluate": False}
FEW = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def exported(model, out, data=DATA, **options):
    return export(model, data, out, tokenizer=tiny_tokenizer(), **SMALL | {"format": "mlx", "samples": 8} | options)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", {}),
        ("qwen3_moe", FEW),
        ("granitemoe", {}),
        ("gemma3_text", {}),
        ("phi3", {"tie_word_embeddings": True}),
    ],
)
@torch.no_grad()
def test_every_matrix_is_quantized_and_mlx_lm_gives_the_originals_logits(family, sizes, tmp_path):
    model, ids = tiny_model(family, initializer_range=0.05, **sizes).bfloat16(), torch.arange(4, 60)[None]
    run = exported(model, tmp_path / "out", None, bits=8)
    logits, exact = run.model(ids).logits, model.float()(ids).logits
    assert isinstance(run.model, MlxModel) and (logits - exact).norm() < 0.04 * exact.norm()
    saved = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_bytes())["metadata"]["total_size"]
    assert saved < 1.22 * model.num_parameters() and run.report["after"]["bytes"] <= writer.MLX().size(
        run._written, "8bit"
    )


def test_rotary_settings_reach_mlx_lm_and_a_folder_that_loses_them_is_not_kept(tmp_path, monkeypatch):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    model = tiny_model(num_hidden_layers=2, initializer_range=0.3, rope_parameters=rope)
    exported(model, tmp_path / "kept", None, bits=8)
    monkeypatch.setattr(writer, "_with_older_names", lambda config, published: config)
    with pytest.raises(EntrenarError, match="differ from those of transformers"):
        exported(model, tmp_path / "lost", None, bits=8)
    assert not list(tmp_path.glob("lost/*.safetensors"))


def test_a_goal_prunes_mixes_and_tunes_within_its_size():
    model = tiny_model(hidden_size=64, intermediate_size=256)
    calibration = {"calibration_samples": 8, "calibration_seq_len": 32, "fit_tokens": 0}
    run = compress(
        model, DATA, tokenizer=tiny_tokenizer(), format="mlx", size="130kB", keep=0.75, steps=4, **SMALL | calibration
    )
    assert 120_000 < (run.folder / "model.safetensors").stat().st_size <= 130_000
    assert len(set(run.report["quantization"]["types"].values())) > 1 and run.report["quantization"]["steps"] == 1
    assert run.model(torch.arange(4, 12)[None]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("opt", {}, "cannot load this model.*opt"),
        ("llama", {"bits": 7}, "2, 3, 4, 5, 6, 8"),
        ("llama", {"bits": 4, "size": "1MB"}, "not both"),
        ("llama", {"size": "1kB"}, "smallest file"),
        ("llama", {"bits": 4, "format": "onnx"}, "not for onnx"),
    ],
)
def test_what_cannot_be_made_is_refused_before_the_work(family, options, message, monkeypatch, tmp_path):
    monkeypatch.setattr(Quantize, "run", None)
    with pytest.raises(EntrenarError, match=message):
        exported(tiny_model(family), tmp_path / "out", **options)


def test_a_missing_extra_is_named_before_the_work(monkeypatch, tmp_path):
    monkeypatch.setattr(Quantize, "run", None)
    monkeypatch.setitem(sys.modules, "mlx_lm.utils", None)
    with pytest.raises(MissingExtraError, match=r"entrenar\[mlx\]"):
        exported(tiny_model(), tmp_path / "out")


def test_a_folder_for_vllm_is_a_source_and_one_for_mlx_is_not(tmp_path):
    served = quantize(tiny_model().bfloat16(), DATA, tokenizer=tiny_tokenizer(), scheme="nvfp4", samples=2, **SMALL)
    exported(served.folder, tmp_path / "out", None, bits=8)
    with pytest.raises(EntrenarError, match="quantized for MLX"):
        evaluate(served.folder, DATA, against=tmp_path / "out")
    with pytest.raises(EntrenarError, match="fit only"):
        exported(tiny_model(hidden_size=40, intermediate_size=32), tmp_path / "odd", None, bits=8)
