"""Every verb on a simulated CUDA card and on a simulated Mac: no mixed devices, and the work lands on the card."""

import gc

import pytest
import torch
from simulated_gpu import simulated_gpu

import entrenar
from entrenar.evaluation import answers, cost
from entrenar.steps import Evaluate, trained
from entrenar.testing import sample_text, save_tiny

TEXT, SHORT = [{"text": sample_text()}], {"seq_len": 32, "max_windows": 2, "batch_size": 2}
TRAIN = {"steps": 2, "student_layers": 2}
JOBS = {
    "compress": (entrenar.compress, {"keep": 0.6, "steps": 2, "calibration_samples": 8, "width_multiple": 8}),
    "hidden": (entrenar.prune, {"method": "hidden", "sparsity": 0.25, "samples": 4}),
    "sparse": (entrenar.prune, {"sparsity": 0.5, "samples": 4}),
    "quantize": (entrenar.quantize, {"samples": 4, "group_size": 32, "steps": 1}),
    "lora": (entrenar.distill, TRAIN | {"finetune": "lora"}),
    "cache": (entrenar.distill, TRAIN | {"cache": "cache", "hidden_weight": 0}),
    "gguf": (entrenar.export, {"type": "q4_0", "samples": 8, "steps": 1, "out": "model.gguf"}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def short_reports(monkeypatch):
    "The simulation is slow, and a second token or round of timing shows all that a later one would."
    write, take_turns = answers._write, cost.take_turns
    monkeypatch.setattr(answers, "_write", lambda runnable, inputs, limit: write(runnable, inputs, min(limit, 2)))
    monkeypatch.setattr(cost, "take_turns", lambda jobs, *_: take_turns(jobs, (1, 1), 0))


# A Mac is the stricter of the two. CUDA adds autocast, and the scaler of fp16.
QUICK = [("mps", "compress"), ("mps", "quantize"), ("cuda", "cache")]
CASES = [(kind, job) for kind in ("mps", "cuda") for job in JOBS]


@pytest.mark.parametrize(
    ("kind", "job"), [pytest.param(*one, marks=[pytest.mark.sweep] * (one not in QUICK)) for one in CASES]
)
def test_the_work_lands_on_the_card(kind, job, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verb, options = JOBS[job]
    with simulated_gpu(kind, has_bf16=job != "cache") as gpu:
        report = verb(model, TEXT, **options, **SHORT).report
    assert report["protocol"]["device"] == f"{kind}:0" and report["protocol"]["dtype"] == "float32"
    assert 0 < report["after"]["kl"] < 1
    assert gpu.work[kind] > 3 * gpu.work["cpu"]  # the rest checks models on a few tokens


TASKS = {
    "t5": ("seq2seq", {"prompt": "Say {}.", "completion": "It is {}."}),
    "bert": ("classification", {"text": "Number {} is here."}),
    "mixtral": ("causal", {"text": "Number {} is here."}),
}


@pytest.mark.parametrize("job", ["compress", "sparse"])
@pytest.mark.parametrize("family", TASKS)
def test_other_kinds_of_model_give_on_a_card_what_they_give_on_a_cpu(family, job, tmp_path):
    (task, record), (verb, options) = TASKS[family], JOBS[job]
    model = save_tiny(tmp_path, family, task)
    records = [{key: text.format(number) for key, text in record.items()} for number in range(96)]
    options = (
        options | SHORT | {"steps": 0} | ({"exclude": ["experts"]} if (family, job) == ("mixtral", "sparse") else {})
    )
    on_cpu = verb(model, records, device="cpu", **options)
    with simulated_gpu() as gpu:
        on_card = verb(model, records, **options)
    assert gpu.work["cuda"] > gpu.work["cpu"]
    assert on_card.report["after"]["kl"] == pytest.approx(on_cpu.report["after"]["kl"], rel=0.1, abs=1e-6)


def test_a_card_that_holds_one_block_is_enough(tmp_path):
    model = save_tiny(tmp_path, hidden_size=64, intermediate_size=128, num_hidden_layers=16)
    options = {"sparsity": 0.5, "method": "wanda", "samples": 2, **SHORT}
    on_cpu, size = entrenar.prune(model, TEXT, **options), (tmp_path / "model.safetensors").stat().st_size
    with simulated_gpu(memory=size // 2) as gpu:
        on_card = entrenar.prune(model, TEXT, **options)
    assert gpu.work["cuda"] and on_card.report["protocol"]["device"] == "cpu"
    assert all(map(torch.equal, on_cpu.model.parameters(), on_card.model.parameters()))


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
