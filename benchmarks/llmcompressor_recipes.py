"""One of llmcompressor's recipes, for `schemes.py`. It needs an environment of its own, and does not import entrenar.

python benchmarks/llmcompressor_recipes.py MODEL WINDOWS.json SCHEME RECIPE OUT
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "w8a8": "W8A8", "nvfp4": "NVFP4", "mxfp4": "MXFP4"}
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def main(name: str, windows: str, scheme: str, recipe: str, out: str) -> None:
    "`recipe` is rtn or gptq, after any of smooth+, awq+ and kv+."
    *first, last = recipe.split("+")
    settings = {"targets": "Linear", "scheme": PRESETS[scheme], "ignore": ["lm_head", r"re:.*\.gate$"]}
    settings |= {"kv_cache_scheme": KV_CACHE} if "kv" in first else {}
    steps = [SmoothQuantModifier(smoothing_strength=0.8)] if "smooth" in first else []
    steps += [AWQModifier()] if "awq" in first else []
    steps.append({"rtn": QuantizationModifier, "gptq": GPTQModifier}[last](**settings))
    rows = json.loads(Path(windows).read_bytes())
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    # float32, since a processor without bf16 would take ten times as long. The result is stored in the model's type.
    model = AutoModelForCausalLM.from_pretrained(name)
    stored, tokenizer = model.dtype, AutoTokenizer.from_pretrained(name)
    how = {"max_seq_length": len(rows[0]), "num_calibration_samples": len(rows)}
    oneshot(model=model.to(torch.float32), processor=tokenizer, dataset=data, recipe=steps, **how)
    for key, parameter in model.named_parameters():
        if parameter.dtype == torch.float32 and "global_scale" not in key:
            parameter.data = parameter.data.to(stored)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
