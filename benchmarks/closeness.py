"""How close the results of whole commands are to their original, in stock transformers.

    python benchmarks/closeness.py openai-community/gpt2 RUN... --text wikitext2-test.txt
    python benchmarks/closeness.py HuggingFaceTB/SmolLM2-135M-Instruct RUN...

Without --text it measures on chats, and prints some answers.
"""

import argparse

import torch
from chats import PROMPTS, chat_divergence, greedy_answers, is_broken
from harness import TEST_WINDOWS, divergence, perplexity, print_table, text_windows
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--text")
    args = parser.parse_args()
    tokenizer, rows = AutoTokenizer.from_pretrained(args.original), []
    original = AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32)
    models = {run: AutoModelForCausalLM.from_pretrained(run, dtype=torch.float32) for run in args.runs}
    if args.text:
        windows = text_windows(args.text, tokenizer, TEST_WINDOWS)
        for run, model in models.items():
            rows.append(
                [run, f"{divergence(original, model, windows).mean():.4f}", f"{perplexity(model, windows):.2f}"]
            )
        return print_table(["Run", "KL", "Perplexity"], rows)
    expected = greedy_answers(original, tokenizer)
    for run, model in {args.original: original, **models}.items():
        own = expected if model is original else greedy_answers(model, tokenizer)
        texts = [tokenizer.decode(answer, skip_special_tokens=True) for _, answer in own]
        kl = 0 if model is original else chat_divergence(original, model, expected)
        rows.append([run, f"{kl:.3f}", f"{sum(map(is_broken, texts))} of {len(texts)}"])
        print(
            f"\n{run}", *(f"> {prompt}\n{text!r}" for prompt, text in zip(PROMPTS[:8], texts, strict=False)), sep="\n"
        )
    return print_table(["Run", "KL on chats", "Answers that loop or are empty"], rows)


if __name__ == "__main__":
    main()
