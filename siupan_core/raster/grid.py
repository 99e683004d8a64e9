"""Raster georeferencing and coordinate transforms. Pixel (0, 0) spans x and y from 0 to 1."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer

from ..image.box import Box
from ..image.pair import Placement
from .gdal import GDAL_ERRORS, Dataset, create_env

Points = NDArray[np.float64]  # (n, 2) as x, y
Heights = NDArray[np.float64] | float | None  # above the ellipsoid, one for all points or one each

WGS84 = CRS.from_epsg(4326)
UNIT_STEPS = np.array([[0, 0], [1, 0], [0, 1]])  # a point and its neighbors in x and y
QGIS_DEFAULT_TRANSFORM = Affine.scale(1, -1)  # what QGIS uses for a raster with no georeferencing
TRANSFORM_TOLERANCE = 0.05  # pixels of disagreement attributed to rounded geotransforms
SENSOR_MODEL_TOLERANCE = 1.0  # pixels; the RPCs or GCPs of each tile or band are fitted separately


def make_box(top: int, left: int, shape: tuple[int, int]) -> Box:
    return Box(top, left, top + shape[0], left + shape[1])


def make_point_grid(box: Box, count: int) -> Points:
    """Return `count` x `count` evenly spaced points over `box`, including its edges."""
    x, y = np.linspace(box.left, box.right, count), np.linspace(box.top, box.bottom, count)
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def get_enclosing_box(points: Points) -> Box:
    """Return the smallest box that contains `points`, ignoring rounding errors."""
    left, top = np.floor(points.min(axis=0) + 1e-6)
    right, bottom = np.ceil(points.max(axis=0) - 1e-6)
    return Box(int(top), int(left), int(bottom), int(right))


def reproject_points(points: Points, source: CRS | None, target: CRS | None) -> Points:
    if source == target or not len(points):
        return points
    return np.stack(warp.transform(source, target, *points.T), axis=1)


def wrap_longitudes(points: Points, reference: Points, crs: CRS | None) -> Points:
    """If `crs` is geographic, move longitudes to within 180° of the `reference` point."""
    if crs and crs.is_geographic:
        return points - np.round((points - reference) / 360) * (360, 0)
    return points


def get_step_size(points: Points) -> float:
    """Return the square root of the area that the three transformed UNIT_STEPS span."""
    return float(np.sqrt(abs(np.linalg.det(points[1:] - points[0]))))


def has_rounded_corners(tags: Mapping[str, str]) -> bool:
    """Return whether `tags` belong to a NITF whose corners are rounded to 30 m or more."""
    return tags.get("NITF_ICORDS") in ("G", "D")


@dataclass(frozen=True)
class Grid:
    """A raster's size and georeferencing. A geotransform precedes GCPs, which precede RPCs."""

    box: Box
    transform: Affine | None = None
    crs: CRS | None = None  # of the geotransform or the GCPs
    gcps: tuple[GroundControlPoint, ...] = ()
    rpcs: RPC | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset, default_rpcs: RPC | None = None) -> "Grid":
        """Return the georeferencing of `dataset`, without placeholder or degenerate parts."""
        box, transform = Box(0, 0, *dataset.shape), dataset.transform
        rpcs = dataset.rpcs or default_rpcs
        grid, (gcps, gcp_crs) = cls(box, rpcs=rpcs), dataset.gcps
        if rpcs and has_rounded_corners(dataset.tags()) and "GEOLOB" not in dataset.tags(ns="TRE"):
            return grid
        is_invertible = np.isfinite(transform[:6]).all() and transform.determinant != 0
        # With a sensor model, a geotransform without a CRS or in whole degrees is in pixel units.
        in_map_units = dataset.crs and not (dataset.crs.is_geographic and abs(transform.a) >= 1)
        if is_invertible and not transform.is_identity and (in_map_units or not (gcps or rpcs)):
            return replace(grid, transform=transform, crs=dataset.crs or None)
        if _has_valid_gcps(gcps, gcp_crs):
            return replace(grid, gcps=tuple(gcps), crs=gcp_crs or None)
        if rpcs and _is_crop_of_scene(transform, rpcs):
            return grid.derive_grid(Placement(1, 1, transform.c, transform.f), box.shape)
        return grid

    @property
    def is_georeferenced(self) -> bool:
        return bool(self.transform or self.gcps or self.rpcs)

    @property
    def uses_rpcs(self) -> bool:
        return bool(self.rpcs and not self.transform and not self.gcps)

    @property
    def map_crs(self) -> CRS | None:
        """The CRS of `to_map` and `to_pixels`, which is also the one that QGIS shows."""
        if self.uses_rpcs:
            return WGS84
        is_earth_crs = self.crs and (self.crs.is_geographic or self.crs.is_projected)
        return self.crs if self.is_georeferenced and is_earth_crs else None

    @property
    def center(self) -> Points:
        return np.array([[self.box.right / 2, self.box.bottom / 2]])

    @property
    def _affine(self) -> Affine | None:
        """The pixel-to-map transform, or None if a sensor model defines it."""
        return self.transform if self.is_georeferenced else QGIS_DEFAULT_TRANSFORM

    def get_rpc_grid(self) -> "Grid":
        """Return the grid that only the RPCs georeference."""
        return Grid(self.box, rpcs=self.rpcs)

    def get_pixel_size_meters(self) -> float | None:
        """Return the ground size of the central pixel, or None unless it is on the Earth."""
        if not self.map_crs:
            return None
        with suppress(*GDAL_ERRORS), create_env():
            lonlat = reproject_points(self.to_map(self.center + UNIT_STEPS), self.map_crs, WGS84)
            local = CRS.from_dict(
                proj="aeqd", lon_0=lonlat[0, 0], lat_0=lonlat[0, 1], datum="WGS84"
            )
            return get_step_size(reproject_points(lonlat, WGS84, local))
        return None

    def to_map(self, pixels: Points, height: float | None = None) -> Points:
        """Return map coordinates. Only RPCs use `height`; it defaults to their height offset."""
        if self._affine:
            return np.stack(self._affine @ pixels.T, axis=1)
        with create_env(), self._create_transformer() as model:
            x, y = model.xy(pixels[:, 1], pixels[:, 0], self._get_height(height), offset="ul")
        return np.stack([x, y], axis=1)

    def to_pixels(self, points: Points, height: Heights = None) -> Points:
        if self._affine:
            return np.stack(~self._affine @ points.T, axis=1)
        with create_env(), self._create_transformer() as model:

            def invert_points(targets: Points) -> Points:
                rows, columns = model.rowcol(*targets.T, self._get_height(height), op=np.positive)
                return np.stack([columns, rows], axis=1)

            pixels = initial = invert_points(points)
            # GDAL fits the forward and inverse GCP polynomials separately, so refine the inverse.
            for _ in range(3 if self.gcps else 0):
                pixels = pixels + initial - invert_points(self.to_map(pixels))
        return pixels

    def transform_pixels(self, other: "Grid", pixels: Points) -> Points:
        """Map `pixels` of this grid to pixels of `other`. A missing CRS equals the other grid's."""
        heights = [grid.rpcs.height_off for grid in (self, other) if grid.rpcs]
        height = float(np.mean(heights)) if heights else None
        points, source, target = self.to_map(pixels, height), self.map_crs, other.map_crs
        if source and target and source != target:
            with create_env():
                points = reproject_points(points, source, target)
            points = wrap_longitudes(points, other.to_map(other.center), target)
        return other.to_pixels(points, height)

    def try_transform_pixels(self, other: "Grid", pixels: Points) -> Points | None:
        """Like `transform_pixels`, but None outside the domain of a CRS or sensor model."""
        try:
            transformed = self.transform_pixels(other, pixels)
        except GDAL_ERRORS:
            return None
        return transformed if np.isfinite(transformed).all() else None

    def find_aligned_box(self, other: "Grid") -> Box | None:
        """Return this grid's box in pixels of `other`, if they differ by an integer translation."""
        kinds = [(bool(grid.transform), bool(grid.gcps), grid.uses_rpcs) for grid in (self, other)]
        if kinds[0] != kinds[1] or not self.is_georeferenced or self == other:
            return self.box if self.box == other.box else None
        corners = make_point_grid(self.box, 2)
        if (transformed := self.try_transform_pixels(other, corners)) is None:
            return None
        left, top = map(round, (transformed - corners).mean(axis=0).tolist())
        error = np.abs(transformed - corners - (left, top)).max()
        tolerance = TRANSFORM_TOLERANCE if self.transform else SENSOR_MODEL_TOLERANCE
        return make_box(top, left, self.box.shape) if error <= tolerance else None

    def derive_grid(self, placement: Placement, shape: tuple[int, int]) -> "Grid":
        """Return the grid of an image of `shape` that has `placement` on this grid."""
        box, rpcs = Box(0, 0, *shape), self.rpcs
        if placement == Placement(1, 1):
            return replace(self, box=box)
        sx, sy, left, top = placement.ratio_x, placement.ratio_y, placement.left, placement.top
        transform = self._affine and self._affine @ Affine(sx, 0, left, 0, sy, top)
        if rpcs:
            changes = {  # RPCs have their origin at the center of the first pixel
                "samp_off": (rpcs.samp_off + 0.5 - left) / sx - 0.5,
                "line_off": (rpcs.line_off + 0.5 - top) / sy - 0.5,
                "samp_scale": rpcs.samp_scale / sx,
                "line_scale": rpcs.line_scale / sy,
            }
            rpcs = RPC(**rpcs.to_dict() | changes)
        gcps = tuple(
            GroundControlPoint((p.row - top) / sy, (p.col - left) / sx, p.x, p.y, p.z, p.id, p.info)
            for p in self.gcps
        )
        return Grid(box, transform, self.crs, gcps, rpcs)

    def to_profile(self) -> dict[str, Any]:
        """Return the `rasterio.open` arguments that create a dataset with this grid."""
        profile = {"height": self.box.bottom, "width": self.box.right, "transform": self.transform}
        crs = self.crs or (CRS() if self.gcps else None)
        return profile | {"crs": crs, "gcps": list(self.gcps) or None, "rpcs": self.rpcs}

    def _create_transformer(self) -> Any:
        if self.gcps:
            return GCPTransformer(list(self.gcps))
        return RPCTransformer(self.rpcs, RPC_PIXEL_ERROR_THRESHOLD=1e-4, RPC_MAX_ITERATIONS=50)

    def _get_height(self, height: Heights) -> Heights:
        default = float(self.rpcs.height_off) if self.rpcs else 0.0
        return default if height is None else height


def _has_valid_gcps(gcps: list[GroundControlPoint], crs: CRS | None) -> bool:
    """Return whether `gcps` are finite, not collinear, and have valid latitudes."""
    table = np.array([(p.col, p.row, p.x, p.y) for p in gcps]).reshape(-1, 4)
    if len(table) < 3 or not np.isfinite(table).all():
        return False
    if crs and crs.is_geographic and np.abs(table[:, 3]).max() > 90:
        return False
    return all(np.linalg.matrix_rank(points - points[0]) == 2 for points in np.hsplit(table, 2))


def _is_crop_of_scene(transform: Affine, rpcs: RPC) -> bool:
    """Return whether `transform` is a crop's pixel offset and `rpcs` describe the whole scene."""
    origin = np.array([transform.c, transform.f])
    # The RPC domain spans the scene, so RPCs that were adjusted to the crop start at -origin.
    start = np.array([rpcs.samp_off - rpcs.samp_scale, rpcs.line_off - rpcs.line_scale])
    is_unadjusted = bool(np.abs(start).sum() < np.abs(start + origin).sum())
    return is_unadjusted and transform == Affine.translation(*origin.round())
