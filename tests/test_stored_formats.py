"""What each format version stored must open in every later release.

Never change a folder under fixtures/. When a format changes, add one: python tests/test_stored_formats.py v2
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import entrenar
from entrenar import Run
from entrenar.cli import main
from entrenar.distillation.checkpoints import checkpoints_in
from entrenar.generation.answers import AnswerCache
from entrenar.generation.server import Answer
from entrenar.report.page import report_html
from entrenar.testing import sample_text, save_tiny

FIXTURES = Path(__file__).parent / "fixtures"
SIZES = {"steps": 4, "save_every": 2, "lr": 1e-3, "seq_len": 8, "batch_size": 2, "max_windows": 2, "device": "cpu"}
CACHES = {kind: {"cache": f"cache-{kind}", "cache_kind": kind, "top_k": 4} for kind in ("hidden", "topk")}


@pytest.fixture(params=sorted(FIXTURES.iterdir()) if FIXTURES.exists() else [], ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


@pytest.fixture(autouse=True)
def figures_only_of_stored_reports(request, monkeypatch):
    "Drawing those of a new report takes a third of a tiny run's time."
    if "_opens" not in request.node.name:
        monkeypatch.setattr("entrenar.report.page.figures_html", lambda *_, **__: "")


def test_there_is_a_fixture():
    assert (FIXTURES / "v1" / "finished" / "report.json").exists()


def test_a_finished_run_opens(stored):
    run = Run.open("finished")
    assert run.model.num_parameters() == run.report["after"]["parameters"] and len(run.tokenizer) == 260
    assert "perplexity" in repr(run) and "<table" in report_html(run.report)
    again = entrenar.evaluate("finished", "text.txt", against="teacher", seq_len=8, max_windows=2)
    assert again.report["after"]["bytes"] == run.report["after"]["bytes"]


def test_a_stopped_run_resumes_from_its_own_config(stored, capsys):
    assert main(["prune", "--config", "stopped/run_config.yaml", "--out", "stopped", "--resume"]) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    assert_close(Run.open("stopped").model.state_dict(), Run.open("finished").model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", CACHES)
def test_a_cache_serves_without_its_teacher(stored, kind):
    with patch("entrenar.steps.teacher.load_teacher", side_effect=AssertionError("the teacher was loaded")):
        cached = entrenar.distill("teacher", "text.txt", evaluate=False, **SIZES, **CACHES[kind])
    fresh = entrenar.distill("teacher", "text.txt", evaluate=False, **SIZES, **CACHES[kind] | {"cache": "new"})
    assert_close(*(run.report["training"]["loss_history"] for run in (cached, fresh)), atol=1e-5, rtol=1e-4)


def test_a_servers_answer_of_format_1_is_found_and_read(tmp_path):
    (tmp_path / "cache.json").write_text('{"format_version":1,"identity":{"kind":"answers","model":"large"}}')
    (tmp_path / "answer-fa304700a63bcf4ff24b1b831262b3ce.json").write_text(
        r'{"format_version":1,"text":"\u00e9","stopped":true,"tokens":["\udcc3","\udca9"],"tops":[{"\udcc3":-0.5},{}]}'
    )
    cache = AnswerCache.at(tmp_path)
    answer = cache[{"seed": 1, "messages": [{"role": "user", "content": "?"}]}]
    assert cache.model == "large" and answer == Answer("é", True, [b"\xc3", b"\xa9"], [{b"\xc3": -0.5}, {}])


@pytest.mark.parametrize("verb", ["compress", "distill"])
@pytest.mark.parametrize("checkpoint", ["before", "after"])
def test_each_stage_that_version_1_had_done_is_reused(tmp_path, monkeypatch, capsys, verb, checkpoint):
    "Release 0.1.0 was stopped after pruning and quantizing, or after taking blocks and generating, and 2 of 4 steps."
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "releases" / "stopped-0.1.0", tmp_path / "copy"))
    if checkpoint == "before":  # as if it had stopped before its first checkpoint
        shutil.rmtree(Path(verb, "checkpoints", "step-00000002"))
    words = [verb, "--config", f"{verb}/run_config.yaml", "--out", verb, "--resume"]
    assert main([*words, "--lr", "0.5"]) == 2 and "lr was 0.001" in capsys.readouterr().err
    with patch("entrenar.steps.teacher.write_dataset", side_effect=AssertionError("the text was written again")):
        assert main(words) == 0
    assert ("Resuming from step 2" in capsys.readouterr().err) == (checkpoint == "after")
    reused = [step["name"] for step in Run.open(verb).report["steps"] if step["reused"]]
    assert reused == {"compress": ["pruning", "quantizing"], "distill": ["taking blocks"]}[verb]
    assert_close(*(load_file(name) for name in (f"{verb}/model.safetensors", f"{verb}.safetensors")), atol=1e-4, rtol=0)


def test_a_finished_run_resumes_as_finished_or_with_more_steps(stored, capsys):
    words = ["prune", "--config", "finished/run_config.yaml", "--out", "finished", "--resume"]
    assert main(words) == 0 and "finished already" in capsys.readouterr().err
    assert main([*words, "--steps", "5"]) == 0 and Run.open("finished").report["training"]["steps"] == 5


@pytest.fixture
def released(tmp_path, monkeypatch):
    "Runs of commit 43756cf: `compress` and `goal` were stopped in training, and the others finished."
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "releases" / "stopped-43756cf", tmp_path / "copy"))


def resume(verb, folder):
    assert main([verb, "--config", f"{folder}/run_config.yaml", "--out", folder, "--resume"]) == 0
    return Run.open(folder).report


def test_a_run_of_version_2_goes_on_from_its_steps_and_its_checkpoint(released, capsys):
    report = resume("compress", "compress")
    assert [step["name"] for step in report["steps"] if step["reused"]] == ["pruning", "fitting", "quantizing"]
    assert "Resuming from step 2" in capsys.readouterr().err and report["training"]["steps"] == 4


def test_a_goal_of_version_2_goes_on_with_the_shape_that_it_chose(released, capsys):
    report = resume("compress", "goal")
    assert report["goal"]["met"] and Path("goal/model.gguf").stat().st_size <= 22_000
    assert report["pruning"]["kept_blocks"] == Run.open("finished-goal").report["pruning"]["kept_blocks"]
    assert "Resuming from step 2" in capsys.readouterr().err


@pytest.mark.parametrize(("verb", "folder"), [("compress", "finished-goal"), ("distill", "served")])
def test_a_finished_run_of_version_2_opens_whole_and_is_left_alone(released, verb, folder):
    def contents():
        return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}

    before, stored = contents(), json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))
    with patch("socket.socket.connect", side_effect=ConnectionRefusedError):
        report = resume(verb, folder)
    assert {key: report[key] for key in stored} == stored and contents() == before
    assert "<table" in report_html(report) and "parameters" in repr(Run.open(folder))


def test_the_answers_of_version_2_serve_a_longer_run_with_the_server_gone(released):
    words = ["distill", "--config", "served/run_config.yaml", "--out", "served", "--resume", "--steps", "3"]
    with patch("socket.socket.connect", side_effect=ConnectionRefusedError):
        assert main(words) == 0
    assert Run.open("served").report["protocol"]["served"]["answers"] == 12


def write_fixture(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    tiny = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "head_dim": 2,
        "tie_word_embeddings": True,
    }
    save_tiny("teacher", initializer_range=0.2, **tiny)
    Path("text.txt").write_text(sample_text(600), encoding="utf-8")
    for cache in CACHES.values():
        entrenar.distill("teacher", "text.txt", **SIZES, **cache)
    entrenar.prune("teacher", "text.txt", "finished", samples=4, **SIZES)
    with (
        patch("entrenar.steps.distill.plain_model", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        entrenar.prune("teacher", "text.txt", "stopped", samples=4, **SIZES)
    shutil.rmtree(checkpoints_in(Path("stopped/checkpoints"))[-1])
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    write_fixture(FIXTURES.absolute() / sys.argv[1])
