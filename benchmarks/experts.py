"""Which quarter of a mixture's experts to remove: entrenar's choice beside four others, from one calibration pass.

    python benchmarks/experts.py wikitext2-valid.txt --kept kept.json
    python benchmarks/experts.py wikitext2-valid.txt --kept kept.json --test wikitext2-test.txt

The first measures on other windows of the calibration file, and the second on the test file. Experts are masked in
stock transformers, by a router that takes the softmax of its best logits, as those of Granite and Mixtral do.
"""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from harness import hardware, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.calibration.inputs import model_calls
from entrenar.models.modes import forwarding
from entrenar.options.pruning import BudgetOptions
from entrenar.pruning.axes.experts import RoutedExperts
from entrenar.pruning.structured import recorded

LENGTH, CALIBRATION, VALIDATION, TEST = 128, 32, 8, 16  # tokens in a window, and windows for each purpose


def spread_windows(path, tokenizer, count):
    "`count` windows from all over a file, in a seeded order."
    ids = tokenizer(Path(path).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    if len(windows) < count:
        raise SystemExit(f"{path} has {len(ids)} tokens, and this benchmark needs {count * LENGTH}.")
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:count]]


def tallied(forward, use, contribution, tokens, chosen, weights):
    "What the experts give, while each one's tokens and its routed contribution are summed."
    each = forward(tokens.repeat_interleave(chosen.shape[1], 0), chosen.reshape(-1, 1), weights.reshape(-1, 1))
    use += chosen.flatten().bincount(minlength=len(use))
    contribution.index_add_(0, chosen.flatten(), each.norm(dim=1))
    return each.view(*chosen.shape, -1).sum(1)


def choose(model, windows, sparsity):
    "The experts that each criterion keeps in each block. All see the original's hidden states."
    axis, recording = RoutedExperts.of(model), recorded(model, model_calls(model, windows.split(16)))
    size = max(one for one in axis.sizes(model, BudgetOptions()) if one <= (1 - sparsity) * axis.count)
    kept, random = {}, torch.Generator().manual_seed(0)
    for index, mixture in enumerate(axis.mixtures):
        kept.setdefault("change in the output (entrenar)", []).append(
            axis.measure(recording, index, None)(size).kept.tolist()
        )
        use, contribution, experts = torch.zeros(axis.count), torch.zeros(axis.count), mixture.experts.module
        with forwarding({experts: partial(tallied, experts.forward, use, contribution)}):
            recording.advance(index)
        scores = {
            "routed contribution, summed": contribution,
            "routed contribution, mean (REAP)": contribution / use.clamp(min=1),
            "use": use,
            "random": torch.rand(axis.count, generator=random),
        }
        for name, score in scores.items():
            kept.setdefault(name, []).append(sorted(score.topk(size).indices.tolist()))
    return kept


def masked(kept, router, args, output):
    best = output[0][:, kept].topk(router.top_k)
    return output[0], best.values.softmax(-1), torch.tensor(kept)[best.indices]


def measure(model, windows, kept):
    "For each criterion, the KL from the original and the loss of each window."
    routers = [mixture.router for mixture in RoutedExperts.of(model).mixtures]
    found = {name: [] for name in ["original", *kept]}
    for ids in windows.split(8):
        for name, rows in found.items():
            with ExitStack() as hooks:
                for router, own in zip(routers, kept.get(name, ()), strict=False):
                    hooks.enter_context(router.register_forward_hook(partial(masked, own)))
                ours = model(ids, use_cache=False).logits.log_softmax(-1)
            if name == "original":
                theirs = ours
            kl = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(theirs, ours, strict=True)])
            rows.append(torch.stack([kl, -ours[:, :-1].gather(2, ids[:, 1:, None]).mean((1, 2))]))
    return {name: torch.cat(rows, 1) for name, rows in found.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("--test", help="a text file to measure on")
    parser.add_argument("--kept", type=Path, help="where the choices are saved, or read from if they are there")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--sparsity", type=float, default=0.25)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if model.config.model_type not in ("granitemoe", "mixtral"):
        raise SystemExit("This benchmark can mask only the routers of Granite and Mixtral.")
    calibration, windows = spread_windows(args.calibration, tokenizer, CALIBRATION + VALIDATION).split(CALIBRATION)
    if args.kept and args.kept.exists():
        kept = json.loads(args.kept.read_bytes())
    else:
        kept = choose(model, calibration, args.sparsity)
        if args.kept:
            args.kept.write_text(json.dumps(kept), encoding="utf-8")
    windows = spread_windows(args.test, tokenizer, TEST) if args.test else windows
    found, rows = measure(model, windows, kept), []
    for name, (kl, loss) in found.items():
        gap = kl - found[next(iter(kept))][0]
        against = f"{gap.mean():+.3f} ± {gap.std() / len(gap) ** 0.5:.3f}" if name in list(kept)[1:] else ""
        rows.append([name, f"{kl.mean():.3f}", against, f"{loss.mean().exp():.1f}"])
    print(f"{args.model}, {windows.numel()} tokens of {Path(args.test or args.calibration).name}; {hardware()}\n")
    print_table(["Removed by", "KL", "Less entrenar's, ± standard error over windows", "Perplexity"], rows)


if __name__ == "__main__":
    main()
