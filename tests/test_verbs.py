"""What must hold of every verb alike: its inputs survive, it takes a pipeline, and it speaks to its caller."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import transformers

import entrenar
from entrenar import EntrenarError
from entrenar.cli import main
from entrenar.formats.gguf_file import write_gguf
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer

SIZES = {"seq_len": 16, "max_windows": 1}
VERBS = {
    "compress": partial(entrenar.compress, steps=1, calibration_samples=2, calibration_seq_len=16, **SIZES),
    "distill": partial(entrenar.distill, steps=1, **SIZES),
    "prune": partial(entrenar.prune, method="wanda", samples=2, **SIZES),
    "quantize": partial(entrenar.quantize, method="rtn", samples=2, **SIZES),
    "merge": lambda model, *args, **options: entrenar.merge([model, model], *args, **SIZES, **options),
}
each_verb = pytest.mark.parametrize("verb", VERBS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time
    monkeypatch.setattr("entrenar.evaluation.comparison.measure_latency", lambda models, *_: [1.0] * len(models))
    monkeypatch.setattr("entrenar.evaluation.comparison.measure_token_latency", lambda models, *_: [1.0] * len(models))
    save_tiny("home/model")
    Path("home/text.txt").write_text(sample_text(1000), encoding="utf-8")


def inputs():
    return {path: path.read_bytes() for path in [*Path("home/model").glob("*.*"), *Path("home").glob("*.txt")]}


@each_verb
@pytest.mark.parametrize(
    ("out", "allowed"),
    [("home/model", False), ("link", False), ("absent/../home/model", False), ("home", True), ("home/model/in", True)],
)
def test_an_output_near_an_input_leaves_it_whole_or_is_refused(verb, out, allowed):
    Path("link").symlink_to("home/model")
    before = inputs()
    try:
        VERBS[verb]("home/model", "home/text.txt", out, overwrite=True)
        assert allowed
    except EntrenarError as error:
        assert not allowed and "this run reads" in str(error)
    assert inputs() == before


@each_verb
def test_data_under_a_name_that_a_run_writes_is_not_replaced(verb):
    Path("home/text.txt").rename("home/README.md")
    with pytest.raises(EntrenarError, match="README.md, which this run reads"):
        VERBS[verb]("home/model", "home/README.md", "home", overwrite=True)


@each_verb
def test_a_finished_run_is_the_model_and_its_report_with_the_usual_permissions(verb):
    umask = os.umask(0o027)
    try:
        run = VERBS[verb]("home/model", "home/text.txt", "out")
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in run.folder.glob("[!.]*.*")} == {0o640}
    assert [path.name[:7] for path in run.folder.glob("checkpoints/*")] == ["pruning"] * (verb == "compress")
    assert (run.folder / "tokenizer.json").read_bytes() == Path("home/model/tokenizer.json").read_bytes()


def test_a_pipeline_of_transformers_gives_its_model_and_tokenizer():
    piped, text = transformers.pipeline("text-generation", tiny_model(), tokenizer=tiny_tokenizer()), "home/text.txt"
    for verb in VERBS.values():
        weights = [
            (run.folder / "model.safetensors").read_bytes() for run in (verb(piped, text), verb("home/model", text))
        ]
        assert weights[0] == weights[1]
    assert entrenar.evaluate(piped, text, against="home/model", **SIZES).report["after"]["top1_agreement"] == 1
    assert entrenar.export(piped, out="a.gguf").report["after"]["parameters"] == piped.model.num_parameters()
    assert entrenar.estimate(piped).report["teacher_parameters"] == piped.model.num_parameters()
    assert entrenar.describe_data(text, model=piped).report["records"] == 1
    assert VERBS["distill"](piped, text, inplace=True).model is not piped.model  # the teacher is never the result
    assert VERBS["compress"](piped, text, inplace=True).model is piped.model


@each_verb
def test_python_is_told_keywords_and_the_command_flags_and_only_those_that_it_has(verb, capsys):
    run = VERBS[verb]("home/model", None, "out")
    with pytest.raises(EntrenarError) as raised:
        VERBS[verb]("home/model", None, "out")
    assert main([verb, *["home/model"] * (1 + (verb == "merge")), "--out", "out"]) == 2
    said, resumes = capsys.readouterr().err.splitlines()[-1], verb != "merge"
    assert "--overwrite" in said and ("--resume" in said) == resumes
    assert "overwrite=True" in str(raised.value) and ("resume=True" in str(raised.value)) == resumes
    assert not re.search(r"--\w", f"{raised.value} {run.report['notes']}")
    with pytest.raises(EntrenarError, match="Did you mean 'out'"):
        VERBS[verb]("home/model", output="out")


def test_a_run_inside_its_data_resumes_and_another_programs_metrics_do_not_stop_it():
    Path("data/run").mkdir(parents=True)
    Path("home/text.txt").rename("data/text.txt")
    first = VERBS["distill"]("home/model", "data", "data/run")
    assert VERBS["distill"]("home/model", "data", "data/run", resume=True).report == first.report
    Path("home/metrics.jsonl").write_text('{"loss": 1}\n[2]\n')
    assert VERBS["distill"]("home/model", "data", "home", overwrite=True).report["training"]["steps"] == 1


def test_estimate_refuses_what_distill_does():
    whisper = transformers.WhisperConfig(architectures=["WhisperForAudioClassification"], d_model=12, vocab_size=260)
    whisper.save_pretrained("whisper")
    tiny_tokenizer().save_pretrained("whisper")
    packed = VERBS["quantize"]("home/model", "home/text.txt")
    unpadded = save_tiny("unpadded", "bert", "classification", pad_token_id=None)
    for model in ("whisper", packed.folder, unpadded):
        with pytest.raises(EntrenarError) as estimated:
            entrenar.estimate(model)
        with pytest.raises(EntrenarError, match=re.escape(str(estimated.value))):
            entrenar.distill(model, "home/text.txt")


def test_of_two_exports_to_one_file_the_second_is_told(monkeypatch):
    def while_another_tries(*args, **options):
        words = [sys.executable, "-m", "entrenar", "export", "home/model", "--out", "one.gguf", "--overwrite"]
        second = subprocess.run(words, capture_output=True, text=True, timeout=600)
        assert second.returncode == 2 and "Another run is using" in second.stderr, second.stderr
        return write_gguf(*args, **options)

    monkeypatch.setattr("entrenar.formats.gguf_file.write_gguf", while_another_tries)
    assert entrenar.export("home/model", out="one.gguf").model.num_parameters() == tiny_model().num_parameters()
    assert sorted(path.name for path in Path().iterdir()) == ["home", "one.gguf"]
