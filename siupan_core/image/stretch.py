"""Contrast stretch from stored values to 8-bit levels, with the exposure metered on land."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..results import Display
from .bands import HAZE_QUANTILE, BandLabel, PixelSample, find_color_bands, select_display_bands
from .box import Box
from .pair import Image, Mask
from .tiling import SAMPLE_CELL_SIZE, sample_windows

Radiance = NDArray[np.float64]  # (bands, pixels), with the haze subtracted

WINDOWS_PER_AXIS, SAMPLE_STRIDE = (6, 24), 3
WHITE_QUANTILE = 0.99
WATER_NIR_FRACTION = 0.1  # of the near-infrared range; water and deep shadow are darker
CLOUD_FACTOR = 4.0  # times the land's lower quartile; cloud and snow are brighter in every band
# Lower quartile / white reference: from a reliable reference to one that is probably soil or sand.
WHITE_CONTRAST_RANGE = 0.15, 0.35
MAX_TINT_CORRECTION = 1.12  # per-band factor, applied if the white reference is unreliable
MIDDLE_GRAY = 0.42  # target level of the land median
MIN_GAMMA, MAX_GAMMA = 1.25, 1.6  # lower oversaturates sand; higher flattens the land
# Gamma rises up to MAX_EXTENDED_GAMMA if more than this fraction of the pixels would exceed white.
MAX_OVEREXPOSED_FRACTION, MAX_EXTENDED_GAMMA = 0.05, 2.0
KNEE_LEVEL = 0.75  # higher levels roll off smoothly, which preserves detail in clouds and roofs
CURVE_STEPS = 8192  # lookup table entries from black to white; the first step is under one level


def sample_pixels(image: Image) -> PixelSample:
    """Return valid pixels from evenly spaced windows of `image`."""
    stride = SAMPLE_STRIDE if image.box.area > SAMPLE_CELL_SIZE**2 else 1

    def read_pixels(box: Box) -> PixelSample | None:
        values, valid = image.read(box)
        values = values[:, ::stride, ::stride].astype(np.float32)
        if valid is None:
            return values.reshape(len(values), -1)
        return values[:, mask] if (mask := valid[::stride, ::stride]).any() else None

    windows = sample_windows(read_pixels, image.box, WINDOWS_PER_AXIS, SAMPLE_CELL_SIZE)
    return np.hstack([np.empty((image.band_count, 0), np.float32), *windows.values()])


def compute_display(
    sample: PixelSample, labels: Sequence[BandLabel] = (), bands: Sequence[int] | None = None
) -> Display:
    """Return the stretch for the 0-based `bands`, by default those of `select_display_bands`."""
    sample = sample if sample.size else np.zeros((len(sample), 1), np.float32)
    labels = labels or [BandLabel()] * len(sample)
    bands = list(bands or select_display_bands(sample, labels, range(len(sample))))
    values = sample[bands].astype(np.float64)
    haze = np.quantile(values, HAZE_QUANTILE, axis=1)
    radiance = values - haze[:, None]
    gains = np.array([labels[band].gain or 0 for band in bands])
    balance = 1 / gains if (gains > 0).all() else _estimate_white(radiance, np.abs(haze) + 1)
    radiance /= balance[:, None]
    nir = sample[find_color_bands(sample, labels).get("nir", bands[0])]
    white, gamma = _compute_exposure(radiance, _compute_land_mask(radiance, nir))
    blacks, whites = tuple(haze.tolist()), tuple((haze + white * balance).tolist())
    return Display(tuple(band + 1 for band in bands), blacks, whites, gamma)


def _compute_exposure(radiance: Radiance, land_mask: Mask) -> tuple[float, float]:
    """Return the white point and the gamma that map the land median to `MIDDLE_GRAY`."""
    median = np.median(radiance[:, land_mask].mean(0))
    bright, white = np.quantile(radiance.max(0), [1 - MAX_OVEREXPOSED_FRACTION, WHITE_QUANTILE])
    if not 0 < median < white:
        return float(white) if white > 0 else 1.0, 1.0
    limits = median / MIDDLE_GRAY ** np.array([MAX_GAMMA, MAX_EXTENDED_GAMMA])
    white = min(white, bright.clip(*limits))
    gamma = np.log(median / white) / np.log(MIDDLE_GRAY)
    return float(white), round(max(float(gamma), MIN_GAMMA), 2)


def _estimate_white(radiance: Radiance, fallback: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each band's value on the whitest objects, or `fallback` for a constant band."""
    bright = np.quantile(radiance, WHITE_QUANTILE, axis=1)
    bright = np.where(bright > 0, bright, fallback)
    whiteness = (radiance / bright[:, None]).min(0)
    white = np.median(radiance[:, whiteness >= np.quantile(whiteness, 0.99)], axis=1)
    white = np.where(white > 0, white, bright)
    # Move a low-contrast white reference toward equal band gains.
    weight = np.interp(np.quantile(radiance / white[:, None], 0.25), WHITE_CONTRAST_RANGE, (0, 1))
    correction = (white.mean() / white).clip(1 / MAX_TINT_CORRECTION, MAX_TINT_CORRECTION)
    return white * correction**weight


def _compute_land_mask(radiance: Radiance, nir: PixelSample) -> Mask:
    """Return the pixels that are not water, cloud or snow. The mask is never empty."""
    low, high = np.quantile(nir, [HAZE_QUANTILE, 0.98])
    not_water = nir >= low + WATER_NIR_FRACTION * (high - low)
    cloud_threshold = CLOUD_FACTOR * max(np.quantile(radiance.max(0)[not_water], 0.25), 0)
    return not_water & (radiance.min(0) <= cloud_threshold)


def apply_stretch(values: NDArray[Any], display: Display) -> NDArray[np.uint8]:
    """Return the 8-bit levels of `values`, whose bands are in the order of `display.bands`."""
    levels, curve = np.empty(values.shape, np.uint8), _build_tone_curve(display.gamma)
    for band, out, black, white in zip(values, levels, display.black, display.white, strict=True):
        index = np.subtract(band, black, dtype=np.float32)
        index *= CURVE_STEPS / (white - black)
        index.clip(0, len(curve) - 1, out=index)
        np.copyto(index, 0, where=np.isnan(index))
        curve.take(index.astype(np.intp), out=out, mode="clip")
    return levels


@lru_cache(maxsize=8)
def _build_tone_curve(gamma: float) -> NDArray[np.uint8]:
    """Return the lookup table from the black point to four times the white point."""
    level = np.arange(0, 4, 1 / CURVE_STEPS) ** (1 / gamma)
    excess = np.maximum(level - KNEE_LEVEL, 0)
    level -= excess + (1 - KNEE_LEVEL) * np.expm1(excess / (KNEE_LEVEL - 1))
    return np.rint(255 * level).astype(np.uint8)
