"""Recovery of the native pixel grid of an MS that was upsampled to the PAN's resolution."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image.arrays import RATIO_LIMITS
from ..image.box import Box
from ..image.pair import Image, Placement
from .alignment import AlignedImage, from_pan_pixels, get_footprint, to_pan_pixels
from .grid import make_box, make_point_grid
from .warp import WarpedImage

Floats = NDArray[np.float64]

SAMPLE_SIZES = 512, 128, 32  # smaller windows fit between nodata areas


class SamplingPeriod(NamedTuple):
    """The native pixel size along one axis and, if known, the position of one pixel edge."""

    period: float
    start: float | None = None


def restore_native_resolution(pan: Image, aligned: AlignedImage) -> AlignedImage | None:
    """Decimate the MS to the resolution of its content. Return None if it is not upsampled."""
    ms, placement = aligned
    if not (window := _select_window(pan, aligned)):
        return None
    ms_values = ms.read(window).values.astype(np.float64)
    pan_on_ms_grid = WarpedImage(pan, ms.box, partial(to_pan_pixels, placement))
    pan_values = pan_on_ms_grid.read(window).values.astype(np.float64)
    x = _estimate_period(ms_values, pan_values)
    y = _estimate_period(ms_values.swapaxes(1, 2), pan_values.swapaxes(1, 2))
    if not x or not y:
        return None
    # Sensor pixels are nearly square. If the axes disagree, the shorter period loses no detail.
    if max(x.period, y.period) > 1.2 * (period := min(x.period, y.period)):
        x, y = (axis if axis.period == period else SamplingPeriod(period) for axis in (x, y))
    left, columns = _get_native_axis(x, window.left, ms.box.right)
    top, rows = _get_native_axis(y, window.top, ms.box.bottom)
    # An interpolating kernel reproduces the native values at the native pixel centers.
    to_source = partial(to_pan_pixels, Placement(x.period, y.period, left, top))
    image = WarpedImage(ms, Box(0, 0, rows, columns), to_source, nearest=_is_replicated(ms_values))
    ratios = placement.ratio_x * x.period, placement.ratio_y * y.period
    origin = to_pan_pixels(placement, np.array([left, top])).tolist()
    return AlignedImage(image, Placement(*ratios, *origin))


def _get_native_axis(sampling: SamplingPeriod, window_start: int, size: int) -> tuple[float, int]:
    """Return the origin and the count of the native pixels whose centers are inside the image."""
    (period, start), half = sampling, sampling.period / 2
    origin = 0.0 if start is None else (window_start + start + half) % period - half
    if abs(2 * origin - round(2 * origin)) < 0.2:  # the upsampling aligned corners or centers
        origin = round(2 * origin) / 2
    return origin, int(np.ceil((size - origin - half) / period))


def _select_window(pan: Image, aligned: AlignedImage) -> Box | None:
    """Return the most textured MS window of the largest size that is valid in both images."""
    ms, placement = aligned
    footprint = get_footprint(placement, ms.box).intersection(pan.box)
    corners = from_pan_pixels(placement, make_point_grid(footprint, 2))
    (left, top), (right, bottom) = np.ceil(corners[0]), corners[3]
    overlap = Box(int(top), int(left), int(bottom), int(right)).intersection(ms.box)
    if min(overlap.shape) < min(SAMPLE_SIZES):
        return None
    for size in SAMPLE_SIZES:
        rows, columns = (min(size, length) for length in overlap.shape)
        region = overlap._replace(bottom=overlap.bottom - rows, right=overlap.right - columns)
        origins = make_point_grid(region, 3 if size > 128 else 7).astype(int)
        textures = {}
        for x, y in np.unique(origins, axis=0).tolist():
            window = make_box(y, x, (rows, columns))
            values, valid = ms.read(window)
            pan_window = get_footprint(placement, window).intersection(pan.box)
            if valid is None and pan.read(pan_window).valid is None:
                textures[window] = float(np.abs(np.diff(values[:, ::8].astype(np.float64))).mean())
        if textures:
            return max(textures, key=textures.__getitem__)
    return None


def _is_replicated(ms: Floats) -> bool:
    """Return whether whole columns repeat, as after nearest-neighbor upsampling."""
    return bool(np.mean((np.diff(ms) == 0).all(axis=(0, 1))) > 0.3)


def _estimate_period(ms: Floats, pan: Floats) -> SamplingPeriod | None:
    """Estimate the native sampling along the last axis, or None if `ms` is as sharp as `pan`."""
    if not np.diff(ms).any() or not np.diff(pan).any():
        return None
    # The transfer function from `pan` to `ms`, normalized to 1 at low frequencies.
    frequencies = np.fft.rfftfreq(ms.shape[-1] - 1)
    transfer = np.sqrt(_compute_power(ms) / np.maximum(_compute_power(pan), np.finfo(float).tiny))
    transfer /= np.median(transfer[1 : max(3, len(transfer) // 14)])

    # Interpolation makes the mean second derivative periodic, with peaks at the native centers
    # (Gallagher 2005). Replication does so to the first derivative, with peaks at the edges.
    is_replicated = _is_replicated(ms)
    profile = np.abs(np.diff(ms, 1 if is_replicated else 2)).mean(axis=(0, 1))
    positions = np.arange(len(profile)) + (1.0 if is_replicated else 1.5)
    ripple = (profile - profile.mean()) * np.hanning(len(profile))
    for frequency in _find_peak_frequencies(ripple):
        # Interpolation also leaves a spectral null there, unlike crop rows and JPEG blocks.
        if is_replicated or np.interp(frequency, frequencies, transfer) < 0.15:
            period = 1 / frequency
            if abs(period - round(period)) < 0.004 * period:
                period = float(round(period))
            phase = np.angle(ripple @ np.exp(2j * np.pi * positions / period)) / (2 * np.pi)
            return SamplingPeriod(period, float(period * (phase - (0 if is_replicated else 0.5))))

    # A later warp, or a ratio of 2, leaves no ripple. Real sensors have an MTF of 0.3 near 0.4 of
    # their sampling frequency, and an underestimated period loses no detail.
    stopband = frequencies[(transfer < 0.3) & (frequencies > 0.4 / RATIO_LIMITS[1])]
    return SamplingPeriod(float(max(round(0.4 / stopband[0]), 2))) if len(stopband) else None


def _compute_power(image: Floats) -> Floats:
    """Return the mean power spectrum of the gradient along the last axis."""
    gradient = np.diff(image)
    return (np.abs(np.fft.rfft(gradient * np.hanning(gradient.shape[-1]))) ** 2).mean(axis=(0, 1))


def _find_peak_frequencies(signal: Floats) -> list[float]:
    """Return the prominent spectral peaks in ascending order, so that harmonics come last."""
    fft_size = 32 * len(signal)  # zero padding interpolates the spectrum
    amplitudes, frequencies = np.abs(np.fft.rfft(signal, fft_size)), np.fft.rfftfreq(fft_size)
    padded = np.pad(amplitudes, 1)
    is_maximum = (amplitudes >= padded[:-2]) & (amplitudes >= padded[2:])
    peaks = [
        i
        for i in np.flatnonzero(is_maximum & (frequencies > 0.99 / RATIO_LIMITS[1]))
        if amplitudes[i] > 5 * np.median(amplitudes[np.abs(frequencies - frequencies[i]) < 0.05])
    ]
    return [float(frequencies[i]) for i in peaks if amplitudes[i] > 0.6 * amplitudes[peaks].max()]
