"""Weighted ridge regression on the channels of images."""

import torch
from torch import Tensor


def compute_moments(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted sum of products of each channel of `a` with each channel of `b`."""
    return ((a * weight).flatten(2) @ b.flatten(2).mT).double().sum(0)


def compute_robust_moments(image: Tensor, valid: Tensor, energy_scale: float) -> Tensor:
    """Return the moments of `image`, downweighting pixels whose energy exceeds `energy_scale`."""
    return compute_moments(image, image, valid / (image.square().mean(1, True) + energy_scale))


def solve_ridge(
    normal_matrix: Tensor, rhs: Tensor, ridge: float = 1e-6, absolute_ridge: float = 1e-20
) -> Tensor:
    """Solve normal equations, adding `ridge` * mean diagonal + `absolute_ridge` to the diagonal."""
    damping = ridge * normal_matrix.diagonal(0, -2, -1).abs().mean(-1) + absolute_ridge
    identity = torch.eye(normal_matrix.shape[-1], device=normal_matrix.device)
    return torch.linalg.solve(normal_matrix + damping[..., None, None] * identity, rhs)


def regress_pan_on_bands(moments: Tensor, ridge: float, absolute_ridge: float = 1e-20) -> Tensor:
    """Return the band weights (..., bands) that best predict the PAN, channel 0 of `moments`."""
    return solve_ridge(moments[..., 1:, 1:], moments[..., 1:, :1], ridge, absolute_ridge)[..., 0]
