"""Rerankers, regression models and multi-label classifiers, from a file to a folder that the stock class loads."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

import entrenar
from entrenar.errors import ModelError
from entrenar.registry import TASKS
from entrenar.tasks.classification import Classification
from entrenar.testing import save_tiny, tiny_model, tiny_wordpiece

PAIRS = [
    (f"{animal} {place}?", f"A {animal} is by the {place}.")
    for animal in ("cat", "dog", "owl", "eel", "bee")
    for place in ("barn", "lake", "wood", "town")
]
QUICK = {"keep": 0.5, "steps": 2, "calibration_samples": 2, "calibration_seq_len": 64}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "entrenar.evaluation.comparison.measure_latency", lambda models, *args, **kwargs: [1.0] * len(models)
    )


def test_a_reranker_keeps_its_scale_in_cross_encoder(tmp_path):
    tiny_model("bert", "reranking", num_labels=1, initializer_range=0.3).save_pretrained(bare := "bare")
    tiny_wordpiece().save_pretrained(bare)
    CrossEncoder(bare, activation_fn=torch.nn.Identity()).save("original", create_model_card=False)
    for name, lines in zip(("queries.txt", "passages.txt"), zip(*PAIRS, strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(lines))
    lists = [(query, passage) for query, _ in PAIRS[:3] for _, passage in PAIRS[:4]]
    held_out = [{"query": query, "passage": passage} for query, passage in lists]

    run = entrenar.compress("original", ["queries.txt", "passages.txt"], "small", eval_data=held_out, **QUICK)

    theirs, ours = (CrossEncoder(name).predict(lists) for name in ("original", "small"))
    assert run.report["protocol"]["data"]["made_pairs"] == 8 * len(PAIRS)
    assert run.report["after"]["score_error"] == pytest.approx(np.abs(ours - theirs).mean(), abs=1e-4)
    assert run.report["after"]["queries_ranked"] == 3


@pytest.mark.parametrize(
    ("problem_type", "measure"), [("regression", "absolute_error"), ("multi_label_classification", "micro_f1")]
)
def test_several_outputs_learn_from_labels(tmp_path, problem_type, measure):
    model = save_tiny("original", "bert", "classification", num_labels=7, problem_type=problem_type)
    rows = [{"text": a, "text_pair": b, "labels": [(n + k) % 2 for k in range(7)]} for n, (a, b) in enumerate(PAIRS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    run = entrenar.compress(model, "rows.jsonl", "small", alpha=0.5, **QUICK)

    assert measure in run.report["before"] and measure in run.report["after"]
    assert transformers.AutoModelForSequenceClassification.from_pretrained("small").config.problem_type == problem_type


def test_a_task_from_outside_may_take_the_name_of_ours(monkeypatch):
    monkeypatch.setitem(vars(TASKS), "members", dict(TASKS.members))

    class Reranking(Classification):
        name, metrics = "reranking", {"relevant": "share judged relevant"}

        @classmethod
        def matches(cls, config, architecture):
            return super().matches(config, architecture) and config.num_labels == 1

        def read_output(self, output, inputs):
            return torch.nn.functional.pad(output.logits, (1, 0))

        def score(self, ours, targets):
            return {"relevant": ours.logits[:, 1] > 0}

    model = save_tiny("original", "bert", "reranking", num_labels=1)
    report = entrenar.distill(model, [{"text": a, "text_pair": b} for a, b in PAIRS], steps=1).report
    assert {"relevant", "kl"} <= report["after"].keys() and "made_pairs" not in report["protocol"]["data"]


def saved_reranker(tokenizer, **settings):
    tiny_model("bert", "reranking", num_labels=1, initializer_range=0.3).save_pretrained("bare")
    tokenizer.save_pretrained("bare")
    CrossEncoder("bare", activation_fn=torch.nn.Identity(), **settings).save("original", create_model_card=False)
    return "original"


def test_a_reranker_is_measured_behind_its_prompt():
    original = saved_reranker(tiny_wordpiece(), prompts={"web": "find the place of a "}, default_prompt_name="web")
    records = [{"query": query, "passage": passage} for query, _ in PAIRS[:3] for _, passage in PAIRS[:4]]

    run = entrenar.prune(original, records, "small", eval_data=records[4:], method="magnitude")

    pairs = [(record["query"], record["passage"]) for record in records[4:]]
    theirs, ours = (CrossEncoder(name).predict(pairs) for name in (original, "small"))
    assert not np.allclose(theirs, CrossEncoder(original).predict(pairs, prompt=""), atol=1e-2)
    assert run.report["after"]["score_error"] == pytest.approx(np.abs(ours - theirs).mean(), abs=1e-4)


def test_a_reranker_that_reads_through_a_chat_template_is_refused(tmp_path):
    tokenizer = tiny_wordpiece()
    tokenizer.chat_template = "{% for m in messages if m.role in ('query', 'document') %}{{ m.content }} {% endfor %}"
    for model in saved_reranker(tokenizer), "bare":
        with pytest.raises(ModelError, match="through a chat template"):
            entrenar.prune(model, [{"query": a, "passage": b} for a, b in PAIRS], "small")
    assert not (tmp_path / "small").exists()
