"""Joining of the input files that are tiles of one image into a mosaic."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image.bands import BandLabel, find_band_number, find_declared_colors
from ..image.box import Box
from ..image.masks import compute_block_mask, expand_mask, intersect_masks
from ..image.pair import Block, Placement
from .grid import Grid, make_box
from .metadata import Band
from .reader import RasterFile
from .tile_matching import TileConversion, find_band_order, match_tile_bands
from .validation import check_dimensions

# Files with a greater overlap are bands of one image, not tiles.
MAX_TILE_OVERLAP = 0.9  # fraction of the smaller file
MAX_SINGLE_BAND_OVERLAP = 0.5  # fraction of the larger file, if both have one band
TILE_NUMBERS = re.compile(r"(?<![a-z])R(\d{1,3})C(\d{1,3})(?!\d)", re.IGNORECASE)


class MosaicTile(NamedTuple):
    source: "RasterSource"
    box: Box  # in a pixel grid that all tiles share


class Mosaic:
    """Reads `tiles` like one `RasterFile`, in the band order and the encoding of the top left one.

    `extent` defaults to their bounding box.
    """

    def __init__(self, tiles: Sequence[MosaicTile], extent: Box | None = None) -> None:
        extent = extent or get_bounding_box(tile.box for tile in tiles)
        relative_tiles = (MosaicTile(source, box.relative_to(extent)) for source, box in tiles)
        self._tiles = sorted(relative_tiles, key=lambda tile: tile.box)
        (first, box), sources = self._tiles[0], [tile.source for tile in tiles]
        self.name: str = first.name
        self.executor = None
        self.tags: dict[str, str] = first.tags
        self.bands: list[Band] = first.bands
        check_dimensions(self.name, len(self.bands), *extent.shape)
        self.grid: Grid = first.grid.derive_grid(Placement(1, 1, -box.left, -box.top), extent.shape)
        self.dtype: np.dtype[Any] = np.result_type(*(source.dtype for source in sources))
        self.names: set[str] = {name for source in sources for name in source.names}
        self.files: set[Path] = {file for source in sources for file in source.files}
        self.declares_nodata: bool = all(source.declares_nodata for source in sources)
        self.nodata: list[list[float]] = first.nodata
        self._conversions: dict[RasterSource, TileConversion] = {}  # empty if the tiles agree
        for source in sources:
            names = f"'{first.name}' and '{source.name}'"
            are_integers = "f" not in (first.dtype.kind, source.dtype.kind)
            self._conversions[source] = match_tile_bands(
                names, first.bands, source.bands, are_integers
            )
        if any(conversion.changes_values for conversion in self._conversions.values()):
            # Converted values need not fit the stored type, and may equal its nodata value.
            self.dtype = np.result_type(self.dtype, np.float32)
            self.bands = [replace(band, nodata=None) for band in self.bands]
        elif all(
            conversion.order == sorted(conversion.order) and str(source.nodata) == str(first.nodata)
            for source, conversion in self._conversions.items()
        ):
            self._conversions.clear()
        if self._conversions:
            self.nodata = [[] for _ in self.bands]

    def _read_tile(self, tile: MosaicTile, box: Box) -> Block:
        block = tile.source.read(box.relative_to(tile.box))
        if conversion := self._conversions.get(tile.source):
            block = conversion.convert_block(block, tile.source.nodata)
        return Block(block.values.astype(self.dtype, copy=False), intersect_masks(block.valid))

    def read(self, box: Box) -> Block:
        """Return the stored values. Overlaps use the first tile with the most valid bands."""
        tiles = [tile for tile in self._tiles if tile.box.intersection(box).area]
        if len(tiles) == 1 and tiles[0].box.intersection(box) == box:
            return self._read_tile(tiles[0], box)
        values = np.zeros((len(self.bands), *box.shape), self.dtype)
        valid, best_counts = np.zeros(values.shape, bool), np.full(box.shape, -1, np.int16)
        for tile in tiles:
            overlap = tile.box.intersection(box)
            block, slices = self._read_tile(tile, overlap), overlap.relative_to(box).slices
            counts = np.zeros(overlap.shape, np.int16)
            for index, nodata in enumerate(self.nodata):
                counts += expand_mask(compute_block_mask(block, index, nodata), overlap.shape)
            counts = np.where(block.values.any(axis=0), 2 * counts, counts > 0)  # zeros may be fill
            copied = counts > best_counts[slices]
            np.copyto(values[:, *slices], block.values, where=copied)
            np.copyto(valid[:, *slices], expand_mask(block.valid, block.values.shape), where=copied)
            np.copyto(best_counts[slices], counts, where=copied)
        return Block(values, intersect_masks(valid[0] if (valid == valid[0]).all() else valid))

    @property
    def is_connected(self) -> bool:
        """Whether the tiles form one connected component."""
        first, *others = (tile.box for tile in self._tiles)
        queue, unvisited = [first], np.array(others).reshape(-1, 4)
        for box in queue:
            is_neighbor = _compute_overlaps(box.add_margin(1), unvisited) > 0
            queue += map(Box._make, unvisited[is_neighbor].tolist())
            unvisited = unvisited[~is_neighbor]
        return not len(unvisited)


RasterSource = RasterFile | Mosaic


def get_bounding_box(boxes: Iterable[Box]) -> Box:
    tops, lefts, bottoms, rights = zip(*boxes, strict=True)
    return Box(min(tops), min(lefts), max(bottoms), max(rights))


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts B9 before B10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def create_mosaic(
    sources: Sequence[RasterSource], offsets: Iterable[Sequence[int]]
) -> RasterSource:
    """Join `sources`, whose first pixels are at the (row, column) `offsets`."""
    pairs = zip(sources, offsets, strict=False)
    tiles = [MosaicTile(s, make_box(top, left, s.grid.box.shape)) for s, (top, left) in pairs]
    return tiles[0].source if len(tiles) == 1 else Mosaic(tiles)


def group_by_grid(sources: Iterable[RasterSource]) -> list[list[MosaicTile]]:
    """Group `sources` by pixel grid, with boxes relative to the first of each group."""
    groups: list[list[MosaicTile]] = []
    for source in sources:
        for group in groups:
            if box := source.grid.find_aligned_box(group[0].source.grid):
                group.append(MosaicTile(source, box))
                break
        else:
            groups.append([MosaicTile(source, source.grid.box)])
    return groups


def join_tiles(sources: Sequence[RasterSource]) -> dict[int, RasterSource]:
    """Join the tiles among `sources`, and return each image under the index of its first file."""
    indices, images = _join_numbered_tiles(sources), {}
    for group in group_by_grid(indices):
        for tiles in _partition_tiles(group):
            index = min(indices[tile.source] for tile in tiles)
            images[index] = tiles[0].source if len(tiles) == 1 else Mosaic(tiles)
    return dict(sorted(images.items()))


def name_band_after_file(source: RasterSource) -> None:
    """Give the only band of `source`, unless it has a name, that of its file or subdataset."""
    if len(source.bands) == 1 and not source.bands[0].name:
        source.bands[0] = replace(source.bands[0], name=_get_file_stem(source.name))


def _get_file_stem(name: str) -> str:
    return Path(re.sub(r"^[A-Z]\w+:.*:|\?\w+=.*", "", name)).stem  # NETCDF:a.nc:red, vrt://a?b=c


def _identify_band(label: BandLabel) -> str:
    """Return the color or else the vendor's number of a band, or ""."""
    return next(iter(find_declared_colors([label])), find_band_number(label.name))


def _compute_overlaps(box: Box, boxes: NDArray[np.int_]) -> NDArray[np.int_]:
    """Return the area that `box` shares with each row of `boxes`."""
    lengths = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
    return lengths.clip(0).prod(1)


def _partition_tiles(tiles: Sequence[MosaicTile]) -> list[list[MosaicTile]]:
    """Partition the files of one grid into images, whose tiles have the same bands."""
    # File names identify the bands if one recurs in several tiles; a lone "B2" may be a map sheet.
    keys = {(_identify_band(BandLabel(_get_file_stem(s.name))), box) for s, box in tiles}
    if any(key and count > 1 for key, count in Counter(key for key, _ in keys).items()):
        for tile in tiles:
            name_band_after_file(tile.source)
    # Unidentified bands with the same box are assigned in name order.
    tiles = sorted(tiles, key=lambda tile: (tile.box, get_natural_sort_key(tile.source.name)))
    boxes, areas = np.array([t.box for t in tiles]), np.array([t.box.area for t in tiles])
    assignments = np.full(len(tiles), -1)
    images: list[dict[object, Sequence[Band]]] = []  # the distinct descriptors of each one's tiles
    for index, (source, box) in enumerate(tiles):
        bands, fraction = source.bands, MAX_SINGLE_BAND_OVERLAP if len(source.bands) == 1 else 1
        smaller, larger = np.minimum(areas, box.area), np.maximum(areas, box.area)
        limits = np.minimum(MAX_TILE_OVERLAP * smaller, fraction * larger)
        overlapping = set(assignments[_compute_overlaps(box, boxes) >= limits].tolist())
        for image_index in sorted(set(range(len(images) + 1)) - overlapping):
            if image_index == len(images):
                images.append({})
            if all(_can_join_bands(bands, other) for other in images[image_index].values()):
                break
        assignments[index] = image_index
        images[image_index][_identify_band(bands[0].label), bands[0].wavelength] = bands
    return [[tiles[i] for i in np.flatnonzero(assignments == n)] for n in range(len(images))]


def _can_join_bands(first: Sequence[Band], second: Sequence[Band]) -> bool:
    """Band files of different colors belong to different mosaics. Other conflicts are errors."""
    return len(first) == len(second) and (len(first) > 1 or bool(find_band_order(first, second)))


def _join_numbered_tiles(sources: Sequence[RasterSource]) -> dict[RasterSource, int]:
    """Join tiles that differ only in names such as R1C2, and map each image to its first index."""
    groups: dict[str, list[RasterSource]] = {}
    for source in sources:
        groups.setdefault(TILE_NUMBERS.sub("R0C0", source.name), []).append(source)
    indices = {source: index for index, source in enumerate(sources)}
    for group in groups.values():
        headers = [(s.grid.transform, s.grid.gcps, s.grid.rpcs, len(s.bands)) for s in group]
        if len({s.name for s in group}) > 1 and all(header == headers[0] for header in headers):
            numbers = np.array([TILE_NUMBERS.findall(s.name)[-1] for s in group]).astype(int)
            offsets = (numbers - numbers.min(0)) * np.max([s.grid.box.shape for s in group], 0)
            indices[create_mosaic(group, offsets.tolist())] = min(map(indices.pop, group))
    return dict(sorted(indices.items(), key=lambda item: item[1]))
