"""The peak memory of one-shot verbs on random Llama-shaped models in bf16, as their blocks double.

    python benchmarks/streaming.py --blocks 128 256 --work streaming

A block has 11.8 million parameters. A command's peak is the resident size
that the system reports, libraries and mapped files included.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from harness import hardware, in_own_process, peak_of, print_table
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from entrenar.testing import sample_text, tiny_tokenizer

SHORT = "--data {text} --samples 2 --seq-len 64 --batch-size 1 --max-windows 1"
COMMANDS = {
    "quantize": f"quantize {{model}} --bits 4 --method rtn {SHORT} --out {{out}}",
    "gptq": f"quantize {{model}} --bits 4 {SHORT} --out {{out}}",
    "prune": f"prune {{model}} --method wanda --sparsity 0.5 {SHORT} --out {{out}}",
    "export": "export {model} --type q8_0 --out {out}/model.gguf",
}


def save_random(folder: Path, blocks: int) -> int:
    "Write a model without ever holding it. Returns its bytes."
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = LlamaConfig(
        **sizes, vocab_size=260, num_hidden_layers=blocks, dtype="bfloat16", architectures=["LlamaForCausalLM"]
    )
    config.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None  # a base model
    tokenizer.save_pretrained(folder)
    with torch.device("meta"):
        shapes, files = [(name, one.shape) for name, one in LlamaForCausalLM(config).named_parameters()], {}
    torch.manual_seed(0)
    for start in range(0, len(shapes), 90):
        part = {
            name: 0.02 * torch.randn(shape) if len(shape) > 1 else torch.ones(shape)
            for name, shape in shapes[start : start + 90]
        }
        save_file(
            {name: one.bfloat16() for name, one in part.items()},
            folder / (file := f"model-{start:05}-of-all.safetensors"),
        )
        files |= dict.fromkeys(part, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, nargs="+", default=[128, 256])
    parser.add_argument("--verbs", nargs="+", choices=COMMANDS, default=["quantize", "prune", "export"])
    parser.add_argument("--work", type=Path, required=True)
    args, rows = parser.parse_args(), []
    places = {name: args.work / name for name in ("model", "out", "text")}
    for blocks in args.blocks:
        size = save_random(places["model"], blocks)
        places["text"].write_text(sample_text(), "utf-8")
        for verb in args.verbs:
            peak, seconds = in_own_process(peak_of, COMMANDS[verb].format(**places))
            rows.append([verb, blocks, f"{size / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{seconds:.0f}"])
            print(*rows[-1], flush=True)
            shutil.rmtree(places["out"])
        shutil.rmtree(places["model"])
    print(hardware())
    print_table(["Verb", "Blocks", "File, MB", "Peak, MB", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
