"""Solvers for the node shifts of a field: an integer search, and a regularized least-squares fit.

The search recovers nodes that are too far off for a linearized step, as beyond a seam or on a hill.
The fit puts a Cauchy prior on the difference between neighbors, centered on the local slope, so
planar areas are smoothed strongly while a seam costs only the logarithm of its height.

Tensors are (windows, channels, rows, columns) over nodes, and shifts are in MS pixels. The channels
of a `hessian` are xx, xy and yy.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ..sensor.filters import apply_gaussian_blur
from ..sensor.shift_field import NODE_SPACING, interpolate_nodes, sum_cells
from .tie_points import SEARCH_RADII_MS_PIXELS
from .validation import find_correlation_peak

MIN_PEAK_SCORE = 9.0  # correlation times the square root of the pixel count; noise gives up to 6
MAX_NEIGHBOR_DIFFERENCE = 1.3  # between the shifts of nodes on one surface
PRIOR_SCALES = 0.25, 0.06, 0.02  # annealed, so that slopes are estimated before they are smoothed
PRIOR_WEIGHT = 1.5
SMOOTHING_SIGMA_NODES = 1.5
CG_ITERATIONS = 7  # per prior scale


def _gather_neighbors(nodes: Tensor) -> Tensor:
    """Return each node's 3 x 3 neighborhood on a new last axis."""
    return F.pad(nodes, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)


def _search_lags(highpass: Tensor, valid: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the best integer lag of the `nodes`, and which of them have a significant peak."""
    size, radius = NODE_SPACING, SEARCH_RADII_MS_PIXELS[0]
    padding = 0, -valid.shape[-1] % size, 0, -valid.shape[-2] % size
    power = sum_cells(highpass.square()) / size**2
    # Normalize the contrast, so that a few bright objects cannot dominate the correlation.
    gain = interpolate_nodes(power + 0.02 * power.mean((2, 3), True) + 1e-12).rsqrt_()
    pan, intensity = (F.pad(highpass, padding) * gain).split(1, 1)
    pan, intensity = F.pad(pan, (radius,) * 4), intensity * F.pad(valid, padding)
    # Correlate each cell once at all lags; a node's score is the sum over its 3 x 3 cells.
    cells = _gather_neighbors(nodes).any(-1)
    areas = pan.unfold(2, size + 2 * radius, size).unfold(3, size + 2 * radius, size)[cells]
    templates = intensity.unfold(2, size, size).unfold(3, size, size)[cells]
    products = F.conv2d(areas[None], templates[:, None], groups=len(templates))[0]
    products = F.pad(products, (0, 0, 0, 0, 1, 0))  # index 0 is a cell outside the window
    indices = _gather_neighbors(cells.flatten().cumsum(0).view_as(cells) * cells)[nodes]
    scores = F.embedding_bag(indices, products.flatten(1), mode="sum").view(-1, *products.shape[1:])
    energy = _gather_neighbors(sum_cells(intensity.square())).sum(-1)[nodes]
    scores /= energy.sqrt().view(-1, 1, 1) + 1e-6
    lags, significant = torch.zeros(*nodes.shape, 2), torch.zeros_like(nodes)
    lags[nodes], height = find_correlation_peak(scores)
    # Inverted rows also match at half their period, so the polarity at zero lag is ignored.
    significant[nodes] = height > (1.3 * scores[:, radius, radius].abs()).clamp_min(MIN_PEAK_SCORE)
    return lags[:, 0].movedim(-1, 1), significant


def find_unmatched_patches(unmatched: Tensor) -> Tensor:
    """Return the `unmatched` nodes whose 3 x 3 neighborhood is mostly unmatched too."""
    return unmatched & (_gather_neighbors(unmatched).sum(-1) > 4)


def search_unmatched_nodes(
    images: Tensor, valid: Tensor, shifts: Tensor, unmatched: Tensor, matched: Tensor, land: Tensor
) -> tuple[Tensor, Tensor]:
    """Add integer lags to the `shifts` of `unmatched` nodes; also return which were recovered.

    `images` (the high-pass PAN and MS intensity) and `valid` are per pixel; `land` excludes cloud.
    """
    if not (nodes := find_unmatched_patches(unmatched)).any():
        return shifts, nodes
    lags, has_peak = _search_lags(images, valid, nodes)
    if not has_peak.any():
        return shifts, has_peak
    candidates = shifts + lags * has_peak
    differences = _gather_neighbors(candidates) - candidates[..., None]
    consistent = (differences.abs() < MAX_NEIGHBOR_DIFFERENCE).all(1, True)
    neighbor_count = _gather_neighbors(torch.ones_like(nodes)).sum(-1)

    def count_support(mask: Tensor) -> Tensor:
        return (consistent & _gather_neighbors(mask | matched)).sum(-1)

    recovered = has_peak & land
    for _ in range(3):  # small patches are chance matches or the edges of cloud
        recovered &= 2 * count_support(recovered) > neighbor_count
    # Grow the region into possible cloud only as far as the shifts are continuous with the land's.
    while (frontier := has_peak & ~recovered & (count_support(recovered) > 1)).any():
        recovered = recovered | frontier
    return torch.where(recovered, candidates, shifts), recovered


def apply_hessian(hessian: Tensor, field: Tensor) -> Tensor:
    return torch.addcmul(hessian[:, ::2] * field, hessian[:, 1:2], field.flip(1))


def _linearize_prior(field: Tensor, axis: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return the weights between neighbors along `axis`, and the difference expected of them."""
    differences = field.diff(dim=axis)
    if not differences.numel():
        return differences[:, :1], differences
    inliers = (1 + differences.square().sum(1, True)) ** -2  # excludes seams from the slope
    sums = apply_gaussian_blur(torch.cat([inliers * differences, inliers], 1), 0.9)
    slope = sums[:, :2] / sums[:, 2:]
    weight = PRIOR_WEIGHT / (scale**2 + (differences - slope).square().sum(1, True))
    power = slope.square().sum(1, True)
    return weight, slope * (power / (power + PRIOR_SCALES[-1] ** 2))  # shrinks noise to 0


def _run_conjugate_gradients(hessian: Tensor, rhs: Tensor, field: Tensor, scale: float) -> Tensor:
    """Improve `field` by Jacobi-preconditioned conjugate gradients, independently per window.

    The arrays are small, so NumPy's lower overhead per call makes this several times faster.
    """
    solution, residual, links = field.numpy().copy(), rhs.numpy().copy(), []
    diagonal, xy = hessian.numpy()[:, ::2] + 1e-3, hessian.numpy()[:, 1:2]
    for axis, first, second in (
        (2, np.s_[..., :-1, :], np.s_[..., 1:, :]),
        (3, np.s_[..., :-1], np.s_[..., 1:]),
    ):
        weight, slope = (tensor.numpy() for tensor in _linearize_prior(field, axis, scale))
        for node, neighbor, sign in ((first, second, -1), (second, first, 1)):
            diagonal[node] += weight
            residual[node] += sign * weight * slope
            links.append((node, neighbor, weight))

    def apply_operator(x: NDArray[np.float32]) -> NDArray[np.float32]:
        product: NDArray[np.float32] = diagonal * x + xy * x[:, ::-1]
        for node, neighbor, weight in links:
            product[node] -= weight * x[neighbor]
        return product

    residual -= apply_operator(solution)
    direction, previous_rho = np.zeros_like(solution), 1
    for _ in range(CG_ITERATIONS):
        preconditioned = residual / diagonal
        rho = (residual * preconditioned).sum((1, 2, 3), keepdims=True) + 1e-12
        direction, previous_rho = preconditioned + rho / previous_rho * direction, rho
        product = apply_operator(direction)
        step = rho / ((direction * product).sum((1, 2, 3), keepdims=True) + 1e-12)
        solution += step * direction
        residual -= step * product
    return torch.from_numpy(solution)


def fit_regularized_field(hessian: Tensor, gradient: Tensor, field: Tensor) -> Tensor:
    """Return `field` plus the regularized solution of `hessian` @ update = `gradient`."""
    rhs = gradient + apply_hessian(hessian, field)
    # With sparse data, conjugate gradients would need many iterations for a window's mean shift.
    field = field + solve_shifts(hessian.sum((2, 3), True), gradient.sum((2, 3), True))
    for scale in PRIOR_SCALES:
        field = _run_conjugate_gradients(hessian, rhs, field, scale)
    return field


def solve_shifts(hessian: Tensor, gradient: Tensor) -> Tensor:
    """Return each node's own Lucas-Kanade shift, with a prior variance of one pixel."""
    xx, xy, yy = (hessian + torch.tensor([1.0, 0, 1]).view(3, 1, 1)).chunk(3, 1)
    return apply_hessian(torch.cat([yy, -xy, xx], 1), gradient) / (xx * yy - xy**2)


def solve_smoothed_shifts(hessian: Tensor, gradient: Tensor) -> Tensor:
    """Return the Lucas-Kanade shifts over Gaussian neighborhoods, ignoring slopes and seams."""
    sums = apply_gaussian_blur(torch.cat([hessian, gradient], 1), SMOOTHING_SIGMA_NODES)
    return solve_shifts(sums[:, :3], sums[:, 3:])


def predict_held_out_shifts(hessian: Tensor, gradient: Tensor, block_size: int) -> Tensor:
    """Return each node's smoothed shift, from the other color of a checkerboard of blocks."""
    rows, columns = (torch.arange(size) // block_size for size in hessian.shape[2:])
    is_odd = (rows[:, None] + columns) % 2 == 1
    even, odd = (
        solve_smoothed_shifts(hessian * half, gradient * half) for half in (~is_odd, is_odd)
    )
    return even.where(is_odd, odd)


def has_held_out_gain(hessian: Tensor, gradient: Tensor) -> bool:
    """Return whether shifts fitted to half of the cells lower the residual of the other half.

    The gain is in units of the noise variance, averaged over a neighborhood. Noise stays below 1.
    """
    shifts = predict_held_out_shifts(hessian, gradient, 1)
    gains = (shifts * (2 * gradient - apply_hessian(hessian, shifts))).sum(1, True)
    return bool(apply_gaussian_blur(gains, SMOOTHING_SIGMA_NODES).max() > 1)
