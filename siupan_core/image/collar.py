"""Detection of a collar: connected regions of a fill value that touch the image border."""

import heapq
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .box import Box
from .pair import Mask

LABEL_BLOCK_SIZE = 255  # blocks overlap by one more row and column, which links their labels
MIN_EDGE_RUN_LENGTH = 32  # if the value can be data (shadow), shorter runs on the border are kept

Region = tuple[int, int, int]  # its block's top and left, and its label in that block


class LabeledBlock(NamedTuple):
    box: Box
    labels: NDArray[np.uint16]
    seed_labels: set[int]  # regions that start a collar on the image border
    outline_labels: set[int]  # regions on the block's outline, which may continue in a neighbor


def label_regions(mask: Mask) -> NDArray[np.uint16]:
    """Label the 8-connected regions of a mask of at most 256 x 256 pixels, from 1.

    Equivalent to `scipy.ndimage.label`, which would add a dependency and 0.7 s of import time to
    every scene with a collar, to save 3 ms per block.
    """
    if mask.all() or not mask.any():
        return np.broadcast_to(np.uint16(mask[0, 0]), mask.shape)
    # Run-length encode the rows; a padding column stops runs from wrapping to the next row.
    stride = mask.shape[1] + 1
    changes = np.flatnonzero(np.diff(np.pad(mask, ((0, 0), (0, 1))).ravel(), prepend=False))
    starts, stops = changes[::2], changes[1::2]

    # Each run touches a consecutive range of runs in the next row.
    first = np.searchsorted(stops, starts + stride, side="left")
    counts = np.searchsorted(starts, stops + stride, side="right") - first
    upper = np.repeat(np.arange(len(starts)), counts)
    lower = np.arange(len(upper)) + np.repeat(first - (np.cumsum(counts) - counts), counts)

    roots = np.arange(len(starts))  # vectorized union-find over the (upper, lower) run pairs
    while (roots[upper] != roots[lower]).any():
        pairs = roots[upper], roots[lower]
        np.minimum.at(roots, np.maximum(*pairs), np.minimum(*pairs))
        while (roots[roots] != roots).any():
            roots = roots[roots]

    labels = np.zeros(mask.shape, np.uint16)
    labels[mask] = np.repeat(np.unique(roots, return_inverse=True)[1] + 1, stops - starts)
    return labels


class CollarDetector:
    """Finds the collar of `value` in the image whose raw values `read_values` returns.

    In `fill_only_bands` the value is never data. If the image `is_blank`, the value is fill
    everywhere, because tracing each window to the border would take minutes.

    A collar consists of the connected regions of the value that touch the image border. To get the
    same mask for every window without a full pass, regions are labeled on demand in fixed blocks,
    and traced only until they reach the border or an already classified region.
    """

    def __init__(
        self,
        read_values: Callable[[Box], NDArray[Any]],
        box: Box,
        value: float,
        fill_only_bands: Sequence[int],
        is_blank: bool = False,
    ) -> None:
        self._read_values, self._box, self.value = read_values, box, value
        self._fill_only_bands, self._is_blank = list(fill_only_bands), is_blank
        self._get_block = lru_cache(maxsize=128)(self._label_block)
        self._is_collar: dict[Region, bool] = {}
        self._lock = threading.Lock()

    def compute_valid_mask(self, box: Box, values: NDArray[Any]) -> Mask | None:
        """Return where `values`, the pixels of `box`, are outside the collar."""
        if not (candidates := self._find_candidates(values)).any():
            return None
        if self._is_blank:
            return ~candidates
        valid = np.ones(box.shape, bool)
        with self._lock:
            for tile in box.iterate_tiles(LABEL_BLOCK_SIZE):
                slices = tile.relative_to(box).slices
                if candidates[slices].any():
                    valid[slices] = ~self._compute_collar_mask(tile)
        return valid

    def _find_candidates(self, values: NDArray[Any]) -> Mask:
        """Return possible fill. Band footprints differ, so any one fill-only band suffices."""
        equal, bands = values == self.value, self._fill_only_bands
        return equal[bands].any(axis=0) if bands else equal.all(axis=0)

    def _compute_collar_mask(self, tile: Box) -> Mask:
        top, left, *_ = tile.align_to_grid(LABEL_BLOCK_SIZE)
        block = self._get_block(top, left)
        fill = [label for label in block.outline_labels if self._reaches_border((top, left, label))]
        labels = block.labels[tile.relative_to(block.box).slices]
        return labels == fill[0] if len(fill) == 1 else np.isin(labels, fill)

    def _get_block_box(self, top: int, left: int) -> Box:
        size = LABEL_BLOCK_SIZE + 1
        return Box(top, left, top + size, left + size).intersection(self._box)

    def _label_block(self, top: int, left: int) -> LabeledBlock:
        box = self._get_block_box(top, left)
        values = self._read_values(box)
        block = LabeledBlock(box, label_regions(self._find_candidates(values)), set(), set())
        run_length = 1 if self._fill_only_bands else MIN_EDGE_RUN_LENGTH
        edges = np.s_[..., 0, :], np.s_[..., 0], np.s_[..., -1, :], np.s_[..., -1]  # in Box order
        for edge, position, image_border in zip(edges, box, self._box, strict=True):
            labels = block.labels[edge]
            block.outline_labels.update(np.unique(labels[labels > 0]).tolist())
            if position == image_border and len(labels) >= run_length:
                is_fill = (values[edge] == self.value).all(axis=0)
                run_starts = np.flatnonzero(sliding_window_view(is_fill, run_length).all(axis=1))
                block.seed_labels.update(labels[run_starts].tolist())
        return block

    def _reaches_border(self, start: Region) -> bool:
        """Search from `start` for a seed region, visiting the blocks nearest a border first."""
        visited, queue, is_collar = {start}, [(0, start)], self._is_collar.get(start)
        while queue and is_collar is None:
            top, left, label = heapq.heappop(queue)[1]
            if label in self._get_block(top, left).seed_labels:
                is_collar = True
                break
            for neighbor in self._iterate_neighbors(top, left, label):
                if (is_collar := self._is_collar.get(neighbor)) is not None:
                    break
                if neighbor not in visited:
                    visited.add(neighbor)
                    y, x, _ = neighbor
                    distance = min(y, x, self._box.bottom - y, self._box.right - x)
                    heapq.heappush(queue, (distance, neighbor))
        self._is_collar.update(dict.fromkeys(visited, bool(is_collar)))
        return bool(is_collar)

    def _iterate_neighbors(self, top: int, left: int, label: int) -> Iterator[Region]:
        """Yield the regions of the four adjacent blocks that share a pixel with this region."""
        block, step = self._get_block(top, left), LABEL_BLOCK_SIZE
        for y, x in (top - step, left), (top, left - step), (top, left + step), (top + step, left):
            if 0 <= y < self._box.bottom and 0 <= x < self._box.right:
                overlap = block.box.intersection(self._get_block_box(y, x))
                if (shared := block.labels[overlap.relative_to(block.box).slices] == label).any():
                    other = self._get_block(y, x)
                    labels = other.labels[overlap.relative_to(other.box).slices][shared]
                    yield from ((y, x, other_label) for other_label in np.unique(labels).tolist())
