"""A real model from the Hub: it downloads once, and then works offline."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import entrenar
from entrenar.formats.gguf_tokenizer import splitting_rule
from entrenar.models.loading import load_config, load_model
from entrenar.models.memory import empty_model
from entrenar.models.tokenizer_files import copy_tokenizer
from entrenar.testing import sample_text

NAME = "distilbert/distilgpt2"


def offline(*words):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, "-m", "entrenar", *words], env=environment, capture_output=True, text=True)


def test_evaluate_agrees_with_transformers_online_and_offline(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    windows = torch.tensor(tokenizer(sample_text(1000)).input_ids[:64]).view(2, 32)
    (path := tmp_path / "text.txt").write_text(tokenizer.decode(windows.flatten()), encoding="utf-8")
    online = entrenar.evaluate(NAME, path, seq_len=32, max_windows=2).report["after"]

    expected = AutoModelForCausalLM.from_pretrained(NAME)(windows, labels=windows).loss.exp().item()
    assert online["perplexity"] == pytest.approx(expected, rel=1e-4) and online["parameters"] == 81_912_576

    done = offline("evaluate", NAME, "--data", str(path), "--seq-len", "32", "--max-windows", "2", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["after"]["perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_model_that_cannot_be_reached_gets_one_message(tmp_path):
    done = offline("compress", "distilbert/not-in-the-cache", "--out", str(tmp_path / "out"))
    assert done.returncode == 2 and done.stdout == "" and not (tmp_path / "out").exists()
    assert len(done.stderr.splitlines()) == 1 and "Cannot load distilbert/not-in-the-cache" in done.stderr


def test_flan_t5_is_counted_with_its_own_head():
    name = "google/flan-t5-small"
    assert empty_model(load_config(name)).num_parameters() == 76_961_152
    model = load_model(name)
    assert model.num_parameters() == empty_model(model.config).num_parameters() == 76_961_152
    assert not model.config.scale_decoder_outputs


def test_smollm_keeps_its_rule_for_digits(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    copy_tokenizer(name, tmp_path)
    files = ["merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
    assert sorted(file.name for file in tmp_path.iterdir()) == files
    assert all((tmp_path / file).read_bytes() == Path(hf_hub_download(name, file)).read_bytes() for file in files)
    assert splitting_rule(Tokenizer.from_file(str(tmp_path / "tokenizer.json"))) == "smollm"
