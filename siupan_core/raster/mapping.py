"""The one mapping from output pixels to input pixels: CRS, pixel size, terrain and correction."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.errors import CRSError

from ..errors import SiupanError, require
from ..image.box import Box
from ..image.pair import Block, Image, Mask, Placement
from ..image.positions import PointTransform
from ..options import MAX_HEIGHT, MIN_HEIGHT, OutputOptions
from . import gdal
from .dem import open_dem
from .grid import (
    UNIT_STEPS,
    WGS84,
    Grid,
    Points,
    get_enclosing_box,
    get_step_size,
    reproject_points,
    wrap_longitudes,
)
from .inputs import RasterScene
from .terrain import Terrain
from .warp import Warp, WarpedImage

# Of the output's pixel size relative to the PAN's. Beyond them the unit is probably mistaken.
SCALE_LIMITS = 0.1, 500


@dataclass(frozen=True)
class CoordinateMapping:
    """Maps pixels of `grid` to pixels of `source_grid`.

    `correction` moves a pixel of `grid` to where the uncorrected mapping shows its content. The
    terrain's height is sampled before that, at the true position.
    """

    source_grid: Grid
    grid: Grid
    terrain: Terrain | None = None
    correction: PointTransform | None = None

    @property
    def box(self) -> Box:
        return self.grid.box

    @property
    def files(self) -> list[Path]:
        """The files of the DEM."""
        layers = self.terrain.layers if self.terrain else ()
        return [file for layer in layers for file in layer.files]

    @cached_property
    def warp(self) -> Warp:
        """The sampling of this mapping, fine enough for the source's pixels and for the DEM's."""
        jacobian = self._get_jacobian()
        scale = np.linalg.norm(jacobian, axis=0).max() if np.isfinite(jacobian).all() else 1
        # Up to 4/3, the frequencies that alias are those that a sensor's MTF has suppressed.
        warp = Warp(self.to_source, supersampling=max(math.ceil(scale - 1 / 3), 1))
        if not (self.terrain and self.grid.transform):
            return warp
        sample_size = abs(self.grid.transform.a) / warp.supersampling
        spacing = self.terrain.get_dem_pixel_size() / sample_size / 3  # three nodes per DEM pixel
        return warp._replace(node_spacing=2 ** int(np.log2(np.clip(spacing, 2, warp.node_spacing))))

    def locate_pixels(self, pixels: Points) -> tuple[Points, Mask]:
        """Return source pixels, NaN outside the domain of a CRS, and where the DEM has heights."""
        corrected = self.correction(pixels) if self.correction else pixels
        if self.terrain:
            return self.terrain.to_pixels(self.grid.to_map(pixels), self.grid.to_map(corrected))
        try:
            source_pixels = self.grid.transform_pixels(self.source_grid, corrected)
        except gdal.GDAL_ERRORS:
            source_pixels = np.full_like(pixels, np.nan, float)
        return source_pixels, np.ones(len(pixels), bool)

    def to_source(self, pixels: Points) -> Points:
        return self.locate_pixels(pixels)[0]

    def has_heights(self, pixels: Points) -> Mask:
        return self.locate_pixels(pixels)[1]

    def warp_image(self, image: Image, nearest: bool = False) -> Image:
        return WarpedImage(image, self.box, self.warp, nearest)

    def warp_box(self, image: Image, box: Box, nearest_bands: Sequence[int] = ()) -> Block:
        return self.warp.resample_box(image, box, nearest_bands)

    def crop_to_footprint(self) -> "CoordinateMapping":
        """Return the mapping whose grid is moved and resized by whole pixels to fit the source."""
        height, width = self.source_grid.box.shape
        steps = np.linspace(0, 1, min(max(height, width) // self.warp.node_spacing + 2, 512))
        sides = [(steps * width, np.full_like(steps, y)) for y in (0, height)]
        sides += [(np.full_like(steps, x), steps * height) for x in (0, width)]
        outline = np.concatenate([self._invert(np.stack(side, axis=1)) for side in sides])
        box = get_enclosing_box(outline.round(2))
        origin, correction = np.array([box.left, box.top]), self.correction
        return replace(
            self,
            grid=self.grid.derive_grid(Placement(1, 1, box.left, box.top), box.shape),
            correction=correction and (lambda pixels: correction(pixels + origin) - origin),
        )

    def _invert(self, source_pixels: Points) -> Points:
        """Solve `to_source` by damped iteration, since a slope can face away from the sensor."""
        inverse = np.linalg.inv(self._get_jacobian()).T
        pixels = np.repeat(self.grid.center, len(source_pixels), 0)
        for iteration in range(24):
            step = (source_pixels - self.to_source(pixels)) @ inverse
            require(
                bool(np.isfinite(step).all()),
                "The scene is partly outside the output CRS; choose another crs.",
            )
            pixels = pixels + step / (1 + iteration // 8)
            if np.abs(step).max() < 1e-3:
                break
        return pixels

    def _get_jacobian(self) -> NDArray[np.float64]:
        """Return source pixels per output pixel at the center, on flat and uncorrected ground."""
        points = self.grid.center + UNIT_STEPS
        source_grid = self.source_grid.get_rpc_grid() if self.terrain else self.source_grid
        pixels = CoordinateMapping(source_grid, self.grid).to_source(points)
        return (pixels[1:] - pixels[0]).T


@contextmanager
def open_mapping(scene: RasterScene, options: OutputOptions) -> Iterator[CoordinateMapping | None]:
    """Yield the mapping to the output grid that `options` define, or None for the PAN's grid."""
    if not options.is_resampled:
        yield None
        return
    has_terrain = options.dem is not None or options.height is not None
    require(
        not has_terrain or bool(scene.grid.rpcs),
        f"'{scene.name}' has no RPCs, so it cannot be orthorectified. If it already is, omit dem "
        "and height; otherwise specify the product's directory, which has its RPC file.",
    )
    source_grid = scene.grid.get_rpc_grid() if has_terrain else scene.grid
    require(
        source_grid.is_georeferenced and (options.crs is None or bool(source_grid.map_crs)),
        f"'{scene.name}' has no CRS, so it cannot be mapped to another grid; georeference it.",
    )
    if has_terrain and scene.grid.transform and scene.grid.map_crs:
        _check_rpcs_match(scene)
    with ExitStack() as stack:
        layers = [] if options.dem is None else stack.enter_context(open_dem(options.dem))
        try:
            with gdal.create_env():
                crs = _select_crs(scene.grid, options.crs)
                grid, pixel_size = _create_center_pixel(scene, source_grid, crs, options.resolution)
                terrain = None
                if has_terrain:
                    heights = layers, options.height, options.dem_datum
                    terrain = Terrain(source_grid, crs, pixel_size, *heights)
                mapping = CoordinateMapping(scene.grid, grid, terrain).crop_to_footprint()
        except gdal.GDAL_ERRORS as error:
            raise SiupanError(
                f"Cannot map '{scene.name}' to crs={options.crs!r} ({gdal.format_error(error)}); "
                "specify a CRS that is valid at the scene, such as its UTM zone."
            ) from error
        yield mapping


def _check_rpcs_match(scene: RasterScene) -> None:
    """Reject the RPCs of an uncropped scene, which many programs copy unchanged to a crop."""
    grid, heights = scene.grid, np.linspace(MIN_HEIGHT, MAX_HEIGHT, 500)
    with gdal.create_env():
        center = reproject_points(grid.to_map(grid.center), grid.map_crs, WGS84)
    pixels = grid.get_rpc_grid().to_pixels(center.repeat(len(heights), 0), heights)
    require(
        bool(((pixels > 0) & (pixels < grid.box.shape[::-1])).all(1).any()),
        f"The RPCs of '{scene.name}' contradict its geotransform at every height; use the "
        "original product, with an extent if you need only a part of it.",
    )


def _select_crs(grid: Grid, name: str | None) -> CRS | None:
    """Return the CRS `name`, or else that of a map-projected `grid`, or else its UTM zone."""
    if name is not None:
        try:
            with gdal.create_env(offline=True):  # GDAL would download a CRS that is a URL
                crs = CRS.from_user_input(name)
        except (*gdal.GDAL_ERRORS, ValueError):
            crs = CRS()
        require(
            crs.is_projected or crs.is_geographic,
            f"crs={name!r} is not a projected or geographic CRS; specify one such as EPSG:32631.",
        )
        return crs
    if grid.transform or not grid.map_crs or grid.map_crs.is_projected:
        return grid.map_crs or grid.crs
    longitude, latitude = reproject_points(grid.to_map(grid.center), grid.map_crs, WGS84)[0]
    zone = int((longitude + 180) % 360 // 6) + 1
    return CRS.from_epsg((32600 if latitude >= 0 else 32700) + zone)


def _create_center_pixel(
    scene: RasterScene, source_grid: Grid, crs: CRS | None, resolution: float | None
) -> tuple[Grid, float]:
    """Return a grid of the output pixel at the scene's center, and the PAN's pixel size in `crs`.

    The grid is north-up, with its origin at multiples of its resolution.
    """
    points = source_grid.to_map(source_grid.center + UNIT_STEPS)
    if source_grid.map_crs:
        points = reproject_points(points, source_grid.map_crs, crs)
    points = wrap_longitudes(points, points[0], crs)
    pixel_size = get_step_size(points)
    if not 0 < pixel_size < math.inf:
        raise CRSError("the scene is outside its domain")
    transform = source_grid.transform
    if (
        transform
        and crs == source_grid.crs
        and transform.b == 0
        and transform.a == abs(transform.e)
    ):
        pixel_size = transform.a
    else:
        if crs and crs.is_geographic:  # a degree of longitude is shorter than one of latitude
            pixel_size *= math.cos(math.radians(points[0, 1])) ** 0.5
        pixel_size = float(f"{pixel_size:.2g}")
    size, (low, high) = resolution or pixel_size, SCALE_LIMITS
    require(
        low <= size / pixel_size <= high,
        f"resolution={size:g} is {size / pixel_size:.3g} times the pixel size of '{scene.name}'; "
        f"specify {low * pixel_size:.3g} to {high * pixel_size:.3g}, in the units of the output "
        f"CRS ({crs.units_factor[0] if crs else 'unknown'}).",
    )
    left, top = np.floor(points[0] / size).tolist()
    transform = Affine(size, 0, left * size, 0, -size, top * size)
    return Grid(Box(0, 0, 1, 1), transform, crs), pixel_size
