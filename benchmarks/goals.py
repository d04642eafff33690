"""Six goals on three models: is each one met, when it is checked without entrenar?

    python benchmarks/goals.py --data FOLDER --work goals

FOLDER holds stsb-train.csv, stsb-test.csv, wikitext2-valid.txt, sst2-train.tsv and sst2-dev.tsv. llama.cpp's programs must
be on PATH. Run it alone, since --time is by the clock. What is already in --work is not made again.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

import numpy as np
import torch
from chats import PROMPTS, is_broken
from embeddings import embed, scored_pairs, training_text
from harness import hardware, print_table
from llama_cpp import run
from low_bit import made
from onnxruntime.quantization import quantize_dynamic
from runtimes import Runner, entrenar, in_onnxruntime, in_torch, seconds_in_turns, sorted_batches
from scipy.stats import spearmanr
from served_gguf import greedy_answers, log_probabilities
from transformers import AutoModelForSequenceClassification, AutoTokenizer

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
THEIRS = ["IQ4_NL:q5_1", "Q3_K_M:q5_1"]  # llama.cpp's types that come nearest to 85 MB, each with its embedding's


def is_met(run: Path) -> bool:
    return json.loads((run / "report.json").read_bytes()).get("goal", {}).get("met", True)


def pursued(model: str, flags: str, out: Path, data: Path | None = None) -> tuple[Path, list[str]]:
    "The result of a goal, and its flags with the seconds that the whole command took."
    command = f"compress {model} {flags}" + (f" --data {data}" if data else "")

    def make() -> None:
        try:
            entrenar(command, out)
        except CalledProcessError:
            if is_met(out):  # a goal that is missed still leaves a model; any other failure leaves none
                raise

    seconds = made(out, make)["clock"]
    return out, [f"`{flags}`" + ", missed" * (not is_met(out)), f"{seconds:.0f}"]


def megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:.2f}"


def chat(data: Path, work: Path) -> None:
    goals = {"85": "--size 85MB --format gguf --time 5m", "70": "--size 70MB --format gguf --time 15m"}
    results = [pursued(CHAT, flags, work / name) for name, flags in goals.items()]
    tokenizer, full, text, matrix = (
        AutoTokenizer.from_pretrained(CHAT),
        work / "f16.gguf",
        work / "chats.txt",
        work / "imatrix.gguf",
    )
    made(full, partial(entrenar_file, f"export {CHAT} --type f16", full))
    chats = [json.loads(line)["messages"] for line in (work / "85" / "written.jsonl").read_text("utf-8").splitlines()]
    text.write_text(
        "".join(tokenizer.apply_chat_template(chats, tokenize=False)), "utf-8"
    )  # so both sides see the same
    gathering = ["-m", full, "-f", text, "-o", matrix, "--process-output", "--parse-special", "--no-ppl"]
    made(matrix, partial(run, "llama-imatrix", *gathering, "-t", (threads := torch.get_num_threads())))
    files = [(folder / "model.gguf", row) for folder, row in results]
    for kind, embedding in (name.split(":") for name in THEIRS):
        flags = [
            "--imatrix",
            matrix,
            "--token-embedding-type",
            embedding,
            full,
            file := work / f"{kind}.gguf",
            kind,
            threads,
        ]
        made(file, partial(run, "llama-quantize", *flags))
        files.append((file, [f"llama.cpp {kind}, embedding {embedding}", ""]))
    expected, rows = log_probabilities(full, pairs := greedy_answers(full, tokenizer)), []
    for file, row in [(full, ["f16", ""]), *files]:
        kl = 0 if file == full else (expected.exp() * (expected - log_probabilities(file, pairs))).sum(1).mean()
        own = pairs if file == full else greedy_answers(file, tokenizer) if row[1] else []
        texts = [tokenizer.decode(answer, skip_special_tokens=True) for _, answer in own]
        print(row[0], *(f"> {prompt}\n{text!r}" for prompt, text in zip(PROMPTS[:8], texts, strict=False)), sep="\n")
        rows.append([*row, megabytes(file), f"{kl:.4f}", sum(map(is_broken, texts)) if texts else ""])
    print_table([CHAT, "Seconds", "MB", "KL on chats", f"Of {len(PROMPTS)} answers, loop or are empty"], rows)


def entrenar_file(command: str, file: Path) -> None:
    run("entrenar", *command.split(), "--out", file, "--overwrite")


def with_baselines(model: str, results: list[tuple[Path, list[str]]], work: Path) -> list[tuple[Path, list[str]]]:
    "The ONNX files of the original, of onnxruntime's own int8, and of `results`."
    plain = entrenar(f"export {model} --format onnx --type f32", work / "f32") / "onnx" / "model.onnx"
    made(theirs := work / "dynamic.onnx", partial(quantize_dynamic, plain, theirs, per_channel=True))
    ours = [(folder / "onnx" / "model.onnx", row) for folder, row in results]
    return [(plain, ["f32", ""]), (theirs, ["`quantize_dynamic`", ""]), *ours]


def embedder(data: Path, work: Path) -> None:
    sentences = training_text(data / "stsb-train.csv", data / "stsb-test.csv", data / "wikitext2-valid.txt")
    (text := work / "sentences.txt").write_text("\n".join(sentences), "utf-8")
    goals = {"fast": "--speedup 4 --format onnx --time 8m", "small": "--size 28MB --format onnx --time 4m"}
    files = with_baselines(
        EMBEDDER, [pursued(EMBEDDER, flags, work / name, text) for name, flags in goals.items()], work
    )
    pairs, tokenizer = scored_pairs(data / "stsb-test.csv"), AutoTokenizer.from_pretrained(EMBEDDER)
    texts, runners, rows = [one for row in pairs for one in row[:2]], [in_onnxruntime(file) for file, _ in files], []
    seconds = seconds_in_turns([(one, sorted_batches(tokenizer, texts[::4], 128)[0]) for one in runners], 1)
    for (file, row), runner, own in zip(files, runners, seconds, strict=True):
        vectors = embed(runner, tokenizer, texts, 128)
        spearman = spearmanr((vectors[::2] * vectors[1::2]).sum(1), [float(one[2]) for one in pairs]).statistic
        rows.append([*row, megabytes(file), f"{seconds[0] / own:.2f}", f"{100 * spearman:.2f}"])
    print_table([EMBEDDER, "Seconds", "MB", "Speed-up", "Spearman"], rows)


def reviews(data: Path) -> tuple[list, np.ndarray]:
    "The batches of the development set, and their labels."
    texts, labels = zip(
        *(line.split("\t") for line in (data / "sst2-dev.tsv").read_text("utf-8").splitlines()), strict=True
    )
    batches, places = sorted_batches(AutoTokenizer.from_pretrained(CLASSIFIER), texts, 128)
    return batches, np.array(labels, int)[np.argsort(places)]


def logits_of(runner: Runner, batches: list) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([runner(batch)[0] for batch in batches]))


def classifier(data: Path, work: Path) -> None:
    result = pursued(CLASSIFIER, "--max-loss 1% --format onnx --time 10m", work / "least", data / "sst2-train.tsv")
    files, (batches, labels), rows = with_baselines(CLASSIFIER, [result], work), reviews(data), []
    runners = [in_onnxruntime(file) for file, _ in files]
    seconds = seconds_in_turns([(one, batches[::2]) for one in runners], 1)
    for (file, row), runner, own in zip(files, runners, seconds, strict=True):
        accuracy = (logits_of(runner, batches).argmax(1).numpy() == labels).mean()
        rows.append([*row, megabytes(file), f"{seconds[0] / own:.2f}", f"{accuracy:.2%}"])
    print_table([CLASSIFIER, "Seconds", "MB", "Speed-up", "Accuracy"], rows)


def grid(data: Path, work: Path) -> None:
    "The search against fixed recipes of the same size. None is trained, so that only the choice differs."
    shared, train = "--steps 0 --calibration-samples 64 --max-windows 64", data / "sst2-train.tsv"
    recipes = [
        "--size 68MB",
        "--keep 0.87 --bits 4 --shrink neurons --dtype bfloat16",
        "--keep 0.84 --bits 4 --shrink blocks --dtype bfloat16",
        "--keep 0.44 --bits 8 --shrink neurons --dtype bfloat16",
        "--keep 0.22 --dtype bfloat16",
    ]
    (batches, labels), rows = reviews(data), []
    load = partial(AutoModelForSequenceClassification.from_pretrained, dtype=torch.float32)
    expected = logits_of(in_torch(load(CLASSIFIER)), batches).log_softmax(1)
    for number, flags in enumerate(recipes):
        folder, (_, seconds) = pursued(CLASSIFIER, f"{flags} {shared}", work / str(number), train)
        found = logits_of(in_torch(load(folder)), batches).log_softmax(1)
        kl, accuracy = (expected.exp() * (expected - found)).sum(1).mean(), (found.argmax(1).numpy() == labels).mean()
        rows.append([f"`{flags}`", seconds, megabytes(folder / "model.safetensors"), f"{kl:.4f}", f"{accuracy:.2%}"])
    print_table([f"With `{shared}`", "Seconds", "MB", "KL", "Accuracy"], rows)


def main() -> None:
    parts = {one.__name__: one for one in (chat, embedder, classifier, grid)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    print(hardware())
    for name in args.only:
        (args.work / name).mkdir(parents=True, exist_ok=True)
        parts[name](args.data, args.work / name)


if __name__ == "__main__":
    main()
