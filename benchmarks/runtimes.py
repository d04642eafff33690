"""Run an encoder in torch or in onnxruntime, with no entrenar, and time several in turns."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

Inputs = Mapping[str, np.ndarray]
Runner = Callable[[Inputs], list[np.ndarray]]


def entrenar(command: str, out: Path, mode: str = "--overwrite") -> Path:
    "Run a command as a user would, unless `out` holds its result already."
    done = out / "command.txt"
    if not (done.exists() and done.read_text("utf-8") == command):
        arguments = [*shlex.split(command), "--out", out, mode]
        subprocess.run([sys.executable, "-m", "entrenar", *arguments], check=True, stdout=sys.stderr)
        done.write_text(command, "utf-8")
    return out


def in_torch(model: Any) -> Runner:
    "A transformers model, on arrays."

    @torch.inference_mode()
    def run(inputs: Inputs) -> list[np.ndarray]:
        output = model(**{name: torch.from_numpy(values) for name, values in inputs.items()})
        return [values.numpy() for values in output.values()]

    return run


def in_onnxruntime(file: Path) -> Runner:
    "An ONNX file, on as many threads as torch has."
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})


def sorted_batches(tokenizer: Any, texts: Sequence[str], length: int) -> tuple[list[Inputs], np.ndarray]:
    "Batches of 32 in order of length, and where each text is in them."
    order = np.argsort([len(ids) for ids in tokenizer(list(texts), verbose=False).input_ids], kind="stable")
    groups = [[texts[index] for index in order[start : start + 32]] for start in range(0, len(order), 32)]
    settings = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "np"}
    return [dict(tokenizer(group, **settings)) for group in groups], np.argsort(order)


def seconds_in_turns(work: Sequence[tuple[Callable[[Any], Any], Sequence[Any]]], rounds: int) -> list[float]:
    "The time that each runner takes over its batches. They take turns at each batch, and its median over rounds counts."

    def once(run: Callable[[Any], Any], batch: Any) -> float:
        start = time.perf_counter()
        run(batch)
        return time.perf_counter() - start

    for run, batches in work:
        run(batches[0])
    count = len(work[0][1])
    times = [[[once(run, batches[i]) for run, batches in work] for i in range(count)] for _ in range(rounds)]
    return np.median(times, 0).sum(0).tolist()
