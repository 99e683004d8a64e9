"""Thread-safe reading of one raster file, with its mask and alpha bands."""

import math
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from queue import LifoQueue
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.rpc import RPC
from rasterio.windows import Window

from ..errors import SiupanError, SiupanWarning
from ..image.box import Box
from ..image.masks import get_sample_boxes, intersect_masks
from ..image.pair import Block
from ..image.tiling import TIFF_BLOCK_SIZE
from ..runtime.files import find_local_files
from ..runtime.urls import Url, to_dataset_name
from . import gdal, remote, validation
from .block_cache import DecodedBlockCache, DiskRingBuffer, Planes, get_chunk_shape
from .grid import Grid
from .jpeg2000 import create_window_decoder
from .metadata import Band

# Other drivers, such as VRT, WMS and PCIDSK, can reference arbitrary files and hosts.
SELF_CONTAINED_DRIVERS = ("GTiff", "JP2OpenJPEG", "NITF", "ENVI", "EHdr", "HFA", "JPEG", "PNG")
SEQUENTIAL_DRIVERS = ("JPEG", "PNG")  # seeking backwards restarts decoding at the first row
RANDOM_ACCESS_DRIVERS = ("GTiff", "JP2OpenJPEG", "NITF")  # several handles can decode in parallel
VRT_CACHE_ROWS = 2048  # a VRT's block shape is unrelated to the strips or tiles of its sources
MIN_OPAQUE_FRACTION = 0.9  # of the nonzero pixels of a true alpha band


def to_window(box: Box) -> Window:
    return Window(box.left, box.top, box.shape[1], box.shape[0])


class DatasetPool:
    """Up to `size` lazily opened handles on one file, since a GDAL handle is not thread-safe."""

    def __init__(self, first: gdal.Dataset, reopen: Callable[[], gdal.Dataset], size: int) -> None:
        self.first, self._reopen, self.size = first, reopen, size
        self._idle: LifoQueue[gdal.Dataset | None] = LifoQueue()
        for dataset in [None] * (size - 1) + [first]:
            self._idle.put(dataset)

    @contextmanager
    def acquire_dataset(self) -> Iterator[gdal.Dataset]:
        dataset = self._idle.get()
        try:
            dataset = dataset or self._reopen()
            yield dataset
        finally:
            self._idle.put(dataset)

    def close(self) -> None:
        """Close each handle once it is idle: a canceled job may still have a thread reading."""
        for _ in range(self.size):
            if dataset := self._idle.get():
                dataset.close()
        self._idle.put(self.first)  # so that a later read raises instead of blocking


class RasterFile:
    """An open raster file. Create it with `open_file`."""

    def __init__(
        self,
        name: str,
        pool: DatasetPool,
        product_bands: Sequence[Band],
        offline: bool,
        ring_buffer: DiskRingBuffer | None,
        rpcs: RPC | None,
        is_scanned: bool,
    ) -> None:
        dataset, self._pool, self._offline = pool.first, pool, offline
        self.name, self.names, self.grid = name, {name}, Grid.from_dataset(dataset, rpcs)
        self.files = set() if isinstance(name, Url) else _list_dataset_files(dataset)
        self.tags: dict[str, str] = dataset.tags()
        alpha_candidates = () if len(product_bands) == dataset.count else dataset.indexes[1:]
        self._alpha_indexes = [i for i in alpha_candidates if _is_alpha_band(name, dataset, i)]
        self._indexes = [i for i in dataset.indexes if i not in self._alpha_indexes]
        self._mask_indexes = _find_mask_indexes(dataset, self._indexes)
        self._dtypes = {dataset.dtypes[i - 1] for i in self._indexes}
        self.dtype: np.dtype[Any] = np.result_type(*self._dtypes)

        file_bands = [Band.from_dataset(dataset, i) for i in self._indexes]
        if len(product_bands) == 1 and not (product_bands[0].name or product_bands[0].wavelength):
            product_bands = [*product_bands] * len(file_bands)  # a STAC asset's common fields
        elif len(product_bands) != len(file_bands):  # the metadata does not describe this file
            product_bands = [Band()] * len(file_bands)
        band_pairs = list(zip(file_bands, product_bands, strict=True))
        self.bands = [band.merge_metadata(product_band) for band, product_band in band_pairs]
        self.nodata = [[b.nodata for b in pair if b.nodata is not None] for pair in band_pairs]
        self._has_mask = bool(self._alpha_indexes or self._mask_indexes)
        self.declares_nodata = self._has_mask or any(self.nodata)

        self._plane_count = len(self.bands) + self._has_mask  # the mask is the last plane
        self._cache = decoder = None
        # Inflating a zipped JPEG 2000 again is cheap compared with decoding it.
        sequential = dataset.driver != "JP2OpenJPEG" and is_deflated(dataset.name)
        sequential |= dataset.driver in SEQUENTIAL_DRIVERS
        is_fast = (_is_uncompressed_tiled if dataset.count == 1 else _supports_direct_io)(dataset)
        if ring_buffer and (sequential or isinstance(name, Url) or not is_fast):
            pixel_bytes = self._plane_count * self.dtype.itemsize
            shape, box = get_chunk_shape(dataset.block_shapes[0], pixel_bytes), self.grid.box
            has_windows = dataset.driver == "JP2OpenJPEG" and not (self._has_mask or is_scanned)
            decoder = create_window_decoder(dataset.name, self.dtype) if has_windows else None
            self._cache = DecodedBlockCache(
                self._decode_box, box, shape, ring_buffer, sequential, decoder
            )
        # For reading beside other band files, if a read waits for a server or decodes a window,
        # which is mostly serial work. Its threads persist, and so do their connections.
        is_slow = decoder or isinstance(name, Url)
        self.executor = ThreadPoolExecutor(pool.size, "siupan-read") if is_slow else None

    def read(self, box: Box) -> Block:
        """Return the stored values. `valid` reflects mask and alpha bands, not nodata values."""
        if self._cache:
            planes = np.empty((self._plane_count, *box.shape), self.dtype)
            self._cache.read(box, planes)
        else:
            planes = self._decode_box(box)
        valid = intersect_masks(planes[-1] > 0) if self._has_mask else None
        return Block(planes[: len(self.bands)], valid)

    def _decode_box(self, box: Box) -> Planes:
        planes, window = np.empty((self._plane_count, *box.shape), self.dtype), to_window(box)
        values = planes[: len(self.bands)]
        with _translate_errors(self.name, self._offline), self._pool.acquire_dataset() as dataset:
            if dataset.driver == "JP2OpenJPEG":  # see `_create_env`
                for tile in box.iterate_tiles(*dataset.block_shapes[0]):
                    crop = values[:, *tile.relative_to(box).slices]
                    crop[:] = dataset.read(self._indexes, window=to_window(tile))
            elif len(self._dtypes) == 1:
                dataset.read(self._indexes, window=window, out=values)
            else:  # rasterio cannot read mixed dtypes in one call
                values[:] = [dataset.read(i, window=window) for i in self._indexes]
            masks = [dataset.read(i, window=window) for i in self._alpha_indexes]
            masks += [dataset.read_masks(i, window=window) for i in self._mask_indexes]
        if masks:
            planes[-1] = np.all([mask > 0 for mask in masks], axis=0)
        return planes


@contextmanager
def open_file(
    name: str,
    product_bands: Sequence[Band] = (),
    *,
    offline: bool = False,
    max_handles: int = 1,
    ring_buffer: DiskRingBuffer | None = None,
    rpcs: RPC | None = None,
    allow_palette: bool = False,
    is_scanned: bool = False,
) -> Iterator[RasterFile]:
    """Open and validate a file, and merge `product_bands` into its band metadata.

    `offline` keeps the file from making GDAL access the network; use it for every path that comes
    from a product's metadata, unless it is a `Url`. Slow files are cached in `ring_buffer`.
    `rpcs` are used if the file has none. `allow_palette` accepts a mask or a class map.
    `is_scanned` tells that all pixels will be read, so that decoding only a window saves nothing.
    """
    name = name if offline else to_dataset_name(name)
    is_restricted = not name.is_gdal_name if isinstance(name, Url) else offline
    drivers = SELF_CONTAINED_DRIVERS if is_restricted else None
    open_handle = partial(gdal.open_reader, validation.resolve_gdal_path(name), drivers)
    try:
        with _create_env(name, offline):
            dataset = open_handle()
            if _supports_direct_io(dataset):
                dataset.close()
                open_handle = partial(_open_with_direct_io, open_handle)
                dataset = open_handle()
    except UnicodeError as error:
        raise SiupanError(f"The name or the header of {name!a} is not UTF-8; rename it.") from error
    except gdal.GDAL_ERRORS as error:
        raise SiupanError(
            f"Cannot open '{name}' as a raster ({gdal.format_error(error)}); if QGIS can show it, "
            f"{validation.CONVERSION_HINT}, and otherwise get a new copy."
        ) from error
    pool_size = max_handles if dataset.driver in RANDOM_ACCESS_DRIVERS else 1
    with closing(DatasetPool(dataset, open_handle, pool_size)) as pool:
        with _translate_errors(name, offline):
            if offline and not isinstance(name, Url):
                validation.check_sidecars(dataset)
            validation.check_header(name, dataset, allow_palette)
            validation.check_not_truncated(name, dataset)
            file = RasterFile(name, pool, product_bands, offline, ring_buffer, rpcs, is_scanned)
        with (
            gdal.reserve_cache(_get_cache_bytes(dataset, file.dtype.itemsize, max_handles)),
            file.executor or nullcontext(),
        ):
            yield file


def is_deflated(name: str) -> bool:
    """Return whether `name` is compressed in a zip or gzip file, where seeking is slow."""
    if match := re.fullmatch(r"/vsizip/(.+?\.zip)/(.+)", name, re.IGNORECASE):
        with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(match[1]) as archive:
            return archive.getinfo(match[2]).compress_type != zipfile.ZIP_STORED
    return "/vsizip/" in name or "/vsigzip/" in name


def _create_env(name: str, offline: bool) -> AbstractContextManager[None]:
    if isinstance(name, Url):
        return remote.access_url(name)
    # GDAL loses the errors of threads that decode several JPEG 2000 tiles at once, and returns
    # garbage. A JP2 file is read tile by tile instead, which a VRT or NITF container cannot be.
    threads = {} if name.lower().endswith(".jp2") else {"GDAL_NUM_THREADS": "1"}
    env: AbstractContextManager[None] = gdal.create_env(offline, **threads)
    return env


@contextmanager
def _translate_errors(name: str, offline: bool) -> Iterator[None]:
    try:
        with _create_env(name, offline):
            yield
    except gdal.GDAL_ERRORS as error:
        raise validation.create_corrupt_file_error(name, gdal.format_error(error)) from error


def _list_dataset_files(dataset: gdal.Dataset) -> set[Path]:
    """Return the file or its archive, its sidecars and, recursively, its VRT sources."""
    names, pending = {dataset.name}, list(dataset.files)
    while pending:
        name = pending.pop()
        name = os.path.realpath(name) if os.access(name, os.F_OK) else name
        if name not in names and name.lower().endswith(".vrt") and os.access(name, os.R_OK):
            with gdal.open_dataset(name) as nested:
                pending += nested.files
        names.add(name)
    return {file.resolve() for name in names for file in find_local_files(name)}


def _get_cache_bytes(dataset: gdal.Dataset, itemsize: int, handle_count: int) -> int:
    """Return the GDAL cache size at which reading a chunk decodes each block only once."""
    pixel_bytes = int(dataset.count * itemsize)
    if dataset.driver == "VRT":
        return int(min(VRT_CACHE_ROWS, dataset.height) * dataset.width * pixel_bytes)
    if dataset.count == 1 or _supports_direct_io(dataset):
        return 0
    # GDAL decodes all bands of a block together, and then reads them from the cache one by one.
    chunk_area = math.prod(get_chunk_shape(dataset.block_shapes[0], pixel_bytes))
    return handle_count * chunk_area * pixel_bytes


def _is_uncompressed_tiled(dataset: gdal.Dataset) -> bool:
    is_compressed = dataset.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION")
    is_tiled = dataset.block_shapes[0][1] <= TIFF_BLOCK_SIZE
    return dataset.driver == "GTiff" and not is_compressed and is_tiled


def _open_with_direct_io(open_handle: Callable[[], gdal.Dataset]) -> gdal.Dataset:
    with gdal.create_env(GTIFF_DIRECT_IO="YES"):
        return open_handle()


def _supports_direct_io(dataset: gdal.Dataset) -> bool:
    """Direct I/O reads a window without splitting whole blocks into bands, up to 20 times faster.

    It does not report a truncated strip, and its small reads are slow in an archive or a URL.
    """
    if not dataset.count or dataset.name.startswith("/vsi"):
        return False
    return _is_uncompressed_tiled(dataset) and dataset.block_shapes[0][1] != dataset.width


def _is_alpha_band(name: str, dataset: gdal.Dataset, index: int) -> bool:
    """Check the alpha tag against the values, since GDAL sets it on any fourth 8-bit band."""
    is_named_alpha = str(dataset.descriptions[index - 1]).lower() == "alpha"
    if dataset.colorinterp[index - 1] != ColorInterp.alpha and not is_named_alpha:
        return False
    band = Band.from_dataset(dataset, index)
    if band.declared_kind and band.name.lower() != "mask":  # such as "nir" or "cloud mask"
        return False
    windows = map(to_window, get_sample_boxes(Box(0, 0, *dataset.shape)))
    sample = np.concatenate([dataset.read(index, window=window).ravel() for window in windows])
    visible = sample[sample > 0]
    if not visible.size or np.mean(visible == visible.max()) >= MIN_OPAQUE_FRACTION:
        return True
    message = f"Band {index} of '{name}' is tagged as alpha but contains an image"
    warnings.warn(f"{message}, so it is treated as a band.", SiupanWarning, stacklevel=2)
    return False


def _find_mask_indexes(dataset: gdal.Dataset, indexes: list[int]) -> list[int]:
    """Return the bands whose GDAL mask is not derived from a nodata value or an alpha band."""
    flags = dict(enumerate(dataset.mask_flag_enums, 1))
    shared = [i for i in indexes if MaskFlags.per_dataset in flags[i]]
    per_band = [i for i in indexes if not flags[i]]
    return [i for i in shared[:1] if MaskFlags.alpha not in flags[i]] + per_band
