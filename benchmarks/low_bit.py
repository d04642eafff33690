"""Low-bit GGUF files: entrenar's against llama.cpp's own, by their KL from the f16 file in llama.cpp.

python benchmarks/low_bit.py HuggingFaceTB/SmolLM2-135M --calibration wikitext2-valid.txt --text wikitext2-test.txt \
    --theirs IQ4_NL Q4_K_M --sizes 92MB 92MB+64 Q4_K_M --work low-bit

llama-imatrix, llama-quantize and llama-perplexity must be on PATH. What is already in --work is not made again.
"""

import argparse
import json
import random
import re
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from harness import CALIBRATION_WINDOWS, WINDOW, hardware, made, print_table
from llama_cpp import run, run_until
from transformers import AutoTokenizer

CHUNKS, KL = 12, r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)"


def write_calibration(model: str, source: Path, work: Path) -> None:
    "Shuffled windows of `source`: those that both sides calibrate on, and one more for entrenar's report."
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(source.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    starts = random.Random(0).sample(range(0, len(ids) - WINDOW, WINDOW), CALIBRATION_WINDOWS + 1)
    *windows, spare = (tokenizer.decode(ids[start : start + WINDOW]) for start in starts)
    (work / "calibration.txt").write_text("".join(windows), encoding="utf-8")
    (work / "spare.txt").write_text(spare, encoding="utf-8")


def divergence(file: Path, logits: Path, flags: list[Any]) -> str:
    "The mean KL of `file` from the stored `logits`, and its standard error."
    record = file.with_suffix(f".{logits.stem}-{'-ub' in flags}.txt")
    if not (record.exists() and (found := re.search(KL, record.read_text("utf-8")))):
        scoring = ["-m", file, "--kl-divergence-base", logits, "--kl-divergence", *flags]
        found = run_until(KL, "llama-perplexity", *scoring, tries=5)
        record.write_text(found.string, encoding="utf-8")
    return f"{float(found[1]):.4f} ± {float(found[2]):.4f}"


def write_chats(source: Path, file: Path) -> None:
    "GSM8K's questions and worked answers, as one text."
    rows = map(json.loads, source.read_text(encoding="utf-8").splitlines()[:200])
    file.write_text(
        "".join(f"User: {row['question']}\nAssistant: {row['answer']}\n\n" for row in rows), encoding="utf-8"
    )


def ours(model: str, name: str, sizes: dict[str, int], source: Path, file: Path) -> None:
    "With a time, it reads all of `source`."
    from entrenar import export
    from entrenar.formats.gguf_file import GGUF

    size, steps, duration, plain = re.fullmatch(r"([^+@]+?)(?:\+(\d+))?(?:@(\w+))?(-plain)?", name).groups()
    options = {"time": duration} if duration else {"steps": int(steps or 0), "batch_size": 1}
    options |= {"size": sizes.get(size, size), "eval_data": file.with_name("spare.txt"), "overwrite": True}
    with patch.object(GGUF, "mixes", tuple(name for name in GGUF.mixes if not (plain and name.startswith("iq")))):
        report = export(model, source if duration else file.with_name("calibration.txt"), file, **options).report
    file.with_suffix(".report.json").write_text(json.dumps(report))


def main() -> None:
    from entrenar import export
    from entrenar.formats.gguf_runtime import token_seconds

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to draw calibration windows from")
    parser.add_argument("--text", type=Path, required=True, help="the text to score")
    parser.add_argument("--chats", type=Path, help="GSM8K's test file, to score as text of another kind")
    names = "entrenar's files: a size such as 92MB, or one of --theirs for its size. After it, +N trains for N steps "
    names += "of one window, @20m is a time, and -plain leaves the codebook types out"
    parser.add_argument("--sizes", nargs="*", default=[], help=names)
    parser.add_argument("--theirs", nargs="*", default=[], help="llama.cpp's files: TYPE, or TYPE:EMBEDDING_TYPE")
    parser.add_argument("--files", nargs="*", default=[], type=Path, help="other programs' files, to score")
    parser.add_argument("--rounded", action="store_true", help="also score with -ub 16, which rounds the activations")
    parser.add_argument("--speed", action="store_true", help="also time each file; the machine should be idle")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    args = parser.parse_args()

    (work := args.work).mkdir(parents=True, exist_ok=True)
    full, matrix, text = (work / name for name in ("f16.gguf", "imatrix.gguf", "calibration.txt"))
    flags = ["-c", WINDOW, "-b", WINDOW, "-t", (threads := torch.get_num_threads())]
    made(text, partial(write_calibration, args.model, args.calibration, work))
    made(full, partial(export, args.model, out=full, type="f16", overwrite=True, evaluate=False))
    if args.chats:
        write_chats(args.chats, work / "chats.txt")
    ways = {}
    for name, source in {"text": args.text, **({"chats": work / "chats.txt"} if args.chats else {})}.items():
        scoring = [
            "-m",
            full,
            "-f",
            source,
            "--chunks",
            CHUNKS,
            "--kl-divergence-base",
            logits := work / f"{name}-logits.bin",
        ]
        made(logits, partial(run, "llama-perplexity", *scoring, *flags))
        ways[f"KL on {name}"] = logits, flags
        ways |= {f"KL on {name}, -ub 16": (logits, [*flags, "-ub", 16])} if args.rounded else {}

    files = []
    for name in args.theirs:
        kind, _, embedding = name.partition(":")
        gathering = ["-m", full, "-f", text, "-o", matrix, "--process-output", "--no-ppl"]
        shared = made(matrix, partial(run, "llama-imatrix", *gathering, *flags))
        file, choice = work / f"{kind}-{embedding}.gguf", ["--token-embedding-type", embedding] if embedding else []
        own = made(file, partial(run, "llama-quantize", "--imatrix", matrix, *choice, full, file, kind, threads))
        files.append((f"llama.cpp {name}", file, shared["processor"] + own["processor"]))
    theirs = {name: file.stat().st_size for name, (_, file, _) in zip(args.theirs, files, strict=True)}
    for name in args.sizes:
        seconds = made(
            file := work / f"entrenar-{name}.gguf", partial(ours, args.model, name, theirs, args.calibration, file)
        )
        files.append((f"entrenar {name}", file, seconds["processor"]))
    files += [(file.name, file, 0) for file in args.files]

    rows = [
        [name, f"{file.stat().st_size / 1e6:.2f}", *(divergence(file, *way) for way in ways.values()), round(seconds)]
        for name, file, seconds in files
    ]
    for row, (_, file, _) in zip(rows, files, strict=True) if args.speed else ():
        row.append(round(1 / token_seconds([file], torch.device("cpu"))[0]))
    print(hardware())
    print_table(["File", "MB", *ways, "Processor seconds", *["Tokens a second"] * args.speed], rows)


if __name__ == "__main__":
    main()
