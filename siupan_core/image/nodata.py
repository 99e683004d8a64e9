"""An image whose mask combines tagged nodata, collars and sensor defects."""

import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import SiupanWarning
from .box import Box
from .collar import CollarDetector
from .defects import DEFECT_CONTEXT_RADIUS, DefectDetector
from .fill_detection import BandStatistics, compute_image_statistics, find_categorical_bands
from .masks import (
    compute_block_mask,
    create_masked_block,
    expand_mask,
    find_bounding_box,
    intersect_masks,
)
from .pair import BandKind, Block, Mask
from .tiling import MIN_TILE_SIZE

logger = logging.getLogger(__name__)


class NodataImage:
    """Masks the `nodata` values (a list per band), collars and defects in the output of `read_raw`.

    A pixel's validity does not depend on the box read. Each kind of untagged nodata warns once.
    `zero_collar` enables detection of a collar of zeros, and may be given per band. `inpaint`
    interpolates defects one pixel wide, which suits the PAN, as it only contributes detail.
    `declared` has the kind of each band whose metadata states it. Unless `may_be_categorical`, an
    image in which every band looks categorical is taken to be one of low contrast.
    """

    def __init__(
        self,
        name: str,
        box: Box,
        read_raw: Callable[[Box], Block],
        nodata: Sequence[Sequence[float]],
        zero_collar: bool | Sequence[bool],
        inpaint: bool = False,
        declared: Sequence[BandKind | None] = (),
        may_be_categorical: bool = False,
    ) -> None:
        self.name, self.box, self.band_count = name, box, len(nodata)
        self._read_raw, self._nodata, self._zero_collar = read_raw, nodata, zero_collar
        self._inpaint, self._lock = inpaint, threading.Lock()
        self._declared = declared or [None] * len(nodata)
        self._may_be_categorical = may_be_categorical
        self._measured: list[int] = []  # the bands that are not categorical
        self._detectors: list[DefectDetector] = []  # one per band, created by the first read
        self._collars: list[CollarDetector] = []
        self._issued_warnings: set[str] = set()

    @property
    def kinds(self) -> list[BandKind]:
        """The kind of each band. The first use samples the image."""
        with self._lock:
            if not self._detectors:
                self._create_detectors()
        return [detector.statistics.kind for detector in self._detectors]

    def read(self, box: Box) -> Block:
        """Return `box`, valid where all `SPECTRAL` bands have data. Other nodata reads as zero."""
        return create_masked_block(*self._mask_block(box, self._read_raw(box)))

    def read_stored(self, box: Box) -> Block:
        """Return the values of `box` as they are stored, with one mask per band."""
        raw = self._read_raw(box)
        valid, masks = self._mask_block(box, raw).valid, np.empty(raw.values.shape, bool)
        collar_values = [collar.value for collar in self._collars]
        for index, band in enumerate(raw.values):
            masks[index] = expand_mask(
                compute_block_mask(raw, index, self._nodata[index]), box.shape
            )
            if valid is not None:
                candidates = self._detectors[index].find_candidates(band)
                masks[index] &= valid | ~(candidates | np.isin(band, collar_values))
        return Block(raw.values, masks)

    def _select_measured(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if len(self._measured) == len(values) else values[self._measured]

    def _create_detectors(self) -> None:
        source, declared = (self._read_raw, self.box, self._nodata), self._declared
        categorical = []
        if self._may_be_categorical or self.band_count > 1:
            categorical = find_categorical_bands(*source, declared)
        if len(categorical) == self.band_count and not self._may_be_categorical:
            categorical = [index for index in categorical if declared[index]]
        self._measured = [index for index in range(self.band_count) if index not in categorical]
        codes = DefectDetector(BandStatistics(kind=BandKind.CATEGORICAL), ())
        if not self._measured:
            self._detectors = [codes] * self.band_count
            return
        statistics = compute_image_statistics(*source, self._measured)
        logger.debug("'%s' has categorical bands %s and %s", self.name, categorical, statistics)
        bands, fill_values, is_blank = statistics
        detectors = [DefectDetector(band, fill_values) for band in bands]
        # A fill value that is plausible data in some band is masked only where it forms a collar.
        collars: list[tuple[float, list[int]]]
        collars = [(v, []) for v in fill_values if any(v not in d.fill_values for d in detectors)]
        if np.broadcast_to(self._zero_collar, self.band_count)[self._measured].any():
            collars.append((0, [index for index, band in enumerate(bands) if band.excludes_zero]))

        def read_values(box: Box) -> NDArray[Any]:
            return self._select_measured(self._read_raw(box).values)

        self._collars = [CollarDetector(read_values, self.box, *c, is_blank) for c in collars]
        by_index = dict(zip(self._measured, detectors, strict=True))
        self._detectors = [by_index.get(index, codes) for index in range(self.band_count)]

    def _mask_block(self, box: Box, raw: Block) -> Block:
        """Return `raw` with the mask of its `SPECTRAL` bands, and with defects inpainted."""
        values, valid, own_masks = raw.values, None, {}
        for index, kind in enumerate(self.kinds):
            mask = compute_block_mask(raw, index, self._nodata[index])
            if kind is BandKind.SPECTRAL:
                valid = intersect_masks(valid, mask)
            elif mask is not None:
                own_masks[index] = mask
        ufuncs = (np.fmin, np.fmax) if values.dtype.kind == "f" else (np.minimum, np.maximum)
        minima, maxima = (ufunc.reduce(values, (1, 2)).tolist() for ufunc in ufuncs)
        ranges = list(zip(minima, maxima, strict=True))
        for collar in self._collars:
            if any(minimum <= collar.value <= maximum for minimum, maximum in ranges):
                mask = collar.compute_valid_mask(box, self._select_measured(values))
                valid = self._restrict_mask(valid, mask, f"a collar of {collar.value:.10g}")

        defects = self._find_defects(box, Block(values, valid), ranges)
        if defects and self._inpaint:
            values = values.astype(np.result_type(values, np.float32))
        elif own_masks:
            values = values.copy()
        for (description, index), defective in defects.items():
            if self._inpaint:
                interpolated = self._interpolate_band(box, index)
                if (filled := defective & ~np.isnan(interpolated)).any():
                    values[index][filled], defective[filled] = interpolated[filled], False
                    self._warn_once(description, "are filled from their neighbours")
            valid = self._restrict_mask(valid, ~defective, description)
        for index, mask in own_masks.items():
            values[index][~mask] = 0
        return Block(values, valid)

    def _find_defects(
        self, box: Box, block: Block, ranges: Sequence[tuple[float, float]]
    ) -> dict[tuple[str, int], Mask]:
        """Return the defects among the valid pixels, keyed by description and band index."""
        (values, valid), candidates = block, {}
        for index, detector in enumerate(self._detectors):
            if detector.may_have_defects(*ranges[index]):
                mask = detector.find_candidates(values[index])
                candidates[index] = mask if valid is None else mask & valid
        defects: dict[tuple[str, int], Mask] = {}
        for block_box in box.iterate_tiles(MIN_TILE_SIZE):
            slices = block_box.relative_to(box).slices
            if not (indices := [index for index, mask in candidates.items() if mask[slices].any()]):
                continue
            any_band = reduce(np.logical_or, (candidates[index][slices] for index in indices))
            tile = find_bounding_box(any_band, block_box)
            slices = tile.relative_to(box).slices
            context = tile.add_margin(DEFECT_CONTEXT_RADIUS).intersection(self.box)
            if context.intersection(box) == context:
                context_values = values[:, *context.relative_to(box).slices]
            else:
                context_values = self._read_raw(context).values
            for index in indices:
                for description, mask in self._detectors[index].find_defects(context_values[index]):
                    mask = mask[tile.relative_to(context).slices] & candidates[index][slices]
                    if mask.any():
                        key = description, index
                        defects.setdefault(key, np.zeros(box.shape, bool))[slices] |= mask
        return defects

    def _interpolate_band(self, box: Box, index: int) -> NDArray[np.float64]:
        """Return the mean of each pixel's opposite neighbors; NaN if neither pair is valid."""
        context = box.add_margin(1).intersection(self.box)
        raw = self._read_raw(context)
        band, valid = raw.values[index], compute_block_mask(raw, index, self._nodata[index])
        valid = intersect_masks(valid, ~self._detectors[index].find_candidates(band))
        known = np.where(True if valid is None else valid, band, np.nan).astype(np.float64)
        padded = np.pad(known, 1, "reflect")
        sums = padded[1:-1, :-2] + padded[1:-1, 2:], padded[:-2, 1:-1] + padded[2:, 1:-1]
        return ((np.fmin(*sums) + np.fmax(*sums)) / 4)[box.relative_to(context).slices]

    def _restrict_mask(self, valid: Mask | None, mask: Mask | None, cause: str) -> Mask | None:
        """Return `valid & mask`, and warn if that removes a valid pixel."""
        if mask is not None and (~mask if valid is None else ~mask & valid).any():
            self._warn_once(cause, "count as missing")
        return intersect_masks(valid, mask)

    def _warn_once(self, cause: str, action: str) -> None:
        message = f"'{self.name}' has {cause} with no nodata tag; those pixels {action}."
        with self._lock:
            is_new = message not in self._issued_warnings
            self._issued_warnings.add(message)
        if is_new:
            warnings.warn(message, SiupanWarning, stacklevel=2)
