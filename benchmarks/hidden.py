"""Ways to cut the hidden width, beside narrower MLPs and fewer heads at the same number of parameters. No training.

    python benchmarks/hidden.py wikitext2-valid.txt

The file is cut into windows of 128 tokens. Calibration takes 24 of the first 720, and KL is measured on 11 later ones.
The rows of channels scale the norms for the new width, and refit nothing.
"""

import argparse
import copy
from typing import Any

import torch
from harness import hardware, print_table, text_windows

from entrenar.models.anatomy import block_parameters
from entrenar.models.loading import load_model, load_tokenizer
from entrenar.models.residual import find_stream, narrow_stream, norm_gain
from entrenar.options.pruning import PruningOptions
from entrenar.pruning.structured import prune_structured


def pruned(original: Any, windows: torch.Tensor, method: str, sparsity: float) -> Any:
    prune_structured(
        model := copy.deepcopy(original), windows.split(4), PruningOptions(method=method, sparsity=sparsity)
    )
    return model


def activity(model: Any, windows: torch.Tensor) -> torch.Tensor:
    "For each channel, the magnitude of the norms' outputs, summed over tokens and norms."
    seen: list[torch.Tensor] = []
    norms = [model.get_submodule(name) for name in find_stream(model).readers]
    hooks = [
        norm.register_forward_hook(lambda _, args, output: seen.append(output.abs().sum((0, 1)))) for norm in norms
    ]
    model.base_model(windows, use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen).sum(0)


def with_channels(original: Any, channels: torch.Tensor) -> Any:
    model, width = copy.deepcopy(original), original.config.hidden_size
    basis, gains = (
        torch.eye(width)[:, channels],
        [norm_gain(model.get_submodule(n)) for n in find_stream(model).readers],
    )
    kept = basis * (len(channels) / width) ** 0.5
    narrow_stream(model, basis, [gain[:, None] * kept for gain in gains])
    return model


def compare(original: Any, narrow: Any, calibration: torch.Tensor, test: torch.Tensor) -> None:
    "Print the table, given the result of the method `hidden`."
    width, order = narrow.config.hidden_size, activity(original, calibration).argsort(descending=True)
    shuffled = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
    share = (original.num_parameters() - narrow.num_parameters()) / block_parameters(original)
    contenders = {
        "--method hidden": lambda: narrow,
        "the most active channels": lambda: with_channels(original, order[:width]),
        "random channels": lambda: with_channels(original, shuffled[:width]),
        f"--method width --sparsity {share:.3f}": lambda: pruned(original, calibration, "width", share),
    }
    expected, rows = original(test).logits.log_softmax(-1), []
    for name, make in contenders.items():
        scores = (model := make())(test).logits.log_softmax(-1)
        by_window = (expected.exp() * (expected - scores)).sum(-1).mean(-1)
        error = by_window.std() / len(by_window) ** 0.5
        rows.append([name, f"{model.num_parameters():,}", f"{by_window.mean():.2f} ± {error:.2f}"])
    print_table(["Cut", "Parameters", "KL ± standard error"], rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sparsity", type=float, default=0.25)
    args = parser.parse_args()
    original = load_model(args.model, torch.float32)
    windows = text_windows(args.text, load_tokenizer(args.model), 1080, 128)
    print(hardware())
    compare(original, pruned(original, windows[:720:30], "hidden", args.sparsity), windows[:720:30], windows[770::30])


if __name__ == "__main__":
    main()
