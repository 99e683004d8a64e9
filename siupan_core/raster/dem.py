"""Elevation models: tiles, vertical units and voids, and the bundled geoid."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import require
from ..image.box import Box
from ..image.masks import compute_block_mask, intersect_masks
from ..options import MAX_HEIGHT, MIN_HEIGHT
from ..runtime.files import StrPath
from ..runtime.urls import to_dataset_name
from . import gdal
from .adapters import Raster, resolve_dataset_paths
from .block_cache import DiskRingBuffer
from .block_table import BlockTable, Floats
from .grid import WGS84, Points, reproject_points
from .mosaic import Mosaic, RasterSource, group_by_grid
from .reader import open_file
from .stack import MAX_FILE_COUNT

GEOID_PATH = Path(__file__).with_name("data") / "egm96.tif"
TILE_SUFFIXES = ".tif", ".tiff", ".hgt", ".dt0", ".dt1", ".dt2", ".img", ".asc", ".bil", ".dem"
MAX_VOID_RADIUS = 512  # DEM pixels from a void pixel to the heights that fill it; 15 km in SRTM


class DemLayer:
    """The tiles of a DEM that share one pixel grid."""

    def __init__(self, name: str, source: RasterSource) -> None:
        self.name, self.grid, self.files, self._source = name, source.grid, source.files, source
        band_count = len(source.bands)
        require(
            band_count == 1, f"The DEM '{name}' has {band_count} bands; use one band of heights."
        )
        require(
            bool(self.grid.transform and self.grid.map_crs),
            f"The DEM '{name}' has no geotransform or no CRS; assign them, or use another DEM.",
        )
        wkt = self.grid.map_crs.to_wkt(version="WKT2_2019")  # type: ignore[union-attr]
        self.is_ellipsoidal = "ellipsoidal height" in wkt.lower()
        self._unit_meters = _get_unit_meters(source.bands[0].unit, wkt)
        self._table = BlockTable(self._read_nodes, block_size=256, max_blocks=64)

    def to_pixels(self, lonlat: Points) -> Points:
        """Return pixels, which are far outside the DEM if the points are outside its CRS."""
        try:
            points = reproject_points(lonlat, WGS84, self.grid.map_crs)
        except gdal.GDAL_ERRORS:
            points = np.full_like(lonlat, np.nan)
        return np.nan_to_num(
            self.grid.to_pixels(np.where(np.isfinite(points), points, np.nan)), nan=-1e9
        )

    def sample_heights(self, pixels: Points) -> tuple[Floats, Floats]:
        """Return the heights in metres, which extend past the edges, and their reliability.

        The reliability is 1 on measured heights, 0.5 in a filled void, 0 in a void that is not
        enclosed by heights, and negative from one pixel outside the DEM. In the last two cases, the
        height is that of the nearest edge, or NaN.
        """
        size = np.array(self.grid.box.shape[::-1])
        if self.grid.crs and self.grid.crs.is_geographic and self.grid.transform:
            period = 360 / np.hypot(self.grid.transform.a, self.grid.transform.d)
            pixels = pixels - np.round((pixels - size / 2) / period) * (period, 0)
        nodes = (pixels - 0.5).clip(0, size - 1)
        heights, reliability = self._table.interpolate(nodes).T
        taper = 1 - np.maximum(*np.abs(pixels - 0.5 - nodes).T) / 1.5
        return heights, np.where(taper > 0, reliability * taper * np.isfinite(heights), -1)

    def _read_heights(self, box: Box) -> NDArray[np.float32]:
        """Return the heights in metres, with NaN in voids and outside the DEM."""
        heights, inner = np.full(box.shape, np.nan, np.float32), box.intersection(self.grid.box)
        block, band = self._source.read(inner), self._source.bands[0]
        valid = compute_block_mask(block, 0, self._source.nodata[0])
        meters = (block.values[0].astype(float) * band.scale + band.offset) * self._unit_meters
        # Any other value is an untagged fill, such as -9999 or -32768.
        valid = intersect_masks(valid, (meters > MIN_HEIGHT) & (meters < MAX_HEIGHT))
        where = True if valid is None else valid
        np.copyto(heights[inner.relative_to(box).slices], meters, "same_kind", where)
        return heights

    def _read_nodes(self, box: Box) -> NDArray[np.float32]:
        """Return the height and the reliability of each pixel, with the voids filled."""
        inner = box.intersection(self.grid.box)
        heights = self._read_heights(inner)
        reliability = np.isfinite(heights).astype(np.float32)
        if (is_void := reliability == 0).any():
            outer = inner.add_margin(MAX_VOID_RADIUS)
            rows = self._read_heights(inner._replace(left=outer.left, right=outer.right))
            columns = self._read_heights(inner._replace(top=outer.top, bottom=outer.bottom))
            values, weights = np.concatenate(
                [_find_row_neighbors(rows), _find_row_neighbors(columns.T).swapaxes(-1, -2)], 1
            )[..., is_void]
            # Interpolate linearly along each axis that has heights on both sides of the void.
            is_enclosed = np.repeat((weights.reshape(2, 2, -1) > 0).all(1), 2, 0)
            reliability[is_void] = is_enclosed.any(0) / 2
            weights *= is_enclosed | ~is_enclosed.any(0)
            with np.errstate(invalid="ignore"):
                heights[is_void] = (values * weights).sum(0) / weights.sum(0)
        padding = (0, box.bottom - inner.bottom), (0, box.right - inner.right), (0, 0)
        return np.pad(np.stack([heights, reliability], -1), padding, "edge")


@contextmanager
def open_dem(raster: Raster) -> Iterator[list[DemLayer]]:
    """Open a raster, or the tiles in a directory, as one layer for each pixel grid."""
    with closing(DiskRingBuffer()) as buffer, ExitStack() as stack:
        (path,) = stack.enter_context(resolve_dataset_paths([raster]))
        names = _list_tiles(path)
        files = [stack.enter_context(open_file(name, ring_buffer=buffer)) for name in names]
        groups = group_by_grid(files)
        for tiles in groups:
            names_by_box = {box: source.name for source, box in tiles}
            for source, box in tiles:
                require(
                    names_by_box[box] == source.name,
                    f"The DEM tiles '{source.name}' and '{names_by_box[box]}' cover the same "
                    "area; keep only the files of heights in their directory.",
                )
        sources = (Mosaic(tiles) if len(tiles) > 1 else tiles[0].source for tiles in groups)
        yield [DemLayer(str(to_dataset_name(path)), source) for source in sources]


def list_dem_files(path: StrPath) -> list[Path]:
    """Return the local files of the DEM, including the tiles of a directory or a VRT."""
    with open_dem(path) as layers:
        return [file for layer in layers for file in layer.files]


def _list_tiles(path: StrPath) -> Sequence[str]:
    if not os.path.isdir(path):  # noqa: PTH112 - a URL must not pass through Path
        return [os.fspath(path)]
    names = sorted(str(p) for p in Path(path).iterdir() if p.suffix.lower() in TILE_SUFFIXES)
    require(
        0 < len(names) <= MAX_FILE_COUNT,
        f"The DEM directory '{path}' has {len(names)} tiles ({', '.join(TILE_SUFFIXES)}), not 1 "
        f"to {MAX_FILE_COUNT}; specify a raster (in QGIS: Build Virtual Raster).",
    )
    return names


def sample_geoid(lonlat: Points) -> Floats:
    """Return the height of the EGM96 geoid above the WGS 84 ellipsoid, in metres."""
    table, transform = _load_geoid()
    longitudes = (lonlat[:, 0] + 180) % 360 - 180
    nodes = np.stack(~transform @ (longitudes, lonlat[:, 1].clip(-90, 90)), axis=1) - 0.5
    return table.interpolate(nodes.clip(0))[:, 0]


@cache
def _load_geoid() -> tuple[BlockTable, Any]:
    with gdal.create_env(), gdal.open_dataset(str(GEOID_PATH)) as dataset:
        stored, scale, transform = dataset.read(1), dataset.scales[0], dataset.transform
    padded = np.pad(stored, (0, 16), "edge")
    return BlockTable(lambda box: padded[*box.slices, None] * scale, 16, 16), transform


def _get_unit_meters(band_unit: str, wkt: str) -> float:
    """Return the vertical unit that the band, or else the vertical CRS, declares."""
    if re.search(r"\b(ft|foot|feet|ftus)\b", band_unit.lower().replace("_", " ")):
        return 0.3048  # the US survey foot differs by 2 parts per million
    if match := re.fullmatch(r"[dcm]m|(deci|centi|milli)met(er|re)s?", band_unit.lower()):
        return {"d": 0.1, "c": 0.01, "m": 0.001}[match[0][0]]
    match = re.search(r'VERTCRS\[.*?LENGTHUNIT\["[^"]*",([\d.]+)', wkt)
    return float(match[1]) if match and not band_unit else 1.0


def _find_row_neighbors(heights: NDArray[np.float32]) -> Floats:
    """Return the nearest heights to the left and right, and their inverse distances or 0.

    The shape is (2, 2, rows, columns), without MAX_VOID_RADIUS columns at each end.
    """
    sides, positions = [], np.arange(heights.shape[1])
    for step in (1, -1):
        rows = heights[:, ::step]
        nearest = np.maximum.accumulate(np.where(np.isnan(rows), 0, positions), axis=1)
        values, distances = np.take_along_axis(rows, nearest, 1), positions - nearest
        weights = (np.isfinite(values) & (distances <= MAX_VOID_RADIUS)) / distances.clip(1)
        sides.append(np.stack([np.nan_to_num(values), weights])[..., ::step])
    return np.stack(sides, axis=1)[..., MAX_VOID_RADIUS:-MAX_VOID_RADIUS]
