"""Per-tile consistency statistics: the degraded fusion against the MS, and misalignment counts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..image.box import Box
from ..image.tensors import download_tensor, may_contain_true, upload_tensor
from ..sensor.filters import apply_highpass, find_glints
from ..sensor.resampler import crop_resampler, find_ms_box, restrict_mask
from .blending import TileConfidence
from .confidence import (
    FLAT_TEXTURE,
    LAND_TEXTURE,
    SUPPORT_RADIUS,
    WIDE_RADIUS,
    CorrelationMaps,
    apply_parabolic_filter,
)
from .methods import Tile
from .plan import FusionPlan

FILTER_MARGIN_MS_PIXELS = 5  # covers the point spread function and the high-pass filter
# (maximum extent area, window spacing) in PAN pixels. A spacing of 0 checks every pixel.
WINDOW_SPACINGS = (2048**2, 0), (6144**2, 1024), (torch.inf, 2048)
WINDOW = Box(128, 128, 384, 384)  # in each square; away from tile edges, so it needs no extra halo
# Misaligned pixels count as water or cloud if this fraction of the nearby misaligned ones are.
# Cloud that has moved fills half of the area that it misaligns; bright roofs fill far less.
MAX_NON_LAND_FRACTION = 1 / 3
# Of a tile. Fewer misaligned pixels are not classified: they are a tenth of the verdict's limit.
MIN_CLASSIFIED_FRACTION = 0.002


class PixelCounts(NamedTuple):
    """Counts of MS pixels that are valid and outside the user's mask."""

    total: int
    unmatched: int
    textured: int
    unmatched_land: int  # textured, and neither water nor cloud
    shifted_land: int  # likewise, and matched but with a residual shift
    checked: int  # textured, and tested for a residual shift

    @property
    def unmatched_fraction(self) -> float:
        return self.unmatched / max(self.total, 1)

    @property
    def misaligned_fraction(self) -> float:
        """The fraction of textured pixels that are land and either unmatched or shifted."""
        unmatched = self.unmatched_land / max(self.textured, 1)
        return min(unmatched + self.shifted_land / max(self.checked, 1), 1)


def add_filter_margin(tile: Tile, box: Box) -> Box:
    """Return the PAN pixels of the tile's context that the statistics of `box` depend on."""
    margin = int(FILTER_MARGIN_MS_PIXELS * max(tile.inputs.resampler.ratio))
    return box.add_margin(margin).intersection(tile.full_box)


def _iterate_check_windows(box: Box, extent: Box) -> Iterator[Box]:
    """Yield the sampled windows within `box`; their positions do not depend on the tiling."""
    spacing = next(spacing for max_area, spacing in WINDOW_SPACINGS if extent.area <= max_area)
    if not 0 < spacing <= min(extent.shape):
        yield box
        return
    for square in box.align_to_grid(spacing).iterate_tiles(spacing):
        if (window := box.relative_to(square).intersection(WINDOW)).area:
            yield window.relative_to(Box(0, 0, 0, 0).relative_to(square))


def find_checked_box(tile: Tile, extent: Box) -> Box:
    """Return the tile, extended to the pixels of its context that `compute_consistency` reads."""
    windows = _iterate_check_windows(tile.host.box, extent)
    boxes = [add_filter_margin(tile, window.relative_to(tile.host.context)) for window in windows]
    tops, lefts, bottoms, rights = zip(tile.inner_box, *boxes, strict=True)
    return Box(min(tops), min(lefts), max(bottoms), max(rights))


def _compute_counted_mask(tile: Tile, unmasked: Tensor | None) -> Tensor:
    """Return the valid MS pixels whose centers are on `unmasked` PAN pixels of `tile.box`."""
    resampler, box = tile.inputs.resampler, tile.inner_box
    ms_box = find_ms_box(resampler, box)

    def locate_centers(axis: int) -> Tensor:
        centers = torch.arange(ms_box[axis], ms_box[axis + 2]) + 0.5
        positions = resampler.corner[0, 0, 1 - axis] + resampler.ratio[1 - axis] * centers
        return (positions - box[axis]).long().clamp(0, box.shape[axis] - 1)

    mask = torch.zeros(1, 1, *resampler.ms_shape, dtype=torch.bool)
    mask[..., *ms_box.slices] = (
        True if unmasked is None else unmasked[locate_centers(0)][:, locate_centers(1)]
    )
    return restrict_mask(upload_tensor(mask, tile.raw_ms.device), tile.ms_valid, None)


def _compute_sums(
    fused: Tensor, box: Box, tile: Tile, confidence: TileConfidence, mask: Tensor, plan: FusionPlan
) -> Tensor:
    """Return (5, bands): the sums of r, |ms|, ms², highpass(r)² and highpass(ms)² over `mask`.

    The residual r is `fused`, which covers `box`, degraded to the MS grid, minus the MS.
    """
    ms_box = find_ms_box(tile.inputs.resampler, box)
    crop, statistics = (..., *ms_box.slices), plan.statistics
    ms, mask = tile.inputs.ms[crop], mask[crop]
    residual = crop_resampler(tile.inputs.resampler, box, ms_box).degrade(fused).sub_(ms)
    images = torch.cat([residual, ms])
    # Only ratios of the sums are used, so normalize to keep the squares within float32's range.
    units = upload_tensor(
        torch.where(statistics.band_means > 0, statistics.band_means, 1), ms.device
    )
    images /= units
    ms_valid = None if tile.ms_valid is None else tile.ms_valid[crop]
    details = apply_highpass(images, 1.0, ms_valid)
    pan_low = tile.inputs.basis.denormalize_pan(tile.inputs.pan_low[crop])
    inputs = torch.cat([pan_low, tile.inputs.ms[crop]], 1)
    mask = mask & ~find_glints(inputs, statistics.glint_thresholds, ms_valid, WIDE_RADIUS)
    is_textured = confidence.maps.texture[crop] > FLAT_TEXTURE  # calm water has only noise to lose
    details *= mask & is_textured & (confidence.ms_weight[crop] == 0)
    residual, ms = images.mul_(mask)
    terms = residual, ms.abs_(), ms.square(), *details.square_()
    return torch.stack([term.sum((1, 2)) for term in terms])


def _compute_land_mask(misaligned: Tensor, tile: Tile, plan: FusionPlan) -> Tensor:
    """Exclude water and cloud, whose motion between acquisitions is not a registration error."""
    valid = torch.ones_like(misaligned) if tile.ms_valid is None else tile.ms_valid
    statistics, bands = plan.statistics, tile.inputs.ms.split(1, 1)
    images = torch.cat([valid, *(bands[band] for band in statistics.classifier_bands)], 1).cpu()
    _, land = statistics.land_classifier.compute_masks(images[:, 1:], images[:, :1] > 0)
    land = upload_tensor(land, valid.device)
    # Cloud edges are classified as land and bright roofs as cloud, so vote over a neighbourhood.
    density = torch.cat([misaligned, misaligned & ~land]).float()
    density = apply_parabolic_filter(apply_parabolic_filter(density, WIDE_RADIUS), WIDE_RADIUS)
    return land & (density[1:] < MAX_NON_LAND_FRACTION * density[:1])


def compute_consistency(
    read_fused: Callable[[Box], Tensor],
    tile: Tile,
    confidence: TileConfidence,
    plan: FusionPlan,
    unmasked: Tensor | None,
) -> tuple[Tensor, PixelCounts]:
    """Return the sums of `_compute_sums` over the tile's sampled windows, and its pixel counts.

    `read_fused` returns the values that the output will store for a box of the tile's context.
    """
    maps, counted = confidence.maps, _compute_counted_mask(tile, unmasked)
    textured, unmatched = counted & (maps.texture > LAND_TEXTURE), counted & maps.unmatched
    sums = maps.texture.new_zeros(5, plan.pair.ms.band_count)
    shifted, checked = torch.zeros_like(counted), torch.zeros_like(counted)
    for window in _iterate_check_windows(tile.host.box, plan.box):
        window = window.relative_to(tile.host.context)
        ms_box = find_ms_box(tile.inputs.resampler, window)
        if not may_contain_true(counted[..., *ms_box.slices]):
            continue
        pan_box, mask = add_filter_margin(tile, window), restrict_mask(counted, None, ms_box)
        sums += _compute_sums(read_fused(pan_box), pan_box, tile, confidence, mask, plan)
        padded = tile.expand_ms_box(ms_box, SUPPORT_RADIUS)
        window_maps = CorrelationMaps(*(image[..., *padded.slices] for image in maps))
        has_shift = plan.statistics.confidence_estimator.find_shifted_pixels(window_maps)
        shifted[..., *ms_box.slices] = has_shift[..., *ms_box.relative_to(padded).slices]
        checked |= textured & mask

    misaligned = torch.stack([unmatched, shifted & ~unmatched]) & textured
    masks = torch.stack([counted, unmatched, textured, *misaligned, checked])
    counts = PixelCounts._make(_count_pixels(masks))
    if counts.unmatched_land + counts.shifted_land > MIN_CLASSIFIED_FRACTION * counted.numel():
        on_land = _count_pixels(misaligned & _compute_land_mask(misaligned.any(0), tile, plan))
        counts = counts._replace(unmatched_land=on_land[0], shifted_land=on_land[1])
    return sums, counts


def _count_pixels(masks: Tensor) -> list[int]:
    """Count the true pixels of each mask. NumPy does so several times faster than PyTorch."""
    return [int(np.count_nonzero(mask)) for mask in download_tensor(masks)]
