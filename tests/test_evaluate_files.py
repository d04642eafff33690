"""Files are measured in their own runtimes, be they ours or anyone's."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest.mock import Mock

import onnx
import psutil
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import entrenar
from entrenar.cli import main
from entrenar.errors import ModelError
from entrenar.formats.gguf_file import read_gguf
from entrenar.steps import Export, TakeBlocks
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, trained_tokenizer

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server") and os.environ.get("ENTRENAR_REQUIRE_LLAMA_CPP") != "1",
    reason="llama.cpp is not on PATH",
)
LINES = [line.strip() for line in sample_text(3000).splitlines() if len(line) > 40][:12]
CHATS = [
    {"messages": [{"role": "user", "content": line[:20]}, {"role": "assistant", "content": line[20:60]}]}
    for line in LINES
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.formats.gguf_runtime.token_seconds", lambda files, _: [0.5] * len(files))


def stock_kl(original, other, chats):
    "Over the answers' tokens."
    tokenizer, terms = tiny_tokenizer(), []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([[*prompt, *tokenizer(chat["messages"][1]["content"]).input_ids, tokenizer.eos_token_id]])
        with torch.no_grad():
            p, q = (model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in (original, other))
        terms.append((p.exp() * (p - q)).sum(-1))
    return float(torch.cat(terms).mean())


def servers():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "llama-server"]


@needs_llama_cpp
def test_a_file_is_measured_on_chats_by_llama_cpp(monkeypatch):
    model = tiny_model(initializer_range=0.1)
    how = {"type": "q4_0", "method": "rtn", "tokenizer": tiny_tokenizer()}
    run = entrenar.export(model, CHATS, "a, b; c.gguf", **how)
    after, protocol = run.report["after"], run.report["protocol"]
    assert protocol["runtime"]["name"] == "llama.cpp" and "simulated" not in protocol and "llama.cpp gave" in str(run)
    assert after["kl"] == pytest.approx(stock_kl(model, run.model, CHATS), rel=0.05)
    assert after["tokens_per_second"] == run.report["before"]["tokens_per_second"] == 2
    assert not run.report["notes"] and not servers()

    monkeypatch.setenv("PATH", "")
    without = entrenar.export(model, CHATS, "without.gguf", **how)
    assert "simulated in torch" in str(without) and "not on PATH" in without.report["protocol"]["simulated"]
    assert "tokens_per_second" not in without.report["after"]
    for key in "kl", "chat_kl", "prose_kl", "perplexity":
        assert after[key] != without.report["after"][key] == pytest.approx(after[key], rel=0.1)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gemma3_text", {"query_pre_attn_scalar": 8, "head_dim": 8, "final_logit_softcapping": 1.0}),
        ("granite", {"logits_scaling": 4.0}),
        ("qwen3", {}),
    ],
)
def test_an_f16_file_is_all_but_its_original(family, settings):
    model = tiny_model(family, initializer_range=0.1, **settings)
    report = entrenar.export(model, LINES, "m.gguf", type="f16", tokenizer=tiny_tokenizer(), max_windows=2).report
    assert "runtime" in report["protocol"] and max(report["after"][key] for key in ("kl", "chat_kl", "prose_kl")) < 1e-3
    assert report["after"]["parameters"] == model.num_parameters()


@needs_llama_cpp
def test_a_killed_run_leaves_no_server():
    entrenar.export(save_tiny("model"), LINES, "m.gguf", type="f16", max_windows=1)
    if not (child := os.fork()):
        from entrenar.formats.gguf_runtime import in_llama_cpp

        torch.set_num_threads(1)
        try:
            with in_llama_cpp(Path("m.gguf"), tiny_model().config, 64, torch.device("cpu")):
                time.sleep(60)
        finally:
            os._exit(0)
    deadline = time.monotonic() + 30
    while not (running := servers()) and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert running and not psutil.wait_procs(running, timeout=10)[1]


def evaluated(capsys, *arguments):
    Path("lines.txt").write_text("\n".join(LINES))
    assert main(["evaluate", *arguments, "--json", "--max-windows", "2", "--data", "lines.txt"]) == 0
    return json.loads(capsys.readouterr().out)


@needs_llama_cpp
def test_files_that_llama_cpp_quantized_stand_beside_a_packed_folder(capsys):
    model = save_tiny("model", initializer_range=0.1, hidden_size=64, intermediate_size=128)
    entrenar.export(model, out="f16.gguf", type="f16", evaluate=False)
    for type in "q8_0", "q4_1":
        subprocess.run(["llama-quantize", "f16.gguf", f"{type}.gguf", type], check=True, capture_output=True)
    packed = entrenar.quantize(model, LINES, "packed", bits=4, method="rtn", group_size=32, max_windows=2)

    runs = evaluated(capsys, "q8_0.gguf", "q4_1.gguf", "packed", "--against", "model")["runs"]
    fine, coarse, ours = (runs[name]["after"] for name in ("q8_0.gguf", "q4_1.gguf", "packed"))
    assert 0 < 10 * fine["kl"] < coarse["kl"] and coarse["bytes"] == Path("q4_1.gguf").stat().st_size
    assert ours["prose_kl"] == pytest.approx(packed.report["after"]["prose_kl"], rel=1e-4)
    assert len({report["protocol"]["tokens"] for report in runs.values()}) == 1


@needs_llama_cpp
def test_a_pruned_file_needs_its_folder_or_llama_cpp(capsys, monkeypatch):
    steps = [TakeBlocks(student_layers=2), Export(format="gguf")]
    made = entrenar.Pipeline(steps).run(save_tiny("model", initializer_range=0.1), LINES, "run", max_windows=2).report
    shutil.copyfile("run/model.gguf", "alone.gguf")
    for name in "run", "alone.gguf":
        after = evaluated(capsys, name, "--against", "model")["after"]
        assert after["prose_kl"] == pytest.approx(made["after"]["prose_kl"], rel=1e-3)
        assert after["parameters"] == tiny_model(num_hidden_layers=2).num_parameters()
    assert "kl" not in evaluated(capsys, "run")["after"]

    monkeypatch.setenv("PATH", "")
    assert "simulated" in evaluated(capsys, "run", "--against", "model")["protocol"]
    with pytest.raises(ModelError, match=r"needs llama\.cpp to run"):
        entrenar.evaluate("alone.gguf", LINES, against="model")


def test_a_file_that_cannot_be_compared_is_refused():
    entrenar.export(model := save_tiny("model"), out="m.gguf", type="f16", evaluate=False)
    tiny_model(vocab_size=600).save_pretrained("other")
    trained_tokenizer("WordPiece").save_pretrained("other")
    Path("cut.gguf").write_bytes(Path("m.gguf").read_bytes()[:3000])
    spec = json.loads(Path(shutil.copytree(model, "swapped"), "tokenizer.json").read_text(encoding="utf-8"))
    (ids := spec["model"]["vocab"]).update(a=ids["b"], b=ids["a"])
    Path("swapped/tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
    for file, against, message in [
        ("m.gguf", "swapped", "with the tokens of swapped"),
        (["m.gguf", "missing.gguf"], model, "no file missing.gguf"),
        ("m.gguf", None, "original's tokenizer"),
        ("m.gguf", "other", "with the tokens of other"),
        ("cut.gguf", model, "as GGUF"),
        (".", model, "holds 2 GGUF files"),
    ]:
        with pytest.raises(ModelError, match=message):
            entrenar.evaluate(file, LINES, against=against)


def test_a_written_file_is_read_once(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("entrenar.formats.gguf_file.read_gguf", reading := Mock(wraps=read_gguf))
    report = entrenar.export(save_tiny("model"), LINES, "m.gguf", type="q8_0", method="rtn", max_windows=1).report
    assert report["after"]["kl"] > 0 and reading.call_count == 1


def test_an_onnx_file_that_onnxruntime_quantized_is_measured_in_it(capsys):
    from onnxruntime import InferenceSession
    from onnxruntime.quantization import quantize_dynamic

    original = save_tiny("model", "bert", "embedding", initializer_range=0.3, num_hidden_layers=1)
    entrenar.export(original, out="ours", format="onnx", type="f32", evaluate=False)
    Path("theirs").mkdir()
    shutil.copy("model/config.json", "theirs")
    graph = onnx.load("ours/onnx/model.onnx")
    del graph.graph.value_info[:]
    quantize_dynamic(graph, "theirs/model_int8.onnx")

    runs = evaluated(capsys, "ours", "theirs", "--against", "model")["runs"]
    tokenizer, model, cosines = AutoTokenizer.from_pretrained(original), AutoModel.from_pretrained(original), []
    session = InferenceSession("theirs/model_int8.onnx")
    for line in LINES:
        inputs = tokenizer(line, return_tensors="pt")
        (states, *_) = session.run(None, {port.name: inputs[port.name].numpy() for port in session.get_inputs()})
        cosines.append(torch.cosine_similarity(torch.tensor(states).mean(1), model(**inputs)[0].mean(1)).item())
    report = entrenar.evaluate("theirs/model_int8.onnx", LINES, against=original, batch_size=1).report
    assert 1 - report["after"]["cosine"] == pytest.approx(1 - sum(cosines) / len(cosines), rel=0.02)
    assert runs["theirs"]["after"]["cosine"] < runs["ours"]["after"]["cosine"] == pytest.approx(1, abs=1e-6)
    assert report["after"]["bytes"] == Path("theirs/model_int8.onnx").stat().st_size
