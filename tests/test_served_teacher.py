"""`distill` with a URL as its teacher: on mock servers, and on the real llama-server. All are on loopback.

The tests of llama-server are skipped if it is not on PATH, unless ENTRENAR_REQUIRE_LLAMA_CPP=1.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import httpx2
import pytest
import torch
from safetensors.torch import load_file

import entrenar
from entrenar.cli import main
from entrenar.distillation.engine import Engine
from entrenar.errors import ModelError, StorageError
from entrenar.formats.gguf_file import write_gguf
from entrenar.generation.server import Server
from entrenar.options.training import TeacherOptions
from entrenar.testing import MockServer, completion, save_tiny, tiny_chat_model

KEY = "sk-test-4f9c2b7e"
PROMPTS = [{"prompt": f"Say {number}."} for number in range(16)]
QUICK = {"steps": 4, "lr": 1e-2, "save_every": 2, "max_windows": 2}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("ENTRENAR_SERVER_KEY", KEY)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return Path(save_tiny(tmp_path_factory.mktemp("student"), num_hidden_layers=1))


@pytest.fixture
def command(student, tmp_path, capfd):
    "Runs `entrenar distill URL`, and gives its exit status and all that it printed."
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))

    def run(url, *flags):
        given = ["--student", student, "--data", file, "--out", tmp_path / "run", "--steps", 4, "--max-windows", 2]
        return main(["distill", url, *map(str, [*given, *flags])]), "".join(capfd.readouterr())

    return run


def shout(request):
    return completion(request["messages"][-1]["content"].upper())


def whole_answers(mock):
    "The requests for an answer, without the short ones that check a cache."
    return [request for request in mock.requests if request["max_tokens"] == 256]


def stored_texts(folder):
    return sorted(json.loads(path.read_text())["text"] for path in folder.glob("answer-*.json"))


def files_with_key(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {"run_config.yaml", "cache.json"} <= {path.name for path in files}
    return [path for path in files if KEY.encode() in path.read_bytes()]


def test_a_busy_server_is_waited_for_and_the_key_is_kept_nowhere(command, tmp_path):
    times = []

    def busy_at_first(request):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}, {}) if len(times) == 1 else shout(request)

    with MockServer(busy_at_first) as mock:
        status, printed = command(mock.url, "--keep-intermediate", "--concurrency", 1, "--verbose")
    assert status == 0 and times[1] - times[0] >= 1 and len(times) == len(PROMPTS) + 1
    assert {request["authorization"] for request in mock.requests} == {f"Bearer {KEY}"}
    assert KEY not in printed and not files_with_key(tmp_path / "run")
    assert "no verdict" in printed and "KL from the teacher's top k" in printed and "KL from original" not in printed

    config = ["distill", "--config", str(tmp_path / "run" / "run_config.yaml"), "--out", str(tmp_path / "run")]
    assert main([*config, "--resume"]) == 0  # with the server gone


def test_a_key_that_the_server_repeats_is_kept_nowhere(command, tmp_path):
    with MockServer(lambda request: (401, {}, {"error": {"message": f"{KEY} is wrong"}})) as mock:
        status, printed = command(mock.url, "--verbose")
    assert status == 2 and "refused the key" in printed
    assert KEY not in printed and not files_with_key(tmp_path / "run")


@pytest.mark.parametrize(
    ("url", "configured", "is_openais"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://gateway.invalid/v1", "https://GATEWAY.invalid:443/v1/", True),
        ("http://127.0.0.1:9/v1", "", False),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com.invalid/v1", "", False),
        ("https://gateway.invalid:8443/v1", "https://gateway.invalid/v1", False),
        ("http://gateway.invalid/v1", "https://gateway.invalid/v1", False),
    ],
)
def test_openais_variables_go_to_openai_alone(command, monkeypatch, url, configured, is_openais):
    "The transport is replaced, so nothing is sent."
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"private-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private-team")
    monkeypatch.setenv("OPENAI_BASE_URL", configured)
    sent = []

    def redirect(_, request):
        sent.append(request)
        return httpx2.Response(307, headers={"Location": "https://elsewhere.invalid/v1/models"})

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", redirect)
    with patch("socket.getaddrinfo", side_effect=AssertionError("the network was used")):
        assert "redirects" in command(url)[1]
    (request,) = sent
    assert request.headers["Authorization"] == f"Bearer {'private-API_KEY' if is_openais else KEY}"
    assert sum("private" in value for value in request.headers.values()) == (4 if is_openais else 0)


def test_with_only_openais_key_a_local_server_gets_none(command, monkeypatch):
    monkeypatch.delenv("ENTRENAR_SERVER_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with MockServer(lambda request: (401, {}, b"")) as mock:
        assert "Set the environment variable ENTRENAR_SERVER_KEY" in command(mock.url)[1]
    assert {request["authorization"] for request in mock.requests} == {None}


def test_another_teacher_of_the_same_name_is_asked(command, tmp_path):
    with MockServer(shout, ["model.gguf"]) as first, MockServer(shout, ["model.gguf"]) as second:
        assert command(first.url, "--steps", 0)[0] == command(second.url, "--steps", 0, "--overwrite")[0] == 0
        assert len(whole_answers(second)) == len(PROMPTS)
        first.requests.clear()
        assert command(first.url, "--steps", 0, "--overwrite")[0] == 0 and not whole_answers(first)
        first.reply = lambda request: completion(request["messages"][-1]["content"].lower())  # other weights, same port
        assert command(first.url, "--steps", 0, "--overwrite")[0] == 0 and len(whole_answers(first)) == len(PROMPTS)
    assert stored_texts(tmp_path / "run/answers/teacher-3") == sorted(row["prompt"].lower() for row in PROMPTS)
    assert not any("127.0.0.1" in path.read_text() for path in (tmp_path / "run/answers").rglob("*.json"))


def test_answers_with_no_address_are_known_by_their_probabilities(command, tmp_path):
    with MockServer(shout) as mock:
        assert command(mock.url, "--steps", 0)[0] == 0
    (tmp_path / "run/answers/cache.json").write_text(
        '{"format_version":1,"identity":{"kind":"answers","model":"mock"}}'
    )
    for reply, asked in (
        (shout, 0),
        (lambda request: completion(request["messages"][-1]["content"][::-1]), len(PROMPTS)),
    ):
        with MockServer(reply) as mock:
            assert command(mock.url, "--steps", 0, "--overwrite")[0] == 0 and len(whole_answers(mock)) == asked


def test_the_window_grows_to_hold_a_long_prompt(tmp_path):
    student = save_tiny(tmp_path, num_hidden_layers=1, max_position_embeddings=2048)
    prompts = [*PROMPTS, {"prompt": " ".join(map(str, range(200)))}]
    with MockServer(lambda request: completion(request["messages"][-1]["content"][:7])) as mock:
        report = entrenar.distill(mock.url, prompts, student=student, steps=1, max_windows=1).report
    assert (report["protocol"]["served"]["answers"], report["protocol"]["served"]["cut_short"]) == (len(prompts), 0)


@pytest.mark.parametrize("status", [400, 413, 500])
def test_a_refused_prompt_is_left_out_and_counted(command, tmp_path, status):
    def picky(request):
        return (status, {}, b"Say 3. is too long") if request["messages"][-1]["content"] == "Say 3." else shout(request)

    with MockServer(picky) as mock:
        assert command(mock.url, "--retries", 0, "--steps", 0)[0] == 0
        report = entrenar.Run.open(tmp_path / "run").report
        assert (report["protocol"]["served"]["answers"], report["protocol"]["served"]["refused"]) == (15, 1)
        assert "is too long" not in json.dumps(report)
        mock.reply, mock.requests = shout, []
        assert command(mock.url, "--retries", 0, "--steps", 0, "--resume")[0] == 0 and not whole_answers(mock)
        assert command(mock.url, "--steps", 0, "--overwrite")[0] == 0 and len(whole_answers(mock)) == 1


@pytest.mark.parametrize("reasoning", ["field", "tags"])
def test_a_reasoning_teacher_gives_whole_answers(command, tmp_path, reasoning):
    def think_for_600_tokens(request):
        if "max_tokens" in request:
            return 400, {}, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens'."}}
        if (limit := request.get("max_completion_tokens", 2048)) > 2048:
            return 400, {}, {"error": {"message": "That is more than the context."}}
        text = request["messages"][-1]["content"].upper() if limit > 600 else ""
        thought = "" if reasoning == "field" else "<think>Hm." + "</think>" * bool(text)
        reply = completion(thought + text, finish_reason="stop" if text else "length")
        reply["choices"][0]["message"] |= {} if thought else {"reasoning_content": "Hm."}
        return reply

    with MockServer(think_for_600_tokens) as mock:
        assert command(mock.url, "--steps", 0)[0] == 0
    assert stored_texts(tmp_path / "run/answers") == sorted(row["prompt"].upper() for row in PROMPTS)
    served = entrenar.Run.open(tmp_path / "run").report["protocol"]["served"]
    assert served["cut_short"] == 0 and served["aligned_share"] == 1


def test_a_run_resumes_exactly_from_a_fault_in_asking_and_in_training(student, tmp_path):
    def run(url, name, **options):
        return entrenar.distill(url, PROMPTS, tmp_path / name, student=student, retries=0, **QUICK, **options)

    def failing(engine, *args, real=Engine.update):
        if updates.call_count == 4:
            raise OSError("cut off")
        return real(engine, *args)

    with MockServer(shout) as mock:
        run(mock.url, "whole")
    mock = MockServer(lambda request: shout(request) if len(mock.requests) < 7 else (500, {}, b"Broken"))
    with patch.object(Engine, "update", autospec=True, side_effect=failing) as updates:
        with mock:
            with pytest.raises(ModelError, match="Broken"):
                run(mock.url, "cut", concurrency=1)
            mock.reply, mock.requests = shout, []
            with pytest.raises(OSError, match="cut off"):
                run(mock.url, "cut", resume=True)
        with MockServer(shout) as other, pytest.raises(StorageError, match="server was"):
            run(other.url, "cut", resume=True)
        run(mock.url, "cut", resume=True)

    assert len(whole_answers(mock)) == len(PROMPTS) - 6 and not other.requests and updates.call_count == 4 + 2
    whole, cut, start = (
        load_file(one / "model.safetensors") for one in (tmp_path / "whole", tmp_path / "cut", student)
    )
    assert all(whole[name].equal(cut[name]) for name in whole)
    assert not whole["lm_head.weight"].equal(start["lm_head.weight"])


def test_other_probabilities_for_the_same_text_give_another_student(student):
    def doubtful(request):
        text = shout(request)["choices"][0]["message"]["content"]
        return completion(text, [{bytes([byte]): 0.1, b"~": 0.8} for byte in text.encode()])

    def chance_of_tilde(reply):
        with MockServer(reply) as mock:
            run = entrenar.distill(mock.url, PROMPTS, student=student, **QUICK)
        chat = run.tokenizer.apply_chat_template([{"role": "user", "content": "Say 1."}], add_generation_prompt=True)
        probs = run.model(torch.tensor([chat["input_ids"]])).logits[0, -1].softmax(0)
        return probs[run.tokenizer.convert_tokens_to_ids("~")].item()

    assert chance_of_tilde(doubtful) > chance_of_tilde(shout)


def test_each_unfit_server_gets_its_message(command, tmp_path, monkeypatch):
    with socket.socket() as unheard:  # ours, and not listening
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        status, printed = command(url, "--retries", 0)
        assert status == 2 and f"The server at {url} cannot be reached" in printed
        status, printed = command(url.replace("//", f"//me:{KEY}@"))
        assert status == 2 and "ENTRENAR_SERVER_KEY" in printed and KEY not in printed
        with monkeypatch.context() as without:
            without.setitem(sys.modules, "openai", None)
            assert 'pip install "entrenar[server]"' in command(url)[1]
    assert not (tmp_path / "run").exists()

    with MockServer(lambda request: {"choices": [{"message": {"content": "Yes"}}]}) as mock:
        assert "answered without log-probabilities" in command(mock.url, "--concurrency", 2)[1]
    assert len(mock.requests) <= 2
    with MockServer(lambda request: completion("")) as mock:
        assert "wrote nothing" in command(mock.url, "--resume")[1]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    "The address of a llama-server that wants `KEY`, with the model that it serves and its tokenizer."
    if not shutil.which("llama-server"):
        give_up = pytest.fail if os.environ.get("ENTRENAR_REQUIRE_LLAMA_CPP") == "1" else pytest.skip
        give_up("llama-server is not on PATH. conda-forge's llama.cpp package has it.")
    folder, (model, tokenizer) = tmp_path_factory.mktemp("llama"), tiny_chat_model()
    model.lm_head.weight.data[:, 1:] *= 8  # so that it has favourites
    write_gguf(model, tokenizer, folder / "tiny.gguf", "f16")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "--api-key", KEY, "--alias", "tiny", "-t", 1, "-np", 4, "-c", 1024]
    words, url = ["llama-server", "-m", folder / "tiny.gguf", *flags], f"http://127.0.0.1:{port}/v1"
    with (folder / "log").open("w") as log, subprocess.Popen(list(map(str, words)), stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while "listening on" not in (said := (folder / "log").read_text(errors="replace")):
                assert process.poll() is None and time.monotonic() < deadline, said
                time.sleep(0.1)
            yield url, model.eval(), tokenizer
        finally:
            process.kill()


def test_llama_server_gives_the_probabilities_of_transformers(llama):
    (url, model, tokenizer), chat = llama, [{"role": "user", "content": "Why?"}]
    request = {"messages": chat, "max_tokens": 12, "temperature": 0.5, "seed": 1, "top_logprobs": 5}
    answer = Server(url, TeacherOptions()).answer(request)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokenizer(answer.text).input_ids])).logits[0, len(prompt) - 1 :]

    assert len(answer.tops) == 12
    for top, row in zip(answer.tops, logits.log_softmax(1), strict=False):  # from before the temperature
        theirs = {token: row[tokenizer(token.decode()).input_ids[0]].item() for token in top if token}
        assert len(top) == 5 and theirs == pytest.approx({token: top[token] for token in theirs}, abs=0.02)


def test_a_student_learns_from_llama_server(llama, command, student, tmp_path, monkeypatch):
    url, teacher, tokenizer = llama
    status, printed = command(url, "--steps", 24, "--lr", 1e-2, "--max-new-tokens", 16, "--top-k", 60)
    assert status == 0, printed
    run = entrenar.Run.open(tmp_path / "run")
    served = run.report["protocol"]["served"]
    assert served["model"] == "tiny" and served["aligned_share"] > 0.9 and served["kept_mass"] > 0.95
    assert not files_with_key(run.folder)

    chat = [{"role": "user", "content": "Say 99."}, {"role": "assistant", "content": "unseen words"}]
    ids = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
    with torch.no_grad():
        models = teacher, type(teacher).from_pretrained(student), run.model
        theirs, *ours = (model(ids).logits[0, -13:-2].log_softmax(1) for model in models)
    before, after = (torch.nn.functional.kl_div(one, theirs, reduction="batchmean", log_target=True) for one in ours)
    assert after < before / 2

    assert command(url, "--overwrite", "--steps", 0, "--max-new-tokens", 16, "--top-k", 60)[0] == 0
    assert not (run.folder / "answers" / "teacher-2").exists()  # it is known again by its probabilities
    monkeypatch.setenv("ENTRENAR_SERVER_KEY", "another")
    assert "refused the key" in command(url, "--overwrite", "--seed", 1)[1]
