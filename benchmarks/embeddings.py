"""Embedders after `entrenar compress --format onnx`, beside onnxruntime's own int8 of the original.

Quality and speed are measured here with stock transformers and onnxruntime, so that entrenar does not mark its own work.
Both models pool by the mean. A result that is in --work already is used again.
"""

import argparse
import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from harness import hardware, print_table
from onnxruntime.quantization import quantize_dynamic
from runtimes import Runner, entrenar, in_onnxruntime, in_torch, seconds_in_turns, sorted_batches
from scipy.stats import spearmanr
from transformers import AutoModel, AutoTokenizer

ENGLISH, MULTILINGUAL = "all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"
LENGTHS = {ENGLISH: 256, MULTILINGUAL: 128}  # the tokens of a text that each reads
RECIPES = {
    ENGLISH: ["--keep 0.5 --steps 400 --vocabulary-size 23000"],
    MULTILINGUAL: [
        "--keep 0.27 --steps 1500 --vocabulary-size 44000",
        "--keep 0.45 --steps 400 --vocabulary-size 36000",
    ],
}


def scored_pairs(path: Path) -> list[list[str]]:
    "The rows of an STS Benchmark file: two sentences and a score."
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def training_text(train: Path, test: Path, prose: Path) -> list[str]:
    "The sentences of `train` and of `prose`, less any that `test` has."
    banned = {text for row in scored_pairs(test) for text in row[:2]}
    lines = [line.strip() for line in prose.read_text(encoding="utf-8").split("\n") if not line.startswith(" =")]
    sentences = [text for line in lines for text in re.split(r"(?<= [.?!]) ", line) if 20 <= len(text) <= 250]
    found = [*(text for row in scored_pairs(train) for text in row[:2]), *sentences]
    return [text for text in dict.fromkeys(found) if text not in banned]


def squad_texts(path: Path) -> tuple[list[str], list[str], np.ndarray]:
    "The questions and the paragraphs of a SQuAD file, and each question's paragraph."
    paragraphs = [one for article in json.loads(path.read_bytes())["data"] for one in article["paragraphs"]]
    asked = [(qa["question"], number) for number, one in enumerate(paragraphs) for qa in one["qas"]]
    return (
        [text for text, _ in asked],
        [one["context"] for one in paragraphs],
        np.array([number for _, number in asked]),
    )


def embed(run: Runner, tokenizer: Any, texts: list[str], length: int) -> np.ndarray:
    "The unit vector of each text."
    batches, places = sorted_batches(tokenizer, texts, length)
    sums = np.concatenate([(run(batch)[0] * batch["attention_mask"][..., None]).sum(1) for batch in batches])[places]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def ten_nearest(queries: np.ndarray, index: np.ndarray) -> np.ndarray:
    "For each query, the rows of `index` that are nearest, the nearest first."
    return np.argsort(-queries @ index.T, axis=1)[:, :10]


def overlap(ours: np.ndarray, theirs: np.ndarray) -> str:
    "The share of their neighbours that we have."
    return f"{(ours[:, :, None] == theirs[:, None]).any(-1).mean():.1%}"


def contenders(name: str, results: dict[str, Path], work: Path) -> dict[str, tuple[Runner, Any, int]]:
    "How to run each, its tokenizer, and its bytes."
    plain = entrenar(f"export {name} --format onnx --type f32", work / "f32") / "onnx" / "model.onnx"
    quantize_dynamic(plain, theirs := work / "quantize_dynamic.onnx", per_channel=True)
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    files = {"onnxruntime, f32": (plain, tokenizer), "`quantize_dynamic`": (theirs, tokenizer)}
    for flags, folder in results.items():
        files[f"`{flags}`"] = folder / "onnx" / "model.onnx", AutoTokenizer.from_pretrained(folder)
    found = {label: (in_onnxruntime(file), own, file.stat().st_size) for label, (file, own) in files.items()}
    return {"torch": (in_torch(model), tokenizer, 4 * model.num_parameters()), **found}


def measure(models: dict[str, tuple[Runner, Any, int]], length: int, test: Path, squad: Path, rounds: int) -> None:
    "Print a table for one model and its rivals."
    pairs, (questions, paragraphs, answers) = scored_pairs(test), squad_texts(squad)
    sentences, scores = [text for row in pairs for text in row[:2]], [float(row[2]) for row in pairs]
    work = [(run, sorted_batches(tokenizer, sentences, length)[0]) for run, tokenizer, _ in models.values()]
    rows, original = [], None
    for (label, (run, tokenizer, size)), seconds in zip(models.items(), seconds_in_turns(work, rounds), strict=True):
        vectors, asked, index = (embed(run, tokenizer, texts, length) for texts in (sentences, questions, paragraphs))
        found, original = ten_nearest(asked, index), original or (ten_nearest(asked, index), index)
        spearman = 100 * spearmanr((vectors[::2] * vectors[1::2]).sum(1), scores).statistic
        figures = [f"{spearman:.2f}", f"{len(sentences) / seconds:,.0f}", f"{size / 1e6:.1f}"]
        kept = [overlap(found, original[0]), overlap(ten_nearest(asked, original[1]), original[0])]
        rows.append([label, *figures, *kept, f"{(found[:, 0] == answers).mean():.1%}"])
    print_table(
        ["", "Spearman", "Sentences a second", "MB", "10 nearest kept", "In the old index", "Right first"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "prose", "squad", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=1, help="times over the test sentences; 0 only makes the files")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    (text := args.work / "sentences.txt").write_text(
        "\n".join(training_text(args.train, args.test, args.prose)), "utf-8"
    )
    for model in args.models:
        name, work = f"sentence-transformers/{model}", args.work / model
        command = f"compress {name} --data {text} --format onnx"
        results = {flags: entrenar(f"{command} {flags}", work / str(n)) for n, flags in enumerate(RECIPES[model])}
        if args.rounds:
            print(f"\n{name}, on {hardware()}\n")
            measure(contenders(name, results, work), LENGTHS[model], args.test, args.squad, args.rounds)


if __name__ == "__main__":
    main()
