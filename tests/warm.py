"""Import once what most tests need, and then let the garbage collector pass it by.

torch and transformers make millions of objects that never die, and each full collection would walk through them all.
"""

import gc
import importlib

gc.disable()
for name in ("matplotlib.pyplot", "scipy.stats", "peft", "compressed_tensors", "torch.distributed.fsdp"):
    importlib.import_module(name)
for family in ("llama", "gpt2", "bert"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
gc.freeze()
gc.set_threshold(20_000)
gc.enable()
