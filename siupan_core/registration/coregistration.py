"""Registration of a target image to a reference from another date or sensor, on a common grid.

Tie points give an affine transform. Each later pass warps the target by the current estimate,
measures the remaining shift in chunks, and refits a smooth field to all of them. Only the
equations of the field's nodes stay in memory. Points and shifts are in pixels of the common grid.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.pair import Block, Image, Pair, Placement
from ..image.tensors import read_padded
from ..image.tiling import distribute_windows
from ..image.wrappers import ImageWrapper, MeanImage
from ..runtime.progress import Progress
from ..runtime.thread_pool import limit_torch_threads, map_tiles
from ..sensor.filters import apply_highpass, erode_mask, normalize_contrast, standardize_bands
from ..sensor.geometry import SensorGeometry
from ..sensor.regression import compute_moments, solve_ridge
from ..sensor.shift_field import NODE_SPACING, ShiftField, get_cell_centers, sum_cells
from .field_solver import apply_hessian, search_unmatched_nodes, solve_shifts
from .global_shift import MAX_AFFINE_SLOPE, compute_weighted_median, fit_robustly
from .land_mask import MAX_WINDOW_COUNT, WINDOW_SIZE_MS_PIXELS, select_land_windows
from .local_shifts import SEARCH_HESSIAN, build_equations, compute_scaled_details, to_node_slices
from .refinement import MAX_ITERATIONS
from .register import MAX_VECTORS_PER_AXIS
from .smooth_field import add_affine, get_node_shifts, refit_affine, refit_nodes
from .tie_points import MIN_MATCH_CORRELATION, find_tie_points
from .validation import MAX_GROUP_SIZE
from .windows import read_windows

CHUNK_SIZE = 256
MAX_NODES_PER_AXIS = 512  # larger scenes get a wider node spacing, which bounds the memory
# Bands that are slightly offset from each other can mix into a derivative, which absorbs part of
# the shift. This ridge brings that bias on WorldView-3 from 0.04 to 0.02 pixels.
BAND_MIX_RIDGE = 0.1
INLIER_RADIUS = 2.0  # around the fit to the tie points, which are rounded to whole pixels
CONVERGED_RMS_CHANGE = 0.05
# These passes estimate the band weights, which absorb part of any misalignment, and fit the nodes
# from zero, so that early errors do not persist. Later passes refine the field where it changed.
COLD_START_PASSES = 2

logger = logging.getLogger(__name__)

# Resamples an image that has the grid of the reference, or of the target, to the common grid.
ReferenceWarp = Callable[[Image], Image]
TargetWarp = Callable[[Image, ShiftField], Image]


@dataclass(frozen=True)
class Correction:
    """The target at `p + field(p)` shows what the reference shows at `p`."""

    field: ShiftField
    residual: float  # the median length of the remaining shift, in windows of 2 x 2 nodes
    mean_shift: Tensor  # over the pixels that were compared
    matched_fraction: float  # of those pixels, whose detail correlates in the two images
    matched_points: Tensor  # (n, 2): the centers of the matched cells of a coarse grid


class _MixedImage(ImageWrapper):
    """One linear combination of the source's bands per row of `weights`."""

    def __init__(self, source: Image, weights: Tensor) -> None:
        super().__init__(source, len(weights))
        self._weights = weights.float().numpy()

    def read(self, box: Box) -> Block:
        values, valid = self.source.read(box)
        return Block(np.tensordot(self._weights, values.astype(np.float32), 1), valid)


def _group_bands(image: Image) -> Image:
    """Average neighboring bands, if there are too many for one regression."""
    if image.band_count <= MAX_GROUP_SIZE:
        return image
    return _MixedImage(image, F.adaptive_avg_pool1d(torch.eye(image.band_count), MAX_GROUP_SIZE).T)


class _Consensus(NamedTuple):
    field: ShiftField  # a translation or an affine transform
    inliers: list[Box]
    margin: int  # the inliers in excess of those that could agree by chance; negative if too few


def _fit_tie_points(
    pair: Pair, boxes: list[Box], radius_count: int | None = None
) -> _Consensus | None:
    """Return None if no window has a tie point."""
    geometry, ms = SensorGeometry(pair.placement), read_windows(pair.ms, boxes)
    lags, matched = find_tie_points(pair, geometry, boxes, ms, MAX_WINDOW_COUNT, radius_count)
    boxes, lags = [boxes[index] for index in matched.nonzero()[:, 0]], lags[matched].double()
    if not boxes:
        return None
    points = torch.tensor(boxes).double().view(-1, 2, 2).mean(1).flip(1)
    center, size = points.mean(0), max(pair.ms.box.shape)
    design = F.pad((points - center) / size, (0, 1), value=1)
    # One point fits any translation and three fit any affine transform, so two more must agree.
    # Many windows have more chance peaks, and so need more.
    fits, min_count = [], min(3 + len(matched) // 64, math.ceil(len(matched) / 2))
    for terms, extra_count in (([1, 1, 1], 2), ([0, 0, 1], 0)):
        coefficients, _ = fit_robustly(design * torch.tensor(terms), lags, torch.ones(len(lags)))
        inliers = ((design @ coefficients - lags).norm(dim=1) < INLIER_RADIUS).nonzero()[:, 0]
        if coefficients[:2].abs().max() < MAX_AFFINE_SLOPE * size:
            field = add_affine(ShiftField(), coefficients, center, size)
            margin = len(inliers) - min_count - extra_count
            fits.append(_Consensus(field, [boxes[index] for index in inliers], margin))
    logger.debug("Found %d tie points in %d windows", len(lags), len(matched))
    return max(fits, key=lambda fit: fit.margin)


def _iterate_window_sets(pair: Pair, dense_boxes: list[Box]) -> Iterator[list[Box]]:
    """Yield windows in which to search for tie points, each set slower to find than the last."""
    geometry = SensorGeometry(pair.placement)
    yield (boxes := select_land_windows(pair, geometry, require_chroma=False).boxes)
    if (land_boxes := select_land_windows(pair, geometry).boxes) != boxes:
        yield land_boxes  # the first windows may all have been on waves
    yield dense_boxes  # the reference's land may be under cloud in the target


def _find_initial_field(
    reference: Image, warp_target: Callable[[ShiftField], Image]
) -> _Consensus | None:
    pair = Pair(warp_target(ShiftField()), reference, Placement(1, 1))
    dense_boxes = distribute_windows(reference.box, MAX_WINDOW_COUNT, WINDOW_SIZE_MS_PIXELS)
    for boxes in _iterate_window_sets(pair, dense_boxes):
        if (fit := _fit_tie_points(pair, boxes)) and fit.margin < 0:
            # Rotation and a wide search leave few significant peaks. If those are true, a narrow
            # search in the target that they correct finds many more.
            first = fit.field.affine
            if fit := _fit_tie_points(replace(pair, pan=warp_target(fit.field)), dense_boxes, 2):
                affine = first + fit.field.affine + first[:, :2] @ fit.field.affine
                fit = fit._replace(field=ShiftField(affine=affine))
        if fit and fit.margin >= 0:
            return fit
    return None


def _estimate_band_weights(first: Image, second: Image, boxes: Sequence[Box]) -> list[Tensor]:
    """Return the weights (1, bands) of the first canonical correlation of the images' detail."""
    batches, masks = zip(*(read_windows(image, boxes) for image in (first, second)), strict=True)
    valid = masks[0] & masks[1]
    details, scales = zip(*(compute_scaled_details(x, valid, valid) for x in batches), strict=True)
    x, y = (normalize_contrast(image, valid) for image in details)
    xx, yy, xy = (compute_moments(a, b, erode_mask(valid, 2)) for a, b in ((x, x), (y, y), (x, y)))
    to_second = solve_ridge(yy, xy.T, BAND_MIX_RIDGE)
    products = solve_ridge(xx, xy @ to_second, BAND_MIX_RIDGE)
    eigenvalues, eigenvectors = torch.linalg.eig(products)
    weights = eigenvectors[:, eigenvalues.real.argmax()].real
    return [
        F.normalize(vector, dim=0)[None] / scale
        for vector, scale in zip((weights, to_second @ weights), scales, strict=True)
    ]


def _measure_chunk(target: Image, reference: Image, spacing: int, box: Box) -> tuple[Box, Tensor]:
    """Return `box` and, per node, the Hessian, the gradient and the matched and valid counts."""
    valid, images = torch.ones(1, 1, *box.shape, dtype=torch.bool), []
    for image in (target, reference):
        values, mask = read_padded(image, box)
        images.append(values)
        valid = valid if mask is None else valid & mask
        if not valid.any():
            return box, sum_cells(torch.zeros(1, 7, *box.shape), spacing)
    bands = standardize_bands(torch.cat(images, 1), valid)
    highpass = apply_highpass(bands, 1.0, None if valid.numpy().all() else valid)
    valid = erode_mask(valid, 2)
    hessian, gradient, correlation, count = build_equations(highpass, valid)
    matched = (correlation > MIN_MATCH_CORRELATION) & (count > 0)
    unmatched, no_shifts = ~matched & (count > NODE_SPACING), torch.zeros_like(gradient)
    lags, recovered = search_unmatched_nodes(
        highpass, valid, no_shifts, unmatched, matched, count > 0
    )
    # Only the correlated part of the detail contributes to the gradient.
    hessian = torch.where(recovered, SEARCH_HESSIAN, hessian * correlation.clamp(0, 1))
    gradient = torch.where(recovered, apply_hessian(hessian, lags), gradient)
    terms = torch.cat([hessian, gradient, count * matched, count], 1)
    return box, sum_cells(terms, spacing // NODE_SPACING)


def _select_chunks(box: Box, max_pixel_count: float) -> list[Box]:
    """Return all chunks of `box`, or an even lattice of about `max_pixel_count` pixels."""
    chunks = list(box.iterate_tiles(CHUNK_SIZE))
    stride = max(math.ceil(math.sqrt(box.area / max_pixel_count)), 1)
    offsets = [(size - 1) // CHUNK_SIZE % stride // 2 for size in box.shape]
    return [c for c in chunks if [edge // CHUNK_SIZE % stride for edge in c[:2]] == offsets]


def _find_chunks(windows: list[Box], box: Box) -> list[Box]:
    """Return the chunks of `box` that intersect any of `windows`."""
    regions = (window.align_to_grid(CHUNK_SIZE).intersection(box) for window in windows)
    return sorted({chunk for region in regions for chunk in region.iterate_tiles(CHUNK_SIZE)})


class _NodeEquations:
    """The latest equations of each node, as `hessian` @ total shift = `rhs`."""

    def __init__(self, box: Box) -> None:
        doublings = math.ceil(math.log2(max(box.shape) / MAX_NODES_PER_AXIS))
        self.spacing = min(max(1 << max(doublings, 0), 2 * NODE_SPACING), CHUNK_SIZE)
        self._terms = torch.zeros(1, 7, *(math.ceil(size / self.spacing) for size in box.shape))
        self.hessian, self.rhs, counts = self._terms.split([3, 2, 2], 1)
        self.matched_counts, self.valid_counts = counts.split(1, 1)
        self._measured_shifts = torch.zeros_like(self.rhs)  # at which each node was linearized

    def _get_nodes(self, nodes: Tensor, chunk: Box) -> Tensor:
        return nodes[..., *to_node_slices(chunk, self.spacing)]

    def store_chunk(self, shifts: Tensor, measurement: tuple[Box, Tensor]) -> None:
        chunk, terms = measurement
        shifts = self._get_nodes(shifts, chunk)
        self._get_nodes(self._terms, chunk).copy_(terms)
        self._get_nodes(self.rhs, chunk).add_(apply_hessian(terms[:, :3], shifts))
        self._get_nodes(self._measured_shifts, chunk).copy_(shifts)

    def find_stale_chunks(self, chunks: list[Box], shifts: Tensor) -> list[Box]:
        """Return the chunks that were measured too far from `shifts`."""
        change = (shifts - self._measured_shifts).square().sum(1, True)
        excess = (change - CONVERGED_RMS_CHANGE**2) * self.valid_counts
        return [chunk for chunk in chunks if self._get_nodes(excess, chunk).sum() > 0]

    def build_correction(self, field: ShiftField) -> Correction:
        shifts, matched, valid = get_node_shifts(field), self.matched_counts, self.valid_counts
        gradient = self.rhs - apply_hessian(self.hessian, shifts)
        sums = sum_cells(torch.cat([self.hessian, gradient, matched], 1), 2)
        lengths = solve_shifts(sums[:, :3], sums[:, 3:5]).norm(dim=1)
        centers = get_cell_centers(field.box, field.spacing).movedim(-1, 0)[None].float()
        step = math.ceil(max(valid.shape) / MAX_VECTORS_PER_AXIS)
        cells = sum_cells(torch.cat([centers * valid, valid, matched], 1), step)[0].flatten(1)
        return Correction(
            field,
            residual=compute_weighted_median(lengths, sums[:, 5]),
            mean_shift=(shifts * valid).sum((0, 2, 3)) / valid.sum(),
            matched_fraction=float(matched.sum() / valid.sum()),
            matched_points=(cells[:2] / cells[2]).T[cells[3] > 0].double(),
        )


@torch.inference_mode()
@limit_torch_threads(1)
def estimate_correction(
    reference: tuple[Image, ReferenceWarp],
    target: tuple[Image, TargetWarp],
    worker_count: int,
    progress: Progress,
    *,
    affine_only: bool = False,
    max_pixel_count: float = math.inf,
) -> Correction | None:
    """Return None if the images match nowhere. A pass measures about `max_pixel_count` at most."""
    (reference_bands, warp_reference), (target_bands, warp_target) = reference, target
    reference_bands, target_bands = _group_bands(reference_bands), _group_bands(target_bands)
    progress(0, "Matching the reference")
    warped_reference = warp_reference(reference_bands)
    initial = _find_initial_field(warped_reference, partial(warp_target, MeanImage(target_bands)))
    if initial is None:
        return None
    (field, boxes, _), box = initial, warped_reference.box
    equations = _NodeEquations(box)
    field = replace(field, shifts=torch.zeros_like(equations.rhs[0]), spacing=equations.spacing)
    boxes = boxes[:: math.ceil(len(boxes) / MAX_WINDOW_COUNT)]
    chunks, sample = _select_chunks(box, max_pixel_count), _find_chunks(boxes, box)
    # In a large scene, a preliminary pass aligns the windows, so one full pass can be enough.
    has_preliminary_pass = 2 * len(sample) < len(chunks)
    for index in range(MAX_ITERATIONS):
        shifts = get_node_shifts(field)
        if index < COLD_START_PASSES:
            warped_target = warp_target(target_bands, field)
            weights = _estimate_band_weights(warped_reference, warped_target, boxes)
            reference_mix = warp_reference(_MixedImage(reference_bands, weights[0]))
            equations = _NodeEquations(box)
            stale = sample if has_preliminary_pass and index == 0 else chunks
        elif not (stale := equations.find_stale_chunks(chunks, shifts)):
            break
        target_mix = warp_target(_MixedImage(target_bands, weights[1]), field)
        logger.debug("Measuring %d of %d chunks", len(stale), len(chunks))
        map_tiles(
            partial(_measure_chunk, target_mix, reference_mix, equations.spacing),
            (stale, worker_count),
            partial(equations.store_chunk, shifts),
            partial(_report_progress, progress, index),
        )
        if index < COLD_START_PASSES + has_preliminary_pass:
            field = replace(field, shifts=torch.zeros_like(field.shifts))
        field = refit_affine(equations.hessian, equations.rhs, field)
        if not affine_only:
            field = refit_nodes(equations.hessian, equations.rhs, field)
    return equations.build_correction(field) if equations.matched_counts.any() else None


def _report_progress(progress: Progress, pass_index: int, fraction: float) -> None:
    progress(1 - 0.6 ** (pass_index + fraction), "Matching the reference")
