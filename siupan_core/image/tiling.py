"""Tile planning for processing a scene, and window layout for sampling it."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple, TypeVar

from ..runtime.resources import limit_workers_by_memory
from .box import Box

Window = TypeVar("Window")

MIN_TILE_SIZE, DEFAULT_TILE_SIZE = 256, 1024
TIFF_BLOCK_SIZE = 512  # of output GeoTIFFs
SAMPLED_BLOCK_COUNTS = 3, 6  # per axis; a denser grid of windows is a search, so it stays uniform
SAMPLE_CELL_SIZE = TIFF_BLOCK_SIZE // 4  # in an MS, this maps to one block of a PAN at ratio 4
MIN_WINDOW_COUNT = 4  # fewer rarely span the range of an image's values
BYTES_PER_VALUE = 16  # four float32 copies exist at once
MAX_FULL_TILE_CHANNELS = 32  # more would need over 500 MB per worker, so tiles shrink
TILE_OVERHEAD_PIXELS = 32  # the fixed cost per tile, as an equivalent halo width


class TilePlan(NamedTuple):
    tiles: list[Box]
    worker_count: int


def plan_tiles(
    box: Box,
    channel_count: int,
    max_workers: int,
    tile_size: int | None = None,
    max_tile_size: int = DEFAULT_TILE_SIZE,
    halo: int = 0,
    max_values: int = sys.maxsize,
) -> TilePlan:
    """Split `box` into tiles of `tile_size`, by default the size with the lowest estimated time.

    Smaller tiles allow more workers within the available memory and `max_values` (summed over
    workers), but spend more time on the `halo` that each tile also processes.
    """

    @cache  # reading the available memory takes milliseconds
    def count_workers(shape: tuple[int, int]) -> int:
        value_count = math.prod(size + 2 * halo for size in shape) * channel_count
        worker_count = min(max_workers, max_values // value_count)
        return limit_workers_by_memory(worker_count, BYTES_PER_VALUE * value_count)

    def estimate_time(shape: tuple[int, int]) -> float:
        """Return Graham's list-scheduling bound on the makespan, in pixels."""
        margin, worker_count = 2 * max(halo, TILE_OVERHEAD_PIXELS), count_workers(shape)
        axes = list(zip(box.shape, shape, strict=True))
        total_area = math.prod(length + (length - 1) // size * margin for length, size in axes)
        tile_area = math.prod(min(length, size + margin) for length, size in axes)
        return (total_area + (worker_count - 1) * tile_area) / worker_count

    shape = (tile_size or MIN_TILE_SIZE,) * 2
    if tile_size is None:
        sizes = [max_tile_size >> i for i in range((max_tile_size // MIN_TILE_SIZE).bit_length())]
        max_area = MAX_FULL_TILE_CHANNELS * max_tile_size**2 / channel_count
        # Half of a square that is too large has less halo per pixel than the next smaller square.
        shapes = [(size if size**2 <= max_area else size // 2, size) for size in sizes]
        shapes = [shape for shape in shapes if MIN_TILE_SIZE**2 <= math.prod(shape) <= max_area]
        shape = min(filter(count_workers, shapes), key=estimate_time, default=shape)
    # Order small tiles so that they complete one TIFF block before starting the next.
    tiles = list(box.iterate_tiles(*shape))
    tiles.sort(key=lambda tile: (tile.top // TIFF_BLOCK_SIZE, tile.left // TIFF_BLOCK_SIZE))
    return TilePlan(tiles, count_workers(shape) or 1)


def _select_sample_centers(start: int, stop: int, count: int, size: int) -> list[int]:
    """Return the centers of `count` windows in a few blocks of an axis, or none if it is short.

    A compressed or remote file is read in whole blocks, so the samples of every stage are at the
    centers of the same third of them. Blocks double on a long axis, so that a PAN and
    its MS select the same ground. The file's real layout is ignored, so that the result is too.
    """
    cell_size, (low, high) = SAMPLE_CELL_SIZE, SAMPLED_BLOCK_COUNTS
    while cell_size < size:
        cell_size *= 2
    block_size = max(TIFF_BLOCK_SIZE, 2 * cell_size)
    while stop - start > 3 * high * block_size:
        block_size *= 2
    first, last = start + -start % cell_size + cell_size, stop - stop % cell_size - cell_size
    blocks = range((first - cell_size) // block_size, last // block_size + 1)
    if len(blocks) <= low + 1 or count > high:
        return []
    selected = _select_evenly(blocks, max(len(blocks) // 3, low))
    spacing = max(size, SAMPLE_CELL_SIZE)
    # The two windows share one TIFF block if they fit in it.
    offset = (block_size - TIFF_BLOCK_SIZE * (2 * spacing <= TIFF_BLOCK_SIZE < block_size)) // 2
    middles = (min(max(block * block_size + offset, first), last) for block in selected)
    return _select_evenly([x + side * spacing // 2 for x in middles for side in (-1, 1)], count)


def _select_evenly(items: Sequence[int], count: int) -> list[int]:
    return [items[int((index + 0.5) * len(items) / count)] for index in range(count)]


def distribute_windows(region: Box, count_per_axis: int, size: int, ratio: float = 1) -> list[Box]:
    """Return about `count_per_axis`² evenly spaced, equal boxes of at most `size` x `size`.

    Pass the `ratio` of an MS whose windows are also read from the PAN.
    """
    scale = ratio if ratio * SAMPLE_CELL_SIZE > TIFF_BLOCK_SIZE else 1  # use the PAN's blocks

    def divide_axis(start: int, length: int, other_length: int) -> list[tuple[int, int]]:
        # In a narrow region, the long axis gets the windows that do not fit on the short one.
        max_count = max(count_per_axis, count_per_axis**2 // math.ceil(other_length / size))
        count = min(math.ceil(length / size), max_count)
        extent = min(length // count, size)
        starts = [start + int((i + 0.5) * length / count - extent / 2) for i in range(count)]
        limits = math.ceil(start * scale), math.floor((start + length) * scale)
        centers = _select_sample_centers(*limits, count, math.ceil(size * scale))
        starts = [round(center / scale - extent / 2) for center in centers] or starts
        return [(first, first + extent) for first in starts]

    height, width = region.shape
    rows, columns = divide_axis(region.top, height, width), divide_axis(region.left, width, height)
    return [Box(top, left, bottom, right) for top, bottom in rows for left, right in columns]


def sample_windows(
    read_window: Callable[[Box], Window | None], box: Box, counts: Sequence[int], size: int
) -> dict[Box, Window]:
    """Return evenly spaced windows, without those for which `read_window` returns None.

    `counts` are per axis. The later ones are fallbacks for an image that is mostly empty.
    """
    for count in counts:
        windows = ((part, read_window(part)) for part in distribute_windows(box, count, size))
        usable = ((part, window) for part, window in windows if window is not None)
        sample = dict(usable if count == counts[0] else islice(usable, counts[0] ** 2))
        if len(sample) >= MIN_WINDOW_COUNT or count * size >= max(box.shape):
            break
    return sample
