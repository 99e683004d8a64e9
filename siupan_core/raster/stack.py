"""Opening of band files and tiles, and their stacking into images with one valid mask."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np
from rasterio.rpc import RPC

from ..errors import SiupanError, SiupanWarning, require
from ..image.box import Box
from ..image.masks import expand_mask
from ..image.nodata import NodataImage
from ..image.pair import BandKind, Block
from ..runtime.files import StrPath
from ..runtime.resources import get_core_count
from ..runtime.urls import to_dataset_name
from . import gdal
from .block_cache import DiskRingBuffer
from .grid import Grid, has_rounded_corners
from .metadata import Band
from .mosaic import Mosaic, RasterSource, create_mosaic, get_bounding_box, group_by_grid, join_tiles
from .offsets import check_offsets
from .reader import open_file

MAX_FILE_COUNT = 1000  # a 100 km strip at 30 cm has about 150 tiles
MAX_TOTAL_HANDLES = 128  # half of the default limit on open files in macOS

# A guide band has the high resolution of a PAN, but is also a band of the output.
AssetRole = Literal["pan", "guide", "ms"]

logger = logging.getLogger(__name__)


class RasterAsset(NamedTuple):
    """One raster of a product: a single file or a set of tiles."""

    role: AssetRole
    paths: Sequence[str]
    bands: Sequence[Band] = ()  # from the product's metadata
    tile_offsets: Sequence[tuple[int, int]] = ((0, 0),)  # each tile's first row and column
    header_path: str | None = None  # a DIMAP, TIL or geom file with further georeferencing
    offline: bool = True  # False for a path that the user specified
    rpcs: Sequence[RPC | None] = ()  # of each tile, from a file that GDAL does not read with it


class RasterImage:
    """An `Image` of the bands of `members`, which are on one pixel grid."""

    def __init__(
        self, members: Sequence[RasterSource], inpaint: bool, may_be_categorical: bool
    ) -> None:
        self.members, self.sources = members, _pad_to_common_extent(members)
        sources, first = self.sources, self.sources[0]
        self.name, self.tags = first.name, first.tags
        self.grid, self.box = first.grid, first.grid.box
        self.dtype: np.dtype[Any] = np.result_type(*(source.dtype for source in sources))
        self.files = tuple(sorted({file for source in sources for file in source.files}))
        self._bands = [band for source in sources for band in source.bands]
        self.band_count = len(self._bands)
        self._masked = NodataImage(
            self.name,
            self.box,
            self._read_sources,
            nodata=[values for source in sources for values in source.nodata],
            zero_collar=[not source.declares_nodata for source in sources for _ in source.bands],
            inpaint=inpaint,
            declared=[band.declared_kind for band in self._bands],
            may_be_categorical=may_be_categorical,
        )
        self.read, self.read_stored = self._masked.read, self._masked.read_stored

    @property
    def kinds(self) -> list[BandKind]:
        return self._masked.kinds

    @cached_property
    def band_info(self) -> tuple[Band, ...]:
        """The descriptors, each with its kind, which is inferred unless it is declared."""
        return tuple(replace(b, kind=kind) for b, kind in zip(self._bands, self.kinds, strict=True))

    def _read_sources(self, box: Box) -> Block:
        if len(self.sources) == 1:
            return self.sources[0].read(box)
        reads = [
            source.executor.submit(source.read, box).result
            if source.executor
            else partial(source.read, box)
            for source in self.sources
        ]
        blocks = [read() for read in reads]
        values = np.concatenate([block.values for block in blocks])
        if all(block.valid is None for block in blocks):
            return Block(values, None)
        return Block(values, np.concatenate([expand_mask(b.valid, b.values.shape) for b in blocks]))


@contextmanager
def open_image(paths: Sequence[StrPath]) -> Iterator[RasterImage]:
    """Open one multiband file, or the band files and tiles of one grid."""
    check_distinct_paths(paths)
    assets = [RasterAsset("ms", [to_dataset_name(path)], offline=False) for path in paths]
    with open_assets(assets) as roles:
        yield stack_on_one_grid(list(roles))


@contextmanager
def open_assets(
    assets: Sequence[RasterAsset], is_scanned: bool = False
) -> Iterator[dict[RasterSource, AssetRole]]:
    """Yield the opened `assets` in order with their roles. Tiles of one image are joined."""
    file_count = sum(len(asset.paths) for asset in assets)
    _check_file_count(file_count)
    max_handles = min(get_core_count(), max(MAX_TOTAL_HANDLES // file_count, 1))
    with closing(DiskRingBuffer()) as ring_buffer, ExitStack() as stack:
        open_tile = partial(
            open_file, max_handles=max_handles, ring_buffer=ring_buffer, is_scanned=is_scanned
        )
        sources, has_band_files = [], sum(asset.role == "ms" for asset in assets) > 1
        for role, paths, bands, tile_offsets, header_path, offline, tile_rpcs in assets:
            logger.debug("Opening as %s: %s", role, ", ".join(paths))
            allow_palette = role == "ms" and has_band_files  # a class map among the bands
            open_part = partial(open_tile, offline=offline, allow_palette=allow_palette)
            files = [
                stack.enter_context(open_part(path, bands, rpcs=rpcs))
                for path, rpcs in zip_longest(paths, tile_rpcs)
            ]
            for file in files:
                require(
                    len(file.bands) == len(files[0].bands),
                    f"The tiles '{files[0].name}' and '{file.name}' differ in their number of "
                    "bands; get a new copy of the product.",
                )
            source = create_mosaic(files, tile_offsets)
            if header_path and not source.grid.rpcs:
                source.grid = _merge_header_grid(source, header_path)
            sources.append(source)
        if any(band.offset < 0 for asset in assets for band in asset.bands):  # a STAC item
            check_offsets(sources)
        yield {source: assets[index].role for index, source in join_tiles(sources).items()}


def check_distinct_paths(paths: Sequence[StrPath], pan_count: int = 0) -> None:
    """Raise if a file occurs twice among `paths`, of which the first `pan_count` are the PAN."""
    _check_file_count(len(paths))
    indices: dict[object, int] = {}
    for index, path in enumerate(paths):
        identity: object = path
        with suppress(OSError, ValueError):  # not a local file
            status = os.stat(path)  # noqa: PTH116
            identity = status.st_dev, status.st_ino
        first = indices.setdefault(identity, index)
        require(
            not first < pan_count <= index,
            f"'{paths[first]}' is specified as both PAN and MS; use the single-band image as the "
            "PAN and the lower-resolution bands as the MS.",
        )
        require(first == index, f"'{path}' is specified twice; specify each file once.")


def stack_on_one_grid(sources: Sequence[RasterSource], inpaint: bool = False) -> RasterImage:
    image, *others = stack_by_grid(sources, inpaint)
    if others:
        raise SiupanError(
            f"'{others[0].name}' is not on the grid of '{image.name}'; use bands with the same "
            "pixel size and position, or align them first (in QGIS: Align Rasters)."
        )
    return image


def stack_by_grid(sources: Sequence[RasterSource], inpaint: bool = False) -> list[RasterImage]:
    """Return one image for each pixel grid among `sources`."""
    groups = [[tile.source for tile in tiles] for tiles in group_by_grid(sources)]
    return [RasterImage(group, inpaint, may_be_categorical=len(groups) > 1) for group in groups]


def _pad_to_common_extent(sources: Sequence[RasterSource]) -> Sequence[RasterSource]:
    (tiles,) = group_by_grid(sources)
    boxes = [tile.box for tile in tiles]
    if len(set(boxes)) == 1:
        return sources
    names = ", ".join(f"'{source.name}'" for source in sources)
    require(
        reduce(Box.intersection, boxes).area > 0,
        f"{names} are neither tiles with the same bands nor bands of the same area; "
        "specify the files of one scene.",
    )
    message = f"{names} differ in extent, so spectral bands are fused in their common part."
    warnings.warn(message, SiupanWarning, stacklevel=2)
    return [Mosaic([tile], get_bounding_box(boxes)) for tile in tiles]


def _check_file_count(count: int) -> None:
    limit = MAX_FILE_COUNT
    require(count <= limit, f"{count} input files are over the limit of {limit}; specify fewer.")


def _merge_header_grid(source: RasterSource, header_path: str) -> Grid:
    """Return the grid of `source`, with missing georeferencing read from `header_path`."""
    grid, is_rounded = source.grid, has_rounded_corners(source.tags)
    if grid.map_crs and not is_rounded:
        return grid
    with suppress(*gdal.GDAL_ERRORS, UnicodeError), gdal.create_env(offline=True):
        with gdal.open_reader(header_path, ("DIMAP", "TIL")) as dataset:
            header = Grid.from_dataset(dataset)
        if header.rpcs and (is_rounded or header.uses_rpcs):
            return Grid(grid.box, rpcs=header.rpcs)
        if header.transform:
            return replace(header, box=grid.box, transform=grid.transform or header.transform)
    return grid
