"""Merge the same models with entrenar and with mergekit, and compare the results, the time and the peak memory.

python -m venv mergekit-env && mergekit-env/bin/pip install mergekit
python benchmarks/merging.py --mergekit mergekit-env/bin/mergekit-yaml

mergekit is LGPL, so it is only run, as a program in an environment of its own. Both are measured as whole commands.

python benchmarks/merging.py --blocks 4 12 36

folds a LoRA adapter into models of those depths instead, to show what the peak memory follows.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import hardware, in_own_process, peak_bytes, print_table, reset_peak
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrenar.merging.streaming import Merger
from entrenar.options.verbs import MergingOptions
from entrenar.testing import save_tiny

DENSITY, WEIGHTS = 0.5, (0.7, 0.3)


def make_inputs(base: str, tuned: str, folder: Path) -> None:
    "The base and two fine-tunes, in fp32. Seeded noise makes the second, and leaves few equal changes to choose among."
    for seed, (name, source, noise) in enumerate([("base", base, 0), ("a", tuned, 0.002), ("b", base, 0.01)]):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.data += noise * torch.randn_like(parameter)
        model.save_pretrained(folder / name)
        AutoTokenizer.from_pretrained(base).save_pretrained(folder / name)


def cost(*command: Any) -> tuple[float, float]:
    "The CPU seconds and the peak resident MB of a command."
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{command[0]} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def recipe(method: str, base: Path, models: list[Path], weights: list[float]) -> dict[str, Any]:
    "The same merge, as a mergekit config."
    if method == "slerp":
        settings = {
            "models": [{"model": str(m)} for m in models],
            "base_model": str(models[0]),
            "parameters": {"t": weights[1]},
        }
    else:
        extra = {"density": DENSITY} if method == "ties" else {}
        entries = [
            {"model": str(m), "parameters": {"weight": w, **extra}} for m, w in zip(models, weights, strict=True)
        ]
        settings = {"models": entries, **({"base_model": str(base)} if method == "ties" else {})}
    return {"merge_method": method, "dtype": "float32", **settings}


def agreement(ours: Path, theirs: Path) -> list[str]:
    "The distance between two results relative to their size, and how many weights differ by more than 0.1%."
    a, b = ({k: t for file in f.glob("*.safetensors") for k, t in load_file(file).items()} for f in (ours, theirs))
    distance = sum(float((a[k] - b[k]).square().sum()) for k in a) / sum(float(b[k].square().sum()) for k in a)
    return [f"{distance**0.5:.0e}", str(sum(int((~a[k].isclose(b[k], rtol=1e-3, atol=1e-5)).sum()) for k in a))]


def make_adapter(blocks: int, folder: Path) -> None:
    "A random Llama of width 1,024 in fp32, and an adapter of rank 8 on every linear layer of its blocks."
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 256, "num_hidden_layers": blocks}
    model = AutoModelForCausalLM.from_pretrained(save_tiny(folder / "base", **sizes))
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder / "adapter")


def fold(folder: Path) -> list[str]:
    "The MB of the model and of the adapter, then the CPU seconds and the added peak MB of merging them."
    before, start = reset_peak(), time.process_time()
    Merger([folder / "adapter"], MergingOptions(shard_mb=50)).save(folder / "out")
    seconds, added = time.process_time() - start, peak_bytes() - before
    sizes = [sum(file.stat().st_size for file in (folder / name).glob("*.safetensors")) for name in ("base", "adapter")]
    return [*(f"{size / 1e6:,.0f}" for size in sizes), f"{seconds:.1f}", f"{added / 1e6:,.0f}"]


def adapter_memory(depths: list[int]) -> None:
    rows = []
    for blocks in depths:
        with tempfile.TemporaryDirectory() as temporary:
            in_own_process(make_adapter, blocks, Path(temporary))
            rows.append([blocks, *in_own_process(fold, Path(temporary))])
    print(hardware())
    print_table(["Blocks", "Model MB", "Adapter MB", "CPU seconds", "Added peak MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--mergekit", type=Path, help="the mergekit-yaml program")
    which.add_argument("--blocks", type=int, nargs="+", help="depths of the models to fold an adapter into")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tuned", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each command; the table has their medians")
    parser.add_argument("--device", default="cpu", help="for mergekit; entrenar always merges on the CPU")
    args = parser.parse_args()
    if args.blocks:
        adapter_memory(args.blocks)
        return

    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # A child's peak memory starts at its parent's, so the parent never holds a model.
        in_own_process(make_inputs, args.base, args.tuned, folder)
        for method, count in [("linear", 2), ("slerp", 2), ("ties", 2), ("linear", 6)]:
            models, weights = [folder / f"{method}-{count}-{n}" for n in range(count)], list(WEIGHTS) * (count // 2)
            for model, source in zip(models, "ab" * (count // 2), strict=True):
                model.symlink_to(folder / source)
            (folder / "recipe.yml").write_text(json.dumps(recipe(method, folder / "base", models, weights)))
            ours = [
                Path(sys.executable).with_name("entrenar"),
                "merge",
                *models,
                "--method",
                method,
                "--weights",
                *weights,
            ]
            ours += ["--base", folder / "base", "--density", DENSITY] if method == "ties" else []
            ours += ["--overwrite", "--out", folder / "ours"]
            theirs = [args.mergekit, folder / "recipe.yml", folder / "theirs", "--device", args.device]
            runs = [(*cost(*ours), *cost(*theirs)) for _ in range(args.rounds)]
            seconds, memory, their_seconds, their_memory = map(statistics.median, zip(*runs, strict=True))
            figures = [f"{seconds:.1f}", f"{their_seconds:.1f}", f"{memory:,.0f}", f"{their_memory:,.0f}"]
            rows.append([method, count, *in_own_process(agreement, folder / "ours", folder / "theirs"), *figures])
    print(hardware(args.device))
    costs = ["CPU seconds", "mergekit's", "Peak MB", "mergekit's"]
    print_table(["Method", "Models", "Relative distance", "Weights that differ", *costs], rows)


if __name__ == "__main__":
    main()
