"""The paper's losses (section 2.4). Images are (batch, bands, rows, columns)."""

import torch
from torch import Tensor

from ..sensor.filters import apply_gaussian_blur
from ..sensor.resampler import GridResampler

FUSION_LOSS_WEIGHTS = {"spa": 4.5, "spe1": 4.0, "spe2": 1.0}  # the paper's w2, w3 and w4
CORRELATION_WINDOW_SIZE = 8
ANCPS_MAX_LAG = 4
EPSILON = 1e-8


def compute_ancps_loss(pan: Tensor, ms: Tensor) -> Tensor:
    """Return L_R (equations 20 to 23): 2π (|dx| / columns + |dy| / rows) for a translation."""
    rows, columns = pan.shape[-2:]
    taper = torch.outer(*(torch.hann_window(n, device=pan.device) for n in (rows, columns)))
    cross_power = torch.fft.fft2(pan * taper) * torch.fft.fft2(ms * taper).conj()
    q = torch.fft.fftshift(cross_power / (cross_power.abs() + EPSILON), (-2, -1))
    q = q[..., rows // 4 : -rows // 4, columns // 4 : -columns // 4]  # the rest is aliased
    # The autocorrelation of Q over frequency, by the convolution theorem.
    padded = torch.fft.fft2(q, s=(rows, columns))
    r = torch.fft.ifft2(padded * padded.conj())[..., : ANCPS_MAX_LAG + 1, : ANCPS_MAX_LAG + 1]
    p_x, p_y = r[..., :, 1:] * r[..., :, :-1].conj(), r[..., 1:, :] * r[..., :-1, :].conj()
    loss: Tensor = p_x.angle().abs().mean() + p_y.angle().abs().mean()
    return loss


def _compute_window_correlation(x: Tensor, y: Tensor) -> Tensor:
    """Return equation 25 in non-overlapping square windows."""
    size = CORRELATION_WINDOW_SIZE
    x, y = (image.unfold(2, size, size).unfold(3, size, size).flatten(-2) for image in (x, y))
    x, y = x - x.mean(-1, True), y - y.mean(-1, True)
    variances = (x.square().mean(-1) + EPSILON) * (y.square().mean(-1) + EPSILON)
    return (x * y).mean(-1) * variances.rsqrt()


def compute_spatial_loss(fused: Tensor, pan: Tensor, ms_up: Tensor, pan_blurred: Tensor) -> Tensor:
    """Return L_spa (equation 26), which penalizes only windows less correlated than the inputs."""
    rho = _compute_window_correlation(pan, fused)
    return ((1 - rho) * (rho < _compute_window_correlation(pan_blurred, ms_up))).mean()


def compute_relative_loss(fused_low: Tensor, ms: Tensor) -> Tensor:
    """Return L_spe1 (equation 27), divided by the mean magnitude to allow negative values."""
    return ((fused_low - ms).abs().mean((2, 3)) / (ms.abs().mean((2, 3)) + EPSILON)).mean()


def compute_spectral_angle(x: Tensor, y: Tensor) -> Tensor:
    """Return equation 28 per pixel, from the chord length: acos has an infinite gradient at 1."""
    x, y = (image * (image.square().sum(1, True) + EPSILON).rsqrt() for image in (x, y))
    chord = ((x - y).square().sum(1) + 1e-12).sqrt()
    return 2 * torch.asin((chord / 2).clamp_max(0.9999))


def compute_ssim_map(x: Tensor, y: Tensor, value_range: Tensor | float) -> Tensor:
    """Return equation 29 per pixel, with Gaussian windows."""
    c1, c2 = (0.01 * value_range) ** 2, (0.03 * value_range) ** 2
    mu_x, mu_y, power, xy = (apply_gaussian_blur(a, 1.5) for a in (x, y, x * x + y * y, x * y))
    mu_power, mu_xy = mu_x**2 + mu_y**2, mu_x * mu_y
    return (2 * mu_xy + c1) * (2 * (xy - mu_xy) + c2) / ((mu_power + c1) * (power - mu_power + c2))


def compute_fusion_losses(
    fused: Tensor, pan: Tensor, ms: Tensor, resampler: GridResampler
) -> dict[str, Tensor]:
    """Return the three terms of L_F (equation 24), with the keys of `FUSION_LOSS_WEIGHTS`."""
    scale = ms.abs().mean((1, 2, 3), keepdim=True) + EPSILON
    fused, ms = fused / scale, ms / scale
    ms_up, fused_low = resampler.upsample(ms), resampler.degrade(fused)
    value_range = ms.abs().amax((1, 2, 3), keepdim=True) + EPSILON
    ssim = compute_ssim_map(ms_up, resampler.upsample(fused_low), value_range).mean()
    return {
        "spa": compute_spatial_loss(fused, pan, ms_up, resampler.upsample(resampler.degrade(pan))),
        "spe1": compute_relative_loss(fused_low, ms),
        "spe2": compute_spectral_angle(ms, fused_low).mean() + 1 - ssim,
    }


def compute_ergas(squared_error: Tensor, mean: Tensor, ratio: float) -> Tensor:
    """Return ERGAS from the mean squared error and the reference mean of each band."""
    return 100 / ratio * (squared_error / mean**2).mean().sqrt()
