"""Which quarter of a mixture's experts to remove: `--method experts` beside four other choices. No training.

    python benchmarks/experts.py wikitext2-valid.txt wikitext2-test.txt

The other choices are masked in stock transformers, by a router that takes the softmax of its best logits, as those of
Granite and Mixtral do. It also prints greedy answers to two prompts, before and after `--method experts`.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import hardware, peak_bytes, print_table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.models.mixtures import find_mixtures
from entrenar.models.modes import forwarding
from entrenar.options.pruning import PruningOptions
from entrenar.pruning.structured import prune_structured

LENGTH, CALIBRATION, TEST = 128, 24, 12  # tokens in a window, and windows for each purpose
SPARSITY, OURS = 0.25, "change in the output (`--method experts`)"
PROMPTS = ["What is the capital of Portugal?", "Write a Python function that reverses a string."]


def spread_windows(path: str, tokenizer: Any, count: int) -> Tensor:
    "`count` windows from all over a file, in a seeded order."
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    if len(windows) < count:
        raise SystemExit(f"{path} has {len(ids)} tokens, and this benchmark needs {count * LENGTH}.")
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:count]]


def tallied(
    forward: Callable, use: Tensor, contribution: Tensor, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    "What the experts give, while each one's tokens and its routed contribution are summed."
    each = forward(tokens.repeat_interleave(chosen.shape[1], 0), chosen.reshape(-1, 1), weights.reshape(-1, 1))
    use += chosen.flatten().bincount(minlength=len(use))
    contribution.index_add_(0, chosen.flatten(), each.norm(dim=1))
    return each.view(*chosen.shape, -1).sum(1)


def other_choices(model: Any, windows: Tensor) -> dict[str, Tensor]:
    "For each criterion, the experts that it keeps: (blocks, kept)."
    experts, count = [mixture.experts.module for mixture in find_mixtures(model)], model.config.num_local_experts
    use, contribution = torch.zeros(2, len(experts), count)
    with forwarding({one: partial(tallied, one.forward, use[i], contribution[i]) for i, one in enumerate(experts)}):
        for ids in windows.split(8):
            model.base_model(ids, use_cache=False)
    scores = {
        "routed contribution, summed": contribution,
        "routed contribution, mean (REAP)": contribution / use.clamp(min=1),
        "use": use,
        "random": torch.rand(use.shape, generator=torch.Generator().manual_seed(0)),
    }
    return {name: score.topk(int((1 - SPARSITY) * count)).indices for name, score in scores.items()}


def masked(kept: Tensor, router: Any, args: tuple, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    best = output[0][:, kept].topk(router.top_k)
    return output[0], best.values.softmax(-1), kept[best.indices]


def log_probabilities(model: Any, windows: Tensor, kept: Iterable[Tensor] = ()) -> list[Tensor]:
    "One tensor for each window, with only the experts `kept` if they are given."
    with ExitStack() as hooks:
        for mixture, own in zip(find_mixtures(model), kept, strict=False):
            hooks.enter_context(mixture.router.register_forward_hook(partial(masked, own)))
        return [row for ids in windows.split(8) for row in model(ids, use_cache=False).logits.log_softmax(-1)]


def compare(model: Any, calibration: Tensor, test: Tensor) -> None:
    expected = log_probabilities(model, test)

    def judged(rows: list[Tensor]) -> tuple[Tensor, str]:
        kl = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(expected, rows, strict=True)])
        loss = torch.stack([-q[:-1].gather(1, ids[1:, None]).mean() for q, ids in zip(rows, test, strict=True)])
        return kl, f"{loss.mean().exp():.1f}"

    others = other_choices(model, calibration)
    others = {name: judged(log_probabilities(model, test, kept)) for name, kept in others.items()}
    start, before = time.process_time(), model.num_parameters()
    prune_structured(model, calibration.split(8), PruningOptions(method="experts", sparsity=SPARSITY))
    print(
        f"{before:,} parameters became {model.num_parameters():,} in {time.process_time() - start:.0f} CPU seconds.\n"
    )
    ours, perplexity = judged(log_probabilities(model, test))
    rows = [["nothing", "", "", judged(expected)[1]], [OURS, f"{ours.mean():.3f}", "", perplexity]]
    for name, (kl, perplexity) in others.items():
        gap = kl - ours
        rows.append([name, f"{kl.mean():.3f}", f"{gap.mean():+.3f} ± {gap.std() / len(gap) ** 0.5:.3f}", perplexity])
    print_table(["Removed by", "KL", "Difference ± standard error", "Perplexity"], rows)


def print_answers(model: Any, tokenizer: Any) -> None:
    for prompt in PROMPTS if tokenizer.chat_template else ():
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        ids = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        print(f"\n> {prompt}\n{tokenizer.decode(ids)}\n", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("test", help="a text file to measure on")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if model.config.model_type not in ("granitemoe", "mixtral"):
        raise SystemExit("This benchmark can mask only the routers of Granite and Mixtral.")
    calibration = spread_windows(args.calibration, tokenizer, CALIBRATION)
    print(f"{args.model}; {hardware()}\n")
    print_answers(model, tokenizer)
    compare(model, calibration, spread_windows(args.test, tokenizer, TEST))
    print_answers(model, tokenizer)
    print(f"Peak resident size: {peak_bytes() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
