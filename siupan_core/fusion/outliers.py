"""Extreme local outliers of the MS, which bypass the network.

The network mixes all bands through the scene's spectral basis. Lava or a fire in one infrared band
would leak into the others, and a glint that only the MS has would be spread into a ring.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..image.box import Box
from ..model.basis import mix_bands
from ..model.conditioning import NetworkInput
from ..sensor.filters import apply_highpass, compute_local_maximum, dilate_mask, subtract_background
from ..sensor.kernels import DECONVOLUTION_RADIUS, GAUSSIAN_RADIUS_SIGMAS, POLYNOMIAL_TAPS
from ..sensor.resampler import iterate_patches, iterate_upsampling_patches
from .confidence import WIDE_RADIUS, ConfidenceEstimator, apply_parabolic_filter
from .methods import Tile

# Contrasts in units of a band's detail RMS, and of the brightness residual's. Half of either value
# also catches cloud edges, and raises the error of a cloudy Landsat training scene by 2 to 3%.
HOT_SPOT_CONTRAST, GLINT_CONTRAST = 16, 24
# An object that the PAN shows is no outlier, so the limits grow with the PAN's local contrast
# beyond this multiple of its detail RMS. Otherwise roofs would bypass the network in rural scenes.
MAX_PAN_CONTRAST = 6
OUTLIER_RADIUS_MS_PIXELS = 2


class Outliers(NamedTuple):
    """Parts of the MS, on its regular grid."""

    hot_spots: Tensor  # extreme in their own band
    glints: Tensor  # far brighter than the PAN


def find_dense_mismatch(gate: Tensor, tile: Tile, estimator: ConfidenceEstimator) -> Tensor | None:
    """Return 1 where `gate` is dense and the images are uncorrelated, as under drifting cloud.

    Correcting the MS there would make any two images agree, and hide them from the verification.
    A boat on calm water is uncorrelated too, but concentrates the PAN's detail in a few pixels.
    """
    density = apply_parabolic_filter(gate, WIDE_RADIUS)
    if density.amax() <= 0.2:  # on a GPU, this synchronization costs less than the test below
        return None
    _, pan_low, _, ms, _, basis = tile.inputs
    maps = estimator.compute_maps(basis.denormalize_pan(pan_low), ms, tile.ms_valid)
    energy = (maps.pan_detail / basis.pan_scale).square()
    mean, mean_square = apply_parabolic_filter(torch.cat([energy, energy**2], 1), WIDE_RADIUS)[0]
    # The effective fraction of the window with detail: 1/3 for noise, under 0.1 for one object.
    is_spread = ((mean**2 / (mean_square + 1e-12) - 0.1) / 0.05).clamp_(0, 1)
    is_dense = (10 * density - 2).clamp_(0, 1)
    mismatch = is_dense * is_spread * (1 - maps.confidence)
    return compute_local_maximum(mismatch, 2 * OUTLIER_RADIUS_MS_PIXELS)


def remove_outliers(tile: Tile, estimator: ConfidenceEstimator) -> Outliers | None:
    """Subtract the outliers from the MS and the residual in place, and return them, if any."""
    inputs, basis, radius = tile.inputs, tile.inputs.basis, OUTLIER_RADIUS_MS_PIXELS
    scale = torch.where(basis.is_sharpened, HOT_SPOT_CONTRAST * basis.ms_scale, torch.inf)
    glint_weights = basis.analysis[:, :1] / GLINT_CONTRAST
    hot_spot_score = (inputs.residual / scale).amax(1, True)
    score = hot_spot_score.maximum(mix_bands(glint_weights, inputs.residual))
    # The high-pass filter keeps about half of a small object's contrast.
    score, pan = (2 * apply_highpass(torch.cat([score, inputs.pan_low], 1))).split(1, 1)
    limit = compute_local_maximum(pan.abs_(), radius).div_(MAX_PAN_CONTRAST).clamp_min_(1)
    if not (is_outlier := score > limit).any():
        return None
    gate = dilate_mask(is_outlier, radius).float()
    mismatch = find_dense_mismatch(gate, tile, estimator)
    hot_spots, glints = inputs.residual.new_zeros(2, *inputs.residual.shape)
    for patch in iterate_patches(gate > 0):
        # The margin reaches through the peaks of both kinds, and their background.
        context = tile.expand_ms_box(patch, math.ceil((4 + GAUSSIAN_RADIUS_SIGMAS) * radius) + 1)
        crop, inner = (..., *context.slices), (..., *patch.relative_to(context).slices)
        contrast = subtract_background(inputs.residual[crop], radius, gate[crop])
        contrast *= gate[crop] * basis.is_sharpened
        hot = contrast * _compute_excess_fraction(contrast / scale / limit[crop])
        contrast -= hot
        contrast *= _compute_excess_fraction(mix_bands(glint_weights, contrast) / limit[crop])
        hot_spots[..., *patch.slices], glints[..., *patch.slices] = hot[inner], contrast[inner]
    if mismatch is not None:
        glints *= 1 - mismatch
    for image in (inputs.residual, inputs.ms):
        image.sub_(hot_spots).sub_(glints)
    return Outliers(hot_spots, glints)


def _compute_excess_fraction(score: Tensor) -> Tensor:
    """Return a fraction for each whole object: 0 if its peak `score` is below 1, and up to 1."""
    return 1 - compute_local_maximum(score, 2 * OUTLIER_RADIUS_MS_PIXELS).clamp_min_(1) ** -2


def restore_outliers(fused: Tensor, box: Box, inputs: NetworkInput, outliers: Outliers) -> Tensor:
    """Add the outliers to `fused`, which covers `box`, and to the MS; return their MS mask."""
    total, radius = (
        outliers.hot_spots + outliers.glints,
        DECONVOLUTION_RADIUS + POLYNOMIAL_TAPS // 2,
    )
    mask = total.abs().amax(1, True) > 0
    for patch, ms_box, resampler in iterate_upsampling_patches(inputs.resampler, mask, radius, box):
        hot_spots, glints = (image[..., *ms_box.slices] for image in outliers)
        target = fused[..., *patch.slices]
        target += resampler.upsample_deconvolved(hot_spots)
        target += resampler.upsample(glints).clamp_min_(0)  # without the dark side lobes
    inputs.ms.add_(total)
    return mask
