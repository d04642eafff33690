"""Seven jobs at the shapes of real models, with random weights: each contender's time and memory, and the floor."""

import gc
import importlib.util
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import loss
import step
import torch
from gpu_check import fast_paths, listed, run_job
from harness import clock, peak_bytes, reset_peak
from jobs import Inputs, Size, random_model
from transformers import AutoModelForCausalLM, PreTrainedModel
from workers import SkippedError

from entrenar.models.anatomy import linear_layers
from entrenar.quantization.grid import IntegerType
from entrenar.quantization.solvers import quantize_model

HEADER = ["Job", "Contender", "Seconds", "Peak GB", "Floor, seconds", "Time / floor", "Notes"]
PACKAGES = {"llmcompressor": "llmcompressor", "liger": "liger_kernel", "trl": "trl"}


def llama(width: int, inner: int, blocks: int, heads: int, kv_heads: int, vocabulary: int, is_tied: bool) -> Size:
    config = {"intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config |= {"head_dim": width // heads, "tie_word_embeddings": is_tied, "max_position_embeddings": 8192}
    return Size(width, blocks, vocabulary, dtype=torch.bfloat16, config=config)


LLAMA_8B = replace(llama(4096, 14336, 2, 32, 8, 128_256, False), records=256, samples=128, seq_len=2048)
LLAMA_1B = replace(llama(2048, 8192, 16, 32, 8, 128_256, True), records=1024, samples=128, seq_len=256)
SMOLLM = replace(llama(576, 1536, 30, 9, 3, 49_152, True), seq_len=512)
TOY = replace(llama(32, 64, 2, 4, 2, 260, True), records=32, samples=4)


@dataclass(frozen=True)
class Bench:
    "Where a job runs, and whether at a toy size."

    device: str
    folder: Path
    toy: bool

    def inputs(self, size: Size, name: str = "llama") -> Inputs:
        "With the model made, on the card if it is large, since a CPU takes minutes to draw its weights."
        inputs = Inputs(self.folder, TOY if self.toy else size)
        with torch.device("cpu" if self.toy else self.device):
            inputs.path(name)
        return inputs

    def start(self) -> tuple[int, float]:
        "Begin to measure. Returns the bytes in use, and the time."
        gc.collect()
        return reset_peak(self.device), clock(self.device)

    def since(self, start: tuple[int, float]) -> tuple[float, int]:
        return clock(self.device) - start[1], peak_bytes(self.device) - start[0]

    def floor(self, operations: float) -> float:
        "The seconds that so many operations take in one large product of bf16 matrices."
        side, repeats = (64, 1) if self.toy else (8192, 20)
        factor = torch.randn(side, side, device=self.device, dtype=torch.bfloat16)
        for _ in range(2):  # the first round warms up
            began = clock(self.device)
            for _ in range(repeats):
                torch.mm(factor, factor)
        return operations / (2 * side**3 * repeats) * (clock(self.device) - began)


@dataclass(frozen=True)
class Result:
    seconds: float
    peak: int
    floor: float
    note: str = ""
    problem: str = ""


def block_weights(size: Size) -> int:
    config = size.config
    attention = 2 * config["head_dim"] * (config["num_attention_heads"] + config["num_key_value_heads"])
    return size.width * (attention + 3 * config["intermediate_size"])


def calibrating(size: Size) -> float:
    "A block's operations: a pass for its statistics, the Gram matrices of its four inputs, and a pass to move on."
    grams = 3 * size.width**2 + size.config["intermediate_size"] ** 2
    return 2 * size.samples * size.seq_len * (2 * block_weights(size) + grams)


def gptq(bench: Bench, contender: str) -> Result:
    inputs = bench.inputs(replace(LLAMA_8B, vocabulary=49_152))
    size, group = inputs.size, 32 if bench.toy else 128
    ids = torch.randint(4, size.vocabulary, (size.samples, size.seq_len), generator=torch.Generator().manual_seed(0))

    def ours(model: PreTrainedModel, rows: torch.Tensor) -> None:
        kinds = dict.fromkeys(linear_layers(model).values(), IntegerType(4, group))
        quantize_model(model, kinds, rows.split(1), device=torch.empty(0, device=bench.device).device)

    def theirs(model: PreTrainedModel, rows: torch.Tensor) -> None:
        from gptq_peer import quantize

        quantize(model, rows.tolist(), group)

    for blocks, rows in ((1, ids[:2]), (size.blocks, ids)):  # the first round warms up
        model = AutoModelForCausalLM.from_pretrained(inputs.path("llama"), num_hidden_layers=blocks)
        start = bench.start()
        (ours if contender == "entrenar" else theirs)(model, rows)
    seconds, peak = bench.since(start)
    return Result(seconds / size.blocks, peak, bench.floor(calibrating(size)))


def whole_command(job: str, size: Size, model: str, bench: Bench, contender: str) -> Result:
    inputs = bench.inputs(size, model)
    words = inputs.command(
        job.replace("85MB", "{five_bits} --write-tokens {tokens}") if bench.toy else job, bench.folder / "out"
    )
    start = bench.start()
    report = run_job(words, bench.device).report
    seconds, peak = bench.since(start)
    stages = ", ".join(f"{stage} {taken:.1f} s" for stage, taken in report["stage_seconds"].items())
    size = replace(inputs.size, samples=inputs.size.samples if "{samples}" in job else 0)
    return Result(seconds, peak, bench.floor(size.blocks * calibrating(size)), stages)


def fused_loss(rows: int, shape: list[int], bench: Bench, contender: str) -> Result:
    rows, shape = (64, [32, 64, 260]) if bench.toy else (rows, shape)
    args = Namespace(shape=shape, device=bench.device, dtype="bfloat16", repeats=1 if bench.toy else 5)
    measured, floor = (loss.measure(name, "forward_kl", rows, args) for name in (contender, "floor"))
    result = Result(measured["seconds"], measured["bytes"], floor["seconds"])
    if contender == "entrenar":
        return result
    gap = measured["gap"]
    problem = "" if gap < loss.TOLERANCE[args.dtype] else "its loss or a gradient is not ours"
    return replace(result, note=f"differs from entrenar by {gap:.0e}", problem=problem)


def training_step(bench: Bench, contender: str) -> Result:
    size, (rows, length), steps = (TOY, (2, 32), 1) if bench.toy else (LLAMA_1B, (8, 1024), 20)
    smaller = replace(size, blocks=size.blocks // 2, dtype=torch.float32)
    start = bench.start()
    with torch.device("cpu" if bench.toy else bench.device):
        teacher, student = (random_model("llama", each)[0] for each in (size, smaller))
    ids = torch.randint(4, size.vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
    run = step.Run(bench.device, steps, warm_up=1 if bench.toy else 5, precision="bf16")
    if contender == "plain loop":
        seconds, first_loss = step.plain_loop(teacher, student, ids, run)
    else:  # a long run compiles its blocks
        seconds, first_loss = step.our_loop(teacher, student, ids, run, compile="never" if bench.toy else "always")
    teaching, learning = (each.blocks * block_weights(each) + each.width * each.vocabulary for each in (size, smaller))
    note = f"{ids.numel() / seconds:,.0f} tokens/s, first loss {first_loss:.4g}"
    return Result(seconds, bench.since(start)[1], bench.floor(ids.numel() * (2 * teaching + 6 * learning)), note)


EXPORT = "export {llama} --data {text} --type q4_k_m --samples {samples} --seq-len {seq_len} --no-evaluate"
PRUNE = "compress {llama} --data {text} --keep 0.75 --steps 0 --no-evaluate"
PRUNE += " --calibration-samples {samples} --calibration-seq-len {seq_len}"
CHAT = "compress {chat} --size 85MB --format gguf"
# Each job's function, its contenders, and the most seconds for one of them.
SPEED_JOBS: dict[str, tuple[Callable[[Bench, str], Result], list[str], int]] = {
    "GPTQ, a block of Llama-3-8B": (gptq, ["entrenar", "llmcompressor"], 100),
    "loss, 8,192 rows": (partial(fused_loss, 8192, [2048, 4096, 128_256]), ["entrenar", "liger", "plain"], 80),
    "loss, 16,384 rows": (partial(fused_loss, 16_384, [1024, 2560, 151_936]), ["entrenar", "trl"], 80),
    "step, Llama-3.2-1B into half": (training_step, ["entrenar", "plain loop"], 130),
    "pruning, Llama-3.2-1B": (partial(whole_command, PRUNE, LLAMA_1B, "llama"), ["entrenar"], 130),
    "q4_k_m, two blocks of Llama-3-8B": (partial(whole_command, EXPORT, LLAMA_8B, "llama"), ["entrenar"], 150),
    "chat model, SmolLM2-135M to 85 MB": (partial(whole_command, CHAT, SMOLLM, "chat"), ["entrenar"], 240),
}


def measure(job: str, contender: str, bench: Bench) -> tuple[list[str], str]:
    "A row's cells, and what is wrong with them."
    if contender in PACKAGES and importlib.util.find_spec(PACKAGES[contender]) is None:
        raise SkippedError(f"{PACKAGES[contender]} is not installed")
    print(f"{time.strftime('%X')} {job}: {contender}", flush=True)
    with fast_paths(bench.device) as used:
        result = SPEED_JOBS[job][0](bench, contender)
    floor = [f"{result.floor:.3g}", f"{result.seconds / result.floor:.2f}"] if result.floor else ["", ""]
    notes = "; ".join(filter(None, [result.note, listed(used) if contender == "entrenar" else ""]))
    return [f"{result.seconds:.4g}", f"{result.peak / 1e9:.1f}", *floor, notes], result.problem
