"""A real model from the Hub: it downloads once, and then works offline."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import entrenar
from entrenar.testing import sample_text

NAME = "distilbert/distilgpt2"


def offline(*words):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, "-m", "entrenar", *words], env=environment, capture_output=True, text=True)


def test_evaluate_agrees_with_transformers_online_and_offline(tmp_path):
    (path := tmp_path / "text.txt").write_text(sample_text(), encoding="utf-8")
    online = entrenar.evaluate(NAME, path, seq_len=32, max_windows=2).report["after"]

    windows = torch.tensor(AutoTokenizer.from_pretrained(NAME)(sample_text(1000)).input_ids[:64]).view(2, 32)
    expected = AutoModelForCausalLM.from_pretrained(NAME)(windows, labels=windows).loss.exp().item()
    assert online["perplexity"] == pytest.approx(expected, rel=1e-4) and online["parameters"] == 81_912_576

    done = offline("evaluate", NAME, "--data", str(path), "--seq-len", "32", "--max-windows", "2", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["after"]["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_model_that_cannot_be_reached_gets_one_message(tmp_path):
    done = offline("compress", "distilbert/not-in-the-cache", "--out", str(tmp_path / "out"))
    assert done.returncode == 2 and done.stdout == "" and not (tmp_path / "out").exists()
    assert len(done.stderr.splitlines()) == 1 and "Cannot load distilbert/not-in-the-cache" in done.stderr
