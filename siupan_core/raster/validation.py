"""Validation of an input's path, header and sidecars, before any expensive work."""

import os
import re
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from rasterio.windows import Window

from ..errors import SiupanError
from ..runtime.files import find_local_files
from ..runtime.urls import Url
from . import gdal
from .metadata import has_color_table

CONVERSION_HINT = "save it as a GeoTIFF (in QGIS: Export > Save As, with Raw data)"
VRT_SCHEME = "vrt://"
MAX_AXIS_PIXELS, MAX_PIXEL_COUNT, MAX_BAND_COUNT = 1_000_000, 10**11, 512
MAX_BLOCK_BYTES = 2 << 30  # GDAL decodes a whole strip or tile at once
RASTER_SIDECARS = ".ovr", ".OVR", ".msk", ".MSK"  # GDAL opens these with any driver, even VRT


class NotImageryError(SiupanError):
    """The file is readable, but is not an optical image."""


def create_corrupt_file_error(name: str, reason: str) -> SiupanError:
    message = f"Cannot read '{name}', which is damaged or incomplete ({reason}); get a new copy."
    return SiupanError(message)


def resolve_gdal_path(name: str) -> str:
    """Return `name` in a form that GDAL cannot mistake for a URL or a connection string."""
    if isinstance(name, Url):
        return name.gdal_path
    if name.startswith("/vsi"):
        return name
    if os.access(name, os.R_OK):
        return str(Path(name).absolute())
    if os.access(name, os.F_OK):
        raise SiupanError(f"You have no permission to read '{name}'; get access, or use a copy.")
    if name.startswith(VRT_SCHEME):
        source, separator, query = name.removeprefix(VRT_SCHEME).partition("?")
        return VRT_SCHEME + resolve_gdal_path(source) + separator + query
    if re.match(r"\w{2,}:(?!//)", name) and find_local_files(name):  # a subdataset
        return name
    if re.match(r"\w{2,}[:=]", name):
        hint = f"download it, or {CONVERSION_HINT}"
        raise SiupanError(f"'{name}' is not a file on this computer or a URL; {hint}.")
    raise SiupanError(f"The file '{name}' does not exist; check the path.")


def check_dimensions(name: str, band_count: int, height: int, width: int) -> None:
    is_too_large = max(height, width) > MAX_AXIS_PIXELS or height * width > MAX_PIXEL_COUNT
    if is_too_large or band_count > MAX_BAND_COUNT:
        raise SiupanError(
            f"'{name}' declares {width} x {height} pixels in {band_count} bands, over the limit "
            f"of {MAX_AXIS_PIXELS:,} per axis, {MAX_PIXEL_COUNT:,} in total or {MAX_BAND_COUNT} "
            "bands; get a new copy if it is damaged, or else crop it."
        )


def check_header(name: str, dataset: gdal.Dataset, allow_palette: bool) -> None:
    if not dataset.count:
        names = [v for k, v in dataset.tags(ns="SUBDATASETS").items() if k.endswith("_NAME")]
        hint = f"specify a subdataset, such as '{names[0]}'" if names else CONVERSION_HINT
        raise NotImageryError(f"'{name}' contains several rasters or none; {hint}.")
    check_dimensions(name, dataset.count, *dataset.shape)
    if any(dtype.startswith("complex") for dtype in dataset.dtypes):
        raise NotImageryError(f"'{name}' contains complex numbers; use an optical image.")
    rows, columns = dataset.block_shapes[0]
    if rows * columns * np.dtype(dataset.dtypes[0]).itemsize > MAX_BLOCK_BYTES:
        raise SiupanError(f"'{name}' is stored in blocks of over 2 GB; save it as a tiled GeoTIFF.")
    if not allow_palette and has_color_table(dataset, 1):
        raise NotImageryError(
            f"'{name}' contains indices into a colour table; expand it to bands first (in QGIS: "
            "Raster > Conversion > PCT to RGB)."
        )


def check_sidecars(dataset: gdal.Dataset) -> None:
    """Reject overview and mask files that could reference other files or hosts."""
    hint = "or specify the PAN and MS files directly if you trust them"
    if dataset.tags(ns="OVERVIEWS"):
        problem = f"'{dataset.name}' references its overviews elsewhere"
        raise SiupanError(f"{problem}; remove its .aux.xml file, {hint}.")
    for name in (dataset.name + suffix for suffix in RASTER_SIDECARS):
        try:
            sidecar = gdal.open_reader(name, ("GTiff", "HFA"))
        except gdal.GDAL_ERRORS as error:
            if "supported file format" not in str(error):  # missing or unreadable: GDAL ignores it
                continue
            raise SiupanError(f"The sidecar '{name}' is not a TIFF; remove it, {hint}.") from error
        with sidecar:
            check_sidecars(sidecar)


def check_not_truncated(name: str, dataset: gdal.Dataset) -> None:
    height, width = dataset.shape
    if isinstance(name, Url):  # a block that is missing fails when it is needed
        return
    if dataset.driver == "GTiff":
        dataset.read(dataset.count, window=Window(width - 1, height - 1, 1, 1))
    # GDAL reads the missing part of an ENVI file as zeros, which would look like a collar.
    elif (
        dataset.driver == "ENVI"
        and (header := dataset.tags(ns="ENVI")).get("file_compression") != "1"
    ):
        expected = height * width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
        offset = header.get("header_offset", "").strip()
        expected += int(offset) if offset.isdecimal() else 0
        if (actual := _get_file_size(dataset.name)) is not None and actual < expected:
            raise create_corrupt_file_error(name, f"it has {actual} of {expected} bytes")


def _get_file_size(name: str) -> int | None:
    """Return the uncompressed size of a file, or of a member of a local zip or tar archive."""
    match = re.fullmatch(
        r"/vsi(zip|tar)/\{?(.+?\.(?:zip|tar|tgz|tar\.gz))\}?/(.+)", name, re.IGNORECASE
    )
    with suppress(OSError, EOFError, zipfile.BadZipFile, tarfile.TarError):
        if not match:
            return Path(name).stat().st_size
        if match[1] == "zip":
            with zipfile.ZipFile(match[2]) as archive:
                sizes = {member.filename: member.file_size for member in archive.infolist()}
        else:
            with tarfile.open(match[2]) as tar:
                sizes = {member.name: member.size for member in tar}
        # GDAL normalizes the names in the same way.
        return {key.replace("\\", "/").removeprefix("./"): sizes[key] for key in sizes}.get(
            match[3]
        )
    return None
