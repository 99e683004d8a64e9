"""Sharpening with several guide bands, such as a drone's RGB or Sentinel-2's four 10 m bands.

The mean of the guides is the PAN. The MS residual that it leaves is regressed on the detail of all
guides, globally and then in a window around each pixel. The base method sharpens the residual of
the global regression, and its result is averaged with that of the local regression.

The constants were tuned on Landsat, WorldView-3, Sentinel-2 and aerial images, reduced 2 to 6
times, with and without noise, JPEG compression and misregistration.
"""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Image
from ..image.tensors import gather_valid_pixels, upload_tensor
from ..image.tiling import distribute_windows
from ..image.wrappers import apply_exclusion_mask
from ..model.basis import mix_bands
from ..model.cells import CELL_SIZE
from ..model.conditioning import MS_FILL_SIGMAS, PAN_FILL_SIGMAS
from ..model.network import INPUT_ALIGNMENT
from ..model.reconstruction import ATTENUATION_SIGMA_MS_PIXELS, compute_lower_bound
from ..registration.windows import find_overlap
from ..runtime.thread_pool import limit_torch_threads
from ..sensor.filters import apply_highpass, fill_holes
from ..sensor.regression import compute_moments
from ..sensor.resampler import GridResampler, crop_resampler, find_ms_box
from .methods import (
    Estimate,
    FusionMethod,
    MaskedTensor,
    Tile,
    prepare_tile,
    read_tile,
    upload_masked,
)
from .plan import FusionPlan

WINDOWS_PER_AXIS, WINDOW_SIZE_MS_PIXELS = 4, 64  # the samples for the global regression
DETAIL_SIGMA_MS_PIXELS = 0.6  # the finest MS detail best resembles the detail to inject
GLOBAL_RIDGE, LOCAL_RIDGE = 0.02, 0.1  # relative to the variance of a guide's detail
LOCAL_SIGMA_MS_PIXELS = 1.5
MAX_NODE_SPACING_MS_PIXELS = 3  # of the local regression; 4 adds up to 0.2% to the error
BACK_PROJECTION_RADIUS_MS_PIXELS = 9  # with 7, the tiling changes 16-bit values by a count
LOCAL_NOISE_VARIANCE = 0.1  # relative to the scene's detail variance
MAX_LOCAL_COMPONENTS = 4  # the cost of the local regression is cubic in this
# The unexplained variance fraction of the best-explained band is attributed to spectral mismatch
# up to the first value, to noise and misregistration up to the second, and above that to
# wavelengths that no guide covers.
NOISE_START, NOISE_END = 0.04, 0.12

logger = logging.getLogger(__name__)


class GuideRegression(NamedTuple):
    """The global regression of the MS residual's detail on the guides' detail."""

    mean: Tensor  # (guides, 1, 1)
    gains: Tensor  # (1, bands, guides)
    components: Tensor  # (1, n, guides): the leading principal axes of the standardized guides
    noise_fraction: Tensor  # (bands, 1, 1): of the finest detail that the regression leaves


def _prepare_guides(tile: Tile, mean: Tensor | float) -> MaskedTensor:
    """Return the guides minus `mean` with nodata filled, and the MS pixels valid in both images."""
    values, valid = upload_masked(tile.host.guides or tile.host.pan, tile.raw_ms.device)
    values -= mean
    if valid is None:
        return values, tile.ms_valid
    covered = tile.inputs.resampler.degrade(valid.float()) > 0.99
    return fill_holes(values, valid, PAN_FILL_SIGMAS), intersect_masks(tile.ms_valid, covered)


def _compute_window_moments(tile: Tile) -> dict[str, Tensor] | None:
    """Return the guides' mean and sums of detail products, or None if no pixel is valid."""
    inputs, resampler = tile.inputs, tile.inputs.resampler
    values, valid = _prepare_guides(tile, 0)
    low = resampler.degrade(values)
    valid = torch.ones_like(low[:, :1], dtype=torch.bool) if valid is None else valid
    if not valid.any():
        return None
    mean = gather_valid_pixels(low, valid).mean(1).view(-1, 1, 1)
    low_detail, residual, pan_detail = (
        apply_highpass(image, DETAIL_SIGMA_MS_PIXELS, valid)
        for image in (low - mean, inputs.residual, inputs.pan_low)
    )
    high_detail = values - mean - resampler.upsample_deconvolved(low - mean)
    ms_detail = residual + inputs.basis.injection_gain * pan_detail
    high_valid = resampler.upsample(valid.float()) > 0.99
    return {
        "mean": mean,
        "count": valid.sum(),
        "low": compute_moments(low_detail, low_detail, valid),
        "high": compute_moments(high_detail, high_detail, high_valid),
        "cross": compute_moments(low_detail, residual, valid),
        "power": torch.cat([ms_detail, residual]).double().square().sum((2, 3)),
    }


def _fit_regression(windows: list[dict[str, Tensor]]) -> GuideRegression:
    moments = {name: torch.stack([window[name] for window in windows]) for name in windows[0]}
    # Weight the windows so that none, such as a cloudy one, contributes twice the median's energy.
    energy = moments["low"].diagonal(0, 1, 2).sum(1) / moments["count"]
    weights = 1 / (energy + energy.median() + 1e-30)
    weights /= weights @ moments["count"].double()
    low, high, cross, (ms_power, residual_power) = (
        (weights[:, None, None] * moments[name]).sum(0)
        for name in ("low", "high", "cross", "power")
    )
    variance = low.diagonal()
    scale = torch.where(variance > 1e-9 * variance.max(), variance.rsqrt(), 0)  # 0 if constant
    eigenvalues, axes = torch.linalg.eigh(scale[:, None] * low * scale)
    axes = scale[:, None] * axes

    # A direction with a higher ratio of high- to low-resolution detail than the first principal
    # axis contains noise or misregistration between the guides. A Wiener filter attenuates it.
    whitening = axes * (eigenvalues + GLOBAL_RIDGE).rsqrt()
    ratios, directions = torch.linalg.eigh(whitening.T @ high @ whitening)
    expected = axes[:, -1] @ high @ axes[:, -1] / (eigenvalues[-1] + 1e-30)
    directions = whitening @ directions
    gains = (directions * (expected / ratios.clamp_min(expected + 1e-30))) @ directions.T @ cross

    residual_power = residual_power - (gains * (2 * cross - low @ gains)).sum(0)
    unexplained = torch.where(ms_power > 0, residual_power / ms_power, 1)
    logger.debug("Unexplained detail variance per band: %s", unexplained.numpy().round(3))
    noise = unexplained.min().clamp(NOISE_START, NOISE_END) - NOISE_START
    noise_fraction = (noise / unexplained.clamp_min(NOISE_START)).view(-1, 1, 1)
    mean, components = moments["mean"].median(0).values, axes[:, -MAX_LOCAL_COMPONENTS:].T
    fields = mean, gains.T[None], components[None], noise_fraction
    return GuideRegression(*(field.float() for field in fields))


def _create_node_resamplers(resampler: GridResampler, box: Box) -> tuple[GridResampler, ...]:
    """Return the resamplers that have the local regression's nodes as their coarse grid.

    The fine grid is the MS for the first, whose PSF is the regression's window, and `box` for the
    second. The node spacing divides the alignment of tiles, so the nodes are fixed to the scene.
    """
    ratio = torch.tensor(resampler.ratio, dtype=torch.float64)
    spacing = min(2 ** int(math.log2(MAX_NODE_SPACING_MS_PIXELS * ratio.min())), INPUT_ALIGNMENT)
    shape = resampler.pan_shape[0] // spacing, resampler.pan_shape[1] // spacing
    node_ratio = spacing / resampler.ratio[0], spacing / resampler.ratio[1]
    blur = (LOCAL_SIGMA_MS_PIXELS * ratio / spacing)[None, None]
    from_ms = GridResampler(resampler.ms_shape, shape, node_ratio, -resampler.corner / ratio, blur)
    corner = -ratio.new_tensor([[[box.left, box.top]]])
    return from_ms, GridResampler(box.shape, shape, (spacing, spacing), corner, blur)


def _fit_local_gains(
    guides: Tensor, residual: Tensor, valid: Tensor | None, nodes: GridResampler
) -> Tensor:
    """Return (guides, bands, rows, columns): a ridge regression of details around each node."""
    count = guides.shape[1]
    details = apply_highpass(torch.cat([guides, residual], 1), DETAIL_SIGMA_MS_PIXELS, valid)
    system = torch.cat([nodes.degrade(detail * details) for detail in details[0, :count]])
    diagonal = system[:, :count].diagonal()
    diagonal += LOCAL_RIDGE * (diagonal.mean(-1, True) + LOCAL_NOISE_VARIANCE)
    # Gauss-Jordan elimination of [A | b] at every node. A is positive definite: no pivoting.
    for i in range(count):
        row = system[i, 1:] / system[i, 0]
        system = system[:, 1:].addcmul(system[:, :1], row, value=-1)
        system[i] = row
    return system


class MultibandMethod:
    """Wraps a fusion method so that it uses every guide band. The error estimate is the base's."""

    def __init__(self, base: FusionMethod, regression: GuideRegression) -> None:
        self.base, self.regression = base, regression
        self.receptive_radius = base.receptive_radius  # the regressions fit in the filters' halo
        _, band_count, guide_count = regression.gains.shape
        self.extra_channels = base.extra_channels + 2 * (guide_count + band_count)

    def __call__(self, tile: Tile, box: Box, with_error: bool) -> Estimate:
        inputs, device = tile.inputs, tile.raw_ms.device
        mean, gains, components, noise_fraction = (
            upload_tensor(x, device) for x in self.regression
        )
        basis, resampler, full_box = inputs.basis, inputs.resampler, tile.full_box
        guides, valid = _prepare_guides(tile, mean)
        low = resampler.degrade(guides)
        residual = inputs.residual - mix_bands(gains, low)
        if tile.ms_valid is not None:
            residual = fill_holes(residual, tile.ms_valid, MS_FILL_SIGMAS)
        base_inputs = inputs._replace(
            residual=residual, ms=inputs.ms + (residual - inputs.residual)
        )
        margin = math.ceil(BACK_PROJECTION_RADIUS_MS_PIXELS * max(resampler.ratio))
        pan_box = box.add_margin(margin).intersection(full_box)
        estimate = self.base(tile._replace(inputs=base_inputs), pan_box, with_error)

        # The sum of the base's estimate and the local regression's detail, in place.
        total, low = estimate.bands, mix_bands(components, low)
        high_detail = mix_bands(components, guides)[..., *pan_box.slices]
        high_detail -= crop_resampler(resampler, pan_box).upsample_deconvolved(low)
        ms_nodes, pan_nodes = _create_node_resamplers(resampler, pan_box)
        for index, local_gains in enumerate(_fit_local_gains(low, residual, valid, ms_nodes)):
            total.addcmul_(pan_nodes.upsample(local_gains[None]), high_detail[:, index])
        ms_box, inner_box = find_ms_box(resampler, pan_box), box.relative_to(pan_box)
        resampler, ms_crop = crop_resampler(resampler, pan_box, ms_box), (..., *ms_box.slices)
        # The average of both estimates has half of `total`, and lacks half of the PAN's term.
        pan_term = (inputs.ms - inputs.residual)[ms_crop]
        correction = residual[ms_crop].sub(resampler.degrade(total).sub_(pan_term), alpha=0.5)
        correction -= noise_fraction * apply_highpass(correction, ATTENUATION_SIGMA_MS_PIXELS)
        correction.add_(basis.ms_mean, alpha=0.5)
        fused = crop_resampler(resampler, inner_box).upsample_deconvolved(correction)
        fused.add_(total[..., *inner_box.slices], alpha=0.5)
        fused.addcmul_(basis.injection_gain, inputs.pan[..., *box.slices], value=0.5)
        fused.flatten(2).baddbmm_(gains, guides[..., *box.slices].flatten(2))
        cell_box = box.align_to_grid(CELL_SIZE)
        inputs = inputs._replace(resampler=crop_resampler(inputs.resampler, cell_box))
        lower_bound = F.interpolate(compute_lower_bound(inputs), scale_factor=float(CELL_SIZE))
        fused.clamp_min_(lower_bound[..., *box.relative_to(cell_box).slices])
        return estimate._replace(bands=fused)


def add_guides(plan: FusionPlan, guides: Image) -> FusionPlan:
    """Return `plan` with a method that uses every band of `guides`, whose mean is the PAN."""
    if guides.band_count == 1:
        return plan
    pair = apply_exclusion_mask(replace(plan.pair, pan=guides))
    geometry, size = plan.registration.geometry, round(WINDOW_SIZE_MS_PIXELS * pair.placement.ratio)
    overlap = geometry.to_pan_box(find_overlap(pair, geometry)).intersection(guides.box)
    boxes = distribute_windows(overlap, WINDOWS_PER_AXIS, size)
    with limit_torch_threads(1):
        hosts = filter(None, (read_tile(plan.pair, geometry, box, 0, pair.pan) for box in boxes))
        tiles = (prepare_tile(host, plan.basis, torch.device("cpu")) for host in hosts)
        if not (windows := list(filter(None, map(_compute_window_moments, tiles)))):
            return plan
        regression = _fit_regression(windows)
    return replace(plan, method=MultibandMethod(plan.method, regression), guides=guides)
