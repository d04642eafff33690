"""The simulated card's own counts, against what torch does on a real one."""

import pytest
import torch
from simulated_gpu import simulated_gpu
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from entrenar.testing import tiny_model

# Each takes a matrix and some indices that are on the card. The waits for a value, and the blocking copies to the card.
STALLS = {
    "sum": (lambda x, at: x.sum() * torch.tensor(2.0), 0, 0),
    "index": (lambda x, at: x[at, 1:], 0, 0),
    "fill": (lambda x, at: x.__setitem__(x > 0, 1.0), 0, 0),
    "unchecked": (lambda x, at: torch.linalg.cholesky_ex(x), 0, 0),
    "sized repeat": (lambda x, at: x.repeat_interleave(at, 0, output_size=1), 0, 0),
    "queued send": (lambda x, at: torch.ones(2).to("cuda", non_blocking=True), 0, 0),
    "queued fetch": (lambda x, at: torch.empty(2, 2, pin_memory=True).copy_(x, non_blocking=True), 0, 0),
    "item": (lambda x, at: float(x[0, 0]), 1, 0),
    "format": (lambda x, at: f"{x[0, 0]:.1f}", 1, 0),
    "cpu": (lambda x, at: x.cpu(), 1, 0),
    "pageable fetch": (lambda x, at: torch.empty(2, 2).copy_(x, non_blocking=True), 1, 0),
    "fetch into a slice": (lambda x, at: torch.empty(3, 2).__setitem__(slice(2), x), 1, 0),
    "mask": (lambda x, at: x[x > 0], 1, 0),
    "assign to a mask": (lambda x, at: x.__setitem__(x > 0, x[0] + 1), 1, 0),
    "single index": (lambda x, at: x[at[0]], 1, 0),
    "bound": (lambda x, at: x[: at[1]], 1, 0),
    "where": (lambda x, at: torch.where(x > 0), 1, 0),
    "repeat": (lambda x, at: x.repeat_interleave(at, 0), 1, 0),
    "one_hot": (lambda x, at: functional.one_hot(at), 1, 0),
    "cholesky": (lambda x, at: torch.linalg.cholesky(x), 1, 0),
    "eigh": (lambda x, at: torch.linalg.eigh(x), 1, 0),
    "synchronize": (lambda x, at: torch.cuda.synchronize(), 1, 0),
    "list of values": (lambda x, at: torch.tensor([x[0, 0], x[1, 1]]), 2, 0),
    "send": (lambda x, at: torch.ones(2).to("cuda"), 0, 1),
    "tensor": (lambda x, at: torch.tensor([1.0], device="cuda"), 0, 1),
    "new_tensor": (lambda x, at: x.new_tensor([1.0]), 0, 1),
    "list index": (lambda x, at: x[[1, 0]], 0, 1),
    "assign a number": (lambda x, at: x.__setitem__(at, 1.0), 0, 1),
}


def test_it_counts_what_stalls_a_card():
    for name, (call, waits, sends) in STALLS.items():
        with simulated_gpu() as gpu:
            call(torch.eye(2, device="cuda"), torch.arange(2, device="cuda"))
        assert (gpu.waits, gpu.blocking_sends) == (waits, sends), name
        assert gpu.stalls.total() == waits + sends and all(" at test_simulated_gpu.py:" in at for at in gpu.stalls)


def test_it_catches_planted_faults():
    with simulated_gpu(memory=10_000) as gpu:
        here, there = torch.ones(4, 4), torch.ones(4, 4, device="cuda")
        assert (there @ there).device == gpu.card and there.cpu().is_cpu and (there * torch.tensor(2.0)).is_cuda
        assert gpu.work == {"cuda": 2 * 4**3} and gpu.held[gpu.card] == 64
        faults = [
            ("same device", lambda: here + there),
            ("same device", lambda: torch.nn.Linear(4, 4)(there)),
            ("same device", lambda: here[there[0].long()]),
            ("same device", lambda: torch.zeros(()).add_(there.sum())),
            ("for generator", lambda: torch.randn(2, device="cuda", generator=torch.Generator())),
            ("for generator", lambda: torch.randn(2, generator=torch.Generator("cuda"))),
            ("not implemented", lambda: there.long() @ there.long()),
            ("out_dtype must", lambda: torch.mm(there, there, out_dtype=torch.bfloat16)),
            ("to numpy", there.numpy),
            ("out of memory", lambda: torch.nn.Linear(100, 100).to("cuda")),
        ]
        for message, fault in faults:
            with pytest.raises((RuntimeError, TypeError), match=message):
                fault()
    with simulated_gpu("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(2).to("mps").double()


def test_the_work_of_a_backward_pass_is_what_torch_counts():
    model, ids = tiny_model(), torch.arange(32).view(2, 16)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    model.zero_grad()
    with simulated_gpu() as gpu:
        loss = model.cuda()(ids.cuda(), labels=ids.cuda()).loss
        forward_calls, weights = gpu.calls, sum(weight.nbytes for weight in model.parameters())
        loss.backward()
        del loss
    assert gpu.work == {"cuda": counter.get_total_flops()} and gpu.calls > 1.3 * forward_calls
    assert gpu.held[gpu.card] == pytest.approx(2 * weights, rel=0.01)


def test_python_inside_a_backward_pass_sees_the_card_and_gradients_go_home():
    weight, seen = torch.ones(4, 4, requires_grad=True), []

    def block(x):
        seen.append(x.device)
        return (x @ x).exp()

    with simulated_gpu() as gpu:
        checkpoint(block, weight.cuda(), use_reentrant=False).sum().backward()
        assert seen == [gpu.card] * 2 and weight.grad.is_cpu and gpu.sent == gpu.fetched == 64
    assert gpu.work == {"cuda": 4 * 2 * 4**3}


def test_a_graph_computes_nothing_until_it_is_replayed():
    with simulated_gpu() as gpu:
        x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x.add_(1) * 2
        assert x.tolist() == [1, 1] and y.isnan().all()
        calls = gpu.calls
        graph.replay()
        assert gpu.calls == calls + 1 and y.tolist() == [4, 4]
        for forbidden in (x.cpu, lambda: x.new_tensor(1.0)):
            with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
                forbidden()
