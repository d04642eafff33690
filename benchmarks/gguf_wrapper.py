"""A wrapper as two GGUF files: entrenar's against llama.cpp's own of the same size, on text and on pictures, in llama.cpp.

python benchmarks/gguf_wrapper.py HuggingFaceTB/SmolVLM-256M-Instruct --calibration wikitext2-valid.txt \
    --text wikitext2-test.txt --pictures a.jpg b.jpg --theirs Q4_K_M --work smolvlm

Text is scored as in low_bit.py. llama.cpp's programs must be on PATH. What is already in --work is not made again.
"""

import argparse
import base64
import json
import math
import shutil
import statistics
from functools import partial
from pathlib import Path

import gguf
import torch
from harness import WINDOW, hardware, print_table
from llama_cpp import run
from low_bit import CHUNKS, divergence, made, write_calibration

import entrenar
from entrenar.formats.gguf_runtime import _serving

QUESTION, ANSWER_TOKENS = "Describe this picture.", 40


def mmproj(file: Path) -> Path:
    return file.with_name(f"mmproj-{file.name}")


def with_one_tile(towers: Path, copy: Path) -> Path:
    "A copy that has llama.cpp scale a picture to one tile, and not to sixteen."
    fields = gguf.GGUFReader(shutil.copyfile(towers, copy), "r+").fields
    if longest := fields.get("clip.vision.preproc_image_size"):
        longest.parts[-1][0] = fields["clip.vision.image_size"].contents()
    return copy


def predictions(file: Path, towers: Path, pictures: list[Path], record: Path, answers: list[list[str]] | None) -> dict:
    "The likeliest tokens at each place of each answer. With no `answers`, the file writes them."
    if record.exists():
        return json.loads(record.read_text())
    small, written, places = with_one_tile(towers, record.with_suffix(".gguf")), [], []
    with _serving(
        ["-m", file, "--mmproj", small, "-np", 1, "-c", 2048, "-t", torch.get_num_threads(), "--no-warmup"]
    ) as server:
        chat = [{"role": "user", "content": server.ask("/props")["media_marker"] + QUESTION}]
        start = server.ask("/apply-template", {"messages": chat})["prompt"]
        for number, picture in enumerate(pictures):
            media, answer = [base64.b64encode(picture.read_bytes()).decode()], []
            for place in range(len(answers[number]) if answers else ANSWER_TOKENS):
                prompt = {"prompt_string": start + "".join(answer), "multimodal_data": media}
                body = {"prompt": prompt, "n_predict": 1, "n_probs": 200, "temperature": 0, "cache_prompt": True}
                (first,) = server.ask("/completion", body)["completion_probabilities"]
                places.append({str(token["id"]): token["logprob"] for token in first["top_logprobs"]})
                answer.append(answers[number][place] if answers else first["token"])
                if not answer[-1]:  # the end of its turn
                    break
            written.append(answer)
    small.unlink()
    record.write_text(json.dumps(result := {"answers": written, "places": places}))
    return result


def on_pictures(original: dict, other: dict) -> str:
    "The mean KL over the tokens that both list, with the rest as one more, and its standard error."
    divergences = []
    for p, q in zip(original["places"], other["places"], strict=True):
        pairs = [(math.exp(p[token]), math.exp(q[token])) for token in p.keys() & q.keys()]
        pairs.append(tuple(max(1 - sum(side), 1e-7) for side in zip(*pairs, strict=True)))
        divergences.append(sum(a * math.log(a / b) for a, b in pairs))
    return f"{statistics.mean(divergences):.4f} ± {statistics.stdev(divergences) / len(divergences) ** 0.5:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True, help="the text to draw calibration windows from")
    parser.add_argument("--text", type=Path, required=True, help="the text to score")
    parser.add_argument("--pictures", type=Path, nargs="+", required=True, help="the first is also described")
    parser.add_argument("--theirs", nargs="+", default=["Q4_K_M"], help="llama.cpp's types, which set the sizes")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    args = parser.parse_args()

    (work := args.work).mkdir(parents=True, exist_ok=True)
    full, logits, matrix, text = (work / name for name in ("f16.gguf", "logits.bin", "imatrix.gguf", "calibration.txt"))
    flags = ["-c", WINDOW, "-b", WINDOW, "-t", (threads := torch.get_num_threads())]
    made(text, partial(write_calibration, args.model, args.calibration, work))
    for file, kind in ((full, "f16"), (plain := work / "q8_0.gguf", "q8_0")):
        made(file, partial(entrenar.export, args.model, out=file, type=kind, overwrite=True, evaluate=False))
    scoring = ["-m", full, "-f", args.text, "--chunks", CHUNKS, "--kl-divergence-base", logits]
    made(logits, partial(run, "llama-perplexity", *scoring, *flags))
    made(
        matrix,
        partial(run, "llama-imatrix", "-m", full, "-f", text, "-o", matrix, "--process-output", "--no-ppl", *flags),
    )

    files = {"f16, with the towers in q8_0": (full, mmproj(plain))}
    for kind in args.theirs:  # llama-quantize takes no mmproj, so its file gets the same one as ours
        made(
            theirs := work / f"{kind}.gguf",
            partial(run, "llama-quantize", "--imatrix", matrix, full, theirs, kind, threads),
        )
        size, out = theirs.stat().st_size + mmproj(plain).stat().st_size, work / f"entrenar-{kind}"
        options = {"size": size, "format": "gguf", "steps": 0, "eval_data": work / "spare.txt", "overwrite": True}
        seconds = made(out, partial(entrenar.compress, args.model, text, out, **options))
        files[f"llama.cpp {kind}"] = theirs, mmproj(plain)
        files[f"entrenar at its size, {seconds['processor']:.0f} s"] = (ours := out / "model.gguf"), mmproj(ours)

    original, rows = predictions(full, mmproj(full), args.pictures, work / "pictures.json", None), []
    for name, (file, towers) in files.items():
        seen = predictions(file, towers, args.pictures, file.with_suffix(".pictures.json"), original["answers"])
        sizes = [f"{each.stat().st_size / 1e6:.2f}" for each in (file, towers)]
        rows.append(
            [name, *sizes, "" if file == full else divergence(file, logits, flags), on_pictures(original, seen)]
        )
    print(hardware(), f"{len(original['places'])} predictions after pictures.")
    print_table(["Files", "MB", "MB of the mmproj", "KL on text", "KL after pictures"], rows)
    asking = ["--image", args.pictures[0], "--prompt", QUESTION, "--jinja", "--temp", 0, "-n", 60, "-t", threads]
    print(run("llama-mtmd-cli", "--model", ours, "--mmproj", mmproj(ours), *asking).stdout.strip())


if __name__ == "__main__":
    main()
