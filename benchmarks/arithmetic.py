"""Whether a card's arithmetic harms calibration: quantize on a CPU with the operands rounded as a card rounds them.

python benchmarks/arithmetic.py --calibration wikitext2-valid.txt --test wikitext2-test.txt

In bf16 the blocks run in that type, as on a card. In TF32 the operands of every linear layer and Gram matrix keep 11
bits. The sums are float32 in both.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from harness import divergence, hardware, print_table, text_windows
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.models.anatomy import linear_layers
from entrenar.processor import add_product, fast_products
from entrenar.quantization.blocks import BLOCK_TYPES
from entrenar.quantization.solvers import quantize_model


def tf32(values: Tensor) -> Tensor:
    "The nearest float32 numbers with 13 zeros at the end."
    return (values.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32) if values.itemsize == 4 else values


@contextmanager
def computing_in(arithmetic: str) -> Iterator[None]:
    stand_ins = {"entrenar.calibration.recording.is_quick_in_bf16": lambda _: arithmetic == "bf16"}
    if arithmetic == "TF32":
        stand_ins["torch.nn.functional.linear"] = lambda x, weight, bias=None: linear(tf32(x), tf32(weight), bias)
        stand_ins["entrenar.calibration.statistics.add_product"] = lambda to, a, b: add_product(to, tf32(a), tf32(b))
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(patch(name, stand_in))
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one that is stored in bf16")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--type", default="q5_0", choices=BLOCK_TYPES, help="of the blocks' matrices")
    parser.add_argument("--windows", type=int, default=16, help="of 256 tokens, to calibrate on")
    parser.add_argument("--test-windows", type=int, default=12)
    args = parser.parse_args()

    tokenizer, rows = AutoTokenizer.from_pretrained(args.model), []
    calibration = text_windows(args.calibration, tokenizer, args.windows, 256).split(2)
    test = text_windows(args.test, tokenizer, args.test_windows, 256)
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for arithmetic in ("fp32", "bf16", "TF32"):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        with computing_in(arithmetic):
            quantize_model(model, dict.fromkeys(linear_layers(model).values(), BLOCK_TYPES[args.type]), calibration)
        with fast_products():
            by_window = divergence(original, model.float(), test).view(len(test), -1).mean(1)
        rows.append([arithmetic, f"{by_window.mean():.5f} ± {by_window.std() / len(test) ** 0.5:.5f}"])
        print(*rows[-1], flush=True)
    print(hardware())
    print_table(["Arithmetic", "KL"], rows)


if __name__ == "__main__":
    main()
