"""Time every verb, format and task, from the command line and from Python, beside its arithmetic floor.

python benchmarks/verbs.py [--only quantize export] [--sizes small] [--device cuda]

The models are random, and nothing is downloaded. The large ones have ten times the weights and ten times the data.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from gpu_check import run_job
from harness import hardware
from jobs import JOBS, Inputs, Size
from torch.utils.flop_counter import FlopCounterMode
from workers import Table, Worker

import entrenar
from entrenar.cli import parse
from entrenar.processor import fast_products

SIZES = {
    "toy": Size(),
    "small": Size(width=256, blocks=2, vocabulary=4096, records=200, seq_len=128, samples=16, steps=8),
    "large": Size(width=512, blocks=6, vocabulary=16384, records=2000, seq_len=128, samples=16, steps=8),
}
WITHOUT_MODELS = ["estimate", "compare"]  # these read only configs and reports
HEADER = ["Job", "Size", "Command, s", "Python, s", "Floor, s", "Python / floor"]


@cache
def flops_a_second(device: str) -> float:
    "Of one large matrix product, in the type that this device is faster in."
    side = 1024 if device == "cpu" else 8192

    def seconds(dtype: torch.dtype) -> float:
        square = torch.ones(side, side, device=device, dtype=dtype)
        return min(timeit.repeat(lambda: (square @ square)[0, 0].item(), number=1, repeat=3))

    with fast_products():
        return 2 * side**3 / min(seconds(torch.float32), seconds(torch.bfloat16))


def seconds_of(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(name: str, inputs: Inputs, out: Path) -> list[str]:
    "The job's arguments. `compare` first needs two runs."
    if name == "estimate":
        return ["estimate", str(inputs.path("llama"))]
    if name == "compare":
        runs = {job: inputs.folder / job for job in ("quantize rtn", "prune wanda")}
        for job, folder in runs.items():
            if not folder.exists():
                run_job(inputs.command(JOBS[job], folder), "cpu")
        return ["compare", *map(str, runs.values())]
    return inputs.command(JOBS[name], out)


def measure(name: str, inputs: Inputs, device: str, scratch: Path) -> tuple[list[str], str]:
    "Run the job three times, each into an empty folder: to count its arithmetic, in this process, and as a command."
    folder = scratch / "job"
    words = command(name, inputs, folder / "out") + ["--device", device] * (name not in WITHOUT_MODELS)

    def emptied() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()

    def in_python() -> None:
        call = parse(words)
        getattr(entrenar, call.function)(call.subject, **call.keywords)

    emptied()
    with FlopCounterMode(display=False) as counter:
        in_python()
    flops = counter.get_total_flops()  # a symbol, if the job traced the model for ONNX
    floor = flops / flops_a_second(device) if isinstance(flops, int) else 0
    emptied()
    python = seconds_of(in_python)
    emptied()
    whole = seconds_of(lambda: subprocess.run([sys.executable, "-m", "entrenar", *words], check=True))
    counted = [f"{floor:.2f}", f"{python / floor:.1f}"] if floor else []
    return [f"{whole:.1f}", f"{python:.2f}", *counted], ""


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="the jobs with one of these in their names"
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/verbs.md"), help="the table")
    args = parser.parse_args(words)
    table = Table(args.out, f"Times on {hardware(args.device)}", HEADER, seconds=float("inf"))
    with tempfile.TemporaryDirectory() as scratch, Worker(table.log) as worker:
        for name in [name for name in (*JOBS, *WITHOUT_MODELS) if any(part in name for part in args.only)]:
            for size in args.sizes:
                inputs = Inputs(Path(scratch, size), SIZES[size])
                table.add(worker, [name, size], 1800, measure, name, inputs, args.device, Path(scratch))
    return int(not table.finish())


if __name__ == "__main__":
    sys.exit(main())
