"""What a student gains from each kind of target, at equal tokens, and what a teacher cache costs it.

The student is blocks 0, 2, 4, 7, 9 and 11 of GPT-2. Every row sees the same batches in the same order.
"""

import argparse
import tempfile
from functools import partial

from harness import print_table, text_windows

from entrenar import Dataset, DistillationTrainer, Example
from entrenar.distillation.cache import CachedTeacher
from entrenar.evaluation.quality import measure_quality
from entrenar.models.loading import load_model, load_tokenizer
from entrenar.models.surgery import keep_blocks
from entrenar.options.verbs import RunOptions
from entrenar.steps.distill import trainer_config

MODEL, BLOCKS = "openai-community/gpt2", [0, 2, 4, 7, 9, 11]
ROWS = {
    "untrained": {"steps": 0},
    "labels": {"alpha": 0.0, "hidden_weight": 0.0},
    "logits": {"hidden_weight": 0.0},
    "logits+hidden": {"hidden_weight": 1.0},
    "hidden-cache": {"hidden_weight": 0.0, "cache_kind": "hidden"},
    "topk-cache": {"hidden_weight": 0.0, "cache_kind": "topk"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="a text file to train on")
    parser.add_argument("--test", required=True, help="a text file to measure on")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=list(ROWS))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--test-windows", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    tokenizer, load = load_tokenizer(MODEL), partial(load_model, MODEL, device=args.device)
    train, test = (
        Dataset(path, map(Example, text_windows(path, tokenizer, count, args.seq_len)))
        for path, count in ((args.train, 4 * args.steps), (args.test, args.test_windows))
    )
    teacher, table = load(), []
    for name in args.rows:
        options = RunOptions(**{"steps": args.steps, "lr": 3e-4, "device": args.device, **ROWS[name]})
        keep_blocks(student := load(), BLOCKS)
        with tempfile.TemporaryDirectory() as folder:
            cache = CachedTeacher(folder, lambda: teacher, {}, options.cache_kind) if "cache" in name else None
            config = trainer_config(options, options, args.seq_len, None)
            DistillationTrainer(config, cache or teacher, student, tokenizer=tokenizer, kept_blocks=BLOCKS).fit(train)
            mass = cache.summary.get("kept_mass") if cache else None
        found = measure_quality(student, test, teacher)
        figures = [f"{found['kl']:.4f}", f"{found['top1_agreement']:.1%}", f"{found['perplexity']:.1f}"]
        table.append([name, *figures, f"{mass:.1%}" if mass else ""])
        print(*table[-1], flush=True)
    print(f"The teacher's perplexity is {found['against']['perplexity']:.1f}.")
    print_table(["Target", "KL", "Top-1 agreement", "Perplexity", "Mass kept"], table)


if __name__ == "__main__":
    main()
