"""A pool of training samples of one shape, so that a CUDA graph serves all ratios and band counts.

Bands are repeated and the MS is mirrored to a fixed size. Each resampling operation becomes a pair
of dense matrices per sample, so the engine's own reconstruction and losses apply to mixed batches.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from siupan_core.model.basis import SpectralBasis
from siupan_core.model.cells import CELL_SIZE
from siupan_core.model.conditioning import Conditioning, NetworkInput, compute_conditioning
from siupan_core.sensor.resampler import GridResampler, Operation
from siupan_core.training.batches import Batch

Samples = dict[str, Tensor]  # every tensor has the same leading batch axis

TO_MS_OPERATIONS: dict[Operation, int] = {"degrade": 1, "from_cells": CELL_SIZE}  # with their steps
TO_PAN_OPERATIONS: dict[Operation, int] = {
    "upsample": 1,
    "deconvolve": 1,
    "upsample_gaussian": CELL_SIZE,
}


class SamplePool:
    """A ring buffer of `batch_count` equal batches."""

    def __init__(self, create_batch: Callable[[], Samples], batch_count: int) -> None:
        self._tensors: Samples = {}
        self._batch_count, self._insert_count = batch_count, 0
        for _ in range(batch_count):
            self.insert_batch(create_batch())

    def insert_batch(self, samples: Samples) -> None:
        """Overwrite the oldest batch. A non-finite sample is replaced by a finite one."""
        sums = torch.stack([value.reshape(len(value), -1).sum(1) for value in samples.values()])
        is_finite = sums.isfinite().all(0)
        indices = torch.arange(len(is_finite), device=is_finite.device)
        indices = torch.where(is_finite, indices, is_finite.int().argmax())
        for name, value in samples.items():
            if name not in self._tensors:
                self._tensors[name] = value.new_empty(self._batch_count, *value.shape)
            self._tensors[name][self._insert_count % self._batch_count] = value[indices]
        self._insert_count += 1

    def sample_batch(self, batch_size: int) -> Samples:
        tensors = {name: value.flatten(0, 1) for name, value in self._tensors.items()}
        first = next(iter(tensors.values()))
        indices = torch.randint(len(first), (batch_size,), device=first.device)
        return {name: value.index_select(0, indices) for name, value in tensors.items()}


@dataclass(frozen=True, eq=False)
class DenseResampler(GridResampler):
    """`matrices` holds each operation as (batch, vertical and horizontal, outputs, inputs)."""

    matrices: Samples = field(default_factory=dict)

    def _resample(self, operation: Operation, step: int, image: Tensor) -> Tensor:
        for axis in (1, 0):  # flattening the bands avoids a copy of the matrices for each
            product = image.flatten(1, 2) @ self.matrices[operation][:, axis].mT
            image = product.unflatten(1, image.shape[1:3]).mT
        return image.contiguous()


def repeat_bands(image: Tensor, band_count: int) -> Tensor:
    return image[:, torch.arange(band_count, device=image.device) % image.shape[1]]


def pack_basis(basis: SpectralBasis, band_count: int) -> Samples:
    """Repeated bands are synthesized like their originals, and take no part in the analysis."""
    names = "ms_mean", "ms_scale", "ms_dark", "injection_gain", "synthesis"
    samples = basis._asdict() | {k: repeat_bands(getattr(basis, k), band_count) for k in names}
    return samples | {"analysis": F.pad(basis.analysis, (0, band_count - basis.analysis.shape[2]))}


def unpack_basis(samples: Samples) -> SpectralBasis:
    return SpectralBasis(*(samples[name] for name in SpectralBasis._fields))


@torch.no_grad()
def pack_batch(batch: Batch, band_count: int) -> Samples:
    """Return everything that the fusion loss needs and that does not depend on the weights."""
    inputs, padded_size, size = batch.to_network_input(), batch.pan.shape[3] // 2, batch.ms.shape[3]
    mirrored = torch.arange(padded_size, device=batch.ms.device) % (2 * size)
    mirrored = mirrored.minimum(2 * size - 1 - mirrored)
    samples = compute_conditioning(inputs)._asdict() | pack_basis(batch.basis, band_count)
    samples["pan"] = inputs.pan
    for name, image in {"residual": inputs.residual, "ms": inputs.ms}.items():
        samples[name] = repeat_bands(image, band_count)[..., mirrored, :][..., mirrored]
    if batch.target is not None:
        samples["target"] = repeat_bands(batch.target, band_count)
    for operation, step in (TO_MS_OPERATIONS | TO_PAN_OPERATIONS).items():
        matrices = torch.cat(batch.resampler.build_matrices(operation, step), 1).float()
        if operation in TO_MS_OPERATIONS:
            samples[operation] = matrices[:, :, mirrored]
        else:
            samples[operation] = F.pad(matrices, (0, padded_size - size))
    return {name: value.expand(len(batch.pan), *value.shape[1:]) for name, value in samples.items()}


def unpack_samples(samples: Samples) -> tuple[NetworkInput, Conditioning]:
    """The geometry and `pan_low`, which only the conditioning needs, are left empty."""
    pan, residual, ms = samples["pan"], samples["residual"], samples["ms"]
    empty = pan.new_empty(0)
    resampler = DenseResampler((0, 0), (0, 0), (0, 0), empty, empty, samples)
    inputs = NetworkInput(pan, empty, residual, ms, resampler, unpack_basis(samples))
    return inputs, Conditioning(*(samples[name] for name in Conditioning._fields))
