"""A run that streams gives the files of one that fits in memory, and resumes at the block where it was cut off."""

import pytest
import torch
from safetensors.torch import load_file

import entrenar
from entrenar.calibration.walk import FinishedBlocks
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
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_same(first, second):
    for file in [*first.folder.glob("*.gguf"), *first.folder.glob("*config.json")]:
        assert file.read_bytes() == (second.folder / file.name).read_bytes()
    ours, theirs = (
        {k: t for f in run.folder.glob("*.safetensors") for k, t in load_file(f).items()} for run in (first, second)
    )
    assert ours.keys() == theirs.keys() and (ours or list(first.folder.glob("*.gguf")))
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(
    ("job", "family"), [*((job, "llama") for job in JOBS), ("4 bits", "mixtral"), ("sparse", "gpt2")]
)
def test_streamed_and_resumed_equals_held(job, family, tmp_path, monkeypatch):
    (verb, options), model, text = JOBS[job], saved(tmp_path / "model", family), TEXT
    held, save, finished = verb(model, text, tmp_path / "held", **options, **SHORT), FinishedBlocks.save, []

    def cut_off_after_two(self, index, block):
        save(self, index, block)
        finished.append(index)
        if len(finished) == 2:
            raise KeyboardInterrupt

    if job != "structured":  # which resumes by steps
        monkeypatch.setattr(FinishedBlocks, "save", cut_off_after_two)
        with pytest.raises(KeyboardInterrupt):
            verb(model, text, tmp_path / "streamed", **options, **SHORT, **SMALL)
    streamed = verb(model, text, tmp_path / "streamed", resume=True, **options, **SHORT, **SMALL)

    assert finished == ([] if job == "structured" else [0, 1, 2, 3])
    assert_same(held, streamed)
    assert streamed.report["after"]["kl"] == pytest.approx(held.report["after"]["kl"], rel=1e-4)
    if job != "gguf":
        ours, theirs = (run.report.get("quantization") or run.report["pruning"]["details"] for run in (streamed, held))
        assert list(ours["layer_errors"].items()) == list(theirs["layer_errors"].items())
    assert not list(streamed.folder.glob("checkpoints/*/blocks"))


def test_evaluate_and_export_stream(tmp_path):
    model, other = saved(tmp_path / "model", "llama"), saved(tmp_path / "other", "qwen2")
    held, streamed = (entrenar.evaluate(other, TEXT, against=model, **SHORT, **own) for own in ({}, SMALL))
    assert streamed.report["after"]["kl"] == pytest.approx(held.report["after"]["kl"], rel=1e-5)

    for folder, own in (("held", {}), ("streamed", SMALL)):
        entrenar.export(model, out=tmp_path / folder / "model.gguf", **own)
    assert (tmp_path / "held/model.gguf").read_bytes() == (tmp_path / "streamed/model.gguf").read_bytes()
