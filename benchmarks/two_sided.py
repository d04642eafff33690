"""`quantize` on the first 128 windows of a text, rounded against one side and against both, by its KL on other text.

python benchmarks/two_sided.py --calibration wikitext2-valid.txt --test wikitext2-test.txt
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from harness import WINDOW, divergence, hardware, print_table, text_windows
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar import Pipeline
from entrenar.steps import Quantize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--sides", nargs="+", type=int, default=[1, 2])
    args = parser.parse_args()

    test, rows = text_windows(args.test, AutoTokenizer.from_pretrained(args.model), 16), []
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for sides in args.sides:
        windows = {"calibration_samples": 128, "calibration_seq_len": WINDOW, "spread": False}
        pipeline = Pipeline([Quantize(bits=4, group_size=64, two_sided=sides == 2, **windows)])
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            pipeline.run(args.model, args.calibration, folder, eval_data="builtin", evaluate=False)
            seconds, model = (
                time.process_time() - began,
                AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
            )
            rows.append([sides, f"{divergence(original, model, test).mean():.4f}", round(seconds)])
    print(hardware())
    print_table(["Sides", "KL", "Processor seconds"], rows)


if __name__ == "__main__":
    main()
