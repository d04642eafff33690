"""llmcompressor's GPTQ, for quantization.py, which starts this with the Python of that package's own environment.

    python gptq_peer.py MODEL WINDOWS.json GROUP FOLDER

It saves the model in FOLDER, with its weights on their grids, and prints the CPU seconds of quantizing.
"""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, PreTrainedModel


def quantize(model: PreTrainedModel, rows: list[list[int]], group: int) -> None:
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": group}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows), max_seq_length=len(rows[0]))


if __name__ == "__main__":
    name, windows, group, folder = sys.argv[1:]
    rows, model = (
        json.loads(Path(windows).read_bytes()),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    began = time.process_time()
    quantize(model, rows, int(group))
    seconds = time.process_time() - began
    plain, rounded = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), model.state_dict()
    plain.load_state_dict({key: rounded[key] for key in plain.state_dict()})
    plain.save_pretrained(folder)
    print(seconds)
