"""Any teacher into a small student: other heads, other tokenizers, labels and prompts."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from entrenar import distill
from entrenar.cli import main
from entrenar.errors import EntrenarError
from entrenar.generation.labellers import OwnTask
from entrenar.report.schema import public_report
from entrenar.testing import MockServer, completion, save_tiny, tiny_model, trained_tokenizer

WORDS, rng = ["name", "value", "the", "of", "is", "object", "Private"], random.Random(0)
TEXTS = list(dict.fromkeys(" ".join(rng.choices(WORDS, k=4)) for _ in range(300)))
QUICK = {"seq_len": 48, "lr": 3e-3, "batch_size": 16, "steps": 40}
SMALL = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("entrenar.report.page.figures_html", lambda _: "")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    "A masked model with a tokenizer of words. The teachers read bytes."
    folder, tokenizer = tmp_path_factory.mktemp("bare"), trained_tokenizer("WordPiece")
    tokenizer.chat_template = None
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.1}
    tiny_model("bert", "masked", **SMALL, **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def judge(request):
    "It says yes to a text with `name` in it, and leans to yes whatever it reads."
    text = request["messages"][0]["content"].removeprefix("Named? ")
    yes = 0.9 if len(text) < 8 else 0.995 if "name" in text else 0.6
    return completion("yes", [{b"yes": yes, b"No": 1 - yes}])


def test_a_served_prompt_becomes_an_onnx_classifier_without_its_bias(bare, capsys):
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("test.csv").write_text("text,label\nPrivate name,yes\nPrivate value is,no\nname of object,no\nthe of the,no\n")
    flags = "--labels yes no --data texts.txt --eval-data test.csv --lr 3e-3 --steps 60 --cache cache --format onnx"
    with MockServer(judge) as server:
        command = [
            "distill",
            server.url,
            "--student",
            bare,
            "--prompt",
            "Named? {text}",
            *flags.split(),
            "--out",
            "out",
        ]
        assert main(command) == 0
        asked = len(server.requests)
        assert (
            main([*command, "--overwrite", "--steps", "1", "--no-evaluate", "--format", "transformers", "--out", "b"])
            == 0
        )
        assert len(server.requests) == asked
    report = json.loads(Path("out/report.json").read_bytes())
    assert (
        report["after"]["top1_agreement"] == 1 and report["before"]["accuracy"] == report["after"]["accuracy"] == 0.75
    )
    assert [(each["label"], each["texts"]) for each in report["specialist"]["classes"]] == [("yes", 2), ("no", 2)]
    assert Path("out/onnx/model.onnx").exists() and "Class yes" in capsys.readouterr().out


def test_a_report_quotes_disagreements_and_what_is_published_does_not(bare):
    with MockServer(judge) as server:
        options = QUICK | {"steps": 0, "labels": ["yes", "no"], "prompt": "Named? {text}"}
        run = distill(server.url, TEXTS, "out", student=bare, eval_data=["Private name", "Private of is"], **options)
    assert "Private" in run.report["specialist"]["disagreements"][0]["text"] and "Private " in repr(run)
    assert "Private " not in json.dumps(public_report(run.report)) + Path("out/README.md").read_text()
    assert "top1_agreement" in run.report["after"] and "prose_top1_agreement" not in run.report["after"]
    assert "127.0.0.1" not in json.dumps(public_report(run.report)) + Path("out/README.md").read_text()


@pytest.mark.parametrize("task", ["regression", "tagging", "question-answering"])
def test_a_bare_encoder_with_another_tokenizer_learns_the_task(task, bare):
    scores = {"num_labels": 1, "problem_type": "regression"} if task == "regression" else {}
    teacher = save_tiny("teacher", "bert", task, seed=2, initializer_range=0.4, **SMALL, **scores)
    rows = [{"question": text[:8], "context": text} for text in TEXTS] if task == "question-answering" else TEXTS
    report = (run := distill(teacher, rows, student=bare, **QUICK | {"lr": 1e-3})).report
    key = "kl" if "kl" in report["after"] else "score_error"
    assert report["task"] == task and report["after"][key] < report["before_training"][key]
    assert run.model.config.id2label == transformers.AutoConfig.from_pretrained(teacher).id2label
    assert report["before"]["bytes"] == Path("teacher/model.safetensors").stat().st_size
    assert report["before"]["texts_per_second"] > 0 and report["source"] == teacher and report["student"] == bare


def test_a_narrow_embedder_lands_in_its_teachers_space(bare):
    teacher = save_tiny("teacher", "bert", "embedding", seed=1, hidden_size=48, initializer_range=0.3, **SMALL)
    run = distill(teacher, TEXTS[20:], "out", student=bare, eval_data=TEXTS[:20], **QUICK)
    Path("teacher/chat_template.jinja").unlink()
    ours, theirs = (SentenceTransformer(name).encode(TEXTS[:20], convert_to_tensor=True) for name in ("out", teacher))
    assert float(torch.cosine_similarity(ours, theirs).mean()) == pytest.approx(run.report["after"]["cosine"], abs=1e-3)
    assert run.report["after"]["cosine"] > run.report["before_training"]["cosine"]


def test_a_stopped_run_resumes_with_the_teachers_outputs_and_goes_on_to_a_size(bare, monkeypatch):
    teacher = save_tiny("teacher", "bert", "classification", seed=2, initializer_range=0.4, **SMALL)
    label, asked, most = OwnTask.__call__, [], [64]

    def counting(self, texts):
        if len(asked) >= most[0]:
            raise KeyboardInterrupt
        asked.extend(texts)
        return label(self, texts)

    monkeypatch.setattr(OwnTask, "__call__", counting)
    size = round(0.7 * Path(bare, "model.safetensors").stat().st_size)
    options = QUICK | {"student": bare, "steps": 10, "size": size}
    with pytest.raises(KeyboardInterrupt):
        distill(teacher, TEXTS, "out", **options)
    first, asked[:], most[0] = set(asked), [], 10**6
    run = distill(teacher, TEXTS, "out", resume=True, **options)
    assert len(first) == 64 and len(first & set(asked)) < 5
    assert run.report["goal"]["met"] and run.report["after"]["bytes"] <= size and "specialist" in run.report


def test_a_long_prompt_is_distilled_into_a_chat_model():
    teacher = save_tiny("teacher", seed=1, initializer_range=0.3, num_hidden_layers=2)
    chats = [[{"role": "user", "content": text[:9]}, {"role": "assistant", "content": text}] for text in TEXTS]
    prompt, rows = "Answer in verse, briefly. {text}", [{"messages": chat} for chat in chats[8:]]
    run = distill(teacher, rows, prompt=prompt, evaluate=False, **QUICK | {"seq_len": 128, "batch_size": 8})

    @torch.no_grad()
    def answers(model, wrapping):
        for user, answer in chats[:8]:
            asked = [{"role": "user", "content": wrapping.replace("{text}", user["content"])}, answer]
            ids = run.tokenizer.apply_chat_template(asked, return_tensors="pt")["input_ids"]
            yield model(ids).logits[0, -10:-2].log_softmax(-1)

    original = transformers.AutoModelForCausalLM.from_pretrained(teacher)
    wanted, before, after = (
        torch.cat([*answers(*how)]) for how in ((original, prompt), (original, "{text}"), (run.model, "{text}"))
    )
    assert (wanted.exp() * (wanted - after)).sum() < 0.7 * (wanted.exp() * (wanted - before)).sum()
    assert "verse" not in run.tokenizer.chat_template


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("causal", {"labels": ["spam"]}, "two or more"),
        ("causal", {"labels": ["spam", "Spam"]}, "must all differ"),
        ("causal", {"labels": ["a", "b"], "prompt": "Is it a or b?"}, r"needs \{text\}"),
        ("causal", {"labels": ["a", "b"], "prompt": "So? " * 200 + "{text}"}, "has room for"),
        ("causal", {"labels": ["a", "b"], "data": None}, "needs no labels"),
        ("classification", {"labels": ["a", "b"]}, "chat model or an NLI model"),
        ("classification", {"prompt": "{text}"}, "local chat model"),
        ("classification", {}, "gives all of .* texts the label"),
    ],
)
def test_what_cannot_teach_is_refused_before_training(task, options, message, bare, monkeypatch):
    monkeypatch.setattr("entrenar.steps.distill._trainer", None)
    teacher = save_tiny("teacher", "llama" if task == "causal" else "bert", task, **SMALL)
    if "gives all" in message:
        (model := tiny_model("bert", task, **SMALL)).classifier.bias.data[0] = 3
        model.save_pretrained(teacher)
    with pytest.raises(EntrenarError, match=message):
        distill(teacher, **{"data": TEXTS, "student": bare, **QUICK, **options})
