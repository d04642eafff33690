"""A new result replaces the whole of the earlier one, and nothing else."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import entrenar
from entrenar.steps import Evaluate, Export
from entrenar.testing import sample_text, save_tiny

TEXT, QUICK = [sample_text(2000)], {"max_windows": 1, "seq_len": 32, "evaluate": False}
RELEASED = Path(__file__).parent / "releases" / "stopped-43756cf"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time
    save_tiny("a", num_hidden_layers=1), save_tiny("b", "gpt2", num_hidden_layers=1)
    Path("a/LICENSE").write_text("The licence of a.")


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


def prune(out, **options):
    return entrenar.prune("b", TEXT, out, method="magnitude", **QUICK, **options)


def gguf(out, **options):
    return entrenar.compress("a", TEXT, out, keep=1, format="gguf", type="f16", **QUICK, **options)


def released(out):
    shutil.copytree(RELEASED / "finished-goal", out)
    shutil.copyfile("a/LICENSE", Path(out, "LICENSE"))
    report = json.loads(Path(out, "report.json").read_text(encoding="utf-8"))
    Path(out, "report.json").write_text(json.dumps(report | {"source": "a"}))


EARLIER = {
    "gguf": gguf,
    "onnx": lambda out: entrenar.export(
        save_tiny("bert", "bert", "classification"), out=out, format="onnx", type="f32", evaluate=False
    ),
    "adapter and written data": lambda out: entrenar.distill(
        "a", None, out, student="a", finetune="lora", steps=1, write_tokens=400, **QUICK
    ),
    "exported into it": lambda out: entrenar.export(
        prune(out).folder, out=f"{out}/model.gguf", type="f16", evaluate=False
    ),
    "no manifest": released,
}


@pytest.mark.parametrize("earlier", EARLIER)
def test_overwrite_leaves_what_a_fresh_run_would_and_the_users_files(earlier):
    EARLIER[earlier]("out")
    mine = {"notes.txt", "NOTICE", "mine.gguf"}
    for name in mine:
        Path("out", name).write_text("mine")
    prune("out", overwrite=True), prune("fresh")
    assert names("out") == names("fresh") | mine


@pytest.mark.parametrize("earlier", ["gguf", "no manifest"])
def test_an_overwrite_that_fails_keeps_the_model_and_the_next_one_replaces_it(earlier):
    EARLIER[earlier]("out")
    with patch.object(Export, "run", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        prune("out", overwrite=True)
    assert {"model.gguf", "LICENSE"} <= names("out")
    prune("out", resume=True), prune("fresh")
    assert names("out") == names("fresh")


def test_a_resume_in_another_format_leaves_only_that_format():
    options = {"keep": 0.7, "steps": 0, "calibration_samples": 4, "resume": True, **QUICK}
    for format, file in [("gguf", "model.gguf"), ("transformers", "model.safetensors"), ("gguf", "model.gguf")]:
        entrenar.compress("a", TEXT, "out", format=format, **options)
        assert [path.name for path in Path("out").glob("model.*")] == [file]


def test_a_run_that_saves_no_model_leaves_none_beside_its_report():
    gguf("out")
    entrenar.Pipeline([Evaluate()]).run("b", TEXT, "out", overwrite=True, **QUICK)
    assert {name for name in names("out") if name[0] != "."} == {"report.json", "report.html", "run_config.yaml"}


def test_a_file_of_the_earlier_result_that_the_run_reads_is_not_lost():
    gguf("out")
    with pytest.raises(entrenar.EntrenarError, match="which this run reads"):
        entrenar.prune("b", "out/LICENSE", "out", overwrite=True)


def test_a_gguf_of_the_users_in_a_folder_that_holds_no_run_stays():
    Path("out").mkdir()
    Path("out/model.gguf").write_text("mine")
    prune("out", overwrite=True)
    assert Path("out/model.gguf").read_text() == "mine"
