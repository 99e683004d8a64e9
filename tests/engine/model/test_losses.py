"""The paper's losses, against independently computed values."""

import numpy as np
import pytest
import torch
from scenes import make_scene
from scipy import ndimage
from skimage.metrics import structural_similarity

from siupan_core.model import losses
from siupan_core.model.tem import translate_images
from siupan_core.sensor.resampler import create_resampler


def to_batch(array):
    return torch.tensor(array, dtype=torch.float32)[None]


@pytest.mark.parametrize(("dx", "dy"), [(0, 0), (1.5, 0), (-0.4, 0.9)])
def test_ancps_loss_equals_phase_slope_of_translation(dx, dy):
    image = np.random.default_rng(1).normal(size=(96, 128))
    shifted = np.fft.ifft2(ndimage.fourier_shift(np.fft.fft2(image), (dy, dx))).real
    loss = losses.compute_ancps_loss(to_batch(image[None]), to_batch(shifted[None]))
    assert loss == pytest.approx(2 * np.pi * (abs(dx) / 128 + abs(dy) / 96), rel=0.1, abs=1e-4)


def test_ancps_loss_recovers_shift_by_gradient_descent():
    noise = np.random.default_rng(2).normal(size=(1, 64, 64))
    pan = to_batch(ndimage.gaussian_filter(noise, 0.8))
    ms, shift = pan.roll((1, -2), (2, 3)), torch.zeros(1, 2, requires_grad=True)
    optimizer = torch.optim.SGD([shift], 0.4)
    for _ in range(80):
        optimizer.zero_grad()
        losses.compute_ancps_loss(pan, translate_images(ms, shift)).backward()
        optimizer.step()
    assert shift[0].tolist() == pytest.approx([2, -1], abs=0.15)


def test_spatial_loss_penalizes_only_windows_below_input_correlation():
    pan, noise = np.random.default_rng(3).normal(size=(2, 1, 8, 16))
    fused = pan + noise * np.repeat([0.1, 2], 8)
    noisy_correlation = np.corrcoef(pan[..., 8:].ravel(), fused[..., 8:].ravel())[0, 1]
    loss = losses.compute_spatial_loss(*map(to_batch, (fused, pan, pan + 0.5 * noise, pan)))
    assert loss == pytest.approx((0 + (1 - noisy_correlation)) / 2, abs=1e-5)


def test_relative_loss_divides_each_band_by_its_mean():
    ms = torch.tensor([10.0, 1000.0]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    assert losses.compute_relative_loss(ms + 1, ms) == pytest.approx((0.1 + 0.001) / 2)


def test_spectral_angle_ignores_magnitude():
    x, y = (torch.tensor(v).view(1, 3, 1, 1) for v in ([1.0, 0, 0], [5.0, 5, 0]))
    assert float(losses.compute_spectral_angle(x, y)) == pytest.approx(np.pi / 4)


def test_ssim_map_matches_scikit_image():
    x = ndimage.gaussian_filter(np.random.default_rng(4).random((40, 40)), 1)
    y = x + 0.05 * np.random.default_rng(5).normal(size=x.shape)
    expected = structural_similarity(
        x, y, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    ssim = losses.compute_ssim_map(to_batch(x[None]), to_batch(y[None]), 1.0)
    assert ssim[..., 5:-5, 5:-5].mean() == pytest.approx(expected, abs=2e-3)


def test_fusion_losses_penalize_blur_gain_and_color_errors():
    pan, ms, reference = map(to_batch, make_scene(96)[:3])
    resampler = create_resampler((96, 96), 4, torch.zeros(1, 1, 2), torch.full((1, 1, 2), 0.494))
    fusions = reference, resampler.upsample_deconvolved(ms), 1.1 * reference, reference.roll(1, 1)
    exact, blurred, scaled, permuted = (
        losses.compute_fusion_losses(fused, pan, ms, resampler) for fused in fusions
    )
    assert blurred["spa"] > 3 * exact["spa"]
    assert scaled["spe1"] == pytest.approx(0.1, abs=0.01)
    assert permuted["spe2"] > 10 * exact["spe2"]
