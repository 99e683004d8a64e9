"""The two-band quality layer of a tile: expected relative error and `QualityFlag` bits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..image.box import Box
from ..image.tensors import download_tensor, may_contain_true, upload_tensor
from ..model.cells import CELL_SIZE
from ..results import QualityFlag
from ..sensor.filters import apply_gaussian_blur, apply_highpass
from ..sensor.resampler import crop_resampler, get_full_ms_box
from .band_classification import SHARPENED
from .blending import TileConfidence, compute_subpixel_variance
from .methods import Tile
from .plan import FusionPlan

# The error variance of a sharpened band per unit of residual detail energy and of injected PAN
# detail energy, fitted on reduced WorldView-3 scenes. For an interpolated band both factors are 1.
RESIDUAL_ERROR_FACTOR, INJECTED_ERROR_FACTOR = 1.4, 0.4
ERROR_SIGMA_MS_PIXELS = 1.0
SATURATION_VALUES = [2**bits - 1 for bits in (8, 10, 11, 12, 14, 15, 16)]
MAX_OVERSHOOT = 1.2  # of interpolated values next to saturated pixels


def create_empty_layer(box: Box) -> NDArray[np.float32]:
    layer = np.full((2, *box.shape), QualityFlag.MASKED, np.float32)
    layer[0] = np.nan
    return layer


def _compute_expected_error(
    tile: Tile, ms_weight: Tensor, plan: FusionPlan, method_error: Tensor | None
) -> Tensor:
    """Return the RMS relative error over the output bands; `method_error` overrides the model."""
    inputs, modes, means = tile.inputs, plan.statistics.modes, plan.statistics.band_means
    selected = torch.zeros_like(means)
    selected[plan.bands] = 1
    weights = torch.where(means > 0, selected / selected.sum().clamp_min(1) / means**2, 0)
    sharpened = weights * torch.tensor([mode is SHARPENED for mode in modes]).view(-1, 1, 1)
    weights, sharpened = (upload_tensor(x, plan.device) for x in (weights, sharpened))

    def compute_energy(image: Tensor, band_weights: Tensor) -> Tensor:
        return (apply_highpass(image, 1.0, tile.ms_valid).square() * band_weights).sum(1, True)

    injected = compute_subpixel_variance(inputs, get_full_ms_box(inputs.resampler))
    injected *= (inputs.basis.injection_gain**2 * weights).sum()
    variance = ms_weight * (compute_energy(inputs.ms, sharpened) + injected)
    variance += compute_energy(inputs.ms, weights - sharpened)
    if method_error is None:
        residual = RESIDUAL_ERROR_FACTOR * compute_energy(inputs.residual, sharpened)
        variance += (1 - ms_weight) * (residual + INJECTED_ERROR_FACTOR * injected)
    upsample = crop_resampler(inputs.resampler, tile.inner_box).upsample
    variance = upsample(apply_gaussian_blur(variance, ERROR_SIGMA_MS_PIXELS).sqrt()).square()
    if method_error is not None:
        per_cell = (method_error.square() * sharpened).sum(1, True)
        per_pixel = per_cell.repeat_interleave(CELL_SIZE, 2).repeat_interleave(CELL_SIZE, 3)
        variance += per_pixel[..., *tile.inner_box.slices] * (1 - upsample(ms_weight).clamp(0, 1))
    return variance[0, 0].sqrt()


def _find_saturated_pixels(values: Tensor, scene_maximum: float) -> Tensor:
    """Return where `values` equal a sensor's full-scale value that the scene does not exceed."""
    saturated = torch.zeros_like(values, dtype=torch.bool)
    tile_maximum = float(values.max()) if values.is_cpu else torch.inf
    for value in SATURATION_VALUES:
        if scene_maximum / MAX_OVERSHOOT <= value <= tile_maximum:
            saturated |= values == value
    return saturated


def compute_quality_layer(
    tile: Tile,
    confidence: TileConfidence,
    plan: FusionPlan,
    method_error: Tensor | None,
    clipped: Tensor,
    unmasked: Tensor | None,
) -> NDArray[np.float32]:
    """Return the layer over the tile, which the masks `clipped` and `unmasked` also cover."""
    host, statistics = tile.host, plan.statistics
    pan = upload_tensor(host.pan[0], plan.device)[..., *tile.inner_box.slices].float()
    saturated = _find_saturated_pixels(pan, statistics.pan_maximum)
    ms_saturated = _find_saturated_pixels(tile.raw_ms, statistics.ms_maximum)
    if may_contain_true(ms_saturated) and (bands := statistics.get_bands(SHARPENED)):
        saturated |= tile.sample_nearest(ms_saturated, bands).any(0)
    resampler = crop_resampler(tile.inputs.resampler, tile.inner_box)
    unmatched = resampler.upsample(confidence.maps.unmatched.float()) > 0.5
    flags = clipped.to(torch.uint8).mul_(QualityFlag.CLIPPED.value)
    flags.add_(unmatched[0, 0], alpha=QualityFlag.UNMATCHED.value)
    flags.add_(saturated[0, 0], alpha=QualityFlag.SATURATED.value)
    if tile.motion_gate is not None:
        moving = resampler.upsample_gaussian(tile.motion_gate, 1) > 0.1
        flags.add_(moving[0, 0], alpha=QualityFlag.MOVING.value)
    error = _compute_expected_error(tile, confidence.ms_weight.mean(1, True), plan, method_error)
    layer = download_tensor(torch.stack([error, flags]))
    if unmasked is not None:
        layer[1] += QualityFlag.MASKED.value * ~unmasked.numpy()
    if host.valid is None:
        return layer
    return np.where(host.valid.numpy(), layer, create_empty_layer(host.box))
