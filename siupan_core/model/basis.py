"""The per-scene spectral basis, which makes the network independent of band count and units.

With the high-pass detail of every image scaled to unit variance, let C be the covariance of the
bands and g their covariance with the degraded PAN. g is also the injection gain of each band, and
the residual of the MS after regression on the PAN is

    u = ms - g pan_low,    with covariance U = C - g gᵀ.

The band weights that best predict the PAN are w = C⁻¹ g / (gᵀ C⁻¹ g), so that wᵀ g = 1. Component 0
is wᵀ u, the brightness residual. The others are the top eigenvectors V of Q U Qᵀ, where
Q = I - g wᵀ projects out brightness: color that is absent from the PAN. Each is whitened by s:

    analysis = [wᵀ; Vᵀ Q] / s,    synthesis = [g, V] s.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.tensors import gather_valid_pixels
from ..sensor.filters import apply_highpass

COMPONENT_COUNT = 4  # brightness and three color components
RIDGE = 1e-3  # per band; regularizes nearly collinear bands
MIN_EXPLAINED_VARIANCE = 0.05  # fraction of the PAN's variance; below it, w would amplify noise
DARK_QUANTILE = 0.005  # estimates the dark-object (haze) level
DARK_SAMPLE_COUNT = 20_000  # leaves 100 pixels below DARK_QUANTILE
MIN_COMPONENT_SCALES = (0.15, 0.05, 0.05, 0.05)  # bounds the whitening gain of an empty component


def mix_bands(matrix: Tensor, image: Tensor) -> Tensor:
    """Multiply `image` (batch, inputs, rows, columns) by `matrix` (batch, outputs, inputs)."""
    return (matrix @ image.flatten(2)).unflatten(2, image.shape[2:])


class SpectralBasis(NamedTuple):
    """Scene statistics, each with a leading batch axis.

    The PAN is normalized so that its detail at the MS resolution has unit variance.
    """

    pan_mean: Tensor  # (1, 1, 1)
    pan_scale: Tensor  # (1, 1, 1); negative if the PAN is anticorrelated with the MS
    pan_dark: Tensor  # (1, 1, 1): dark-object level of the normalized PAN
    ms_mean: Tensor  # (bands, 1, 1)
    ms_scale: Tensor  # (bands, 1, 1): RMS of each band's detail
    ms_dark: Tensor  # (bands, 1, 1): dark-object level
    injection_gain: Tensor  # (bands, 1, 1): band detail per unit of PAN detail
    analysis: Tensor  # (components, bands): maps the residual to components
    synthesis: Tensor  # (bands, components)
    scales: Tensor  # (components,): s, the RMS before whitening

    def to(self, device: torch.device) -> "SpectralBasis":
        return SpectralBasis(*(tensor.to(device) for tensor in self))

    @property
    def is_sharpened(self) -> Tensor:
        """Whether each band receives PAN detail. The scale of any other band is arbitrary."""
        return self.injection_gain != 0

    @property
    def brightness_rms(self) -> Tensor:
        """The RMS of whitened component 0; below 1 because its scale includes a regularizer."""
        regularizer = MIN_COMPONENT_SCALES[0] / self.scales[:, :1, None, None]
        return (1 - regularizer**2).clamp_min(0).sqrt()

    def normalize_pan(self, pan: Tensor) -> Tensor:
        return (pan - self.pan_mean).div_(self.pan_scale)

    def denormalize_pan(self, pan: Tensor) -> Tensor:
        return torch.addcmul(self.pan_mean, pan, self.pan_scale)

    def compute_residual(self, ms: Tensor, pan_low: Tensor) -> Tensor:
        """Return u in the units of `ms`; `pan_low` is the normalized, degraded PAN."""
        return (ms - self.ms_mean).addcmul_(self.injection_gain, pan_low, value=-1)


def _find_top_eigenvectors(covariance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `count` eigenvectors and their eigenvalues, zero-padded if there are fewer bands."""
    padding = (0, max(count - covariance.shape[-1], 0))
    variances, vectors = (
        F.pad(tensor.flip(-1)[..., :count], padding) for tensor in torch.linalg.eigh(covariance)
    )
    # This sign convention is invariant to the band order, and usually makes vegetation positive.
    signs = (vectors**3).sum(1, True).sign() * (variances > 1e-6)[:, None]
    return vectors * signs, variances.clamp_min(0)


def compute_basis(values: Tensor, details: Tensor) -> SpectralBasis:
    """Return a basis per scene. Both inputs are (scenes, 1 + bands, pixels), degraded PAN first."""
    band_count, details = values.shape[1] - 1, details.double()
    covariance = details @ details.mT / details.shape[2]
    varies = values.amax(2, True) > values.amin(2, True)
    scale = torch.where(varies, covariance.diagonal(0, 1, 2)[..., None].sqrt().clamp_min(1e-30), 1)
    correlation = covariance * (varies / scale) * (varies / scale).mT
    polarity = torch.where(correlation[:, 1:, :1].sum(1, True) < 0, -1.0, 1.0)
    pan_scale, ms_scale = polarity * scale[:, :1], scale[:, 1:]

    identity = torch.eye(band_count, device=values.device)
    c, g = correlation[:, 1:, 1:], polarity * correlation[:, 1:, :1]
    w = torch.linalg.solve(c + RIDGE * band_count * identity, g)
    w = w / (w.mT @ g).clamp_min(MIN_EXPLAINED_VARIANCE)
    q, u = identity - g * w.mT, c - g * g.mT
    v, variances = _find_top_eigenvectors(q @ u @ q.mT / band_count, COMPONENT_COUNT - 1)
    variances = torch.cat([(w.mT @ u @ w)[:, 0], variances], 1)
    s = (variances + variances.new_tensor(MIN_COMPONENT_SCALES) ** 2).sqrt()
    analysis = torch.cat([w.mT, v.mT @ q / band_count**0.5], 1) / s[..., None] / ms_scale.mT
    synthesis = torch.cat([g, v * band_count**0.5], 2) * s[:, None] * ms_scale

    mean, sample = values.mean(2, True), values[..., :: values.shape[2] // DARK_SAMPLE_COUNT or 1]
    sample = torch.cat([(sample[:, :1] - mean[:, :1]) / pan_scale.float(), sample[:, 1:]], 1)
    dark = sample.kthvalue(1 + int(DARK_QUANTILE * sample.shape[2]), 2, True).values
    columns = mean[:, :1], pan_scale, dark[:, :1], mean[:, 1:], ms_scale, dark[:, 1:], g * ms_scale
    fields = *(column[..., None] for column in columns), analysis, synthesis, s
    return SpectralBasis(*(field.float() for field in fields))


def estimate_basis(pan_low: Tensor, ms: Tensor, valid: Tensor) -> SpectralBasis:
    """Return the basis of one scene from the `valid` pixels of a batch of its windows."""
    images = torch.cat([pan_low, ms], 1)
    values = gather_valid_pixels(images, valid)
    details = apply_highpass(images - values.mean(1)[:, None, None], 1.0, valid)
    return compute_basis(values[None], gather_valid_pixels(details, valid)[None])
