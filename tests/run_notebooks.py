"""Test the notebooks as `nbdev_test` does, but each in a process of its own: python tests/run_notebooks.py [FOLDER]

nbdev_test runs many in one process, where a task, axis or format that one of them defines stays registered for the next.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from nbdev.config import get_config
from nbdev.doclinks import nbglob
from nbdev.test import test_nb

if __name__ == "__main__":
    config, context = get_config(), multiprocessing.get_context("forkserver")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    context.set_forkserver_preload(["nbdev.test", "warm"])  # the server does not inherit sys.path
    found = nbglob(*sys.argv[1:], as_path=True)
    files = sorted(Path(file).absolute() for file in found if not file.with_name(".notest").exists())
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        results = list(pool.map(partial(test_nb, skip_flags=config.tst_flags.split()), files))
    failed = [str(file) for file, (passed, _) in zip(files, results, strict=True) if not passed]
    print(f"{len(files) - len(failed)} of {len(files)} notebooks passed.", *failed, sep="\n")
    sys.exit(bool(failed) or not files)
