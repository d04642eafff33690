"""A tagger, a reranker, a question answerer, an image classifier and flan-t5, each through `entrenar compress`.

Quality is that of each run's report. Each result is then loaded by its stock class, shown one input, and timed.
A result that is in --work already is used again.
"""

import argparse
import json
import random
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from harness import hardware, print_table
from PIL import Image
from runtimes import Inputs, entrenar, in_onnxruntime, in_torch, seconds_in_turns
from sentence_transformers import CrossEncoder

QUESTION, PASSAGE = "Who built the bridge?", "The bridge at Porto was built by Gustave Eiffel's company in 1877."


@dataclass
class Case:
    "One model, its data, and how to use it without entrenar."

    name: str
    auto_class: Any
    flags: str
    train: Path
    test: Path
    inputs: Callable[[str], list[Inputs]]  # batches to time, for the model in a folder
    answer: Callable[[str], Any]  # what the model in a folder says of one input
    generates: bool = False


def written(file: Path, lines: Iterable[str]) -> Path:
    file.write_text("\n".join(lines), "utf-8")
    return file


def batches(size: int, *columns: list[str]) -> Callable[[str], list[Inputs]]:
    "Four batches of texts or pairs, in order of length."
    rows = sorted(
        random.Random(0).sample(list(zip(*columns, strict=True)), 4 * size), key=lambda row: len("".join(row))
    )
    groups = [list(map(list, zip(*rows[start : start + size], strict=True))) for start in range(0, len(rows), size)]

    def tokenized(folder: str) -> list[Inputs]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return [dict(tokenizer(*group, padding=True, truncation=True, return_tensors="np")) for group in groups]

    return tokenized


def squad(args: argparse.Namespace, held_out: int) -> tuple[list[dict], list[dict]]:
    "The questions on all but the last `held_out` articles, and those on the last."
    articles = json.loads(args.squad.read_bytes())["data"]
    train, test = (
        [{"context": p["context"], **qa} for article in part for p in article["paragraphs"] for qa in p["qas"]]
        for part in (articles[:-held_out], articles[-held_out:])
    )
    return train, test


def tagger(args: argparse.Namespace) -> Case:
    sentences = re.split(r"\n\s*\n", args.conll.read_text("utf-8").strip())
    texts = [" ".join(line.split("\t")[0] for line in sentence.split("\n")) for sentence in sentences]
    questions = [row["question"] for row in squad(args, 6)[0]]  # tweets alone have few entities

    def answer(folder: str) -> Any:
        found = transformers.pipeline("token-classification", folder, aggregation_strategy="first")(PASSAGE)
        return [(one["word"], one["entity_group"]) for one in found]

    train = written(args.work / "untagged.txt", [*texts[:-400], *questions])
    test = written(args.work / "tagged.conll", (sentence + "\n" for sentence in sentences[-400:]))
    flags, timed = "--keep 0.6 --steps 100 --lr 5e-5 --calibration-samples 48", batches(32, texts[-400:])
    return Case("dslim/bert-base-NER", transformers.AutoModelForTokenClassification, flags, train, test, timed, answer)


def reranker(args: argparse.Namespace) -> Case:
    train, test = squad(args, 6)
    files = [
        written(args.work / name, (json.dumps({"query": row["question"], "positive": row["context"]}) for row in rows))
        for name, rows in (("queries-train.jsonl", train), ("queries-test.jsonl", test[::2]))
    ]

    def answer(folder: str) -> Any:
        return CrossEncoder(folder).predict([(QUESTION, PASSAGE), (QUESTION, "Bridge is a card game.")]).round(1)

    name, kind = "cross-encoder/ms-marco-MiniLM-L6-v2", transformers.AutoModelForSequenceClassification
    timed = batches(8, [row["question"] for row in test], [row["context"] for row in test])
    return Case(name, kind, "--keep 0.6 --steps 60 --max-windows 1000", *files, timed, answer)


def answerer(args: argparse.Namespace) -> Case:
    train, test = squad(args, 6)
    unanswered = (json.dumps({key: row[key] for key in ("question", "context")}) for row in train)
    files = (
        written(args.work / "questions.jsonl", unanswered),
        written(args.work / "answers.jsonl", map(json.dumps, test)),
    )
    kind = transformers.AutoModelForQuestionAnswering

    def answer(folder: str) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        output = kind.from_pretrained(folder)(**(inputs := tokenizer(QUESTION, PASSAGE, return_tensors="pt")))
        return tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1])

    timed = batches(8, [row["question"] for row in test], [row["context"] for row in test])
    flags = "--keep 0.7 --steps 40 --lr 3e-5 --calibration-samples 64 --max-windows 1000"
    return Case("distilbert/distilbert-base-cased-distilled-squad", kind, flags, *files, timed, answer)


def image_classifier(args: argparse.Namespace) -> Case:
    files = sorted(args.test_images.iterdir())[:8]

    def timed(folder: str) -> list[Inputs]:
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        images = [Image.open(file).convert("RGB") for file in files]
        return [dict(processor(images[start : start + 2], return_tensors="np")) for start in range(0, len(images), 2)]

    def answer(folder: str) -> Any:
        classify = transformers.pipeline("image-classification", folder, top_k=1)
        return {file.stem: classify(str(file))[0]["label"].split(",")[0] for file in files[::2]}

    name, kind = "google/vit-base-patch16-224", transformers.AutoModelForImageClassification
    flags = "--keep 0.85 --shrink neurons --steps 0 --calibration-samples 96"
    return Case(name, kind, flags, args.images, args.test_images, timed, answer)


def generator(args: argparse.Namespace) -> Case:
    def short(row: dict) -> dict[str, str]:
        wanted, sentences = row["answers"][0]["text"], re.split(r"(?<=\.) (?=[A-Z])", row["context"])
        context = next((sentence for sentence in sentences if wanted in sentence), row["context"])
        return {"prompt": f"{context} Question: {row['question']}", "completion": wanted}

    train, test = (list(map(short, rows)) for rows in squad(args, 6))
    unanswered = (json.dumps({"prompt": row["prompt"]}) for row in train)
    files = (
        written(args.work / "prompts.jsonl", unanswered),
        written(args.work / "outputs.jsonl", map(json.dumps, test)),
    )
    kind = transformers.AutoModelForSeq2SeqLM

    def answer(folder: str) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer([f"{PASSAGE} Question: {QUESTION}", "Translate to German: It is raining."], padding=True)
        ids = kind.from_pretrained(folder).generate(**inputs.convert_to_tensors("pt"), max_new_tokens=16)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    flags = "--keep 0.65 --steps 120 --batch-size 8 --calibration-samples 48 --max-new-tokens 16"
    return Case("google/flan-t5-small", kind, flags, *files, batches(8, [row["prompt"] for row in test]), answer, True)


CASES = {make.__name__: make for make in (tagger, reranker, answerer, image_classifier, generator)}


def compress(case: Case, work: Path) -> dict[str, Path]:
    "The result as a folder; and as ONNX, from the same pruning and training."
    command = f"compress {case.name} --data {case.train} --eval-data {case.test} {case.flags} --keep-intermediate"
    results = {"compressed, torch": entrenar(command, work / "folder")}
    if not case.generates:
        if not (work / "onnx").exists():
            shutil.copytree(work / "folder", work / "onnx")
        results["compressed, ONNX int8"] = entrenar(f"{command} --format onnx", work / "onnx", "--resume")
    return results


def runner(case: Case, folder: str) -> Callable[[Inputs], Any]:
    if (file := Path(folder, "onnx", "model.onnx")).exists():
        return in_onnxruntime(file)
    model = case.auto_class.from_pretrained(folder)
    if not case.generates:
        return in_torch(model)
    return lambda inputs: model.generate(
        **transformers.BatchEncoding(inputs, tensor_type="pt"), min_new_tokens=8, max_new_tokens=8
    )


def show(case: Case, results: dict[str, Path], rounds: int) -> None:
    "Print the table of one model, and what it says."
    reports = [json.loads((folder / "report.json").read_bytes()) for folder in results.values()]
    figures = [reports[0]["before"], *(report["after"] for report in reports)]
    folders = [case.name, *map(str, results.values())]
    seconds = seconds_in_turns([(runner(case, folder), case.inputs(folder)) for folder in folders], rounds)
    keys = [key for key in figures[1] if not key.endswith(("parameters", "bytes", "_ms", "_second", "sample"))]
    rows = [
        [
            label,
            f"{seconds[0] / taken:.2f}",
            f"{one['bytes'] / 1e6:.0f}",
            *(f"{one[k]:.3f}" if k in one else "" for k in keys),
        ]
        for label, taken, one in zip(["original, torch", *results], seconds, figures, strict=True)
    ]
    print(f"\n{case.name} {case.flags}, on {hardware()}\n{reports[0]['pruning']['details']['choice']}\n")
    print_table(["", "Speed", "MB", *keys], rows)
    print(*(case.answer(folder) for folder in folders[:2]), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("conll", "squad", "images", "test-images", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="times over the timed batches; 0 only makes the files")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        results = compress(case := CASES[name](args), args.work / name)
        if args.rounds:
            show(case, results, args.rounds)


if __name__ == "__main__":
    main()
