"""Set up a process of pytest or of the notebook tests: hide any GPU, and import once what most tests need.

The tests assert a CPU's numbers. They meet a card only through simulated_gpu.py, and `make gpu` checks a real one.
torch and transformers make millions of objects that never die, so the garbage collector is told to pass them by.
"""

import gc
import importlib
import os
from contextlib import ExitStack
from unittest.mock import patch

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # which holds for the programs that a test starts, too
gc.disable()
importlib.import_module("torch").backends.mps.is_available = lambda: False
for name in (
    "matplotlib.pyplot",
    "scipy.stats",
    "peft",
    "compressed_tensors",
    "torch.distributed.fsdp",
    "entrenar.pipeline.runner",
):
    importlib.import_module(name)
for family in ("llama", "gpt2", "bert"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
gc.freeze()
gc.set_threshold(20_000)
gc.enable()


def hasty_timings():
    "A context in which a timing is taken as it first comes. Waiting for steady ones on a busy machine is slow."
    patches = ExitStack()
    for name in ("evaluation.cost.are_steady", "steps.evaluate.are_steady", "steps.evaluate.is_steady"):
        patches.enter_context(patch(f"entrenar.{name}", lambda *_: True))
    return patches
