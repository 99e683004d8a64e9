"""Training batches: native patches, and reduced-resolution pairs whose target is the source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..model.basis import SpectralBasis, compute_basis
from ..model.conditioning import NetworkInput, prepare_network_input
from ..sensor.filters import apply_highpass
from ..sensor.geometry import SensorGeometry, WindowGeometry
from ..sensor.resampler import GridResampler, create_resampler
from .datasets import (
    PATCH_SIZE,
    PATCH_STRIDE,
    PATCHES_PER_SENSOR,
    NativePair,
    PatchSampler,
    SourceImage,
    find_valid_corners,
    group_by_sensor,
    repeat_per_patch,
)
from .degradations import ParameterSampler, compute_sensor_mean, fit_blur, simulate_ms

Choice = TypeVar("Choice")


def sample_choice(weights: Mapping[Choice, float]) -> Choice:
    index = torch.tensor(list(weights.values()), dtype=torch.float64).multinomial(1)
    return list(weights)[int(index)]


@dataclass(frozen=True, eq=False)
class Batch:
    pan: Tensor
    ms: Tensor
    resampler: GridResampler
    basis: SpectralBasis
    target: Tensor | None  # None for native patches

    def to_network_input(self) -> NetworkInput:
        return prepare_network_input(self.pan, self.ms, WindowGeometry(self.resampler), self.basis)

    def to(self, device: torch.device) -> "Batch":
        target = None if self.target is None else self.target.to(device)
        pan, ms, basis = self.pan.to(device), self.ms.to(device), self.basis.to(device)
        return Batch(pan, ms, self.resampler, basis, target)

    def __getitem__(self, index: slice) -> "Batch":
        corner, blur = self.resampler.corner[index], self.resampler.blur[index]
        resampler = replace(self.resampler, corner=corner, blur=blur)
        basis = SpectralBasis(*(tensor[index] for tensor in self.basis))
        target = None if self.target is None else self.target[index]
        return Batch(self.pan[index], self.ms[index], resampler, basis, target)

    def split_by_patch(self) -> list["Batch"]:
        """Split a simulated batch into batches that contain one patch of every sensor."""
        count = len(self.pan) // PATCHES_PER_SENSOR
        return [self[start : start + count] for start in range(0, len(self.pan), count)]


def simulate_batch(
    pan: Tensor, target: Tensor, ratio: float, blur: Tensor, ms_offset: Tensor | float = 0
) -> Batch:
    """Simulate the MS of `target` and saturation, then estimate the blur and the spectral basis.

    `ms_offset` is a change of the scene that only the MS records.
    """
    random, size = ParameterSampler(len(pan)), pan.shape[-1]
    corner = ratio * (torch.rand(len(pan), 1, 2) - 0.5)
    resampler = create_resampler((size, size), ratio, corner, blur)
    ms = simulate_ms(random, target + ms_offset, resampler)

    def sample_saturation_level(image: Tensor, is_saturated: Tensor) -> Tensor:
        mean = compute_sensor_mean(image)
        deviation = compute_sensor_mean((image - mean).square()).sqrt()
        return torch.where(is_saturated, mean + random.uniform(1.5, 5) * deviation, math.inf)

    can_saturate = random.bernoulli(0.1)
    level = sample_saturation_level(target, can_saturate & random.bernoulli(0.7))
    ms, target = ms.minimum(level), target.minimum(level)
    pan = pan.minimum(sample_saturation_level(pan, can_saturate & random.bernoulli(0.6)))

    resampler = fit_blur(pan, ms, resampler)
    images = torch.cat([resampler.degrade(pan), ms], 1)
    basis = compute_basis(group_by_sensor(images), group_by_sensor(apply_highpass(images)))
    return Batch(pan, ms, resampler, SpectralBasis(*map(repeat_per_patch, basis)), target)


def sample_native_batch(native: NativePair, batch_size: int) -> Batch:
    ratio, size = torch.tensor(native.ratio, dtype=torch.float64), PATCH_SIZE
    columns, rows = (size / ratio).round().int().tolist()
    ms_xy = native.patch_corners[torch.randint(len(native.patch_corners), (batch_size,))].flip(1)
    corner = native.corner + ratio * ms_xy
    jitter = (torch.rand(batch_size, 2) - 0.5) * ratio.clamp_max(PATCH_STRIDE)
    pan_xy = (corner + jitter).round().int()
    pan = torch.stack([native.pan[:, y : y + size, x : x + size] for x, y in pan_xy.tolist()])
    ms = torch.stack([native.ms[:, y : y + rows, x : x + columns] for x, y in ms_xy.tolist()])
    corner, blur = (x.to(pan.device) for x in (corner - pan_xy, torch.tensor([[native.blur]])))
    resampler = GridResampler((size, size), (rows, columns), native.ratio, corner[:, None], blur)
    return Batch(pan, ms, resampler, native.basis, None)


class TrainingDataset(Protocol):
    @property
    def native_pairs(self) -> Sequence[NativePair]: ...

    def sample_reduced_batch(self, sensor_count: int) -> Batch:
        """Return `PATCHES_PER_SENSOR` patches per sensor, with their target."""


class PairDataset:
    """Real pairs, reduced with their own ratio and blur. Skips sources without a full patch."""

    def __init__(
        self, sources: Sequence[SourceImage], pairs: Sequence[NativePair], device: torch.device
    ) -> None:
        self.native_pairs = [pair for pair in pairs if len(pair.patch_corners)]
        self.sampling_weights: dict[tuple[PatchSampler, SensorGeometry], float] = {}
        if device.type == "mps":  # the simulation needs float64, which MPS lacks
            device = torch.device("cpu")
        for source in sources:
            corner_count = len(find_valid_corners(source.valid, PATCH_SIZE + PATCH_STRIDE - 1))
            if corner_count and source.geometry is not None:
                sampler = PatchSampler([source], [1.0], PATCH_SIZE, device)
                self.sampling_weights[sampler, source.geometry] = corner_count

    def sample_reduced_batch(self, sensor_count: int) -> Batch:
        sampler, geometry = sample_choice(self.sampling_weights)
        patches = sampler.sample_patches(sensor_count)
        with sampler.device:
            blur = torch.full((len(patches.pan), 1, 2), sum(geometry.blur) / 2)
            return simulate_batch(patches.pan, patches.bands, geometry.placement.ratio, blur)
