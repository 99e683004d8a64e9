"""Wald's protocol: degrade a pair by its ratio, fuse it, and compare with the original MS.

Windows of the pair form one small mosaic, so that the engine estimates the shift and statistics
once, as it does for a whole scene. The seams are edges at the same position in every image.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import require
from ..image.arrays import ArrayImage
from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Image, Pair, Placement
from ..image.tensors import read_padded
from ..model.losses import compute_ergas, compute_spectral_angle
from ..registration.register import sample_shift_vectors
from ..sensor.geometry import SensorGeometry, Vector, compute_halo
from .images import PixelArray, degrade_valid, read_nan_array, resample_filled, to_nan_array
from .results import ReducedScores

MAX_SHIFT_MS_PIXELS = 4  # a larger shift would move much of a window onto its neighbor
MIN_SIZE_MS_PIXELS = 12  # of the reduced MS; edge effects dominate the scores of a smaller one
SEAM_MARGIN = 3  # unscored pixels at each edge of a window

logger = logging.getLogger(__name__)


class ReducedPair(NamedTuple):
    pair: Pair
    guides: Image  # their mean is the PAN
    reference: Image  # the mosaic of the original MS
    windows: list[Box]  # within `reference`
    shift: Vector  # applied to the reduced MS
    max_band_shift: float  # typical shift of the most displaced original band, in PAN pixels


class WaldTrial(NamedTuple):
    """The per-pixel errors of one fusion of a `ReducedPair`, with NaN for nodata."""

    method: str
    shift_corrected: bool
    error: Tensor  # RMS over the bands, each relative to its mean
    angle: Tensor  # radians


def _reduce_window(ms: Image, guides: Image, geometry: SensorGeometry, box: Box) -> PixelArray:
    """Return the degraded guides stacked on the registered MS, with NaN where either is nodata.

    The guides get the measured MS blur: a PAN sharper than the reference would reward smoothing.
    """
    context = box.add_margin(compute_halo(geometry, 0))
    ms_box, ms_window = geometry.locate_window(context, box)
    guide_window = replace(geometry, band_shifts=None).locate_window(context, box)[1]
    images, valid = [], None
    for window, (values, mask) in (
        (guide_window, degrade_valid(guide_window, *read_padded(guides, context))),
        (ms_window, read_padded(ms, ms_box)),
    ):
        images.append(resample_filled(window, values, mask))
        valid = intersect_masks(valid, None if mask is None else window.resample_mask(mask))
    return to_nan_array(torch.cat(images, 1), valid)


def _build_mosaic(windows: Sequence[PixelArray]) -> tuple[PixelArray, list[Box]]:
    height, width = (min(window.shape[axis] for window in windows) for axis in (1, 2))
    column_count = math.ceil(math.sqrt(len(windows)))
    shape = len(windows[0]), math.ceil(len(windows) / column_count) * height, column_count * width
    mosaic, boxes = np.full(shape, np.nan, np.float32), []
    for index, window in enumerate(windows):
        top, left = index // column_count * height, index % column_count * width
        boxes.append(Box(top, left, top + height, left + width))
        mosaic[:, *boxes[-1].slices] = window[:, :height, :width]
    return mosaic, boxes


def reduce_pair(
    pair: Pair,
    guides: Image,
    geometry: SensorGeometry,
    windows: Mapping[Box, SensorGeometry],
) -> ReducedPair:
    """Return a reduced pair whose MS has the same blur and shifts, in pixels, as that of `pair`.

    `windows` maps PAN boxes to their local geometry.
    """
    arrays = [_reduce_window(pair.ms, guides, local, box) for box, local in windows.items()]
    mosaic, boxes = _build_mosaic(arrays)
    min_size = math.ceil(MIN_SIZE_MS_PIXELS * pair.placement.ratio)
    require(
        bool(np.isfinite(mosaic[0]).sum() >= min_size**2),
        f"'{pair.pan.name}' and '{pair.ms.name}' have too few pixels in common to be reduced for "
        f"Wald's protocol; use a pair with more than {min_size + 2} MS pixels per axis.",
    )
    guide_bands, ms_bands = np.split(mosaic, [guides.band_count])
    reference = ArrayImage("the reference", ms_bands)

    # Use the local shift of median length, because a rotation has none at the scene's center.
    shifts = sample_shift_vectors(pair, geometry)[1]
    dx, dy = shifts[np.argsort(np.hypot(*shifts.T))[len(shifts) // 2]].tolist()
    max_band_shift = max(math.hypot(dx + x, dy + y) for x, y in geometry.band_shifts or [(0, 0)])
    scale = min(MAX_SHIFT_MS_PIXELS * pair.placement.ratio / (math.hypot(dx, dy) or 1), 1)
    placement, shift = Placement(*geometry.ratio), (scale * dx, scale * dy)
    geometry = replace(geometry, placement=placement, shift=shift, field=None)

    context = reference.box.add_margin(compute_halo(geometry, 0) + math.ceil(geometry.max_offset))
    ms_box = SensorGeometry(placement).to_ms_box(reference.box)
    window = geometry.get_batch_geometry([context], [ms_box])
    ms = to_nan_array(*degrade_valid(window, *read_padded(reference, context)))
    logger.debug("Reduced %d windows to an MS of %s, shifted by %s", len(boxes), ms.shape, shift)
    pan = ArrayImage(f"{pair.pan.name}, reduced", guide_bands.mean(0, np.float32, keepdims=True))
    pair = Pair(pan, ArrayImage(f"{pair.ms.name}, reduced", ms), placement)
    guides = ArrayImage(pan.name, guide_bands)
    return ReducedPair(pair, guides, reference, boxes, shift, max_band_shift)


def score_trial(reduced: ReducedPair, method: str, corrected: bool, fused: Image) -> WaldTrial:
    reference, image = (torch.tensor(read_nan_array(x)[None]) for x in (reduced.reference, fused))
    mean = reference.abs().nanmean((0, 2, 3))
    relative_error = (image - reference)[:, mean > 0] / mean[mean > 0, None, None]
    angle = compute_spectral_angle(image / mean.mean(), reference / mean.mean())[0]
    return WaldTrial(method, corrected, relative_error.square().mean(1)[0].sqrt(), angle)


def rank_trials(
    reduced: ReducedPair, trials: Sequence[WaldTrial]
) -> tuple[list[ReducedScores], int]:
    """Score the pixels valid in all `trials`; return the scores by ERGAS, and the window count."""
    errors = torch.stack([trial.error for trial in trials]).square()
    labels = torch.full(errors.shape[1:], -1)
    for index, box in enumerate(reduced.windows):
        labels[box.add_margin(-SEAM_MARGIN).slices] = index
    is_scored = (labels >= 0) & errors.isfinite().all(0)
    errors, labels = errors[:, is_scored], labels[is_scored]
    window_errors = torch.stack([errors[:, labels == label].sum(1) for label in labels.unique()], 1)
    scores, ratio = [], reduced.pair.placement.ratio
    for index, (method, corrected, _, angle) in enumerate(trials):
        best = window_errors[[other.shift_corrected == corrected for other in trials]].amin(0)
        score = ReducedScores(
            method=method,
            shift_corrected=corrected,
            ergas=float(compute_ergas(errors[index].mean(), torch.ones(1), ratio)),
            sam=float(angle[is_scored].mean().rad2deg()),
            windows_won=int((window_errors[index] <= best).sum()),
        )
        scores.append(score)
    return sorted(scores, key=lambda score: score.ergas), window_errors.shape[1]
