"""Training images, their extraction from a PAN/MS pair, and random patch sampling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.pair import Pair
from ..image.tiling import distribute_windows
from ..model.basis import SpectralBasis
from ..model.tem import TEM
from ..registration.global_shift import estimate_registration
from ..registration.samples import measure_scene_basis
from ..registration.windows import WindowBatch, align_bands, find_overlap
from ..sensor.geometry import SensorGeometry

PATCH_SIZE = 96  # PAN pixels
PATCH_STRIDE = 4  # spacing of the candidate patch corners
WINDOW_SIZE_MS_PIXELS = 340
PATCHES_PER_SENSOR = 4  # a simulated sensor's basis and blur are estimated from all of them
FEW_BANDS_WEIGHT = 0.25  # lowers the sampling weight of a source with fewer bands than requested


def find_valid_corners(valid: Tensor, size: int) -> Tensor:
    """Return the (row, column) corners of the fully valid squares in the 2-D mask `valid`."""
    if min(valid.shape) < size:
        return torch.zeros(0, 2, dtype=torch.long)
    integral = F.pad((~valid).cumsum(0).cumsum(1), (1, 0, 1, 0))
    strips = integral[size:] - integral[:-size]
    nodata_counts = strips[:, size:] - strips[:, :-size]
    return PATCH_STRIDE * (nodata_counts[::PATCH_STRIDE, ::PATCH_STRIDE] == 0).nonzero()


@dataclass(frozen=True, eq=False)
class SourceImage:
    """A multiband image that is degraded to make a training pair, and is that pair's target."""

    bands: Tensor  # (bands, rows, columns)
    valid: Tensor  # (rows, columns)
    pan: Tensor | None = None  # (1, rows, columns): the real PAN, degraded to the grid of `bands`
    geometry: SensorGeometry | None = None  # of the original pair

    @property
    def layers(self) -> Tensor:
        return self.bands if self.pan is None else torch.cat([self.bands, self.pan])


@dataclass(frozen=True, eq=False)
class NativePair:
    """A window of a registered pair at native resolution, with the MS on a regular grid."""

    pan: Tensor  # (1, rows, columns)
    ms: Tensor
    valid: Tensor  # on the MS grid
    corner: Tensor  # (2,); see `GridResampler.corner`
    ratio: tuple[float, float]
    blur: tuple[float, float]
    basis: SpectralBasis

    def to(self, device: torch.device) -> "NativePair":
        return replace(self, pan=self.pan.to(device), ms=self.ms.to(device))

    @cached_property
    def patch_corners(self) -> Tensor:
        return find_valid_corners(self.valid, math.ceil(PATCH_SIZE / min(self.ratio)) + 1)


def extract_training_windows(
    pair: Pair, tem: TEM, count_per_axis: int = 3
) -> Iterator[tuple[SourceImage, NativePair]]:
    """Yield up to `count_per_axis`² windows of `pair`, or none if it cannot be registered."""
    registration = estimate_registration(pair, tem)
    if not registration.confident:
        return
    geometry = registration.geometry
    basis, overlap = measure_scene_basis(pair, geometry), find_overlap(pair, geometry)
    for box in distribute_windows(overlap, count_per_axis, WINDOW_SIZE_MS_PIXELS):
        windows = WindowBatch.from_pair(pair, geometry, [box])
        bands, ms_valid = align_bands(windows, geometry)
        pan_low, pan_valid = windows.degrade_pan(geometry)
        valid = (ms_valid & pan_valid)[0, 0]
        local = geometry.get_batch_geometry(windows.pan_boxes, [box])
        ms, corner = local.resample_to_grid(windows.ms)[0], local.resampler.corner[0, 0]
        native = NativePair(windows.pan[0], ms, valid, corner, geometry.ratio, geometry.blur, basis)
        yield SourceImage(bands[0], valid, pan_low[0], geometry), native


class PatchBatch(NamedTuple):
    """Patch i belongs to sensor i % sensor_count. The patches of a sensor share one source."""

    bands: Tensor  # at unit mean; the bands of a source repeat to fill the axis
    pan: Tensor  # the first band if the source has no PAN
    band_count: Tensor  # (patches, 1)
    has_pan: Tensor  # (patches, 1, 1, 1)


def repeat_per_patch(per_sensor: Tensor) -> Tensor:
    return torch.cat([per_sensor] * PATCHES_PER_SENSOR)


def group_by_sensor(patches: Tensor) -> Tensor:
    """Reshape (patches, bands, rows, columns) to (sensors, bands, pixels)."""
    return patches.unflatten(0, (PATCHES_PER_SENSOR, -1)).permute(1, 2, 0, 3, 4).flatten(2)


class PatchSampler:
    """Stores all sources in one flat tensor on `device`, so that a batch is a single gather."""

    def __init__(
        self,
        sources: Sequence[SourceImage],
        weights: Sequence[float],
        size: int,
        device: torch.device,
    ) -> None:
        pixels, corner_offsets, table, table_weights = [], [], [], []
        first_pixel = first_corner = 0
        for source, weight in zip(sources, weights, strict=True):
            if not len(corners := find_valid_corners(source.valid, size + PATCH_STRIDE - 1)):
                continue
            layers = source.layers * source.valid
            mean = layers.abs().sum((1, 2), True).clamp_min(1e-30) / source.valid.sum()
            # Centered on zero, where float16 is most precise.
            pixels.append((layers / mean - 1).half().flatten().to(device))
            width, area = layers.shape[2], source.valid.numel()
            corner_offsets.append((first_pixel + corners[:, 0] * width + corners[:, 1]).to(device))
            table.append([len(source.bands), len(layers), first_corner, len(corners), width, area])
            table_weights.append(weight)
            first_pixel, first_corner = first_pixel + layers.numel(), first_corner + len(corners)
        self.size, self.device = size, device
        self._pixels, self._corner_offsets = torch.cat(pixels), torch.cat(corner_offsets)
        self._table = torch.tensor(table, device=device)
        self._weights = torch.tensor(table_weights, device=device)
        self._max_band_count = max(row[0] for row in table)

    def sample_patches(self, sensor_count: int, requested_band_count: int = 1) -> PatchBatch:
        """Return patches with random flips and transposition."""
        with self.device:
            penalty = torch.where(self._table[:, 0] < requested_band_count, FEW_BANDS_WEIGHT, 1.0)
            selected = (self._weights * penalty).multinomial(sensor_count, replacement=True)
            rows = repeat_per_patch(self._table[selected])
            band_count, layer_count, first_corner, corner_count, width, area = rows.split(1, 1)
            shape, steps = (len(rows), 1), torch.arange(self.size)
            corner = self._corner_offsets[first_corner + torch.randint(2**31, shape) % corner_count]
            y, x = (
                torch.where(torch.rand(shape) < 0.5, steps, steps.flip(0))
                + torch.randint(PATCH_STRIDE, shape)
                for _ in range(2)
            )
            offsets = (corner + y * width)[:, :, None] + x[:, None]
            offsets = torch.where(torch.rand(*shape, 1) < 0.5, offsets, offsets.mT)
            band_layers = torch.arange(self._max_band_count) % band_count
            layers = torch.cat([band_layers, band_count % layer_count], 1)
        values = self._pixels[(layers * area)[:, :, None, None] + offsets[:, None]].float() + 1
        has_pan = (layer_count > band_count)[:, :, None, None]
        return PatchBatch(values[:, :-1], values[:, -1:], band_count, has_pan)
