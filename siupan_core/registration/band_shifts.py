"""Estimation of each band's shift, jointly from the PAN and the other bands.

The shifts minimize the determinant of the covariance of all images, which is smallest when they
are aligned. A band outside the PAN's spectral range is thus registered to the bands most like it.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..sensor.filters import compute_gradients, erode_mask, shift_bands
from ..sensor.geometry import SensorGeometry
from ..sensor.regression import compute_moments
from .refinement import MAX_ITERATIONS
from .tie_points import compute_phase_correlation
from .validation import (
    BLOCK_SIZE,
    LAG_RADIUS,
    MAX_GROUP_SIZE,
    compute_details,
    compute_precision,
    find_correlation_peak,
    get_held_out_mask,
    select_channels,
    select_shifted_bands,
    split_bands,
)
from .windows import WindowBatch

# On 21 real scenes at ratios 2 and 4, the estimate's median error is 0.07 MS pixels, and correcting
# a true offset of 0.1 changes the median fusion error by under 1%, while slowing each tile.
MIN_OFFSET_MS_PIXELS = 0.15
# The near infrared of a tree is displaced away from its shadow. On aligned real scenes, that error
# has an RMS of 0.24 times the band's unexplained amplitude; a correction helps above twice that.
SHADING_BIAS_MS_PIXELS = 0.5
# Of the log residual on held-out blocks, per MS pixel of offset up to 1. On aerial training images,
# a false offset gains at most 0.12, and a true one of the near infrared from 0.16.
MIN_GAIN_PER_PIXEL = 0.14
# Reject an offset if the summed cubes of the negative gains exceed this fraction of those of the
# positive ones. A sensor offset applies everywhere; cloud parallax does not apply to the land.
MAX_NEGATIVE_GAIN_FRACTION = 0.05


def _solve_newton_step(images: Tensor, weight: Tensor, offsets: Tensor | float = 0) -> Tensor:
    """Return the updates (bands, 2) of the `offsets` that `images` have, except the PAN."""
    count, precision = images.shape[1], compute_precision(images, weight)
    derivatives = torch.stack(compute_gradients(images), 2).flatten(1, 2)
    gradient = compute_moments(derivatives, images, weight).view(count, 2, count)
    gradient = (gradient * precision[:, None]).sum(2)
    coupling = compute_moments(derivatives, derivatives, weight).view(count, 2, count, 2)
    coupling = (coupling * precision[:, None, :, None]).permute(0, 2, 1, 3)
    # The objective is invariant to a common shift, so each row of the Hessian sums to zero.
    hessian = coupling - torch.eye(count)[:, :, None, None] * coupling.sum(1, True)
    hessian = hessian[1:, 1:].permute(0, 2, 1, 3).flatten(2).flatten(0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(0.5 * (hessian + hessian.T))
    # A ridge on the offsets keeps them at zero where nothing constrains them: along crop rows, and
    # for a band that is constant or uncorrelated with the others.
    ridge = 0.03
    gradient = (gradient[1:] - ridge * offsets).flatten()
    step = eigenvectors @ (eigenvectors.T @ gradient / (eigenvalues.abs() + ridge))
    return step.view(-1, 2).float().clamp(-0.5, 0.5)


def _shift_ms_details(images: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([images[:, :1], shift_bands(images[:, 1:], -offsets)], 1)


def fit_band_offsets(images: Tensor, weight: Tensor) -> Tensor:
    """Return each band's subpixel offset from the PAN, by Newton's method."""
    offsets = step = _solve_newton_step(images, weight)
    for _ in range(MAX_ITERATIONS):
        if step.norm(dim=1).max() < MIN_OFFSET_MS_PIXELS / 3:
            break
        step = _solve_newton_step(_shift_ms_details(images, offsets), weight, offsets)
        offsets = offsets + step
    return offsets


def _validate_offsets(baseline: Tensor, shifted: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    """Return which bands are better aligned in `shifted`, where they have moved by `lengths`."""
    variance = compute_moments(shifted, shifted, weight).diagonal()
    unexplained = 1 / (compute_precision(shifted, weight).diagonal() * variance + 1e-20)[1:]
    exceeds_bias = lengths > SHADING_BIAS_MS_PIXELS * unexplained.clamp_max(1).sqrt()

    def is_improvement(band: int, gains: Tensor) -> bool:
        cubes = gains**3  # suppresses noise
        is_consistent = (-cubes).relu().sum() < MAX_NEGATIVE_GAIN_FRACTION * cubes.relu().sum()
        standard_error = gains.std(correction=0) / max(len(gains) - 1, 1) ** 0.5
        min_gain = MIN_GAIN_PER_PIXEL * lengths[band].clamp_max(1) + 2 * standard_error
        return bool(exceeds_bias[band] and is_consistent and gains.mean() > min_gain)

    order = lengths.argsort(stable=True)
    return select_shifted_bands(baseline, shifted[:, 1:], weight, order, is_improvement)


def _set_band_offsets(geometry: SensorGeometry, offsets: Tensor) -> SensorGeometry:
    shifts = (offsets * torch.tensor(geometry.ratio)).tolist()
    return replace(geometry, band_shifts=tuple(map(tuple, shifts)) if offsets.any() else None)


def estimate_band_lags(
    windows: WindowBatch, geometry: SensorGeometry, land: Tensor
) -> SensorGeometry:
    """Set candidate band shifts of whole MS pixels, which `estimate_band_shifts` validates."""
    if windows.ms.shape[1] == 1:  # its shift is the global one
        return geometry
    pan, pan_valid = (F.pad(image, (LAG_RADIUS,) * 4) for image in windows.degrade_pan(geometry))
    groups = windows.ms.split(MAX_GROUP_SIZE, 1)
    scores = (compute_phase_correlation(pan, pan_valid, bands, land) for bands in groups)
    power = torch.cat([score.square().mean(0) for score in scores])
    lags, height = find_correlation_peak(power)
    lags[height < 2 * power[:, LAG_RADIUS, LAG_RADIUS]] = 0  # a subpixel shift, or shading
    lags[height < 2 + 50 / len(pan)] = 0  # noise has mean 1, and peaks higher in few windows
    return _set_band_offsets(geometry, lags)


def estimate_band_shifts(
    windows: WindowBatch, geometry: SensorGeometry, land: Tensor
) -> SensorGeometry:
    """Refine the whole-pixel band shifts of `geometry`; keep those that held-out blocks confirm."""
    pan_low, ms, valid = windows.get_aligned_images(geometry)
    band_count, ratio = ms.shape[1], torch.tensor(geometry.ratio)
    if erode_mask(valid & land, 3).sum() >= 4 * BLOCK_SIZE**2:  # two to fit, and two to validate
        valid = valid & land
    groups = split_bands(band_count)
    images, weight = compute_details(pan_low, ms, valid)
    held_out = get_held_out_mask(windows.ms_boxes)

    def fit_offsets(images: Tensor) -> Tensor:
        offsets = [fit_band_offsets(select_channels(images, g), weight * ~held_out) for g in groups]
        return torch.cat(offsets)[torch.cat(groups).argsort()]

    lags = torch.tensor(geometry.band_shifts or [(0.0, 0.0)] * band_count) / ratio
    offsets, has_lag = fit_offsets(images), lags.any(1, True)
    # The offset common to the bands that resemble the PAN is left to the global shift. It is their
    # medoid, so that one of them needs no validation.
    similarity = compute_moments(images[:, :1], images[:, 1:], weight)[0]
    similar = offsets[similarity.where(~has_lag[:, 0], -torch.inf).topk((band_count + 1) // 2)[1]]
    common = similar[(similar - similar[:, None]).norm(dim=2).sum(1).argmin()]
    lengths, accepted = (lags + offsets - common).norm(dim=1), torch.zeros_like(has_lag)
    if lengths.max() >= MIN_OFFSET_MS_PIXELS:
        if has_lag.any():  # a lag must do better than a nearer optimum, if there is one
            baseline = compute_details(pan_low, windows.ms, valid)[0]
            nearest = fit_offsets(baseline)
            is_distinct = (nearest - lags - offsets).norm(dim=1, keepdim=True) > 0.5
            baseline = _shift_ms_details(baseline, nearest.where(has_lag & is_distinct, common))
        else:
            baseline = _shift_ms_details(images, common[None])
        shifted = _shift_ms_details(images, offsets)
        for bands in groups:
            before, after = select_channels(baseline, bands), select_channels(shifted, bands)
            accepted[bands, 0] = _validate_offsets(before, after, weight * held_out, lengths[bands])
            offsets[bands] += _solve_newton_step(after, weight)  # adds the held-out blocks
    if (has_lag & ~accepted).any():
        return estimate_band_shifts(windows, _set_band_offsets(geometry, lags * accepted), land)
    if (lengths * accepted[:, 0]).max() < MIN_OFFSET_MS_PIXELS:
        return replace(geometry, band_shifts=None)
    offsets = (lags + offsets - common) * accepted
    dx, dy = (common * ratio).tolist()
    return _set_band_offsets(geometry.add_shift((dx, dy)), offsets)
