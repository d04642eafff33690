"""A model card says what the weights went through, and its code runs, for every task and format."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import entrenar
from entrenar.steps import Distill, Evaluate, Export, Prune, TakeBlocks
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece
from entrenar.tiny_speech import save_tiny_whisper

ENCODERS = {
    "masked": ("bert", "masked", {}),
    "embedding": ("bert", "embedding", {}),
    "classification": ("bert", "classification", {}),
    "multi-label": ("bert", "classification", {"problem_type": "multi_label_classification"}),
    "regression": ("bert", "classification", {"problem_type": "regression", "num_labels": 2}),
    "reranking": ("bert", "reranking", {"num_labels": 1}),
    "tagging": ("bert", "tagging", {}),
    "question-answering": ("bert", "question-answering", {}),
    "image-classification": ("vit", "image-classification", {}),
}
MODELS = ENCODERS | {
    "causal": ("llama", "causal", {}),
    "seq2seq": ("t5", "seq2seq", {}),
    "multimodal": ("idefics3", "multimodal", {}),
    "speech": ("whisper", "speech", {}),
}
LONG = " ".join(["word"] * 600)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time


def saved(task):
    family, kind, config = MODELS[task]
    if task == "speech":
        return save_tiny_whisper("model")
    save_tiny("model", family, kind, num_hidden_layers=1, **config)
    if family == "bert":
        Path("model/chat_template.jinja").unlink()
        tiny_wordpiece().save_pretrained("model")
    return "model"


def run_card(text="Your text."):
    "Run the code of out/README.md, and return its variables."
    (code,) = re.findall(r"```python\n(.*?)```", Path("out/README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code.replace("path/to/this/folder", "out").replace("Your text.", text), variables := {})
    return variables


def test_every_task_is_tried():
    assert MODELS.keys() == {
        name for name, task in entrenar.registry.TASKS.members.items() if task.__module__.startswith("entrenar.")
    } - {"module"}


@pytest.mark.parametrize("task", MODELS)
def test_a_folders_code_loads_the_result(task):
    run = entrenar.Pipeline([Export(), Evaluate(brief=True)]).run(saved(task), out="out", max_windows=1)
    model = run_card()["model"]

    assert run.report["task"] == task
    ours = dict(run.model.named_parameters())
    torch.testing.assert_close(dict(getattr(model, "transformers_model", model).named_parameters()), ours)
    if task == "embedding":
        assert model.encode([LONG]).shape == (1, 32)
    if task == "reranking":
        assert model.predict([("Which?", LONG)]).shape == (1,)


@pytest.mark.parametrize("task", ENCODERS)
def test_an_onnx_cards_code_takes_a_short_text_and_one_longer_than_the_context(task):
    run = entrenar.export(saved(task), out="out", format="onnx", type="f32")
    original = entrenar.steps.Artifact.of("model").read()
    for text in ("A cat.", LONG):
        variables = run_card(text)
        expected = original(**{name: torch.tensor(array) for name, array in variables["inputs"].items()})[0]
        torch.testing.assert_close(torch.tensor(variables["outputs"][0]), expected, atol=1e-4, rtol=1e-3)
    assert run.report["task"] == task and ModelCard.load("out/README.md").data.tags == ["entrenar"]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3", "gpt2"])
def test_a_gguf_cards_code_loads_the_file(family):
    steps = [Export(format="gguf", type="q8_0"), Evaluate(brief=True)]
    run = entrenar.Pipeline(steps).run(save_tiny("model", family, num_hidden_layers=1), out="out", max_windows=1)
    tokens = torch.arange(100)[None]

    torch.testing.assert_close(run_card()["model"](tokens).logits, run.model(tokens).logits, atol=1e-3, rtol=0)
    assert ModelCard.load("out/README.md").data.tags == ["entrenar", "quantized"]


@pytest.mark.skipif(
    not (shutil.which("llama-completion") or os.environ.get("ENTRENAR_REQUIRE_LLAMA_CPP")), reason="needs llama.cpp"
)
def test_a_gguf_cards_command_runs_in_llama_cpp():
    model = tiny_model("mistral", num_hidden_layers=1, max_position_embeddings=4096, sliding_window=None)
    steps = [Export(format="gguf", type="q8_0"), Evaluate(brief=True)]
    entrenar.Pipeline(steps).run(model, out="out", tokenizer=tiny_tokenizer(), max_windows=1)
    card = Path("out/README.md").read_text(encoding="utf-8")
    (command,) = re.findall(r"```sh\n(.*?)```", card, re.DOTALL)

    words = shlex.split(command.replace("path/to/this/folder", "out").replace("Your text.", LONG))
    done = subprocess.run(
        [*words, "--threads", "1"], capture_output=True, stdin=subprocess.DEVNULL, timeout=60, check=True
    )
    assert b"word word" in done.stdout and "```python" not in card


def test_a_cards_code_applies_a_trained_prefix():
    run = entrenar.distill(
        saved("causal"), [sample_text()], "out", student="model", finetune="prefix", steps=1, max_windows=1
    )
    tokens = torch.arange(100)[None]
    torch.testing.assert_close(run_card()["model"](input_ids=tokens).logits, run.model(input_ids=tokens).logits)


@pytest.mark.parametrize(
    ("steps", "tags"),
    [
        ([TakeBlocks(student_layers=2), Distill(steps=4, lr=1e-3)], ["pruned", "distilled"]),
        ([TakeBlocks(student_layers=2), Distill(steps=4, lr=3.0)], ["pruned"]),  # so wild that it is discarded
        ([Distill(steps=4, lr=1e-3, alpha=0)], ["fine-tuned"]),
        ([Prune(method="magnitude", sparsity=0.5)], ["pruned"]),
    ],
)
def test_the_tags_say_what_the_weights_went_through(steps, tags):
    model = save_tiny("model", initializer_range=0.1)
    entrenar.Pipeline(steps).run(model, [sample_text()], "out", seq_len=32, max_windows=2)
    assert ModelCard.load("out/README.md").data.tags == ["entrenar", *tags]
    entrenar.quantize("out", [sample_text()], "later", bits=8, method="rtn", evaluate=False)
    assert ModelCard.load("later/README.md").data.tags == ["entrenar", *tags, "quantized"]
