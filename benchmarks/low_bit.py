"""Low-bit GGUF files: entrenar's against llama.cpp's own, by their KL from the f16 file in llama.cpp.

python benchmarks/low_bit.py HuggingFaceTB/SmolLM2-135M --calibration wikitext2-valid.txt --text wikitext2-test.txt \
    --theirs IQ4_NL Q4_K_M --sizes 92MB 92MB+64 Q4_K_M --work low-bit

llama-imatrix, llama-quantize and llama-perplexity must be on PATH. What is already in --work is not made again.
"""

import argparse
import json
import os
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import CALIBRATION_WINDOWS, WINDOW, hardware, print_table
from llama_cpp import run, run_until
from transformers import AutoTokenizer

CHUNKS = 12


def write_calibration(model: str, source: Path, work: Path) -> None:
    "Shuffled windows of `source`: those that both sides calibrate on, and one more for entrenar's report."
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(source.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    starts = random.Random(0).sample(range(0, len(ids) - WINDOW, WINDOW), CALIBRATION_WINDOWS + 1)
    *windows, spare = (tokenizer.decode(ids[start : start + WINDOW]) for start in starts)
    (work / "calibration.txt").write_text("".join(windows), encoding="utf-8")
    (work / "spare.txt").write_text(spare, encoding="utf-8")


def made(file: Path, make: Callable[[], Any]) -> dict[str, float]:
    "The seconds that `make` took to write `file`, now or in an earlier run: by the clock, and of the processor."
    if not (record := file.with_suffix(".time.json")).exists():
        began, used = time.monotonic(), sum(os.times()[:4])
        make()
        record.write_text(json.dumps({"clock": time.monotonic() - began, "processor": sum(os.times()[:4]) - used}))
    return json.loads(record.read_text())


def divergence(file: Path, logits: Path, flags: list[Any]) -> str:
    "The mean KL of `file` from the stored `logits`, with its standard error."
    record, result = file.with_suffix(".kl.txt"), r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)"
    if not (record.exists() and (found := re.search(result, record.read_text("utf-8")))):
        scoring = ["-m", file, "--kl-divergence-base", logits, "--kl-divergence", *flags]
        found = run_until(result, "llama-perplexity", *scoring, tries=5)
        record.write_text(found.string, encoding="utf-8")
    return f"{float(found[1]):.4f} ± {float(found[2]):.4f}"


def main() -> None:
    from entrenar.recipes.export import export

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to draw calibration windows from")
    parser.add_argument("--text", type=Path, required=True, help="the text to score")
    ours = (
        "entrenar's files: a size such as 92MB, or one of --theirs for its size; with +N, after N steps of one window"
    )
    parser.add_argument("--sizes", nargs="*", default=[], help=ours)
    parser.add_argument("--theirs", nargs="*", default=[], help="llama.cpp's files: TYPE, or TYPE:EMBEDDING_TYPE")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    args = parser.parse_args()

    (work := args.work).mkdir(parents=True, exist_ok=True)
    full, logits, matrix, text = (work / name for name in ("f16.gguf", "logits.bin", "imatrix.gguf", "calibration.txt"))
    flags = ["-c", WINDOW, "-b", WINDOW, "-t", (threads := torch.get_num_threads())]
    made(text, partial(write_calibration, args.model, args.calibration, work))
    made(full, partial(export, args.model, out=full, type="f16", overwrite=True))
    scoring = ["-m", full, "-f", args.text, "--chunks", CHUNKS, "--kl-divergence-base", logits]
    made(logits, partial(run, "llama-perplexity", *scoring, *flags))

    files = []
    for name in args.theirs:
        kind, _, embedding = name.partition(":")
        gathering = ["-m", full, "-f", text, "-o", matrix, "--process-output", "--no-ppl"]
        shared = made(matrix, partial(run, "llama-imatrix", *gathering, *flags))
        file, choice = work / f"{kind}-{embedding}.gguf", ["--token-embedding-type", embedding] if embedding else []
        own = made(file, partial(run, "llama-quantize", "--imatrix", matrix, *choice, full, file, kind, threads))
        files.append((f"llama.cpp {name}", file, {key: shared[key] + own[key] for key in own}))
    theirs = {name: file.stat().st_size for name, (_, file, _) in zip(args.theirs, files, strict=True)}
    for name in args.sizes:
        (size, _, steps), file = name.partition("+"), work / f"entrenar-{name}.gguf"
        options = {"size": theirs.get(size, size), "steps": int(steps or 0), "batch_size": 1, "overwrite": True}
        writing = partial(export, args.model, text, file, eval_data=work / "spare.txt", **options)
        files.append((f"entrenar {name}", file, made(file, writing)))

    rows = [
        [name, f"{file.stat().st_size / 1e6:.2f}", divergence(file, logits, flags), *map(round, seconds.values())]
        for name, file, seconds in files
    ]
    print(hardware())
    print_table(["File", "MB", "KL", "Seconds by the clock", "Of the processor"], rows)


if __name__ == "__main__":
    main()
