"""Tie points: each window's integer shift by phase correlation, then its fraction by the TEM."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..image.box import Box
from ..image.pair import Pair
from ..model.tem import TEM, prepare_tem_inputs
from ..sensor.filters import (
    apply_gaussian_blur,
    apply_highpass,
    compute_gradients,
    erode_mask,
    normalize_contrast,
    normalize_rms,
    standardize_bands,
)
from ..sensor.geometry import SensorGeometry
from ..sensor.regression import regress_pan_on_bands
from ..sensor.shift_field import NODE_SPACING, sum_cells
from .land_mask import subsample_bands, upsample_mask
from .validation import MODEL_ERROR_FRACTION, find_correlation_peak
from .windows import MaskedBatch, WindowBatch, find_overlap

SEARCH_RADII_MS_PIXELS = 12, 48, 192, 768  # tried in order until there are enough tie points
MIN_TIE_POINT_COUNT = 4
MAX_SEARCH_PIXELS = 6_000_000  # per radius, unless `MIN_TIE_POINT_COUNT` windows need more
PEAK_SIGNIFICANCE = 3.0  # standard deviations above the expected maximum of noise
PEAK_SIGMA_MS_PIXELS = 0.7  # finer detail is mostly aliasing
TEM_WINDOW_SIZE = 48
MIN_MATCH_CORRELATION = 0.55  # of a cell; with less, it goes to the integer search


def get_polarity(correlation: Tensor) -> Tensor:
    """Return -1 where the MS is the PAN's negative, as crop rows are in the near infrared, else 1.

    With the wrong polarity, such rows would match at half of their period.
    """
    return torch.where(correlation < -MIN_MATCH_CORRELATION, -1.0, 1.0)


def estimate_polarity(pan: Tensor, ms: Tensor) -> Tensor:
    """Return the polarity of each pixel of two high-pass images, from that of its cell."""
    sums = sum_cells(torch.cat([pan * ms, pan * pan, ms * ms], 1))
    correlation = sums[:, :1] * (sums[:, 1:2] * sums[:, 2:] + 1e-20).rsqrt()
    return upsample_mask(get_polarity(correlation), NODE_SPACING, pan)


def normalize_highpass(image: Tensor, valid: Tensor) -> Tensor:
    highpass = apply_highpass(standardize_bands(image, valid), 2.0, valid)
    return normalize_contrast(normalize_rms(highpass), valid)


def compute_phase_correlation(pan: Tensor, pan_valid: Tensor, ms: Tensor, valid: Tensor) -> Tensor:
    """Return each band's correlation with the larger `pan` per lag, in noise standard deviations.

    Phase correlation weights all frequencies equally, so periodic texture cannot dominate.
    """
    size = pan.shape[-2:]
    rows, columns = size[0] - ms.shape[-2] + 1, size[1] - ms.shape[-1] + 1

    def compute_cross_spectrum(search_area: Tensor, template: Tensor) -> Tensor:
        return torch.fft.rfft2(search_area) * torch.fft.rfft2(template, size).conj()

    def to_lags(spectrum: Tensor) -> Tensor:
        return torch.fft.irfft2(spectrum, size)[..., :rows, :columns]

    frequency = torch.hypot(torch.fft.fftfreq(size[0])[:, None], torch.fft.rfftfreq(size[1]))
    taper = torch.exp(-2 * (math.pi * PEAK_SIGMA_MS_PIXELS * frequency) ** 2)
    pan, ms = normalize_highpass(pan, pan_valid), normalize_highpass(ms, valid)
    scores = to_lags(compute_cross_spectrum(pan, ms).sgn_() * taper).abs()
    overlap = to_lags(compute_cross_spectrum(pan_valid.float(), valid.float()))
    scores *= (overlap + 0.1 * overlap.amax((2, 3), True) + 1).rsqrt()
    # The median magnitude of normal noise is 0.6745 standard deviations, and is robust to a peak.
    median = torch.from_numpy(np.median(scores.flatten(2).numpy(), 2))  # faster than PyTorch's
    return scores.mul_(0.6745 / (median[..., None, None] + 1e-12))


def _compute_fit_ratio(pan: Tensor, band: Tensor, valid: Tensor) -> Tensor:
    """Return each window's ratio of explained to residual detail, allowing any subpixel shift."""
    pan, band = normalize_highpass(pan, valid), normalize_highpass(band, valid)
    # The blurred PAN lets shading have another polarity than the finer crop rows.
    images = torch.cat([band, pan, apply_gaussian_blur(pan, 1.0), *compute_gradients(pan)], 1)
    pixels = (images * erode_mask(valid, 2)).flatten(2)
    moments = (pixels @ pixels.mT).double()
    explained = (regress_pan_on_bands(moments, 1e-6) * moments[:, 0, 1:]).sum(1)
    return explained / ((1 + MODEL_ERROR_FRACTION) * moments[:, 0, 0] - explained + 1e-20)


def _find_redundant_lags(
    pan: Tensor, pan_valid: Tensor, ms: Tensor, valid: Tensor, lags: Tensor
) -> Tensor:
    """Return which `lags` (windows, bands, 2) fit no better than zero, as along crop rows."""
    redundant = torch.zeros(lags.shape[:2], dtype=torch.bool)
    windows, bands = lags.any(2).nonzero().T
    if not len(windows):
        return redundant
    (rows, columns), radius = ms.shape[2:], (pan.shape[2] - ms.shape[2]) // 2
    x, y = (lags[windows, bands].long() + radius).T
    crops, masks = (image.unfold(2, rows, 1).unfold(3, columns, 1) for image in (pan, pan_valid))
    valid = valid[windows] & masks[windows, :, y, x] & masks[windows, :, radius, radius]
    at_lag, at_zero = (
        _compute_fit_ratio(crop, ms[windows, bands, None], valid)
        for crop in (crops[windows, :, y, x], crops[windows, :, radius, radius])
    )
    redundant[windows, bands] = at_zero > 0.9 * at_lag
    return redundant


def get_search_radii(overlap: Box) -> list[int]:
    """Return the search radii in MS pixels, limited to about a third of the `overlap`."""
    max_radius = min(max(max(overlap.shape) // 3 + 2, 4), SEARCH_RADII_MS_PIXELS[-1])
    return [*(radius for radius in SEARCH_RADII_MS_PIXELS if 2 * radius <= max_radius), max_radius]


def find_tie_points(
    pair: Pair,
    geometry: SensorGeometry,
    boxes: Sequence[Box],
    windows_ms: MaskedBatch,
    min_count: int = MIN_TIE_POINT_COUNT,
    radius_count: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each window's integer shift in MS pixels, and whether its peak is significant.

    The search radius grows until `min_count` windows, or half of them, match, or until the first
    `radius_count` radii have been tried.
    """
    ms, valid = subsample_bands(windows_ms[0]), windows_ms[1]
    lags, excess = torch.zeros(*ms.shape[:2], 2), torch.zeros(ms.shape[:2])
    for radius in get_search_radii(find_overlap(pair, geometry))[:radius_count]:
        max_count = MAX_SEARCH_PIXELS // boxes[0].add_margin(radius).area
        unmatched = (excess.amax(1) <= 0).nonzero()[: max(max_count, MIN_TIE_POINT_COUNT), 0]
        threshold = math.sqrt(4 * math.log(2 * radius + 1)) + PEAK_SIGNIFICANCE
        for batch in unmatched.split(max(max_count // 16, 1)):
            search_boxes = [boxes[index].add_margin(radius) for index in batch.tolist()]
            templates = ms[batch], valid[batch]
            windows = WindowBatch.from_pair(pair, geometry, search_boxes, ms=templates, margin=1)
            images = *windows.sample_pan(geometry, None, min_coverage=0.7), *templates
            peaks, height = find_correlation_peak(compute_phase_correlation(*images))
            peaks *= (height > threshold)[..., None]
            lags[batch] = peaks * ~_find_redundant_lags(*images, peaks)[..., None]
            excess[batch] = (height - threshold).relu()
        if (excess.amax(1) > 0).sum() >= min(min_count, len(ms) / 2):
            break
    band = excess.sum(0).argmax()  # the same for all windows, since each band has its own shift
    return lags[:, band], excess[:, band] > 0


def refine_with_tem(
    tem: TEM, windows: WindowBatch, pan_low: Tensor, ms: Tensor, valid: Tensor
) -> WindowBatch:
    """Add the subpixel shift that the TEM estimates at each window's center to `window_shifts`."""
    top, left = (max(size - TEM_WINDOW_SIZE, 0) // 2 for size in valid.shape[-2:])
    center = ..., *Box(top, left, top + TEM_WINDOW_SIZE, left + TEM_WINDOW_SIZE).slices
    device = next(tem.parameters()).device
    pan, ms = (image[center] for image in prepare_tem_inputs(pan_low, ms, valid))
    shifts = tem(pan.to(device), (ms * estimate_polarity(pan, ms)).to(device))
    return replace(windows, window_shifts=windows.window_shifts + shifts.cpu().clamp(-1, 1))
