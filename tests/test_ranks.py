"""Two CPU processes over gloo, with DDP and with FSDP2, against one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from entrenar.testing import sample_text, save_tiny

WORKER = str(Path(__file__).with_name("ranks_worker.py"))
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
strategies = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def python(*words):
    done = subprocess.run(
        [sys.executable, *map(str, words)], env=ENVIRONMENT, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    one, two = (tmp_path_factory.mktemp(name) for name in ("one", "two"))
    python(WORKER, one)
    python(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port",
        free_port(),
        WORKER,
        two,
    )
    return one, two


@strategies
@pytest.mark.parametrize("name", ["full", "lora"])
def test_two_ranks_give_the_weights_of_one_process(runs, strategy, name):
    one, two = runs
    first, second = (load_file(two / f"{strategy}-{name}.{rank}.safetensors") for rank in (0, 1))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, load_file(one / f"ddp-{name}.0.safetensors"), atol=2e-5, rtol=0)
    if name == "lora":  # B starts at zero, so it has had a gradient
        assert first["base_model.model.lm_head.lora_B.default.weight"].abs().mean() > 1e-4


@strategies
def test_resume_is_exact(runs, strategy):
    resumed, whole = (load_file(runs[1] / f"{strategy}-{name}.0.safetensors") for name in ("resumed", "hidden"))
    assert_close(resumed, whole, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ddp-prune", "fsdp-prune", "ddp-cached"])
def test_verbs_save_the_model_of_one_process_with_its_tie(runs, name):
    alone, together = (
        AutoModelForCausalLM.from_pretrained(p) for p in (runs[0] / name.replace("fsdp", "ddp"), runs[1] / name)
    )
    assert together.lm_head.weight is together.model.embed_tokens.weight
    assert_close(together.state_dict(), alone.state_dict(), atol=2e-5, rtol=0)
    if "prune" in name:
        assert (together.model.layers[0].mlp.up_proj.weight == 0).float().mean() == 0.5


def test_the_command_under_accelerate_launch(tmp_path):
    (tmp_path / "text.txt").write_text(sample_text(), encoding="utf-8")
    launch = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", "--main_process_port", free_port()]
    command = [
        "distill",
        save_tiny(tmp_path / "teacher"),
        "--data",
        tmp_path / "text.txt",
        "--out",
        tmp_path / "out",
        "--json",
    ]
    sizes = ["--steps", 2, "--batch-size", 3, "--seq-len", 16, "--max-windows", 2]
    report = json.loads(python("-m", "accelerate.commands.launch", *launch, "-m", "entrenar", *command, *sizes))
    assert report["training"]["tokens"] == 2 * 2 * 3 * 15  # steps, processes, rows for each, targets
