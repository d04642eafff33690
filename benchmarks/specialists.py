"""Small models for one job, each beside its teacher, in its own runtime.

python benchmarks/specialists.py classifier --data FOLDER --work specialists

FOLDER has sst2-train.tsv, sst2-dev.tsv, stsb-train.csv, stsb-test.csv and xquad-en.json. `static` needs
model2vec[distill]. What is already in --work is not made again.
"""

import argparse
import csv
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from harness import hardware, made, print_table
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, pipeline

import entrenar

MINILM, LABELS = "sentence-transformers/all-MiniLM-L6-v2", ["negative", "positive"]
BART, DISTILBERT = "facebook/bart-large-mnli", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def timed(function: Callable[[list[str]], Any], texts: list[str]) -> tuple[Any, float]:
    "What `function` makes of `texts`, and the texts for each second of the processor."
    function(texts[:8])
    began = time.process_time()
    return function(texts), float(f"{len(texts) / (time.process_time() - began):.3g}")


def in_onnx(folder: Path) -> Callable[[list[str]], np.ndarray]:
    "The first output of the graph, in int8 if it has that, for batches of texts of like length."
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(max(folder.rglob("*.onnx"))), options)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def run(texts: list[str]) -> np.ndarray:
        order, found = np.argsort([len(text) for text in texts]), []
        for part in np.array_split(order, -(-len(texts) // 16)):
            batch = tokenizer([texts[at] for at in part], padding=True, truncation=True, max_length=256)
            output = session.run(None, {one.name: np.array(batch[one.name]) for one in session.get_inputs()})[0]
            found.append(output if output.ndim == 2 else (output * np.array(batch.attention_mask)[..., None]).sum(1))
        return np.concatenate(found)[order.argsort()]

    return run


def sst2(args: argparse.Namespace, split: str) -> tuple[list[str], np.ndarray]:
    rows = [line.split("\t") for line in (args.data / f"sst2-{split}.tsv").read_text("utf-8").splitlines()]
    return [text for text, _ in rows], np.array([int(label) for _, label in rows])


def classifier(args: argparse.Namespace, is_zero_shot: bool = False) -> None:
    "Sentences with no labels, 2,000 for the zero-shot model, and the defaults. The accuracy is on sst2-dev.tsv."
    teacher = BART if is_zero_shot else DISTILBERT
    folder, options = args.work / args.job, {"labels": LABELS} if is_zero_shot else {"student": MINILM}
    unlabelled = sst2(args, "train")[0][: 2000 if is_zero_shot else None]
    distill = partial(entrenar.distill, teacher, unlabelled, folder, format="onnx", cache=args.cache, **options)
    seconds, (texts, labels) = made(folder, distill)["processor"], sst2(args, "dev")
    order = np.argsort([len(text) for text in texts])
    texts, labels = [texts[at] for at in order], labels[order]

    def ask_teacher() -> None:
        stock = pipeline("zero-shot-classification" if is_zero_shot else "text-classification", teacher, batch_size=16)
        answers, speed = timed(partial(stock, candidate_labels=LABELS) if is_zero_shot else stock, texts)
        chosen = [LABELS.index(one["labels"][0] if is_zero_shot else one["label"].lower()) for one in answers]
        record.write_text(json.dumps([chosen, speed]))

    made(record := args.work / f"{args.job}-teacher.json", ask_teacher)
    theirs, speed = json.loads(record.read_text())
    logits, our_speed = timed(in_onnx(folder), texts)
    rows = [[teacher, f"{(theirs == labels).mean():.1%}", speed, ""]]
    rows.append(["the student", f"{(logits.argmax(1) == labels).mean():.1%}", our_speed, round(seconds)])
    print_table(["Model", "Accuracy", "Texts a second", "CPU seconds"], rows)


def xquad(args: argparse.Namespace) -> tuple[list[str], list[tuple[str, int]]]:
    "The paragraphs, and every second question with its paragraph's number."
    articles = json.loads((args.data / "xquad-en.json").read_text("utf-8"))["data"]
    found = [paragraph for article in articles for paragraph in article["paragraphs"]]
    questions = [(one["question"], number) for number, paragraph in enumerate(found) for one in paragraph["qas"]]
    return [paragraph["context"] for paragraph in found], questions[::2]


def stsb(args: argparse.Namespace, split: str) -> list[list[str]]:
    with (args.data / f"stsb-{split}.csv").open(encoding="utf-8", newline="") as file:
        return [list(column) for column in zip(*csv.reader(file), strict=True)]


def embedder_table(args: argparse.Namespace, models: dict[str, tuple[Callable[[list[str]], Any], float]]) -> None:
    (paragraphs, questions), (first, second, scores), rows = xquad(args), stsb(args, "test"), []
    for name, (embed, seconds) in models.items():
        (index, long), (left, short) = timed(embed, paragraphs), timed(embed, first)
        index, asked, left, right = (
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            for vectors in (index, embed([text for text, _ in questions]), left, embed(second))
        )
        is_first = (asked @ index.T).argmax(1) == [number for _, number in questions]
        spearman = spearmanr((left * right).sum(1), list(map(float, scores))).statistic
        rows.append([name, f"{is_first.mean():.1%}", f"{spearman:.3f}", long, short, round(seconds)])
    print_table(["Model", "Right first", "STS-B", "Paragraphs a second", "Sentences a second", "CPU seconds"], rows)


def retrieval(args: argparse.Namespace) -> None:
    "Three times as fast, given the paragraphs and no question."
    original, folder, paragraphs = args.work / "f32", args.work / "retrieval", xquad(args)[0]
    made(original, partial(entrenar.export, MINILM, out=original, format="onnx", type="f32", evaluate=False))
    took = made(folder, partial(entrenar.compress, MINILM, paragraphs, folder, speedup=3, format="onnx"))
    embedder_table(args, {"f32": (in_onnx(original), 0), "--speedup 3": (in_onnx(folder), took["processor"])})


def static(args: argparse.Namespace) -> None:
    "Tables as wide as the original's vectors. Ours, in f16, reads XQuAD's paragraphs and STS-B's training sentences."
    from model2vec.distill import distill

    texts = xquad(args)[0] + sorted({text for column in stsb(args, "train")[:2] for text in column})
    makers = {
        "model2vec": lambda out: distill(MINILM, pca_dims=384).save_pretrained(out),
        "entrenar": partial(entrenar.compress, MINILM, texts, static=True, type="f16"),
    }
    models = {"the original": (SentenceTransformer(MINILM).encode, 0.0)}
    for name, make in makers.items():
        seconds = made(args.work / name, partial(make, args.work / name))["processor"]
        models[name] = partial(SentenceTransformer(str(args.work / name)).float().encode, batch_size=256), seconds
    embedder_table(args, models)


if __name__ == "__main__":
    jobs = {"classifier": classifier, "zero-shot": partial(classifier, is_zero_shot=True)}
    jobs |= {"retrieval": retrieval, "static": static}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cache", help="a folder for the teacher's outputs, which a later run need not wait for")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    print(hardware())
    jobs[args.job](args)
