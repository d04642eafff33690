"""What `compress` and its goals do unasked: nothing is pruned by surprise, on unchosen text or on thin evidence."""

from unittest.mock import patch

import pytest
import torch

import entrenar
from entrenar.cli import main
from entrenar.errors import EntrenarError, GoalError
from entrenar.steps import Prune
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer

TEXT = [sample_text(8000)]
LINES = list(dict.fromkeys(line.strip()[:24] for line in sample_text(24_000).splitlines() if line.strip()))
QUICK = {"seq_len": 32, "calibration_samples": 16, "calibration_seq_len": 32, "max_windows": 2}
ENCODER = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("defaults") / "llama", initializer_range=0.1)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("defaults") / "embedder", "bert", "embedding", **ENCODER)


def is_whole(run):
    return "pruning" not in run.report and run.report["after"]["parameters"] == run.report["before"]["parameters"]


@pytest.mark.parametrize(
    "asked",
    [
        {"bits": 4, "steps": 0},
        {"bits": 8, "time": "10h", "steps": 2},
        {"format": "gguf"},
        {"format": "gguf", "type": "q4_k_m"},
        {"format": "gguf", "type": "q4_0", "steps": 2},
    ],
)
def test_asking_for_bits_or_a_type_prunes_nothing(llama, asked):
    run = entrenar.compress(llama, TEXT, **QUICK, **asked)
    assert is_whole(run) and run.report["after"]["bytes"] < run.report["before"]["bytes"]


def test_asking_for_onnx_prunes_nothing(embedder):
    assert is_whole(entrenar.compress(embedder, LINES, format="onnx", type="int8", **QUICK))


@pytest.mark.parametrize("asked", [{}, {"bits": 8, "keep": 0.7}, {"format": "gguf", "shrink": ["blocks"]}])
def test_pruning_is_the_default_where_nothing_else_is_asked_and_can_be_added(llama, asked):
    report = entrenar.compress(llama, TEXT, steps=0, **QUICK, **asked).report
    assert report["after"]["block_parameters"] <= 0.7 * report["before"]["block_parameters"]


@pytest.mark.parametrize("asked", [{}, {"max_loss": "50%"}, {"size": "280kB"}])
def test_with_no_data_an_encoder_gets_8_bits_and_no_pruning(embedder, asked):
    run = entrenar.compress(embedder, **QUICK, **asked)
    assert is_whole(run) and run.report["quantization"]["bits"] == 8 and "training" not in run.report


@pytest.mark.parametrize(
    "words",
    [
        "compress --keep 0.5",
        "compress --keep 0.5 --time 10m",
        "compress --size 120kB",
        "compress --size 120kB --format onnx",
        "compress --vocabulary-size 200",
        "compress --steps 5",
        "prune --method width",
        "prune --method wanda",
        "distill",
        "quantize --steps 5",
    ],
)
def test_more_than_that_asks_for_data(embedder, tmp_path, capsys, words):
    verb, *flags = words.split()
    assert main([verb, embedder, *flags, "--out", str(tmp_path / "never")]) == 2
    assert "--data" in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "never").exists()


def test_a_pipeline_asks_for_data_too_and_the_built_in_text_can_be_chosen(embedder):
    pipeline = entrenar.Pipeline([Prune(keep=0.5, calibration_samples=4)])
    with pytest.raises(EntrenarError, match="cannot write its own"):
        pipeline.run(embedder)
    assert "pruning" in pipeline.run(embedder, "builtin", max_windows=2).report


@pytest.fixture(scope="module")
def classifier():
    "A model whose answers vary, and the same texts with the labels that it gives them."
    model = tiny_model("bert", "classification", id2label={0: "bad", 1: "good"}, initializer_range=0.3).eval()
    with torch.no_grad():
        logits = torch.cat([model(**tiny_tokenizer()(line, return_tensors="pt")).logits for line in LINES])
        model.classifier.bias[1] -= (margin := logits[:, 1] - logits[:, 0]).median()
    return model, [{"text": line, "label": int(one)} for line, one in zip(LINES, margin > margin.median(), strict=True)]


@pytest.mark.parametrize(("right_every", "part"), [(10**6, "data"), (10, "data"), (10**6, "eval_data")])
def test_a_loss_cannot_be_limited_where_the_labels_are_swapped(classifier, tmp_path, right_every, part):
    model, rows = classifier
    swapped = [row | {"label": 1 - row["label"]} if n % right_every else row for n, row in enumerate(rows, 1)]
    data = {"data": swapped} if part == "data" else {"data": rows[100:], "eval_data": swapped[:100]}
    with pytest.raises(GoalError, match="labels are, in order: bad, good"):
        entrenar.compress(model, out=tmp_path / "never", tokenizer=tiny_tokenizer(), max_loss="1%", **data)
    assert not (tmp_path / "never").exists()


@pytest.mark.parametrize("score", [0, float("nan")])
def test_nor_where_a_metric_of_ones_own_gives_the_original_nothing(llama, score):
    with pytest.raises(GoalError, match="a share of the original's score"):
        entrenar.compress(llama, TEXT, max_loss="1%", metric=lambda model, tokenizer: score, **QUICK)


@pytest.mark.parametrize(("rows", "drops"), [(200, False), (4000, True)])
def test_a_block_is_dropped_only_on_enough_evidence(rows, drops):
    "The trials are made to favour the shallowest plan. Few calibration samples do not make them read less."

    def survey(model, batches, plans, *_):
        return [3, 2, 1], {plan: plan.depth / 100 for plan in plans}

    model = tiny_model("bert", "classification", intermediate_size=256)
    texts = [f"{LINES[n % len(LINES)]} {n}" for n in range(rows)]
    with patch("entrenar.goals.trials.survey", survey):
        run = entrenar.compress(
            model, texts, tokenizer=tiny_tokenizer(), size="310kB", dtype="float32", finetune="lora", steps=0, **QUICK
        )
    assert (run.model.config.num_hidden_layers < 4) == drops
