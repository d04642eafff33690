"""The command in real processes: what it imports, where its output goes, and the launchers that start it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from entrenar.testing import sample_text, save_tiny

PROGRAMS = Path(sys.executable).parent
MODULE = [sys.executable, "-m", "entrenar"]
TORCHRUN = [PROGRAMS / "torchrun", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "entrenar"]


def run(*command, cwd=None, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **environment}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def with_verb(body):
    "A command whose `evaluate` runs `body`, so that the process needs no torch."
    script = f"""
import os, signal, sys, entrenar, entrenar.cli
def evaluate(model):
    {body}
entrenar.evaluate = evaluate
sys.exit(entrenar.cli.main())
"""
    return [sys.executable, "-c", script, "evaluate", "model"]


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(sample_text(), encoding="utf-8")
    return tmp_path


@pytest.mark.parametrize(
    ("words", "status"), [("--help", 0), ("compress --help", 0), ("compress gpt2 --keep 7 --out x", 2)]
)
def test_help_and_bad_flags_are_answered_without_torch(words, status):
    done = run(*MODULE, *words.split(), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "entrenar.cli" in imported
    assert not {"torch", "transformers", "matplotlib"} & imported


def test_native_output_stays_off_stdout():
    done = run(*with_verb("os.write(1, b'native'); return type('Result', (), {'report': {'kl': 1}})"), "--json")
    assert (done.returncode, done.stdout, done.stderr) == (0, '{"kl": 1}\n', "native")


def test_ctrl_c_is_one_line_and_status_130():
    done = run(*with_verb("signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(2)"))
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "Interrupted.\n")


def test_a_sample_survives_an_ascii_terminal():
    assert run(*with_verb(r"return 'a\xf1o'"), PYTHONIOENCODING="ascii").stdout == "a\\xf1o\n"


def test_a_closed_pipe_leaves_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(with_verb("return 'table'"), stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_missing_file_is_one_message(folder):
    done = run(PROGRAMS / "entrenar", "compress", "tiny", "--data", "absent.txt", "--out", "small", cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: ") and "absent.txt" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "launcher",
    [TORCHRUN, pytest.param([PROGRAMS / "accelerate", "launch", "--cpu", "-m", "entrenar"], marks=pytest.mark.sweep)],
    ids=["torchrun", "accelerate"],
)
def test_a_launcher_prints_one_json_object(launcher, folder):
    words = "distill tiny --student-layers 2 --steps 2 --seq-len 32 --data text.txt --out small --json"
    done = run(*launcher, *words.split(), cwd=folder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["after"] == json.loads((folder / "small/report.json").read_text())["after"]
