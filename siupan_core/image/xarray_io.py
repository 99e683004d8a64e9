"""Conversion between xarray objects and georeferenced NumPy arrays. xarray is optional."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ..errors import SiupanError, require

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

XarrayImage: TypeAlias = "DataArray | Dataset"

X_NAMES, Y_NAMES = ("x", "lon", "longitude", "xc"), ("y", "lat", "latitude", "yc")
NODATA_KEYS = "_FillValue", "nodata", "missing_value"
STALE_KEYS = (*NODATA_KEYS, "transform", "resolution", "spec")  # invalid for the fused image
GRID_TOLERANCE_PIXELS = 0.02  # maximum deviation of a coordinate from a regular grid


class GeoArray(NamedTuple):
    values: NDArray[Any]  # (bands, rows, columns); masked if a nodata value is declared
    names: list[str]  # per band; "" if unknown
    transform: NDArray[np.float64] | None = None  # 3 x 3, from (column, row, 1) to map coordinates
    crs: str | None = None
    scales: Sequence[tuple[float, float]] = ()  # (scale, offset) per band, not yet applied


def is_xarray(image: object) -> TypeGuard[XarrayImage]:
    """Return whether `image` is a DataArray or a Dataset, without importing xarray."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(image, xarray.DataArray | xarray.Dataset)


def _find_key(keys: Any, names: Sequence[str]) -> Any:
    return next((key for name in names for key in keys if str(key).lower() == name), None)


def _list_variables(image: Any) -> list[DataArray]:
    """Return a DataArray, or a Dataset's image variables, as ([bands,] rows, columns)."""
    arrays = [image] if hasattr(image, "ndim") else [x for x in image.values() if x.ndim > 1]
    require(bool(arrays), "The xarray Dataset has no image; pass variables over y and x.")
    variables = []
    for array in arrays:
        prefix = f"The xarray object has dims={array.dims}"
        require(array.ndim > 1, f"{prefix}; it needs both y and x.")
        y = _find_key(array.dims, Y_NAMES) or array.dims[-2]
        x = _find_key(array.dims, X_NAMES) or array.dims[-1]
        # The longest remaining dimension is the band axis.
        extra_dims = sorted((d for d in array.dims if d not in (y, x)), key=array.sizes.get)[:-1]
        if any(array.sizes[dim] != 1 for dim in extra_dims):
            raise SiupanError(f"{prefix}; take one image from it, as with .isel(time=0).")
        variables.append(array.squeeze(extra_dims).transpose(..., y, x))
    grids = list(dict.fromkeys(variable.dims[-2:] for variable in variables))
    require(len(grids) == 1, f"The xarray Dataset has different grids, {grids}; select one grid.")
    return variables


def _compute_affine_row(coordinate: DataArray, variable: DataArray) -> NDArray[np.float64]:
    """Return the coordinate's step per column and per row, and its value at the top left corner."""
    centers = coordinate.broadcast_like(variable).transpose(..., *variable.dims[-2:]).to_numpy()
    centers = centers[(0,) * (centers.ndim - 2)]
    lines = centers[0].astype(float), centers[:, 0].astype(float)
    steps = [(line[-1] - line[0]) / (len(line) - 1) for line in lines]
    errors = np.concatenate([line - np.linspace(line[0], line[-1], len(line)) for line in lines])
    rounding = np.spacing(np.abs(centers[[0, -1]]).max())  # 0.5 m for float32 northings
    require(
        any(steps) and np.abs(errors).max() <= GRID_TOLERANCE_PIXELS * np.hypot(*steps) + rounding,
        f"The coordinate '{coordinate.name}' is not evenly spaced; resample to a regular grid.",
    )
    return np.array([*steps, lines[0][0] - sum(steps) / 2])


def _compute_transform(variable: DataArray) -> NDArray[np.float64] | None:
    """Derive the transform from the coordinates, since slicing does not update the attribute."""
    y, x = (str(dim).lower() for dim in variable.dims[-2:])
    keys = [_find_key(variable.coords, names) for names in ((*X_NAMES, x), (*Y_NAMES, y))]
    if None in keys or min(variable.shape[-2:]) < 2:
        return None
    transform = np.array([*(_compute_affine_row(variable[k], variable) for k in keys), (0, 0, 1)])
    # stackstac, which sets "spec", labels pixel corners by default; only its transform shows that.
    if {"spec", "transform"} <= variable.attrs.keys():
        stored = variable.attrs["transform"]
        origin = np.linalg.solve(transform, (stored[2], stored[5], 1))
        if np.abs(origin[:2] % 1 - 0.5).max() < GRID_TOLERANCE_PIXELS:
            transform[:, 2] = transform @ (0.5, 0.5, 1)
    return transform


def _find_crs(image: XarrayImage) -> str | None:
    items = [*image.coords.values(), *getattr(image, "data_vars", {}).values(), image]
    values = (item.attrs.get(key) for key in ("crs_wkt", "spatial_ref", "crs") for item in items)
    return next((str(crs) for crs in values if crs is not None), None)


def _count_bands(variable: DataArray) -> int:
    return len(variable) if variable.ndim == 3 else 1


def _get_band_names(variable: DataArray) -> list[str]:
    labels = variable[variable.dims[0]].to_numpy() if variable.ndim == 3 else None
    for candidate in (labels, variable.name, variable.attrs.get("long_name")):
        names = np.ravel(np.array(candidate, object)).tolist()
        if len(names) == _count_bands(variable) and all(isinstance(name, str) for name in names):
            return names
    return [""] * _count_bands(variable)


def from_xarray(image: XarrayImage) -> GeoArray:
    """Return the pixels of `image`, masked where they equal its nodata value, and its metadata."""
    variables, arrays, names, scales = _list_variables(image), [], [], []
    for variable in variables:
        array, attrs = variable.to_numpy().reshape(-1, *variable.shape[-2:]), variable.attrs
        nodata = [attrs[key] for key in NODATA_KEYS if attrs.get(key) is not None]
        arrays.append(np.ma.masked_array(array, np.isin(array, nodata)) if nodata else array)
        names += _get_band_names(variable)
        scales += [(attrs.get("scale_factor", 1.0), attrs.get("add_offset", 0.0))] * len(array)
    concatenate = np.ma.concatenate if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate
    values = arrays[0] if len(arrays) == 1 else concatenate(arrays)
    return GeoArray(values, names, _compute_transform(variables[0]), _find_crs(image), scales)


def _filter_attributes(attrs: dict[Any, Any]) -> dict[Any, Any]:
    return {k: v for k, v in attrs.items() if k not in STALE_KEYS and "STATISTICS_" not in str(k)}


def _create_variable(
    template: DataArray, bands: list[int], values: NDArray[np.float32], grid: DataArray
) -> DataArray:
    """Return `values` with the labels of `template` at `bands`, and the coordinates of `grid`."""
    labels = template.isel(dict.fromkeys(template.dims[-2:], 0), drop=True)
    labels, values = (labels[bands], values) if template.ndim == 3 else (labels, values[0])
    attrs, spatial_dims = _filter_attributes(template.attrs), grid.dims[-2:]
    if isinstance(attrs.get("long_name"), tuple | list):
        attrs["long_name"] = tuple(attrs["long_name"][band] for band in bands)
    coords = {key: coordinate.variable for key, coordinate in labels.coords.items()}
    for key, coordinate in grid.coords.items():
        if set(coordinate.dims) & set(spatial_dims) or "crs_wkt" in coordinate.attrs:
            coords[key] = coordinate.variable
    return type(template)(values, coords, (*labels.dims, *spatial_dims), template.name, attrs)


def to_xarray(
    fused: NDArray[np.float32], bands: Sequence[int], pan: XarrayImage, ms: XarrayImage
) -> XarrayImage:
    """Return `fused`, which contains the MS `bands`, with the MS's labels on the PAN's grid."""
    from xarray import DataArray, Dataset

    grid, templates = _list_variables(pan)[0], _list_variables(ms)
    if isinstance(ms, DataArray):
        return _create_variable(templates[0], list(bands), fused, grid)
    variables, start = {}, 0
    for template in templates:
        stop = start + _count_bands(template)
        if positions := [i for i, band in enumerate(bands) if start <= band < stop]:
            indices = [bands[i] - start for i in positions]
            variables[template.name] = _create_variable(template, indices, fused[positions], grid)
        start = stop
    return Dataset(variables, attrs=_filter_attributes(ms.attrs))
