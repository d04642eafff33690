"""Test the notebooks as `nbdev_test` does, but each in a process of its own: python tests/run_notebooks.py [FOLDER or FILE]

nbdev_test runs many in one process, where a task, axis or format that one of them defines stays registered for the next.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from nbdev.config import get_config
from nbdev.doclinks import nbglob
from nbdev.test import test_nb

TIMED = ("evaluation/cost", "steps/evaluate", "goals/")  # these are about timings, or choose by them


def passes(file):
    import warm

    with nullcontext() if any(part in file.as_posix() for part in TIMED) else warm.hasty_timings():
        return test_nb(file, skip_flags=get_config().tst_flags.split())[0]


if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    context.set_forkserver_preload(["nbdev.test", "warm"])  # the server does not inherit sys.path
    found = nbglob(*sys.argv[1:], as_path=True)
    files = sorted(Path(file).absolute() for file in found if sys.argv[1:] or not file.with_name(".notest").exists())
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        results = list(pool.map(passes, files))
    failed = [str(file) for file, passed in zip(files, results, strict=True) if not passed]
    print(f"{len(files) - len(failed)} of {len(files)} notebooks passed.", *failed, sep="\n")
    sys.exit(bool(failed) or not files)
