"""Resampling whose values do not depend on the box that is read.

GDAL's warper is not used because it cannot target an RPC or GCP grid or mask an untagged collar.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from ..image.box import Box
from ..image.masks import create_masked_block, intersect_masks
from ..image.pair import Block, Image, Mask
from ..image.positions import (
    NODE_SPACING,
    PHASE_BITS,
    Integers,
    PointTransform,
    get_nodes,
    transform_centers,
)
from .convolution import LANCZOS_KERNEL, WINDOW_SIZE, Floats, get_kernel_support, sample_block
from .grid import Points

CACHE_BYTES = 96 << 20  # two rows of windows for 6000 columns and eight bands
NEAREST_CACHE_WINDOWS = 32  # one tile's windows, since nearest-neighbor sampling is cheap


class Warp(NamedTuple):
    """A transform from target pixels to source pixels, and the density at which it is sampled."""

    to_source: PointTransform
    node_spacing: int = NODE_SPACING  # samples between exact evaluations of `to_source`
    supersampling: int = 1  # samples per target pixel and axis, which are averaged
    kernel: Floats = LANCZOS_KERNEL

    @property
    def tile_size(self) -> int:
        """The power of two, in target pixels, that spans at most two windows of samples."""
        return max(2 * WINDOW_SIZE >> (self.supersampling - 1).bit_length(), 1)

    def get_nodes(self, box: Box) -> Points:
        """Return the target positions at which resampling `box` evaluates `to_source`."""
        nodes = get_nodes(self._get_sample_box(box), self.node_spacing)
        return nodes.reshape(-1, 2) / self.supersampling

    def resample_box(self, source: Image, box: Box, nearest_bands: Sequence[int] = ()) -> Block:
        """Return `source` on `box` in floating point. A pixel is valid if its nearest one is.

        The mask is per band if the source's is. The values of invalid pixels are arbitrary.
        """
        if max(box.shape) <= self.tile_size:
            return self._resample_tile(source, box, nearest_bands)
        tiles = box.iterate_tiles(self.tile_size)
        blocks = [(tile, self._resample_tile(source, tile, nearest_bands)) for tile in tiles]
        return join_blocks(blocks, box, source.band_count)

    def _resample_tile(self, source: Image, box: Box, nearest_bands: Sequence[int]) -> Block:
        positions, inside, count = self._compute_positions(box), None, self.supersampling
        block_box = get_kernel_support(*positions)
        if block_box.intersection(source.box) != block_box:
            if not (inside := _is_inside(positions, source.box)).any():
                return join_blocks([], box, source.band_count)
            block_box = get_kernel_support(*(axis[inside] for axis in positions))
            block_box = block_box.intersection(source.box)
        stored, stored_valid = source.read(block_box)
        positions -= np.array([[[block_box.left]], [[block_box.top]]], np.int32) << PHASE_BITS

        # float32 cannot hold every code of a wider type.
        dtype = np.result_type(np.float32, stored) if nearest_bands else np.float32
        values, valid = np.empty((len(stored), *box.shape), dtype), None
        if nearest_bands or inside is not None or stored_valid is not None:
            indices, is_inside = _find_nearest_pixels(positions, count, block_box.shape)
            if stored_valid is not None:
                is_inside = is_inside & stored_valid.reshape(*stored_valid.shape[:-2], -1).take(
                    indices, -1
                )
            valid = intersect_masks(is_inside)
            for band in nearest_bands:
                values[band] = stored[band].take(indices)
        interpolated = [band for band in range(len(stored)) if band not in nearest_bands]
        for bands, mask in _group_by_mask(interpolated, stored_valid):
            is_every_band = len(bands) == len(stored)
            block = Block(stored if is_every_band else stored[bands], mask)
            means = _average_samples(*sample_block(block, positions, inside, self.kernel), count)
            if is_every_band:
                return Block(means, valid)
            values[bands] = means
        return Block(values, valid)

    def _get_sample_box(self, box: Box) -> Box:
        return Box(*(edge * self.supersampling for edge in box))

    def _compute_positions(self, box: Box) -> Integers:
        def to_source(samples: Points) -> Points:
            return self.to_source(samples / self.supersampling)

        return transform_centers(to_source, self._get_sample_box(box), self.node_spacing)


class WarpedImage:
    """`source` resampled to `box` in float32. A pixel is valid if its nearest source pixel is."""

    def __init__(
        self, source: Image, box: Box, warp: Warp | PointTransform, nearest: bool = False
    ) -> None:
        self.name, self.band_count, self.box = source.name, source.band_count, box
        warp = warp if isinstance(warp, Warp) else Warp(warp)
        self.source, self.to_source = source, warp.to_source
        # Adjacent tiles overlap, and registration reads the same windows as fusion.
        window_bytes = 4 * self.band_count * WINDOW_SIZE**2
        cache = lru_cache(NEAREST_CACHE_WINDOWS if nearest else CACHE_BYTES // window_bytes)
        nearest_bands = range(self.band_count if nearest else 0)
        self._get_window = cache(partial(warp.resample_box, source, nearest_bands=nearest_bands))

    def read(self, box: Box) -> Block:
        values = np.empty((self.band_count, *box.shape), np.float32)
        valid = np.empty(box.shape, bool)
        for tile in box.iterate_tiles(WINDOW_SIZE):
            window = tile.align_to_grid(WINDOW_SIZE).intersection(self.box)
            target, source = tile.relative_to(box).slices, tile.relative_to(window).slices
            window_values, window_valid = self._get_window(window)
            values[:, *target] = window_values[:, *source]
            valid[target] = window_valid is None or window_valid[source]
        return create_masked_block(values, intersect_masks(valid))


def _is_inside(positions: Integers, box: Box) -> Mask:
    x, y = positions >> PHASE_BITS
    return (x >= box.left) & (x < box.right) & (y >= box.top) & (y < box.bottom)


def join_blocks(blocks: Sequence[tuple[Box, Block]], box: Box, band_count: int) -> Block:
    """Return `box` of disjoint `blocks`, each with its own box. Other pixels are invalid."""
    dtype = np.result_type(*(block.values for _, block in blocks) if blocks else [np.float32])
    masks = [block.valid for _, block in blocks if block.valid is not None]
    overlaps = [block_box.intersection(box) for block_box, _ in blocks]
    values, valid = np.zeros((band_count, *box.shape), dtype), None
    if masks or sum(overlap.area for overlap in overlaps) < box.area:
        valid = np.zeros(values.shape if any(mask.ndim == 3 for mask in masks) else box.shape, bool)
    for (block_box, block), overlap in zip(blocks, overlaps, strict=True):
        target, source = overlap.relative_to(box).slices, overlap.relative_to(block_box).slices
        values[:, *target] = block.values[:, *source]
        if valid is not None:
            valid[..., *target] = block.valid is None or block.valid[..., *source]
    return Block(values, intersect_masks(valid))


def _find_nearest_pixels(
    positions: Integers, count: int, shape: tuple[int, int]
) -> tuple[Integers, Mask]:
    """Return the flat index at the center of each `count` x `count` samples, and its validity."""
    if count > 1:
        first, second = (positions[:, i::count, i::count] for i in (count // 2, (count - 1) // 2))
        positions = (first >> 1) + (second >> 1) + (first & second & 1)
    x, y = positions >> PHASE_BITS
    indices = y.clip(0, shape[0] - 1) * shape[1] + x.clip(0, shape[1] - 1)
    return indices, _is_inside(positions, Box(0, 0, *shape))


def _group_by_mask(bands: list[int], valid: Mask | None) -> Iterator[tuple[list[int], Mask | None]]:
    while bands:
        group, mask = bands, valid
        if valid is not None and valid.ndim == 3:
            mask = valid[bands[0]]
            group = [band for band in bands if np.array_equal(valid[band], mask)]
        yield group, mask
        bands = [band for band in bands if band not in group]


def _average_samples(samples: Floats, valid: Mask, count: int) -> Floats:
    """Return the mean of the valid ones among each `count` x `count` samples."""

    def sum_cells(array: Floats) -> Floats:
        rows = reduce(np.add, (array[..., i::count, :] for i in range(count)))
        return reduce(np.add, (rows[..., i::count] for i in range(count)))

    if count == 1:
        return samples
    return sum_cells(samples) / sum_cells(valid.astype(np.float32)).clip(1)
