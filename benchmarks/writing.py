"""How fast a model writes its own data, and what it writes.

python benchmarks/writing.py HuggingFaceTB/SmolLM2-135M-Instruct --tokens 14000 --length 256 --out written.jsonl
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from entrenar.data.corpus import load_corpus
from entrenar.generation.authors import Author, ChatAuthor
from entrenar.options.verbs import PipelineOptions
from entrenar.pipeline.generated import write_records
from entrenar.pipeline.opening import with_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=14_000)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--out", type=Path, default=Path("written.jsonl"))
    given = parser.parse_args()

    context = with_models(given.model, None, None, PipelineOptions(device="cpu"))
    tokenizer = context.original.tokenizer
    author = (ChatAuthor if tokenizer.chat_template else Author)(tokenizer, given.length, context.options.seed)
    with tempfile.TemporaryDirectory() as work:
        began = time.process_time()
        counts = write_records(author, given.tokens, [], context, Path(work), given.out)
        seconds = time.process_time() - began
    if counts is None:
        raise SystemExit(1)
    learnt = sum(sum(example.is_target) for example in load_corpus(given.out, tokenizer).examples(given.length))
    counts |= {"cpu_ms_per_token": 1000 * seconds / counts["tokens"], "share_learnt": learnt / counts["tokens"]}
    print(json.dumps(counts | {"share_of_windows_filled": counts["tokens"] / counts["records"] / given.length}))


if __name__ == "__main__":
    main()
