"""Whisper with half of its decoder, on sentences that espeak-ng reads aloud.

Errors and times are those of the stock pipeline, so that entrenar does not mark its own work. Recordings, a model or
transcripts that are in --work already are used again.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import soundfile
import transformers
from harness import hardware, print_table
from runtimes import entrenar
from scipy.signal import resample_poly

VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb-x-rp", "en-us+m3"]
WAYS = {  # of transcribing: the recordings, and the pipeline's arguments
    "short": ("test", {}),
    "long": ("long", {"return_timestamps": True}),
    "long, conditioned": ("long", {"return_timestamps": True, "condition_on_prev_tokens": True}),
    "words": ("timed", {"return_timestamps": "word"}),
}


def sentences(file: Path) -> list[str]:
    "Those of a WikiText file that have only words and commas, and few names, in a seeded order."
    every = re.split(r"(?<= \.) |\n", file.read_text(encoding="utf-8"))
    plain = [text.strip() for text in every if re.fullmatch(r" ?[A-Z][a-z]*( [A-Za-z][a-z]*| ,){7,26} \.", text)]
    kept = sorted({re.sub(" ([,.])", r"\1", text) for text in plain if len(re.findall("[A-Z]", text)) <= 3})
    return random.Random(0).sample(kept, len(kept))


def speak(folder: Path, source: Iterator[str], lengths: list[int]) -> None:
    "A recording of at most so many words for each of `lengths`, or of one sentence. Voices and speeds take turns."
    folder.mkdir(parents=True, exist_ok=True)
    following = next(source)
    for number, length in enumerate(lengths):
        text, following = following, next(source)
        while len(f"{text} {following}".split()) <= length:
            text, following = f"{text} {following}", next(source)
        if not (file := folder / f"{number:03}.wav").exists():
            voice, speed = VOICES[number % len(VOICES)], str(160 + 10 * (number % 3))
            subprocess.run(["espeak-ng", "-v", voice, "-s", speed, "-w", file, text], check=True)
        if folder.name != "train":  # for those, the original's own transcripts are the targets
            file.with_suffix(".txt").write_text(text, encoding="utf-8")


def transcribe(recognizer: Any, file: Path, arguments: dict[str, Any]) -> dict[str, Any]:
    "What the pipeline returns, and its CPU seconds."
    sound, rate = soundfile.read(file, dtype="float32")
    sound, began = resample_poly(sound, 16_000, rate), time.process_time()
    return recognizer(sound, num_beams=1, **arguments) | {"seconds": time.process_time() - began}


def heard_by(models: dict[str, str], work: Path) -> dict[str, dict[str, list[dict[str, Any]]]]:
    "Each model's results in each way. The models take turns on a recording, so that a busy machine slows them alike."
    recognizers = {
        name: transformers.pipeline("automatic-speech-recognition", model, device="cpu", dtype="float32")
        for name, model in models.items()
    }
    results: dict[str, dict[str, list]] = {name: {way: [] for way in WAYS} for name in models}
    for way, (folder, arguments) in WAYS.items():
        for file in sorted((work / folder).glob("*.wav")):
            for name, recognizer in recognizers.items():
                results[name][way].append(transcribe(recognizer, file, arguments))
    return results


def error_rate(texts: list[str], references: list[str]) -> str:
    "The word error rate, without case or punctuation."
    errors = total = 0
    for pair in zip(texts, references, strict=True):
        words, wanted = (re.findall(r"\w+", text.lower().replace("'", "")) for text in pair)
        row = list(range(len(wanted) + 1))
        for word in words:
            above, row = row, [row[0] + 1]
            for place, other in enumerate(wanted):
                row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
        errors, total = errors + row[-1], total + len(wanted)
    return f"{errors / total:.1%}"


def time_gaps(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> list[float]:
    "How far apart two models put the start of each word that both wrote just once in a recording."

    def starts(result: dict[str, Any]) -> dict[str, float]:
        words = [chunk["text"] for chunk in result["chunks"]]
        return {chunk["text"]: chunk["timestamp"][0] for chunk in result["chunks"] if words.count(chunk["text"]) == 1}

    pairs = zip(map(starts, ours), map(starts, theirs), strict=True)
    return [abs(a[word] - b[word]) for a, b in pairs for word in a.keys() & b.keys()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, required=True, help="WikiText to read aloud for training")
    parser.add_argument("--test", type=Path, required=True, help="other WikiText, for the test")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--recordings", type=int, default=100, help="to train on")
    parser.add_argument("--recipe", default="--keep 0.5 --steps 150")
    parser.add_argument("--no-test", action="store_true", help="stop at the run's own report, to choose a recipe")
    given = parser.parse_args()

    work, unseen = given.work, iter(tested := sentences(given.test))
    learnt = (text for text in sentences(given.train) if text not in tested)
    speak(work / "train", learnt, [[66, 66, 66, 66, 66, 66, 40, 66, 1, 140][n % 10] for n in range(given.recordings)])
    for name, lengths in {"test": [60, 60, 1] * 7, "long": [200], "timed": [60] * 2}.items():
        speak(work / name, unseen, lengths)
    small = entrenar(f"compress {given.model} --data {work / 'train'} {given.recipe}", work / "small")
    if given.no_test:
        return

    if not (file := work / "transcripts.json").exists():
        file.write_text(json.dumps(heard_by({"original": given.model, "result": str(small)}, work), indent=1))
    results, rows = json.loads(file.read_text()), []
    for way, (folder, _) in list(WAYS.items())[:3]:
        read = [file.read_text(encoding="utf-8") for file in sorted((work / folder).glob("*.txt"))]
        theirs, ours = ([result["text"] for result in results[name][way]] for name in results)
        seconds = [f"{sum(result['seconds'] for result in results[name][way]):.1f}" for name in results]
        rates = error_rate(theirs, read), error_rate(ours, read), error_rate(ours, theirs)
        rows.append([way, sum(len(text.split()) for text in read), *rates, *seconds])
    print(hardware())
    print_table(["", "Words", "Original", "Result", "Against the original", "Original, s", "Result, s"], rows)
    gaps = time_gaps(results["result"]["words"], results["original"]["words"])
    near = sum(gap <= 0.2 for gap in gaps)
    print(
        f"Of {len(gaps)} words, {near} start within 0.2 s of the original's. Median gap: {statistics.median(gaps):.2f} s"
    )


if __name__ == "__main__":
    main()
