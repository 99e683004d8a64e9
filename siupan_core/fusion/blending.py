"""Blend each fused tile with the upsampled MS, weighted by the local PAN/MS correlation."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..image.box import Box
from ..image.tensors import may_contain_true
from ..model.conditioning import MS_FILL_SIGMAS, NetworkInput
from ..sensor.filters import compute_local_maximum, fill_holes
from ..sensor.kernels import POLYNOMIAL_TAPS
from ..sensor.resampler import (
    crop_resampler,
    find_ms_box,
    find_pan_box,
    iterate_patches,
    iterate_upsampling_patches,
    restrict_mask,
)
from .band_classification import INTERPOLATED, RESTORED
from .confidence import (
    FLAT_TEXTURE,
    NARROW_RADIUS,
    SUPPORT_RADIUS,
    ConfidenceEstimator,
    CorrelationMaps,
)
from .methods import Estimate, Tile
from .plan import FusionPlan

INTERPOLATION_RADIUS, PSF_RADIUS = POLYNOMIAL_TAPS // 2, 3  # MS pixels


class TileConfidence(NamedTuple):
    """The PAN/MS agreement of a tile, on its MS grid."""

    maps: CorrelationMaps
    ms_weight: Tensor  # of the upsampled MS in the blend, from 0 to 1; shared or per band


def compute_subpixel_variance(inputs: NetworkInput, ms_box: Box) -> Tensor:
    """Return the variance of the normalized PAN within each MS pixel of `ms_box`."""
    pan_box = find_pan_box(inputs.resampler, ms_box.add_margin(PSF_RADIUS))
    resampler = crop_resampler(inputs.resampler, pan_box, ms_box)
    mean_square = resampler.degrade(inputs.pan[..., *pan_box.slices] ** 2)
    return (mean_square - inputs.pan_low[..., *ms_box.slices] ** 2).clamp_min_(0)


def _weigh_subpixel_texture(
    ms_weight: Tensor, tile: Tile, maps: CorrelationMaps, estimator: ConfidenceEstimator
) -> Tensor:
    """Keep texture that the MS cannot resolve, such as crop rows, although it cannot correlate."""
    inputs, fine_texture = tile.inputs, torch.zeros_like(ms_weight)
    is_flat = restrict_mask(maps.texture < 2 * FLAT_TEXTURE, tile.ms_valid, None)
    relative_variance = (inputs.basis.pan_scale * estimator.energy**-0.5) ** 2
    for patch in iterate_patches(is_flat):
        padded = tile.expand_ms_box(patch, NARROW_RADIUS)
        variance = compute_subpixel_variance(inputs, padded).mul_(relative_variance)
        score = estimator.score_subpixel_texture(maps.texture[..., *padded.slices], variance)
        fine_texture[..., *patch.slices] = score[..., *patch.relative_to(padded).slices]
    if not may_contain_true(has_texture := fine_texture.mul_(is_flat) > 0):
        return ms_weight
    ms_weight = ms_weight.clamp_(max=1 - fine_texture).expand_as(inputs.ms).clone()
    for patch in iterate_patches(has_texture, PSF_RADIUS):
        padded = tile.expand_ms_box(patch, SUPPORT_RADIUS + PSF_RADIUS)
        crop = ..., *padded.slices
        unknown = estimator.score_unknown_polarity(maps.pan_detail[crop], inputs.ms[crop])
        # The dilation reaches toward a field's border, where the correlation window is not flat.
        unknown = compute_local_maximum(unknown.mul_(fine_texture[crop]), PSF_RADIUS)
        ms_weight[..., *patch.slices].clamp_(min=unknown[..., *patch.relative_to(padded).slices])
    return ms_weight


def compute_tile_confidence(tile: Tile, plan: FusionPlan) -> TileConfidence:
    inputs, basis, estimator = tile.inputs, tile.inputs.basis, plan.statistics.confidence_estimator
    pan_low = basis.denormalize_pan(inputs.pan_low)
    ms_box = tile.expand_ms_box(find_ms_box(inputs.resampler, tile.inner_box), INTERPOLATION_RADIUS)
    maps = estimator.compute_maps(pan_low, inputs.ms, tile.ms_valid)
    uncertain = restrict_mask(maps.confidence < 1, tile.ms_valid, ms_box)
    ms_weight = (1 - maps.confidence).mul_(uncertain)

    ms_weight = _weigh_subpixel_texture(ms_weight, tile, maps, estimator)
    if tile.ms_valid is not None and may_contain_true(uncertain):
        ms_weight = fill_holes(ms_weight, tile.ms_valid, MS_FILL_SIGMAS)
    return TileConfidence(maps, ms_weight)


def _blend_with_upsampled_ms(fused: Tensor, tile: Tile, ms_weight: Tensor, box: Box) -> None:
    inputs, mask = tile.inputs, ms_weight.amax(1, True) > 0
    patches = iterate_upsampling_patches(inputs.resampler, mask, INTERPOLATION_RADIUS, box)
    for patch, ms_box, resampler in patches:
        weight = resampler.upsample(ms_weight[..., *ms_box.slices]).clamp_(0, 1)
        fused[..., *patch.slices].lerp_(resampler.upsample(inputs.ms[..., *ms_box.slices]), weight)


def fuse_and_blend(
    tile: Tile, ms_weight: Tensor, plan: FusionPlan, box: Box, with_error: bool
) -> Estimate:
    """Fuse `box` of the tile's context, and interpolate the bands that are not sharpened."""
    ms, resampler = tile.inputs.ms, crop_resampler(tile.inputs.resampler, box)
    ms_box = tile.expand_ms_box(find_ms_box(tile.inputs.resampler, box), INTERPOLATION_RADIUS)
    if not may_contain_true(ms_weight[..., *ms_box.slices] < 1):  # as on open sea: skip the network
        estimate = Estimate(resampler.upsample(ms))
    else:
        estimate = plan.method(tile, box, with_error)
        _blend_with_upsampled_ms(estimate.bands, tile, ms_weight, box)
    if bands := plan.statistics.get_bands(RESTORED):
        estimate.bands[:, bands] = resampler.upsample_deconvolved(ms[:, bands])
    if bands := plan.statistics.get_bands(INTERPOLATED):
        estimate.bands[:, bands] = resampler.upsample(ms[:, bands])
    return estimate
