"""Atomic creation of a GeoTIFF or COG: creation options, overviews and integrity checks."""

import logging
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio.shutil
from rasterio.enums import Resampling
from rasterio.io import MemoryFile

from ..errors import SiupanError, SiupanWarning
from ..image.box import Box
from ..image.tiling import TIFF_BLOCK_SIZE
from ..runtime.files import GEOTIFF, StrPath, check_outputs, create_write_error, write_atomically
from ..runtime.process import call_in_subprocess
from . import gdal
from .grid import Grid
from .inputs import RasterScene
from .metadata import Band, write_band_metadata
from .writer import GeoTiffWriter, select_nodata, translate_gdal_errors

GEOTIFF_OPTIONS = {
    "TILED": "YES",
    "BLOCKXSIZE": str(TIFF_BLOCK_SIZE),
    "BLOCKYSIZE": str(TIFF_BLOCK_SIZE),
    "INTERLEAVE": "BAND",  # the memory layout of tiles, so that GDAL does not transpose them
    "BIGTIFF": "IF_SAFER",  # the default ignores the size of a compressed file
    "PHOTOMETRIC": "MINISBLACK",  # otherwise a fourth 8-bit band becomes alpha
    "SPARSE_OK": "YES",  # otherwise closing a canceled file first fills every unwritten tile
}
COG_OPTIONS = {"COMPRESS": "NONE", "BIGTIFF": "IF_SAFER"}
COG_SOURCE_OPTIONS = {"INTERLEAVE": "PIXEL"}  # the copy inherits it, and a valid COG requires it
LOSSY_CODECS = ("JPEG", "WEBP")
MAX_PARTIAL_BLOCKS = 8  # blocks that tiles smaller than a block leave partly written at once
MAX_IN_PROCESS_VALUES = 64_000_000  # post-processing this many is faster than starting a process
COMPRESSION_COST = 4  # time per value, relative to copying

logger = logging.getLogger(__name__)


class GeoTiffProfile(NamedTuple):
    """The storage format of an output file."""

    dtype: np.dtype[Any]
    bands: Sequence[Band]
    options: Mapping[str, str]  # GDAL creation options, with upper-case keys
    cog: bool = False
    overviews: bool = False
    mask: bool = False  # write a mask band instead of a nodata value
    sparse: bool = False  # some pixels are expected to be missing
    nodata: float | None = None  # overrides `select_nodata`
    unordered: bool = False  # parts of a block arrive far apart
    threads: int = 1  # GDAL's, for compression and a COG's overviews, outside the writer's lock

    @property
    def compression(self) -> str:
        """The codec's name, or an empty string for an uncompressed file."""
        return self.options.get("COMPRESS", "").upper().removeprefix("NONE")

    @property
    def creation_options(self) -> dict[str, str]:
        threads = {"NUM_THREADS": str(self.threads)} if self.compression or self.cog else {}
        return threads | dict(self.options)


@contextmanager
def create_geotiff(
    path: StrPath,
    scene: RasterScene,
    grid: Grid,
    box: Box,
    profile: GeoTiffProfile,
    tags: Mapping[str, str],
    check_canceled: Callable[[], None] = lambda: None,
) -> Iterator[GeoTiffWriter]:
    """Yield a writer for tiles inside `box`. The file appears at `path` only on success.

    `check_canceled` is polled after the last tile, and cancels the output by raising.
    """
    check_outputs(scene.files, (path, GEOTIFF))
    nodata, is_declared = select_nodata(profile.dtype, profile.bands)
    if profile.nodata is not None:
        nodata, is_declared = profile.nodata, any(b.nodata is not None for b in profile.bands)
    pixel_bytes = len(profile.bands) * profile.dtype.itemsize
    # A compressed block that is evicted while partly written is stored twice. Tiles that are not
    # aligned with the file's blocks leave a whole row of blocks partly written.
    columns = box.shape[1] if box.top % TIFF_BLOCK_SIZE else MAX_PARTIAL_BLOCKS * TIFF_BLOCK_SIZE
    if profile.unordered:
        columns = 2 * box.shape[1]
    cache_rows = TIFF_BLOCK_SIZE if profile.compression or profile.mask else 0
    cache_bytes = cache_rows * columns * pixel_bytes
    with write_atomically(path, scene.files) as staged, gdal.reserve_cache(cache_bytes):
        if not profile.sparse and not profile.compression:
            _check_disk_space(path, staged.parent, box.area * pixel_bytes)
        if profile.options:
            _check_creation_options(path, profile)
        # GDAL creates a COG only by copying a finished file.
        tiff = staged.with_name(f"{staged.parent.parent.name}.tif") if profile.cog else staged
        logger.debug("Writing %s", tiff)
        with translate_gdal_errors(path):
            dataset = _create_dataset(tiff, grid, profile, None if profile.mask else nodata)
        writer = GeoTiffWriter(path, dataset, box, profile.sparse or is_declared)
        try:
            with translate_gdal_errors(path):
                write_band_metadata(dataset, profile.bands)
            writer.add_tags({"SIUPAN_OUTPUT": "True", **scene.acquisition.to_tags(), **tags})
            yield writer
            check_canceled()
            has_nodata = writer.finalize()
        except BaseException:
            writer.abort()
            raise
        _check_not_truncated(path, tiff)
        _remove_redundant_sidecar(tiff)
        if profile.cog or (profile.overviews and max(box.shape) > TIFF_BLOCK_SIZE):
            if reason := _run_postprocessing(tiff, staged, box, profile, check_canceled):
                raise create_write_error(path, reason)
            _check_not_truncated(path, staged)
        if has_nodata and profile.compression in LOSSY_CODECS:
            message = f"Lossy compression blurs the nodata boundary in '{path}'"
            warnings.warn(f"{message}; COMPRESS=DEFLATE keeps it.", SiupanWarning, stacklevel=2)


def postprocess_tiff(tiff: StrPath, cog_path: StrPath | None, options: Mapping[str, str]) -> str:
    """Convert `tiff` to a COG at `cog_path`, or else add overviews. Return any error message."""
    with gdal.reserve_cache(0), gdal.capture_errors() as log:
        if cog_path:
            _copy_as_cog(tiff, cog_path, options)
            rasterio.shutil.delete(str(tiff))
        else:
            with gdal.open_dataset(str(tiff), "r+") as dataset:
                size = max(dataset.shape)  # halve it until it fits in one block
                factors = [2 << level for level in range(20) if size > TIFF_BLOCK_SIZE << level]
                dataset.build_overviews(factors, Resampling[options["RESAMPLING"].lower()])
    return log.errors[0] if log.errors else ""


def _run_postprocessing(
    tiff: Path, staged: Path, box: Box, profile: GeoTiffProfile, check_canceled: Callable[[], None]
) -> str:
    """Call `postprocess_tiff`. GDAL cannot be interrupted, so a large file uses a subprocess."""
    logger.debug("Post-processing %s", tiff)
    # GDAL resamples all bands' overviews by one method, and the average of two codes is not one.
    resampling = "NEAREST" if any(band.is_categorical for band in profile.bands) else "AVERAGE"
    options = {"RESAMPLING": resampling} | profile.creation_options
    arguments = tiff, staged if profile.cog else None, options
    cost = box.area * len(profile.bands) * (COMPRESSION_COST if profile.compression else 1)
    if cost <= MAX_IN_PROCESS_VALUES:
        return postprocess_tiff(*arguments)
    try:
        return str(call_in_subprocess(postprocess_tiff, arguments, check_canceled))
    except ChildProcessError as error:
        return str(error)


def _create_dataset(
    path: StrPath, grid: Grid, profile: GeoTiffProfile, nodata: float | None = None
) -> gdal.Dataset:
    defaults = dict(GEOTIFF_OPTIONS)
    options = COG_SOURCE_OPTIONS if profile.cog else profile.creation_options
    if options.get("TILED", "").upper() in ("NO", "FALSE", "OFF", "0"):
        del defaults["BLOCKXSIZE"], defaults["BLOCKYSIZE"]
    if options.get("COMPRESS", "").upper() in LOSSY_CODECS:  # these encode the bands jointly
        del defaults["INTERLEAVE"]
    bands = {"count": len(profile.bands), "dtype": profile.dtype.name, "nodata": nodata}
    keywords = grid.to_profile() | bands | defaults | options
    return gdal.open_dataset(str(path), "w+", driver="GTiff", **keywords)


def _copy_as_cog(source: StrPath, target: StrPath, options: Mapping[str, str]) -> None:
    # Compressing the temporary overview file would make the copy several times slower.
    with rasterio.Env(COG_TMP_COMPRESSION="NONE"):
        rasterio.shutil.copy(str(source), str(target), driver="COG", **COG_OPTIONS | dict(options))


def _check_creation_options(path: StrPath, profile: GeoTiffProfile) -> None:
    """Try the options on a small image: GDAL ignores unknown ones and fails late on others."""
    with MemoryFile() as tiff, MemoryFile() as cog, gdal.capture_errors() as log:
        with _create_dataset(tiff.name, Grid(Box(0, 0, 16, 16)), profile) as dataset:
            dataset.write(np.ones((dataset.count, 16, 16), profile.dtype))
        if profile.cog:
            _copy_as_cog(tiff.name, cog.name, profile.creation_options)
    if problems := log.errors + log.warnings:
        hint = f"see the options of GDAL's {'COG' if profile.cog else 'GTiff'} driver"
        raise SiupanError(f"The creation options for '{path}' are invalid ({problems[0]}); {hint}.")


def _check_disk_space(path: StrPath, directory: Path, byte_count: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if 0 < free_bytes < byte_count:  # some network drives always report 0
        raise SiupanError(
            f"'{path}' needs {byte_count / 1e6:,.0f} MB and its disk has {free_bytes / 1e6:,.0f} "
            "MB free; delete files, choose another directory, or compress it (COMPRESS=DEFLATE)."
        )


def _check_not_truncated(path: StrPath, tiff: Path) -> None:
    """Check that all blocks are inside the file: GDAL ignores a failed last buffered write."""
    with translate_gdal_errors(path), gdal.open_dataset(str(tiff)) as dataset:
        end = _get_end_offset(dataset)
        for level in range(len(dataset.overviews(1))):
            with gdal.open_dataset(str(tiff), overview_level=level) as overview:
                end = max(end, _get_end_offset(overview))
        if end > tiff.stat().st_size:
            raise create_write_error(path, "the file is truncated")


def _get_end_offset(dataset: gdal.Dataset) -> int:
    def get_block_tag(name: str, band: int, row: int, column: int) -> int:
        return int(dataset.get_tag_item(f"BLOCK_{name}_{column}_{row}", "TIFF", bidx=band) or 0)

    counts = -(-np.array(dataset.shape) // dataset.block_shapes[0])
    blocks = ((band, *index) for band in dataset.indexes for index in np.ndindex(*counts))
    offset, last_block = max((get_block_tag("OFFSET", *block), block) for block in blocks)
    return offset + get_block_tag("SIZE", *last_block)


def _remove_redundant_sidecar(tiff: Path) -> None:
    """Remove the .aux.xml file in which GDAL repeats the band names when nodata is unset."""
    sidecar = Path(f"{tiff}.aux.xml")
    if sidecar.exists():
        elements = set(re.findall(rb"<(\w+)", sidecar.read_bytes()))
        if elements <= {b"PAMDataset", b"PAMRasterBand", b"Description"}:
            sidecar.unlink()
