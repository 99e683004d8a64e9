"""The network's input, and the conditioning features computed from it.

Stored weights depend on every constant here: changing one requires a new weights format version.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.tensors import upload_tensor
from ..sensor.filters import apply_gaussian_blur, apply_highpass, fill_holes
from ..sensor.geometry import WindowGeometry
from ..sensor.resampler import GridResampler
from .basis import COMPONENT_COUNT, SpectralBasis, mix_bands
from .cells import CELL_PIXELS, CELL_SIZE, to_cells

MS_FILL_SIGMAS, PAN_FILL_SIGMAS = (0.7, 2.0), (1.0, 4.0)  # in MS and in PAN pixels
SUBCELL_SIZE = CELL_SIZE // 2  # MS features use this pixel size, which is lossless down to ratio 2
SUBCELL_COUNT = 4
PAN_FEATURE_COUNT = CELL_PIXELS + SUBCELL_COUNT + 3
MS_FEATURE_COUNT = COMPONENT_COUNT * (SUBCELL_COUNT + 3)
SCENE_FEATURE_COUNT = COMPONENT_COUNT + 3
LOG_SCALE_OFFSET = 1.5  # centers the log component scales on zero
ENERGY_FLOOR = 0.01  # relative to the scene's detail energy; weaker detail is not normalized


class NetworkInput(NamedTuple):
    """A registered pair with nodata filled, and with the MS on the regular grid of `resampler`."""

    pan: Tensor  # normalized by `basis`
    pan_low: Tensor  # `pan` degraded to the MS grid
    residual: Tensor  # see `SpectralBasis.compute_residual`
    ms: Tensor  # in its original units
    resampler: GridResampler
    basis: SpectralBasis


class Conditioning(NamedTuple):
    """Per-cell features. High-pass details are divided by `contrast`."""

    pan_features: Tensor
    ms_features: Tensor
    scene_features: Tensor  # (batch, features): blur in x and y, log component scales, log ratio
    pan_detail: Tensor
    chromaticity: Tensor  # change of each component per unit brightness if only illumination varies
    slope: Tensor  # local regression slope of each component on the PAN, at the MS resolution
    coherence: Tensor  # squared local correlation of each color component with the PAN
    gradient_x: Tensor  # of each component; a PAN edge can steepen it
    gradient_y: Tensor
    contrast: Tensor
    texture: Tensor  # 0 where both images are flat, near 1 elsewhere

    def crop_cells(self, cells: Box) -> "Conditioning":
        return Conditioning(*(x[..., *cells.slices] if x.ndim == 4 else x for x in self))


def prepare_network_input(
    pan: Tensor,
    ms: Tensor,
    geometry: WindowGeometry,
    basis: SpectralBasis,
    pan_valid: Tensor | None = None,
    ms_valid: Tensor | None = None,
) -> NetworkInput:
    def fill_and_resample(image: Tensor) -> Tensor:
        filled = image if ms_valid is None else fill_holes(image, ms_valid, MS_FILL_SIGMAS)
        return geometry.resample_to_grid(filled)

    resampler, pan = geometry.resampler, basis.normalize_pan(pan)
    if pan_valid is not None:
        # The MS may have data where the PAN has none, so fill relative to the MS intensity.
        intensity = mix_bands(basis.analysis[:, :1], fill_and_resample(ms - basis.ms_mean))
        intensity = resampler.upsample(intensity * basis.scales[0, 0])
        pan = intensity + fill_holes(pan - intensity, pan_valid, PAN_FILL_SIGMAS)
    pan_low, pan_at_samples = geometry.degrade_to_both_grids(pan)
    # Filling and resampling only the small residual keeps MS aliasing out of both operations.
    residual = fill_and_resample(basis.compute_residual(ms, pan_at_samples))
    ms = residual.addcmul(basis.injection_gain, pan_low).add_(basis.ms_mean)
    return NetworkInput(pan, pan_low, residual, ms, resampler, basis)


def apply_soft_clip(values: Tensor) -> Tensor:
    """Saturate `values` smoothly at ±3."""
    return values.new_ones(()).addcmul(values, values, value=1 / 9).rsqrt_().mul_(values)


def compute_conditioning(inputs: NetworkInput) -> Conditioning:
    resampler, basis = inputs.resampler, inputs.basis
    low = torch.cat([inputs.pan_low, mix_bands(basis.analysis, inputs.residual)], 1)
    highpass = apply_highpass(low)
    pan_detail = to_cells(inputs.pan - resampler.upsample_deconvolved(inputs.pan_low))
    details = to_cells(resampler.upsample_deconvolved(highpass, SUBCELL_SIZE), SUBCELL_SIZE)
    energy = pan_detail.square().mean(1, True) + details.square().mean(1, True)
    energy = 0.5 * apply_gaussian_blur(energy, 1.0)
    contrast = (energy + ENERGY_FLOOR).sqrt()
    pan_detail, details = pan_detail.div_(contrast), details.div_(contrast)
    pan_low_detail, ms_detail = details[:, :SUBCELL_COUNT], details[:, SUBCELL_COUNT:]
    subcells = ms_detail.unflatten(1, (COMPONENT_COUNT, SUBCELL_COUNT))
    top_left, top_right, bottom_left, bottom_right = subcells.unbind(2)
    covariance = (subcells * pan_low_detail[:, None]).mean(2)

    # Brightness and chromaticity are relative to the dark-object level. The small constants keep
    # the quotients bounded in shadows and in flat areas.
    cell_values, dark_to_mean = resampler.upsample(low, CELL_SIZE), basis.pan_dark.abs()
    brightness = (cell_values[:, :1] - basis.pan_dark).clamp_min(0) + 0.15 * dark_to_mean + 0.1
    dark = mix_bands(basis.analysis, basis.compute_residual(basis.ms_dark, basis.pan_dark))
    chromaticity = apply_soft_clip((cell_values[:, 1:] - dark) / brightness)
    power, products = apply_gaussian_blur(highpass * highpass[:, :1], 1.0).tensor_split([1], 1)
    slope = products / (power + 0.3 * apply_gaussian_blur(power, 3.0) + 0.02)
    color_power = apply_gaussian_blur(highpass[:, 2:].square(), 1.0)
    coherence = products[:, 1:].square().div_(color_power.mul_(power).add_(1e-6))
    regression = resampler.upsample(torch.cat([slope, coherence], 1), CELL_SIZE)
    slope, coherence = regression.split(COMPONENT_COUNT, 1)
    slope = apply_soft_clip(slope)
    log_brightness = (brightness / (dark_to_mean + 0.1)).log()
    scalar_features = contrast.log(), log_brightness, contrast / (brightness + contrast)

    blur = upload_tensor(6 * (resampler.blur[:, 0].float() - 0.5), contrast.device)
    blur_and_scales = torch.cat(
        [blur.expand(len(basis.scales), -1), basis.scales.log() + LOG_SCALE_OFFSET], 1
    )
    log_ratio = math.log2(math.prod(resampler.ratio) / CELL_PIXELS)
    return Conditioning(
        pan_features=torch.cat([pan_detail, pan_low_detail, *scalar_features], 1),
        ms_features=torch.cat([ms_detail, chromaticity, slope, covariance], 1),
        scene_features=F.pad(blur_and_scales, (0, 1), value=log_ratio),
        pan_detail=pan_detail,
        chromaticity=chromaticity,
        slope=slope,
        coherence=coherence,
        gradient_x=top_right + bottom_right - top_left - bottom_left,
        gradient_y=bottom_left + bottom_right - top_left - top_right,
        contrast=contrast,
        texture=energy.sqrt() / contrast,
    )
