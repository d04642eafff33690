"""Nothing that is meant to travel holds the user's records, paths, addresses or keys. The Hub is a mock on loopback."""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from mock_hub import TOKEN, mock_hub, uploaded
from pydantic import TypeAdapter
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import entrenar
from entrenar.report.schema import Report
from entrenar.steps import Step
from entrenar.testing import MockServer, completion, save_images, save_tiny, tiny_chat_model, tiny_model, tiny_wordpiece
from entrenar.tiny_speech import save_tiny_whisper, save_tones

MARK = "zq4417"
QUICK = {"max_windows": 2, "seq_len": 64, "batch_size": 2}
FEW = {"calibration_samples": 4, "steps": 1, **QUICK}
LINES = [f"{MARK} card {number} is {MARK} and {MARK}." for number in range(40)]


@pytest.fixture(autouse=True)
def private_place(tmp_path, monkeypatch):
    "Every path has the marker: the working folder, the temporary one, and each model's and file's own name."
    (place := tmp_path / MARK).mkdir()
    monkeypatch.chdir(place)
    monkeypatch.setattr(tempfile, "tempdir", str(place))
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")  # these take most of a tiny run's time
    for name in ("OPENAI_API_KEY", "ENTRENAR_API_KEY"):
        monkeypatch.setenv(name, f"sk-{MARK}")


def source(family="llama", task="causal", name="model", **config):
    "A model as a user's trainer leaves one: its settings and its card name the folder that it started from."
    folder = Path(save_tiny(Path(f"runs/{MARK}-{name}"), family, task, num_hidden_layers=2, **config))
    for part in tiny_chat_model(num_hidden_layers=2) if name == "writer" else ():  # random bytes are seldom text
        part.save_pretrained(folder)
    if family == "bert":
        (folder / "chat_template.jinja").unlink()
        tiny_wordpiece().save_pretrained(folder)
    start = str(Path.cwd() / "start")
    for file, settings in {
        "config.json": {"_name_or_path": start},
        "tokenizer_config.json": {"name_or_path": start, "special_tokens_map_file": f"{start}/map.json"},
    }.items():
        if (folder / file).exists():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    (folder / "README.md").write_text(f"---\nlicense: mit\nbase_model: {start}\n---\n")
    (folder / f"{MARK}_vocab.json").write_text(json.dumps(LINES))
    return folder.as_posix()  # which looks like a name on the Hub


def jsonl(rows):
    (file := Path(f"{MARK}.jsonl").absolute()).write_text(
        "\n".join(json.dumps(row | {f"{MARK}_id": 1}) for row in rows)
    )
    return file


def chats():
    turns = [[{"role": "user", "content": line[:14]}, {"role": "assistant", "content": line}] for line in LINES]
    return jsonl([{"messages": messages} for messages in turns])


def texts():
    return jsonl([{f"{MARK}_body": line, "label": number % 2} for number, line in enumerate([*LINES, ""])])


def embedder():
    stages = [modules.Transformer(source("bert", "embedding", "bare")), modules.Pooling(32, "cls")]
    SentenceTransformer(modules=stages).save(f"{MARK}-embedder", create_model_card=False)
    return f"{MARK}-embedder"


def recordings():
    for file in save_tones(MARK, 8).glob("*.txt"):
        file.write_text(MARK)
    return MARK


def served(out):
    with MockServer(lambda _: completion(f"It is {MARK}."), models=[f"/srv/{MARK}.gguf"]) as mock:
        prompts = jsonl([{"prompt": line[:14]} for line in LINES[:12]])
        return entrenar.distill(mock.url, prompts, out, student=source(), steps=1, **QUICK)


@dataclass(frozen=True)
class Inspect(Step):
    log: str

    def run(self, artifact, context):
        return artifact, {"inspection": {"worst": LINES[0], "losses": {LINES[0]: 1.5}, "count": 2}}


COLUMN = {"text_column": f"{MARK}_body"}
RUNS = {
    "compress": lambda out: entrenar.compress(source(), chats(), out, keep=0.7, bits=8, **FEW),
    "goal, gguf": lambda out: entrenar.compress(source(), chats(), out, size="30kB", format="gguf", **FEW),
    "lora": lambda out: entrenar.distill(
        source(), chats(), out, student=source(name="student"), finetune="lora", cache="cache", steps=1, **QUICK
    ),
    "prefix": lambda out: entrenar.distill(source(), chats(), out, finetune="prefix", steps=1, **QUICK),
    "answered prompts": lambda out: entrenar.distill(
        source(name="writer"),
        jsonl([{"prompt": line[:14]} for line in LINES]),
        out,
        steps=1,
        write_tokens=2000,
        **QUICK,
    ),
    "served": served,
    "prune": lambda out: entrenar.prune(source("t5", "seq2seq"), texts(), out, samples=4, **COLUMN, **QUICK),
    "quantize": lambda out: entrenar.quantize(source("bert", "masked"), texts(), out, samples=4, **COLUMN, **QUICK),
    "merge": lambda out: entrenar.merge(
        [source(), source(name="other")], chats(), out, base=source(name="base"), method="ties"
    ),
    "embedder": lambda out: entrenar.compress(embedder(), texts(), out, keep=0.7, **COLUMN, **FEW),
    "onnx": lambda out: entrenar.export(source("bert", "classification"), texts(), out, format="onnx", **COLUMN),
    "images": lambda out: entrenar.prune(source("vit", "image-classification"), save_images(MARK, 24), out, samples=4),
    "speech": lambda out: entrenar.compress(save_tiny_whisper(f"{MARK}-whisper"), recordings(), out, keep=0.5, steps=1),
    "own step": lambda out: entrenar.Pipeline([Inspect(str(out))]).run(source(), chats(), out, **QUICK),
}


def leaks(files):
    "The files that hold the marker, the mock server's address, or where Python and entrenar are installed."
    secrets = [MARK, "127.0.0.1", sys.prefix, str(Path(entrenar.__file__).parent)]
    found = {name: name.encode() + content for name, content in files.items()}
    return [(name, secret) for name in found for secret in secrets if secret.encode() in found[name].lower()]


@pytest.mark.parametrize("verb", RUNS)
def test_a_marker_in_every_input_reaches_no_upload_card_or_model_file(verb):
    run = RUNS[verb](out := Path(f"{MARK}-out").absolute())
    files = uploaded(run)

    assert MARK in (out / "report.json").read_text(), "the user's own report still names the inputs"
    assert {"README.md", "report.html", "report.json", "config.json"} <= files.keys()
    assert leaks(files) == leaks({name: (out / name).read_bytes() for name in files.keys() - {"report.json"}}) == []
    TypeAdapter(Report).validate_python(run.report, strict=True)
    assert run.report.keys() - {"inspection"} <= Report.__annotations__.keys()
    public = json.loads(files["report.json"])
    assert public["after"] == run.report["after"] and public.get("verdict") == run.report.get("verdict")


def test_a_gguf_file_names_no_path():
    entrenar.export(source(), chats(), file := Path(f"{MARK}.gguf"), samples=4, **QUICK)
    assert leaks({"file": file.read_bytes()}) == []


@pytest.mark.parametrize("stored", ["fixtures/v2/finished", "releases/stopped-43756cf/served"])
def test_a_folder_with_no_manifest_is_uploaded_without_its_paths_and_its_sample(stored):
    folder = Path(shutil.copytree(Path(__file__).parent / stored, "old"))
    run = entrenar.Run.open(folder)
    run.report["protocol"]["prompt"] = run.report["after"]["sample"] = run.report["protocol"]["data"]["name"] = MARK
    (folder / "README.md").write_text(f"distill /home/{MARK}")

    files = uploaded(run)
    assert leaks(files) == [] and files.keys() == {*run.report["files"], "README.md", "report.html", "report.json"}


def quick_run(model, out="out", **options):
    return entrenar.prune(model, LINES, out, method="magnitude", **QUICK, **options)


def test_only_the_result_is_uploaded_and_the_sources_terms_are_part_of_it():
    model, out = Path(source()), Path("out")
    out.mkdir()
    for name in ("LICENSE", "USE_POLICY.md", "Notice"):
        (model / name).write_text(f"The source's {name}")
    for file in (out / "LICENSE", out / "NOTICE.txt", out / "notes.txt", model / "NOTICES.jsonl", model / "NOTICE.txt"):
        file.write_text("\n\n".join(LINES))
    data = [jsonl([{"text": line} for line in LINES]).rename(out / "notices.jsonl"), model / "NOTICE.txt"]

    files = uploaded(run := entrenar.prune(model, data, out, method="magnitude", overwrite=True, **QUICK))

    others = files.keys() - {*run.report["files"], "README.md", "report.html", "report.json"}
    assert others == {"LICENSE-2", "USE_POLICY.md", "Notice"} and files["LICENSE-2"] == b"The source's LICENSE"
    assert leaks(files) == [] and MARK in (out / "LICENSE").read_text()


def test_a_public_repository_is_refused_unless_the_user_says_so():
    run = quick_run(source())
    with mock_hub() as repository:
        repository.private = False
        for options in ({}, {"private": True}, {"private": None}):
            with pytest.raises(entrenar.EntrenarError, match=r"is public.*private=False"):
                run.push_to_hub("me/small", token=TOKEN, **options)
        assert not repository.files and b"safetensors" not in repository.received
        assert run.push_to_hub("me/small", private=False, token=TOKEN).endswith("/me/small/commit/1")
    assert repository.files["model.safetensors"] == Path("out/model.safetensors").read_bytes()


def test_a_second_upload_replaces_the_first_result_and_nothing_else():
    (Path(model := source()) / "LICENSE").write_text("Be kind.")
    with mock_hub() as repository:
        entrenar.compress(model, LINES, "first", keep=1, format="gguf", type="f16", **QUICK).push_to_hub(
            "me/small", token=TOKEN
        )
        assert repository.private and {"model.gguf", "LICENSE"} <= repository.files.keys()
        repository.files["demo.py"] = b"print()"
        (run := quick_run(source(name="other"))).push_to_hub("me/small", token=TOKEN)
    assert repository.files.keys() == {*uploaded(run), "demo.py"}


def test_what_cannot_be_uploaded_is_said_plainly():
    run = entrenar.prune(tiny_model(), LINES, tokenizer=source(), method="magnitude", **QUICK)
    with mock_hub() as repository:
        for name, token, problem in [("me/small", "wrong", "a token that can write"), ("a/b/c", TOKEN, "'a/b/c'")]:
            with pytest.raises(entrenar.EntrenarError, match=problem):
                run.push_to_hub(name, token=token)
        (run.folder / "model.safetensors").unlink()
        with pytest.raises(entrenar.EntrenarError, match="does not have its file"):
            run.push_to_hub("me/small", token=TOKEN)
    assert not repository.files
