"""Gauss-Newton refinement of the global shift and blur, on high-pass filtered images.

At the true shift and blur, the degraded PAN is a linear combination of the MS bands. The residual
is regressed on the PAN's derivatives: the first give the shift error, the second the blur error.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.basis import mix_bands
from ..model.conditioning import MS_FILL_SIGMAS
from ..sensor.filters import (
    apply_highpass,
    compute_gradients,
    compute_masked_mean,
    erode_mask,
    fill_nodata_edges,
    shift_bands,
    standardize_bands,
)
from ..sensor.geometry import SensorGeometry
from ..sensor.regression import compute_moments, solve_ridge
from ..sensor.shift_field import NODE_SPACING
from .tie_points import estimate_polarity
from .windows import WindowBatch

HIGHPASS_SIGMA = 0.7  # lower frequencies are biased by shading, which depends on the wavelength
DOMINANT_BAND_COUNT = 4
# An extra variance v adds v / 2 times the second derivative, which finite differences misestimate.
BLUR_STEP_GAIN = 1.3  # converges for MTF gains from 0.03 to 0.8
BLUR_LIMITS = 0.15, 1.0  # MTF gains of 0.9 and 0.007
MAX_ITERATIONS = 10  # of each Gauss-Newton loop in this package; they usually take two to four
TOLERANCE_MS_PIXELS = 0.015  # on the shift and the blur; real PSFs make either less certain


class LinearizedResidual(NamedTuple):
    """Images are (windows, channels, rows, columns), and zero outside the compared pixels."""

    regressors: Tensor  # the high-pass PAN, then its derivatives x, y, xx and yy
    residual: Tensor  # the high-pass intensity of the MS minus the high-pass PAN
    weight: Tensor  # the inverse local variance of `residual`
    correlation: float


def _filter_bands(image: Tensor, valid: Tensor) -> Tensor:
    return apply_highpass(standardize_bands(image, valid), HIGHPASS_SIGMA, valid)


class ResidualEvaluator:
    """Compares the MS within `mask` with the PAN degraded under a trial geometry."""

    def __init__(
        self, windows: WindowBatch, geometry: SensorGeometry, mask: Tensor | bool = True
    ) -> None:
        self.windows, self.mask = windows, mask
        pan_low, ms, self.valid = windows.get_aligned_images(geometry)
        self.bands = _filter_bands(ms, self.valid)
        pan = _filter_bands(pan_low, self.valid)
        weights, covariances = self._regress_pan(pan, self.valid & mask)
        self.bands *= estimate_polarity(pan, mix_bands(weights[None], self.bands))
        self.dominant_bands = None  # their subpixel offsets and their weights
        if geometry.band_shifts is not None:
            count = min(len(weights), DOMINANT_BAND_COUNT)
            explained, indices = (weights * covariances).clamp_min(1e-20).topk(count)
            offsets = torch.tensor(geometry.band_shifts)[indices] / torch.tensor(geometry.ratio)
            self.dominant_bands = offsets - offsets.round(), explained / explained.sum()

    def _regress_pan(self, pan: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the band weights that best predict `pan`, and the bands' covariances with it."""
        covariances = compute_moments(self.bands, pan, weight)[:, 0]
        weights = solve_ridge(compute_moments(self.bands, self.bands, weight), covariances)
        return weights.float(), covariances.float()

    def _degrade_pan(self, geometry: SensorGeometry) -> tuple[Tensor, Tensor]:
        if self.dominant_bands is None:
            return self.windows.degrade_pan(geometry)
        # Interpolating an aliased band adds an error that would be estimated as blur, so the PAN
        # is sampled at the same offsets and interpolated back in the same way.
        offsets, weights = self.dominant_bands
        fields = offsets[:, None, :, None, None] + torch.zeros_like(self.bands[:, :1])
        samples = [self.windows.sample_pan(geometry, field) for field in fields]
        pan_low, valid = torch.cat([pan for pan, _ in samples], 1), samples[0][1]
        pan_low = fill_nodata_edges(pan_low, valid, max(MS_FILL_SIGMAS))
        return mix_bands(weights[None], shift_bands(pan_low, -offsets)), valid

    def compute_residual(self, geometry: SensorGeometry) -> LinearizedResidual:
        pan_low, pan_valid = self._degrade_pan(geometry)
        pan = _filter_bands(pan_low, self.valid & pan_valid)
        padded = F.pad(pan, (1, 1, 1, 1))
        pan_xx = padded[..., 1:-1, 2:] + padded[..., 1:-1, :-2] - 2 * pan
        pan_yy = padded[..., 2:, 1:-1] + padded[..., :-2, 1:-1] - 2 * pan
        mask = erode_mask(self.valid & pan_valid, 2) & self.mask
        regressors = torch.cat([pan, *compute_gradients(pan), pan_xx, pan_yy], 1) * mask
        weight = mask.float()
        for _ in range(2):  # reweighting suppresses cloud, moving objects and rare materials
            intensity = mix_bands(self._regress_pan(pan, weight)[0][None], self.bands) * mask
            images = torch.cat([pan, intensity], 1)
            (pan_power, cross), (_, ms_power) = compute_moments(images, images, weight).tolist()
            residual = intensity * (pan_power / (cross + 1e-20)) - regressors[:, :1]
            variance = compute_masked_mean(residual.square(), 1.0, mask)
            weight = mask / (variance + 0.1 * variance.sum() / (mask.sum() + 1) + 1e-12)
        correlation = cross / (pan_power * ms_power + 1e-30) ** 0.5
        return LinearizedResidual(regressors, residual, weight, correlation)


def _solve_step(fit: LinearizedResidual, weight: Tensor) -> tuple[Tensor, ...]:
    """Return the Gauss-Newton steps of the shift, in MS pixels, and of half the blur variance."""
    hessian = compute_moments(fit.regressors, fit.regressors, weight)
    step = solve_ridge(hessian, compute_moments(fit.regressors, fit.residual, weight))[:, 0]
    return (step[1:] / (1 + step[0]).clamp(0.5, 2)).split(2)


def _refine_geometry(
    windows: WindowBatch, geometry: SensorGeometry, mask: Tensor | bool = True
) -> tuple[SensorGeometry, LinearizedResidual]:
    """Iterate the shift and blur to convergence on `mask`; also return the last residual."""
    evaluator = ResidualEvaluator(windows, geometry, mask)
    for _ in range(MAX_ITERATIONS):
        fit = evaluator.compute_residual(geometry)
        shift_step, blur_step = _solve_step(fit, fit.weight)
        variance = torch.tensor(geometry.blur) ** 2 + BLUR_STEP_GAIN * blur_step.clamp(-0.2, 0.2)
        blur = tuple(variance.clamp_min(0).sqrt().clamp(*BLUR_LIMITS).tolist())
        step_length = math.hypot(math.dist(blur, geometry.blur), shift_step.norm())
        dx, dy = (shift_step.clamp(-0.5, 0.5) * torch.tensor(geometry.ratio)).tolist()
        geometry = replace(geometry.add_shift((dx, dy)), blur=blur)
        if step_length < TOLERANCE_MS_PIXELS:
            break
    return geometry, fit


def refine_on_land(
    windows: WindowBatch, geometry: SensorGeometry, land: Tensor
) -> tuple[SensorGeometry, LinearizedResidual]:
    """Refine on all pixels, which is more precise, or on `land` if that changes the result."""
    refined, fit = _refine_geometry(windows, geometry)
    shift_step, blur_step = _solve_step(fit, fit.weight * land)
    if max(shift_step.norm(), 2 * blur_step.abs().max()) < TOLERANCE_MS_PIXELS:
        return refined, fit
    return _refine_geometry(windows, replace(geometry, blur=refined.blur), land)


def compute_standard_error(fit: LinearizedResidual) -> float:
    """Return the shift's block-robust standard error along its worst direction, in MS pixels."""
    block_size = NODE_SPACING * (2 if min(fit.weight.shape[-2:]) >= 8 * NODE_SPACING else 1)
    x, y = fit.regressors[:, 1:2], fit.regressors[:, 2:3]
    terms = torch.cat([x * x, x * y, y * y, x * fit.residual, y * fit.residual], 1) * fit.weight
    sums = F.avg_pool2d(terms, block_size, ceil_mode=True, divisor_override=1)
    sums = sums.transpose(0, 1).flatten(1).double()
    xx, xy, yy = sums[:3].sum(1).tolist()
    block_count = int((sums[0] + sums[2] > 0).sum())
    if block_count < 2 or xx * yy - xy**2 <= 1e-4 * (xx + yy) ** 2:  # one axis is unconstrained
        return math.inf
    influence = solve_ridge(torch.tensor([[xx, xy], [xy, yy]], dtype=torch.float64), sums[3:], 1e-9)
    variance = torch.linalg.eigvalsh(influence @ influence.T)[-1]
    return float(variance * block_count / (block_count - 1)) ** 0.5
