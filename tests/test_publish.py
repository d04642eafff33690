"""A folder of GGUF files: after a kill and a full disk, in llama.cpp and Ollama, and as it is uploaded."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from test_llama_cpp import favourite_text, llama_cpp_is_installed, opinionated  # noqa: F401

import entrenar
from entrenar.cli import main
from entrenar.errors import StorageError
from entrenar.formats.gguf_bytes import read_header
from entrenar.pipeline.run import files_to_upload
from entrenar.testing import sample_text, save_tiny, tiny_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from llama_cpp import their_perplexity

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
COMMAND = [
    "export",
    "tiny",
    "--type",
    "q4_k_m",
    "q8_0",
    "--data",
    "text.txt",
    "--samples",
    "4",
    "--seq-len",
    "64",
    "--no-evaluate",
    "--out",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny("tiny", **WIDE)
    Path("text.txt").write_text(sample_text(3000), encoding="utf-8")


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("*.gguf")}


def test_a_kill_between_two_files_costs_only_the_second():
    killing = (
        "import os, sys; from entrenar import cli; from entrenar.recipes import publish; make = publish._make\n"
        "publish._make = lambda *args, left: make(*args, left) if left == 2 else os.kill(os.getpid(), 9)\n"
        "cli.main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", killing, *COMMAND, "out"]).returncode == -signal.SIGKILL
    (first,) = Path("out").glob("*.gguf")
    written = first.stat().st_mtime_ns

    assert main([*COMMAND, "out"]) == 2 and main([*COMMAND, "out", "--resume"]) == main([*COMMAND, "whole"]) == 0
    assert first.stat().st_mtime_ns == written and contents("out") == contents("whole") and len(contents("out")) == 2

    Path("out/tiny-Q8_0.gguf").write_bytes(b"GGUF")  # a file that was cut short is made again, and no other
    assert main([*COMMAND, "out", "--resume"]) == 0
    assert first.stat().st_mtime_ns == written and contents("out") == contents("whole")


@pytest.mark.parametrize("change", ["--seq-len 32", "--samples 3", "no checkpoints", "no data"])
def test_adding_a_file_keeps_the_others_and_an_edited_card(change, capsys):
    common = ["export", "tiny", "--samples", "4", "--seq-len", "64", "--no-evaluate", "--out", "out/"]
    common += [] if change == "no data" else ["--data", "text.txt"]
    assert main([*common, "--type", "q8_0", "f16"]) == 0
    before, card = contents("out"), Path("out/README.md")
    if change == "no checkpoints":
        shutil.rmtree("out/checkpoints")
        card.write_text("My own words.")
    assert main([*common, *change.split() * change.startswith("-"), "--type", "q4_0", "--resume"]) == 0

    assert before.items() < contents("out").items() and all(name in card.read_text() for name in contents("out"))
    assert [file.read_text() for file in Path("out").glob("README-*")] == ["My own words."] * (
        change == "no checkpoints"
    )
    messages = capsys.readouterr().err
    assert ("redone" in messages) == change.startswith("-") and ("writes the data" in messages) == (change == "no data")
    assert main([*common, "--type", "q5_0", "--resume"]) == 0 and len(contents("out")) == 4


def test_a_resumed_run_splits_again_and_a_repeated_type_is_one_file():
    options = {"type": ["q8_0", "Q8_0"], "evaluate": False}
    assert len(entrenar.export("tiny", out="out", shard_size="200kB", **options).files) > 2
    entrenar.export("tiny", out="out", resume=True, **options)
    assert list(contents("out")) == ["tiny-Q8_0.gguf"]


@pytest.mark.parametrize("failing", ["Q8_0.gguf", "Q8_0-00001"])
def test_a_full_disk_leaves_only_whole_files(failing, monkeypatch, capsys):
    import gguf

    write, command = gguf.GGUFWriter.write_tensor_data, [*COMMAND, "out", "--shard-size", "400kB"]

    def full(writer, *args):
        if failing in writer.fout[0].name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, *args)

    with monkeypatch.context() as patched:
        patched.setattr(gguf.GGUFWriter, "write_tensor_data", full)
        assert main(command) == 2
    assert "full" in capsys.readouterr().err and list(contents("out")) == ["tiny-Q4_K_M.gguf"]
    assert main([*command, "--resume"]) == 0 and len(contents("out")) == 3


def test_llama_cpp_reads_shards_as_the_whole_file():
    (model := opinionated("llama", **WIDE)).save_pretrained("tiny")
    whole = entrenar.export("tiny", out="whole.gguf", evaluate=False).file
    run = entrenar.export("tiny", out="out/", shard_size="200kB", evaluate=False)
    text = favourite_text(model, tiny_tokenizer())

    assert len(run.files) > 2 and all(file.stat().st_size <= 200_000 for file in run.files)
    assert their_perplexity(run.files[0], text, 64, 4) == their_perplexity(whole, text, 64, 4)
    assert run.files[0].name in Path("out/README.md").read_text(encoding="utf-8")


def test_a_size_that_only_codebooks_reach_and_what_is_uploaded(tmp_path):
    plain = entrenar.export("tiny", out="plain.gguf", type="q2_k", method="rtn", evaluate=False).report["after"][
        "bytes"
    ]
    small, data = int(0.82 * plain), str(tmp_path / "text.txt")
    run = entrenar.export(tmp_path / "tiny", data, "out", size=[plain, small], samples=4, seq_len=64, max_windows=4)
    first, second = run.report["runs"].values()

    assert run.files[0].stat().st_size <= small and "-IQ2" in run.files[0].name
    assert first["export"]["types"] == {name: tensor.type for name, tensor in read_header(run.files[0]).tensors.items()}
    assert first["after"]["kl_p99"] > first["after"]["kl"] > second["after"]["kl"] and "runtime" in first["protocol"]
    assert len(entrenar.compare("out").report["runs"]) == 2

    uploaded = files_to_upload(run.folder, run.report)
    texts = {"README.md", "Modelfile", "report.html", "report.json"}
    assert uploaded.keys() == {*texts, "quality.png", *(file.name for file in run.files)}
    for content in map(uploaded.get, texts):
        content = content if isinstance(content, bytes) else content.read_bytes()
        assert tmp_path.name.encode() not in content and b"text.txt" not in content
    card = ModelCard.load("out/README.md")
    assert "quantized" in card.data.tags and f"{first['after']['kl']:.4f}" in card.text and "quality.png" in card.text


def test_a_file_that_the_run_reads_is_not_replaced():
    entrenar.export("tiny", out="out/tiny-F16.gguf", type="f16", evaluate=False)
    with pytest.raises(StorageError, match="This run reads"):
        entrenar.export("tiny", out="out", type="f16", template="out/tiny-F16.gguf", overwrite=True, evaluate=False)


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    "Posts to a server of its own, on loopback."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("OLLAMA_HOST", host := f"127.0.0.1:{probe.getsockname()[1]}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_NO_CLOUD", "1")
    with subprocess.Popen(["ollama", "serve"], stderr=subprocess.DEVNULL) as server:
        for _ in range(100):
            with suppress(OSError):
                urllib.request.urlopen(f"http://{host}")
                break
            time.sleep(0.2)
        yield lambda body: json.load(urllib.request.urlopen(f"http://{host}/api/chat", json.dumps(body).encode()))
        server.terminate()


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_lays_chats_out_as_the_tokenizer_does(ollama):
    entrenar.export("tiny", out="out/", evaluate=False)
    subprocess.run(["ollama", "create", "tiny", "--file", "out/Modelfile"], check=True, capture_output=True)
    for roles in ("user", "system user", "user assistant user", "system user assistant user assistant user"):
        messages = [{"role": role, "content": f'Turn "{turn}"'} for turn, role in enumerate(roles.split())]
        wanted = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        body = {"model": "tiny", "messages": messages, "stream": False, "options": {"num_predict": 1}}
        prompt = ollama(body | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
        assert tiny_tokenizer()(prompt).input_ids == wanted and ollama(body)["prompt_eval_count"] == len(wanted)
