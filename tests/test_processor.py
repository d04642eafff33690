"""The quicker ways of some CPUs give as good a model as plain fp32. They are forced here, so every CPU runs them."""

import pytest
import torch

import entrenar
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

SMALL = {
    "keep": 0.6,
    "steps": 4,
    "seq_len": 32,
    "max_windows": 16,
    "calibration_samples": 32,
    "calibration_seq_len": 32,
}


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.sweep)])
def test_compress_in_bf16_is_as_close_to_the_original(family, monkeypatch):
    monkeypatch.setattr("entrenar.processor._are_wide", lambda weights: True)
    monkeypatch.setattr("entrenar.processor._capabilities", lambda: {"amx_bf16": True})
    found = {}
    for switch in "01":
        monkeypatch.setenv("ENTRENAR_BF16", switch)
        monkeypatch.setenv("ENTRENAR_ONEDNN", switch)
        model = tiny_model(family, initializer_range=0.1)
        run = entrenar.compress(model, data=[sample_text()], tokenizer=tiny_tokenizer(), **SMALL)
        found[switch] = run.report["after"]["kl"]
        assert run.model.dtype == torch.float32 and torch.backends.mkldnn.matmul.fp32_precision == "none"
    assert found["1"] != found["0"] and found["1"] == pytest.approx(found["0"], rel=0.05)
