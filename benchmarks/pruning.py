"""Perplexity and time of each pruning method on real models.

    python benchmarks/pruning.py --calibration wikitext2-valid.txt --test wikitext2-test.txt

Every row starts from the dense model in float32, calibrates on the first 32 windows of 512 tokens of one file, and is
scored on the first 16 windows of the other. The one exception is `compress`, which is the verb with no training: it draws
its own calibration windows from the first file. `budget` is the same pruning on the 32 windows.

A row takes minutes on a CPU, so --rows picks some, and --results names a file that keeps each row as it finishes; rows
that are already in it are not run again.

On a CPU, time is the process's CPU time on one thread, which holds up on a busy machine. On a GPU it is wall time.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from harness import CALIBRATION_WINDOWS, TEST_WINDOWS, hardware, perplexity, print_table, text_windows

from entrenar import compress
from entrenar.models.anatomy import block_parameters
from entrenar.models.loading import load_model, load_tokenizer
from entrenar.options.pruning import SPARSE_METHODS, BudgetOptions, PruningOptions
from entrenar.pruning.sparse import prune_sparse
from entrenar.pruning.structured import prune_structured

MODELS = {"openai-community/gpt2": 0.667, "HuggingFaceTB/SmolLM2-135M": 0.75}  # with the share that `compress` keeps
SPARSE_ROWS = [f"{method}@{level}" for level in ("0.5", "2:4", "0.7") for method in SPARSE_METHODS]


def default_rows(model: str) -> list[str]:
    keep = MODELS.get(model, 0.75)
    return ["dense", *SPARSE_ROWS, f"depth@{1 - keep:.3g}", f"budget@{keep}", f"compress@{keep}"]


def clock(device: str) -> float:
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def run_row(name: str, row: str, args: argparse.Namespace) -> dict[str, Any]:
    "Prune a fresh model as `row` says. The time of `dense` is one pass of the blocks over the calibration data."
    model, tokenizer = load_model(name, torch.float32, args.device), load_tokenizer(name)
    batches = text_windows(args.calibration, tokenizer, CALIBRATION_WINDOWS).split(1)
    test = text_windows(args.test, tokenizer, TEST_WINDOWS)
    method, _, level = row.partition("@")
    size, details, start = block_parameters(model), {}, clock(args.device)
    if method == "dense":
        for batch in batches:
            model.base_model(batch.to(args.device), use_cache=False)
    elif method in SPARSE_METHODS:
        amount = {"pattern": level} if ":" in level else {"sparsity": level}
        prune_sparse(model, None if method == "magnitude" else batches, PruningOptions(method=method, **amount))
    elif method == "compress":
        out = args.out and args.out / Path(name).name
        settings = {"keep": level, "steps": 0, "max_windows": 1, "device": args.device, "overwrite": True}
        run = compress(name, args.calibration, out, **settings)
        model, details = run.model.to(args.device, torch.float32), run.report["pruning"]["details"]
    else:
        options = BudgetOptions(keep=level) if method == "budget" else PruningOptions(method=method, sparsity=level)
        details = prune_structured(model, batches, options).details
    seconds = clock(args.device) - start
    measured = {"perplexity": perplexity(model, test), "seconds": seconds, "kept": block_parameters(model) / size}
    return {"model": name, "row": row, **measured, "choice": details.get("choice", ""), "plans": details.get("plans")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calibration", required=True, help="a text file to calibrate on")
    parser.add_argument("--test", required=True, help="a text file to measure perplexity on")
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--rows", nargs="+", help="such as: dense admm@0.5 wanda@2:4 width@0.25 budget@0.75")
    parser.add_argument("--results", type=Path, help="a JSON Lines file of finished rows")
    parser.add_argument("--out", type=Path, help="a folder that keeps the models of the compress rows")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)

    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    done = {(result["model"], result["row"]): result for result in map(json.loads, lines)}
    table = []
    for name in args.models:
        for row in args.rows or default_rows(name):
            if (name, row) not in done:
                done[name, row] = run_row(name, row, args)
                if args.results:
                    with args.results.open("a") as file:
                        print(json.dumps(done[name, row]), file=file)
            result, dense = done[name, row], done.get((name, "dense"))
            passes = f"{result['seconds'] / dense['seconds']:.2f}" if dense else ""
            figures = [f"{result['perplexity']:.2f}", f"{result['seconds']:.0f}", passes, f"{result['kept']:.3f}"]
            table.append([name, row, *figures, result["choice"]])
    print_table(["Model", "Row", "Perplexity", "Seconds", "Forward passes", "Blocks' size", "Choice"], table)
    print(f"\n{hardware(args.device)}")


if __name__ == "__main__":
    main()
