"""A whole distillation step: a plain transformers loop against the trainer, with and without a teacher cache."""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import hardware, in_own_process, peak_bytes, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar import DistillationLoss, DistillationTrainer, Example, FineTuneConfig, TrainerConfig
from entrenar.distillation.cache import CachedTeacher
from entrenar.tasks.causal import CausalLM
from entrenar.testing import sample_text

TEMPERATURE, ALPHA = 2.0, 0.7


def load(name: str, device: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()


def batch_of(args: argparse.Namespace) -> torch.Tensor:
    count = args.batch_size * args.seq_len
    ids = AutoTokenizer.from_pretrained(args.teacher)(sample_text(10 * count), verbose=False).input_ids
    return torch.tensor(ids[:count]).view(args.batch_size, -1)


def cached(kind: str, args: argparse.Namespace) -> CachedTeacher:
    return CachedTeacher(Path(args.scratch) / kind, lambda: load(args.teacher, args.device), {}, kind, 64, TEMPERATURE)


def fill(kind: str, args: argparse.Namespace) -> None:
    cached(kind, args).fill([CausalLM().prepare(batch_of(args))], torch.device(args.device))


def plain_loop(args: argparse.Namespace) -> tuple[list[float], float]:
    "When each step ended, and the first loss."
    teacher, student, ids = (
        load(args.teacher, args.device),
        load(args.student, args.device),
        batch_of(args).to(args.device),
    )
    optimizer, ends, losses = torch.optim.AdamW(student.parameters(), lr=1e-4, fused=True), [], []

    def loss_of() -> torch.Tensor:
        with torch.no_grad():
            log_p = F.log_softmax(teacher(ids, use_cache=False).logits[:, :-1].flatten(0, 1) / TEMPERATURE, -1)
        logits = student(ids, use_cache=False).logits[:, :-1].flatten(0, 1)
        soft = F.kl_div(F.log_softmax(logits / TEMPERATURE, -1), log_p, reduction="batchmean", log_target=True)
        return ALPHA * TEMPERATURE**2 * soft + (1 - ALPHA) * F.cross_entropy(logits, ids[:, 1:].flatten())

    for _ in range(args.steps + 1):
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    return ends, losses[0]


def our_loop(kind: str, args: argparse.Namespace) -> tuple[list[float], float]:
    ends = []

    class Clock:
        def on_step(self, trainer: DistillationTrainer) -> None:
            ends.append(time.perf_counter())

    tune = FineTuneConfig(batch_size=args.batch_size, max_seq_length=args.seq_len, mixed_precision="no", dropout=False)
    config = TrainerConfig(
        DistillationLoss(TEMPERATURE, ALPHA), fine_tune=tune, max_steps=args.steps + 1, device=args.device
    )
    teacher = load(args.teacher, args.device) if kind == "entrenar" else cached(kind, args)
    trainer = DistillationTrainer(config, teacher, load(args.student, args.device), callbacks=[Clock()])
    state = trainer.fit([Example(row) for row in batch_of(args)])
    return ends, state.loss_history[0][1]


def measure(kind: str, args: argparse.Namespace) -> tuple[float, int, float]:
    "Tokens a second after the first step, the process's peak memory, and the first loss."
    ends, loss = plain_loop(args) if kind == "plain" else our_loop(kind, args)
    seconds = statistics.median(end - start for start, end in pairwise(ends))
    return args.batch_size * args.seq_len / seconds, peak_bytes(args.device), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that warms up")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as args.scratch:
        for kind in ("hidden", "topk"):
            in_own_process(fill, kind, args)
        runs = {kind: in_own_process(measure, kind, args) for kind in ("plain", "entrenar", "hidden", "topk")}
    speed, peak, loss = runs["plain"]
    for kind in ("entrenar", "hidden"):  # a top-k cache computes another loss
        if not abs(runs[kind][2] / loss - 1) < 1e-3:
            raise SystemExit(f"{kind} and the plain loop disagree: their first losses are {runs[kind][2]} and {loss}.")
    print(hardware(args.device))
    print_table(
        ["Loop", "Tokens/s", "Speed / plain", "Peak MB", "Memory / plain", "First loss"],
        [
            [kind, f"{s:,.0f}", f"{s / speed:.2f}", f"{p / 1e6:,.0f}", f"{p / peak:.0%}", f"{first:.4f}"]
            for kind, (s, p, first) in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
