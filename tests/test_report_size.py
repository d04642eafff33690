"""A short run gets a short report with every figure in it, and what was asked for keeps its size."""

import random

import pytest
import torch
from simulated_gpu import simulated_gpu
from torch.testing import assert_close

import entrenar
from entrenar.data.examples import Dataset, Example
from entrenar.evaluation import sizing
from entrenar.evaluation.quality import measure_quality
from entrenar.testing import save_tiny, tiny_model

TEXTS = ["".join(random.Random(seed).choices("abcdefgh  ", k=90)) for seed in range(500)]
QUICK = {"method": "magnitude", "seq_len": 100, "device": "cpu"}


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch, tmp_path):
    "Nothing is free, as for a model of real size. Timings have a clock of their own."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sizing._FREE_FLOPS, "cpu", 0)
    for module in ("cost", "answers"):
        monkeypatch.setattr(f"entrenar.evaluation.{module}.stopwatch", lambda *_, **__: 0.01)
    monkeypatch.setattr("entrenar.evaluation.comparison.measure_token_latency", lambda models, *_: [1.0] * len(models))


@pytest.mark.parametrize(("family", "task"), [("llama", "causal"), ("t5", "seq2seq"), ("bert", "embedding")])
def test_the_smallest_report_has_every_figure_with_an_interval(family, task):
    model = save_tiny("model", family, task, num_hidden_layers=1)
    run = entrenar.prune(model, TEXTS[: 80 if task == "seq2seq" else None], "out", **QUICK)
    short = run.report
    full = entrenar.evaluate(
        "out", TEXTS, against=model, seq_len=100, max_windows=2 if task == "seq2seq" else 48
    ).report

    assert short["protocol"]["is_short"] and not full["protocol"]["is_short"] and "a short report" in repr(run)
    assert short["protocol"]["size"]["tokens"] == sizing.SIZES[0].tokens
    assert short["protocol"]["eval_data"]["used"]["examples"] == (4096 // 90 if task == "embedding" else 4)
    assert short["after"].keys() ^ full["after"].keys() <= {"kl_p99"}  # which takes 200 predictions
    assert short["intervals"]["after"].keys() == full["intervals"]["after"].keys()


def test_a_longer_run_measures_more_and_the_same_run_the_same():
    model = save_tiny("model", num_hidden_layers=2)
    first, again, longer = (
        entrenar.distill(model, data=TEXTS, steps=steps, seq_len=100, batch_size=rows, device="cpu").report
        for steps, rows in ((1, 1), (1, 1), (4, 32))
    )
    assert first["protocol"]["size"] == again["protocol"]["size"] and first["after"]["kl"] == again["after"]["kl"]
    assert longer["protocol"]["size"]["tokens"] > first["protocol"]["size"]["tokens"]


@pytest.mark.parametrize("asked", [{"eval_data": TEXTS[:7]}, {"max_windows": 7}])
def test_the_data_that_was_asked_for_is_measured_whole(asked):
    report = entrenar.prune(save_tiny("model", num_hidden_layers=1), TEXTS, **QUICK | asked).report
    assert report["protocol"]["tokens"] == 7 * 90  # each letter is a token, and the end marker is predicted too
    assert len(report["answers"]["prompts"]) == 3


def test_the_figures_that_judge_a_loss_are_whole():
    model = save_tiny("model", "bert", "embedding", num_hidden_layers=1)
    protocol = entrenar.compress(model, TEXTS, max_loss="50%", steps=0, device="cpu").report["protocol"]
    assert "tokens" not in protocol["size"] and protocol["size"]["passages"] == 24


def test_magnitudes_are_pruned_alike_with_little_text_for_their_errors():
    model = save_tiny("model", num_hidden_layers=1)
    little, much = (entrenar.prune(model, TEXTS, **QUICK, evaluate=False, **asked) for asked in ({}, {"samples": 33}))
    assert_close(little.model.state_dict(), much.model.state_dict(), atol=0, rtol=0)
    ours, theirs = (run.report["pruning"]["details"]["layer_errors"] for run in (little, much))
    assert ours != theirs and ours == pytest.approx(theirs, rel=0.25)


def test_a_card_reads_large_batches_and_is_not_waited_for():
    ids = torch.randint(4, 260, (256, 32), generator=torch.Generator().manual_seed(0))
    ours, theirs = (tiny_model(seed=seed, num_hidden_layers=1) for seed in (0, 1))
    expected, counts = measure_quality(ours, Dataset("all", map(Example, ids)), theirs), []
    for rows in (64, 256):
        with simulated_gpu() as gpu:
            figures = measure_quality(ours.cuda(), Dataset("some", map(Example, ids[:rows])), theirs.cuda(), 1)
            counts.append((gpu.waits, gpu.calls))
            ours.cpu(), theirs.cpu()
    assert counts[0] == counts[1]
    assert figures["kl"] == pytest.approx(expected["kl"], rel=1e-4)
