"""Three ways to train a rounded model, in the same processor time: its scales, its codes straight through, and GSQ.

python benchmarks/learned_rounding.py --text wikitext2-valid.txt

The blocks' matrices are rounded by GPTQ on 32 windows, the later windows train, and the last 8 are scored.
"""

import argparse
import copy
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from harness import CALIBRATION_WINDOWS, divergence, hardware, print_table, text_windows
from torch import Tensor, nn
from transformers import AutoTokenizer

from entrenar.losses.fused import fused_distillation_loss
from entrenar.models.anatomy import linear_layers
from entrenar.models.loading import load_model
from entrenar.options.verbs import ExportOptions
from entrenar.quantization import tuning
from entrenar.quantization.blocks import BLOCK_TYPES
from entrenar.quantization.solvers import quantize_model


class Relaxed(tuning._Tuned):
    "Each weight is a Gumbel-softmax mix of its level and the two next to it, which hardens as training goes on."

    done, rate = 0.0, 0.1  # the share of the time that has passed, and the peak rate of the logits

    def free_codes(self, originals: Mapping[str, Tensor], _: object) -> None:
        self.levels, self.unit = torch.stack([self.parameter.data] * 3), self.rate / ExportOptions.lr
        for matrix, grid in self.grids.items():
            gaps = grid.gaps().repeat_interleave(matrix.weight.shape[1] // grid.gaps().shape[1], 1)
            for level, side in zip(self.levels, (-1, 0, 1), strict=True):
                matrix.stored(level).copy_(grid.snap(matrix.weight + side * gaps))
        if self.grids:
            start = torch.tensor([-3.0, 3.0, -3.0])[:, None, None] + torch.randn_like(self.levels)
            self.shift = nn.Parameter(start / self.unit)

    def coded(self) -> Tensor:
        if self.shift is None:
            return self.parameter.data
        if self.done >= 1:
            return self.levels.gather(0, self.shift.argmax(0, keepdim=True))[0]
        gumbel = -torch.rand_like(self.shift).clamp_(min=1e-9).log_().neg_().log_()
        logits = self.shift * self.unit * (1 + 4 * self.done) + gumbel
        return ((logits / (2 - 1.95 * self.done)).softmax(0) * self.levels).sum(0)


def train(model: Any, original: Any, learning: Any, windows: Tensor, seconds: float) -> int:
    "With Adam, at a rate that falls to zero when the time is up. Returns the steps."
    optimizer, began, steps = torch.optim.Adam(learning, ExportOptions.lr, eps=1e-12), time.process_time(), 0
    while (done := (time.process_time() - began) / seconds) < 1:
        Relaxed.done, optimizer.param_groups[0]["lr"] = done, ExportOptions.lr * (1 - done)
        ids = windows[[(2 * steps) % len(windows), (2 * steps + 1) % len(windows)], :256]
        with torch.autocast("cpu", torch.bfloat16):
            ours, theirs = (
                side(ids, output_hidden_states=True, logits_to_keep=1).hidden_states[-1].flatten(0, 1)
                for side in (model, original)
            )
            loss = fused_distillation_loss(ours, model.lm_head.weight, theirs, original.lm_head.weight, ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    Relaxed.done = 1
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--type", default="q2_k", choices=BLOCK_TYPES)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--ways", nargs="+", default=["scales", "straight through", "GSQ"])
    args = parser.parse_args()
    windows = text_windows(args.text, AutoTokenizer.from_pretrained(args.model), 400)
    calibration, training, scored = windows[:CALIBRATION_WINDOWS], windows[CALIBRATION_WINDOWS:-8], windows[-8:]
    original = load_model(args.model).float().requires_grad_(False)
    weights = {name: layer.weight for name, layer in linear_layers(original).items()}
    kinds = dict.fromkeys(linear_layers(rounded := copy.deepcopy(original)).values(), BLOCK_TYPES[args.type])
    start = quantize_model(rounded, kinds, calibration.split(1)).grids
    rows = [["None", 0, f"{divergence(original, rounded, scored).mean():.4f}"]]
    for way in args.ways:
        model = copy.deepcopy(rounded)
        grids = {layer: start[name] for name, layer in linear_layers(model).items()}
        how = {
            "originals": None if way == "scales" else weights,
            "steps": int(args.seconds / 2),
            "tokens": 256 * args.seconds,
            "lr": ExportOptions.lr,
        }
        Relaxed.done = 0
        with (
            patch.object(tuning, "_Tuned", Relaxed if way == "GSQ" else tuning._Tuned),
            tuning.trainable_grids(model, grids, **how) as learning,
        ):
            steps = train(model, original, learning, training, args.seconds)
        rows.append([way, steps, f"{divergence(original, model, scored).mean():.4f}"])
    print(hardware())
    print_table(["Training", "Steps", "KL"], rows)


if __name__ == "__main__":
    main()
