"""Images backed by NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import SiupanError, require
from .box import Box
from .categorical import is_declared_categorical
from .copying import BandSource, BandStack, StoredBand, StoredImage
from .masks import MAX_VALID_MAGNITUDE, create_masked_block, intersect_masks
from .nodata import NodataImage
from .pair import BandKind, Block, Pair, Placement
from .wrappers import MeanImage, find_spectral_bands, select_spectral_bands

RATIO_LIMITS = 1.5, 16  # of the MS pixel size to the PAN pixel size


class ArrayImage:
    """An array of (bands, rows, columns) whose masked, non-finite and huge values are nodata."""

    def __init__(self, name: str, values: NDArray[Any]) -> None:
        self.name, self.values = name, values
        self.band_count, self.box = len(values), Box(0, 0, *values.shape[1:])

    def read(self, box: Box) -> Block:
        window = self.values[:, *box.slices]
        values = np.ma.getdata(window)
        invalid = np.ma.getmask(window) | ~(np.abs(values) < np.float32(MAX_VALID_MAGNITUDE))
        return create_masked_block(values, intersect_masks(~invalid.any(0)))


def create_array_image(
    name: str, values: NDArray[Any], inpaint: bool = False, band_names: Sequence[str] = ()
) -> NodataImage:
    """Wrap a user's (bands, rows, columns) array, with detection of untagged fill and defects."""

    def read_raw(box: Box) -> Block:
        window = values[:, *box.slices]
        if np.ma.is_masked(window):
            window = np.ma.filled(window.astype(np.result_type(window, np.float32)), np.nan)
        return Block(np.ma.getdata(window), None)

    box, nodata = Box(0, 0, *values.shape[1:]), [()] * len(values)
    declared = [
        BandKind.CATEGORICAL if is_declared_categorical(n, {}) else None for n in band_names
    ]
    zero_collar = not np.ma.isMaskedArray(values)
    return NodataImage(name, box, read_raw, nodata, zero_collar, inpaint, declared)


def create_array_pair(
    pan: NDArray[Any], ms: NDArray[Any], placement: Placement | None = None
) -> Pair:
    return create_array_stack(pan, ms, placement).pairs[0]


def create_array_stack(
    pan: NDArray[Any],
    ms: NDArray[Any],
    placement: Placement | None = None,
    band_names: Sequence[str] = (),
) -> BandStack:
    """Validate and pair the arrays. Without `placement`, their footprints are assumed equal."""
    pan, ms = (array[None] if array.ndim == 2 else array for array in (pan, ms))
    if pan.ndim != 3 or ms.ndim != 3 or not (pan.size and ms.size):
        raise SiupanError(
            f"The PAN array has shape {pan.shape} and the MS array {ms.shape}; "
            "pass (rows, columns) for the PAN and (bands, rows, columns) for the MS."
        )
    if pan.dtype.kind not in "iuf" or ms.dtype.kind not in "iuf":
        raise SiupanError(f"The PAN is {pan.dtype} and the MS {ms.dtype}; pass real numbers.")
    footprint_assumed = placement is None
    placement = placement or Placement(pan.shape[2] / ms.shape[2], pan.shape[1] / ms.shape[1])
    low, high = RATIO_LIMITS
    if not (low <= placement.ratio_x <= high and low <= placement.ratio_y <= high):
        raise SiupanError(
            f"An MS pixel spans {placement.ratio_x:.3g} x {placement.ratio_y:.3g} PAN pixels, not "
            f"{low} to {high}; pass the PAN first, and the MS with its bands on the first axis."
        )
    high_res = create_array_image("the PAN array", pan, inpaint=True)
    guides = high_res if len(pan) == 1 else select_spectral_bands(high_res, high_res.kinds)
    image = create_array_image("the MS array", ms, band_names=band_names)
    spectral, kinds = find_spectral_bands(image.kinds), image.kinds
    require(bool(spectral), f"The MS bands {band_names} are all categorical; add a spectral band.")
    origin, ratios = (placement.left, placement.top), (placement.ratio_x, placement.ratio_y)
    stored = StoredImage(
        image.box, ms.dtype, image.read_stored, lambda points: (points - origin) / ratios
    )
    pair = Pair(
        guides if guides.band_count == 1 else MeanImage(guides),
        select_spectral_bands(image, kinds),
        placement,
        footprint_assumed,
        band_numbers=tuple(index + 1 for index in spectral),
    )
    return BandStack(
        guides=guides,
        pairs=[pair],
        band_sources=[BandSource(0, spectral.get(index)) for index in range(len(kinds))],
        stored_bands=[StoredBand(stored, index, kind) for index, kind in enumerate(kinds)],
    )
