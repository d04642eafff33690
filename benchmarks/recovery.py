"""Ways to recover a pruned model, each given the same processor time.

    python benchmarks/recovery.py wikitext2-valid.txt

The first 87% of the file is for pruning and recovery, and the KL is measured on its last 12%, which holds other
articles. No test text is read, so these figures may be used to choose.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import divergence, hardware, print_table
from optimizers import SOAP, Muon
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.models.anatomy import find_blocks
from entrenar.models.modes import fused_activations
from entrenar.options.pruning import BudgetOptions
from entrenar.processor import is_quick_in_bf16
from entrenar.pruning.blockwise import fit_blocks
from entrenar.pruning.structured import prune_structured

LENGTH, CALIBRATION, HELD_OUT, KEEP = 256, 64, 16, 0.667
OPTIMIZERS = {"AdamW": partial(torch.optim.AdamW, weight_decay=0, fused=True), "SOAP": SOAP, "Muon": Muon}


def pruned(model: Any, windows: Tensor, keep: float) -> Any:
    model = copy.deepcopy(model)
    prune_structured(model, windows[:CALIBRATION].split(2), BudgetOptions(keep=keep, shrink=("neurons",)))
    return model


def distil(
    model: Any, teacher: Any, windows: Tensor, seconds: float, make: Callable, lr: float, bf16: bool = False
) -> int:
    "Train the blocks' matrices on the KL until the time is up, at a rate that falls to nothing. Returns the tokens read."
    model.requires_grad_(False)
    matrices = [one.requires_grad_() for block in find_blocks(model) for one in block.parameters() if one.ndim > 1]
    optimizer, began, step = make(matrices, lr=lr), time.process_time(), 0
    while (left := 1 - (time.process_time() - began) / seconds) > 0:
        ids, step = windows[torch.arange(2 * step, 2 * step + 2) % len(windows)], step + 1
        optimizer.param_groups[0]["lr"] = lr * min(step / 3, left)
        with torch.autocast("cpu", enabled=bf16), fused_activations(model), fused_activations(teacher):
            theirs, ours = (one(ids, use_cache=False).logits.flatten(0, 1).float() for one in (teacher, model))
        ours.backward((ours.detach().softmax(1) - theirs.softmax(1)) / len(ours))  # the gradient of the KL
        torch.nn.utils.clip_grad_norm_(matrices, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return 2 * LENGTH * step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--windows", type=int, default=96, help="to fit blocks on; that takes the time that all get")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-4])
    args = parser.parse_args()
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    ids = AutoTokenizer.from_pretrained(args.model)(
        Path(args.text).read_text(encoding="utf-8"), verbose=False
    ).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    train, rest = windows[: int(0.87 * len(windows))], windows[int(0.88 * len(windows)) :]
    train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(0))]
    held_out, rows = rest[:: len(rest) // HELD_OUT][:HELD_OUT], []

    def note(name: str, model: Any, tokens: int, seconds: float) -> None:
        rows.append([name, f"{tokens:,}", f"{seconds:.0f}", f"{divergence(original, model, held_out).mean():.4f}"])
        print(*rows[-1], flush=True)

    def timed(work: Callable, *given: Any, **keywords: Any) -> tuple[Any, float]:
        began = time.process_time()
        return work(*given, **keywords), time.process_time() - began

    start, pruning = timed(pruned, original, train, KEEP)
    note("no recovery", start, 0, 0)
    _, seconds = timed(fit_blocks, model := copy.deepcopy(start), original, train[: args.windows].split(2))
    note("block by block", model, args.windows * LENGTH, seconds)

    fresh = train[CALIBRATION:]  # the refit has already done what it can for the others
    trials = {f"{name}, {lr:g}": (make, lr) for name, make in OPTIMIZERS.items() for lr in args.rates}
    if is_quick_in_bf16():
        trials[f"AdamW, {args.rates[0]:g}, in bf16"] = (OPTIMIZERS["AdamW"], args.rates[0], True)
    for name, trial in trials.items():
        model = copy.deepcopy(start)
        note(name, model, *timed(distil, model, original, fresh, seconds, *trial))

    # The second round is refitted to the first one's model, and its pruning is charged to the recovery.
    model, first = timed(pruned, original, train, KEEP**0.5)
    share = sum(p.numel() for block in find_blocks(start) for p in block.parameters())
    share /= sum(p.numel() for block in find_blocks(model) for p in block.parameters())
    model, second = timed(pruned, model, fresh, share + 1e-4)
    tokens, spent = CALIBRATION * LENGTH, first + second - pruning
    if spent < seconds:
        more, rest_of_it = timed(
            distil, model, original, fresh[CALIBRATION:], seconds - spent, *next(iter(trials.values()))
        )
        tokens, spent = tokens + more, spent + rest_of_it
    note("pruning in two rounds, then AdamW", model, tokens, spent)
    print(f"\n{args.model}, keeping {KEEP} of its blocks' parameters; {hardware()}\n")
    print_table(["Recovery", "Tokens", "Seconds", "KL"], rows)


if __name__ == "__main__":
    main()
