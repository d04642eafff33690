"""Time and peak memory of reading each kind of data, against the tokenizer's own speed on the same words.

    python benchmarks/data.py TEXT_FILE

The text's sentences are laid out in each format, and repeated to each size.
"""

import argparse
import csv
import gzip
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

from harness import hardware, peak_bytes, print_table, reset_peak

from entrenar.data.corpus import load_corpus
from entrenar.models.loading import load_tokenizer

CHAT_MODEL, ENCODER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
Groups = list[list[str]]  # four sentences each


def json_lines(rows: Iterator[dict]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(header: list[str], rows: Iterator[list]) -> str:
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    return text.getvalue()


def chat(sentences: list[str]) -> dict:
    roles = cycle(("user", "assistant"))
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, sentences, strict=False)]}


def texts(groups: Groups) -> Iterator[dict]:
    return ({"text": " ".join(group)} for group in groups)


def sentences_of(groups: Groups) -> Iterator[str]:
    return (sentence for group in groups for sentence in group)


def conll(sentence: str) -> str:
    return "".join(f"{word}\t{'B-PER' if word.istitle() else 'O'}\n" for word in sentence.split()) + "\n"


def question(group: list[str]) -> dict:
    return {"question": group[0], "context": " ".join(group[1:]), "answer": group[2].split()[0]}


# The file's name: its task, and its content.
CASES: dict[str, tuple[str, Callable[[Groups], str]]] = {
    "text.txt": ("causal", lambda groups: "\n".join(map(" ".join, groups))),
    "texts.jsonl": ("causal", lambda groups: json_lines(texts(groups))),
    "texts.jsonl.gz": ("causal", lambda groups: json_lines(texts(groups))),
    "texts.json": ("causal", lambda groups: json.dumps(list(texts(groups)))),
    "texts.parquet": ("causal", lambda groups: json_lines(texts(groups))),
    "prompts.jsonl": (
        "causal",
        lambda groups: json_lines({"prompt": group[0], "completion": " ".join(group[1:])} for group in groups),
    ),
    "chats.jsonl": ("causal", lambda groups: json_lines(map(chat, groups))),
    "labelled.csv": ("classification", lambda groups: table(["text", "label"], ([s, 1] for s in sentences_of(groups)))),
    "pairs.csv": (
        "classification",
        lambda groups: table(["premise", "hypothesis", "label"], ([*g[i : i + 2], 1] for g in groups for i in (0, 2))),
    ),
    "tagged.conll": ("tagging", lambda groups: "".join(map(conll, sentences_of(groups)))),
    "questions.jsonl": ("question-answering", lambda groups: json_lines(map(question, groups))),
}


def grouped(sentences: list[str], megabytes: float) -> Groups:
    "The sentences, over and over, until they have the size asked for."
    groups, size, supply = [], 0, cycle(sentences)
    while size < megabytes * 1e6:
        groups.append([next(supply) for _ in range(4)])
        size += sum(map(len, groups[-1]))
    return groups


def write(path: Path, content: str) -> None:
    if path.suffix == ".parquet":
        import pyarrow.json
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.json.read_json(io.BytesIO(content.encode())), path)
    else:
        path.write_bytes(gzip.compress(content.encode(), 1) if path.suffix == ".gz" else content.encode())


def floor(groups: Groups, model: str) -> float:
    "The CPU seconds that the tokenizer takes for these words, in batches."
    tokenizer, paragraphs = load_tokenizer(model), list(map(" ".join, groups))
    start = time.process_time()
    for at in range(0, len(paragraphs), 256):
        tokenizer(paragraphs[at : at + 256], add_special_tokens=False, return_attention_mask=False, verbose=False)
    return time.process_time() - start


def measure(path: Path, task: str, model: str) -> tuple[int, float, int]:
    "Tokens, CPU seconds and extra peak bytes."
    tokenizer, labels = load_tokenizer(model), ["O", "B-PER", "I-PER"] if task == "tagging" else None
    before, start = reset_peak(), time.process_time()
    corpus = load_corpus(path, tokenizer, task=task, label_names=labels)
    return corpus.tokens, time.process_time() - start, peak_bytes() - before


def forked(function: Callable[..., Any], *args: Any) -> Any:
    "Call it in a process of its own, so that its memory and the tokenizer's cache are its own."
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[0.5, 5], help="of words, whatever the format")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cpu", choices=["cpu"], help="tokenizers run on the CPU")
    args = parser.parse_args()

    parts = re.split(r"(?<=\.)\s+|\n", args.text.read_text(encoding="utf-8"))
    sentences, rows = [part.strip() for part in parts if len(part.split()) > 4], []
    for size in args.megabytes:
        groups = grouped(sentences, size)
        floors = {model: forked(floor, groups, model) for model in (CHAT_MODEL, ENCODER)}
        for name in args.only:
            task, content = CASES[name]
            model = CHAT_MODEL if task == "causal" else ENCODER
            with tempfile.TemporaryDirectory() as folder:
                forked(write, path := Path(folder) / name, content(groups))
                tokens, seconds, extra = forked(measure, path, task, model)
            figures = f"{tokens:,}", f"{seconds:.2f}", f"{seconds / floors[model]:.2f}", f"{extra / 1e6:,.0f} MB"
            rows.append([name, f"{size:g}", *figures])
    print(f"{hardware(args.device)}.\n")
    header = ["File", "MB of words", "Tokens", "CPU seconds", "Times the tokenizer's", "Extra peak memory"]
    print_table(header, sorted(rows, key=lambda row: args.only.index(row[0])))


if __name__ == "__main__":
    main()
