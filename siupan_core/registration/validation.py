"""Tests of whether a candidate shift lowers a band's residual, block by block.

Each block has its own regression of the band on the other images, so the residual does not depend
on the contrast polarity. Half a period of crop rows, which only inverts it, gains nothing.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..sensor.filters import (
    apply_highpass,
    compute_masked_mean,
    erode_mask,
    normalize_rms,
    shift_bands,
    standardize_bands,
)
from ..sensor.regression import compute_moments, solve_ridge

BLOCK_SIZE, MAX_GROUP_SIZE = 16, 12  # 16² MS pixels hold about 80 independent samples of detail
LAG_RADIUS = 8  # of the search for a band's offset, in MS pixels
# The fraction of the detail's power that aliasing leaves unexplained in aligned vendor pairs.
MODEL_ERROR_FRACTION = 0.02


def compute_details(pan_low: Tensor, ms: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the band-pass PAN and bands, and weights that keep bright objects from dominating."""
    images = apply_highpass(standardize_bands(torch.cat([pan_low, ms], 1), valid), 2.0, valid)
    images = normalize_rms(compute_masked_mean(images, 0.6, valid) * valid)
    energy = compute_masked_mean(images.square().mean(1, True), 2.0, valid)
    return images, erode_mask(valid, 3) / (energy + 1)


def compute_precision(images: Tensor, weight: Tensor) -> Tensor:
    identity = torch.eye(images.shape[1], dtype=torch.float64)
    return solve_ridge(compute_moments(images, images, weight), identity, 2e-3)


def split_bands(band_count: int) -> list[Tensor]:
    """Return interleaved groups of band indices, each small enough for a regression per block."""
    group_count = math.ceil(band_count / MAX_GROUP_SIZE)
    return [torch.arange(first, band_count, group_count) for first in range(group_count)]


def select_channels(images: Tensor, bands: Tensor) -> Tensor:
    """Return the PAN, which is channel 0 of `images`, and `bands`."""
    return images[:, F.pad(bands + 1, (1, 0))]


def get_held_out_mask(ms_boxes: Sequence[Box]) -> Tensor:
    """Return every other block of the scene grid, so that overlapping windows agree."""
    corners = torch.tensor(ms_boxes)[:, None, None, None]
    rows, columns = (torch.arange(size) for size in ms_boxes[0].shape)
    y, x = corners[..., 0] + rows[:, None], corners[..., 1] + columns
    return (y // BLOCK_SIZE + x // BLOCK_SIZE) % 2 == 1


def _compute_block_correlations(images: Tensor, weight: Tensor) -> Tensor:
    """Return the correlation matrix of `images` in each block of which a quarter has weight."""
    padding = 0, -weight.shape[3] % BLOCK_SIZE, 0, -weight.shape[2] % BLOCK_SIZE

    def split_blocks(image: Tensor) -> Tensor:
        blocks = F.pad(image, padding).unfold(2, BLOCK_SIZE, BLOCK_SIZE)
        return blocks.unfold(3, BLOCK_SIZE, BLOCK_SIZE).movedim(1, 3)

    selected = split_blocks(weight > 0).sum((3, 4, 5)) >= BLOCK_SIZE**2 / 4
    pixels = split_blocks(images * weight.sqrt())[selected].flatten(2)
    moments = (pixels @ pixels.mT).double()
    scale = (moments.diagonal(0, 1, 2)[:, None] + 1e-9).rsqrt()
    return moments * scale * scale.mT


def select_shifted_bands(
    images: Tensor,
    shifted_bands: Tensor,
    weight: Tensor,
    order: Tensor,
    is_improvement: Callable[[int, Tensor], bool],
) -> Tensor:
    """Return which of `shifted_bands` fit better than the same bands of `images`, the PAN first.

    `is_improvement` receives a band's index and its gain per block: the decrease of its log
    residual. Each band is regressed on the PAN and on the bands before it in `order`. Later bands
    could share its false shift, and so confirm it.
    """
    correlations = _compute_block_correlations(torch.cat([images, shifted_bands], 1), weight)
    selected, regressors = torch.zeros(len(order), dtype=torch.bool), [0]
    for band in order.tolist() if len(correlations) else ():
        versions = [1 + band, 1 + band + len(order)]
        rows = correlations[:, regressors]
        cross = rows[..., versions]
        explained = (cross * solve_ridge(rows[..., regressors], cross, 2e-3)).sum(1)
        before, after = (1 - explained + MODEL_ERROR_FRACTION).log().T
        selected[band] = is_selected = is_improvement(band, before - after)
        regressors.append(versions[is_selected])
    return selected


def find_correlation_peak(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lag (x, y) and height of each square score map's peak."""
    (height, index), size = scores.flatten(-2).max(-1), scores.shape[-1]
    return torch.stack([index % size, index // size], -1).float() - size // 2, height


def _find_second_lags(images: Tensor, weight: Tensor) -> Tensor:
    """Return the nonzero lag at which the other `images` best explain each band."""
    shape = [size + LAG_RADIUS for size in images.shape[2:]]
    steps = torch.arange(-LAG_RADIUS, LAG_RADIUS + 1)
    spectra = torch.fft.rfft2(images * weight.sqrt(), shape)
    cross = torch.fft.irfft2(torch.einsum("wayx,wbyx->bayx", spectra, spectra.conj()), shape)
    cross = cross[:, :, steps][..., steps].flatten(2).double()  # (shifted image, other image, lag)
    precision = compute_precision(images, weight)
    whitened = precision @ cross
    # The second term removes the shifted image itself from the regressors.
    explained = (cross * whitened).sum(1) - (whitened.diagonal() ** 2 / precision.diagonal()).T
    # The aligned part of the scene and periodic texture both contribute symmetrically.
    scores = (explained - explained.flip(1))[1:]
    return find_correlation_peak(scores.unflatten(1, (len(steps), -1)))[0]


def find_misaligned_bands(pan_low: Tensor, ms: Tensor, valid: Tensor) -> list[int]:
    """Return the bands that a whole-pixel shift would align much better in part of the scene."""

    def is_improvement(_: int, gains: Tensor) -> bool:
        # On 120 aligned real scenes, the best eighth of the blocks started at a gain below 0.1.
        return bool((gains > 0.3).sum() > max(len(gains) / 8, 1))

    details, weight = compute_details(pan_low, ms, valid)
    misaligned = []
    for bands in split_bands(ms.shape[1]):
        images = select_channels(details, bands)
        shifted = shift_bands(images[:, 1:], -_find_second_lags(images, weight))
        order = compute_moments(images[:, :1], images[:, 1:], weight)[0].argsort(descending=True)
        selected = select_shifted_bands(images, shifted, weight, order, is_improvement)
        misaligned += bands[selected].tolist()
    return sorted(misaligned)
