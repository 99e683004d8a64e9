"""The forward diffusion process and the DDIM sampler (section 2.2.1). Time runs from 0 to 1."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

NOISE_PERIOD_CELLS = 61


def compute_alpha_bar(time: float) -> float:
    """Return the cosine schedule: 1 at time 0, and 0 at time 1."""
    return math.cos(0.5 * math.pi * time) ** 2


def compute_noise_level(time: float, delta: float) -> float:
    """Return the standard deviation in equation 8, which includes the proxy's error `delta`."""
    alpha_bar = compute_alpha_bar(time)
    return math.sqrt(1 - alpha_bar + delta**2 * alpha_bar)


def add_noise(proxy: Tensor, time: float, noise: Tensor) -> Tensor:
    """Return x_t (equation 6)."""
    alpha_bar = compute_alpha_bar(time)
    return math.sqrt(alpha_bar) * proxy + math.sqrt(1 - alpha_bar) * noise


def sample_ddim(
    predict: Callable[[Tensor, float], Tensor], x_t: Tensor, start: float, steps: int, delta: float
) -> tuple[Tensor, float]:
    """Run algorithm 2 with `steps` predictions of x0, evenly spaced from the time `start`.

    Return the state and the time of the last prediction, which the caller makes.
    """
    times = [start * (1 - step / steps) for step in range(steps)]
    for time, next_time in pairwise(times):  # equation 8, reusing the noise in x_t
        x_0 = predict(x_t, time)
        noise_ratio = compute_noise_level(next_time, delta) / compute_noise_level(time, delta)
        signal, next_signal = (math.sqrt(compute_alpha_bar(t)) for t in (time, next_time))
        x_t = (noise_ratio * x_t).add_(x_0, alpha=next_signal - noise_ratio * signal)
    return x_t, times[-1]


@lru_cache(maxsize=2)
def _get_noise_table(seed: int, channels: int, device: torch.device) -> Tensor:
    shape = 1, channels, NOISE_PERIOD_CELLS, NOISE_PERIOD_CELLS
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def get_tiled_noise(
    seed: int, channels: int, corner: tuple[int, int], shape: tuple[int, int], device: torch.device
) -> Tensor:
    """Return periodic noise for the cells from `corner`; it depends only on the scene position."""
    table = _get_noise_table(seed, channels, device).roll((-corner[0], -corner[1]), (2, 3))
    for axis, size in ((3, shape[1]), (2, shape[0])):
        period_count, remainder = divmod(size, NOISE_PERIOD_CELLS)
        table = torch.cat([table] * period_count + [table.narrow(axis, 0, remainder)], axis)
    return table
