"""The fused loss against plain torch, Liger and TRL: forward and backward from hidden states.

Needs the peers: pip install liger-kernel trl
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from harness import clock, hardware, in_own_process, peak_bytes, print_table, reset_peak
from torch import Tensor

from entrenar.losses.fused import chunk_rows, fused_distillation_loss
from entrenar.processor import fast_products

TEMPERATURE, ALPHA = 2.0, 0.7
PEER_BETA = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}


def ours(inputs: list[Tensor], divergence: str, alpha: float = ALPHA) -> Tensor:
    return fused_distillation_loss(*inputs, temperature=TEMPERATURE, alpha=alpha, divergence=divergence)


def plain(inputs: list[Tensor], divergence: str) -> Tensor:
    hidden, weight, teacher_hidden, teacher_weight, targets = inputs
    logits = (hidden @ weight.T).float()
    log_q = F.log_softmax(logits / TEMPERATURE, -1)
    log_p = F.log_softmax((teacher_hidden @ teacher_weight.T).float() / TEMPERATURE, -1)

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return F.kl_div(second, first, reduction="batchmean", log_target=True)

    if divergence == "jsd":
        log_m = torch.logaddexp(log_p, log_q) - torch.tensor(2.0).log()
        soft = (kl(log_p, log_m) + kl(log_q, log_m)) / 2
    else:
        soft = kl(log_p, log_q) if divergence == "forward_kl" else kl(log_q, log_p)
    return ALPHA * TEMPERATURE**2 * soft + (1 - ALPHA) * F.cross_entropy(logits, targets)


def liger(inputs: list[Tensor], divergence: str) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    weights = {"weight_hard_loss": 1 - ALPHA, "weight_soft_loss": ALPHA * TEMPERATURE**2}  # Liger leaves out T^2
    return LigerFusedLinearJSDLoss(**weights, beta=PEER_BETA[divergence], temperature=TEMPERATURE)(*inputs)


def trl(inputs: list[Tensor], divergence: str) -> Tensor:
    "The soft term alone: TRL's function has no cross-entropy."
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    rows, _ = ChunkedDivergenceFunction.apply(
        *inputs[:2], None, *inputs[2:4], None, PEER_BETA[divergence], TEMPERATURE, 1.0, None, 1.0, None
    )
    return TEMPERATURE**2 * rows.mean()


@torch.no_grad()
def floor(inputs: list[Tensor], divergence: str) -> None:
    "The four matrix products and nothing else, in chunks of the same height as ours, and by the same library."
    hidden, weight, teacher_hidden, teacher_weight, _ = inputs
    chunks = -(-len(hidden) // chunk_rows(hidden.device, len(weight)))
    grad, buffers = torch.zeros_like(weight), hidden.new_empty(2, -(-len(hidden) // chunks), len(weight))
    with fast_products([weight]):
        for rows, teacher_rows in zip(hidden.tensor_split(chunks), teacher_hidden.tensor_split(chunks), strict=True):
            logits = torch.mm(rows, weight.T, out=buffers[0, : len(rows)])
            torch.mm(teacher_rows, teacher_weight.T, out=buffers[1, : len(rows)])
            torch.mm(logits, weight)
            grad.addmm_(logits.T, rows)


CONTENDERS: dict[str, Callable] = {"entrenar": ours, "floor": floor, "liger": liger, "plain": plain, "trl": trl}


def make_inputs(args: argparse.Namespace, tokens: int) -> list[Tensor]:
    torch.manual_seed(0)
    *widths, vocabulary = args.shape
    sizes = [(n, width, std) for width in widths for n, std in ((tokens, 1.0), (vocabulary, 0.05))]
    dtype = getattr(torch, args.dtype)
    inputs = [torch.randn(n, width, device=args.device).mul_(std).to(dtype) for n, width, std in sizes]
    for tensor in inputs[:2]:
        tensor.requires_grad_()
    return [*inputs, torch.randint(vocabulary, (tokens,)).to(args.device)]


def run_once(function: Callable, inputs: list[Tensor], *settings: object) -> list[Tensor]:
    "The loss, and the first rows of both gradients."
    loss = function(inputs, *settings)
    if loss is None:
        return []
    results = [loss.detach(), *(grad[:64] for grad in torch.autograd.grad(loss, inputs[:2]))]
    return [result.to("cpu", torch.float64) for result in results]


def measure(name: str, divergence: str, tokens: int, args: argparse.Namespace) -> dict:
    function, on_gpu = CONTENDERS[name], args.device.startswith("cuda")
    warm_up = tokens if on_gpu else min(tokens, 1024) if name == "liger" else 16  # Liger compiles for 1,024 rows
    run_once(function, make_inputs(args, warm_up), divergence)
    inputs, times = make_inputs(args, tokens), []
    held = reset_peak(args.device)
    for _ in range(1 if name == "trl" and not on_gpu else args.repeats):  # TRL's CPU fallback is slow
        start = clock(args.device)
        results = run_once(function, inputs, divergence)
        times.append(clock(args.device) - start)
    measured = {"seconds": statistics.median(times), "bytes": peak_bytes(args.device) - held}
    if name not in ("entrenar", "floor"):  # the largest relative difference from ours, over the loss and both gradients
        pairs = zip(results, run_once(ours, inputs, divergence, 1.0 if name == "trl" else ALPHA), strict=True)
        measured["gap"] = torch.stack([(theirs - our).norm() / our.norm() for theirs, our in pairs]).max().item()
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048])
    parser.add_argument("--shapes", nargs="+", default=["768,768,50257"], help="the two widths and the vocabulary")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--divergences", nargs="+", default=list(PEER_BETA), choices=list(PEER_BETA))
    parser.add_argument("--peers", nargs="*", default=list(CONTENDERS)[1:], choices=list(CONTENDERS)[1:])
    args = parser.parse_args()

    rows = []
    for shape, tokens in itertools.product(args.shapes, args.tokens):
        args.shape = list(map(int, shape.split(",")))
        for divergence in args.divergences:
            runs = {name: in_own_process(measure, name, divergence, tokens, args) for name in ["entrenar", *args.peers]}
            for name, run in runs.items():
                if (gap := run.get("gap")) is not None and not gap < TOLERANCE[args.dtype]:
                    raise SystemExit(f"{name} and entrenar disagree on {divergence}, by {gap:.1e}.")
                ratio = run["seconds"] / runs["entrenar"]["seconds"]
                cells = [f"{run['seconds']:.3g}", f"{ratio:.2f}", f"{run['bytes'] / 1e6:,.0f}"]
                rows.append([shape, tokens, divergence, name, *cells, "" if gap is None else f"{gap:.0e}"])
    print(hardware(args.device))
    print_table(["Shape", "Tokens", "Divergence", "Loss", "Seconds", "Time / ours", "Extra MB", "Differs by"], rows)


if __name__ == "__main__":
    main()
