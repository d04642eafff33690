"""Export models as GGUF and run them in llama.cpp: token ids and perplexity against transformers, and tokens a second.

python benchmarks/llama_cpp.py HuggingFaceTB/SmolLM2-135M small --text wikitext2-test.txt

The first model is the original. llama-tokenize, llama-perplexity and llama-bench must be on PATH.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import hardware, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

PROGRAMS = ("llama-tokenize", "llama-perplexity", "llama-bench")
AWKWARD_TEXT = (
    "Déjà vu: naïve Zoë's café in São Paulo took 1234567.89 € on 2024-03-15, ISN'T it so?\n\n"
    "  def f(x):\n\treturn x**2  # 🦙🙂👩‍🔬 中文 Ωμέγα   42"
)


def run(program: str, *arguments: Any) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{done.stderr[-3000:]}")
    return done


def run_until(pattern: str, program: str, *arguments: Any, tries: int) -> re.Match[str]:
    "Run until it prints `pattern`. On a busy machine a program can exit before its logging thread has printed it all."
    for _ in range(tries):
        done = run(program, *arguments)
        if found := re.search(pattern, done.stdout):
            return found
    raise RuntimeError(f"{program} gave no result:\n{done.stdout[-1000:]}\n{done.stderr[-3000:]}")


def their_ids(file: Path, text: str) -> list[int]:
    "The token ids that llama.cpp gives `text`."
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable").stdout)


def their_perplexity(file: Path, text: str, window: int, count: int, gpu_layers: int = 0) -> float:
    "llama.cpp's perplexity over the first `count` windows of `text`."
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    sizes = ["-c", window, "-b", window, "--chunks", count, "-t", torch.get_num_threads(), "-ngl", gpu_layers]
    scoring = ["-m", file, "-f", prompt, *sizes, "--no-warmup"]
    return float(run_until(rf"\[{count}\]([\d.]+),", "llama-perplexity", *scoring, tries=200)[1])


@torch.no_grad()
def stock_perplexity(model: Any, tokenizer: Any, text: str, window: int, count: int) -> float:
    "The same tokens in transformers: llama.cpp scores only the second half of each window."
    ids = tokenizer(text, verbose=False).input_ids
    rows = torch.tensor(ids[: count * window], device=model.device).view(count, window)
    if ids[0] == tokenizer.bos_token_id:  # it also starts every window as the text starts
        rows[:, 0] = ids[0]
    labels = rows.clone()
    labels[:, : window // 2 + 1] = -100
    losses = [model(row[None], labels=scored[None]).loss.item() for row, scored in zip(rows, labels, strict=True)]
    return math.exp(statistics.mean(losses))


def speeds(files: list[Path], rounds: int, gpu_layers: int) -> list[tuple[float, float]]:
    "Median tokens a second of each file, reading a prompt of 128 tokens and writing 64. The files take turns."
    samples: list[list[list[float]]] = [[] for _ in files]
    for _ in range(rounds):
        for file, own in zip(files, samples, strict=True):
            sizes = ["-p", 128, "-n", 64, "-r", 1, "-t", torch.get_num_threads(), "-ngl", gpu_layers]
            own.append(
                [test["avg_ts"] for test in json.loads(run("llama-bench", "-m", file, *sizes, "-o", "json").stdout)]
            )
    return [tuple(map(statistics.median, zip(*own, strict=True))) for own in samples]


def main() -> None:
    from entrenar.models.tokenizer_files import as_published
    from entrenar.recipes.export import export

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="the original, then models that were made from it")
    parser.add_argument("--text", type=Path, required=True, help="the text to score")
    parser.add_argument("--types", nargs="+", default=["q8_0"], choices=["f16", "q8_0", "q4_0"])
    parser.add_argument("--windows", type=int, default=4, help="windows of 512 tokens")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each file")
    parser.add_argument("--device", default="cpu", help="with cuda, llama.cpp puts every layer on the GPU too")
    args = parser.parse_args()
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        raise SystemExit(f"{missing[0]} is not on PATH. conda-forge's llama.cpp package has it.")

    text = args.text.read_text(encoding="utf-8")[: args.windows * 512 * 10]
    original, gpu_layers = AutoTokenizer.from_pretrained(args.models[0]), 0 if args.device == "cpu" else 999
    rows, files = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(args.device)
            stock = stock_perplexity(model, original, text, 512, args.windows)
            for kind in args.types:
                files.append(file := Path(folder) / f"{len(files)}.gguf")
                export(name, out=file, type=kind, method="rtn")
                same = their_ids(file, AWKWARD_TEXT + text) == as_published(original).encode(AWKWARD_TEXT + text).ids
                theirs = their_perplexity(file, text, 512, args.windows, gpu_layers)
                quality = ["yes" if same else "NO", f"{stock:.2f}", f"{theirs:.2f} ({theirs / stock - 1:+.1%})"]
                rows.append([Path(name).name, kind, f"{file.stat().st_size / 1e6:.1f}", *quality])
        for row, rates in zip(rows, speeds(files, args.rounds, gpu_layers), strict=True):
            row += [f"{rate:.0f}" for rate in rates]
    print(hardware(args.device))
    quality = ["Same ids", "Perplexity in transformers", "In llama.cpp"]
    print_table(["Model", "Type", "MB", *quality, "Prompt tokens/s", "Written tokens/s"], rows)


if __name__ == "__main__":
    main()
