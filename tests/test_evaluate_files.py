"""Files are measured in their own runtimes, be they ours or anyone's."""

import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch

import entrenar
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer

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
