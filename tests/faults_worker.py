"""Run by test_faults.py. It imports everything once, then forks a `compress` command for each line that it reads."""

import json
import os
import resource
import signal
import sys
import time

import peft  # noqa: F401
import transformers.models.gpt2.modeling_gpt2  # noqa: F401

import entrenar.recipes.compress  # noqa: F401
from entrenar.cli import main


def signal_at(call, number):
    "Send this process a signal just before its nth rename, sync or removal: at every point where a save could tear."
    count = 0

    def counting(function):
        def counted(*args, **kwargs):
            nonlocal count
            if (count := count + 1) == call:
                os.kill(os.getpid(), number)
            return function(*args, **kwargs)

        return counted

    for name in ("replace", "rename", "fsync", "unlink"):
        setattr(os, name, counting(getattr(os, name)))
    return lambda: count


for line in sys.stdin:
    order = json.loads(line)
    if (child := os.fork()) == 0:
        with open(order["log"], "w") as log:  # noqa: PTH123
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if limit := order.get("file_limit"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        calls = signal_at(order.get("at_call"), order.get("signal"))
        try:
            status = main(order["words"])
        except SystemExit as stop:
            status = stop.code
        print(f"calls: {calls()}", flush=True)
        os._exit(status)
    if "after" in order:
        time.sleep(order["after"])
        os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
