"""Bilinear interpolation in a table that is computed and cached block by block."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..image.box import Box
from .grid import Points, make_box

Floats = NDArray[np.float64]


class BlockTable:
    """Thread-safe bilinear interpolation in an unbounded table, which is cached block by block.

    The node of row i and column j is at x = j, y = i. `compute_nodes` returns the values
    (rows, columns, channels) of the nodes in a box.
    """

    def __init__(
        self, compute_nodes: Callable[[Box], NDArray[Any]], block_size: int, max_blocks: int
    ) -> None:
        self._block_size, shape = block_size, (block_size + 1, block_size + 1)

        @lru_cache(max_blocks)
        def get_block(row: int, column: int) -> NDArray[Any]:
            nodes = compute_nodes(make_box(row * block_size, column * block_size, shape))
            return nodes.reshape(-1, nodes.shape[-1]).T.copy()  # NumPy is slow on a short last axis

        self._get_block = get_block

    def interpolate(self, points: Points) -> Floats:
        """Return the (n, channels) values at `points`, which must be finite and not empty."""
        x, y = points.T
        columns, rows = np.floor(x / self._block_size), np.floor(y / self._block_size)
        keys = (rows - rows.min()) * (np.ptp(columns) + 1) + columns - columns.min()
        if not keys.any():
            return self._interpolate_block(int(rows[0]), int(columns[0]), x, y).T
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        parts = [
            self._interpolate_block(int(rows[i[0]]), int(columns[i[0]]), x[i], y[i]) for i in groups
        ]
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return np.hstack(parts).take(inverse, 1).T

    def _interpolate_block(self, row: int, column: int, x: NDArray[Any], y: NDArray[Any]) -> Floats:
        size, nodes = self._block_size, self._get_block(row, column)
        x, y = x - column * size, y - row * size
        left, top = x.astype(int).clip(max=size - 1), y.astype(int).clip(max=size - 1)
        dx, dy, first = x - left, y - top, top * (size + 1) + left
        a, b, c, d = (nodes.take(first + offset, 1) for offset in (0, 1, size + 1, size + 2))
        upper = a + (b - a) * dx
        return upper + (c + (d - c) * dx - upper) * dy
