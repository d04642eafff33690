"""A resumed run hands back nothing stale: what has changed, or cannot be compared, is done again."""

import importlib
import json
import os
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock

import pytest
import torch
from launching import in_two_processes
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import entrenar
from entrenar.steps import Distill, Export, Prune, Step, TakeBlocks
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece

TEXT, QUICK = [sample_text(3000)], {"max_windows": 1, "seq_len": 32}
LINES = [line.strip() for line in sample_text(4000).splitlines() if len(line) > 40]
PRUNE = Prune(keep=0.7, calibration_samples=4, calibration_seq_len=16)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time
    save_tiny("model", num_hidden_layers=2, initializer_range=0.1)


def run(*steps, out="out", **options):
    "It is evaluated only if it has something of its own to measure."
    usual = {"resume": True, "evaluate": bool(options.keys() & {"metric", "tasks"}), **QUICK}
    return entrenar.Pipeline(steps).run("model", TEXT, out, **usual | options)


def weights(folder="out"):
    return Path(folder, "model.safetensors").read_bytes()


def reused(run):
    return [step["name"] for step in run.report["steps"] if step["reused"]]


def edit(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | settings))


def forget_inputs(folder):
    "Make its report like one that recorded no hashes of its sources' files."
    report = json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))
    del report["protocol"]["inputs"], report["protocol"]["keys"]
    Path(folder, "report.json").write_text(json.dumps(report))


@pytest.mark.parametrize("recorded", [True, False])
def test_other_pooling_in_the_source_gives_what_a_fresh_run_does(recorded):
    tiny_model("bert", "embedding", num_hidden_layers=2, initializer_range=0.2).save_pretrained("bare")
    tiny_wordpiece().save_pretrained("bare")
    options = {"keep": 0.7, "steps": 1, "calibration_samples": 4, "resume": True, "evaluate": False, **QUICK}
    for pooling in ("mean", "cls"):
        SentenceTransformer(modules=[modules.Transformer("bare"), modules.Pooling(32, pooling)]).save("embedder")
        resumed = entrenar.compress("embedder", LINES, "out", **options)
        if not recorded:
            forget_inputs("out")
    entrenar.compress("embedder", LINES, "fresh", **options)

    assert any("1_Pooling/config.json" in note for note in resumed.report["notes"]) and weights() == weights("fresh")
    assert Path("out/1_Pooling/config.json").read_bytes() == Path("embedder/1_Pooling/config.json").read_bytes()


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "LICENSE", "README.md"])
def test_a_changed_file_of_the_source_reaches_the_result(name):
    run(PRUNE)
    if name == "tokenizer_config.json":
        edit("model/tokenizer_config.json", mine="new terms")
    else:
        with Path("model", name).open("a") as file:
            file.write("---\nlicense: new terms\n---\n" if name == "README.md" else "{# new terms #}")
    again = run(PRUNE)
    assert "new terms" in Path("out", name).read_text(encoding="utf-8") and name in again.report["notes"][0]
    assert reused(again) == ["pruning"] * (name in ("LICENSE", "README.md"))


def test_a_log_beside_the_source_and_a_move_change_nothing():
    first = run(PRUNE).report
    Path("model/train.log").write_text("step 1")
    shutil.move("model", "elsewhere")
    assert (
        entrenar.Pipeline([PRUNE]).run("elsewhere", TEXT, "out", resume=True, evaluate=False, **QUICK).report == first
    )


def test_another_tokenizer_object_reaches_the_result():
    for ending in ("first", "second"):
        (tokenizer := tiny_tokenizer()).chat_template += ending
        assert run(PRUNE, tokenizer=tokenizer).tokenizer.chat_template.endswith(ending)


def constant(value):
    return lambda model, tokenizer: value


def test_another_metric_is_measured_and_the_same_one_is_not():
    first = run(PRUNE, metric=constant(1.0)).report
    assert run(PRUNE, metric=constant(1.0)).report == first
    assert (again := run(PRUNE, metric=constant(2.0))).report["after"]["metric"] == 2 and reused(again) == ["pruning"]
    assert "metric" not in run(PRUNE, evaluate=True).report["after"]


def test_a_metric_that_reads_a_file_or_was_never_recorded_is_measured_again():
    def from_file(model, tokenizer):
        return float((Path.cwd() / "go").with_suffix(".txt").read_text())

    for value in (1, 2):
        Path("go.txt").write_text(str(value))
        assert run(PRUNE, metric=from_file).report["after"]["metric"] == value
    run(PRUNE, metric=constant(3.0)), forget_inputs("out")
    assert run(PRUNE, metric=constant(4.0)).report["after"]["metric"] == 4


def test_an_lm_eval_task_is_scored_again_when_its_data_changes_and_reaches_the_card():
    settings = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    settings |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "a"}
    Path("mine.yaml").write_text(
        json.dumps(settings | {"doc_to_choice": ["x", "y"], "metric_list": [{"metric": "acc"}]})
    )
    scores = []
    for answer in (0, 1):
        Path("rows.jsonl").write_text((json.dumps({"q": "Which?", "a": answer}) + "\n") * (2 + answer))
        scores.append(run(PRUNE, tasks=["mine.yaml"]).report["after"]["mine: acc"])
    assert sorted(scores) == [0, 1] and "mine: acc" in Path("out/README.md").read_text(encoding="utf-8")


def test_a_goal_searches_again_with_another_metric():
    def by_size(model, tokenizer):
        return float(sum(parameter.numel() for parameter in model.parameters()))

    options = {
        "max_loss": "1%",
        "steps": 0,
        "calibration_samples": 4,
        "resume": True,
        "keep_intermediate": True,
        **QUICK,
    }
    lenient = entrenar.compress("model", TEXT, "out", metric=constant(1.0), **options).report
    strict = entrenar.compress("model", TEXT, "out", metric=by_size, **options).report
    assert lenient["after"]["parameters"] < strict["after"]["parameters"] == strict["before"]["parameters"]


STEP = """
from dataclasses import dataclass
from entrenar.steps import Step

def limit():
    return {limit}

@dataclass(frozen=True)
class Clip(Step):
    def run(self, artifact, context):
        model = artifact.take()
        model.lm_head.weight.data.clamp_(max=limit())
        return artifact.changed(model), dict()
"""


def test_an_edited_step_is_run_again_with_those_after_it(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for limit, steps, expected in [(0.125, 1, []), (0.125, 2, ["pruning", "Clip"]), (0.0625, 2, ["pruning"])]:
        Path("my_steps.py").write_text(STEP.format(limit=limit))
        sys.modules.pop("my_steps", None)
        importlib.invalidate_caches()
        step = importlib.import_module("my_steps").Clip()
        result = run(PRUNE, step, Distill(steps=steps, lr=1e-6), keep_intermediate=True)
        assert reused(result) == expected and result.model.lm_head.weight.max().item() == pytest.approx(limit, abs=1e-3)
    del sys.modules["my_steps"]


@dataclass(frozen=True)
class Fill(Step):
    value: object
    lock: object = None

    def run(self, artifact, context):
        model = artifact.take()
        model.lm_head.weight.data[0] = self.value()
        return artifact.changed(model), {}


def test_a_steps_function_is_compared_by_its_closure_and_what_cannot_be_compared_is_redone():
    for value in (1.0, 2.0):
        step = Fill(partial(constant(value), None, None))
        assert run(step, keep_intermediate=True).model.lm_head.weight[0, 0] == value
    for _ in range(2):
        assert reused(again := run(Fill(float, Lock()), keep_intermediate=True)) == []
    assert "cannot be shown to be the same" in again.report["notes"][0]


@dataclass
class Scale:
    factor: float

    def on_step(self, trainer):
        if self.factor == 0 and trainer.state.global_step == 3:
            raise KeyboardInterrupt
        with torch.no_grad():
            trainer.student.lm_head.weight.mul_(self.factor or 1)


def test_finished_training_is_redone_with_other_callbacks():
    steps = TakeBlocks(student_layers=1), Distill(steps=2, lr=1e-3, alpha=0)
    first = run(*steps, callbacks=[Scale(0.9)], keep_intermediate=True).report
    assert run(*steps, callbacks=[Scale(0.9)], keep_intermediate=True).report == first
    before = weights()
    run(*steps, callbacks=[Scale(0.8)]), run(*steps, callbacks=[Scale(0.8)], out="fresh")
    assert before != weights() == weights("fresh")


def test_interrupted_training_goes_on_from_its_checkpoint_without_the_callback_that_stopped_it(capsys):
    steps = TakeBlocks(student_layers=1), Distill(steps=4, lr=1e-3, save_every=2)
    with pytest.raises(KeyboardInterrupt):
        run(*steps, callbacks=[Scale(0)])
    finished = run(*steps).report
    assert "Resuming from step" in capsys.readouterr().err and run(*steps).report == finished


def test_pruning_that_is_left_for_training_is_resumed_with_it_and_then_reused():
    gradual = Prune(method="magnitude", sparsity=0.5, schedule="gradual", calibration_samples=4)
    steps = gradual, Distill(steps=6, lr=1e-3, save_every=2)
    with pytest.raises(KeyboardInterrupt):
        run(*steps, callbacks=[Scale(0)])
    assert run(*steps, keep_intermediate=True).report["pruning"]["achieved_sparsity"] == 0.5
    exported = run(*steps, Export(format="gguf", type="f16"))
    assert reused(exported) == ["training"] and exported.report["pruning"]["achieved_sparsity"] == 0.5


def train_with_objects_of_this_process():
    callback = Scale(1.0)
    callback.rank = os.environ["RANK"]
    run(Fill(float, Lock()), Distill(steps=1, lr=1e-3), callbacks=[callback], device="cpu")


def test_processes_agree_on_the_keys_though_their_objects_differ():
    in_two_processes(__file__)
    assert entrenar.Run.open("out").report["training"]["steps"] == 1


def test_compare_knows_one_original_under_every_verb():
    student = save_tiny("student", num_hidden_layers=1)
    runs = [
        entrenar.compress("model", TEXT, keep=0.7, steps=0, calibration_samples=4, **QUICK),
        entrenar.export(Path("model").absolute(), TEXT, "model.gguf", type="f16", **QUICK),
        entrenar.distill("model", TEXT, student=student, steps=1, **QUICK),
        entrenar.evaluate(student, TEXT, against="model", **QUICK),
    ]
    comparison = entrenar.compare(runs)
    assert not any("original" in note for note in comparison.report["notes"])
    assert repr(comparison).splitlines()[0].count("original") == 1
    other = entrenar.prune(student, TEXT, method="magnitude", **QUICK)
    assert "differ in their original" in entrenar.compare(runs[0], other).report["notes"][0]


if __name__ == "__main__":
    train_with_objects_of_this_process()
