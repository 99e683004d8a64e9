"""Per-tile sums of the metrics, and their parallel accumulation over a scene.

No total depends on the tile boundaries.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Image, Pair
from ..image.tensors import read_padded
from ..image.tiling import MIN_TILE_SIZE, TIFF_BLOCK_SIZE, TilePlan, plan_tiles
from ..model.losses import compute_spectral_angle, compute_ssim_map
from ..options import PairOptions
from ..runtime.progress import Progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import map_tiles
from ..sensor.filters import apply_highpass, erode_mask
from ..sensor.geometry import SensorGeometry, compute_halo
from . import metrics
from .images import MaskedTensor, OffsetImage, degrade_valid, resample_filled
from .metrics import Q_BLOCK_SIZE, SCC_WINDOW_SIZE, BlockMoments

HIGHPASS_SIGMA_MS_PIXELS = 0.35  # passes mainly the frequencies above the MS's Nyquist frequency
MAX_CELL_SIZE = 4  # PAN pixels, so that a Q block contains at least 64 cells
SSIM_RADIUS = 7  # of its Gaussian window
WORKING_RANGE = 1024  # the value range for which the epsilons in `model.losses` are negligible
MAX_RESIDENT_VALUES = 20_000_000  # in the tiles of all workers
MAX_BANDS_PER_FULL_TILE = 128  # block covariances grow as bands², so more bands need smaller tiles
FULL_RESOLUTION = "full resolution"


@dataclass(frozen=True)
class WeightedMean:
    total: Tensor
    weight: Tensor | float

    def __add__(self, other: "WeightedMean") -> "WeightedMean":
        return WeightedMean(self.total + other.total, self.weight + other.weight)


Sums = dict[str, WeightedMean]  # by quantity
PairSums = dict[tuple[int, str], Sums]  # by image index, and geometry name or FULL_RESOLUTION
Key = TypeVar("Key")


def plan_scoring_tiles(
    box: Box, band_count: int, image_count: int, halo: int, options: PairOptions
) -> TilePlan:
    """Return tiles that consist of whole Q blocks, sized for `image_count` images in memory."""
    offset = TIFF_BLOCK_SIZE // 2  # so that a tile with its halo reads 4 blocks, not 9
    shifted = box.align_to_grid(Q_BLOCK_SIZE).relative_to(Box(-offset, -offset, 0, 0))
    workers, size = get_worker_count(options.threads), options.tile_size
    if size is None and band_count > MAX_BANDS_PER_FULL_TILE:
        size = MIN_TILE_SIZE * MAX_BANDS_PER_FULL_TILE // band_count
        size = max(size - size % Q_BLOCK_SIZE, Q_BLOCK_SIZE)
    channels = image_count * band_count
    plan = plan_tiles(shifted, channels, workers, size, halo=halo, max_values=MAX_RESIDENT_VALUES)
    origin = Box(offset, offset, 0, 0)
    return plan._replace(tiles=[tile.relative_to(origin) for tile in plan.tiles])


def add_sums(totals: dict[Key, Sums], tile_sums: Mapping[Key, Sums]) -> None:
    for key, sums in tile_sums.items():
        total = totals.setdefault(key, {})
        for name, mean in sums.items():
            total[name] = total[name] + mean if name in total else mean


def accumulate_tile_sums(
    compute_sums: Callable[[Box], Mapping[Key, Sums]], plan: TilePlan, progress: Progress
) -> dict[Key, Sums]:
    totals: dict[Key, Sums] = {}
    map_tiles(compute_sums, plan, partial(add_sums, totals), lambda done: progress(done, "Scoring"))
    return totals


def compute_means(sums: Sums) -> dict[str, Tensor]:
    return {name: mean.total / mean.weight for name, mean in sums.items()}


def _sum_blocks(moments: BlockMoments, **quantities: Tensor) -> Sums:
    """Sum per-block `quantities`, weighted by the valid pixel count of each block."""
    counts = moments.pixel_count
    totals = {name: torch.tensordot(counts, values, 1) for name, values in quantities.items()}
    return {name: WeightedMean(total, counts.sum()) for name, total in totals.items()}


def _sum_pixels(image: Tensor, valid: Tensor | None) -> WeightedMean:
    """Sum each band: along the rows in float32, then across them in float64."""
    if valid is None:
        return WeightedMean(image[0].sum(2).double().sum(1), image[0, 0].numel())
    return WeightedMean((image * valid)[0].sum(2).double().sum(1), valid.count_nonzero())


def _sum_errors(image: Tensor, reference: Tensor, valid: Tensor | None) -> Sums:
    error = image - reference
    sums = {"mean": _sum_pixels(reference, valid), "bias": _sum_pixels(error, valid)}
    return sums | {"squared_error": _sum_pixels(error.square_(), valid)}


def _sum_full_resolution(images: Sequence[Tensor], valid: Tensor | None) -> Sums:
    """`images` are the PAN's detail, the PAN and a fused image."""
    moments = metrics.compute_block_moments(images, valid)
    q, covariance = metrics.compute_q_matrix(moments.select_bands(1)), moments.covariance
    return _sum_blocks(
        moments,
        band_q=q[:, 1:, 1:],
        pan_q=q[:, 0, 1:],
        pan_covariance=covariance[:, 0, 1],
        band_covariance=covariance[:, 0, 2:],
    )


def _sum_ms_resolution(images: Sequence[Tensor], valid: Tensor | None, block_size: int) -> Sums:
    """`images` are the PAN's detail, the PAN once per band, the MS and a fused image, on cells."""
    *_, ms, fused = images
    count, moments = ms.shape[1], metrics.compute_block_moments(images, valid, block_size)
    q = metrics.compute_q_matrix(moments.select_bands(1, -count))
    return _sum_errors(fused, ms, valid) | _sum_blocks(
        moments,
        band_q=q[:, count:, count:],
        pan_q=q.diagonal(count, 1, 2),
        pan_covariance=moments.covariance[:, 0, 1 : count + 1],
        band_covariance=moments.covariance[:, 0, count + 1 : -count],
        variance=moments.variance[:, count + 1 : -count],
        q2n=metrics.compute_q2n(moments.select_bands(count + 1)),
    )


def compute_pair_sums(
    pair: Pair,
    readers: Sequence[Callable[[Box], MaskedTensor]],
    geometries: Mapping[str, SensorGeometry],
    box: Box,
) -> PairSums:
    """Return the no-reference sums of each fused image, over the pixels valid in all images."""
    context = box.add_margin(max(compute_halo(geometry, 0) for geometry in geometries.values()))
    interior = ..., *box.relative_to(context).slices
    images, valid = [], None
    for read in [OffsetImage(pair.pan, pair.pan.box).read, *readers]:
        values, image_valid = read(context)
        if (valid := intersect_masks(valid, image_valid)) is not None and not valid[interior].any():
            return {}
        images.append(values)
    ratio = min(pair.placement.ratio_x, pair.placement.ratio_y)
    cell_size = min(2 ** int(math.log2(ratio + 0.01)), MAX_CELL_SIZE)
    valid_cells = None if valid is None else F.avg_pool2d(valid[interior].float(), cell_size) == 1

    # The MS and the degraded images are compared on square cells of the PAN grid.
    on_cells: dict[tuple[int, str], Sequence[Tensor]] = {}
    for name, geometry in geometries.items():
        ms_box, context_window = geometry.locate_window(context)
        window = geometry.locate_window(box, context)[1]
        to_cells = partial(window.resampler.upsample, step=cell_size)
        ms, ms_valid = read_padded(pair.ms, ms_box)
        degraded = [degrade_valid(context_window, image, valid) for image in images]
        if (ms_valid := intersect_masks(ms_valid, degraded[0][1])) is not None:
            # With a threshold of 0.5, rounding would decide when the shift is half a cell.
            ms_cells = to_cells(window.resample_mask(ms_valid).float()) > 0.6
            valid_cells = intersect_masks(valid_cells, ms_cells)
        # One mask fills all images, so that nodata causes no difference between them.
        ms, pan, *fused = (resample_filled(window, x, ms_valid) for x, _ in [(ms, None), *degraded])
        ms, pan_detail = to_cells(ms), to_cells(apply_highpass(pan.mean(1, True)))
        inputs = pan_detail, to_cells(pan).expand_as(ms), ms
        on_cells |= {(index, name): (*inputs, to_cells(x)) for index, x in enumerate(fused)}
    block_size = Q_BLOCK_SIZE // cell_size
    sums = {key: _sum_ms_resolution(x, valid_cells, block_size) for key, x in on_cells.items()}

    # The covariance of an image with the twice-filtered PAN equals that of both filtered once.
    sigma, pan = HIGHPASS_SIGMA_MS_PIXELS * ratio, images[0][interior]
    pan_detail = apply_highpass(apply_highpass(images[0], sigma, valid), sigma, valid)[interior]
    if valid_cells is not None:
        valid = valid_cells.repeat_interleave(cell_size, 3).repeat_interleave(cell_size, 2)
    for index, x in enumerate(images[1:]):
        sums[index, FULL_RESOLUTION] = _sum_full_resolution([pan_detail, pan, x[interior]], valid)
    return sums


def compute_reference_sums(
    fused: OffsetImage, reference: OffsetImage, excluded: Image | None, value_range: float, box: Box
) -> Sums:
    """Return the full-reference sums, over the pixels of `box` that are valid in both images."""
    context = box.add_margin(SSIM_RADIUS)
    interior = ..., *box.relative_to(context).slices
    (x, x_valid), (y, y_valid) = fused.read(context), reference.read(context)
    if excluded is not None:
        x_valid = intersect_masks(x_valid, read_padded(excluded, context)[0] == 0)
    if (valid := intersect_masks(x_valid, y_valid)) is not None and not valid[interior].any():
        return {}
    scale = 2.0 ** round(math.log2(WORKING_RANGE / value_range))  # a power of two scales exactly
    x, y = x.mul_(scale), y.mul_(scale)

    scc_start = SSIM_RADIUS - SCC_WINDOW_SIZE // 2 - 1
    scc_slices = ..., slice(scc_start, -scc_start - 1), slice(scc_start, -scc_start - 1)
    valid_windows = None if valid is None else erode_mask(valid, SSIM_RADIUS)[interior]
    ssim = scc = WeightedMean(torch.zeros(1, dtype=torch.float64), 0)
    for x_band, y_band in zip(x.split(1, 1), y.split(1, 1), strict=True):
        ssim_map = compute_ssim_map(x_band, y_band, value_range * scale)
        ssim += _sum_pixels(ssim_map[interior], valid_windows)
        scc_map, has_texture = metrics.compute_scc_map(x_band[scc_slices], y_band[scc_slices])
        scc += _sum_pixels(scc_map, intersect_masks(valid_windows, has_texture))

    x, y, valid = x[interior], y[interior], None if valid is None else valid[interior]
    has_angle = (x.abs().amax(1, True) > 0) & (y.abs().amax(1, True) > 0)
    angle = _sum_pixels(compute_spectral_angle(x, y)[:, None], intersect_masks(valid, has_angle))
    moments = metrics.compute_block_moments([y, x], valid)
    sums = _sum_errors(x, y, valid) | _sum_blocks(moments, q2n=metrics.compute_q2n(moments))
    return sums | {"ssim": ssim, "scc": scc, "angle": angle}
