"""A whole distillation step: a plain transformers loop against the trainer, with and without a teacher cache."""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import clock, hardware, in_own_process, peak_bytes, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from entrenar import DistillationLoss, DistillationTrainer, Example, FineTuneConfig, TrainerConfig
from entrenar.distillation.cache import CachedTeacher
from entrenar.tasks.causal import CausalLM
from entrenar.testing import sample_text

TEMPERATURE, ALPHA = 2.0, 0.7


def load(name: str, device: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()


def batch_of(args: argparse.Namespace) -> torch.Tensor:
    count = args.batch_size * args.seq_len
    ids = AutoTokenizer.from_pretrained(args.teacher)(sample_text(10 * count), verbose=False).input_ids
    return torch.tensor(ids[:count]).view(args.batch_size, -1)


def cached(kind: str, args: argparse.Namespace) -> CachedTeacher:
    return CachedTeacher(Path(args.scratch) / kind, lambda: load(args.teacher, args.device), {}, kind, 64, TEMPERATURE)


def fill(kind: str, args: argparse.Namespace) -> None:
    cached(kind, args).fill([CausalLM().prepare(batch_of(args))], torch.device(args.device))


@dataclass
class Run:
    "How a loop runs. It is also the callback that times the steps after the warm-up, and waits for a card only twice."

    device: str
    steps: int
    warm_up: int = 1
    precision: str = "no"
    done: int = 0
    seconds: float = 0.0  # of a step

    def on_step(self, trainer: DistillationTrainer | None = None) -> None:
        self.done += 1
        if self.done == self.warm_up:
            self.began = clock(self.device)
        elif self.done == self.warm_up + self.steps:
            self.seconds = (clock(self.device) - self.began) / self.steps


def plain_loop(teacher: PreTrainedModel, student: PreTrainedModel, ids: torch.Tensor, run: Run) -> tuple[float, float]:
    "The seconds of a step, and the first loss."
    teacher, student, ids = teacher.to(run.device), student.to(run.device), ids.to(run.device)
    optimizer, losses = torch.optim.AdamW(student.parameters(), lr=1e-4, fused=True), []

    @torch.autocast(ids.device.type, torch.bfloat16, enabled=run.precision == "bf16")
    def loss_of() -> torch.Tensor:
        with torch.no_grad():
            log_p = F.log_softmax(teacher(ids, use_cache=False).logits[:, :-1].flatten(0, 1) / TEMPERATURE, -1)
        logits = student(ids, use_cache=False).logits[:, :-1].flatten(0, 1)
        soft = F.kl_div(F.log_softmax(logits / TEMPERATURE, -1), log_p, reduction="batchmean", log_target=True)
        return ALPHA * TEMPERATURE**2 * soft + (1 - ALPHA) * F.cross_entropy(logits, ids[:, 1:].flatten())

    for _ in range(run.warm_up + run.steps):
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        run.on_step()
    return run.seconds, losses[0].item()


def our_loop(
    teacher: PreTrainedModel | CachedTeacher, student: PreTrainedModel, ids: torch.Tensor, run: Run, **settings: str
) -> tuple[float, float]:
    "The same, by the trainer. `settings` are those of FineTuneConfig."
    rows, length = ids.shape
    tune = FineTuneConfig(
        batch_size=rows, max_seq_length=length, mixed_precision=run.precision, dropout=False, **settings
    )
    objective, steps = DistillationLoss(TEMPERATURE, ALPHA), run.warm_up + run.steps
    config = TrainerConfig(objective, fine_tune=tune, max_steps=steps, device=run.device)
    state = DistillationTrainer(config, teacher, student, callbacks=[run]).fit([Example(row) for row in ids])
    return run.seconds, state.loss_history[0][1]


def measure(kind: str, args: argparse.Namespace) -> tuple[float, int, float]:
    "Tokens a second after the first step, the process's peak memory, and the first loss."
    teacher = load(args.teacher, args.device) if kind in ("plain", "entrenar") else cached(kind, args)
    loop = plain_loop if kind == "plain" else our_loop
    seconds, loss = loop(teacher, load(args.student, args.device), batch_of(args), Run(args.device, args.steps))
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
