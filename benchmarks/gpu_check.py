"""Every job of jobs.py on a card and on the CPU: the two results must be as far from the original."""

import gc
import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from harness import peak_bytes, reset_peak
from jobs import JOBS, Inputs, Size
from transformers import AutoModelForCausalLM
from workers import SkippedError

import entrenar
from entrenar.cli import parse
from entrenar.errors import MissingExtraError
from entrenar.losses.rows import Compiled
from entrenar.processor import adds_in_float32

HEADER = ["Job", "Distance", "CPU", "Card", "Card's seconds", "Card's MB", "Fast paths"]
SIZE = Size(width=256, blocks=4, vocabulary=1024, records=512, seq_len=64, samples=32, steps=20, dtype=torch.bfloat16)
# Each check is a job, with more flags for its run on the card. IN_PLACE gives the Python function a model that is there.
IN_PLACE = ["in place"]
CHECKS = {"distill compiled": (JOBS["distill"], ["--compile", "always"])}  # the slowest goes first
CHECKS |= {name: (job, []) for name, job in JOBS.items()}
CHECKS |= {f"{name}, in place": (JOBS[name], IN_PLACE) for name in ("compress", "quantize", "prune wanda")}
CHECKS["distill fp16"] = JOBS["distill"], ["--mixed-precision", "fp16"]
# The most that the larger of two distances may be of the smaller. Other tasks have far fewer outputs to average over.
CAUSAL_TOLERANCE, OTHER_TOLERANCE, UNLIKE_TOLERANCE = 1.1, 1.5, 2.0
UNLIKE = {"distill on-policy", "quantize with no data", "compress to a size"}  # these sample text, or plan by the clock
NOISE = 1e-6  # of a distance in float32


@contextmanager
def fast_paths(device: str) -> Iterator[Counter[str]]:
    "Count the uses of each fast path, and each message that one has fallen back."
    used, replay, call = Counter[str](), torch.cuda.CUDAGraph.replay, Compiled.__call__

    def replaying(graph: torch.cuda.CUDAGraph) -> None:
        used["CUDA graph"] += 1
        replay(graph)

    def calling(compiled: Compiled, *args: Any) -> Any:
        result = call(compiled, *args)
        used[f"{'compiled' if compiled.fast else 'NOT COMPILED:'} {compiled.name.removeprefix('the ')}"] += 1
        return result

    def listening(record: logging.LogRecord) -> bool:
        if "more slowly" in record.getMessage():
            used[f"FELL BACK: {record.getMessage()}"] = 1
        return True

    logger, asked = logging.getLogger("entrenar"), sum(adds_in_float32.cache_info()[:2])
    with ExitStack() as undo:
        undo.enter_context(patch.object(torch.cuda.CUDAGraph, "replay", replaying))
        undo.enter_context(patch.object(Compiled, "__call__", calling))
        logger.addFilter(listening)
        undo.callback(logger.removeFilter, listening)
        yield used
    card = torch.empty(0, device=device).device
    if card.type == "cuda" and sum(adds_in_float32.cache_info()[:2]) > asked:
        used["out_dtype on offer" if adds_in_float32(card, torch.bfloat16) else "FELL BACK: no out_dtype"] = 1


def listed(used: Counter[str]) -> str:
    return "; ".join(name if count == 1 else f"{name} x {count}" for name, count in sorted(used.items()))


def run_job(words: list[str], device: str, in_place: bool = False) -> entrenar.Run:
    "Run the command through its Python function. With `in_place` its model is loaded on the device first."
    command = parse([*words, "--device", device])
    model, keywords = command.subject, command.keywords
    if in_place:
        model, keywords = AutoModelForCausalLM.from_pretrained(model).to(device), keywords | {"inplace": True}
    try:
        run = getattr(entrenar, command.function)(model, **keywords)
    except MissingExtraError as error:
        raise SkippedError(str(error)) from None
    if in_place:  # this fails if a tensor was left on another device
        ids = torch.tensor([[5, 6, 7]], device=device)
        if model is not run.model or not model(ids).logits.isfinite().all():
            raise AssertionError("The model that was given has not become the result.")
    return run


def distance(run: entrenar.Run) -> tuple[str, float]:
    "The name and the value of how far the result is from the original."
    after = run.report["after"]
    name = next(name for name in ("kl", "cosine", "score_error") if name in after)
    return ("1 - cosine", 1 - after[name]) if name == "cosine" else (name, after[name])


def run_check(name: str, inputs: Inputs, device: str, out: Path) -> entrenar.Run:
    job, flags = CHECKS[name]
    words = [*inputs.command(job, out), "--max-windows", str(2 * inputs.size.samples)]
    if flags is IN_PLACE:
        return run_job(words, device, in_place=True)
    return run_job(words if device == "cpu" else [*words, *flags], device)


def problems_of(name: str, run: entrenar.Run, reference: entrenar.Run) -> list[str]:
    "What is wrong with a run on the card, beside the same on the CPU."
    by_task = CAUSAL_TOLERANCE if run.report["task"] == "causal" else OTHER_TOLERANCE
    tolerance, problems = UNLIKE_TOLERANCE if name in UNLIKE else by_task, []
    figures = {"distance": [distance(run)[1], distance(reference)[1]]}
    histories = [each.report.get("training", {}).get("loss_history") for each in (run, reference)]
    if histories[1] and name not in UNLIKE:  # the distance would hide a failed training, whose weights are not kept
        figures["mean training loss"] = [fmean(loss for _, loss in history or [(0, math.nan)]) for history in histories]
    for figure, pair in figures.items():
        if not math.isfinite(sum(pair)) or max(pair) > tolerance * min(pair) + NOISE:
            problems.append(f"one {figure} is over {tolerance} times the other: {pair[0]:.4g} and {pair[1]:.4g}")
    if run.folder and (run.folder / "config.json").exists():  # any other format was read back for its report
        weights = entrenar.Run.open(run.folder).model.parameters()
        if not all(weight.isfinite().all() for weight in weights):
            problems.append("a saved weight is not finite")
    return problems


def check(name: str, inputs: Inputs, device: str, folder: Path) -> tuple[list[str], str]:
    "A row's cells, and what is wrong with them."
    gc.collect()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        held, began = reset_peak(device), time.perf_counter()
        with fast_paths(device) as used:
            run = run_check(name, inputs, device, Path(scratch, "card"))
        seconds, peak = time.perf_counter() - began, peak_bytes(device) - held
        reference = run_check(name, inputs, "cpu", Path(scratch, "cpu"))
        problems = problems_of(name, run, reference)
    if device.startswith("cuda") and not peak and name != "export onnx":  # onnxruntime runs on the CPU
        problems.append("nothing ran on the card")
    (kind, on_cpu), (_, on_card) = distance(reference), distance(run)
    cells = [kind, f"{on_cpu:.4g}", f"{on_card:.4g}", f"{seconds:.1f}", f"{peak / 1e6:,.0f}", listed(used)]
    return cells, "; ".join(problems)
