"""Quantize a model in each way, save it packed, reload it with stock transformers, and measure its perplexity.

python benchmarks/quantization.py --calibration wikitext2-valid.txt --test wikitext2-test.txt
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from harness import CALIBRATION_WINDOWS, TEST_WINDOWS, hardware, perplexity, print_table, text_windows
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.formats.packed import save_packed
from entrenar.models.loading import load_model, model_folder
from entrenar.options.quantization import QuantizationOptions
from entrenar.quantization.solvers import quantize_model


def measure(folder: Path, windows: torch.Tensor, device: str) -> tuple[str, float]:
    "The size of the weights in `folder`, in MB, and their perplexity in fp32."
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    return f"{sum(file.stat().st_size for file in folder.glob('*.safetensors')) / 1e6:.1f}", perplexity(model, windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    calibration = text_windows(args.calibration, tokenizer, CALIBRATION_WINDOWS).split(4)
    test = text_windows(args.test, tokenizer, TEST_WINDOWS)
    size, original = measure(model_folder(args.model), test, args.device)
    rows = [["original", "", size, f"{original:.2f}", "", ""]]
    for bits, method in [(4, "rtn"), (4, "gptq"), (8, "rtn"), (8, "gptq")]:
        model = load_model(args.model)
        dtype, start = model.dtype, time.process_time() if args.device == "cpu" else time.perf_counter()
        result = quantize_model(model.float(), calibration, QuantizationOptions(bits=bits, method=method), args.device)
        seconds = (time.process_time() if args.device == "cpu" else time.perf_counter()) - start
        with tempfile.TemporaryDirectory() as folder:
            save_packed(model.to(dtype), result.grids, folder)
            size, quantized = measure(Path(folder), test, args.device)
        quality = [f"{quantized:.2f}", f"{quantized / original - 1:+.2%}"]
        rows.append([f"int{bits} {method}", result.details["group_size"], size, *quality, f"{seconds:.0f}"])
    print(hardware(args.device))
    clock = "CPU seconds" if args.device == "cpu" else "Seconds"
    print_table(["Weights", "Group", "MB", "Perplexity", "Change", clock], rows)


if __name__ == "__main__":
    main()
