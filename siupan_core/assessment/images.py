"""The images of an assessment on the PAN grid, and the interpolation and Brovey baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import require
from ..image.box import Box
from ..image.pair import Block, Image, Pair
from ..image.tensors import gather_valid_pixels, read_padded
from ..image.wrappers import ImageWrapper
from ..model.conditioning import MS_FILL_SIGMAS
from ..sensor.filters import compute_masked_mean, degrade_masked, fill_nodata_edges
from ..sensor.geometry import SensorGeometry, WindowGeometry
from ..sensor.kernels import POLYNOMIAL_TAPS

MaskedTensor = tuple[Tensor, Tensor | None]  # values and valid mask, as from `read_padded`
PixelArray = NDArray[np.float32]  # (bands, rows, columns), with NaN for nodata

MIN_COVERAGE = 0.9  # fraction of an MS pixel's PSF that must be on valid high-resolution pixels
MAX_BROVEY_RATIO = 10  # the ratio is unbounded where the MS intensity approaches zero


class OffsetImage(NamedTuple):
    """An image that covers `box` of the PAN grid, and is read in PAN coordinates."""

    image: Image
    box: Box

    def read(self, box: Box) -> MaskedTensor:
        return read_padded(self.image, box.relative_to(self.box))


class BandSubsetImage(ImageWrapper):
    """The zero-based `bands` of `source`, as (value - offset) / gain."""

    def __init__(
        self,
        source: Image,
        bands: Sequence[int],
        gains: Sequence[float] = (1,),
        offsets: Sequence[float] = (0,),
    ) -> None:
        super().__init__(source, len(bands))
        self.bands = list(bands)
        self.gains, self.offsets = np.array([gains, offsets], np.float32)[..., None, None]

    def read(self, box: Box) -> Block:
        values, valid = self.source.read(box)
        if (self.gains == 1).all() and not self.offsets.any():
            return Block(values[self.bands], valid)
        return Block((values[self.bands] - self.offsets) / self.gains, valid)


@dataclass(frozen=True)
class AssessmentInputs:
    pair: Pair
    fused: OffsetImage
    reference: OffsetImage | None = None
    band_subset: Sequence[int] | None = None  # the MS bands in `fused` and `reference`; default all

    @property
    def bands(self) -> Sequence[int]:
        return self.band_subset or range(self.pair.ms.band_count)

    def __post_init__(self) -> None:
        for image, _ in filter(None, (self.fused, self.reference)):
            require(
                image.band_count == len(self.bands),
                f"'{image.name}' has {image.band_count} band(s) and '{self.pair.ms.name}' has "
                f"{len(self.bands)}; pass images with the same bands in the same order.",
            )


def to_nan_array(values: Tensor, valid: Tensor | None) -> PixelArray:
    return (values if valid is None else values.masked_fill(~valid, np.nan))[0].numpy()


def read_nan_array(image: Image, box: Box | None = None) -> PixelArray:
    return to_nan_array(*read_padded(image, box or image.box))


def select_pair_bands(
    pair: Pair, geometry: SensorGeometry, bands: Sequence[int]
) -> tuple[Pair, SensorGeometry]:
    shifts = geometry.band_shifts and tuple(geometry.band_shifts[band] for band in bands)
    return replace(pair, ms=BandSubsetImage(pair.ms, bands)), replace(geometry, band_shifts=shifts)


def degrade_valid(window: WindowGeometry, image: Tensor, valid: Tensor | None) -> MaskedTensor:
    """Degrade the `valid` pixels to the MS samples; mask those below `MIN_COVERAGE` in any band."""
    degraded, coverage = degrade_masked(window.degrade, image, valid, MIN_COVERAGE)
    return degraded, None if coverage is None else (coverage > MIN_COVERAGE).all(1, True)


def resample_filled(window: WindowGeometry, ms: Tensor, valid: Tensor | None) -> Tensor:
    """Resample `ms` to the regular MS grid, without ringing next to nodata."""
    return window.resample_to_grid(fill_nodata_edges(ms, valid, max(MS_FILL_SIGMAS)))


def interpolate_ms(pair: Pair, geometry: SensorGeometry, box: Box) -> MaskedTensor:
    """Upsample the MS to `box` of the PAN grid. The result is not masked where the MS is nodata."""
    support = box.add_margin(math.ceil(POLYNOMIAL_TAPS / 2 * max(geometry.ratio)))
    ms_box, window = geometry.locate_window(box, support)
    return window.resampler.upsample(resample_filled(window, *read_padded(pair.ms, ms_box))), None


def fuse_brovey(pair: Pair, geometry: SensorGeometry, box: Box) -> MaskedTensor:
    """Return the interpolated MS times PAN / intensity, where the intensity is the band mean.

    The PAN is first matched to the mean and variance of the intensity, so its units do not matter.
    """
    ms, (pan, valid) = interpolate_ms(pair, geometry, box)[0], read_padded(pair.pan, box)
    intensity = ms.mean(1, True)
    blurred_pan = compute_masked_mean(pan, max(geometry.blur) * pair.placement.ratio, valid)
    mask = (intensity > 0) & (True if valid is None else valid)
    values = gather_valid_pixels(torch.cat([blurred_pan, intensity], 1), mask)
    mean = values.mean(1)
    deviation = (values - mean[:, None]).norm(dim=1)
    ratio = ((pan - mean[0]) * (deviation[1] / deviation[0]) + mean[1]) / intensity
    return ms * ratio.nan_to_num(1).clamp(0, MAX_BROVEY_RATIO), valid


BASELINES = {"brovey": fuse_brovey, "interpolation": interpolate_ms}
