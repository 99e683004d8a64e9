"""The destination of fused tiles, and rounding and clipping to its data type."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..image.bands import PixelSample
from ..image.box import Box
from ..image.pair import Mask
from ..image.tensors import download_tensor, upload_tensor
from ..model.basis import SpectralBasis
from ..sensor.filters import apply_gaussian_blur

MAX_CLIPPING_BIAS = 0.003  # fraction of a band's mean; above it, clipped values are redistributed
REDISTRIBUTION_SIGMA_MS_PIXELS, REDISTRIBUTION_ITERATIONS = 0.6, 3


def _split_bands(values: Tensor) -> Sequence[Tensor]:
    """Split `values` into groups of bands: one band fits a CPU's cache, and a GPU prefers all."""
    return values.split(1) if values.is_cpu else [values]


class DtypeRange(NamedTuple):
    """The minimum and maximum of an integer type; infinite for a floating-point type."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_dtype(cls, dtype: np.dtype[Any]) -> "DtypeRange":
        is_integer = dtype.kind in "iu"
        return cls(float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)) if is_integer else cls()

    def quantize(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.clamp(values, self.low, self.high, out=out).round_()

    def iterate_clipped_masks(self, values: Tensor) -> Iterator[Tensor]:
        """Yield masks (bands, rows, columns) of the values that round out of the range."""
        low, high = self.low - 0.5, self.high + 0.5
        for bands in () if self == UNBOUNDED else _split_bands(values):
            if not (bands.is_cpu and bands.amin() >= low and bands.amax() <= high):  # a fast test
                yield (bands < low) | (bands > high)


UNBOUNDED = DtypeRange()


class TileSink(NamedTuple):
    """The callbacks that receive fused tiles, and the data types of the MS and the output."""

    write: Callable[[Box, NDArray[Any], Mask | None], None]  # accepts float32 or `dtype`
    dtype: np.dtype[Any] = np.dtype("float32")
    ms_range: DtypeRange = UNBOUNDED
    includes_tile: Callable[[Box], bool] = lambda box: True  # other tiles are skipped
    write_quality: Callable[[Box, NDArray[np.float32]], None] | None = None
    is_picture: bool = False

    @property
    def output_range(self) -> DtypeRange:
        return DtypeRange.from_dtype(self.dtype)

    def simulate_storage(self, values: Tensor) -> Tensor:
        """Return `values` as stored; rounding is negligible, and skipped, for an integer MS."""
        if self.ms_range == UNBOUNDED != self.output_range:
            return self.output_range.quantize(values)
        return values.clamp(*self.output_range)

    def count_clipped_values(self, values: Tensor, valid: Tensor | None) -> int:
        """Count the `valid` values beyond a limit of `dtype` that is tighter than the MS's."""
        low, high = self.output_range
        limits = DtypeRange(
            low if low > self.ms_range.low else -math.inf,
            high if high < self.ms_range.high else math.inf,
        )
        masks = limits.iterate_clipped_masks(values)
        if valid is not None:
            masks = (mask & upload_tensor(valid, mask.device) for mask in masks)
        return sum(int(mask.count_nonzero()) for mask in masks)

    def to_array(self, values: Tensor) -> NDArray[Any]:
        """Convert `values` for `write`, overwriting them.

        8-bit and 16-bit integers are quantized on the device, to transfer fewer bytes from a GPU.
        """
        if self.dtype.kind == "f" or self.dtype.itemsize > 2 or values.is_mps:  # MPS lacks uint16
            return download_tensor(values)
        quantized = torch.empty_like(values, dtype=getattr(torch, self.dtype.name))
        for bands, out in zip(_split_bands(values), _split_bands(quantized), strict=True):
            out.copy_(self.output_range.quantize(bands, out=bands))
        return download_tensor(quantized)


def has_clipping_bias(limits: DtypeRange, pixels: PixelSample, basis: SpectralBasis) -> bool:
    """Return whether clipping the injected detail to `limits` would bias the mean of a band.

    `pixels` must represent the whole MS: the registered samples avoid snow and cloud.
    """
    if limits == UNBOUNDED:
        return False
    values = torch.from_numpy(pixels[:, ::7])
    sigma = basis.injection_gain.view(-1, 1).abs() + 1e-30
    z = (torch.minimum(values - limits.low, limits.high - values) / sigma).clamp(0, 10)
    # The expected excess of Gaussian detail over a limit that is z standard deviations away.
    excess = sigma * ((-0.5 * z**2).exp() / math.tau**0.5 - z * torch.special.ndtr(-z))
    return bool((excess.mean(1) > MAX_CLIPPING_BIAS * values.abs().mean(1)).any())


def redistribute_excess(fused: Tensor, limits: DtypeRange, ratio: float) -> Tensor:
    """Diffuse the excess over `limits` into neighbouring pixels, which preserves the local mean."""
    sigma = REDISTRIBUTION_SIGMA_MS_PIXELS * ratio
    for _ in range(REDISTRIBUTION_ITERATIONS):
        clipped = fused.clamp(*limits)
        fused = apply_gaussian_blur(fused.sub_(clipped), sigma).add_(clipped)
    return fused
