"""Compute one output tile of a pair: fused values, quality layer and statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import require
from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Mask
from ..image.tensors import may_contain_true, upload_tensor
from ..runtime.thread_pool import run_on_device
from ..sensor.filters import dilate_mask
from ..sensor.geometry import compute_halo
from ..sensor.kernels import POLYNOMIAL_TAPS
from .blending import compute_tile_confidence, fuse_and_blend
from .consistency import PixelCounts, add_filter_margin, compute_consistency, find_checked_box
from .methods import HostTile, Tile, prepare_tile, read_tile
from .motion import correct_tile_motion
from .outliers import remove_outliers, restore_outliers
from .picture import match_pan_detail
from .plan import FusionPlan
from .quality_layer import compute_quality_layer, create_empty_layer
from .sink import TileSink, redistribute_excess


class TileReport(NamedTuple):
    """The contribution of one tile to the scene's result."""

    sums: list[list[float]]  # not a tensor: keeping one per tile fragments the heap without bound
    counts: PixelCounts
    pixel_count: int  # valid PAN pixels
    clipped_count: int  # values that fit the MS's data type but not the output's


class OutputTile(NamedTuple):
    """The arrays to write for one tile."""

    values: NDArray[Any] | None = None  # None if no pixel is valid
    valid: Mask | None = None  # one for all bands, one per band, or None if every pixel is valid
    quality: NDArray[np.float32] | None = None


def compute_tile(
    box: Box, plan: FusionPlan, sink: TileSink
) -> tuple[OutputTile, TileReport | None]:
    """Fuse `box` for `sink` without writing to it. A tile with no valid pixels has no report."""
    if not sink.includes_tile(box):
        return OutputTile(), None
    pair, halo = plan.pair, compute_halo(plan.geometry, plan.method.receptive_radius)
    host = read_tile(pair, plan.geometry, box, halo, plan.guides, plan.device.type == "cuda")
    if host is None:
        return OutputTile(quality=create_empty_layer(box) if sink.write_quality else None), None
    unmasked = host.valid
    if pair.excluded is not None:
        outside_mask = torch.from_numpy(pair.excluded.read(box).values[0] == 0)
        unmasked = intersect_masks(unmasked, outside_mask)
    return run_on_device(plan.device, lambda: _fuse_host_tile(host, unmasked, plan, sink))


def _fuse_host_tile(
    host: HostTile, unmasked: Tensor | None, plan: FusionPlan, sink: TileSink
) -> tuple[OutputTile, TileReport]:
    """Do the part of `compute_tile` that uses the device; it neither reads nor writes files."""
    box, pair, limits = host.box, plan.pair, sink.output_range
    with_quality = sink.write_quality is not None
    redistributes = limits == sink.ms_range and plan.has_clipping_bias(limits)
    tile = prepare_tile(host, plan.basis, plan.device)
    estimator = plan.statistics.confidence_estimator
    if plan.motion_head is not None:
        tile = correct_tile_motion(tile, plan.motion_head, estimator)
    outliers = remove_outliers(tile, estimator) if plan.uses_network else None
    confidence = compute_tile_confidence(tile, plan)
    padded_box = find_checked_box(tile, plan.box)
    sharpens_picture = sink.is_picture and plan.sharpens_pictures
    if redistributes or sharpens_picture:
        padded_box = add_filter_margin(tile, tile.inner_box)
    padded, error = fuse_and_blend(tile, confidence.ms_weight, plan, padded_box, with_quality)
    if outliers is not None:  # they count as interpolated in the verdict and the expected error
        is_outlier = restore_outliers(padded, padded_box, tile.inputs, outliers)
        confidence.ms_weight.masked_fill_(is_outlier, 1)
    crop, quality = tile.inner_box.relative_to(padded_box).slices, None

    def select_bands(image: Tensor) -> Tensor:
        return image[0] if plan.bands == list(range(image.shape[1])) else image[0, plan.bands]

    if with_quality:  # before the redistribution, which moves values back into range
        clipped = padded.new_zeros(box.shape, dtype=torch.bool)
        for mask in limits.iterate_clipped_masks(select_bands(padded[..., *crop])):
            clipped |= mask.any(0)
        quality = compute_quality_layer(tile, confidence, plan, error, clipped, unmasked)
    if redistributes:
        padded = redistribute_excess(padded, limits, pair.placement.ratio)

    def read_fused(window: Box) -> Tensor:
        return sink.simulate_storage(padded[..., *window.relative_to(padded_box).slices])

    sums, counts = compute_consistency(read_fused, tile, confidence, plan, unmasked)
    if sharpens_picture:  # after the checks, which describe the fusion
        match_pan_detail(padded, padded_box, tile, confidence.ms_weight, plan.bands)
    if limits.low < 0:
        _remove_negative_values(padded[..., *crop], tile, plan.zero_levels)
    values = select_bands(padded[..., *crop])
    # Folding the check into the sums needs one synchronization for both.
    sum_rows = sums.where(values.sum(-1).isfinite().all(), torch.nan).tolist()
    require(
        bool(np.isfinite(sum_rows).all()),
        f"'{pair.pan.name}' or '{pair.ms.name}' holds values too extreme to fuse: the result is "
        f"not finite in PAN rows {box.top} to {box.bottom}, columns {box.left} to {box.right}. "
        "If they mark missing data, set them as the nodata value.",
    )
    valid = None if host.valid is None else host.valid.numpy()
    pixel_count = box.area if valid is None else int(np.count_nonzero(valid))
    clipped_count = sink.count_clipped_values(values, host.valid)
    report = TileReport(sum_rows, counts, pixel_count, clipped_count)
    return OutputTile(sink.to_array(values), valid, quality), report


def _remove_negative_values(fused: Tensor, tile: Tile, zero_levels: Sequence[float]) -> None:
    """Raise values to their band's zero level, except where the MS is below it too.

    Stored values, whose zero is 0, may be signed, so they also stay negative near such pixels.
    """
    zero = upload_tensor(torch.tensor(zero_levels or [0.0]), fused.device).view(-1, 1, 1)
    is_negative = tile.raw_ms < zero
    if (valid := tile.host.ms[1]) is not None:
        is_negative &= upload_tensor(valid, fused.device)
    if not may_contain_true(is_negative):
        fused.clamp_min_(zero)
        return
    nearby = is_negative if zero_levels else dilate_mask(is_negative, POLYNOMIAL_TAPS // 2)
    is_allowed = tile.sample_nearest(nearby, list(range(fused.shape[1])))
    torch.where(is_allowed, fused, fused.clamp_min(zero), out=fused)
