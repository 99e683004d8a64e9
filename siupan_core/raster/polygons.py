"""Polygons of a vector file in pixel coordinates. Import lazily: pyogrio loads a second GDAL."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from rasterio import Affine, features
from rasterio.crs import CRS

from ..errors import SiupanError, require
from ..image.box import Box
from ..image.pair import Mask
from ..runtime.files import StrPath, find_local_files
from ..runtime.warning_capture import add_warning_filter
from . import gdal
from .grid import (
    Grid,
    Points,
    get_enclosing_box,
    make_point_grid,
    reproject_points,
    wrap_longitudes,
)

Shapes = NDArray[Any]  # of shapely geometries

LAYER_SEPARATOR = "|layername="  # QGIS's syntax for one layer of a file
CLIP_MARGIN_FRACTION = 0.02  # of the scene size
SEGMENT_COUNT = 256  # across the scene; an edge that is straight in one CRS is curved in another

_lock = threading.Lock()  # rasterio's rasterization changes the process-wide warning filters


class Polygons:
    """Thread-safe queries on polygons in pixel coordinates."""

    def __init__(self, shapes: Shapes, grid_box: Box, files: list[Path], crs: CRS | None) -> None:
        self.files, self.crs, self._tree = files, crs, shapely.STRtree(shapes)
        vertices = shapely.get_coordinates(_clip_shapes(shapes, _to_rectangle(grid_box)))
        self.box = get_enclosing_box(vertices) if len(vertices) else Box(0, 0, 0, 0)

    def intersects_box(self, box: Box) -> bool:
        """Return whether a polygon enters `box`; touching its outline covers no pixel center."""
        return len(self._query_shapes(box)) > 0

    def rasterize_mask(self, box: Box) -> Mask:
        """Return True for each pixel of `box` whose center is inside a polygon."""
        if not len(shapes := self._query_shapes(box)):
            return np.zeros(box.shape, bool)
        clipped = shapely.clip_by_rect(shapes, *_to_rectangle(box.add_margin(1)).bounds)
        transform = Affine.translation(box.left, box.top)
        with _lock:
            return features.geometry_mask(clipped, box.shape, transform, invert=True)

    def _query_shapes(self, box: Box) -> Shapes:
        interior = _to_rectangle(box).buffer(-0.25)
        return self._tree.geometries[self._tree.query(interior, predicate="intersects")]


def read_polygons(name: StrPath, grid: Grid) -> Polygons:
    """Read the polygons of a vector file onto `grid`. A missing CRS defaults to the grid's."""
    path, _, layer = str(name).partition(LAYER_SEPARATOR)
    files = find_local_files(name)
    require(bool(files), f"The file '{path}' does not exist; check the path.")
    try:
        with add_warning_filter("ignore", RuntimeWarning), gdal.create_env():
            layer = layer or _find_polygon_layer(path)
            metadata, _, wkb, _ = pyogrio.raw.read(path, layer=layer, columns=[], force_2d=True)
            shapes = _extract_polygons(shapely.from_wkb(wkb))
            require(len(shapes) > 0, f"'{name}' contains no polygons; use a polygon layer.")
            crs = CRS.from_user_input(metadata["crs"]) if metadata["crs"] else None
            return Polygons(_to_pixel_shapes(shapes, crs, grid), grid.box, files, crs)
    except (RuntimeError, ValueError, shapely.errors.ShapelyError, *gdal.GDAL_ERRORS) as error:
        reason = gdal.format_error(error).split(";")[0].rstrip(".")
        hint = "if QGIS can show them, save them as a GeoPackage"
        raise SiupanError(f"Cannot read polygons from '{name}' ({reason}); {hint}.") from error


def _find_polygon_layer(path: str) -> str:
    layers = [(str(name), kind) for name, kind in pyogrio.list_layers(path) if kind]
    names = [name for name, kind in layers if "Point" not in kind and "LineString" not in kind]
    require(bool(names), f"'{path}' contains no polygons; use a polygon layer.")
    hint = f"specify one, as in '{path}{LAYER_SEPARATOR}{names[0]}'"
    require(len(names) == 1, f"'{path}' has several layers ({', '.join(names)}); {hint}.")
    return names[0]


def _extract_polygons(shapes: Shapes) -> Shapes:
    """Repair self-intersections, split collections, and drop points and lines."""
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapes)))
    return parts[shapely.area(parts) > 0]


def _to_rectangle(box: Box) -> Any:
    return shapely.box(box.left, box.top, box.right, box.bottom)


def _clip_shapes(shapes: Shapes, rectangle: Any) -> Shapes:
    return _extract_polygons(shapely.intersection(shapes, rectangle))


def _to_pixel_shapes(shapes: Shapes, crs: CRS | None, grid: Grid) -> Shapes:
    """Transform `shapes` to pixels. Clip them first: projections and RPCs are valid only nearby."""
    map_crs, margin = grid.map_crs, int(CLIP_MARGIN_FRACTION * max(grid.box.shape)) + 1
    if not (crs and (crs.is_geographic or crs.is_projected) and map_crs):
        crs = map_crs
    map_outline = grid.to_map(make_point_grid(grid.box.add_margin(margin), 17))

    def to_pixels(points: Points) -> Points:
        points = wrap_longitudes(reproject_points(points, crs, map_crs), map_outline[0], map_crs)
        return grid.to_pixels(points) if len(points) else points

    outline = reproject_points(map_outline, map_crs, crs)
    outline = wrap_longitudes(outline, outline[0], crs)
    (west, south), (east, north) = outline.min(0), outline.max(0)
    offsets = (-360, 0, 360) if crs and crs.is_geographic else (0,)  # a scene may cross 180°
    rectangles = [shapely.box(west + offset, south, east + offset, north) for offset in offsets]
    clipped = np.concatenate([_clip_shapes(shapes, rectangle) for rectangle in rectangles])
    densified = shapely.segmentize(clipped, max(east - west, north - south) / SEGMENT_COUNT)
    return _extract_polygons(shapely.transform(densified, to_pixels))
