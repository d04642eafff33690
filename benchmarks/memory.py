"""`entrenar estimate` against the measured peak of loading two models and training for two steps."""

import argparse

import peft  # noqa: F401 (imported before the baseline is taken, like every other library)
import torch
from harness import hardware, in_own_process, peak_bytes, print_table, reset_peak

from entrenar import DistillationTrainer, Example, estimate
from entrenar.options.verbs import RunOptions
from entrenar.steps import Artifact
from entrenar.steps.distill import trainer_config
from entrenar.steps.teacher import load_teacher


def measure(settings: dict, args: argparse.Namespace) -> tuple[int, int, int]:
    "The estimate from configs, the trainer's own estimate, and the peak above what the process held before."
    options, device = RunOptions(steps=2, hidden_weight=0, **settings), torch.device(args.device)
    sources = Artifact.of(args.teacher), Artifact.of(args.student)
    estimated = estimate(args.teacher, args.student, **settings).report["total_bytes"]
    held = reset_peak(args.device)
    teacher = load_teacher(sources[0], options.teacher_precision, device)
    trainer = DistillationTrainer(
        trainer_config(options, args.seq_len, None), teacher, sources[1].load(), tokenizer=sources[0].tokenizer
    )
    own = trainer.estimate_total_memory()
    trainer.fit([Example(row) for row in torch.randint(1000, (args.batch_size, args.seq_len))])
    return estimated, own, peak_bytes(args.device) - held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", default=["full", "lora", "qlora"])
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    rows = []
    for method in args.methods:
        settings = {"finetune": method, "batch_size": args.batch_size, "seq_len": args.seq_len, "device": args.device}
        *estimates, peak = in_own_process(measure, settings, args)
        rows.append(
            [method, f"{peak / 1e6:,.0f}", *(f"{size / 1e6:,.0f} ({size / peak - 1:+.0%})" for size in estimates)]
        )
    print(hardware(args.device))
    print_table(["Training", "Measured MB", "`estimate`", "`estimate_total_memory()`"], rows)


if __name__ == "__main__":
    main()
