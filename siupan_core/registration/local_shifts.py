"""Estimation of the shift field: Lucas-Kanade equations per cell, solved jointly with a prior.

Shifts here are in MS pixels, and add to those that the windows already have.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..image.box import Box
from ..image.pair import Pair
from ..image.tiling import plan_tiles
from ..model.basis import mix_bands
from ..runtime.progress import Progress
from ..runtime.thread_pool import map_tiles
from ..sensor.filters import (
    apply_gaussian_blur,
    apply_highpass,
    compute_gradients,
    erode_mask,
    fill_holes,
)
from ..sensor.geometry import SensorGeometry
from ..sensor.regression import compute_robust_moments, regress_pan_on_bands
from ..sensor.shift_field import NODE_SPACING, ShiftField, interpolate_nodes, sum_cells
from .field_solver import (
    find_unmatched_patches,
    fit_regularized_field,
    has_held_out_gain,
    search_unmatched_nodes,
    solve_smoothed_shifts,
)
from .land_mask import LandClassifier, upsample_mask
from .refinement import MAX_ITERATIONS
from .tie_points import MIN_MATCH_CORRELATION, get_polarity
from .validation import MODEL_ERROR_FRACTION
from .windows import WindowBatch, align_bands, read_windows

MIN_CLOUD_FREE_FRACTION = 0.2  # of a cell; with less, its bright pixels are compared too
MIN_NEARBY_BRIGHT = 0.95  # of a cell's neighborhood; the edges of cloud do not reach it

MAX_LOCAL_SHIFT = 32
FIRST_STEP_TOLERANCE, STEP_TOLERANCE = 0.35, 0.12  # flat terrain converges in one step
SEARCH_HESSIAN = torch.tensor([12.0, 0, 12]).view(3, 1, 1)  # rounding has a variance of 1 / 12
INDEPENDENT_PIXEL_FRACTION = 0.3
MIN_RMS_SHIFT, MIN_PEAK_SHIFT = 0.04, 0.25  # a field below both is not applied

MAX_CHUNK_SIZE_PAN_PIXELS = 1152  # a small extent reads up to four chunks, or 6 x 6 TIFF blocks
MAX_CHUNK_VALUES = 5_000_000  # on the MS grid; bounds the memory
CHUNK_MARGIN_MS_PIXELS = 16
MAX_WORKERS = 3  # more only contend for the GIL: 16 threads are slower than one
WORKING_CHANNELS = 15  # the memory of a chunk's intermediate results, as a number of MS bands
STEPS_PER_PIXEL = 256  # shifts are quantized so that a registration file stores them exactly

ChunkCache = dict[Box, Tensor | None]  # the measured chunks of one pair and geometry

logger = logging.getLogger(__name__)


def compute_scaled_details(images: Tensor, valid: Tensor, land: Tensor) -> tuple[Tensor, Tensor]:
    """Return the high-pass `images` divided by their mean magnitudes on `land`, and the latter."""
    mean = (images * valid).sum((0, 2, 3), True) / valid.sum().clamp_min(1)
    highpass = apply_highpass(images - mean, 1.0, valid)
    # The floor keeps the rounding errors of a constant band from being amplified.
    scale = (highpass * land).abs().mean((0, 2, 3)) + 1e-5 * mean.abs().flatten() + 1e-30
    return highpass / scale[:, None, None], scale


@dataclass(frozen=True, eq=False)
class IntensityModel:
    """The band weights that predict a scene's high-pass PAN, and the scene's land classifier."""

    classifier: LandClassifier
    band_weights: Tensor
    pan_scale: float  # scales the high-pass PAN to the amplitude of the intensity
    has_uniform_shift: bool = False  # the global registration's windows had no local shifts

    @classmethod
    def from_windows(
        cls, classifier: LandClassifier, batch: WindowBatch, geometry: SensorGeometry, land: Tensor
    ) -> "IntensityModel":
        pan_low, ms, valid = batch.get_aligned_images(geometry)
        details, scale = compute_scaled_details(torch.cat([pan_low, ms], 1), valid, land)
        moments = compute_robust_moments(details, land, 4)
        weights = regress_pan_on_bands(moments, 1e-3).float()
        return cls(classifier, weights / scale[1:], 1 / float(scale[0]))

    def compute_highpass(self, pan_low: Tensor, ms: Tensor, valid: Tensor) -> Tensor:
        """Return the high-pass PAN and the high-pass MS intensity, as two channels."""
        intensity = mix_bands(self.band_weights.view(1, 1, -1), ms)
        images = torch.cat([pan_low * self.pan_scale, intensity], 1)
        return apply_highpass(images, 1.0, None if valid.all() else valid)

    def compute_masks(
        self, ms: Tensor, valid: Tensor, dark_land_only: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pixels to compare, the cells that are not water, and those of clear land."""
        land, cloud_free = self.classifier.compute_masks(ms, valid)
        fraction = sum_cells(cloud_free.float()) / (sum_cells(valid.float()) + 1e-6)
        bright = fraction < MIN_CLOUD_FREE_FRACTION
        if dark_land_only:
            return cloud_free, land, land & ~bright
        # Snow or sand can be too extensive to extrapolate into from dark land.
        is_extensive = apply_gaussian_blur(land * (1 - fraction), 1.5) > MIN_NEARBY_BRIGHT
        pixels = cloud_free | (valid & upsample_mask(bright, NODE_SPACING, valid))
        return pixels, land, land & (~bright | is_extensive)


class LocalShifts(NamedTuple):
    """Tensors are (windows, channels, rows, columns) over nodes."""

    shifts: Tensor
    weight: Tensor  # the fraction of the cell that is matched, clear land
    matched: Tensor

    def to_pixels(self, like: Tensor) -> Tensor:
        """Interpolate the shifts to the pixels of `like`."""
        return interpolate_nodes(self.shifts)[..., : like.shape[-2], : like.shape[-1]]

    def is_significant(self) -> bool:
        squares = self.shifts.square().sum(1, True) * self.weight
        exceeds_rms = squares.sum() > MIN_RMS_SHIFT**2 * self.weight.sum()
        return bool(exceeds_rms or apply_gaussian_blur(squares, 1.5).max() > MIN_PEAK_SHIFT**2)


def build_equations(highpass: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each cell's Hessian (xx, xy, yy), gradient, smoothed correlation and pixel count."""
    (pan, ms), mask = highpass.split(1, 1), valid.float()
    x, y = compute_gradients(pan)
    masked_pan, masked_x, masked_y, count = pan * mask, x * mask, y * mask, sum_cells(mask)
    pan_norm = sum_cells(masked_pan * pan).sqrt() + 1e-12
    ms_norm = sum_cells(ms * mask * ms).sqrt() + 1e-12
    correlation = sum_cells(masked_pan * ms) / (pan_norm * ms_norm)
    hessian = [sum_cells(masked_x * x), sum_cells(masked_x * y), sum_cells(masked_y * y)]
    gradient = [
        sum_cells(derivative * ms) / ms_norm - correlation * sum_cells(derivative * pan) / pan_norm
        for derivative in (masked_x, masked_y)
    ]
    smoothed = apply_gaussian_blur(correlation * count, 0.7)
    smoothed /= apply_gaussian_blur(count, 0.7) + 1e-6
    polarity = get_polarity(smoothed)
    # Water, cloud and moving objects correlate poorly, and so get a low precision.
    r_squared = torch.minimum(polarity * correlation, smoothed.mul_(polarity)).clamp(0, 1) ** 2
    precision = INDEPENDENT_PIXEL_FRACTION * count * r_squared
    precision /= 1 - r_squared + MODEL_ERROR_FRACTION
    gain = precision / pan_norm
    scaled_hessian = torch.cat(hessian, 1) * (gain / pan_norm)
    return scaled_hessian, torch.cat(gradient, 1) * (polarity * gain), smoothed, count


def _is_aligned(windows: WindowBatch, geometry: SensorGeometry, model: IntensityModel) -> bool:
    """Return whether no field is needed, by a test that skips the land mask and the solver."""
    pan_low, ms, valid = windows.get_aligned_images(geometry)
    highpass = model.compute_highpass(pan_low, ms, valid)
    hessian, gradient, correlation, count = build_equations(highpass, erode_mask(valid, 2))
    matched = correlation > MIN_MATCH_CORRELATION
    if find_unmatched_patches(~matched & (count > NODE_SPACING)).any():
        return False
    shifts = solve_smoothed_shifts(hessian, gradient)
    return not LocalShifts(shifts, matched * count / NODE_SPACING**2, matched).is_significant()


def estimate_local_shifts(
    windows: WindowBatch, geometry: SensorGeometry, model: IntensityModel, is_initial: bool = False
) -> LocalShifts:
    """Fit a field to the clear land of `windows`, and extrapolate it elsewhere.

    A cell that may be water or cloud contributes only if it matches at the extrapolated shift.
    Cloud that moved by under a pixel does, so the `is_initial` fit, from which the global shift is
    derived, ignores all bright pixels.
    """
    ms, ms_valid = align_bands(windows, geometry)
    pixels, land, clear = model.compute_masks(ms, ms_valid, is_initial)
    empty = torch.zeros_like(clear)
    local = LocalShifts(empty.float().expand(-1, 2, -1, -1), empty.float(), empty)
    if not clear.any():
        return local
    (pan_low, pan_valid), recovered = windows.degrade_pan(geometry), empty
    for iteration in range(MAX_ITERATIONS):
        valid = pan_valid & ms_valid
        highpass, mask = model.compute_highpass(pan_low, ms, valid), erode_mask(valid, 2) & pixels
        hessian, gradient, correlation, count = build_equations(highpass, mask)
        matched = (correlation > MIN_MATCH_CORRELATION) & (count > 0)
        shifts, active = local.shifts, clear | matched
        weight = (matched & clear) * count / NODE_SPACING**2
        if is_initial:  # parallel rows do not constrain the shift along them
            xx, xy, yy = hessian.chunk(3, 1)
            weight *= (xx * yy - xy**2) / ((xx + yy) ** 2 / 4 + 1e-12)
        if not iteration or recovered.any():
            unmatched = land & ~matched & (count > NODE_SPACING)
            shifts, recovered = search_unmatched_nodes(
                highpass, mask, shifts, unmatched, matched, clear
            )
        if recovered.any():
            shifts, active = fill_holes(shifts, recovered | matched, (1.0, 3.0, 9.0)), matched
        hessian, gradient = hessian * active, gradient * active
        if not (iteration or is_initial or recovered.any() or has_held_out_gain(hessian, gradient)):
            return LocalShifts(shifts, weight, matched)
        shifts = fit_regularized_field(SEARCH_HESSIAN.where(recovered, hessian), gradient, shifts)
        shifts = shifts.clamp(-MAX_LOCAL_SHIFT, MAX_LOCAL_SHIFT)
        change = apply_gaussian_blur((shifts - local.shifts).square().sum(1, True) * clear, 1.0)
        local = LocalShifts(shifts, weight, matched)
        tolerance = STEP_TOLERANCE if iteration else FIRST_STEP_TOLERANCE
        if change.max().sqrt() < tolerance and not recovered.any():
            break
        pan_low, pan_valid = windows.sample_pan(geometry, local.to_pixels(ms))
    return local


def to_node_slices(ms_box: Box, spacing: int = NODE_SPACING) -> tuple[slice, slice]:
    return Box(*(edge // spacing for edge in ms_box.align_to_grid(spacing))).slices


def _measure_chunk(
    pair: Pair, geometry: SensorGeometry, model: IntensityModel, chunk: Box
) -> Tensor | None:
    """Return the chunk's node shifts in PAN pixels, or None if they are not significant."""
    box = chunk.add_margin(CHUNK_MARGIN_MS_PIXELS).intersection(pair.ms.box)
    ms = read_windows(pair.ms, [box], is_chunk=True)
    if not ms[1].numpy().any():
        return None
    windows = WindowBatch.from_pair(pair, geometry, [box], ms=ms, is_chunk=True)
    if model.has_uniform_shift and _is_aligned(windows, geometry, model):
        return None
    local = estimate_local_shifts(windows, geometry, model)
    if not local.is_significant():
        return None
    shifts = local.shifts[0, :, *to_node_slices(chunk.relative_to(box))]
    steps = shifts * (STEPS_PER_PIXEL * torch.tensor(geometry.ratio))[:, None, None]
    return steps.round() / STEPS_PER_PIXEL


def estimate_shift_field(
    pair: Pair,
    geometry: SensorGeometry,
    model: IntensityModel,
    pan_box: Box,
    worker_count: int,
    progress: Progress,
    cache: ChunkCache,
) -> SensorGeometry:
    """Return `geometry` with the local shifts of every chunk that affects `pan_box`.

    The chunk grid is fixed to the scene, so the shifts do not depend on `pan_box`.
    """
    ratio, channel_count = pair.placement.ratio, pair.ms.band_count + WORKING_CHANNELS
    max_size = min(MAX_CHUNK_SIZE_PAN_PIXELS / ratio, math.sqrt(MAX_CHUNK_VALUES / channel_count))
    chunks_per_axis = math.ceil((scene_size := max(pair.ms.box.shape)) / max_size)
    size = NODE_SPACING * math.ceil(scene_size / chunks_per_axis / NODE_SPACING)
    cropped = geometry.crop_to_box(pan_box)
    margin = MAX_LOCAL_SHIFT + math.ceil(cropped.max_offset / min(cropped.ratio))
    region = cropped.to_ms_box(pan_box).add_margin(margin).align_to_grid(size)
    if not (region := region.intersection(pair.ms.box)).area:
        return geometry
    channel_count += math.ceil(ratio**2)
    worker_count = min(worker_count, MAX_WORKERS)
    plan = plan_tiles(region, channel_count, worker_count, size, halo=CHUNK_MARGIN_MS_PIXELS)
    map_tiles(
        lambda chunk: {chunk: _measure_chunk(pair, geometry, model, chunk)},
        plan._replace(tiles=[chunk for chunk in plan.tiles if chunk not in cache]),
        cache.update,
        lambda fraction: progress(fraction, "Measuring local shifts"),
    )
    updates = {chunk: shifts for chunk in plan.tiles if (shifts := cache[chunk]) is not None}
    logger.debug("Found local shifts in %d of %d chunks", len(updates), len(plan.tiles))
    if not updates and geometry.field is None:
        return geometry
    field = (geometry.field or ShiftField()).crop_to_box(region)
    shifts = field.shifts.clone()
    for chunk, update in updates.items():
        shifts[:, *to_node_slices(chunk.relative_to(region))] += update
    return replace(geometry, field=replace(field, shifts=shifts))
