"""The forward process, the DDIM sampler and the initial noise."""

import math

import numpy as np
import pytest
import torch

from siupan_core.model.diffusion import add_noise, compute_noise_level, get_tiled_noise, sample_ddim


def test_add_noise_includes_proxy_error_in_variance():
    proxy_error, noise = torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0))
    x_t = add_noise(3 + 0.7 * proxy_error, 1 / 3, noise)  # alpha_bar is 3/4
    assert x_t.mean() == pytest.approx(3 * math.sqrt(0.75), abs=0.01)
    assert x_t.std() == pytest.approx(math.sqrt(0.25 + 0.49 * 0.75), abs=0.01)
    assert compute_noise_level(1 / 3, 0.7) == pytest.approx(math.sqrt(0.25 + 0.49 * 0.75))


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_sample_ddim_follows_forward_marginals_with_exact_predictor(steps):
    x_0, noise, times = torch.tensor([2.0, -1.0]), torch.tensor([0.3, 0.8]), []

    def predict_x_0(x_t, time):
        signal = math.cos(math.pi * time / 2)
        torch.testing.assert_close(x_t, signal * x_0 + math.sqrt(1 - 0.75 * signal**2) * noise)
        times.append(time)
        return x_0

    predict_x_0(*sample_ddim(predict_x_0, noise, 1.0, steps, delta=0.5))
    assert times == pytest.approx(np.linspace(1, 0, steps, endpoint=False))


def test_get_tiled_noise_depends_only_on_position_and_seed():
    cpu = torch.device("cpu")
    noise = get_tiled_noise(1, 4, (0, 0), (200, 150), cpu)
    assert get_tiled_noise(1, 4, (70, 33), (90, 17), cpu).equal(noise[..., 70:160, 33:50])
    assert not get_tiled_noise(2, 4, (0, 0), (200, 150), cpu).equal(noise)
