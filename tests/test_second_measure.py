"""Every report also measures on built-in text of another kind, shows none of the data, and prints no worthless timing."""

import json
import random
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import entrenar
from entrenar.cli import main
from entrenar.errors import ConfigError, ModelError
from entrenar.evaluation.prose import passages
from entrenar.formats.base import FORMATS
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece, trained_tokenizer

NUMBERS = [" ".join(str(7**power % 1009) for power in range(start, start + 6)) for start in range(24)]
TEXT = [sample_text(2000)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_letters(family, task, tokenizer, **settings):
    "An original, and a copy that differs only in the embeddings of letters."
    original, damaged = (tiny_model(family, task, initializer_range=1.0, **settings) for _ in range(2))
    letters = [index for token, index in tokenizer.get_vocab().items() if re.fullmatch("(##)?[a-zA-Z]+", token)]
    damaged.get_input_embeddings().weight.data[letters] = 0
    return original, damaged


@pytest.mark.parametrize(
    ("family", "task", "settings", "figure"),
    [
        ("llama", "causal", {"tie_word_embeddings": False}, "kl"),
        ("bert", "masked", {"tie_word_embeddings": False}, "kl"),
        ("bert", "embedding", {}, "cosine"),
        ("bert", "classification", {"num_labels": 9}, "top1_agreement"),
        ("bert", "regression", {"num_labels": 1, "problem_type": "regression"}, "pearson_to_original"),
        ("bert", "reranking", {"num_labels": 1}, "kendall_to_original"),
        ("bert", "tagging", {"num_labels": 5}, "top1_agreement"),
        ("bert", "question-answering", {}, "f1_with_original"),
    ],
)
def test_a_model_that_is_close_only_on_its_data_is_not_called_close(family, task, settings, figure):
    tokenizer = tiny_tokenizer() if task == "causal" else tiny_wordpiece()
    tokenizer.chat_template = None
    original, damaged = without_letters(family, task, tokenizer, **settings)
    data = {
        "reranking": [{"query": NUMBERS[n // 4], "passage": text} for n, text in enumerate(NUMBERS)],
        "question-answering": [{"question": "7?", "context": text} for text in NUMBERS],
    }.get(task, NUMBERS)
    run = entrenar.evaluate(damaged, data, against=original, tokenizer=tokenizer)
    after, verdict = run.report["after"], run.report["verdict"]
    assert after[figure] == pytest.approx(0 if figure == "kl" else 1, abs=1e-5)
    assert verdict["level"] == "damaged" and "on built-in prose" in verdict["sentence"]
    assert f"prose_{figure}" in run.report["intervals"]["after"] and "on built-in prose" in repr(run)


def test_a_base_model_is_measured_with_no_data_as_stock_torch_would():
    model, tokenizer = tiny_model(initializer_range=0.1, max_position_embeddings=512), tiny_tokenizer()
    tokenizer.chat_template = None
    run = entrenar.export(model, out="m.gguf", tokenizer=tokenizer, type="q4_0", method="rtn", max_windows=1)
    terms = []
    for passage in passages()[:4]:
        ids = torch.tensor([tokenizer(passage["text"]).input_ids])
        with torch.no_grad():
            p, q = (each(ids).logits[0].log_softmax(-1) for each in (model, run.model))
        terms.append((p.exp() * (p - q)).sum(-1))
    assert run.report["after"]["prose_kl"] == pytest.approx(float(torch.cat(terms).mean()), rel=0.05)
    assert run.report["verdict"]["figure"] == "prose_kl"


@pytest.mark.parametrize(("family", "task"), [("llama", "causal"), ("t5", "seq2seq"), ("bert", "embedding")])
def test_a_trimmed_vocabulary_pays_on_other_text(family, task):
    tokenizer = trained_tokenizer("WordPiece" if task == "embedding" else "BPE")
    model = tiny_model(family, task, vocab_size=len(tokenizer))
    data = [{"prompt": text, "completion": text[:5]} for text in NUMBERS] if task == "seq2seq" else NUMBERS
    report = entrenar.prune(model, data, tokenizer=tokenizer, method="vocabulary", sparsity=0.5, max_windows=2).report
    if task == "embedding":
        assert report["after"]["prose_cosine"] < report["after"]["cosine"]
    else:
        assert report["after"]["prose_perplexity"] > report["before"]["prose_perplexity"]


@pytest.mark.parametrize(("family", "task"), [("llama", "causal"), ("t5", "seq2seq")])
def test_the_sample_follows_a_built_in_prompt(family, task):
    data = [{"prompt": f"Card 4929 {text}", "completion": "4929"} for text in NUMBERS]
    report = entrenar.evaluate(tiny_model(family, task), data, tokenizer=tiny_tokenizer(), max_windows=2).report
    assert "sample" in report["after"] and "4929 " not in json.dumps(report)


def timed_by(monkeypatch, seconds):
    monkeypatch.setattr("entrenar.evaluation.cost.stopwatch", lambda *_, **__: next(seconds))
    model = save_tiny("model", "bert", "classification")
    return entrenar.prune(model, NUMBERS, "out", method="magnitude", max_windows=2)


@pytest.mark.timed
def test_a_timing_that_stays_noisy_is_left_out(monkeypatch):
    noise = random.Random(0)
    run = timed_by(monkeypatch, iter(lambda: 10 ** noise.uniform(-2, 1), None))
    assert run.report["protocol"]["too_noisy"] == ["latency_ms"]
    assert "latency_ms" not in run.report["before"] | run.report["after"]
    assert "latency" not in Path("out/README.md").read_text(encoding="utf-8") and "too busy" in repr(run)


@pytest.mark.timed
def test_a_timing_that_met_a_burst_is_taken_again(monkeypatch):
    run = timed_by(monkeypatch, iter([1.0, 0.3, 0.9, 0.1, 0.8, 1.1] + [0.1] * 500))
    assert run.report["before"]["latency_ms"] == pytest.approx(100) == run.report["after"]["latency_ms"]


def task_file(data):
    task = {"task": "endings", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data}}}
    task |= {"test_split": "test", "output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}]}
    Path("task.yaml").write_text(
        json.dumps(task | {"doc_to_text": "start", "doc_to_target": "end", "target_delimiter": ""})
    )
    return "task.yaml"


def test_a_task_whose_data_is_missing_is_refused_before_the_work():
    with pytest.raises(ConfigError, match=r"task\.yaml cannot be loaded"):
        entrenar.prune(save_tiny("model"), TEXT, "out", tasks=[task_file("missing.jsonl")])
    assert not Path("out").exists()


def test_a_chat_model_does_its_tasks_through_its_template():
    Path("rows.jsonl").write_text(json.dumps({"start": "Say it:", "end": "ok"}))
    model, tokenizer = tiny_model(initializer_range=0.3), tiny_tokenizer()
    report = entrenar.evaluate(model, TEXT, tokenizer=tokenizer, tasks=[task_file("rows.jsonl")], max_windows=1).report
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Say it:"}], add_generation_prompt=True)
    ids = torch.tensor([prompt["input_ids"] + tokenizer("ok").input_ids])
    # lm-eval scores the line break that ends the prompt, too.
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, -4:-1], ids[0, -3:], reduction="sum")
    assert report["after"]["endings: perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        "prune model --method magnitude --data text.txt",
        "export model --type q8_0 --method rtn --format gguf",
        "merge model model --data text.txt",
    ],
)
def test_no_evaluate_runs_no_evaluator_and_still_checks_the_file(arguments, monkeypatch, capsys):
    save_tiny("model")
    Path("text.txt").write_text(TEXT[0])
    monkeypatch.setattr("entrenar.evaluation.comparison.measure_models", None)
    assert main([*arguments.split(), "--no-evaluate", "--out", "out", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["after"].keys() == {"parameters", "block_parameters", "bytes"} and report["verdict"]["level"] is None

    monkeypatch.setattr(type(FORMATS["transformers"]), "load", Mock(side_effect=OSError("cut short")))
    monkeypatch.setattr(type(FORMATS["gguf"]), "verify_file", Mock(side_effect=ModelError("cut short")))
    assert main([*arguments.split(), "--no-evaluate", "--out", "broken"]) != 0


@pytest.mark.parametrize("asked", [{"max_loss": "5%"}, {"tasks": ["hellaswag"]}])
def test_what_needs_the_evaluation_is_refused_without_it(asked):
    with pytest.raises(ConfigError, match="evaluate=False"):
        entrenar.compress(save_tiny("model"), TEXT, "out", evaluate=False, **asked)
    assert not Path("out").exists()
