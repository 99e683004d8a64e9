"""The Python API on NumPy arrays and xarray objects. It does not need rasterio."""

from __future__ import annotations

from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from ..assessment.images import AssessmentInputs, OffsetImage
from ..assessment.results import Assessment
from ..assessment.scoring import assess_fusion
from ..errors import require
from ..fusion.scene import fuse_in_memory, get_band_shift, plan_stack
from ..image.arrays import ArrayImage, create_array_stack
from ..image.bands import select_bands
from ..image.copying import BandStack, StoredBand
from ..image.pair import BandKind, Placement
from ..image.wrappers import find_spectral_bands
from ..image.xarray_io import GRID_TOLERANCE_PIXELS, GeoArray, from_xarray, is_xarray, to_xarray
from ..options import FuseOptions, PairOptions, ShiftOptions
from ..registration.register import build_shift_result, register_scene
from ..results import FusionResult, ShiftResult
from ..runtime.files import StrPath
from ..runtime.progress import Progress, ignore_progress, scale_progress
from ..runtime.torch_state import isolate_torch_state

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

Array: TypeAlias = "NDArray[Any] | DataArray | Dataset"
XarrayT = TypeVar("XarrayT", "DataArray", "Dataset")


@isolate_torch_state()
def estimate_shift_arrays(
    pan: Array,
    ms: Array,
    placement: Placement | None = None,
    *,
    mask: Array | None = None,
    weights: StrPath | None = None,
    device: str = ShiftOptions.device,
) -> ShiftResult:
    """Estimate the shift that aligns `ms` (bands, rows, columns) with `pan` (rows, columns).

    Masked and non-finite values are nodata. Without a `placement`, xarray objects are aligned by
    their coordinates, and other arrays are assumed to have the same footprint. `mask` is on the PAN
    grid, and is true at the pixels to exclude.
    """
    options = PairOptions(weights=weights, device=device)
    inputs, _ = _build_stack(pan, ms, placement, mask, options)
    (pair,) = inputs.pairs
    result = build_shift_result(register_scene(pair, options, ignore_progress), pair.ms.band_count)
    shifts = tuple(get_band_shift(result, source.band_index) for source in inputs.band_sources)
    return replace(result, band_shifts=shifts)


@overload
def fuse_arrays(
    pan: Array,
    ms: NDArray[Any],
    placement: Placement | None = None,
    options: FuseOptions | None = None,
    progress: Progress = ignore_progress,
    *,
    mask: Array | None = None,
) -> tuple[NDArray[np.float32], FusionResult]: ...
@overload
def fuse_arrays(
    pan: DataArray | Dataset,
    ms: XarrayT,
    placement: Placement | None = None,
    options: FuseOptions | None = None,
    progress: Progress = ignore_progress,
    *,
    mask: Array | None = None,
) -> tuple[XarrayT, FusionResult]: ...
@isolate_torch_state()
def fuse_arrays(
    pan: Array,
    ms: Array,
    placement: Placement | None = None,
    options: FuseOptions | None = None,
    progress: Progress = ignore_progress,
    *,
    mask: Array | None = None,
) -> tuple[Array, FusionResult]:
    """Return the fused bands on the PAN grid, in the MS's units and with NaN as nodata.

    The inputs are as for `estimate_shift_arrays`, and `pan` may have several bands. If both are
    xarray objects, the result has the type of `ms` and the coordinates of `pan`. It is float32, or
    float64 if a categorical band has codes that need it.
    """
    options = options or FuseOptions()
    inputs, band_names = _build_stack(pan, ms, placement, mask, options)
    bands = select_bands(options.bands, band_names, inputs.pairs[0].ms.name)
    stack = plan_stack(inputs, bands, options, inputs.guides.box, scale_progress(progress, 0, 0.1))
    dtype = np.float64 if any(map(_has_wide_codes, stack.stored_bands.values())) else np.float32
    fused, result = fuse_in_memory(stack, scale_progress(progress, 0.1, 1), dtype)
    return to_xarray(fused, bands, pan, ms) if is_xarray(pan) and is_xarray(ms) else fused, result


@isolate_torch_state()
def assess_arrays(
    pan: Array,
    ms: Array,
    fused: Array,
    reference: Array | None = None,
    *,
    placement: Placement | None = None,
    mask: Array | None = None,
    options: PairOptions | None = None,
    progress: Progress = ignore_progress,
) -> Assessment:
    """Score `fused` against the pair and an optional `reference`, both on the PAN grid.

    `pan` and `ms` are as for `fuse_arrays`, and `options` as for `assess`.
    """
    options = options or PairOptions()
    stack, _ = _build_stack(pan, ms, placement, mask, options)
    (pair,), kinds = stack.pairs, [band.kind for band in stack.stored_bands]

    def create_image(name: str, array: Array) -> OffsetImage:
        values = _get_pan_grid_values(name, array, pan)
        if len(values) == len(kinds) > pair.ms.band_count:
            values = values[list(find_spectral_bands(kinds))]
        return OffsetImage(ArrayImage(name, values), pair.pan.box)

    reference_image = None if reference is None else create_image("the reference array", reference)
    inputs = AssessmentInputs(pair, create_image("the fused array", fused), reference_image)
    return assess_fusion(inputs, options, progress)[0]


def _has_wide_codes(band: StoredBand) -> bool:
    """Return whether `band` is categorical, with a code that float32 cannot represent."""
    if band.kind is not BandKind.CATEGORICAL or np.can_cast(band.image.dtype, np.float32):
        return False
    values, valid = band.image.read(band.image.box)
    codes = values[band.band_index][np.asarray(valid)[band.band_index]]
    return bool((codes.astype(np.float32) != codes).any())


def _build_stack(
    pan: Array, ms: Array, placement: Placement | None, mask: Array | None, options: ShiftOptions
) -> tuple[BandStack, list[str]]:
    """Return the inputs and the MS band names."""
    require(options.mask is None, f"options.mask is '{options.mask}'; pass an array as mask=.")
    require(not options.cloud_mask, "options.cloud_mask needs a product; pass an array as mask=.")
    pan_array, ms_array = _to_geo_array("the PAN", pan), _to_geo_array("the MS", ms)
    pan_values, ms_values = pan_array.values, ms_array.values
    if placement is None:
        ms_values, placement = _align_to_pan("the MS", ms_array, pan_array)
    stack = create_array_stack(pan_values, ms_values, placement, ms_array.names)
    if mask is not None:
        mask_values = np.ma.filled(_get_pan_grid_values("the mask", mask, pan), 0)
        excluded = (mask_values != 0).any(0, keepdims=True)
        pair = replace(stack.pairs[0], excluded=ArrayImage("the mask", excluded.view(np.uint8)))
        stack = replace(stack, pairs=[pair])
    return stack, ms_array.names


def _to_geo_array(name: str, array: Array) -> GeoArray:
    if is_xarray(array):
        return from_xarray(array)
    require(
        isinstance(array, np.ndarray),
        f"A {type(array).__name__} is not an array; pass {name} as a numpy.ndarray or an xarray "
        "object, or call fuse(), assess() or estimate_shift() with paths.",
    )
    values = np.asanyarray(array)
    values = values[None] if values.ndim == 2 else values
    return GeoArray(values, [""] * len(np.atleast_1d(values)))


def _get_pan_grid_values(name: str, array: Array, pan: Array) -> NDArray[Any]:
    """Return `array` as (bands, rows, columns); raise `SiupanError` if not on the PAN grid."""
    pan_array = _to_geo_array("the PAN", pan)
    values, placement = _align_to_pan(name, _to_geo_array(name, array), pan_array)
    rows, columns = pan_array.values.shape[1:]
    require(
        values.shape[1:] == (rows, columns) and values.dtype.kind in "biuf",
        f"{name.capitalize()} has shape {values.shape} and dtype {values.dtype}; pass real numbers "
        f"of shape (bands, {rows}, {columns}), like the PAN.",
    )
    require(
        not placement or np.allclose(astuple(placement), (1, 1, 0, 0), 0, GRID_TOLERANCE_PIXELS),
        f"The coordinates of {name} are not the PAN's; resample it to the PAN grid.",
    )
    return values


def _align_to_pan(
    name: str, array: GeoArray, pan: GeoArray
) -> tuple[NDArray[Any], Placement | None]:
    """Return the values, flipped to the PAN's axis directions, and their placement if known."""
    if array.transform is None or pan.transform is None:
        return array.values, None
    to_pan_pixels = np.linalg.solve(pan.transform, array.transform)
    (ratio_x, skew_x, left), (skew_y, ratio_y, top), _ = to_pan_pixels
    values, (rows, columns) = array.values, array.values.shape[1:]
    max_skew = max(abs(skew_x) * rows, abs(skew_y) * columns)
    require(
        _has_same_crs(pan, array) and max_skew < GRID_TOLERANCE_PIXELS,
        f"The CRS or the rotation of {name} differs from the PAN's; reproject it, or call fuse(), "
        "assess() or estimate_shift(), which do so.",
    )
    if ratio_x < 0:
        values, left = values[:, :, ::-1], left + ratio_x * columns
    if ratio_y < 0:
        values, top = values[:, ::-1], top + ratio_y * rows
    # Rounding removes floating-point error, so the pixels equal those of an explicit placement.
    return values, Placement(*(round(float(v), 8) for v in (abs(ratio_x), abs(ratio_y), left, top)))


def _has_same_crs(first: GeoArray, second: GeoArray) -> bool:
    if first.crs is None or second.crs is None or first.crs == second.crs:
        return True
    from ..raster.adapters import is_same_crs  # only this case needs rasterio

    return is_same_crs(first.crs, second.crs)
