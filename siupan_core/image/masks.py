"""Valid-pixel masks. None stands for a mask that is True everywhere."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .pair import Block, Mask
from .tiling import SAMPLE_CELL_SIZE, distribute_windows

if TYPE_CHECKING:
    from torch import Tensor

AnyMask = TypeVar("AnyMask", Mask, "Tensor")

# Fill values near the float32 limits are often untagged, or tagged with too few digits to match.
MAX_VALID_MAGNITUDE = 1e30


def get_sample_boxes(box: Box, count_per_axis: int = 6) -> list[Box]:
    """Return the windows from which an image's content is classified."""
    return distribute_windows(box, count_per_axis, SAMPLE_CELL_SIZE)


def intersect_masks(*masks: AnyMask | None) -> AnyMask | None:
    """Return the logical AND of `masks`, or None if each is None or an all-True NumPy array.

    Tensors are not tested for all True, because that would synchronize with the GPU.
    """
    valid = None
    for mask in masks:
        if mask is not None and not (isinstance(mask, np.ndarray) and mask.all()):
            valid = mask if valid is None else valid & mask
    return valid


def find_bounding_box(mask: Mask, box: Box) -> Box:
    """Return the smallest part of `box`, which `mask` covers, that has all of its true pixels."""
    rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
    top, left = box.top + rows[0], box.left + columns[0]
    return Box(top, left, box.top + rows[-1] + 1, box.left + columns[-1] + 1)


def can_represent_value(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind == "f":
        return not np.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def compute_band_mask(band: NDArray[Any], nodata: Sequence[float]) -> Mask | None:
    """Return where `band` is not in `nodata`, not NaN, and below `MAX_VALID_MAGNITUDE`."""
    masks = [
        band != band.dtype.type(value)
        for value in nodata
        if abs(value) < MAX_VALID_MAGNITUDE and can_represent_value(band.dtype, value)
    ]
    if band.dtype.kind == "f":
        masks.append(np.abs(band) < np.float32(MAX_VALID_MAGNITUDE))
    return intersect_masks(*masks)


def compute_block_mask(block: Block, index: int, nodata: Sequence[float]) -> Mask | None:
    """Return where band `index` of `block`, which may have one mask per band, has data."""
    values, valid = block
    valid = valid[index] if valid is not None and valid.ndim == 3 else valid
    return intersect_masks(valid, compute_band_mask(values[index], nodata))


def expand_mask(valid: Mask | None, shape: tuple[int, ...]) -> Mask:
    """Return a read-only mask of `shape`, such as one per band."""
    return np.broadcast_to(np.True_ if valid is None else valid, shape)


def cast_values(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Round and clip `values` to `dtype`. Every value that `dtype` can represent is unchanged."""
    if dtype.kind != "f" and not np.can_cast(values.dtype, dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if values.dtype.kind == "f":
            values = np.nan_to_num(values).round().astype(np.float64)
            values = values.clip(low, np.nextafter(high + 1.0, 0))
        else:
            limits = np.iinfo(values.dtype)
            values = values.clip(max(low, limits.min), min(high, limits.max))
    return values.astype(dtype, copy=False)


def create_masked_block(values: NDArray[Any], valid: Mask | None) -> Block:
    """Return a block of `values` with the invalid pixels set to zero."""
    return Block(values if valid is None else np.where(valid, values, 0), valid)
