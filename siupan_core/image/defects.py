"""Detection of untagged fill pixels, hot pixels and dead lines in one band."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .fill_detection import COMMON_FILL_VALUES, FILL_BLEED_RADIUS, OUTLIER_FACTOR, BandStatistics
from .pair import BandKind, Mask

LINE_RADIUS, MAX_LINE_WIDTH = 8, 3  # a dead line is longer than 2 * LINE_RADIUS
DEFECT_CONTEXT_RADIUS = 2 * LINE_RADIUS + 2  # more distant pixels do not affect the detection
OUTLIER_SPANS = 4  # a hot pixel or a glint exceeds the band's range by this multiple of that range
HOT_PIXEL_CONTRAST = 30  # excess over the neighbors / their spread; an MTF gain of 0.3 allows 8
PSF_TAIL_FRACTION = 0.01  # of a saturated value, by which nearby pixels exceed the band's range


def _find_above(band: NDArray[Any], limit: float) -> Mask:
    """Return `band > limit`. An integer limit keeps NumPy from converting an integer band."""
    return band > (limit if band.dtype.kind == "f" else math.floor(limit))


def _find_below(band: NDArray[Any], limit: float) -> Mask:
    return band < (limit if band.dtype.kind == "f" else math.ceil(limit))


def _list_shifts(mask: Mask, radius: int, axis: int) -> list[Mask]:
    """Return `mask` shifted by -radius to +radius along `axis`, with edge padding."""
    first, last = ([mask.take([edge], axis)] * radius for edge in (0, -1))
    padded = np.concatenate([*first, mask, *last], axis)  # several times faster than np.pad
    windows = (slice(i, i + mask.shape[axis]) for i in range(2 * radius + 1))
    return [padded[window] if axis == 0 else padded[:, window] for window in windows]


def _dilate_mask(mask: Mask, radius: int, axes: Sequence[int] = (0, 1)) -> Mask:
    for axis in axes:
        mask = reduce(np.logical_or, _list_shifts(mask, radius, axis))
    return mask


def _find_lines(mask: Mask) -> Mask:
    """Return the pixels of `mask` that form thin horizontal or vertical lines."""
    lines = np.zeros_like(mask)
    for axis in (0, 1):
        before, *_, after = _list_shifts(mask, MAX_LINE_WIDTH, 1 - axis)
        centers = ~_dilate_mask(~mask | before | after, LINE_RADIUS, [axis])
        if centers.any():
            lines |= _dilate_mask(centers, LINE_RADIUS, [axis])
    return lines


def _find_hot_pixels(band: NDArray[Any], bright: Mask) -> Mask:
    """Return the `bright` pixels that far exceed all eight neighbors."""
    left, _, right = _list_shifts(bright, 1, 1)  # skip wide bright areas, for speed
    if not (hot := bright & ~left & ~right).any():
        return hot
    rows, columns = np.divmod(np.flatnonzero(hot), hot.shape[1])
    padded = np.pad(band, 1, "reflect")
    offsets = [(dy, dx) for dy in range(3) for dx in range(3) if (dy, dx) != (1, 1)]
    neighbors = np.array([padded[rows + dy, columns + dx] for dy, dx in offsets], np.float64)
    excess = band[rows, columns] - neighbors.max(0)
    hot[rows, columns] = excess > HOT_PIXEL_CONTRAST * np.ptp(neighbors, axis=0)
    return hot


class DefectDetector:
    """Finds one band's defects. Only zeros and values outside [floor, ceiling] are examined.

    The sensor's point spread function blurs every real object into the adjacent pixels. A value is
    therefore a defect only if it is far outside the band's range and its neighbors are unaffected.
    """

    def __init__(self, statistics: BandStatistics, image_fill_values: Sequence[float]) -> None:
        low, high, self.statistics = statistics.low, statistics.high, statistics
        span = high - low
        self.floor = 10 * min(low, 0) - abs(high) / 4  # only noise and offsets make values negative
        # 255 is also 8-bit white, which is too common to be fill everywhere.
        above = [v for v in image_fill_values if v > high + span and not (v == 255 and high > 16)]
        below = [v for v in {*COMMON_FILL_VALUES, *image_fill_values} if v < self.floor]
        self.fill_values = {*below, *above}  # these are fill wherever they occur
        self.ceiling = high + (span if above else max(OUTLIER_SPANS * span, abs(high)))

    def may_have_defects(self, minimum: float, maximum: float) -> bool:
        """Return whether a window with this value range needs `find_candidates`."""
        has_zeros = self.statistics.excludes_zero and minimum <= 0
        has_outliers = minimum < self.floor or maximum > self.ceiling
        return (has_zeros or has_outliers) and self.statistics.kind is BandKind.SPECTRAL

    def find_candidates(self, band: NDArray[Any]) -> Mask:
        outliers = _find_below(band, self.floor) | _find_above(band, self.ceiling)
        return outliers | (band == 0) if self.statistics.excludes_zero else outliers

    def find_defects(self, band: NDArray[Any]) -> Iterator[tuple[str, Mask]]:
        """Yield (description, mask), reliable beyond `DEFECT_CONTEXT_RADIUS` of a window's edge."""
        magnitude = max(abs(self.statistics.low), abs(self.statistics.high))
        bright = _find_above(band, self.ceiling)
        outliers = bright | _find_below(band, self.floor)
        outlier_values = set(np.unique(band[outliers]).tolist())
        for value in sorted({*self.fill_values, *COMMON_FILL_VALUES} & outlier_values):
            description = f"the value {value:.10g}"
            if value in self.fill_values:
                yield description, outliers & _dilate_mask(band == value, FILL_BLEED_RADIUS)
            elif value > OUTLIER_FACTOR * magnitude and (value > 255 or band.dtype.kind == "f"):
                yield description, self._find_unblurred(band, value, DEFECT_CONTEXT_RADIUS)
        yield "impossibly low values", _find_below(band, -OUTLIER_FACTOR * magnitude)
        if self.statistics.excludes_zero and np.count_nonzero(zeros := band == 0) > LINE_RADIUS:
            yield "dead lines", _find_lines(zeros)
        if bright.any():
            yield "hot pixels", _find_hot_pixels(band, bright)
            repeated = np.zeros_like(bright)
            repeated[1:] = band[1:] == band[:-1]
            repeated[:, 1:] |= band[:, 1:] == band[:, :-1]
            if np.count_nonzero(repeated := repeated & bright) > LINE_RADIUS:
                lines = _find_lines(repeated)
                for value in np.unique(band[lines]).tolist():
                    unblurred = self._find_unblurred(band, value, 1)
                    yield "dead lines", _dilate_mask(lines, 1) & unblurred

    def _find_unblurred(self, band: NDArray[Any], value: float, radius: int) -> Mask:
        """Return the pixels of `value` with no PSF tail of a saturated object within `radius`."""
        tails = (band > self.statistics.high + PSF_TAIL_FRACTION * value) & (band != value)
        return (band == value) & ~_dilate_mask(tails, radius)
