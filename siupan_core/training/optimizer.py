"""Muon for hidden weight matrices and Adam for the rest, which converges faster than Adam alone."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
WEIGHT_DECAY = 0.03


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move every singular value toward 1 by Newton-Schulz iteration (Jordan et al., 2024).

    `torch.optim.Muon` rejects convolution kernels, and uses bfloat16, which is slow on most CPUs.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if is_tall else x


class MuonAdam:
    """Parameters that are small, or have "head" in their name, use Adam."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.muon_groups: dict[torch.Size, list[Tensor]] = defaultdict(list)  # batched by shape
        adam_parameters: list[Tensor] = []
        for name, parameter in module.named_parameters():
            is_hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= 8 and "head" not in name
            (self.muon_groups[parameter.shape] if is_hidden else adam_parameters).append(parameter)
        self.momenta = [g[0].new_zeros(len(g), *shape) for shape, g in self.muon_groups.items()]
        # With the learning rate in a tensor and no host read, a CUDA graph can capture a step.
        self.learning_rate = adam_parameters[0].new_zeros(())
        is_cuda, adam_rate = self.learning_rate.is_cuda, self.learning_rate.clone()
        self.adam = torch.optim.Adam(adam_parameters, adam_rate, (0.9, 0.99), capturable=is_cuda)

    def step(self, loss: Tensor, learning_rate: float | None = None) -> None:
        """Backpropagate `loss` and update the parameters. A non-finite gradient counts as zero."""
        if learning_rate is not None:
            self.learning_rate.fill_(learning_rate)
        self.module.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
        for parameter in self.module.parameters():
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
        self.adam.param_groups[0]["lr"] = 0.4 * self.learning_rate
        self.adam.step()
        with torch.no_grad():
            decay = 1 - self.learning_rate * WEIGHT_DECAY
            for group, momentum in zip(self.muon_groups.values(), self.momenta, strict=True):
                grads = torch.stack([0 * p if p.grad is None else p.grad for p in group])
                nesterov = grads.lerp(momentum.lerp_(grads, 1 - MOMENTUM), MOMENTUM).flatten(2)
                scale = self.learning_rate * max(nesterov.shape[1] / nesterov.shape[2], 1) ** 0.5
                updates = scale * orthogonalize_matrices(nesterov)
                for weight, update in zip(group, updates, strict=True):
                    weight.mul_(decay).sub_(update.view(weight.shape))

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self.momenta, "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for momentum, saved in zip(self.momenta, state["momenta"], strict=True):
            momentum.copy_(saved)
        self.adam.load_state_dict(state["adam"])
