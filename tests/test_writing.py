"""Runs on data that the original writes: reuse, resuming, bare prompts, and two processes.

This file is its own worker.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import entrenar
from entrenar import Run
from entrenar.cli import main
from entrenar.data.corpus import load_corpus
from entrenar.errors import ConfigError, DataError, ModelError, StorageError
from entrenar.generation.authors import more_openings, openings
from entrenar.generation.sampling import run_scripts
from entrenar.models.loading import context_length
from entrenar.steps import Distill
from entrenar.testing import save_tiny, tiny_chat_model

SIZES = {"samples": 2, "seq_len": 96, "max_windows": 2, "device": "cpu", "method": "wanda", "write_tokens": 1000}
PROMPTS = [{"prompt": f"What is {n} + {n}?"} for n in range(12)]


def no_writing():
    return patch("entrenar.pipeline.generated.run_scripts", side_effect=AssertionError("the model wrote"))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    for part in tiny_chat_model(num_hidden_layers=2):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_killed_as_it_writes_resumes_exactly_and_keeps_its_data(model):
    sizes, calls = SIZES | {"write_tokens": 2500, "steps": 1}, []

    def counted(model, sampler, scripts, *others):
        calls.append(len(scripts))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return run_scripts(model, sampler, scripts, *others)

    with patch.multiple("entrenar.pipeline.generated", run_scripts=counted, most_rows=lambda *_: 12):
        stop_at = None
        entrenar.prune(model, out="run", **sizes)
        whole, text, result, stop_at = calls[:], lines("run/written.jsonl"), weights("run"), len(calls) + 2
        with pytest.raises(KeyboardInterrupt):  # over the finished run, whose model is still there
            entrenar.prune(model, out="run", overwrite=True, **sizes)
        assert not Path("run/written.jsonl").exists()
        assert main(["prune", "--config", "run/run_config.yaml", "--out", "run", "--resume"]) == 0
    assert calls == whole + whole[:2] + whole[1:] and (lines("run/written.jsonl"), weights("run")) == (text, result)
    asked = [turn["content"] for record in text for turn in record["messages"][::2]]
    assert len(set(asked)) == len(asked) and set(asked) & {*openings(), *more_openings()}
    with no_writing():
        assert entrenar.prune(model, out="run", resume=True, **sizes | {"steps": 2}).report["training"]["steps"] == 2
        with pytest.raises(StorageError, match="write_tokens was 2500"):
            entrenar.prune(model, out="run", resume=True, **SIZES)


def test_a_run_that_began_on_the_builtin_text_resumes_on_it(model):
    "An earlier release stored such a run with no data in its config, and nothing about writing in its report."
    with no_writing():
        with (
            patch("entrenar.steps.distill.plain_model", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            entrenar.prune(model, "builtin", "run", steps=1, **SIZES)
        assert "data:\n- builtin" in Path("run/run_config.yaml").read_text()
        report = entrenar.prune(model, None, "run", steps=1, resume=True, **SIZES).report
    assert report["steps"][0]["reused"] and "Python language reference" in report["protocol"]["data"]["name"]


def test_bad_input_is_refused_before_any_writing(model):
    Path("run").mkdir()
    Path("run/written.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    with no_writing():
        with pytest.raises(DataError, match="no file or folder"):
            entrenar.prune(model, out="never", eval_data="missing.txt", **SIZES)
        with pytest.raises(ConfigError, match="smallest file"):
            entrenar.export(model, out="never.gguf", size="1kB")
        with pytest.raises(DataError, match="Raise `seq_len`"):
            entrenar.prune(model, PROMPTS, "never", **SIZES | {"seq_len": 16})
        with pytest.raises(StorageError, match="This run reads"):
            entrenar.prune(model, "run/written.jsonl", "run", overwrite=True, **SIZES)
    assert [*Path().iterdir()] == [Path("run")] and lines("run/written.jsonl") == PROMPTS


def test_bare_prompts_are_answered(model):
    Path("asked.csv").write_text("id;ask\n" + "".join(f"{n};{row['prompt']}\n" for n, row in enumerate(PROMPTS)))
    report = entrenar.prune(model, "asked.csv", "run", eval_data=[{"ask": "Why?"}], prompt_column="ask", **SIZES).report
    assert {row["prompt"][0]["content"] for row in lines("run/written.jsonl")} == {row["prompt"] for row in PROMPTS}
    assert report["protocol"]["eval_data"]["records"] == len(lines("run/written-eval.jsonl")) == 1
    with no_writing():
        entrenar.prune(model, "run/written.jsonl", "again", eval_data="run/written-eval.jsonl", **SIZES)
    assert weights("run") == weights("again")
    assert "no answers" in entrenar.describe_data(PROMPTS).report["notes"][0]


def test_a_long_prompt_is_answered_and_each_step_is_checked_once():
    for part in tiny_chat_model(num_hidden_layers=2, max_position_embeddings=1024):
        part.save_pretrained("long")
    prompts = [*PROMPTS[:4], {"prompt": " ".join(map(str, range(170)))}]
    with patch.object(Distill, "check", autospec=True, side_effect=Distill.check) as check:
        report = entrenar.distill("long", prompts, "run", epochs=1, max_windows=1).report
    assert check.call_count == 1 and not report["notes"]
    assert {row["prompt"][0]["content"] for row in lines("run/written.jsonl")} == {row["prompt"] for row in prompts}


def test_a_model_that_writes_nothing_usable():
    mute = save_tiny("mute", num_hidden_layers=1)
    report = entrenar.prune(mute, **SIZES).report
    assert "nothing usable" in report["notes"][0] and "Python language" in report["protocol"]["data"]["name"]
    with pytest.raises(ModelError, match="no usable answer"):
        entrenar.prune(mute, iter(PROMPTS), **SIZES)


def test_export_keeps_its_data_beside_the_file_and_reuses_it(model):
    sizes = {"method": "gptq", "samples": 2, "seq_len": 96, "max_windows": 1, "write_tokens": 600, "overwrite": True}
    found = entrenar.export(model, out="a.gguf", **sizes).report["protocol"]["written"]["data"]
    assert sorted(path.name for path in Path().iterdir()) == ["a.gguf", found["file"]]
    first = Path("a.gguf").read_bytes()
    with no_writing():
        entrenar.export(model, out="a.gguf", **sizes)
    assert Path("a.gguf").read_bytes() == first


def test_evaluate_has_the_original_write_and_plain_text_serves_where_templates_differ(model):
    other, tokenizer = tiny_chat_model(num_hidden_layers=1)
    tokenizer.chat_template = tokenizer.chat_template.replace("[", "(")
    for part in (other, tokenizer):
        part.save_pretrained("other")
    report = entrenar.evaluate("other", against=model, seq_len=96, max_windows=2).report
    assert report["protocol"]["written"]["data"]["kind"] == "texts" and "different chat templates" in report["notes"][0]


def test_calibration_reads_short_chats_whole():
    model, tokenizer = tiny_chat_model()
    chats = [[{"role": "user", "content": "?" * n}, {"role": "assistant", "content": "Yes."}] for n in range(1, 30)]
    batches = load_corpus(chats, tokenizer).calibration_batches(8, 32, 0, True, 0, context_length(model.config))
    rows = [
        ids[real.bool()].tolist()
        for one in batches
        for ids, real in zip(one.input_ids, one.attention_mask, strict=True)
    ]
    whole = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    assert all(row in whole for row in rows) and 8 * 32 <= sum(map(len, rows)) < 10 * 32


def test_two_processes_get_the_text_that_one_does(model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, "-m", *launch, __file__, model]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    alone = entrenar.prune(model, out="one", **SIZES)
    assert lines("two/written.jsonl") == lines("one/written.jsonl")
    assert Run.open("two").report["protocol"]["eval_hash"] == alone.report["protocol"]["eval_hash"]


if __name__ == "__main__":
    entrenar.prune(sys.argv[1], out="two", steps=1, **SIZES)
