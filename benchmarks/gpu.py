"""Check every verb and task on a CUDA card against the CPU, then time seven large jobs. Nothing is downloaded.

Each row is printed, and added to OUT/check.md or OUT/speed.md, as it comes. The exit status is 1 if any failed.
"""

import argparse
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from queue import Empty, SimpleQueue
from unittest.mock import patch

ROOT = Path(__file__).parent.parent


def missing_packages() -> list[str]:
    "All that entrenar requires and this Python lacks, at once. For this check, the other imports wait."
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    installed = {(package.name or "").lower().replace("_", "-") for package in distributions()}
    required = settings["DEFAULT"]["requirements"].split()
    return [each for each in required if re.split("[<>=]", each)[0].replace("_", "-") not in installed]


def chosen(names: list[str], args: argparse.Namespace) -> list[str]:
    return [name for name in names if not args.only or any(part in name for part in args.only)]


def check(args: argparse.Namespace, scratch: Path) -> bool:
    "The jobs are small, so several processes share the card."
    import gpu_check
    from harness import hardware
    from jobs import Inputs, Size
    from workers import Table, Worker

    title = f"Each job on {hardware(args.device)}, against the CPU"
    table = Table(args.out / "check.md", title, gpu_check.HEADER, args.seconds)
    inputs, waiting = Inputs(scratch / "inputs", Size() if args.toy else gpu_check.SIZE), SimpleQueue[str]()
    for name in chosen(list(gpu_check.CHECKS), args):
        inputs.command(gpu_check.CHECKS[name][0], scratch)  # or two processes might make one model at once
        waiting.put(name)

    def work() -> None:
        with Worker(table.log) as worker, suppress(Empty):
            while name := waiting.get_nowait():
                table.add(worker, [name], 180, gpu_check.check, name, inputs, args.device, scratch)

    lanes = max(1, min(6, (os.cpu_count() or 1) // 2))
    settings = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1", "ENTRENAR_BF16": "0"}
    with patch.dict(os.environ, settings), ThreadPoolExecutor(lanes) as threads:
        for lane in [threads.submit(work) for _ in range(lanes)]:
            lane.result()
    return table.finish()


def speed(args: argparse.Namespace, scratch: Path) -> bool:
    "Each job has the card, a process and a folder to itself."
    import gpu_speed
    from harness import hardware
    from workers import Table, Worker

    table = Table(args.out / "speed.md", f"Times on {hardware(args.device)}", gpu_speed.HEADER, args.seconds)
    for job in chosen(list(gpu_speed.SPEED_JOBS), args):
        _, contenders, seconds = gpu_speed.SPEED_JOBS[job]
        with tempfile.TemporaryDirectory(dir=scratch) as folder, Worker(table.log) as worker:
            bench = gpu_speed.Bench(args.device, Path(folder), args.toy)
            for contender in contenders:
                table.add(worker, [job, contender], seconds, gpu_speed.measure, job, contender, bench)
    return table.finish()


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["check", "speed"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the jobs with one of these in their names")
    parser.add_argument(
        "--seconds", type=float, default=440, help="for each part; a row that is not done by then fails"
    )
    parser.add_argument("--toy", action="store_true", help="tiny models, for which a CPU will do")
    args = parser.parse_args(words)
    if missing := missing_packages():
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. Install them, or put them on PYTHONPATH.")
    import torch

    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no CUDA card. To try the jobs without one, give --device cpu --toy.")
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        passed = [{"check": check, "speed": speed}[part](args, Path(scratch)) for part in args.parts]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
