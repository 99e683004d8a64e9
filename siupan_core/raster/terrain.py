"""Projection of the terrain into an image through its RPCs."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from rasterio.crs import CRS

from ..errors import SiupanWarning
from ..image.box import Box
from ..image.pair import Mask
from . import gdal
from .block_table import BlockTable, Floats
from .dem import DemLayer, sample_geoid
from .grid import (
    UNIT_STEPS,
    WGS84,
    Grid,
    Points,
    get_step_size,
    make_point_grid,
    reproject_points,
    wrap_longitudes,
)

# Image pixels between exact evaluations of the projections and the RPCs, which are smooth. Only
# the DEM varies faster. Linear interpolation errs by less than 0.01 pixels on vendors' RPCs.
LATTICE_SPACING = 64
# Metres above sea level, of the 10th and 90th percentiles of the heights along a void that is sea.
# A coast reaches sea level within SRTM's noise, and few of its pixels are on cliffs.
MAX_SHORE_HEIGHTS = 5, 50


class Terrain:
    """The ground under an image with RPCs: a DEM's `layers`, or else a constant `height`.

    Points are in `crs`, where a pixel of the image measures about `pixel_size`. Heights are above
    `datum`, which defaults to the ellipsoid if a layer declares it and otherwise to EGM96.
    """

    def __init__(
        self,
        grid: Grid,
        crs: CRS,
        pixel_size: float,
        layers: Sequence[DemLayer],
        height: float | None,
        datum: str | None,
    ) -> None:
        if grid.rpcs is None:
            raise ValueError("grid has no RPCs")
        self.layers, self._crs, self._spacing = layers, crs, LATTICE_SPACING * pixel_size
        self._grid = grid.get_rpc_grid()
        self.name = layers[0].name if layers else f"{height:g} m"
        is_ellipsoidal = bool(layers) and all(layer.is_ellipsoidal for layer in layers)
        self.datum = datum or ("ellipsoid" if is_ellipsoidal else "egm96")
        self._center = self._grid.to_map(grid.center)
        self._height_offset, self._height_scale = grid.rpcs.height_off, grid.rpcs.height_scale
        self._ground = self._create_lattice(self._locate_on_dem)
        self._image = self._create_lattice(self._fit_height_polynomials)
        self._sea_level = 0.0 if self.datum == "egm96" else sample_geoid(self._center)[0]
        # Where the DEM has no height, a typical one still gives the approximate footprint.
        self._default_height = self._height_offset if height is None else height
        if layers and np.isfinite(heights := self._sample_scene(9)[0]).any():
            self._default_height = float(np.nanmedian(heights))

    def get_dem_pixel_size(self) -> float:
        """Return the pixel size of the finest layer in units of `crs`, or infinity."""
        center = reproject_points(self._center, WGS84, self._crs)
        lonlat = self._to_lonlat(center + self._spacing * UNIT_STEPS)
        density = max((get_step_size(layer.to_pixels(lonlat)) for layer in self.layers), default=0)
        return self._spacing / density if density else np.inf

    def to_pixels(self, points: Points, corrected_points: Points) -> tuple[Points, Mask]:
        """Return the image pixels of `corrected_points`, at the terrain's heights at `points`.

        The mask is False where the DEM has no height, so that the pixel is only approximate.
        """
        ground = self._ground(points)
        heights, reliability = self._sample_layers(ground)
        if (is_open_void := reliability == 0).any() and self._is_open_void_sea:
            heights[is_open_void], reliability[is_open_void] = self._sea_level, 1
        heights = np.nan_to_num(heights, nan=self._default_height)
        h = ((heights + ground[:, 0] - self._height_offset) / self._height_scale)[:, None]
        constant, linear, quadratic = np.hsplit(self._image(corrected_points), 3)
        return constant + h * (linear + h * quadratic), reliability > 0

    @cached_property
    def _is_open_void_sea(self) -> bool:
        """Whether the voids that heights do not enclose are sea, and not clipped land.

        The whole scene decides, so that an extent has no effect.
        """
        heights, reliability = self._sample_scene(33, sample_geoid(self._center)[0])
        shore = heights[(reliability == 0) & np.isfinite(heights)] - self._sea_level
        if not len(shore) or (np.percentile(shore, [10, 90]) > MAX_SHORE_HEIGHTS).any():
            return False
        message = f"The DEM '{self.name}' has nodata along a coast, which is taken to be sea level."
        warnings.warn(message, SiupanWarning, stacklevel=2)
        return True

    def _sample_scene(self, count: int, height: float | None = None) -> tuple[Floats, Floats]:
        """Return `_sample_layers` under `count` x `count` pixels of the image, at `height`."""
        lonlat = self._grid.to_map(make_point_grid(self._grid.box, count), height)
        return self._sample_layers(self._locate_on_dem(lonlat))

    def _sample_layers(self, ground: Floats) -> tuple[Floats, Floats]:
        """Return `DemLayer.sample_heights` of the most reliable layer at each point."""
        heights, best = np.full(len(ground), np.nan), np.ones(len(ground))
        for index, layer in enumerate(self.layers):
            values, reliability = layer.sample_heights(ground[:, 2 * index + 1 : 2 * index + 3])
            is_better = reliability > best if index else True
            np.copyto(heights, values, where=is_better)
            np.copyto(best, reliability, where=is_better)
        return heights, best

    def _locate_on_dem(self, lonlat: Points) -> Floats:
        """Return the datum's height above the ellipsoid, and the x and y in each layer."""
        datum_heights = sample_geoid(lonlat) if self.datum == "egm96" else np.zeros(len(lonlat))
        return np.column_stack([datum_heights, *(layer.to_pixels(lonlat) for layer in self.layers)])

    def _fit_height_polynomials(self, lonlat: Points) -> Floats:
        """Return the pixel's x and y as quadratics of the RPCs' normalized height."""
        heights = self._height_offset + self._height_scale * np.array([-1, 0, 1])
        low, middle, high = (self._grid.to_pixels(lonlat, height) for height in heights)
        return np.hstack([middle, (high - low) / 2, (high + low) / 2 - middle])

    def _to_lonlat(self, points: Points) -> Points:
        return wrap_longitudes(reproject_points(points, self._crs, WGS84), self._center, WGS84)

    def _create_lattice(self, function: Callable[[Points], Floats]) -> Callable[[Points], Floats]:
        """Return an approximation of `function` of longitudes and latitudes for map points."""
        table = BlockTable(partial(self._compute_nodes, function), block_size=32, max_blocks=256)
        return lambda points: table.interpolate(points / self._spacing)

    def _compute_nodes(self, function: Callable[[Points], Floats], box: Box) -> NDArray[np.float64]:
        rows, columns = np.mgrid[box.slices]
        points = np.stack([columns.ravel(), rows.ravel()], axis=1) * self._spacing
        with gdal.create_env():
            return function(self._to_lonlat(points)).reshape(*box.shape, -1)
