"""Resampling of fused tiles to the output grid as they arrive, without an intermediate image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import SiupanError, require
from ..image.box import Box
from ..image.pair import Block, Mask
from ..runtime.files import StrPath, translate_write_errors
from ..runtime.progress import Progress
from .convolution import CUBIC_KERNEL, MAX_RADIUS
from .grid import WGS84, Points, get_enclosing_box, make_box, reproject_points, wrap_longitudes
from .mapping import CoordinateMapping
from .mosaic import get_bounding_box
from .tile_buffer import TileBuffer, list_windows

if TYPE_CHECKING:
    from .polygons import Polygons


class WriteTile(Protocol):
    def __call__(self, box: Box, values: NDArray[Any], valid: Mask | None = None, /) -> None: ...


class ResamplingPlan:
    """The PAN pixels that each output tile needs. `box` and `cutline` are in output pixels."""

    def __init__(
        self, mapping: CoordinateMapping, box: Box, cutline: "Polygons | None", progress: Progress
    ) -> None:
        self.mapping, self.box, self.source_boxes, missing = mapping, box, {}, []
        # The tiles are aligned with the blocks of the file.
        offsets = Box(0, 0, *box.shape).iterate_tiles(mapping.warp.tile_size)
        tiles = (make_box(box.top + tile.top, box.left + tile.left, tile.shape) for tile in offsets)
        self.tiles = [tile for tile in tiles if cutline is None or cutline.intersects_box(tile)]
        for index, (tile, nodes, pixels, has_heights) in enumerate(
            _locate_nodes(mapping, self.tiles)
        ):
            progress(index / len(self.tiles), "Mapping")
            if len(finite := pixels[np.isfinite(pixels[:, 0] + pixels[:, 1])]):
                support = get_enclosing_box(finite).add_margin(MAX_RADIUS + 1)
                if (support := support.intersection(mapping.source_grid.box)).area:
                    self.source_boxes[tile] = support
            if not has_heights.all():
                on_scene = ((pixels > 0) & (pixels < mapping.source_grid.box.shape[::-1])).all(1)
                missing += _get_extreme_points(nodes[on_scene & ~has_heights], tile, cutline)
        if missing and mapping.terrain:
            raise _create_coverage_error(mapping, mapping.terrain.name, np.array(missing))
        require(
            bool(self.source_boxes),
            "The extent or the cutline is outside the scene; choose one on it.",
        )
        self.source_box = get_bounding_box(self.source_boxes.values())
        self._windows = {w for box in self.source_boxes.values() for w in list_windows(box)}

    def intersects_box(self, box: Box) -> bool:
        """Return whether the output needs any of the PAN pixels in `box`."""
        return not self._windows.isdisjoint(list_windows(box))


@contextmanager
def resample_tiles(
    path: StrPath,
    plan: ResamplingPlan,
    write_output: WriteTile,
    band_count: int,
    nearest_bands: Sequence[int],
    threads: int,
    check_canceled: Callable[[], None],
) -> Iterator[WriteTile]:
    """Yield a thread-safe function that takes each tile of `plan.source_box`, in any order.

    The thread that supplies the last pixels of an output tile resamples it and calls
    `write_output`. Output tiles that border on omitted source tiles are written on exit.
    """
    from ..runtime.thread_pool import map_tiles  # imports torch

    warp = plan.mapping.warp._replace(kernel=CUBIC_KERNEL)  # faster than Lanczos, and as sharp
    directory = Path(path).resolve().parent
    buffer = TileBuffer(plan.mapping.source_grid.box, band_count, plan.source_boxes, directory)

    def resample_tile(tile: Box) -> None:
        with translate_write_errors(path):
            values, valid = warp.resample_box(buffer, tile, nearest_bands)
        buffer.release_tile(tile)
        write_output(tile, values, valid)

    def write_source(box: Box, values: NDArray[Any], valid: Mask | None = None) -> None:
        with translate_write_errors(path):
            buffer.add_block(box, Block(values, valid))
        # A finer output grid has many tiles for each of these. The limit keeps canceling fast.
        for _ in range(len(list_windows(box)) + 4):
            if tile := buffer.pop_ready_tile():
                resample_tile(tile)

    with closing(buffer.store):
        yield write_source
        tiles = buffer.list_remaining_tiles() + [
            t for t in plan.tiles if t not in plan.source_boxes
        ]
        map_tiles(resample_tile, (tiles, threads), lambda _: None, lambda _: check_canceled())


def _locate_nodes(
    mapping: CoordinateMapping, tiles: Sequence[Box]
) -> Iterator[tuple[Box, Points, Points, Mask]]:
    """Yield each tile, its nodes and their `locate_pixels`, which is faster in large batches."""
    batch_size = max(mapping.warp.node_spacing**2 // 32, 1)
    for start in range(0, len(tiles), batch_size):
        batch = tiles[start : start + batch_size]
        nodes = [mapping.warp.get_nodes(tile) for tile in batch]
        ends = np.cumsum([len(points) for points in nodes])
        located = (np.split(array, ends) for array in mapping.locate_pixels(np.concatenate(nodes)))
        yield from zip(batch, nodes, *located, strict=False)


def _get_extreme_points(points: Points, tile: Box, cutline: "Polygons | None") -> list[Points]:
    """Return the corners around those of `points` that are in `tile` and in the cutline."""
    indices = np.floor(points - (tile.left, tile.top)).astype(int)
    is_needed = np.all((indices >= 0) & (indices < tile.shape[::-1]), axis=1)
    if cutline:
        is_needed[is_needed] = cutline.rasterize_mask(tile)[*indices[is_needed].T[::-1]]
    if not is_needed.any():
        return []
    (left, top), (right, bottom) = points[is_needed].min(0), points[is_needed].max(0)
    return list(np.array([[left, top], [right, top], [left, bottom], [right, bottom]]))


def _create_coverage_error(
    mapping: CoordinateMapping, dem_name: str, pixels: Points
) -> SiupanError:
    margin = mapping.warp.node_spacing / mapping.warp.supersampling
    points = mapping.grid.to_map(np.concatenate([pixels - margin, pixels + margin]))
    lonlat = reproject_points(points, mapping.grid.crs, WGS84)
    lonlat = wrap_longitudes(lonlat, lonlat[0], WGS84)
    (west, south), (east, north) = lonlat.min(0), lonlat.max(0)
    return SiupanError(
        f"The DEM '{dem_name}' does not cover the scene: it has no heights within "
        f"longitudes {west:.5f} to {east:.5f} and latitudes {south:.5f} to {north:.5f}. Add the "
        "missing tiles, or choose a smaller extent; if that is sea, fill it with heights of 0."
    )
