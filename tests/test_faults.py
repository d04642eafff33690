"""Kills, signals, damage and full disks: each run must end on the bytes of one that met none."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

import entrenar
from entrenar.distillation.checkpoints import checkpoints_in
from entrenar.errors import StorageError
from entrenar.files import locked
from entrenar.testing import sample_text, save_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported torch")
FLAGS = "--keep 0.6 --calibration-samples 4 --steps 12 --save-every 3 --eval-every 4"
FLAGS += " --seq-len 16 --max-windows 2 --dropout --hidden-weight 1 --alpha 0.5 --device cpu"


class Commands:
    def __init__(self, root, worker):
        self.root, self.worker = root, worker
        (root / "text.txt").write_text(sample_text(), encoding="utf-8")
        self.words = ["compress", save_tiny(root / "model", "gpt2"), "--data", str(root / "text.txt"), *FLAGS.split()]
        assert self.run(root / "whole") == 0, self.said
        assert "kept_untrained" not in json.loads((root / "whole" / "report.json").read_text())["training"]
        self.calls, self.weights = (
            int(self.said.split("calls: ")[1]),
            (root / "whole" / "model.safetensors").read_bytes(),
        )

    def run(self, out, **fault):
        order = {"words": [*self.words, "--out", str(out), "--resume"], "log": str(self.root / "log"), **fault}
        print(json.dumps(order), file=self.worker.stdin, flush=True)
        status = int(self.worker.stdout.readline())
        self.said = (self.root / "log").read_text()
        return status

    def finishes_exactly(self, out):
        assert self.run(out) == 0, self.said
        assert (out / "model.safetensors").read_bytes() == self.weights
        steps = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
        assert steps == [4, 8, 10, 12] and (out / "report.html").exists()


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    worker = [sys.executable, Path(__file__).with_name("faults_worker.py")]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    with subprocess.Popen(worker, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as process:
        yield Commands(tmp_path_factory.mktemp("faults"), process)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in (2, 3))])
def test_random_kills(commands, tmp_path, seed):
    rng, statuses = random.Random(seed), []
    for fault in (
        {"at_call": rng.randint(1, commands.calls)},
        {"after": rng.uniform(0.2, 1.5)},
        {"at_call": rng.randint(1, 30)},
    ):
        statuses.append(commands.run(tmp_path, signal=signal.SIGKILL, **fault))
        assert "damaged" not in commands.said
    assert statuses[0] == -signal.SIGKILL and set(statuses) <= {0, -signal.SIGKILL}, commands.said
    commands.finishes_exactly(tmp_path)
    assert "damaged" not in commands.said


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_first_and_the_resume_skips_pruning(commands, tmp_path, number, status):
    assert commands.run(tmp_path, signal=number, at_call=commands.calls // 3) == status
    step = int(checkpoints_in(tmp_path / "checkpoints")[-1].name[5:])
    assert f"Stopped after step {step}, which is saved" in commands.said and "Traceback" not in commands.said
    commands.finishes_exactly(tmp_path)
    assert f"Resuming from step {step}" in commands.said and "Pruning..." not in commands.said


def test_a_damaged_checkpoint_falls_back(commands, tmp_path):
    commands.run(tmp_path, signal=signal.SIGKILL, at_call=commands.calls // 2)
    *_, older, newest = checkpoints_in(tmp_path / "checkpoints")
    os.truncate(newest / "tensors.safetensors", 1000)
    commands.finishes_exactly(tmp_path)
    assert f"{newest.name} is damaged" in commands.said and f"Resuming from step {int(older.name[5:])}" in commands.said


def test_a_write_that_the_system_refuses(commands, tmp_path):
    assert (
        commands.run(tmp_path, file_limit=2 * len(commands.weights)) == 2
    )  # the model fits, and a checkpoint does not
    assert "Cannot write" in commands.said and "Traceback" not in commands.said
    commands.finishes_exactly(tmp_path)


def test_a_second_run_on_the_folder(commands, tmp_path):
    with locked(tmp_path):
        assert commands.run(tmp_path) == 2
    assert "Another run is using" in commands.said and [path.name for path in tmp_path.iterdir()] in ([], [".lock"])


@pytest.mark.parametrize("finetune", ["full", "lora"])
def test_a_full_disk_costs_only_the_steps_since_the_last_save(tmp_path, finetune):
    model, real_sync = save_tiny(tmp_path / "model"), os.fsync
    options = {
        "method": "wanda",
        "samples": 4,
        "steps": 6,
        "save_every": 2,
        "seq_len": 16,
        "evaluate": False,
        "finetune": finetune,
    }

    def sync(descriptor):
        if "step-00000004" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            raise OSError(errno.ENOSPC, "No space left on device")
        real_sync(descriptor)

    with patch("os.fsync", sync), pytest.raises(StorageError, match="the disk is full"):
        entrenar.prune(model, [sample_text()], tmp_path / "run", **options)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").glob("*step-*")] == ["step-00000002"]

    resumed = entrenar.prune(model, [sample_text()], tmp_path / "run", resume=True, **options)
    whole = entrenar.prune(model, [sample_text()], **options)
    assert (resumed.folder / "model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
