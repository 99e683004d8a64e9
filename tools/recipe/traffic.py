"""Simulated roads and vehicles, which move between the PAN's exposure and each band's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

VEHICLE_COUNT = 5  # per patch
MOVING_PROBABILITY = 0.65
MAX_DISTANCE_MS_PIXELS = 7  # the motion head sees both positions up to this distance


class Traffic(NamedTuple):
    scene: Tensor  # the bands and then the PAN, at the time of the PAN's exposure
    static: Tensor  # the bands that an MS would record at that time
    moved: Tensor  # the bands at their own exposure times
    footprint: Tensor  # the contrast of the moving vehicles at all of those times


def render_traffic(layers: Tensor, ratio: float) -> Traffic:
    """Draw traffic on square patches of bands and a last PAN layer, with unit mean and no haze."""
    patch_count, band_count, size = len(layers), layers.shape[1] - 1, layers.shape[-1]

    def sample_uniform(low: float = 0, high: float = 1, channels: int = 1) -> Tensor:
        return torch.empty(patch_count, channels, 1, 1).uniform_(low, high)

    def sample_normal(channels: int = 1) -> Tensor:
        return torch.randn(patch_count, channels, 1, 1)

    def sample_spectrum(brightness: Tensor, chroma: Tensor) -> Tensor:
        bands = brightness * (chroma * sample_normal(band_count)).exp()
        return torch.cat([bands, bands.mean(1, True) * (0.07 * sample_normal()).exp()], 1)

    def sample_paint() -> Tensor:
        """Return a random spectrum, or that of a bright material in the patch."""
        pixels = layers.flatten(2)[..., torch.randint(size * size, (40,))]
        brightest = pixels.take_along_dim(pixels[:, -1:].argmax(2, True), 2)[..., None]
        brightness = (0.3 + 0.9 * sample_normal()).exp().clamp(0.1, 8)
        paint = sample_spectrum(brightness, 0.7 * sample_uniform() ** 2)
        return torch.where(sample_uniform() < 0.3, brightest, paint)

    def compute_coverage(position: Tensor, half_size: Tensor) -> Tensor:
        return ((half_size - position.abs()) * edge_sharpness).sigmoid()

    def draw_vehicle(image: Tensor, x: Tensor, paint: Tensor) -> Tensor:
        shadow = compute_coverage(x - shadow_x, half_length)
        shadow = shadow * compute_coverage(y - shadow_y, half_width)
        for center, half_size, depth in windows:
            paint = paint * (1 - depth * compute_coverage(x - center, half_size))
        body = compute_coverage(x, half_length) * compute_coverage(y, half_width)
        return (image * (1 - shadow_depth * shadow)).lerp(paint, body)

    angle, edge_sharpness = sample_uniform(0, math.tau), sample_uniform(7, 18) / ratio
    axis = torch.arange(size) - size / 2
    along = angle.cos() * axis + angle.sin() * axis[:, None]
    across = angle.cos() * axis[:, None] - angle.sin() * axis + size * sample_uniform(-0.2, 0.2)
    length = 1.3 * ratio * (1.6 * sample_uniform() ** 1.5).exp()
    # A road as wide as the patch stands for water or an airfield.
    road_half_width = length * sample_uniform(0.6, 3) * torch.where(sample_uniform() < 0.3, 10, 1)
    opacity = sample_uniform(0.6, 1.2).clamp_max(0.99) * (sample_uniform() < 0.75)
    surface = sample_spectrum(sample_uniform(0.05, 1.4), sample_uniform(0, 0.5))
    scene = layers.lerp(surface, opacity * compute_coverage(across, road_half_width))

    # WorldView has two MS arrays, one exposed before the PAN and one after it.
    has_two_arrays = sample_uniform() < 0.1 * band_count - 0.25
    lags = torch.where(has_two_arrays & (sample_uniform(channels=band_count) < 0.5), -1, 1)
    lags = lags * (1 + 0.25 * sample_uniform() ** 2 * sample_normal(band_count))
    shadow_x, shadow_y = (0.15 * length * sample_normal() for _ in range(2))
    shadow_depth = sample_uniform(0.3, 0.8) * (sample_uniform() < 0.6)
    static, moved, footprint = scene[:, :-1], scene[:, :-1], torch.zeros_like(along)
    for _ in range(VEHICLE_COUNT):
        is_truck, is_moving = sample_uniform() < 0.15, sample_uniform() < MOVING_PROBABILITY
        half_length = length * sample_uniform(0.35, 0.6) * torch.where(is_truck, 2.3, 1)
        half_width = length * sample_uniform(0.14, 0.27)
        distance = (length * sample_uniform(0.15, 1.7)).clamp_max(MAX_DISTANCE_MS_PIXELS * ratio)
        displacement = lags * distance * sample_normal().sign() * is_moving
        x = along - size * sample_uniform(-0.45, 0.45)
        y = across - sample_uniform(-0.8, 0.8) * road_half_width.clamp_max(size / 2)
        windows = [
            (
                half_length * center,
                half_length * sample_uniform(0.08, 0.3),
                sample_uniform(-0.4, 0.85).relu(),
            )
            for center in (sample_uniform(0.2, 0.5), sample_uniform(-0.8, -0.3))
        ]
        # A parked vehicle can glint in only one exposure, which must not count as motion.
        glint = (0.6 * sample_normal() * (~is_moving & (sample_uniform() < 0.4))).exp()
        paint, previous_scene, previous_moved = sample_paint(), scene, moved
        scene = draw_vehicle(scene, x, paint)
        static = draw_vehicle(static, x, glint * paint[:, :-1])
        moved = draw_vehicle(moved, x - displacement, glint * paint[:, :-1])
        change = (scene - previous_scene)[:, :-1].square() + (moved - previous_moved).square()
        footprint += is_moving * change.mean(1, True).sqrt()
    return Traffic(scene, static, moved, footprint)
