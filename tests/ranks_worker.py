"""Run by test_ranks.py, alone and under torchrun: the same trainings, at the same global batch."""

import os
import signal
import sys
from pathlib import Path

from safetensors.torch import save_file

import entrenar
from entrenar import DistillationLoss, DistillationTrainer, Example, FineTuneConfig, Full, LoRA, TrainerConfig
from entrenar.testing import sample_text, tiny_model, tiny_tokenizer

root, rank, processes = Path(sys.argv[1]), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
# Nine rows in steps of four leave a last step of one row, and the rows have from 1 to 9 targets.
rows = [Example(list(range(10 * length, 11 * length))) for length in range(2, 11)]


class Interrupt:
    def on_gradients(self, trainer):
        if trainer.state.global_step == 2 and rank == processes - 1:  # only one process gets the signal
            signal.raise_signal(signal.SIGINT)


def train(name, method, fsdp=False, interrupted=False, hidden=False):
    def attempt(callbacks):
        tune = FineTuneConfig(method, 1e-3, batch_size=2 // processes, gradient_accumulation_steps=2, dropout=False)
        tune.gradient_checkpointing = fsdp
        progressive = entrenar.ProgressiveDistillation() if hidden else None
        config = TrainerConfig(
            DistillationLoss(2, 0.5), progressive, None, tune, root / name, 2, eval_every_n_steps=2, fsdp=fsdp
        )
        student = tiny_model(seed=1, num_hidden_layers=2, hidden_size=16, tie_word_embeddings=True)
        trainer = DistillationTrainer(config, tiny_model(initializer_range=0.1), student, callbacks=callbacks)
        trainer.fit(rows, rows[:3], resume=True)
        return trainer.student

    if interrupted:
        try:
            attempt([Interrupt()])
            sys.exit("The run was not interrupted.")
        except KeyboardInterrupt:
            pass
    weights = {key: value.detach().clone() for key, value in attempt([]).state_dict().items()}
    save_file(weights, root / f"{name}.{rank}.safetensors")


for strategy in ("ddp", "fsdp") if processes > 1 else ("ddp",):
    fsdp = strategy == "fsdp"
    train(f"{strategy}-full", Full(), fsdp)
    train(f"{strategy}-lora", LoRA(2, target_modules=["lm_head", "q_proj"]), fsdp)
    train(f"{strategy}-hidden", Full(), fsdp, hidden=True)
    train(f"{strategy}-resumed", Full(), fsdp, hidden=True, interrupted=True)

    source = tiny_model(tie_word_embeddings=True, initializer_range=0.1)
    sizes = {"steps": 3, "batch_size": 4 // processes, "seq_len": 32, "max_windows": 2, "fsdp": fsdp}
    sizes["tokenizer"] = tiny_tokenizer()
    entrenar.prune(
        source, [sample_text()], root / f"{strategy}-prune", pattern="2:4", method="wanda", samples=4, **sizes
    )
    if not fsdp:
        entrenar.distill(source, [sample_text()], root / "ddp-cached", cache=root / "cache", **sizes)
