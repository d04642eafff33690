"""A run keeps its tensors in files. It gives the files of one that holds them in memory, and resumes at its last block."""

import json
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import load_file

import entrenar
from entrenar.calibration.walk import FinishedBlocks
from entrenar.models.paging import mapped_tensors
from entrenar.steps import ExportGGUF
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

TEXT = [{"text": sample_text()}]
SHORT, SMALL = {"seq_len": 32, "max_windows": 2}, {"max_memory": "50KB"}


def to_gguf(model, data, out, **options):
    return entrenar.Pipeline([ExportGGUF(type="q4_0", calibration_samples=8)]).run(model, data, out, **options)


JOBS = {
    "sparse": (entrenar.prune, {"sparsity": 0.5, "samples": 4}),
    "4 bits": (entrenar.quantize, {"bits": 4, "samples": 4, "group_size": 32}),
    "8 bits": (entrenar.quantize, {"bits": 8, "samples": 4, "group_size": 32}),
    "gguf": (to_gguf, {}),
    "structured": (entrenar.compress, {"keep": 0.6, "steps": 0, "calibration_samples": 8, "width_multiple": 8}),
}


def saved(folder, family):
    tiny_model(family).bfloat16().save_pretrained(folder, max_shard_size="30KB")
    (tokenizer := tiny_tokenizer()).chat_template = None  # whose report has no answers to write
    tokenizer.save_pretrained(folder)
    return str(folder)


def in_memory(verb, *given, **options):
    with patch("entrenar.models.paging._pager") as pager:
        pager.get.return_value = None
        return verb(*given, **options)


def assert_same(first, second):
    for file in [*first.folder.glob("*.gguf"), *first.folder.glob("*config.json")]:
        assert file.read_bytes() == (second.folder / file.name).read_bytes()
    ours, theirs = (
        {k: t for f in run.folder.glob("*.safetensors") for k, t in load_file(f).items()} for run in (first, second)
    )
    assert ours.keys() == theirs.keys() and (ours or list(first.folder.glob("*.gguf")))
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(
    ("job", "family"),
    [*((job, "llama") for job in JOBS), ("4 bits", "mixtral"), pytest.param("sparse", "gpt2", marks=pytest.mark.sweep)],
)
def test_paged_and_resumed_equals_held(job, family, tmp_path, monkeypatch):
    (verb, options), model, text = JOBS[job], saved(tmp_path / "model", family), TEXT
    held, save, finished = in_memory(verb, model, text, tmp_path / "held", **options, **SHORT), FinishedBlocks.save, []

    def cut_off_after_two(self, index, block):
        save(self, index, block)
        finished.extend([index] if self.folder else [])
        if self.folder and len(finished) == 2:
            raise KeyboardInterrupt

    if job != "structured":  # which resumes by steps
        monkeypatch.setattr(FinishedBlocks, "save", cut_off_after_two)
        with pytest.raises(KeyboardInterrupt):
            verb(model, text, tmp_path / "paged", **options, **SHORT, **SMALL)
    paged = verb(model, text, tmp_path / "paged", resume=True, **options, **SHORT, **SMALL)

    assert finished == ([] if job == "structured" else [0, 1, 2, 3])
    assert_same(held, paged)
    assert paged.report["after"]["kl"] == pytest.approx(held.report["after"]["kl"], rel=1e-4)
    if job != "gguf":
        ours, theirs = (run.report.get("quantization") or run.report["pruning"]["details"] for run in (paged, held))
        assert list(ours["layer_errors"].items()) == list(theirs["layer_errors"].items())
    assert not list(paged.folder.glob("checkpoints/*/blocks"))


@pytest.mark.skipif(not psutil.LINUX, reason="safetensors maps the file elsewhere")
def test_a_file_that_is_larger_than_memory_can_be_mapped(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 1024 * 1024
    header = (
        json.dumps({"weight": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}).encode().ljust(120)
    )
    with (path := tmp_path / "large.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(128 + size)  # a hole, which takes no disk
    assert dict(mapped_tensors(path))["weight"][-2:].tolist() == [0, 0]


def test_evaluate_and_export_are_paged(tmp_path):
    model, other = saved(tmp_path / "model", "llama"), saved(tmp_path / "other", "qwen2")
    held = in_memory(entrenar.evaluate, other, TEXT, against=model, **SHORT)
    paged = entrenar.evaluate(other, TEXT, against=model, **SHORT, **SMALL)
    assert paged.report["after"]["kl"] == pytest.approx(held.report["after"]["kl"], rel=1e-5)

    in_memory(entrenar.export, model, out=tmp_path / "held/model.gguf", method="rtn")
    entrenar.export(model, out=tmp_path / "paged/model.gguf", method="rtn", **SMALL)
    assert (tmp_path / "held/model.gguf").read_bytes() == (tmp_path / "paged/model.gguf").read_bytes()
