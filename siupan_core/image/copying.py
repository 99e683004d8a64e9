"""The bands of a job, and exact nearest-neighbor copying of those that are not fused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .masks import cast_values
from .pair import BandKind, Block, Image, Mask, Pair
from .positions import PHASE_BITS, PointTransform, transform_centers


@dataclass(frozen=True, eq=False)
class StoredImage:
    """An input image before any resampling, and its position relative to the PAN."""

    box: Box
    dtype: np.dtype[Any]
    read: Callable[[Box], Block]  # with one mask per band; see `NodataImage.read_stored`
    # From PAN pixels, without the measured shift, to those of `box`. None on the PAN's own grid.
    to_source: PointTransform | None = None


class StoredBand(NamedTuple):
    image: StoredImage
    band_index: int  # in `image`
    kind: BandKind


class BandSource(NamedTuple):
    """The band that an output band is computed from."""

    pair_index: int | None  # None on the PAN's grid, as for Sentinel-2's guides, which are copied
    band_index: int | None  # in that pair's MS or in the guides; None unless the band is spectral


@dataclass(frozen=True, kw_only=True)
class BandStack:
    """All input bands, from files or arrays. `guides` and `pairs` have only the spectral ones."""

    guides: Image  # the bands of the high-resolution image
    pairs: Sequence[Pair]  # one per MS grid, finest first, all with the same PAN
    band_sources: Sequence[BandSource]
    stored_bands: Sequence[StoredBand]  # parallel to `band_sources`


def _sample_nearest(
    image: StoredImage, bands: list[int], box: Box, to_pan: PointTransform
) -> tuple[NDArray[Any], Mask] | None:
    """Return `bands` and their masks at the pixel centers of `box`, or None outside `image`."""
    if (to_source := image.to_source) is None:
        values, valid = image.read(box)
        return values[bands], np.asarray(valid)[bands]
    x, y = transform_centers(lambda points: to_source(to_pan(points)), box) >> PHASE_BITS
    # As in the fused bands, the edge is replicated so that a subpixel shift does not crop it.
    top, left, bottom, right = image.box.add_margin(1)
    if not (inside := (x >= left) & (x < right) & (y >= top) & (y < bottom)).any():
        return None
    x, y = x.clip(0, image.box.right - 1), y.clip(0, image.box.bottom - 1)
    rows, columns = y[inside], x[inside]
    source = Box(*map(int, (rows.min(), columns.min(), rows.max() + 1, columns.max() + 1)))
    values, valid = image.read(source)
    indices = (y - source.top) * source.shape[1] + (x - source.left)
    values, valid = (
        array[bands].reshape(len(bands), -1).take(indices, 1, mode="clip")
        for array in (values, np.asarray(valid))
    )
    return values, valid & inside


def copy_stored_bands(
    bands: Mapping[int, StoredBand],
    box: Box,
    to_pan: PointTransform,
    values: NDArray[Any],
    valid: Mask,
) -> None:
    """Write `bands` over `box` into `values` and `valid`, at the positions that are their keys.

    `to_pan` maps the pixels of `box` to PAN pixels without the measured shift. A spectral band of
    the MS is already in `values`, so it only gets its mask.
    """
    for image in {band.image for band in bands.values()}:
        members = {position: band for position, band in bands.items() if band.image is image}
        indices = [band.band_index for band in members.values()]
        if (block := _sample_nearest(image, indices, box, to_pan)) is None:
            valid[list(members)] = False
            continue
        for (position, band), source, mask in zip(members.items(), *block, strict=True):
            if band.kind.is_spectral and image.to_source:
                valid[position] &= mask
            else:
                values[position], valid[position] = cast_values(source, values.dtype), mask
