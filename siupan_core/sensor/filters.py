"""Spatial filters and mask morphology on tensors of shape (batch, bands, rows, columns)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.defects import OUTLIER_SPANS
from ..image.masks import find_bounding_box
from ..image.tensors import gather_valid_pixels, may_contain_true, upload_tensor
from .kernels import (
    GAUSSIAN_RADIUS_SIGMAS,
    SparseMatrix,
    apply_filter,
    apply_separable,
    build_gaussian_matrix,
    build_lagrange_matrix,
    cache_filter,
)

FILL_BOX_ALIGNMENT = 32  # few distinct box sizes keep the filter cache effective


@cache_filter
def _get_gaussian_filter(size: int, sigma: float) -> SparseMatrix:
    return build_gaussian_matrix(torch.arange(size, dtype=torch.float32), sigma, size)


def apply_gaussian_blur(image: Tensor, sigma: float) -> Tensor:
    return apply_filter(_get_gaussian_filter, image, sigma)


@cache_filter
def _get_box_filter(size: int, radius: int) -> SparseMatrix:
    indices = torch.arange(size)[:, None] + torch.arange(-radius, radius + 1)
    return SparseMatrix.from_taps((indices >= 0) & (indices < size), indices, size)


def apply_box_sum(image: Tensor, radius: int) -> Tensor:
    return apply_filter(_get_box_filter, image, radius)


def compute_masked_mean(image: Tensor, sigma: float, valid: Tensor | None = None) -> Tensor:
    """Return the Gaussian-weighted local mean of the `valid` pixels (normalized convolution)."""
    if valid is None:
        return apply_gaussian_blur(image, sigma)
    mask = valid.to(image.dtype)
    return apply_gaussian_blur(image * mask, sigma).div_(apply_gaussian_blur(mask, sigma) + 1e-12)


def apply_highpass(image: Tensor, sigma: float = 1.0, valid: Tensor | None = None) -> Tensor:
    """Return `image` minus its local mean, and zero outside `valid`."""
    mask = None if valid is None else valid.to(image.dtype)
    highpass = image - compute_masked_mean(image, sigma, mask)
    return highpass if mask is None else highpass * mask


def subtract_background(image: Tensor, sigma: float, foreground: Tensor) -> Tensor:
    """Subtract the local mean outside `foreground`; deep inside a large one, that of all pixels."""
    return image - compute_masked_mean(image, sigma, 1.001 - foreground)


def degrade_masked(
    degrade: Callable[[Tensor], Tensor], image: Tensor, valid: Tensor | None, min_coverage: float
) -> tuple[Tensor, Tensor | None]:
    """Apply the linear filter `degrade` to the `valid` pixels; return the result and its coverage.

    Coverage is the fraction of each output's weight that is on valid pixels, or None without a
    mask. The result is unbiased where the coverage is at least `min_coverage`.
    """
    if valid is None:
        return degrade(image), None
    coverage = degrade(valid.float())
    return degrade(image * valid) / coverage.clamp_min(min_coverage), coverage


def fill_nodata_edges(image: Tensor, valid: Tensor | None, sigma: float) -> Tensor:
    """Fill the nodata next to valid pixels with their mean, so that interpolation does not ring."""
    if valid is None or valid.all():
        return image
    return torch.where(valid, image, compute_masked_mean(image, sigma, valid))


def fill_holes(image: Tensor, valid: Tensor, sigmas: tuple[float, ...]) -> Tensor:
    """Inpaint nodata from coarse to fine; the fill decays to zero beyond the largest sigma."""
    box = Box(0, 0, *image.shape[-2:])
    if valid.is_cpu:  # on a GPU, locating the holes would cost more than filtering everything
        if not (missing := ~valid.flatten(0, -3).amin(0).numpy()).any():
            return image.clone()
        holes = find_bounding_box(missing, box)
        holes = holes.add_margin(math.ceil(GAUSSIAN_RADIUS_SIGMAS * max(sigmas)) + 1)
        box = holes.align_to_grid(FILL_BOX_ALIGNMENT).intersection(box)
    crop = ..., *box.slices
    known = torch.where(valid[crop], image[crop], 0)
    mask, estimate = valid[crop].to(image.dtype), torch.zeros_like(known)
    for sigma in sorted(sigmas, reverse=True):
        total = apply_gaussian_blur(known, sigma) + 0.01 * estimate
        estimate = total / (apply_gaussian_blur(mask, sigma) + 0.01)
    filled = image.clone()
    filled[crop] = torch.where(valid[crop], known, estimate)
    return filled


def compute_gradients(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the derivatives along x and y, by five-point central differences."""
    padded = F.pad(image, (2, 2, 2, 2), mode="replicate")
    x, y = padded[..., 2:-2, :], padded[..., 2:-2]
    return (
        0.8 * (x[..., 3:-1] - x[..., 1:-3]) - 0.15 * (x[..., 4:] - x[..., :-4]),
        0.8 * (y[..., 3:-1, :] - y[..., 1:-3, :]) - 0.15 * (y[..., 4:, :] - y[..., :-4, :]),
    )


@cache_filter
def _get_shift_filter(size: int, offsets: tuple[float, ...], stride: int) -> SparseMatrix:
    positions = torch.arange(0, size, stride) + torch.tensor(offsets).double()[:, None]
    return build_lagrange_matrix(positions, size)


def shift_bands(image: Tensor, offsets: Tensor, stride: int = 1) -> Tensor:
    """Sample each band at every `stride`th pixel plus its (x, y) in `offsets` (bands or 1, 2)."""
    vertical, horizontal = (
        _get_shift_filter(image.device, axis, image.shape[axis], tuple(axis_offsets), stride)
        for axis, axis_offsets in zip((-2, -1), offsets.T.tolist()[::-1], strict=True)
    )
    return apply_separable(vertical, horizontal, image)


def normalize_rms(image: Tensor) -> Tensor:
    """Scale each band to unit RMS; a band of zeros stays zero."""
    image = image / image.abs().amax((0, 2, 3), keepdim=True).clamp_min(1e-30)
    return image * (image.square().mean((0, 2, 3), keepdim=True) + 1e-12).rsqrt()


def standardize_bands(image: Tensor, valid: Tensor) -> Tensor:
    """Subtract each band's median and scale it to unit RMS; a constant band becomes exactly 0."""
    median = gather_valid_pixels(image, valid, 999).median(1).values if valid.any() else 0
    return normalize_rms((image - torch.as_tensor(median).view(-1, 1, 1)) * valid)


def normalize_contrast(highpass: Tensor, valid: Tensor) -> Tensor:
    """Divide `highpass` by its local RMS, so that a few bright objects cannot dominate a fit."""
    energy = compute_masked_mean(highpass.square().mean(1, True), 3.0, valid)
    return highpass * (energy + 0.05 * energy.mean() + 1e-12).rsqrt()


def _reduce_squares(
    image: Tensor, radius: int, border_value: float, reduce: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply the idempotent `reduce` over squares of 2 * `radius` + 1 pixels."""
    image, width = F.pad(image, (radius,) * 4, value=border_value), 1
    while step := min(width, 2 * radius + 1 - width):  # each pass doubles the square's width
        image = reduce(image[..., step:, :], image[..., :-step, :])
        image, width = reduce(image[..., step:], image[..., :-step]), width + step
    return image


def compute_local_maximum(image: Tensor, radius: int) -> Tensor:
    if image.is_cpu:  # where max_pool2d is 20 times slower
        return _reduce_squares(image, radius, -math.inf, torch.maximum)
    return F.max_pool2d(image, 2 * radius + 1, 1, radius)


def erode_mask(mask: Tensor, radius: int) -> Tensor:
    """Erode `mask` with a square of 2 * `radius` + 1 pixels, padding it with False."""
    return _reduce_squares(mask, radius, False, torch.bitwise_and)


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    return _reduce_squares(mask, radius, False, torch.bitwise_or)


def compute_glint_thresholds(image: Tensor, valid: Tensor) -> Tensor:
    """Return (bands, 1, 1): `OUTLIER_SPANS` times each band's 2-98% range above that range."""
    if not len(indices := np.flatnonzero(valid.numpy())):
        return torch.full((image.shape[1], 1, 1), torch.inf)
    windows, pixels = np.divmod(indices[:: len(indices) // 2000 + 1], valid[0].numel())
    values = np.sort(image.flatten(2).numpy()[windows, :, pixels], 0)
    low, high = torch.from_numpy(values[[len(values) // 50, -1 - len(values) // 50], :, None, None])
    return high + OUTLIER_SPANS * (high - low)


def find_glints(image: Tensor, thresholds: Tensor, valid: Tensor | None, radius: int) -> Tensor:
    """Return the pixels within `radius` of a glint, which would dominate a sum of squares.

    A glint exceeds the threshold in any band, over less than the 5 x 5 pixels of a cloud or roof.
    """
    if image.is_cpu:  # NumPy compares ten times faster
        outliers = torch.from_numpy((image.numpy() > thresholds.numpy()).any(1, keepdims=True))
    else:
        outliers = (image > upload_tensor(thresholds, image.device)).any(1, True)
    if not may_contain_true(outliers):
        return outliers
    outliers = outliers if valid is None else outliers & valid
    return dilate_mask(outliers & ~dilate_mask(erode_mask(outliers, 2), 4), radius)
