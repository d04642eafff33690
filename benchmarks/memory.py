"""`entrenar estimate` against the measured peak of each verb's whole command.

    python benchmarks/memory.py --data wikitext2-valid.txt

The peak is the resident size that the system reports, libraries and mapped files included.
"""

import argparse
import tempfile
from pathlib import Path

from harness import hardware, in_own_process, peak_of, print_table

from entrenar import estimate
from entrenar.cli import parse

SHORT = "--seq-len 256 --batch-size 2"
COMMANDS = {  # what only the verb takes, and what `estimate` takes too
    "evaluate": ("evaluate {model} --against {model} {data}", ""),
    "merge": ("merge {model} {model} --out {out}", None),
    "export": ("export {model} --type q8_0 --out {out}.gguf", None),
    "export, calibrated": ("export {model} --type q4_0 {data} --out {out}.gguf", "--samples 8"),
    "quantize": ("quantize {model} --bits 4 {data} --out {out}", "--samples 8"),
    "prune": ("prune {model} --method wanda {data} --out {out}", "--samples 8"),
    "compress": ("compress {model} --calibration-samples 8 {data} --out {out}", "--keep 0.9 --steps 2"),
    "distill": ("distill {model} {data} --out {out}", "--steps 2"),
    "distill, LoRA": ("distill {model} {data} --out {out}", "--steps 2 --finetune lora"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args, rows = parser.parse_args(), []
    for name in args.rows:
        own, shared = COMMANDS[name]
        shared, verb = "" if shared is None else f"{shared} {SHORT}", own.split()[0]
        with tempfile.TemporaryDirectory() as folder:
            command = own.format(model=args.model, data=f"--data {args.data} --max-windows 2", out=Path(folder, "out"))
            peak, _ = in_own_process(peak_of, f"{command} {shared}")
        keywords = parse(["estimate", args.model, "--command", verb, *shared.split()]).keywords
        estimated = estimate(args.model, **keywords).report["peak_bytes"]
        rows.append([name, f"{peak / 1e6:,.0f}", f"{estimated / 1e6:,.0f}", f"{estimated / peak - 1:+.0%}"])
        print(*rows[-1], flush=True)
    print(hardware())
    print_table([args.model, "Measured MB", "Estimated MB", "Error"], rows)


if __name__ == "__main__":
    main()
