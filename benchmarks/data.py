"""Time and peak memory of tokenising 10 MB and 100 MB, against tokenising the file whole.

    python benchmarks/data.py TEXT_FILE

The text is repeated to each size, as one plain file and as JSON Lines with a record for each of its lines.
"""

import argparse
import hashlib
import json
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
from harness import hardware, in_own_process, peak_bytes, print_table, reset_peak

from entrenar.data.corpus import load_corpus
from entrenar.models.loading import load_tokenizer


def write_repeated(lines: list[str], path: Path, megabytes: float) -> None:
    "Write `lines` over and over until the file has the size asked for."
    if path.suffix == ".jsonl":
        lines = [json.dumps({"text": line}) + "\n" for line in lines if line.strip()]
    with path.open("wb") as file:
        for line in cycle(lines):
            if file.tell() >= megabytes * 1e6:
                break
            file.write(line.encode())


def measure(path: Path, tokenizer_name: str, whole: bool) -> tuple[int, float, float, int, str]:
    "Tokens, seconds, CPU seconds, extra peak bytes, and a hash of the ids."
    tokenizer = load_tokenizer(tokenizer_name)
    before, wall, cpu = reset_peak(), time.perf_counter(), time.process_time()
    if whole:
        ids = tokenizer(path.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    else:
        ids = load_corpus(path, tokenizer).fitter.store.ids
    figures = len(ids), time.perf_counter() - wall, time.process_time() - cpu, peak_bytes() - before
    return *figures, hashlib.sha256(np.asarray(ids, dtype="<i4").data).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--device", default="cpu", choices=["cpu"], help="tokenisers run on the CPU")
    args = parser.parse_args()

    lines = args.text.read_text(encoding="utf-8").splitlines(keepends=True)
    smallest = min(args.megabytes)  # the whole file at once needs too much memory to try at a larger size
    runs = [("txt", smallest, True), *((suffix, size, False) for suffix in ("txt", "jsonl") for size in args.megabytes)]
    rows, hashes = [], {}
    with tempfile.TemporaryDirectory() as folder:
        for suffix, size, whole in runs:
            path = Path(folder) / f"data.{suffix}"
            write_repeated(lines, path, size)
            tokens, wall, cpu, extra, digest = in_own_process(measure, path, args.tokenizer, whole)
            if hashes.setdefault((suffix, size), digest) != digest:
                raise SystemExit("The streamed ids differ from those of the whole file.")
            way = "the whole file at once" if whole else "`load_corpus`"
            figures = f"{tokens:,}", f"{wall:.1f}", f"{cpu:.1f}", f"{cpu / size:.2f}", f"{extra / 1e6:,.0f} MB"
            rows.append([way, f"{size:g} MB .{suffix}", *figures])
    print(f"{args.tokenizer}; {hardware(args.device)}. Streamed and whole ids are identical at {smallest:g} MB.\n")
    print_table(["Way", "File", "Tokens", "Seconds", "CPU seconds", "CPU seconds per MB", "Extra peak memory"], rows)


if __name__ == "__main__":
    main()
