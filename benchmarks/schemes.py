"""FP8, W8A8, NVFP4, MXFP4 and MLX: entrenar beside llmcompressor and mlx-lm, by their KL from the original.

python benchmarks/schemes.py --calibration wikitext2-valid.txt --test wikitext2-test.txt --work schemes \
    --peer-python llmcompressor-env/bin/python --ours nvfp4 mlx:4 --theirs nvfp4:gptq mlx:4

What is already in --work is not made again.
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from harness import CALIBRATION_WINDOWS, TEST_WINDOWS, WINDOW, divergence, hardware, made, print_table, text_windows
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar import Pipeline
from entrenar.formats.mlx_runtime import mlx  # which imports MLX with a quick BLAS
from entrenar.steps.export_steps import export_steps


@torch.no_grad()
def in_transformers(folder: Path) -> Any:
    "Stock loading, which rounds the activations too. It unpacks FP4 to bf16 on the first pass, and goes on in float32."
    is_fp4 = "fp4-pack" in (folder / "config.json").read_text("utf-8")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if is_fp4 else torch.float32)
    model(torch.tensor([[1]]))
    return model.to(torch.float32)


def in_mlx(folder: Path) -> Any:
    "mlx-lm's model in float32, with the weights that it decodes."
    mx = mlx()
    model, _ = mlx("mlx_lm.utils").load_model(folder)
    model.set_dtype(mx.float32)
    mlx("mlx_lm.utils").dequantize_model(model)
    return lambda input_ids, **_: SimpleNamespace(logits=torch.tensor(np.array(model(mx.array(input_ids.numpy())))))


def theirs(args: argparse.Namespace, name: str, folder: Path) -> None:
    scheme, recipe = name.split(":")
    if scheme == "mlx":
        source = Path(hf_hub_download(args.model, "config.json")).parent
        mlx("mlx_lm").convert(str(source), str(folder), quantize=True, q_bits=int(recipe))
    else:
        script = Path(__file__).with_name("llmcompressor_recipes.py")
        command = [args.peer_python, script, args.model, args.work / "windows.json", scheme, recipe, folder]
        subprocess.run(command, check=True, capture_output=True)


def ours(args: argparse.Namespace, name: str, folder: Path) -> None:
    format, _, kind = name.rpartition(":")
    choice = {"size": kind} if kind.endswith("B") else {"type": f"{kind}bit" if format == "mlx" else kind}
    windows = {"calibration_samples": CALIBRATION_WINDOWS, "calibration_seq_len": WINDOW, "spread": False}
    steps = export_steps(format or "vllm", **choice, **windows)
    Pipeline(steps).run(args.model, args.calibration, folder, eval_data="builtin", evaluate=False, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--ours", nargs="*", default=[], help="a scheme, a size such as 130MB, mlx:BITS or mlx:SIZE")
    parser.add_argument("--theirs", nargs="*", default=[], help="SCHEME:RECIPE for llmcompressor, or mlx:BITS")
    parser.add_argument("--peer-python", default="python", help="that of the environment which has llmcompressor")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    tokenizer, rows = AutoTokenizer.from_pretrained(args.model), []
    windows = text_windows(args.calibration, tokenizer, CALIBRATION_WINDOWS)
    (args.work / "windows.json").write_text(json.dumps(windows.tolist()))
    test = text_windows(args.test, tokenizer, TEST_WINDOWS)
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for make, name in [*((theirs, name) for name in args.theirs), *((ours, name) for name in args.ours)]:
        folder = args.work / f"{make.__name__}-{name.replace(':', '-')}"
        seconds = made(folder, partial(make, args, name, folder))["processor"]
        if not (record := folder.with_suffix(".kl.json")).exists():
            model = (in_mlx if name.startswith("mlx") else in_transformers)(folder)
            record.write_text(json.dumps(float(divergence(original, model, test).mean())))
        size = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
        rows.append([folder.name, f"{size / 1e6:.2f}", f"{json.loads(record.read_text()):.4f}", round(seconds)])
    print(hardware())
    print_table(["Folder", "MB", "KL", "Processor seconds"], rows)


if __name__ == "__main__":
    main()
