"""Quantization-aware training with each weight's rows cut across two ranks by FSDP2."""

import copy
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from entrenar.distillation.engine import _leave_group
from entrenar.models.anatomy import LinearView
from entrenar.quantization.grid import IntegerType
from entrenar.quantization.solvers import quantize_model
from entrenar.quantization.training import QuantizationAware


def train(student, callback, x, steps):
    optimizer = torch.optim.SGD(student.parameters(), lr=0.05)
    for _ in range(steps):
        student(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        callback.on_step(SimpleNamespace(student=student))


def started(student, quantization):
    callback = QuantizationAware(quantization)
    callback.on_fit_start(SimpleNamespace(student=student))
    return callback


def one_rank(rank, meeting_place):
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Linear(32, 5)), torch.randn(16, 32)  # five rows do not split evenly
    whole[0].weight.data[:, ::4] = 0
    quantization = quantize_model(whole, {LinearView("0", whole[0]): IntegerType(4, 16)})
    start, sharded = whole[0].weight.clone(), fully_shard(copy.deepcopy(whole), mesh=init_device_mesh("cpu", (2,)))

    train(whole, started(whole, quantization), x, 10)
    train(sharded, callback := started(sharded, quantization), x, 4)
    resumed = started(sharded, quantization)
    resumed.load_state_dict({name: shadow.full_tensor() for name, shadow in callback.state_dict().items()})
    train(sharded, resumed, x, 6)

    weight = sharded.get_parameter("0.weight").full_tensor()
    assert_close(weight, whole[0].weight)
    assert not weight.equal(start) and not weight[:, ::4].any()
    _leave_group()


def test_two_ranks_that_stop_and_resume_match_one_process(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path / "meeting",), nprocs=2)
