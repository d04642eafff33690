"""What a teacher with another tokenizer adds to training on the text that it wrote.

Both students take the same batches of that text, one with --alpha 0 and one with --alpha 1. Each has the learning
rate that does best on validation text. The test texts are then measured once, with stock transformers.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import hardware, print_table, text_windows
from scipy.stats import bootstrap
from transformers import AutoModelForCausalLM, AutoTokenizer

import entrenar

LENGTH, BATCH, VALID, TEST, REAL = 64, 4, 24, 48, 24
ALPHAS = {"labels alone": 0.0, "with the teacher": 1.0}


def load(name: str | Path) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def written(teacher: str, count: int, path: Path) -> list[str]:
    "The openings of `count` documents, sampled from the teacher's whole distribution."
    if not path.exists():
        model, tokenizer = load(teacher)
        torch.manual_seed(0)
        start = torch.full((count, 1), tokenizer.eos_token_id)
        sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": LENGTH, "max_new_tokens": LENGTH}
        ids = model.generate(start, attention_mask=torch.ones_like(start), pad_token_id=0, **sampling)
        path.write_text(json.dumps(tokenizer.batch_decode(ids, skip_special_tokens=True)))
    return json.loads(path.read_text())


@torch.no_grad()
def losses(model: Any, rows: list[list[int]]) -> np.ndarray:
    "For each row, its summed loss and the number of tokens behind it: (2, rows)."
    means = [model(input_ids=(ids := torch.tensor([row])), labels=ids, use_cache=False).loss.item() for row in rows]
    counts = np.array([len(row) - 1 for row in rows])
    return np.stack([means * counts, counts])


def mean(sums: np.ndarray, counts: np.ndarray, axis: int = -1) -> Any:
    return sums.sum(axis) / counts.sum(axis)


def difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    "With a 95% interval, from resampling the texts in pairs."
    paired = (ours[0] - theirs[0], ours[1])
    low, high = bootstrap(paired, mean, paired=True, rng=np.random.default_rng(0)).confidence_interval
    return f"{mean(*paired):+.3f} ({low:+.3f} to {high:+.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", required=True, help="a file of text that people wrote, to measure on as well")
    parser.add_argument("--out", required=True, type=Path, help="a folder for the text and the runs, which are reused")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-5, 1e-4, 3e-4], help="each is given as --lr")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    texts = written(args.teacher, TEST + VALID + BATCH * args.steps, args.out / "texts.json")
    untrained, tokenizer = load(args.student)
    # As ids, because a text would get an end token where the teacher was merely cut off. Each row opens with the
    # token that the teacher wrote from: without it, the teacher would be asked about another context than it had.
    rows = [[tokenizer.eos_token_id, *ids][:LENGTH] for ids in tokenizer(texts).input_ids]
    test, valid, train = rows[:TEST], rows[TEST : TEST + VALID], rows[TEST + VALID :]

    models, best = {"untrained": untrained}, dict.fromkeys(ALPHAS, math.inf)
    for name, alpha in ALPHAS.items():
        for rate in args.rates:
            folder, began = args.out / f"alpha-{alpha:g}-lr-{rate:g}", time.process_time()
            if not (folder / "config.json").exists():
                options = {"steps": args.steps, "batch_size": BATCH, "seq_len": LENGTH, "alpha": alpha, "lr": rate}
                options["eval_every"] = args.steps - 1  # a run that validates is spared two passes over a larger sample
                entrenar.distill(args.teacher, train, folder, student=args.student, eval_data=valid[:1], **options)
            seconds, model = time.process_time() - began, load(folder)[0]
            loss = mean(*losses(model, valid))
            print(f"{name}, rate {rate:g}: validation loss {loss:.3f}, {seconds:.0f} s of CPU", flush=True)
            if loss < best[name]:
                models[name], best[name] = model, loss

    table = []
    for title, held_out in (
        ("the teacher's", test),
        ("real", text_windows(args.real, tokenizer, REAL, LENGTH).tolist()),
    ):
        found = {name: losses(model, held_out) for name, model in models.items()}
        gap = difference(found["with the teacher"], found["labels alone"])
        table.append([title, *(f"{mean(*one):.3f}" for one in found.values()), gap])
    print(f"Nats a token, after {sum(map(len, train)):,} tokens of training, on {hardware()}.")
    print_table(["Test text", *models, "difference"], table)

    for name, model in models.items():
        torch.manual_seed(0)
        prompt = tokenizer("In 1969, the first", return_tensors="pt")
        (ids,) = model.generate(**prompt, do_sample=True, temperature=0.7, max_new_tokens=40, pad_token_id=0)
        print(f"{name}: {tokenizer.decode(ids)!r}")


if __name__ == "__main__":
    main()
