"""Quantize a model in each way, save it packed, reload it with stock transformers, and measure its perplexity.

python benchmarks/quantization.py --calibration wikitext2-valid.txt --test wikitext2-test.txt

With --peer, the Python of an environment that has llmcompressor, it also runs that package's GPTQ.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import CALIBRATION_WINDOWS, TEST_WINDOWS, divergence, hardware, perplexity, print_table, text_windows
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.formats.packed import packed_types, save_packed
from entrenar.models.loading import load_model
from entrenar.options.quantization import QuantizationOptions
from entrenar.quantization.solvers import quantize_model


def measure(folder: Path, original: Any, windows: torch.Tensor) -> list[str]:
    "The size of the weights in `folder`, in MB, and their perplexity and KL in fp32."
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(original.device)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    kl = divergence(original, model, windows.to(original.device)).mean()
    return [f"{size / 1e6:.1f}", f"{perplexity(model, windows):.2f}", f"{kl:.4f}"]


def peer(python: str, model: str, windows: torch.Tensor, group: int, folder: Path) -> float:
    "The seconds that llmcompressor takes."
    (file := folder / "windows.json").write_text(json.dumps(windows.tolist()))
    command = [python, Path(__file__).with_name("gptq_peer.py"), model, file, str(group), folder]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", nargs="*", default=["4:rtn", "4:gptq", "8:rtn", "8:gptq"], help="bits:method")
    parser.add_argument("--peer")
    parser.add_argument("--group", type=int, default=64)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    calibration = text_windows(args.calibration, tokenizer, CALIBRATION_WINDOWS).split(4)
    test = text_windows(args.test, tokenizer, TEST_WINDOWS)
    original, rows = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device), []
    clock = time.process_time if args.device == "cpu" else time.perf_counter
    for bits, method in (row.split(":") for row in args.rows):
        model, options = (
            load_model(args.model),
            QuantizationOptions(bits=int(bits), method=method, group_size=args.group),
        )
        dtype, start = model.dtype, clock()
        result = quantize_model(
            model.float(), packed_types(model, options), calibration if method == "gptq" else None, device=args.device
        )
        seconds = clock() - start
        with tempfile.TemporaryDirectory() as folder:
            save_packed(model.to(dtype), result.grids, folder)
            rows.append([f"int{bits} {method}", *measure(Path(folder), original, test), f"{seconds:.0f}"])
        print(*rows[-1], flush=True)
    if args.peer:
        with tempfile.TemporaryDirectory() as folder:
            seconds = peer(args.peer, args.model, torch.cat(calibration), args.group, Path(folder))
            rows.append(["int4, llmcompressor", "", *measure(Path(folder), original, test)[1:], f"{seconds:.0f}"])
    print(f"The original's perplexity is {perplexity(original, test):.2f}.")
    print(hardware(args.device))
    unit = "CPU seconds" if args.device == "cpu" else "Seconds"
    print_table(["Weights", "MB", "Perplexity", "KL", unit], rows)


if __name__ == "__main__":
    main()
