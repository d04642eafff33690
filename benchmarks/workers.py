"""Run the rows of a table in other processes, so that one which fails, crashes or hangs loses no other."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, Self

import psutil


class SkippedError(Exception):
    "A row needs something that is not installed."


def _write_to(log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


class Worker:
    "A process that takes one call after another and prints to `log`. After a failure a new one takes its place."

    def __init__(self, log: Path) -> None:
        self.log, self.pool, self.pid = log, None, None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        "`function(*args)`, or a TimeoutError after these seconds."
        deadline = time.monotonic() + seconds
        try:
            if self.pool is None:
                self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _write_to, (self.log,))
                self.pid = self.pool.submit(os.getpid).result()
            return self.pool.submit(function, *args).result(deadline - time.monotonic())
        except SkippedError:
            raise
        except BaseException:  # a CUDA error stays with its process
            self.close()
            raise

    def close(self) -> None:
        if self.pid is not None:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                for each in (process, *process.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        if self.pool is not None:
            self.pool.shutdown(wait=False)
        self.pool = self.pid = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Table:
    "A Markdown table that is printed, and added to `file`, a row at a time. Its last column says how each row went."

    def __init__(self, file: Path, title: str, header: Sequence[str], seconds: float) -> None:
        self.file, self.log, self.columns = file, file.with_suffix(".log"), len(header)
        self.deadline, self.lock, self.counts = (
            time.monotonic() + seconds,
            Lock(),
            dict.fromkeys(("ok", "skipped", "FAILED"), 0),
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        for path in (self.file, self.log):
            path.write_text("")
        self.say(f"{title}\n")
        for cells in ([*header, "Result"], ["---"] * (len(header) + 1)):
            self.say(f"| {' | '.join(cells)} |")

    def say(self, line: str) -> None:
        with self.lock, self.file.open("a", encoding="utf-8") as file:
            print(line, file=file)
            print(line, flush=True)

    def add(
        self, worker: Worker, names: Sequence[str], seconds: float, function: Callable[..., Any], *args: Any
    ) -> None:
        "Add the row that `function(*args)` gives within these seconds: its cells, and what is wrong with them."
        seconds, cells, result = min(seconds, self.deadline - time.monotonic()), [], "FAILED"
        try:
            if seconds <= 0:
                reason = "no time was left for it"
            else:
                cells, reason = worker.call(seconds, function, *args)
                result = "FAILED" if reason else "ok"
        except SkippedError as error:
            result, reason = "skipped", str(error)
        except TimeoutError:
            reason = f"stopped after {seconds:.0f} s"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            with self.log.open("a", encoding="utf-8") as log:
                print(*names, traceback.format_exc(), sep="\n", file=log)
        with self.lock:
            self.counts[result] += 1
        cells = [*names, *cells, *[""] * self.columns][: self.columns]
        cells.append(f"{result}: {' '.join(reason.split())[:300]}" if reason else result)
        self.say(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |")

    def finish(self) -> bool:
        "Say how many rows went each way. Returns whether some ran and none failed."
        self.say("\n" + ", ".join(f"{count} {result}" for result, count in self.counts.items()) + ".")
        print(f"The table is in {self.file}, and what the jobs printed in {self.log}.\n", file=sys.stderr)
        return self.counts["ok"] > 0 and not self.counts["FAILED"]
