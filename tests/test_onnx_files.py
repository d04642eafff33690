"""An ONNX result is right on any input that the model takes, says nothing of this machine, or is refused plainly."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

import entrenar
from entrenar.errors import ModelError
from entrenar.formats import onnx_graph
from entrenar.models.loading import load_model
from entrenar.testing import sample_text, save_tiny, tiny_model

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 512, "initializer_range": 0.3}
QUICK = {"format": "onnx", "seq_len": 32, "max_windows": 2}
LINES = [{"text": line} for line in sample_text(1500).splitlines() if line.strip()]


def test_sparse_attention_that_starts_on_long_texts_is_refused_before_the_work(tmp_path):
    model = save_tiny(tmp_path / "model", "big_bird", "tagging", block_size=32, **SMALL | {"initializer_range": 0.02})
    with pytest.raises(ModelError, match="on an input of length 512"):
        entrenar.compress(model, LINES, tmp_path / "out", keep=0.9, steps=1, **QUICK)
    assert not (tmp_path / "out").exists()


def test_the_same_model_with_full_attention_agrees_on_its_whole_context(tmp_path):
    sizes = SMALL | {"attention_type": "original_full"}
    model = save_tiny(tmp_path / "model", "big_bird", "classification", **sizes)
    file, ids = entrenar.export(model, out=tmp_path / "out", type="f32", **QUICK).file, np.arange(512)[None] % 250 + 5
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1})
    expected = tiny_model("big_bird", "classification", **sizes)(torch.tensor(ids)).logits
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)
    assert [path.name for path in file.parent.iterdir()] == ["model.onnx"]


def test_a_model_that_no_exporter_records_gets_one_plain_message(tmp_path, capfd):
    model = save_tiny(tmp_path / "model", "longformer", "classification", attention_window=8, **SMALL)
    with pytest.raises(ModelError, match="cannot be written as ONNX") as refusal:
        entrenar.export(model, out=tmp_path / "out", type="f32", **QUICK)
    assert len("".join([*capfd.readouterr(), str(refusal.value)]).splitlines()) < 6


@pytest.mark.parametrize("kind", ["int8", pytest.param("f32", marks=pytest.mark.sweep)])
def test_a_graph_from_torch_export_names_no_file(kind, tmp_path, monkeypatch):
    def newer_only(*arguments, dynamo, export=torch.onnx.export, **options):
        assert dynamo
        export(*arguments, dynamo=True, **options)

    model = save_tiny(tmp_path / "private-marker", "bert", "classification", **SMALL)
    monkeypatch.setattr(torch.onnx, "export", newer_only)
    run = entrenar.export(model, LINES, tmp_path / "out", type=kind, **QUICK)
    onnx.checker.check_model(run.file)
    assert not any(text in run.file.read_bytes() for text in (b".py", b"site-packages", b"private-marker"))
    names = {path.name: path.read_bytes() for path in run.file.parent.iterdir()}
    assert names == dict.fromkeys(["model.onnx", *["model_quantized.onnx"] * (kind == "int8")], run.file.read_bytes())


@pytest.mark.parametrize("kind", ["int8", "f32"])
@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_a_decoder_past_the_limit_has_its_weights_beside_it(task, kind, tmp_path, monkeypatch):
    "The limit is lowered from 2 GiB. Rows are padded on the left, as such models' are."
    model = save_tiny(tmp_path / "model", "qwen3", task, **SMALL | {"initializer_range": 0.05, "hidden_size": 128})
    if task == "embedding":
        (tmp_path / "model" / "chat_template.jinja").unlink()
        SentenceTransformer(modules=[Transformer(str(model)), Pooling(128, "lasttoken")]).save(
            str(model := tmp_path / "embedder")
        )
    monkeypatch.setattr(onnx_graph, "LARGEST", 50_000)
    run = entrenar.export(model, None, tmp_path / "out", type=kind, evaluate=False, **QUICK)
    files = {path.name: path.stat().st_size for path in run.file.parent.glob("model.*")}
    assert files.keys() == {"model.onnx", "model.onnx_data"} and run.report["after"]["bytes"] == sum(files.values())

    ids, mask = np.arange(40).reshape(2, 20) + 5, np.ones((2, 20), int)
    ids[0, :6] = mask[0, :6] = 0
    ours, *_ = onnxruntime.InferenceSession(run.file).run(None, {"input_ids": ids, "attention_mask": mask})
    theirs = load_model(model)(torch.tensor(ids), torch.tensor(mask))[0].detach()
    ours, theirs = (torch.as_tensor(values)[:, -1] for values in (ours, theirs))
    assert (ours - theirs).norm() < (0.1 if kind == "int8" else 1e-4) * theirs.norm()

    monkeypatch.undo()
    if (task, kind) == ("embedding", "f32"):
        entrenar.export(model, None, tmp_path / "out", type=kind, evaluate=False, overwrite=True, **QUICK)
        assert [path.name for path in run.file.parent.iterdir()] == ["model.onnx"]
