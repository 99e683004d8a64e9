"""Procedural towns and fields, with the sharp edges and saturated colors that real data lacks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from siupan_core.sensor.filters import apply_gaussian_blur
from siupan_core.training.datasets import SourceImage

SCENE_SIZE = 176
OVERSAMPLING = 2
CANVAS_SIZE = SCENE_SIZE * OVERSAMPLING
CANVAS_SHAPE = CANVAS_SIZE, CANVAS_SIZE


def _sample_texture(random: np.random.Generator) -> torch.Tensor:
    """Return power-law noise of unit variance."""
    frequency = np.hypot(np.fft.fftfreq(CANVAS_SIZE)[:, None], np.fft.rfftfreq(CANVAS_SIZE)) + 0.01
    spectrum = np.fft.rfft2(random.standard_normal(CANVAS_SHAPE))
    noise = np.fft.irfft2(spectrum / frequency ** random.uniform(0.9, 1.6))
    return torch.from_numpy(noise / noise.std()).float()


def _rasterize_shape(
    center: NDArray[np.float64], radii: tuple[float, float], angle: float, is_ellipse: bool
) -> tuple[tuple[slice, slice], NDArray[np.bool_], NDArray[np.float32]]:
    """Return the bounding slices, the mask, and the normalized coordinate on the minor axis."""
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    extents = abs(sin) * radii[0] + abs(cos) * radii[1], abs(cos) * radii[0] + abs(sin) * radii[1]
    rows, columns = (
        slice(min(max(int(c - r), 0), CANVAS_SIZE), min(max(int(c + r) + 2, 0), CANVAS_SIZE))
        for c, r in zip(center, extents, strict=True)
    )
    y = np.arange(rows.start, rows.stop, dtype=np.float32)[:, None] - float(center[0])
    x = np.arange(columns.start, columns.stop, dtype=np.float32) - float(center[1])
    major, minor = (cos * x + sin * y) / radii[0], (cos * y - sin * x) / radii[1]
    mask = major**2 + minor**2 < 1 if is_ellipse else (abs(major) < 1) & (abs(minor) < 1)
    return (rows, columns), mask, minor


def _sample_layout(
    random: np.random.Generator,
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
    """Return the object label, the shading factor and the shadow mask of each pixel."""
    labels = np.zeros(CANVAS_SHAPE, np.int64)
    shading, shadow = np.ones(CANVAS_SHAPE, np.float32), np.zeros(CANVAS_SHAPE, np.float32)
    street_angle, shadow_direction = random.uniform(0, np.pi), random.normal(0, 0.5, 2)
    object_size = random.uniform(2, 7)
    field_count, road_count = 14, random.integers(2, 12)
    object_count = int(random.uniform(400, 3000) / object_size)
    for label in range(1, field_count + road_count + object_count):
        center = random.uniform(0, CANVAS_SIZE, 2)
        is_elevated = bool(label > field_count + road_count)
        is_ellipse = is_elevated and random.random() < 0.3
        angle = street_angle + np.pi / 2 * random.integers(2)
        angle += random.normal(0, 1 if label % 4 == 0 else 0.02)
        if is_elevated:  # a building or a tree
            radius = min(object_size * random.lognormal(-0.1, 0.65), 40)
            radii = radius * random.uniform(1, 1.3 if is_ellipse else 2.5), radius
        elif label > field_count:  # a road
            radii = random.uniform(60, CANVAS_SIZE), random.uniform(0.7, 2 * object_size)
        else:
            radii = random.uniform(30, 160), random.uniform(12, 70)
        if is_elevated and random.random() < 0.75:
            shadow_offset = shadow_direction * radii[1] * random.uniform(0.4, 1.3)
            for offset in (0.5 * shadow_offset, shadow_offset):
                slices, mask, _ = _rasterize_shape(center + offset, radii, angle, is_ellipse)
                shadow[slices][mask] = 1
        slices, mask, minor = _rasterize_shape(center, radii, angle, is_ellipse)
        is_tilted = is_elevated and (is_ellipse or random.random() < 0.5)
        tilt = random.uniform(0, 0.3) if is_tilted else 0
        labels[slices][mask], shadow[slices][mask] = label, 0
        shading[slices][mask] = 1 + tilt * (1.5 * minor if is_ellipse else np.sign(minor))[mask]
    return labels, shading, shadow


def generate_scene(random: np.random.Generator, spectra_source: SourceImage) -> SourceImage:
    """Return a scene whose materials are the spectra of random pixels of `spectra_source`."""

    def sample_uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.from_numpy(random.uniform(low, high, shape)).float()

    labels, shading, shadow = map(torch.from_numpy, _sample_layout(random))
    label_count, band_count = int(labels.max()) + 1, len(spectra_source.bands)
    indices = spectra_source.valid.flatten().nonzero()[:, 0]
    pixels = spectra_source.bands.flatten(1)[:, indices[random.integers(len(indices), size=3000)]]
    haze = pixels.amin(1, keepdim=True)
    spectra = pixels - haze + 0.03 * pixels.std(1, keepdim=True) + 1e-6
    log_spectra = (spectra / spectra.mean(1, keepdim=True)).log()
    chroma = (log_spectra - log_spectra.mean(0)).std(0).numpy().astype(float) + 0.03

    palette = random.choice(len(chroma), random.integers(6, 60), p=chroma / chroma.sum())
    first, second = (spectra[:, random.choice(palette, label_count)] for _ in range(2))
    tint = sample_uniform(-1, 1, band_count, label_count).cumsum(0)
    tint = tint * sample_uniform(0, 1, label_count) ** 6 * 0.6
    first = first * (sample_uniform(-0.3, 0.3, label_count) + tint - tint.mean(0)).exp()
    blend = (_sample_texture(random) + 0.5) * (0.5 * sample_uniform(0, 1, label_count) ** 2)[labels]
    texture = _sample_texture(random) * (0.35 * sample_uniform(0, 1, label_count) ** 2)[labels]
    shadow_gain = random.uniform(0.1, 0.4) * sample_uniform(0.7, 1.3, band_count, 1, 1)
    image = first[:, labels].lerp(second[:, labels], blend.clamp(0, 1)) * shading * texture.exp()
    image = apply_gaussian_blur(image * (1 + (shadow_gain - 1) * shadow), random.uniform(0.5, 1.2))
    bands = F.avg_pool2d(image, OVERSAMPLING) + haze[..., None]
    return SourceImage(bands, torch.ones(SCENE_SIZE, SCENE_SIZE, dtype=torch.bool))
