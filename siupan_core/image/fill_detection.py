"""Estimation of an image's untagged fill values and band kinds, from sampled windows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .categorical import FEW_LEVELS, detect_categorical_bands
from .masks import MAX_VALID_MAGNITUDE, compute_block_mask
from .pair import BandKind, Block, Mask
from .tiling import sample_windows

WindowSample = NDArray[np.float64]  # (..., windows, rows, columns), NaN for nodata
WindowReader = Callable[[Box], WindowSample]

COMMON_FILL_VALUES = (
    *(sign * (10**digits - 1) for digits in range(2, 7) for sign in (-1, 1)),
    *(-1, 255, -28672, -32767, -(2**15), 2**15 - 1, 2**16 - 1, -(2**31), 2**31 - 1, 2**32 - 1),
)
WINDOWS_PER_AXIS, WINDOW_SIZE = (4, 12, 36), 64
# Fill has an abrupt edge, unlike saturation: adjacent pixels lie less than this fraction of the way
# from the band's median to the value.
MAX_BOUNDARY_FRACTION = 0.2
OUTLIER_FACTOR = 8  # times the bright values, beyond which a value cannot be data
FILL_BLEED_RADIUS = 3  # pixels over which resampling blends a fill value into the data


class BandStatistics(NamedTuple):
    low: float = -MAX_VALID_MAGNITUDE  # 1st percentile
    high: float = MAX_VALID_MAGNITUDE  # 99th percentile
    excludes_zero: bool = False  # the data stays well above zero, so a zero is not a dark pixel
    kind: BandKind = BandKind.SPECTRAL


class ImageStatistics(NamedTuple):
    bands: list[BandStatistics]
    fill_values: list[float]  # other than zero
    is_blank: bool = False  # every sampled window is constant or nodata


def _find_adjacent(mask: Mask) -> tuple[Mask, Mask]:
    """Return the pixels with a horizontal neighbor in `mask`, and those with a vertical one."""
    padded = np.pad(mask, ((0, 0), (1, 1), (1, 1)))
    return padded[:, 1:-1, :-2] | padded[:, 1:-1, 2:], padded[:, :-2, 1:-1] | padded[:, 2:, 1:-1]


def _summarize_band(band: WindowSample, gaps: Mask, area: int, is_integer: bool) -> BandStatistics:
    """`gaps` marks the band's nodata among the `area` pixels where any band has data."""
    if 2 * np.count_nonzero(gaps) > area:
        return BandStatistics(kind=BandKind.EMPTY)
    data = np.sort(band[np.isfinite(band) & (band != 0)])
    if np.count_nonzero(np.diff(data)) < FEW_LEVELS:  # too few to estimate the range of the data
        return BandStatistics()
    darkest, low, median, high = data[(np.array([0.001, 0.01, 0.5, 0.99]) * data.size).astype(int)]
    excludes_zero = bool(darkest > max(0.03 * median, is_integer))
    # Scattered nodata pixels indicate noise that reaches the nodata value.
    isolated = gaps & np.logical_and(*_find_adjacent(np.isfinite(band))) if gaps.any() else gaps
    is_speckled = isolated.sum() > max(0.001 * area, 0.3 * gaps.sum())
    kind = BandKind.DARK if is_speckled and not excludes_zero else BandKind.SPECTRAL
    if is_speckled and np.nanmean(np.diff(band) ** 2) > data.var():  # white noise has twice that
        kind = BandKind.EMPTY
    return BandStatistics(float(low), float(high), excludes_zero, kind)


def _is_fill_value(sample: WindowSample, value: float, is_in_corner: bool) -> bool:
    """Return whether `value` is an extreme of `sample` whose regions have an abrupt edge."""
    if min((sample < value).mean(), (sample > value).mean()) > 0.02:
        return False
    if is_in_corner and value != 255 and value in COMMON_FILL_VALUES:  # 255 is also 8-bit white
        magnitudes = np.abs(sample[np.isfinite(sample) & (sample != value)])
        if abs(value) > OUTLIER_FACTOR * np.quantile(magnitudes, 0.9):
            return True
    fractions = []
    for band in sample:
        is_data = np.isfinite(band) & (band != value)
        if (boundary := is_data & np.logical_or(*_find_adjacent(band == value))).any():
            median = np.median(band[is_data])
            fractions.append((band[boundary] - median) / (value - median or 1))
    return bool(fractions and np.median(np.concatenate(fractions)) < MAX_BOUNDARY_FRACTION)


def _sample_windows(
    read_window: WindowReader, image_box: Box, counts: Sequence[int] = WINDOWS_PER_AXIS
) -> dict[Box, WindowSample]:
    """Return evenly spaced windows that are neither constant nor all nodata."""

    def read_varying(box: Box) -> WindowSample | None:
        window = read_window(box)
        is_varying = np.fmax.reduce(window, (1, 2)) > np.fmin.reduce(window, (1, 2))
        return window if is_varying.any() else None

    return sample_windows(read_varying, image_box, counts, WINDOW_SIZE)


def _find_collar_edges(
    read_window: WindowReader, image_box: Box, data_box: Box
) -> Iterator[tuple[float, WindowSample]]:
    """Yield each constant corner's value, and a window on its edge, by bisection to `data_box`."""

    def read_at(center: NDArray[Any], shape: tuple[int, int]) -> WindowSample:
        top, left = np.clip(center - np.array(shape) // 2, 0, np.subtract(image_box.shape, shape))
        return read_window(Box(int(top), int(left), int(top + shape[0]), int(left + shape[1])))

    probe_shape = min(4, data_box.shape[0]), min(4, data_box.shape[1])
    for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
        outer, inner = np.multiply(corner, image_box.shape), np.add(data_box[:2], data_box[2:]) // 2
        probe = read_at(outer, probe_shape)
        if (value := float(probe[0, 0, 0])) and (probe == value).all():
            while np.abs(outer - inner).max() > 2:
                middle = (outer + inner) // 2
                is_fill = (read_at(middle, probe_shape) == value).all()
                outer, inner = (middle, inner) if is_fill else (outer, middle)
            yield value, read_at(inner, data_box.shape)


def _read_window(
    read_raw: Callable[[Box], Block], nodata: Sequence[Sequence[float]], bands: list[int], box: Box
) -> WindowSample:
    raw = read_raw(box)
    window = raw.values[bands].astype(np.float64)
    for band, index in zip(window, bands, strict=True):
        if (mask := compute_block_mask(raw, index, nodata[index])) is not None:
            band[~mask] = np.nan
    return window


def find_categorical_bands(
    read_raw: Callable[[Box], Block],
    image_box: Box,
    nodata: Sequence[Sequence[float]],
    declared: Sequence[BandKind | None],
) -> list[int]:
    """Return the bands that are `declared` categorical, and the undeclared ones that look so."""
    bands = [index for index, kind in enumerate(declared) if kind is not BandKind.CATEGORICAL]
    candidates = [position for position, index in enumerate(bands) if declared[index] is None]
    read_window = partial(_read_window, read_raw, nodata, bands)
    # The denser sample finds land in a scene of water, on which a spectral band can be constant.
    for counts in WINDOWS_PER_AXIS, WINDOWS_PER_AXIS[1:]:
        windows = list(
            _sample_windows(read_window, image_box, counts).values() if candidates else ()
        )
        if not windows:
            candidates = []
            break
        sample = np.stack([window[:, ::4] for window in windows], 1)
        candidates = detect_categorical_bands(sample, candidates)
    inferred = [bands[position] for position in candidates]
    return [index for index in range(len(declared)) if index in inferred or index not in bands]


def compute_image_statistics(
    read_raw: Callable[[Box], Block],
    image_box: Box,
    nodata: Sequence[Sequence[float]],
    indices: list[int],
) -> ImageStatistics:
    """Estimate the statistics of the bands at `indices` from a bounded number of windows."""
    read_window = partial(_read_window, read_raw, nodata, indices)
    if not (windows := _sample_windows(read_window, image_box)):
        return ImageStatistics([BandStatistics()] * len(indices), [], is_blank=True)
    sample = np.stack(list(windows.values()), 1)
    edges = list(_find_collar_edges(read_window, image_box, list(windows)[len(windows) // 2]))
    corner_values = {value for value, _ in edges}
    low, high = np.nanmin(sample), np.nanmax(sample)  # `isin` makes one pass for each value
    is_common = np.isin(sample, [value for value in COMMON_FILL_VALUES if low <= value <= high])
    values, counts = np.unique(sample[is_common], return_counts=True)
    candidates = sorted(corner_values | set(values[counts > 0.005 * sample.size].tolist()))
    with_edges = np.concatenate([sample, *(window[:, None] for _, window in edges)], 1)
    fill_values = [v for v in candidates if _is_fill_value(with_edges, v, v in corner_values)]

    is_fill = np.isin(sample, fill_values)
    footprint = (np.isfinite(sample) & (sample != 0) & ~is_fill).any(0)
    gaps, near_fill = np.isnan(sample) & footprint, np.asarray(is_fill.any(0))
    for _ in range(FILL_BLEED_RADIUS):
        near_fill |= np.logical_or(*_find_adjacent(near_fill))
    sample[near_fill | is_common] = np.nan
    area, is_integer = int(footprint.sum()), read_raw(Box(0, 0, 1, 1)).values.dtype.kind != "f"
    bands = [_summarize_band(band, gaps[i], area, is_integer) for i, band in enumerate(sample)]
    if all(band.kind is not BandKind.SPECTRAL for band in bands):  # one must define the footprint
        bands = [band._replace(kind=BandKind.SPECTRAL) for band in bands]
    return ImageStatistics(bands, fill_values)
