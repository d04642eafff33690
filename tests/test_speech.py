"""Whisper through every verb, and what is refused for it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file

import entrenar
from entrenar import DistillationTrainer, EntrenarError, TrainerConfig
from entrenar.models.loading import load_model
from entrenar.models.surgery import keep_blocks
from entrenar.tasks import speech
from entrenar.testing import save_tiny
from entrenar.tiny_speech import save_tiny_whisper, save_tones

sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time
    monkeypatch.setattr("entrenar.steps.evaluate.transcribing_speed", lambda _: {})
    save_tiny_whisper("whisper", init_std=0.1)
    save_tones("audio", 8)


def hear(model, seconds=1, **settings):
    recognizer = transformers.pipeline("automatic-speech-recognition", str(model))
    sound = np.sin(np.arange(16_000 * seconds), dtype=np.float32)
    return recognizer(sound, num_beams=1, max_new_tokens=6, **settings)


def encoder_of(folder):
    return {name: tensor for name, tensor in load_file(f"{folder}/model.safetensors").items() if ".encoder." in name}


def test_each_clip_passes_the_encoder_once_and_timestamps_still_work(monkeypatch):
    passes, run_encoder = [], speech.run_encoder
    monkeypatch.setattr(speech, "run_encoder", lambda *args: passes.append(args[2].tobytes()) or run_encoder(*args))

    run = entrenar.compress("whisper", "audio", "out", keep=0.5, steps=3, weight_decay=0.5)

    assert len(passes) == len(set(passes)) == 8
    assert run.report["after"]["block_parameters"] <= 0.5 * run.report["before"]["block_parameters"]
    assert {"wer", "wer_from_original", "kl"} <= run.report["after"].keys()
    torch.testing.assert_close(encoder_of("out"), encoder_of("whisper"), atol=0, rtol=0)
    assert "chunks" in hear("out", 5, return_timestamps=True) and "chunks" in hear("out", return_timestamps="word")


@pytest.mark.parametrize(
    ("kept", "heads"), [([0, 2, 3], [[1, 0], [2, 1]]), ([1, 3], [[1, 1]]), ([0, 1], [[1, head] for head in range(4)])]
)
def test_alignment_heads_follow_their_blocks(kept, heads):
    keep_blocks(model := load_model("whisper"), kept)
    assert model.generation_config.alignment_heads == heads
    assert (model.config.encoder_layers, model.config.decoder_layers) == (2, len(kept))


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        pytest.param("distill", {"student_layers": 2, "steps": 1, "hidden_weight": 1, "mixed_precision": "bf16"}),
        pytest.param("quantize", {"bits": 8, "samples": 4}),
        pytest.param("quantize", {"bits": 4, "group_size": 32, "steps": 1}, marks=sweep),
        pytest.param("distill", {"steps": 1, "finetune": "lora", "attention_weight": 1}, marks=sweep),
        pytest.param("distill", {"steps": 1, "gradient_checkpointing": True, "dtype": "bfloat16"}, marks=sweep),
        pytest.param("distill", {"steps": 1, "dtype": "float16", "generate": 3, "alpha": 0.5}, marks=sweep),
        pytest.param("distill", {"epochs": 1, "finetune": "qlora", "teacher_precision": "int8"}, marks=sweep),
        pytest.param("prune", {"method": "wanda"}, marks=sweep),
        pytest.param("prune", {"method": "sparsegpt", "steps": 1}, marks=sweep),
        pytest.param("prune", {"method": "depth"}, marks=sweep),
        pytest.param("compress", {"keep": 0.9, "shrink": ["neurons"], "width_multiple": 8, "steps": 0}, marks=sweep),
        pytest.param("compress", {"keep": 0.5, "bits": 8, "steps": 1}, marks=sweep),
        pytest.param("compress", {"size": "170kB", "steps": 1}, marks=sweep),
        pytest.param("compress", {"keep": 0.5, "time": "20s"}, marks=sweep),
    ],
    ids=str,
)
def test_the_stock_pipeline_loads_the_result(verb, options):
    run = getattr(entrenar, verb)("whisper", "audio", "out", **options)
    assert run.report["after"]["kl"] < 2 and isinstance(hear("out")["text"], str)
    assert encoder_of("out").keys() == encoder_of("whisper").keys()


@sweep
def test_a_model_with_another_encoder_is_heard_through_its_own():
    other = save_tiny_whisper("other", seed=1, d_model=16, num_mel_bins=128)
    assert entrenar.distill("whisper", "audio", "out", student=other, steps=1) and hear("out")
    assert entrenar.evaluate("out", "audio", against="whisper").report["after"]["wer_from_original"] > 0
    assert entrenar.evaluate("whisper", "audio", against="whisper").report["after"]["wer_from_original"] == 0
    assert entrenar.evaluate("whisper", "audio").report["after"]["wer"] > 0


@sweep
def test_a_loaded_model_with_no_processor_gets_one():
    Path("whisper/preprocessor_config.json").unlink()
    assert entrenar.distill(load_model("whisper"), "audio", "out", steps=1) and hear("out")


@sweep
def test_a_run_resumes_only_on_the_same_data():
    options = {"keep": 0.5, "evaluate": False}
    entrenar.compress("whisper", "audio", "out", steps=2, **options)
    assert entrenar.compress("whisper", "audio", "out", steps=2, resume=True, **options)
    Path("audio/0.txt").write_text("other words")
    with pytest.raises(EntrenarError, match="data"):
        entrenar.compress("whisper", "audio", "out", steps=2, resume=True, **options)


@sweep
def test_models_merge_and_data_is_described():
    assert entrenar.merge(["whisper", save_tiny_whisper("other", seed=1, init_std=0.1)], "audio", "out") and hear("out")
    assert entrenar.describe_data("audio", "whisper").report["labelled"] == 8
    assert entrenar.export("whisper", out="half", format="transformers", type="bfloat16") and hear("half")


def test_estimate_counts_the_decoder_that_distill_keeps():
    keep_blocks(model := load_model("whisper"), [0])
    estimated = entrenar.estimate("whisper", student_layers=1).report["student_parameters"]
    assert estimated == pytest.approx(model.num_parameters(), rel=0.03)


def test_a_loader_of_features_still_trains():
    ids = torch.arange(8).view(2, 4)
    batches = [{"input_features": torch.randn(2, 80, 200), "decoder_input_ids": ids, "labels": ids + 1}]
    student = load_model(save_tiny_whisper("other", seed=1))
    assert DistillationTrainer(TrainerConfig(max_steps=2), load_model("whisper"), student).fit(batches).global_step == 2


def test_what_cannot_be_done_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(speech, "transcribe", None)
    Path("text.txt").write_text("Some words.")
    soundfile.write("silence.flac", np.zeros(8000), 8000)
    Path(shutil.copytree("audio", "damaged"), "3.wav").write_bytes(b"RIFF")
    Path(shutil.copytree("whisper", "old"), "generation_config.json").write_text(json.dumps({"max_length": 32}))
    for cause, arguments in {
        "needs a folder of audio": {"data": None},
        "holds no audio": {"data": "text.txt"},
        "is silence": {"data": "silence.flac"},
        "3.wav as audio": {"data": "damaged"},
        "too small": {"data": "audio/0.wav"},
        "no generation config": {"model": "old"},
        "GGUF.*speech": {"format": "gguf"},
        "speech.*ONNX": {"format": "onnx"},
        "speedup is not for a speech model": {"speedup": 2},
        "fixed numbers": {"trim_vocabulary": True},
        "on_policy is for causal": {"on_policy": 0.5},
        "[Pp]refix": {"finetune": "prefix"},
    }.items():
        with pytest.raises(EntrenarError, match=cause):
            entrenar.compress(**{"model": "whisper", "data": "audio", "out": "out", "keep": 0.5} | arguments)
    with pytest.raises(EntrenarError, match="fixed numbers"):
        entrenar.prune("whisper", "audio", "out", method="vocabulary")
    with pytest.raises(EntrenarError, match="same task"):
        entrenar.distill("whisper", "audio", "out", student=save_tiny("llama"))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(EntrenarError, match=r"entrenar\[audio\]"):
        entrenar.evaluate("whisper", "audio")
    assert not Path("out").exists()
