"""Muon and SOAP for matrices, as contenders in recovery.py. They work in float32, which most CPUs multiply fastest."""

import torch
from torch import Tensor


def orthogonal(matrix: Tensor) -> Tensor:
    "`matrix` with its singular values near 1, by Muon's five Newton-Schulz steps (Jordan et al., 2024)."
    if len(matrix) > matrix.shape[1]:
        return orthogonal(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    "Its updates are scaled to the size of AdamW's (Liu et al., 2025), so the two take the same rates."

    def __init__(self, params: list[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
                update = orthogonal(weight.grad.lerp(momentum, 0.9))
                weight.sub_(update, alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)


class SOAP(torch.optim.Optimizer):
    "Adam in the eigenbasis of the gradients' covariance (Vyas et al., 2024), on each matrix's shorter side only."

    def __init__(self, params: list[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                is_wide = len(weight) <= weight.shape[1]
                matrix, gradient = (one if is_wide else one.T for one in (weight, weight.grad))
                if not (state := self.state[weight]):
                    state |= {"step": 0, "covariance": 0, "mean": 0, "square": 0}
                state["covariance"] = 0.95 * state["covariance"] + gradient @ gradient.T
                if state["step"] % 10 == 0:  # sorted by eigenvalue, so that the second moments still apply
                    state["basis"] = torch.linalg.eigh(state["covariance"]).eigenvectors
                basis, step = state["basis"], state["step"] + 1
                mean = 0.9 * state["mean"] + 0.1 * gradient
                square = 0.95 * state["square"] + 0.05 * (basis.T @ gradient).square()
                update = basis @ (basis.T @ mean / ((square / (1 - 0.95**step)).sqrt() + 1e-12))
                matrix.sub_(update, alpha=group["lr"] / (1 - 0.9**step))
                state |= {"step": step, "mean": mean, "square": square}
