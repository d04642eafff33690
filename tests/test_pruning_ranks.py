"""A pruning schedule under FSDP2 on two CPU ranks. The test runs this file once for each rank."""

import subprocess
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from entrenar.distillation.engine import _leave_group
from entrenar.options.pruning import PruningOptions
from entrenar.pruning.schedules import ScheduledPruning


def train(sharded):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 5, bias=False)), torch.randn(64, 8)
    callback = ScheduledPruning(model, [inputs], PruningOptions(pattern="1:4", schedule="gradual"))
    if sharded:  # five rows do not split evenly
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    trainer = SimpleNamespace(student=model, state=SimpleNamespace(global_step=0), total_steps=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    callback.on_fit_start(trainer)
    for trainer.state.global_step in range(1, 9):
        (model(inputs) - inputs[:, :5]).square().mean().backward()
        callback.on_gradients(trainer)
        optimizer.step()
        optimizer.zero_grad()
        callback.on_step(trainer)
    callback.on_fit_end(trainer)
    return {name: p.full_tensor() if sharded else p for name, p in model.named_parameters()}, callback.masks


def main(rank, store):
    alone = train(sharded=False)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    weights, masks = train(sharded=True)
    _leave_group()
    torch.testing.assert_close((weights, masks), alone)
    for name, mask in masks.items():
        assert torch.equal(weights[name] != 0, mask) and mask.float().mean() == 0.25


def test_sharded_ranks_prune_as_one_process_does(tmp_path):
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=600)[1]
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
