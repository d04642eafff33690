"""Files that could be misread are read rightly, or refused with the cause."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

import entrenar
from entrenar.errors import DataError
from entrenar.options.verbs import PipelineOptions
from entrenar.pipeline.opening import with_data, with_models
from entrenar.steps import Distill, Evaluate, Prune
from entrenar.testing import sample_text, save_tiny, tiny_model, tiny_tokenizer, tiny_wordpiece


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(content, outputs, problem_type, answer, name="data.csv"):
    "The report on a model that gives `answer` for every output."
    model = tiny_model("bert", "classification", id2label=dict(enumerate(outputs)), problem_type=problem_type)
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.fill_(answer)
    Path(name).write_text(content)
    return entrenar.evaluate(model, name, tokenizer=tiny_tokenizer()).report


def says_yes(content, outputs=("anger", "joy", "sadness"), **options):
    return evaluate(content, outputs, "multi_label_classification", 5, **options)


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1", ""), ("x", ""), ("TRUE", " "), ("yes", "no")])
def test_a_blank_in_a_sheet_of_labels_is_a_no(yes, no):
    rows = "".join(f"Text {n}.,{','.join(yes if n % 3 == i else no for i in range(3))}\n" for n in range(12))
    assert says_yes("text,anger,joy,sadness\n" + rows)["after"]["micro_f1"] == pytest.approx(0.5)


def test_a_label_that_a_record_leaves_out_is_a_no_and_minus_one_is_unknown():
    rows = [{"text": "a b", "anger": 1}, {"text": "c d", "joy": 1, "anger": None}, {"text": "e f", "sadness": 1}]
    assert says_yes(json.dumps(rows), name="data.json")["after"]["micro_f1"] == pytest.approx(0.5)
    assert says_yes("text,anger,joy,sadness\nA text.,1,-1,-1\n")["after"]["micro_f1"] == 1


@pytest.mark.parametrize("header", ["anger,joy,sadnes", "angr,joy,sadnes"])
@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
def test_a_misspelt_column_of_labels_is_named(header, problem_type):
    with pytest.raises(DataError, match="Is '(sadnes|angr)' a misspelling"):
        evaluate(f"text,{header}\nA text.,1,0,0\n", ("anger", "joy", "sadness"), problem_type, 1)


def test_an_output_with_no_column_is_named():
    notes = says_yes("text,anger,joy,grief\nA text.,1,0,0\n")["notes"]
    assert any("'sadness'" in note and "'grief'" in note for note in notes)


def test_two_numbers_among_single_ones_are_two_labels():
    rows = [{"text": "a b", "labels": [0, 1]}, {"text": "c d", "labels": [0]}]
    assert says_yes(json.dumps(rows), ("anger", "joy"), name="a.json")["after"]["micro_f1"] == pytest.approx(6 / 7)


def mean_score(scores, separator=","):
    rows = "".join(f'Text {n}.{separator}"{score}"\n' for n, score in enumerate(scores))
    return evaluate(f"text{separator}score\n{rows}", ["price"], "regression", 0)["after"]["absolute_error"]


@pytest.mark.parametrize("scores", [("950", "1,250"), ("3.5", "1,250"), ("3,5", "1.250"), ("1,250", "2,500")])
@pytest.mark.parametrize("separator", ",;")
def test_a_score_that_may_have_a_thousands_separator_is_refused(scores, separator):
    with pytest.raises(DataError, match=r"line \d: the score '1[.,]250' could be 1250 or 1.25"):
        mean_score(scores, separator)


@pytest.mark.parametrize("scores", [("1,250", "0,750"), ("1.250", "0.750"), ("1,25", "0,75")])
def test_decimal_marks_that_are_clear_are_read(scores):
    assert mean_score(scores) == pytest.approx(1)


REVIEWS = {
    "cp1252": "L'été dernier, nous sommes allés voir ce film près de la forêt. C'était très agréable.",
    "cp1251": "Это очень хороший фильм, но он слишком длинный и местами скучный.",
    "cp1253": "Ήταν μια πολύ καλή ταινία, αλλά κράτησε περισσότερο από όσο έπρεπε.",
    "shift_jis": "とても良い映画でしたが、少し長すぎると思います。もう一度見たいです。"
    "私たちは昨日の夜、駅の近くにある新しい映画館でこの作品を見ました。物語はゆっくり進みますが、"
    "音楽と映像がとても美しく、主人公の気持ちがよく伝わってきました。",
    "gbk": "这是一部非常好的电影，但是我觉得它有一点太长了，我们都不想再看。",
}


@pytest.mark.parametrize("encoding", REVIEWS)
def test_a_code_page_gives_its_own_letters_or_is_asked_for(encoding):
    Path("a.tsv").write_bytes(f"text\tlabel\n{REVIEWS[encoding]}\t1\n".encode(encoding))
    if encoding != "cp1252":
        with pytest.raises(DataError, match="not Unicode or Windows-1252.*encoding"):
            entrenar.describe_data("a.tsv")
    report = entrenar.describe_data("a.tsv", **({} if encoding == "cp1252" else {"encoding": encoding})).report
    assert report["first_records"][0][0][1][:60] == REVIEWS[encoding][:60]


def test_a_code_page_that_passes_for_windows_1252_is_warned_of():
    text = "Ten film był naprawdę świetny, choć trochę za długi."
    Path("a.txt").write_bytes(text.encode("cp1250"))
    assert "read as Windows-1252" in entrenar.describe_data("a.txt").report["notes"][0]
    assert entrenar.describe_data("a.txt", encoding="cp1250").report["first_records"] == [[["text", text]]]


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", "Die Straße führt über die Brücke zur Universität, schön grün."),
        ("cp1252", "It’s what they’re after, isn’t it?"),  # as valid in the Japanese and Chinese code pages
        ("utf-8", "watched\u200bwas"),
        ("utf-8", "Вчера я пошёл в магазин и купил свежие яблоки."),
    ],
)
def test_one_line_among_plain_ones_keeps_its_letters(encoding, line):
    Path("a.tsv").write_bytes(
        ("text\tlabel\n" + f"{line}\t1\n" + "A plain line of text here.\t0\n" * 200).encode(encoding)
    )
    assert entrenar.describe_data("a.tsv").report["first_records"][0][0][1][:40] == line[:40]


def test_bytes_of_no_known_encoding_are_refused():
    Path("a.txt").write_bytes(b"fine\n" + bytes(random.Random(0).choices(range(128, 256), k=400)))
    with pytest.raises(DataError, match="not Unicode or Windows-1252.*encoding"):
        entrenar.describe_data("a.txt")


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "Hi"}],
        [{"type": "text", "content": "Hi"}],
        ["H", "i"],
        {"type": "text", "text": "Hi"},
    ],
    ids=str,
)
def test_text_in_parts_is_read(content):
    chat = [{"role": role, "content": content} for role in ("user", "assistant")]
    assert entrenar.describe_data([{"messages": chat}]).report["first_records"] == [
        [["user", "Hi"], ["assistant", "Hi"]]
    ]


def test_a_picture_among_the_parts_is_refused():
    with pytest.raises(DataError, match="not text"):
        entrenar.describe_data([{"messages": [{"role": "user", "content": [{"type": "image", "value": "cat.png"}]}]}])


def test_records_in_a_text_file_and_a_row_of_totals():
    Path("a.txt").write_text('{"text": "A film."}\n{"text": "A book."}\n')
    Path("a.csv").write_text("text,score\nA film.,1\nA book.,2\nTotal,3\n")
    reports = [entrenar.describe_data(name).report for name in ("a.txt", "a.csv")]
    assert [report["records"] for report in reports] == [2, 2] and reports[1]["dropped"] == {"totals": 1}


@pytest.mark.parametrize("task", ["question-answering", "tagging"])
def test_the_work_on_a_long_text_grows_with_its_length(task, monkeypatch):
    "Counted as what is decoded from the store, since a clock would make the test flaky."
    from entrenar.data.tokenizing import TokenStore

    sizes = []
    for name in ("read", "read_second", "read_notes"):

        def counted(*args, method=getattr(TokenStore, name)):  # noqa: B008
            found = method(*args)
            sizes[-1] += len(str(found[0] if isinstance(found, tuple) else found))
            return found

        monkeypatch.setattr(TokenStore, name, counted)
    model = tiny_model("bert", task, num_hidden_layers=1)
    for count in (100, 1000):
        sizes.append(0)
        text = " ".join(random.Random(0).choices(["ada", "met", "bob"], k=count))
        row = {"text": text} if task == "tagging" else {"question": "who?", "context": text, "answer": "bob"}
        entrenar.evaluate(model, [row], tokenizer=tiny_wordpiece(), batch_size=32)
    assert sizes[1] < 15 * sizes[0]


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        ("compress", {"keep": 0.7, "steps": 1, "calibration_samples": 4}),
        ("distill", {"steps": 1}),
        ("quantize", {"bits": 8, "group_size": 0, "samples": 2}),
    ],
)
def test_an_embedder_whose_config_names_a_language_model_stays_an_embedder(verb, options):
    Path(save_tiny("qwen", "qwen3"), "chat_template.jinja").unlink()
    modules = [Transformer("qwen"), Pooling(32, "lasttoken"), Normalize()]
    SentenceTransformer(modules=modules).save("embedder", create_model_card=False)
    config = Path("embedder/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["Qwen3ForCausalLM"]}))
    lines = [line.strip() for line in sample_text(3000).splitlines() if line.strip()]
    run = getattr(entrenar, verb)("embedder", lines[5:], "out", eval_data=lines[:5], **options)
    new, old = (SentenceTransformer(folder).encode(lines[:5]) for folder in ("out", "embedder"))
    assert run.report["task"] == "embedding"
    assert run.report["after"]["cosine"] == pytest.approx((new * old).sum(1).mean(), abs=1e-3)


@pytest.mark.parametrize("name", ["big.txt", "big.jsonl"])
def test_only_training_tokenises_all_of_a_large_file(name, monkeypatch):
    monkeypatch.setattr("entrenar.data.corpus.SAMPLE_BYTES", 200_000)
    monkeypatch.setattr("entrenar.steps.context.tokens_measured", lambda options: 1000)
    lines = [f"Line {n:05} " + f"word{n:04} " * 10 for n in range(6000)]
    Path(name).write_text("\n".join(lines if name == "big.txt" else (json.dumps({"text": line}) for line in lines)))
    context = with_models(tiny_model(), None, tiny_tokenizer(), PipelineOptions())
    calibrated, trained = (
        with_data(context, [step], name, None).data.whole for step in (Prune(sparsity=0.5), Distill())
    )
    assert trained.tokens >= sum(map(len, lines))
    assert abs(calibrated.tokens - 200_000) < 2 * 32_768  # a text is sampled in blocks, and here a byte is a token
    assert calibrated.summary["dropped"]["bytes_not_sampled"] > 400_000 and not trained.summary["dropped"]
    text = context.original.tokenizer.decode(calibrated.fitter.store.ids)
    assert {number[:2] for number in re.findall(r"Line (\d{5})", text)} == {"00", "01", "02", "03", "04", "05"}
    assert with_data(context, [Evaluate()], name, None).data.held_out.fingerprint == calibrated.fingerprint
