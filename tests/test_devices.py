"""Every verb on a simulated CUDA card and on a simulated Mac: no mixed devices, the work on the card, and a CPU's result.

The jobs are those of `make gpu`, whose own code runs here at a toy size.
"""

import gc
import os
import time
from functools import cache
from unittest.mock import patch

import gpu as make_gpu
import gpu_check
import gpu_speed
import pytest
import torch
from jobs import Inputs, Size, byte_pair_tokenizer
from simulated_gpu import simulated_gpu
from workers import Table, Worker

import entrenar
from entrenar.cli import parse
from entrenar.evaluation import answers, cost, prose
from entrenar.steps import Evaluate, trained
from entrenar.testing import sample_text, save_tiny

TEXT, SHORT = [{"text": sample_text()}], {"seq_len": 32, "max_windows": 2, "batch_size": 2}
TRAIN = {"steps": 2, "student_layers": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("inputs"), Size())


@pytest.fixture(autouse=True)
def short_reports(monkeypatch):
    "The simulation is slow, and a second token, passage or round of timing shows all that a later one would."
    write, take_turns, passages = answers._write, cost.take_turns, prose.passages
    monkeypatch.setattr(answers, "_write", lambda runnable, inputs, limit: write(runnable, inputs, min(limit, 2)))
    monkeypatch.setattr(cost, "take_turns", lambda jobs, *_: take_turns(jobs, (2, 2), 1e-9))
    monkeypatch.setattr(prose, "passages", lambda *part: passages(*part)[:2])
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")


@cache
def on_cpu(name, inputs):
    return gpu_check.run_check(name, inputs, "cpu", inputs.folder / f"{name} on a CPU")


# A Mac is the stricter of the two. CUDA adds autocast, graphs, and the scaler of fp16.
QUICK = [
    ("mps", "compress"),
    ("mps", "quantize and train"),
    ("cuda", "distill cache"),
    ("cuda", "prune wanda, in place"),
]
QUICK += [("cuda", name) for name in ("bart classifier", "compress experts", "prune t5", "prune bert")]
CASES = [
    (kind, name) for kind in ("mps", "cuda") for name in gpu_check.CHECKS if (kind, name) != ("mps", "distill fp16")
]


@pytest.mark.parametrize(
    ("kind", "name"), [pytest.param(*case, marks=[pytest.mark.sweep] * (case not in QUICK)) for case in CASES]
)
def test_the_work_lands_on_the_card_and_gives_what_a_cpu_gives(kind, name, inputs, tmp_path):
    reference = on_cpu(name, inputs)
    with simulated_gpu(kind, has_bf16=name != "distill cache") as gpu:
        run = gpu_check.run_check(name, inputs, "auto" if "in place" not in name else kind, tmp_path / "out")
    assert not gpu_check.problems_of(name, run, reference) and gpu_check.distance(run)[1] > 0
    if name != "export onnx":
        assert run.report["protocol"]["device"] == f"{kind}:0" and run.report["protocol"]["dtype"] == "float32"
        # The CPU checks models on a few inputs, which weigh more beside the short records of the other tasks.
        assert gpu.work[kind] > (3 if run.report["task"] == "causal" else 1) * gpu.work["cpu"]


def test_a_card_that_holds_one_block_is_enough(tmp_path):
    model = save_tiny(tmp_path, hidden_size=64, intermediate_size=128, num_hidden_layers=16)
    options = {"sparsity": 0.5, "method": "wanda", "samples": 2, **SHORT}
    on_host, size = entrenar.prune(model, TEXT, **options), (tmp_path / "model.safetensors").stat().st_size
    with simulated_gpu(memory=size // 2) as gpu:
        on_card = entrenar.prune(model, TEXT, **options)
    assert gpu.work["cuda"] and on_card.report["protocol"]["device"] == "cpu"
    assert all(map(torch.equal, on_host.model.parameters(), on_card.model.parameters()))


@pytest.mark.parametrize("finetune", ["full", "lora"])
def test_training_leaves_the_card_to_the_evaluation(finetune, model, monkeypatch):
    held, run, merge = {}, Evaluate.run, trained.merge_lora

    def noted(name, function):
        def noting(*given):
            gc.collect()
            held[name] = gpu.held[gpu.card]
            return function(*given)

        return noting

    monkeypatch.setattr(Evaluate, "run", noted("evaluating", run))
    monkeypatch.setattr(trained, "merge_lora", noted("merging", merge))
    with simulated_gpu(has_bf16=False) as gpu:
        report = entrenar.distill(model, TEXT, finetune=finetune, **TRAIN, **SHORT).report
    assert held["evaluating"] < 0.2 * report["after"]["bytes"]  # no weights, and none of AdamW's state
    assert finetune == "full" or held["merging"] < report["before"]["bytes"] + 0.2 * report["after"]["bytes"]


def test_every_job_is_a_valid_command(inputs, tmp_path):
    for job, flags in gpu_check.CHECKS.values():
        assert parse([*inputs.command(job, tmp_path / "out"), *flags * (flags is not gpu_check.IN_PLACE)]).subject
    tokenizer = byte_pair_tokenizer(9000)
    assert len(tokenizer) == 9000 and tokenizer.decode(tokenizer(sample_text()).input_ids) == sample_text()


def test_the_check_names_the_fast_paths_and_sees_a_wrong_gram_matrix(inputs, tmp_path, monkeypatch):
    def diagonal_only(total, left, right):
        total.add_((left.float() @ right.float()) * (torch.eye(*total.shape, device="cuda") if total.is_cuda else 1))

    with simulated_gpu():
        cells, problems = gpu_check.check("quantize", inputs, "cuda", tmp_path)
        assert not problems and "CUDA graph x" in cells[-1] and "FELL BACK" not in cells[-1]
        monkeypatch.setattr("entrenar.calibration.statistics.add_product", diagonal_only)
        with patch("torch.cuda.graph", side_effect=RuntimeError("no graphs here")):
            cells, problems = gpu_check.check("quantize", inputs, "cuda", tmp_path)
    assert "times the other" in problems and "FELL BACK" in cells[-1]


@pytest.mark.parametrize("job", gpu_speed.SPEED_JOBS)
def test_each_timed_job_runs_at_a_toy_size(job, tmp_path):
    for contender in set(gpu_speed.SPEED_JOBS[job][1]) - set(gpu_speed.PACKAGES):
        with simulated_gpu():
            (seconds, _, floor, *_), problems = gpu_speed.measure(
                job, contender, gpu_speed.Bench("cuda", tmp_path, True)
            )
        assert float(seconds) > 0 and not problems and (job.startswith("chat") or float(floor) > 0)


def test_a_row_that_fails_crashes_or_hangs_loses_no_other(tmp_path):
    table = Table(tmp_path / "table.md", "Rows", ["Name", "Cell"], seconds=600)
    rows = {
        "hangs": (0.1, time.sleep, 600),
        "crashes": (60, os._exit, 1),
        "raises": (60, int, "x"),
        "is absent": (60, exec, "import workers; raise workers.SkippedError('no peer')"),
        "is wrong": (60, tuple, [["1"], "too far"]),
        "works": (60, tuple, [["2"], ""]),
    }
    with Worker(table.log) as worker:
        for name, row in rows.items():
            table.add(worker, [name], *row)
            assert table.file.read_text().splitlines()[-1].startswith(f"| {name} |")
    assert not table.finish() and "ValueError" in table.log.read_text()
    assert table.file.read_text().endswith("| works | 2 | ok |\n\n1 ok, 1 skipped, 4 FAILED.\n")


def test_the_command_fails_if_a_row_does(tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "call", lambda worker, seconds, function, *args: function(*args))
    words = ["check", "speed", "--device", "cpu", "--toy", "--out", str(tmp_path), "--only", "rtn", "GPTQ"]
    monkeypatch.setitem(gpu_speed.PACKAGES, "llmcompressor", "no_such_package")
    assert make_gpu.main(words) == 0 and "1 ok, 1 skipped, 0 FAILED" in (tmp_path / "speed.md").read_text()
    assert make_gpu.main([*words, "--seconds", "0"]) == 1 and "no time was left" in (tmp_path / "check.md").read_text()
