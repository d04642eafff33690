"""An embedder as a low-bit GGUF: entrenar's against llama.cpp's own, by the vectors that llama-embedding gives.

python benchmarks/gguf_embedder.py sentence-transformers/all-MiniLM-L6-v2 --calibration stsb-train.csv \
    --sentences stsb-test.csv --text wikitext2-test.txt --theirs Q4_0:q4_0 Q4_0 Q4_K_M --work minilm

llama-imatrix, llama-quantize and llama-embedding must be on PATH. What is already in --work is not made again.
"""

import argparse
import csv
import json
import random
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import hardware, print_table
from llama_cpp import run, run_until
from low_bit import made
from sentence_transformers import SentenceTransformer

import entrenar


def sentences(file: Path) -> list[str]:
    "The first of each pair, in a random order."
    with file.open(encoding="utf-8", newline="") as rows:
        texts = list(dict.fromkeys(row[0].strip() for row in csv.reader(rows)))
    return random.Random(0).sample(texts, len(texts))


def their_vectors(file: Path, texts: list[str], width: int) -> torch.Tensor:
    "A few texts at a time, and again until they are whole, since the program's logging thread can drop numbers."
    if not (record := file.with_suffix(".vectors.json")).exists():
        prompts, vectors = file.with_suffix(".txt"), []
        flags = ["-c", 512, "-b", 512, "-t", torch.get_num_threads(), "--no-escape", "--embd-output-format", "array"]
        for start in range(0, len(texts), 4):
            prompts.write_text("\n".join(texts[start : start + 4]), encoding="utf-8")
            whole = rf"\[(\[(-?\d\.\d{{7}}(,|(?=\]))){{{width}}}\],?){{{len(texts[start : start + 4])}}}\]"
            printed = run_until(whole, "llama-embedding", "-m", file, "-f", prompts, "--no-warmup", *flags, tries=20)
            vectors += json.loads(printed[0])
        record.write_text(json.dumps(vectors))
    return torch.tensor(json.loads(record.read_text()))


def distances(ours: torch.Tensor, original: torch.Tensor) -> list[str]:
    "One minus the cosine, with its standard error; and the share of each text's ten nearest that stay so."
    losses = 1 - F.cosine_similarity(ours.double(), original.double())
    new, old = ((vectors @ vectors.T).fill_diagonal_(-1).topk(10).indices for vectors in (ours, original))
    kept = (new[:, :, None] == old[:, None]).any(-1).double().mean()
    return [f"{losses.mean():.5f} ± {losses.std() / len(losses) ** 0.5:.5f}", f"{kept:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True, help="a CSV file of pairs of sentences")
    parser.add_argument("--sentences", type=Path, required=True, help="another, to score")
    parser.add_argument("--text", type=Path, required=True, help="paragraphs of another kind, to score")
    parser.add_argument("--theirs", nargs="+", required=True, help="llama.cpp's files: TYPE, or TYPE:EMBEDDING_TYPE")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    args = parser.parse_args()

    (work := args.work).mkdir(parents=True, exist_ok=True)
    model, calibration, files = SentenceTransformer(args.model, device="cpu"), sentences(args.calibration), {}
    unseen = [text for text in sentences(args.sentences) if text not in set(calibration)][:400]
    lines = (line.strip() for line in args.text.read_text(encoding="utf-8").splitlines())
    paragraphs = [line for line in lines if 300 < len(line) < 700][::8][:100]
    original = model.encode(texts := unseen + paragraphs, convert_to_tensor=True, normalize_embeddings=True)

    export = partial(entrenar.export, args.model, overwrite=True, evaluate=False)
    files["f16"] = (full := work / "f16.gguf"), made(full, partial(export, out=full, type="f16"))
    (text := work / "calibration.txt").write_text(" ".join(calibration[:1200]), encoding="utf-8")
    gathering = ["-m", full, "-f", text, "-o", matrix := work / "imatrix.gguf", "-c", 64, "-b", 64, "-t", 1, "--no-ppl"]
    unframed = ["--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]  # or it refuses an encoder
    made(matrix, partial(run, "llama-imatrix", *gathering, *unframed))
    for name in args.theirs:
        kind, _, embedding = name.partition(":")
        theirs, ours = work / f"{kind}-{embedding}.gguf", work / f"entrenar-{kind}-{embedding}.gguf"
        choice = ["--imatrix", matrix, *(["--token-embedding-type", embedding] if embedding else [])]
        files[f"llama.cpp {name}"] = (
            theirs,
            made(theirs, partial(run, "llama-quantize", *choice, full, theirs, kind, 1)),
        )
        files[f"entrenar at the size of {name}"] = (
            ours,
            made(ours, partial(export, calibration, ours, size=theirs.stat().st_size)),
        )

    rows, split = [], len(unseen)
    for name, (file, seconds) in files.items():
        vectors = their_vectors(file, texts, original.shape[1])
        figures = [*distances(vectors[:split], original[:split]), *distances(vectors[split:], original[split:])]
        rows.append([name, f"{file.stat().st_size / 1e6:.2f}", *figures, round(seconds["processor"])])
    print(hardware(), f"{split} sentences and {len(paragraphs)} paragraphs.")
    print_table(
        ["File", "MB", "1 - cosine, sentences", "10 nearest", "1 - cosine, paragraphs", "10 nearest", "Seconds"], rows
    )


if __name__ == "__main__":
    main()
