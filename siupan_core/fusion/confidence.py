"""Local PAN/MS correlation on the MS grid, as the confidence that PAN detail applies to the MS.

The high-passed, degraded PAN is correlated with the regression of it on the high-passed bands. No
network is involved, so the check is independent of the fusion model. Lengths are in MS pixels.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..image.tensors import gather_valid_pixels, upload_tensor
from ..model.basis import mix_bands
from ..registration.samples import AlignedSamples
from ..sensor.filters import apply_highpass, compute_gradients
from ..sensor.kernels import SparseMatrix, apply_filter, cache_filter
from ..sensor.regression import compute_robust_moments, regress_pan_on_bands

WIDE_RADIUS, NARROW_RADIUS = 9, 4  # of the correlation windows
SUPPORT_RADIUS = WIDE_RADIUS + 5  # includes the high-pass filter; must fit in a tile's halo
# The correlations that map to confidence 0 and 1. Unrelated images score about 0.1.
CORRELATION_RAMP = 0.25, 0.4
INLIER_CORRELATION = 0.85  # in the narrow window; vendor pairs score 0.92 to 0.97 on land
FLAT_TEXTURE, LAND_TEXTURE = 0.04, 0.2  # thresholds on `CorrelationMaps.texture`
SUBPIXEL_RAMP = 0.5, 1.0  # PAN variance within an MS pixel, relative to the typical detail energy
# A band lies within the PAN's range if its correlation is this fraction of the best band's. With a
# visible PAN, the visible bands of aerial images exceed it and the near infrared does not.
MIN_RELATIVE_CORRELATION = 0.9
MAX_RESIDUAL_SHIFT = 0.4  # a larger shift cancels most of the gain from sharpening
MIN_SAMPLE_COUNT, QUANTILE_SAMPLE_COUNT = 300, 20_000


@cache_filter
def _get_parabolic_filter(size: int, radius: int) -> SparseMatrix:
    offsets = torch.arange(-radius, radius + 1)
    indices = torch.arange(size)[:, None] + offsets
    weights = (1 - (offsets / (radius + 0.5)) ** 2) * ((indices >= 0) & (indices < size))
    return SparseMatrix.from_taps(weights / weights.sum(1, True), indices, size)


def apply_parabolic_filter(image: Tensor, radius: int) -> Tensor:
    """Return local means with a parabolic kernel, which unlike a Gaussian ends at `radius`."""
    return apply_filter(_get_parabolic_filter, image, radius)


def _apply_ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp_(0, 1)


def compute_quantile(image: Tensor, valid: Tensor, q: float) -> Tensor:
    """Return each band's quantile `q` over the `valid` pixels of a CPU image, as (bands, 1, 1)."""
    values = gather_valid_pixels(image, valid, QUANTILE_SAMPLE_COUNT).numpy()
    rank = int(q * (values.shape[1] - 1))
    return torch.from_numpy(np.partition(values, rank)[:, rank]).view(-1, 1, 1)  # 10x torch's speed


def compute_robust_scale(image: Tensor, valid: Tensor) -> Tensor:
    """Return each band's upper quartile of magnitudes; if that is zero, the maximum, or else 1."""
    magnitudes = image.abs()
    scale = compute_quantile(magnitudes, valid, 0.75)
    maximum = magnitudes.amax((0, 2, 3)).view(-1, 1, 1)
    return torch.where(scale > 1e-5 * maximum, scale, torch.where(maximum > 0, maximum, 1))


def _compute_local_moments(pan: Tensor, ms: Tensor, energy: float, radius: int) -> Tensor:
    """Return the local means of pan², ms² and pan·ms, each divided by pan² + ms² + `energy`.

    The division keeps a bright object or a cloud edge from dominating its window.
    """
    pan, ms = pan * energy**-0.5, ms * energy**-0.5  # squares in image units can overflow float32
    products = torch.stack(torch.broadcast_tensors(pan * pan, ms * ms, pan * ms))
    return apply_parabolic_filter(products.div_((products[0] + products[1]).add_(1)), radius)


def _to_correlation(moments: Tensor) -> Tensor:
    return moments[2] * (moments[0] * moments[1]).add_(1e-12).rsqrt_()


def compute_local_correlation(pan: Tensor, ms: Tensor, energy: float, radius: int) -> Tensor:
    """Return the robust correlation of two high-passed images within `radius` of each pixel."""
    return _to_correlation(_compute_local_moments(pan, ms, energy, radius))


class CorrelationMaps(NamedTuple):
    """Single-band images on the MS grid."""

    confidence: Tensor  # from 0 to 1
    texture: Tensor  # normalized detail energy from 0 to 1; about 0.35 on typical land
    pan_detail: Tensor
    ms_detail: Tensor  # of the intensity image

    @property
    def unmatched(self) -> Tensor:
        return (self.confidence < 0.5) & (self.texture > FLAT_TEXTURE)


class ConfidenceEstimator(NamedTuple):
    """The scene-wide relation between PAN and MS detail, in the units of the images."""

    weights: Tensor  # (1, 1, bands): from the bands to the intensity image
    band_scales: Tensor  # (bands, 1, 1): to the amplitude and the usual polarity of the PAN
    in_pan_range: Tensor  # (bands, 1, 1)
    energy: float  # of the PAN's detail on typical matched land

    def compute_maps(self, pan_low: Tensor, ms: Tensor, valid: Tensor | None) -> CorrelationMaps:
        pan = apply_highpass(pan_low, 1.0, valid)
        intensity = apply_highpass(
            mix_bands(upload_tensor(self.weights, ms.device), ms), 1.0, valid
        )
        moments = _compute_local_moments(pan, intensity, self.energy, WIDE_RADIUS)
        confidence = _apply_ramp(_to_correlation(moments), *CORRELATION_RAMP)
        return CorrelationMaps(confidence, moments[0] + moments[1], pan, intensity)

    def find_shifted_pixels(self, maps: CorrelationMaps) -> Tensor:
        """Return where one Lucas-Kanade step, with a diagonal Hessian, finds a residual shift."""
        pan, ms = maps.pan_detail * self.energy**-0.5, maps.ms_detail * self.energy**-0.5
        jacobian = torch.stack(compute_gradients((pan + ms) / 2))
        weighted = jacobian / (pan**2 + ms**2 + 1)
        terms = torch.stack([weighted * (ms - pan), weighted * jacobian])
        gradient, hessian = apply_parabolic_filter(terms, WIDE_RADIUS)
        shift = gradient / (hessian + hessian.mean(0) / 4 + 1e-9)
        return shift.square().sum(0) > MAX_RESIDUAL_SHIFT**2

    def score_subpixel_texture(self, texture: Tensor, variance: Tensor) -> Tensor:
        """Return 1 where the MS grid is flat but the PAN's subpixel `variance` exceeds noise.

        `variance` is relative to `energy`.
        """
        flatness = 1 - _apply_ramp(texture, FLAT_TEXTURE, 2 * FLAT_TEXTURE)
        local_variance = apply_parabolic_filter(variance, NARROW_RADIUS)
        return flatness * _apply_ramp(local_variance, *SUBPIXEL_RAMP)

    def score_unknown_polarity(self, pan_detail: Tensor, ms: Tensor) -> Tensor:
        """Return 1 per band where subpixel texture may have the opposite polarity to the PAN's.

        Crop rows are dark in a visible PAN and bright in the near infrared. Only their faint alias
        can show that, so a band outside the PAN's range needs a positive correlation with it, and
        any other band needs no negative one.
        """
        bands = apply_highpass(ms * upload_tensor(self.band_scales, ms.device), 1.0)
        correlation = compute_local_correlation(pan_detail, bands, 1e-4 * self.energy, WIDE_RADIUS)
        correlation += sum(CORRELATION_RAMP) * upload_tensor(self.in_pan_range, ms.device)
        return 1 - _apply_ramp(correlation, *CORRELATION_RAMP)


def _fit_to_details(details: Tensor, mask: Tensor) -> ConfidenceEstimator:
    """Robustly regress channel 0 of `details`, the PAN, on the other channels within `mask`."""
    scales = compute_robust_scale(details, mask)
    gram = compute_robust_moments(details / scales, mask, 1)
    weights = regress_pan_on_bands(gram, 1e-3)
    weights *= (gram[0, 0] / (weights @ gram[1:, 1:] @ weights + 1e-30)).sqrt()
    correlations = gram[0, 1:] * (gram[0, 0] * gram.diagonal()[1:] + 1e-30).rsqrt()
    band_scales, magnitudes = scales[0] / scales[1:], correlations.abs().view(-1, 1, 1)
    return ConfidenceEstimator(
        weights=(weights * band_scales.flatten()).float()[None, None],
        band_scales=band_scales * correlations.sign().float().view(-1, 1, 1),
        in_pan_range=magnitudes >= MIN_RELATIVE_CORRELATION * magnitudes.max(),
        energy=float(scales[0]) ** 2,
    )


def fit_confidence_estimator(samples: AlignedSamples) -> ConfidenceEstimator:
    """Fit to all valid samples, then refit to those that correlate well under the first fit."""
    images, valid = torch.cat([samples.pan_low, samples.ms], 1), samples.valid
    details = apply_highpass(images - compute_quantile(images, valid, 0.5), 1.0, valid)
    initial = _fit_to_details(details, valid)
    pan, intensity = details[:, :1], mix_bands(initial.weights, details[:, 1:])
    correlation = compute_local_correlation(pan, intensity, initial.energy, NARROW_RADIUS)
    inliers = valid & (correlation > INLIER_CORRELATION)
    return initial if inliers.sum() < MIN_SAMPLE_COUNT else _fit_to_details(details, inliers)
