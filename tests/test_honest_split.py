"""The figures of a report are measured on a fair sample of data that no step has learnt from."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import entrenar
from entrenar.cli import main
from entrenar.errors import DataError
from entrenar.steps import Step
from entrenar.testing import save_images, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece

SMALL = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(seed, count=6):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=5)) for _ in range(count))


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


class Seen(Exception):
    "Ends a run once its data is known."


@dataclass(frozen=True)
class Look(Step):
    "Keeps the context that a step which learns and chooses is given."

    def adjust(self, context):
        return context.with_validation()

    def check(self, artifact, context):
        raise Seen(context)

    def run(self, artifact, context):
        return artifact, {}


def context_of(model, data, tokenizer=None, **options):
    with pytest.raises(Seen) as seen:
        entrenar.Pipeline([Look()]).run(model, data, tokenizer=tokenizer or tiny_tokenizer(), **options)
    return seen.value.args[0]


def parts(model, data, tokenizer=None, **options):
    "All the text that is learnt from, that is chosen on, and that is measured on."
    context = context_of(model, data, tokenizer, **options)
    splits = context.data
    sets = splits.train.examples(context.window), splits.valid.examples(context.window), context.evaluation
    return ["\n".join(splits.tokenizer.decode(example.input_ids) for example in examples) for examples in sets]


def assert_apart(texts, marks):
    train, valid, measured = ({mark for mark in marks if mark in text} for text in texts)
    assert train and valid and measured and not (train & valid or train & measured or valid & measured)
    assert len(train) > len(marks) / 2


def always_zero():
    model = tiny_model("bert", "classification", **SMALL)
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor([1.0, 0.0]))
    return model


@pytest.mark.parametrize("how", [{}, {"max_windows": 300}, {"max_records": 300}], ids=str)
def test_a_file_that_is_sorted_by_label_is_sampled_from_end_to_end(how):
    rows = [{"text": words(n, 8), "label": n // 1000} for n in range(2000)]
    run = entrenar.evaluate(
        always_zero(), write("sorted.jsonl", rows), tokenizer=tiny_tokenizer(), batch_size=64, **how
    )
    assert run.report["protocol"]["eval_data"]["used"]["examples"] < 1000
    assert run.report["after"]["accuracy"] == pytest.approx(0.5, abs=0.08)


def test_a_sorted_stream_is_sampled_too():
    rows = ({"text": words(n, 8), "label": n // 1000} for n in range(2000))
    run = entrenar.evaluate(always_zero(), rows, tokenizer=tiny_tokenizer(), batch_size=64, max_records=300)
    assert run.report["after"]["accuracy"] == pytest.approx(0.5, abs=0.08)


def test_eval_data_is_sampled_too_and_by_the_seed():
    rows = [{"text": words(n), "label": n // 200} for n in range(400)]
    data = [words(n) for n in range(400, 450)]
    samples = [context_of(always_zero(), data, eval_data=rows, max_windows=100, seed=s).evaluation for s in (1, 1, 2)]
    assert list(samples[0]) == list(samples[1]) != list(samples[2])
    assert 35 < sum(example.class_label for example in samples[0]) < 65


def test_running_text_is_measured_and_calibrated_from_all_over(monkeypatch):
    Path("book.txt").write_text(words(0, 3000) + words(1, 3000).upper())
    tokenizer, model = tiny_tokenizer(), save_tiny("model", **SMALL)
    for text in parts(model, "book.txt")[::2]:
        assert 0.15 < sum(map(str.isupper, text)) / sum(map(str.isalpha, text)) < 0.85

    read, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, ids: read.append(ids) or forward(self, ids))
    for verb, options in (entrenar.prune, {"steps": 0}), (entrenar.quantize, {"bits": 8, "group_size": 0}):
        read.clear()
        verb(model, "book.txt", eval_data=[{"text": "1 2 3 4"}], samples=16, seq_len=37, **options)
        windows = [tokenizer.decode(row) for ids in read for row in ids if len(row) == 37]
        assert any(map(str.isupper, windows)) and any(map(str.islower, windows))


MARKS = [words(n, 2) for n in range(60)]
LONG = {mark: f"{mark} {words(mark, 10)}" for mark in MARKS}
SHARING = {
    "twice": ("classification", lambda mark, n: {"text": mark, "label": 0}),
    "another label": ("classification", lambda mark, n: {"text": mark, "label": n % 2}),
    "another spacing": ("classification", lambda mark, n: {"text": mark + " " * n}),
    "a premise": ("classification", lambda mark, n: {"premise": LONG[mark], "hypothesis": words(f"{mark}{n}", 1)}),
    "a text in either place": ("embedding", lambda mark, n: (mark, words(mark, 1))[:: 1 - 2 * (n % 2)]),
    "a passage": ("embedding", lambda mark, n: {"query": words(f"{mark}{n}", 1), "passage": mark}),
    "a document": ("causal", lambda mark, n: {"text": mark}),
    "another answer": ("causal", lambda mark, n: {"prompt": mark, "completion": f"answer {n}"}),
    "a context": ("causal", lambda mark, n: {"question": words(f"{mark}{n}", 1), "context": mark, "answer": "a"}),
    "a quotation": ("causal", lambda mark, n: {"prompt": f"{n}: {LONG[mark]}", "completion": "a"}),
    "another target": ("seq2seq", lambda mark, n: {"source": mark, "target": f"target {n}"}),
    "other tags": ("tagging", lambda mark, n: {"tokens": mark.split(), "tags": [n % 2, 0]}),
    "a question's context": ("question-answering", lambda mark, n: {"question": f"who {n}?", "context": mark}),
}


@pytest.mark.parametrize("shared", SHARING)
def test_records_that_share_their_text_are_on_one_side(shared):
    task, row = SHARING[shared]
    model = tiny_model({"causal": "llama", "seq2seq": "t5"}.get(task, "bert"), task)
    tokenizer = tiny_wordpiece() if task in ("tagging", "question-answering") else None
    assert_apart(parts(model, [row(mark, n) for n in range(2) for mark in MARKS], tokenizer), MARKS)


def test_the_order_of_a_file_does_not_change_what_is_held_out():
    first, second = (parts(always_zero(), rows)[2].split("\n") for rows in (MARKS, MARKS[::-1]))
    assert sorted(first) == sorted(second)


def test_a_shared_system_prompt_is_no_overlap():
    rows = [{"system": words(999, 12), "prompt": mark, "completion": "a"} for mark in MARKS]
    texts = parts(tiny_model("llama", max_position_embeddings=256), rows)
    assert sorted(mark for text in texts for mark in MARKS if mark in text) == sorted(MARKS)


def test_what_eval_data_holds_is_not_learnt_from():
    rows = [{"text": mark, "label": 0} for mark in MARKS]
    assert_apart(parts(always_zero(), rows, eval_data=[row | {"label": 1} for row in rows[:10]]), MARKS)

    Path("all.txt").write_text("\n".join(LONG.values()))
    Path("middle.txt").write_text("\n".join([*LONG.values()][20:30]))
    assert_apart(parts(tiny_model(), "all.txt", eval_data="middle.txt", seq_len=100), [text[:12] for text in MARKS])


def test_eval_data_that_is_the_data_is_split():
    assert_apart(parts(always_zero(), write("all.jsonl", MARKS), eval_data="all.jsonl"), MARKS)


def test_a_text_that_holds_itself_twice_is_not_measured_on_its_copy():
    Path("twice.txt").write_text(words(0, 2500) + " again " + words(0, 2500))
    context = context_of(tiny_model(), "twice.txt")
    train = context.data.tokenizer.decode([i for one in context.data.train.examples(64) for i in one.input_ids])
    measured = [context.data.tokenizer.decode(one.input_ids) for one in context.evaluation if len(one) >= 60]
    assert len(measured) > 10 and not any(text[:60] in train for text in measured)


def test_one_record_many_times_is_refused():
    with pytest.raises(DataError, match="repeats itself"):
        entrenar.distill(tiny_model(), [{"prompt": "a", "completion": "b"}] * 50, tokenizer=tiny_tokenizer())


@pytest.mark.parametrize("name", ["test.jsonl", "validation-00000-of-00001.jsonl", "sst2_dev.jsonl", "TestData.jsonl"])
@pytest.mark.parametrize("data", ["ds", "ds/*.jsonl"])
def test_a_file_named_as_a_test_split_is_not_learnt_from(name, data):
    write("ds/train.jsonl", MARKS[:40]), write(f"ds/{name}", MARKS[40:])
    train, valid, _ = parts(always_zero(), data)
    assert not any(mark in train + valid for mark in MARKS[40:])
    assert any(mark in parts(always_zero(), f"ds/{name}")[0] for mark in MARKS[40:])


def test_a_folder_with_its_own_test_file_on_the_command_line():
    write("ds/train.jsonl", MARKS[:40]), write("ds/test.jsonl", MARKS[35:])
    model = str(save_tiny("model", "bert", "classification", num_hidden_layers=2))
    assert main(["distill", model, "--data", "ds", "--eval-data", "ds/test.jsonl", "--steps", "1", "--out", "o"]) == 0
    protocol = entrenar.Run.open("o").report["protocol"]
    assert protocol["eval_data"]["records"] == 25 and 30 <= protocol["data"]["records"] <= 35


def test_pictures_in_a_test_folder_are_not_learnt_from():
    save_images(Path("ds/train"), 30), save_images(Path("ds/test"), 12, seed=1)
    with pytest.raises(Seen) as seen:
        entrenar.Pipeline([Look()]).run(save_tiny("vit", "vit", "image-classification"), "ds")
    train = seen.value.args[0].data.train
    assert {train.paths[document].parts[1] for document in train.spans[:, 0]} == {"train"}


def test_a_rerankers_lists_are_sampled_whole_and_their_right_passages_are_new():
    rows = [{"query": words(f"{mark}{n}", 1), "positive": mark} for mark in MARKS for n in range(2)]
    context = context_of(tiny_model("bert", "reranking", num_labels=1), rows, max_windows=24)
    assert [len({one.query for one in context.evaluation[at : at + 8]}) for at in (0, 8, 16)] == [1, 1, 1]
    decode = context.data.tokenizer.decode
    right = {mark for one in context.evaluation if one.scores == [1] for mark in MARKS if mark in decode(one.input_ids)}
    train = "\n".join(decode(one.input_ids) for one in context.data.train.examples(128) if one.scores == [1])
    assert right and not any(mark in train for mark in right)


def test_the_window_holds_the_longest_chat():
    rows = [{"prompt": words(n, 100 + n), "completion": words(n + 99, 3 * n)} for n in range(1, 41)]
    model = tiny_model("llama", max_position_embeddings=2048, num_hidden_layers=2)
    report = entrenar.distill(model, rows, tokenizer=tiny_tokenizer(), steps=1, max_windows=2).report
    used = report["protocol"]["eval_data"]["used"]
    assert 1500 < report["protocol"]["window"] < 2048 and used["truncated"] == used["without_target"] == 0
    assert not [note for note in report["notes"] if "longer than" in note or "nothing to predict" in note]
    assert context_of(model, rows, seq_len=1024).window == 1024


def begun_by_position():
    begun = {"verb": "pipeline", "options": {}, "protocol": {}}
    Path("o/checkpoints").mkdir(parents=True)
    Path("o/checkpoints/progress.json").write_text(json.dumps({"format_version": 2, "report": begun}))
    Path("o/run_config.yaml").write_text("verb: pipeline\n")
    return "o"


def test_a_run_that_was_split_by_position_is_measured_on_what_it_has_not_seen():
    rows = [{"text": mark} for mark in MARKS] + [{"text": mark} for mark in MARKS[:30]]
    context = context_of(always_zero(), rows, out=begun_by_position(), resume=True)
    learnt = [one.input_ids for part in (context.data.train, context.data.valid) for one in part.examples(64)]
    assert any(one.input_ids in learnt for one in context.data.held_out.examples(64))
    assert len(context.evaluation) and not any(one.input_ids in learnt for one in context.evaluation)


@pytest.mark.parametrize(
    ("task", "settings", "row", "checksum"),
    [
        ("question-answering", {}, lambda mark, n: {"question": f"who {n}?", "context": LONG[mark]}, 1164750461),
        ("reranking", {"num_labels": 1}, lambda mark, n: {"query": mark, "passages": [f"a {n}", f"b {n}"]}, 616015815),
        ("tagging", {}, lambda mark, n: {"tokens": mark.split(), "tags": [n, 0]}, 1162994297),
    ],
)
def test_a_run_that_was_split_by_position_gets_the_examples_that_its_checkpoints_name(task, settings, row, checksum):
    "The checksums are of what release 0.1.0 trained on."
    model, rows = tiny_model("bert", task, **settings), [row(mark, n) for n in range(2) for mark in MARKS]
    context = context_of(model, rows, tiny_wordpiece(), out=begun_by_position(), resume=True, seq_len=32)
    examples = [vars(example).items() for example in context.data.train.examples(32)]
    stored = [{key: value for key, value in items if key not in ("audio", "pictures")} for items in examples]
    assert zlib.crc32(repr(stored).encode()) == checksum
