"""Batches of equally sized windows of a pair, with the PAN degraded to the MS resolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import require
from ..image.box import Box
from ..image.pair import Image, Pair
from ..image.tensors import read_padded
from ..model.conditioning import MS_FILL_SIGMAS
from ..sensor.filters import (
    compute_glint_thresholds,
    degrade_masked,
    erode_mask,
    fill_nodata_edges,
    find_glints,
    shift_bands,
)
from ..sensor.geometry import SensorGeometry, sample_doubled

SHIFT_MARGIN_MS_PIXELS = 4  # by which the shift may change without reading the PAN again
BLUR_RADIUS_MS_PIXELS = 2
MIN_OVERLAP_MS_PIXELS = 4
MIN_COVERAGE = 0.97  # the fraction of an MS pixel's PSF that must be on valid PAN pixels
PARTIAL_COVERAGE = 0.2  # the fallback for narrow overlaps

MaskedBatch = tuple[Tensor, Tensor]  # images and their valid mask


def find_overlap(pair: Pair, geometry: SensorGeometry) -> Box:
    """Return the MS pixels that the global shift maps onto the PAN."""
    box = geometry.to_ms_box(pair.pan.box).intersection(pair.ms.box)
    require(
        min(box.shape) >= MIN_OVERLAP_MS_PIXELS,
        f"'{pair.pan.name}' and '{pair.ms.name}' share fewer than {MIN_OVERLAP_MS_PIXELS} MS "
        f"pixels per axis ({box.shape[1]} x {box.shape[0]}); check the shift and georeferencing.",
    )
    return box


def _read_batch(image: Image, boxes: Sequence[Box]) -> tuple[Tensor, Tensor | None]:
    """Return the boxes as one batch with nodata set to zero, and a mask if there is any nodata."""
    windows, masks = zip(*(read_padded(image, box) for box in boxes), strict=True)
    values = torch.cat(windows) if len(windows) > 1 else windows[0]
    if all(mask is None for mask in masks):
        return values, None
    all_valid = torch.ones(1, 1, *boxes[0].shape, dtype=torch.bool)
    valid = torch.cat([all_valid if mask is None else mask for mask in masks])
    return values.masked_fill_(~valid, 0), valid


def _mask_glints(image: Tensor, valid: Tensor) -> Tensor:
    return valid & ~find_glints(image, compute_glint_thresholds(image, valid), valid, 1)


def read_windows(image: Image, boxes: Sequence[Box], is_chunk: bool = False) -> MaskedBatch:
    """Return `boxes` of `image` as one batch, and a mask that excludes nodata and glints."""
    values, valid = _read_batch(image, boxes)
    valid = torch.ones_like(values[:, :1], dtype=torch.bool) if valid is None else valid
    return values, valid if is_chunk else _mask_glints(values, valid)


@dataclass(frozen=True, eq=False)
class WindowBatch:
    """The PAN and the MS over `ms_boxes`. Images are (windows, bands, rows, columns)."""

    ms_boxes: Sequence[Box]
    pan_boxes: Sequence[Box]
    ms: Tensor
    ms_valid: Tensor
    pan: Tensor
    pan_valid: Tensor | None
    margin: int  # the MS pixels around each box that can be sampled
    window_shifts: Tensor  # (windows, 2), in MS pixels; added to the global shift
    offsets: Tensor | None  # (windows, 2, rows, columns), in MS pixels; added to `window_shifts`
    # One large window for local shifts. It avoids masks, which double the cost of each filter: a
    # glint affects only its own cell there, and the margin is cropped to the PAN.
    is_chunk: bool
    _degraded: dict[object, Tensor] = field(default_factory=dict, init=False)  # the last result
    _sampled: dict[object, MaskedBatch] = field(default_factory=dict, init=False)

    @classmethod
    def from_pair(
        cls,
        pair: Pair,
        geometry: SensorGeometry,
        ms_boxes: Sequence[Box],
        shifts: Tensor | None = None,
        *,
        ms: MaskedBatch | None = None,
        margin: int = SHIFT_MARGIN_MS_PIXELS,
        is_chunk: bool = False,
    ) -> Self:
        """Read the PAN where `geometry` and `shifts` map `ms_boxes`, and the MS unless given."""
        shifts = torch.zeros(len(ms_boxes), 2) if shifts is None else shifts
        offsets, ratio = None, torch.tensor(geometry.ratio)
        if geometry.field is not None:
            local = torch.stack([geometry.field.sample_box(box) for box in ms_boxes])
            local /= ratio[:, None, None]
            shifts, offsets = shifts + local.mean((2, 3)), local - local.mean((2, 3), True)
            margin += math.ceil(offsets.abs().max())
        pan_margin = math.ceil((margin + BLUR_RADIUS_MS_PIXELS) * max(geometry.ratio))
        pan_boxes = [
            geometry.add_shift(shift).to_pan_box(box, pan_margin)
            for box, shift in zip(ms_boxes, (shifts * ratio).tolist(), strict=True)
        ]
        interior = pan_boxes[0].add_margin(-pan_margin - math.ceil(2 * max(ratio)))
        if is_chunk and interior == interior.intersection(pair.pan.box):
            pan_boxes = [pan_boxes[0].intersection(pair.pan.box)]
        pan, ms = _read_batch(pair.pan, pan_boxes), ms or read_windows(pair.ms, ms_boxes)
        return cls(ms_boxes, pan_boxes, *ms, *pan, margin, shifts, offsets, is_chunk)

    def add_offsets(self, offsets: Tensor) -> Self:
        return replace(self, offsets=offsets if self.offsets is None else self.offsets + offsets)

    def _degrade(self, geometry: SensorGeometry, doubled: bool) -> Tensor:
        """Return the degraded PAN, and its coverage as a second channel if there is nodata."""
        if (key := (geometry.shift, geometry.blur, doubled)) not in self._degraded:
            geometry = replace(geometry, band_shifts=None, field=None)
            boxes = [box.add_margin(self.margin if doubled else 0) for box in self.ms_boxes]
            resampler = geometry.get_batch_geometry(self.pan_boxes, boxes).resampler
            corner = resampler.corner + self.window_shifts[:, None] * torch.tensor(geometry.ratio)
            is_shared = corner.allclose(corner[:1])  # then one filter serves all windows
            resampler = replace(resampler, corner=corner[:1] if is_shared else corner)
            resampler = resampler.double_density() if doubled else resampler
            images = degrade_masked(resampler.degrade, self.pan, self.pan_valid, 1e-3)
            self._degraded.clear()
            self._degraded[key] = torch.cat([image for image in images if image is not None], 1)
        return self._degraded[key]

    def sample_pan(
        self, geometry: SensorGeometry, offsets: Tensor | None, min_coverage: float = MIN_COVERAGE
    ) -> MaskedBatch:
        """Return the degraded PAN at the sample positions plus `offsets`, and its valid mask."""
        offsets = self.offsets if offsets is None else self.add_offsets(offsets).offsets
        images, margin = self._degrade(geometry, offsets is not None), self.margin
        if offsets is not None:
            images = sample_doubled(images, F.pad(offsets, (margin,) * 4)[:, None])
            images = images[..., margin:-margin, margin:-margin]
        pan_low, coverage = images[:, :1], images[:, 1:]
        valid = (coverage > min_coverage).all(1, True)  # also without a coverage channel
        return pan_low, valid if self.is_chunk else _mask_glints(pan_low, valid)

    def degrade_pan(
        self, geometry: SensorGeometry, min_coverage: float = MIN_COVERAGE
    ) -> MaskedBatch:
        """Return the degraded PAN, ignoring band shifts, and where it and the MS are valid."""
        if (key := (geometry.shift, geometry.blur, min_coverage)) not in self._sampled:
            pan_low, pan_valid = self.sample_pan(geometry, None, min_coverage)
            valid = pan_valid & self.ms_valid
            self._sampled.clear()
            self._sampled[key] = pan_low * valid, valid
        return self._sampled[key]

    def get_aligned_images(self, geometry: SensorGeometry) -> tuple[Tensor, Tensor, Tensor]:
        """Return the degraded PAN, the band-aligned MS, and where both are valid."""
        pan_low, pan_valid = self.degrade_pan(geometry)
        ms, ms_valid = align_bands(self, geometry)
        return pan_low, ms, pan_valid & ms_valid


def align_bands(windows: WindowBatch, geometry: SensorGeometry) -> MaskedBatch:
    """Return the MS with its band shifts corrected, and its valid mask."""
    ms, valid = windows.ms, windows.ms_valid
    if geometry.band_shifts is None:
        return ms, valid
    offsets = torch.tensor(geometry.band_shifts) / torch.tensor(geometry.ratio)
    interior = erode_mask(valid, int(offsets.abs().max()) + 1)
    aligned = shift_bands(fill_nodata_edges(ms, valid, max(MS_FILL_SIGMAS)), -offsets)
    return aligned, interior if interior.any() else valid
