"""What the benchmarks share: the quality protocol, a process for each contender, and Markdown tables.

Quality is measured here with stock transformers, so that entrenar does not mark its own work.
"""

import json
import math
import multiprocessing
import os
import platform
import resource
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

WINDOW, CALIBRATION_WINDOWS, TEST_WINDOWS = 512, 32, 16


def text_windows(path: str | Path, tokenizer: Any, count: int, length: int = WINDOW) -> torch.Tensor:
    "The first `count` windows of a file that is tokenised whole, with no special tokens: (count, length)."
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    if len(ids) < count * length:
        raise SystemExit(f"{path} has {len(ids)} tokens, and this benchmark needs {count * length}.")
    return torch.tensor(ids[: count * length]).view(count, length)


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    "exp of the mean of the model's own loss over `windows`."
    rows = windows.to(model.device).split(1)
    return math.exp(sum(model(input_ids=row, labels=row, use_cache=False).loss.item() for row in rows) / len(rows))


@torch.no_grad()
def divergence(original: Any, model: Any, rows: Iterable[torch.Tensor]) -> torch.Tensor:
    "The KL of `model` from `original` after each token of `rows`, all in one tensor."
    found = []
    for row in rows:
        p, q = (one(input_ids=row[None], use_cache=False).logits[0].log_softmax(-1) for one in (original, model))
        found.append((p.exp() * (p - q)).sum(-1))
    return torch.cat(found)


def made(file: Path, make: Callable[[], Any]) -> dict[str, float]:
    "The seconds that `make` took to write `file`, now or in an earlier run: by the clock, and of the processor."
    if not (record := file.with_suffix(".time.json")).exists():
        began, used = time.monotonic(), sum(os.times()[:4])
        make()
        record.write_text(json.dumps({"clock": time.monotonic() - began, "processor": sum(os.times()[:4]) - used}))
    return json.loads(record.read_text())


def in_own_process(function: Callable[..., Any], *args: Any) -> Any:
    "Call a module-level function in a fresh process, so that its memory and its threads are its own."
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def clock(device: str = "cpu") -> float:
    "The time in seconds, once the device has done all that it was given."
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return time.perf_counter()


def reset_peak(device: str = "cpu") -> int:
    "Forget the peak so far (on a GPU, or on Linux), and return the bytes in use now."
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)  # which also starts CUDA
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
    return psutil.Process().memory_info().rss


def peak_bytes(device: str = "cpu") -> int:
    "This process's peak: allocated memory on a GPU, resident size on a CPU."
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would report the parent's peak, which a new process inherits
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_of(command: str) -> tuple[int, float]:
    "Run `entrenar COMMAND` in this process. Returns the peak resident size, and the CPU seconds."
    from entrenar.cli import main

    if main(shlex.split(command)):
        raise RuntimeError(f"entrenar {command} failed.")
    return peak_bytes(), time.process_time()


def hardware(device: str = "cpu") -> str:
    "What the figures were measured on."
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    listed = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = listed.partition("model name")[2].partition("\n")[0].strip("\t: ") or platform.processor()
    kind = f"{name}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{torch.get_num_threads()} CPU threads ({kind}), torch {torch.__version__}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    "Print a Markdown table."
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
