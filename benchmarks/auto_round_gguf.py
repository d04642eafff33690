"""auto-round's own GGUF files, calibrated on the windows that low_bit.py wrote, for its --files. Needs auto-round.

python benchmarks/auto_round_gguf.py HuggingFaceTB/SmolLM2-135M --types q2_k_s q4_k_m --work low-bit
"""

import argparse
import tempfile
import time
from pathlib import Path

from auto_round import AutoRound
from harness import CALIBRATION_WINDOWS, WINDOW, text_windows
from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--types", nargs="+", required=True)
    parser.add_argument("--iters", type=int, default=0, help="steps of learned rounding for each block")
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    windows = list(text_windows(args.work / "calibration.txt", tokenizer, CALIBRATION_WINDOWS - 1).split(1))
    data = {"dataset": windows, "nsamples": len(windows), "seqlen": WINDOW}
    for kind in args.types:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            began, scheme = time.process_time(), f"gguf:{kind}"
            rounder = AutoRound(args.model, scheme=scheme, iters=args.iters, device_map="cpu", **data)
            rounder.quantize_and_save(folder, format=scheme)
            next(Path(folder).rglob("*.gguf")).rename(args.work / f"auto-round-{kind}-{args.iters}.gguf")
        print(f"{kind}: {time.process_time() - began:.0f} processor seconds", flush=True)


if __name__ == "__main__":
    main()
