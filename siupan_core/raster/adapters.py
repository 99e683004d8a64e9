"""Conversion of open rasterio datasets and xarray objects to paths that GDAL can reopen."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import rasterio.shutil
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.vrt import WarpedVRT

from ..errors import SiupanError, require
from ..image.arrays import create_array_image
from ..image.pair import BandKind
from ..image.xarray_io import GeoArray, from_xarray, is_xarray
from ..runtime.files import StrPath
from ..runtime.urls import Url, to_dataset_name
from . import gdal

if TYPE_CHECKING:
    from xarray import DataArray, Dataset


class OpenDataset(Protocol):
    """An open rasterio dataset; rasterio has no type annotations."""

    name: str
    closed: bool


Raster: TypeAlias = "StrPath | OpenDataset | DataArray | Dataset"
Rasters: TypeAlias = "Raster | Iterable[Raster]"


def is_same_crs(first: str, second: str) -> bool:
    """Return whether two definitions, such as WKT and an EPSG code, are the same CRS."""
    try:
        return bool(CRS.from_user_input(first) == CRS.from_user_input(second))
    except gdal.GDAL_ERRORS:
        return False


def to_raster_list(sources: Rasters) -> list[Raster]:
    is_single = isinstance(sources, str | np.ndarray) or is_xarray(sources)
    return [sources] if is_single or not isinstance(sources, Iterable) else list(sources)  # type: ignore[list-item,arg-type]


@contextmanager
def resolve_dataset_paths(sources: Iterable[Raster]) -> Iterator[list[StrPath]]:
    """Yield a path for each source. One that has no path is copied to a temporary file."""
    with ExitStack() as stack:
        yield [_resolve_path(source, stack) for source in sources]


def list_source_files(sources: Iterable[Raster]) -> list[Path]:
    """Return the files that the objects were opened from, so that no output overwrites them."""
    names: list[str | None] = []
    for source in sources:
        if is_xarray(source):
            arrays = source, *getattr(source, "data_vars", {}).values()
            names += [array.encoding.get("source") for array in arrays]
        else:
            names += getattr(source, "files", [])
    return [Path(name) for name in names if name and not isinstance(to_dataset_name(name), Url)]


def _resolve_path(source: Any, stack: ExitStack) -> StrPath:
    if isinstance(source, str | os.PathLike):
        return source
    type_name = type(source).__name__
    if not is_xarray(source):
        require(
            hasattr(source, "read_masks"),
            f"A {type_name} is not a raster; pass a path, an open rasterio dataset or an xarray "
            "object, or call the function that ends in _arrays.",
        )
        require(not source.closed, f"The dataset '{source.name}' is closed; pass it while open.")
        # Open options such as overview_level change the pixels, and GDAL does not parse zip://.
        if isinstance(source, DatasetReader) and not source.options:
            name = to_dataset_name(source.name)
            if isinstance(name, Url) or "://" not in name:
                return name
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="siupan-")))
    driver, suffix = ("VRT", ".vrt") if isinstance(source, WarpedVRT) else ("GTiff", ".tif")
    path = directory / (type_name + suffix)
    try:
        with gdal.create_env():
            if is_xarray(source):
                _write_array(from_xarray(source), path)
            else:
                rasterio.shutil.copy(source, path, driver=driver)
    except (*gdal.GDAL_ERRORS, TypeError) as error:
        problem = f"Cannot copy the {type_name} to '{directory}' ({gdal.format_error(error)})"
        raise SiupanError(f"{problem}; save it as a GeoTIFF, and pass that path.") from error
    return path


def _write_array(array: GeoArray, path: Path) -> None:
    values, names, transform, crs, scales = array
    count, height, width = values.shape
    profile = {"count": count, "height": height, "width": width, "dtype": values.dtype, "crs": crs}
    profile["transform"] = None if transform is None else Affine(*transform[:2].flat)
    with gdal.open_dataset(str(path), "w", driver="GTiff", tiled=True, **profile) as dataset:
        dataset.write(np.ma.getdata(values))
        if np.ma.isMaskedArray(values):
            # A GeoTIFF has one mask. A categorical band keeps its fill value, as one more code.
            kinds = create_array_image(path.name, values, band_names=names).kinds
            bands = [index for index, kind in enumerate(kinds) if kind is not BandKind.CATEGORICAL]
            dataset.write_mask(~np.ma.getmaskarray(values)[bands].any(0))
        dataset.descriptions = names
        dataset.scales, dataset.offsets = zip(*scales, strict=True)
