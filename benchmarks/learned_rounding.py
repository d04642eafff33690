"""Training the scales after GPTQ, against learning the rounding as AutoRound does, in the same processor time.

python benchmarks/learned_rounding.py --text wikitext2-valid.txt

The blocks' matrices are rounded to q4_0. The first 32 windows calibrate and train, and the next 8 are scored.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from harness import CALIBRATION_WINDOWS, hardware, print_table, text_windows
from torch import Tensor, nn
from transformers import AutoTokenizer

from entrenar.calibration.inputs import model_calls
from entrenar.calibration.recording import record
from entrenar.data.examples import Dataset, Example
from entrenar.distillation.config import FineTuneConfig, TrainerConfig
from entrenar.distillation.trainer import DistillationTrainer
from entrenar.models.anatomy import find_blocks, linear_layers
from entrenar.models.experts import Matrix
from entrenar.models.loading import load_model
from entrenar.options.verbs import ExportOptions
from entrenar.quantization.blocks import BLOCK_TYPES, BlockGrid, fit_grid
from entrenar.quantization.rounding import round_model
from entrenar.quantization.training import trainable_scales

KIND = BLOCK_TYPES["q4_0"]


class LearnedRounding(nn.Module):
    "A matrix on its grid, with an offset for each weight's rounding and a gain for each scale (Cheng et al. 2023)."

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.scale = fit_grid(weight, KIND).scales.values
        self.offset = nn.Parameter(torch.zeros_like(weight).unflatten(1, (-1, KIND.group)))
        self.gain = nn.Parameter(torch.zeros_like(self.scale))

    def forward(self, weight: Tensor) -> Tensor:
        scale = self.scale * (1 + self.gain)
        steps = weight.view_as(self.offset) / scale + self.offset
        return ((steps + (steps.round() - steps).detach()).clamp(KIND.levels[0], KIND.levels[-1]) * scale).flatten(1)


def learn_rounding(model: nn.Module, windows: Tensor, seconds: float) -> int:
    "Fit each block's output to the original's by signed gradient descent, on the rounded model's inputs. Returns the steps."
    began, calls, steps = time.process_time(), model_calls(model, windows.split(1)), 0
    original, rounded = record(model, calls), record(model, calls)
    for index, block in enumerate(blocks := find_blocks(model)):
        with torch.no_grad():
            original.advance(index)
        layers = [module for module in block.modules() if isinstance(module, nn.Linear)]
        for layer in layers:
            nn.utils.parametrize.register_parametrization(layer, "weight", LearnedRounding(layer.weight.data))
        learned, start = [one for one in block.parameters() if one.requires_grad], time.process_time()
        # Each block has an equal part of the time, less what recording its inputs took, and at least one step.
        allowed, travelled = max(began + seconds * (index + 1) / len(blocks) - start, 1e-9), 0.0
        while travelled < 0.5:
            call = steps % len(calls)
            loss = nn.functional.mse_loss(rounded.run(index, call), original.hidden[call])
            # The rate falls in a straight line, and the steps add up to half a level.
            share = min((time.process_time() - start) / allowed, 1)
            rate, travelled, steps = share - share**2 / 2 - travelled, share - share**2 / 2, steps + 1
            for one, gradient in zip(learned, torch.autograd.grad(loss, learned), strict=True):
                one.data.sub_(gradient.sign(), alpha=rate)
        with torch.no_grad():
            for layer in layers:
                nn.utils.parametrize.remove_parametrizations(layer, "weight")
            rounded.advance(index)
    return steps // len(blocks)


@torch.no_grad()
def divergence(model: nn.Module, original: nn.Module, windows: Tensor) -> str:
    pairs = ([one(ids).logits.log_softmax(-1) for one in (model, original)] for ids in windows.split(1))
    return f"{torch.stack([(theirs.exp() * (theirs - ours)).sum(-1).mean() for ours, theirs in pairs]).mean():.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=32)
    args = parser.parse_args()
    windows, scored = text_windows(args.text, AutoTokenizer.from_pretrained(args.model), CALIBRATION_WINDOWS + 8).split(
        [CALIBRATION_WINDOWS, 8]
    )
    original = load_model(args.model).float().requires_grad_(False)

    model, began = copy.deepcopy(original), time.process_time()
    grids: dict[Matrix, BlockGrid] = {}

    def fit(matrix: Matrix, weight: torch.Tensor, costs: torch.Tensor) -> BlockGrid:
        return grids.setdefault(matrix, fit_grid(weight, KIND, costs))

    round_model(model, windows.split(1), linear_layers(model).values(), fit)
    seconds = time.process_time() - began
    rows = [["GPTQ", divergence(model, original, scored), round(seconds)]]

    tune, began = FineTuneConfig(learning_rate=ExportOptions.lr, batch_size=1, dropout=False), time.process_time()
    trainer = DistillationTrainer(TrainerConfig(fine_tune=tune, max_steps=args.steps, device="cpu"), original, model)
    with trainable_scales(model, grids):
        trainer.fit(Dataset("calibration", [Example(ids) for ids in windows.tolist()]))
    seconds += time.process_time() - began
    rows.append([f"GPTQ, then {args.steps} steps on the scales", divergence(model, original, scored), round(seconds)])

    model, began = copy.deepcopy(original), time.process_time()
    steps = learn_rounding(model, windows, seconds)
    seconds = time.process_time() - began
    rows.append([f"Learned rounding, {steps} steps a block", divergence(model, original, scored), round(seconds)])
    print(hardware())
    print_table(["Method", "KL", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
