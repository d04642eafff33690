"""Seeded properties of the readers, the tokenising stream, the collator and the batch planners."""

import csv
import gzip
import io
import json
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from entrenar.console import collect_warnings
from entrenar.data.chat import ChatEncoder
from entrenar.data.collator import DistillationCollator, pack_examples, plan_batches
from entrenar.data.corpus import load_corpus
from entrenar.data.examples import IGNORE, Dataset, Example
from entrenar.data.records import RecordReader
from entrenar.errors import DataError
from entrenar.testing import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.too_slow]
)

# The punctuation here is what trips a table reader.
texts = st.text("abcé€ \"',;|\t\n\\{[", min_size=1, max_size=25).map(str.strip).filter(bool)
records = st.lists(st.tuples(texts, st.integers(0, 1)), min_size=1, max_size=8)
savings = st.fixed_dictionaries(
    {
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
        "line_end": st.sampled_from(["\n", "\r\n", "\r"]),
        "zipped": st.booleans(),
        "capitals": st.booleans(),
    }
)


@pytest.fixture(autouse=True, scope="module")
def _quiet():
    with collect_warnings(echo=False):
        yield


def load(content, suffix, task="classification", *, encoding="utf-8", line_end="\n", zipped=False, capitals=False):
    data, name = content.replace("\n", line_end).encode(encoding), f"data.{suffix}" + ".gz" * zipped
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / (name.upper() if capitals else name)
        path.write_bytes(gzip.compress(data) if zipped else data)
        return load_corpus(path, TOKENIZER, task=task)


def assert_batch_holds(corpus, rows):
    batch = DistillationCollator()(corpus.examples(512))
    found = [ids[:length] for ids, length in zip(batch.input_ids.tolist(), batch.lengths, strict=True)]
    assert found == [TOKENIZER.encode(text) for text, _ in rows]
    assert batch.class_labels.tolist() == [label for _, label in rows]


@seeded
@given(
    rows=records,
    saving=savings,
    separator=st.sampled_from(",;\t|"),
    suffix=st.sampled_from(["csv", "tsv"]),
    top=st.sampled_from(["", "sep={0}\n", "Film reviews\n", "Film reviews{0}\n{0}\n", "\n\n", "sep={0}\nReviews\n\n"]),
    header=st.sampled_from([("text", "label"), ("TEXT ", " Label"), ("Sentence", "class")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    gap=st.sampled_from(["", "\n", "{0}\n", "  \n"]),
    step=st.sampled_from([1, -1]),
)
def test_a_table_gives_the_same_batch_however_it_is_saved(
    rows, saving, separator, suffix, top, header, quoting, gap, step
):
    if separator == "\t":  # a cell that holds whole rows is taken for rows with stray quotes
        rows = [(text.replace("\t", " ") if "\n" in text else text, label) for text, label in rows]
    out = io.StringIO()
    out.write(top.format(separator))
    writer = csv.writer(out, delimiter=separator, quoting=quoting, lineterminator="\n")
    for row in [header, *rows]:
        writer.writerow(row[::step])
        out.write(gap.format(separator))
    assert_batch_holds(load(out.getvalue(), suffix, **saving), rows)


@seeded
@given(
    rows=st.lists(st.tuples(st.text('ab ,;"', max_size=12), st.integers(0, 1)), min_size=1, max_size=8), saving=savings
)
def test_a_tsv_without_header_or_quoting_loses_no_row(rows, saving):
    rows = [(f"{text[:1].strip()}some words {text[1:]}".strip(), label) for text, label in rows]
    corpus = load("".join(f"{text}\t{label}\n" for text, label in rows), "tsv", **saving)
    assert [example.class_label for example in corpus.examples(512)] == [label for _, label in rows]
    if not corpus.summary["sources"][0]["quoting"]:  # otherwise every quote encloses a cell, and is removed
        assert_batch_holds(corpus, rows)


@seeded
@given(rows=records, saving=savings, array=st.booleans(), indent=st.sampled_from([None, 2]), escaped=st.booleans())
def test_json_gives_the_same_batch_however_it_is_saved(rows, saving, array, indent, escaped):
    objects = [{"text": text, "label": label} for text, label in rows]
    values = [json.dumps(value, indent=indent, ensure_ascii=escaped) for value in ([objects] if array else objects)]
    corpus = load("\n\n".join(values), "jsonl", **saving)
    assert_batch_holds(corpus, rows)
    assert corpus.fingerprint == load_corpus(objects, TOKENIZER, task="classification").fingerprint


@seeded
@given(text=texts, saving=savings, seq_len=st.integers(2, 9))
def test_the_windows_of_a_text_file_add_up_to_the_whole(text, saving, seq_len):
    dataset = load(f"A {text}\n", "txt", "causal", **saving).examples(seq_len)
    assert [token for example in dataset for token in example.input_ids] == TOKENIZER.encode(f"A {text}\n")
    assert set(dataset.lengths[:-1]) <= {seq_len}


@seeded
@given(rows=records, data=st.data())
def test_a_broken_json_line_is_named(rows, data):
    lines = [json.dumps({"text": text}) for text, _ in rows]
    broken = data.draw(st.integers(0, len(lines) - 1))
    lines[broken] = lines[broken][: data.draw(st.integers(1, len(lines[broken]) - 1))]
    with pytest.raises(DataError, match=f"data.jsonl, line {broken + 1}:"):
        load("\n".join(lines), "jsonl")


scraps = st.sampled_from(
    [*'{}[]",:;\t\n\r 1aé\0', "text", "label", "sep=", '"text":', '"messages":', '"input_ids":', "null"]
)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "assistant", "a b", "[1]", "[{"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["text", "label", "messages", "role", "content", "prompt", "completion", "input_ids", "labels", "data"]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=10,
)


@settings(seeded, max_examples=600)
@given(
    content=st.binary(max_size=30)
    | st.lists(scraps, max_size=25).map(lambda parts: "".join(parts).encode())
    | st.lists(values, max_size=3).map(lambda rows: "\n".join(map(json.dumps, rows)).encode()),
    suffix=st.sampled_from(["csv", "tsv", "jsonl", "jsonl", "txt"]),
    task=st.sampled_from(["causal", "masked", "classification", "seq2seq"]),
)
def test_any_file_gives_examples_or_an_error_that_names_it(content, suffix, task):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"data.{suffix}"
        path.write_bytes(content)
        try:
            dataset = load_corpus(path, TOKENIZER, task=task).examples(16)
        except DataError as error:
            assert path.name in str(error)
        else:
            assert dataset.lengths == [len(example) for example in dataset] and 0 < max(dataset.lengths) <= 16


@seeded
@given(
    turns=st.lists(
        st.tuples(st.sampled_from(["user", "assistant"]), st.text("ab\n []é", max_size=6)), min_size=1, max_size=6
    )
)
def test_a_chat_is_labelled_on_the_answers_and_their_end_markers_alone(turns):
    (record,) = RecordReader([[{"role": role, "content": text} for role, text in turns]])
    expected = [IGNORE]
    for role, text in turns:
        body = TOKENIZER.encode(text + "</s>")
        expected += [IGNORE] * len(f"[{role}]\n") + (body if role == "assistant" else [IGNORE] * len(body)) + [IGNORE]
    assert ChatEncoder(TOKENIZER)(record.messages)[1] == expected


@seeded
@given(
    lengths=st.lists(st.integers(4, 600), min_size=1, max_size=6), share=st.floats(0.01, 0.6), seed=st.integers(0, 9)
)
def test_a_split_shares_no_token_and_loses_none(lengths, share, seed):
    rng = random.Random(0)
    corpus = load_corpus([rng.choices(range(4, 260), k=length) for length in lengths], TOKENIZER)
    train, held_out = (
        [(document, at) for document, start, stop in part.spans.tolist() for at in range(start, stop)]
        for part in corpus.split(share, seed=seed)
    )
    assert len(train) > 1 and len(held_out) > 1
    assert sorted(train + held_out) == [(document, at) for document, n in enumerate(lengths) for at in range(n)]


@st.composite
def examples(draw):
    ids = draw(st.lists(st.integers(0, 3), max_size=8))
    labels = st.lists(st.sampled_from([IGNORE, 0, 1, 2]), min_size=len(ids), max_size=len(ids))
    return Example(ids, draw(st.none() | labels))


@seeded
@given(rows=st.lists(examples(), max_size=5), pad=st.integers(0, 3), limit=st.integers(1, 9), left=st.booleans())
def test_the_mask_picks_out_each_example_and_nothing_else(rows, pad, limit, left):
    batch = DistillationCollator(pad, limit, left)(rows)
    assert batch.lengths == [min(len(row), limit) for row in rows]
    assert (batch.batch_size, batch.max_seq_len) == (len(rows), max(batch.lengths, default=0))
    assert (batch.labels is None) == all(row.labels is None for row in rows)
    for i, row in enumerate(rows):
        real = batch.attention_mask[i].bool()
        assert real.tolist() == sorted(real.tolist(), reverse=not left)
        assert batch.input_ids[i][real].tolist() == row.input_ids[:limit] and (batch.input_ids[i][~real] == pad).all()
        if batch.labels is not None:
            assert batch.labels[i][real].tolist() == (row.labels or [IGNORE] * len(row))[:limit]
            assert (batch.labels[i][~real] == IGNORE).all()


@seeded
@given(rows=st.lists(examples(), max_size=12), seq_len=st.integers(8, 20))
def test_packing_keeps_every_document_and_every_target(rows, seq_len):
    packed = pack_examples(Dataset("rows", rows), seq_len)
    documents = []
    for window in packed:
        assert len(window) <= seq_len
        for token, label, position in zip(window.input_ids, window.labels, window.position_ids, strict=True):
            if position == 0:
                assert label == IGNORE
                documents.append([])
            documents[-1].append(token)
    assert sorted(documents) == sorted(row.input_ids for row in rows if len(row))
    assert sum(window.target_count for window in packed) == sum(row.target_count for row in rows)


@seeded
@given(
    lengths=st.lists(st.integers(1, 50), max_size=130),
    size=st.integers(1, 5),
    seed=st.integers(),
)
def test_an_epoch_holds_every_example_once(lengths, size, seed):
    plan = plan_batches(lengths, size, seed)
    assert sorted(index for batch in plan for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == size for batch in plan[:-1])
