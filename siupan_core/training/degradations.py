"""Simulation of an MS product from a target image, with artifacts of realistic magnitude.

In real products, 3 to 15% of the MS's brightness detail is absent from the PAN. Blur and noise
explain less than 2%; the rest comes from aliasing, resampling and parallax.

Random tensors are created on the default device.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ..registration.refinement import BLUR_LIMITS
from ..sensor.filters import apply_gaussian_blur, apply_highpass
from ..sensor.geometry import WindowGeometry
from ..sensor.kernels import build_gaussian_matrix
from ..sensor.regression import solve_ridge
from ..sensor.resampler import GridResampler
from .datasets import PATCHES_PER_SENSOR, group_by_sensor, repeat_per_patch

ARTIFACT_PROBABILITY = 0.6  # per simulated sensor


@dataclass(frozen=True)
class ParameterSampler:
    """Samples tensors (patches, *shape) that are constant over the patches of each sensor.

    The default shape, (1, 1, 1), broadcasts over images. Methods are named as in `numpy.random`.
    """

    patch_count: int

    def _get_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.patch_count // PATCHES_PER_SENSOR, *(shape or (1, 1, 1))

    def uniform(self, low: float, high: float, *shape: int, power: float = 1) -> Tensor:
        """A `power` above 1 skews the distribution toward `low`."""
        return repeat_per_patch(low + (high - low) * torch.rand(self._get_shape(shape)) ** power)

    def normal(self, *shape: int) -> Tensor:
        return repeat_per_patch(torch.randn(self._get_shape(shape)))

    def bernoulli(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(0, 1, *shape) < probability


def compute_sensor_mean(patches: Tensor) -> Tensor:
    """Return each band's mean over all patches of the same sensor, as (patches, bands, 1, 1)."""
    return repeat_per_patch(group_by_sensor(patches.mean((2, 3), True)).mean(2))[..., None, None]


def compute_detail_rms(patches: Tensor) -> Tensor:
    return compute_sensor_mean(apply_highpass(patches).square()).sqrt()


def blur_patches(patches: Tensor, sigma: Tensor) -> Tensor:
    """Apply a Gaussian blur to square `patches`; `sigma` is (patches, bands or 1, 1, 1)."""
    size = patches.shape[-1]
    positions = torch.arange(float(size)).expand(*sigma.shape[:2], size)
    matrix = build_gaussian_matrix(positions, sigma[..., 0].clamp_min(0.05), size).to_dense()
    return matrix @ patches @ matrix.mT


def _sample_misregistration(
    random: ParameterSampler, has_artifacts: Tensor, band_count: int, size: int
) -> Tensor:
    """Return residual registration errors in MS pixels, as (patches, bands, 2, rows, columns)."""

    def sample_field(channels: int, sigma: float) -> Tensor:  # smooth, with about unit variance
        noise = torch.randn(random.patch_count, channels, size, size)
        return 3.5 * sigma * apply_gaussian_blur(noise, sigma)

    def sample_amplitude(probability: float, maximum: float) -> Tensor:
        is_active = has_artifacts & random.bernoulli(probability)
        return (is_active * random.uniform(0, maximum))[..., None]

    band_shift = random.normal(band_count, 2, 1, 1)
    patch_shift = torch.randn(random.patch_count, 1, 2, 1, 1)
    distortion = sample_field(2 * band_count, 3.0).unflatten(1, (band_count, 2))
    height = sample_field(1, 1.5)[:, None]
    parallax = height * height.abs() * F.normalize(random.normal(1, 2, 1, 1), dim=2)
    return (
        sample_amplitude(1, 0.05) * (band_shift + patch_shift)
        + sample_amplitude(0.4, 0.08) * distortion
        + sample_amplitude(0.45, 0.16) * parallax
    )


def _sample_detector_phase(random: ParameterSampler, band_count: int, size: int) -> Tensor:
    """Return the offset in pixels of the detector grid from the product grid, as a linear ramp."""
    index = torch.arange(float(size))
    slopes = random.normal(2, 2, 1, 1) * random.uniform(0.005, 0.25, 1, 1, 1, 1)
    band_phase = random.bernoulli(0.6, 1, 1, 1, 1) * random.uniform(0, 1, band_count, 2, 1, 1)
    patch_phase = torch.rand(random.patch_count, 1, 2, 1, 1)
    return slopes[:, :1] * index + slopes[:, 1:] * index[:, None] + band_phase + patch_phase


def simulate_ms(random: ParameterSampler, target: Tensor, resampler: GridResampler) -> Tensor:
    """Degrade `target` with sample positions and blur that deviate randomly from `resampler`'s."""
    band_count, size = target.shape[1], resampler.ms_shape[0]
    has_artifacts = random.bernoulli(ARTIFACT_PROBABILITY)

    # The vendor resamples the detector grid by nearest neighbor, or with an interpolation kernel.
    # The kernel corrects the sample positions, but not their aliasing.
    phase = _sample_detector_phase(random, band_count, size)
    nearest_weight = has_artifacts * random.bernoulli(0.1) * random.uniform(0.3, 1.3).clamp_max(1)
    is_interpolated = has_artifacts & random.bernoulli(0.75) & (nearest_weight == 0)
    kernel_offsets = is_interpolated[..., None] * 0.5 * (math.pi * phase).sin()
    offsets = _sample_misregistration(random, has_artifacts, band_count, size)
    offsets = offsets + nearest_weight[..., None] * (phase % 1 - 0.5) + kernel_offsets

    # The PSF is a core that varies by band, and a wide tail: haze, or sharpening if negative.
    blur_spread = has_artifacts[..., 0] * random.uniform(0, 0.1, 1, 1)
    blur_factor = 1 + blur_spread * random.normal(band_count, 1).clamp(-2, 2)
    blur_factor += random.bernoulli(0.02, band_count, 1) * random.uniform(0.2, 0.8, 1, 1)
    factors = blur_factor, random.uniform(1.5, 3, 1, 1)
    resamplers = (replace(resampler, blur=resampler.blur * factor) for factor in factors)
    core, tail = (WindowGeometry(r, offsets, offsets).degrade(target) for r in resamplers)
    ms = core.lerp(tail, random.bernoulli(0.4) * random.uniform(-0.5, 0.35))

    sigma = torch.where(has_artifacts, 0.25, 0.03) * random.uniform(0, 1, power=2)
    sigma = sigma * compute_detail_rms(ms) * random.uniform(0.5, 1.3, band_count, 1, 1)
    ms = ms + sigma * torch.randn_like(ms)
    interpolated = WindowGeometry(resampler, kernel_offsets, kernel_offsets).resample_to_grid(ms)
    denoising_sigma = has_artifacts * random.bernoulli(0.35) * random.uniform(0.35, 0.65)
    return blur_patches(torch.where(is_interpolated, interpolated, ms), denoising_sigma)


def fit_blur(pan: Tensor, ms: Tensor, resampler: GridResampler) -> GridResampler:
    """Return `resampler` with an estimated blur, because fusion never knows the true one.

    A change of blur variance adds a multiple of the second derivative, so the MS intensity is
    regressed on the degraded PAN and its second derivatives.
    """
    bands = group_by_sensor(apply_highpass(ms, 0.7)[..., 2:-2, 2:-2]).double()
    for _ in range(3):
        low = apply_highpass(resampler.degrade(pan), 0.7)
        curvatures = (low.roll(1, axis) + low.roll(-1, axis) - 2 * low for axis in (3, 2))
        terms = group_by_sensor(torch.cat([low, *curvatures], 1)[..., 2:-2, 2:-2]).double()
        intensity = solve_ridge(bands @ bands.mT, bands @ terms[:, :1].mT).mT @ bands
        weights = solve_ridge(terms @ terms.mT, terms @ intensity.mT).mT.float()
        step = (1.6 * weights[..., 1:] / weights[..., :1].clamp_min(0.1)).nan_to_num()
        variance = resampler.blur**2 + repeat_per_patch(step.clamp(-0.15, 0.15))
        resampler = replace(resampler, blur=variance.clamp_min(0).sqrt().clamp(*BLUR_LIMITS))
    return resampler
