"""Pixel positions under a coordinate transform, independent of the box that is evaluated.

Positions are fixed-point integers in units of 1 / PHASE_COUNT pixels.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .box import Box

Integers = NDArray[np.int32]
PointTransform = Callable[[NDArray[np.float64]], NDArray[np.float64]]  # of (n, 2) as x, y

PHASE_BITS = 10
PHASE_COUNT = 1 << PHASE_BITS
MAX_POSITION = 2**30 / PHASE_COUNT - 1  # source pixels; outside any image, but within int32
NODE_SPACING = 16  # target pixels between exact evaluations of the coordinate transform


def get_nodes(box: Box, spacing: int) -> NDArray[np.float64]:
    """Return the (rows, columns, 2) pixel centers between which `box` is interpolated."""
    top, left, bottom, right = box.align_to_grid(spacing)
    x, y = np.arange(left, right + 1, spacing), np.arange(top, bottom + 1, spacing)
    return np.stack(np.meshgrid(x, y), axis=-1).astype(np.float64) + 0.5


def transform_centers(to_source: PointTransform, box: Box, spacing: int = NODE_SPACING) -> Integers:
    """Return the source x and y of the pixel centers of `box`, interpolated between nodes."""
    points, aligned = get_nodes(box, spacing), box.align_to_grid(spacing)
    nodes = to_source(points.reshape(-1, 2))
    nodes = np.nan_to_num(nodes, nan=-MAX_POSITION).clip(-MAX_POSITION, MAX_POSITION)
    nodes = nodes.T.reshape(2, *points.shape[:2]) * PHASE_COUNT
    fractions = np.arange(spacing, dtype=np.float32) / spacing
    exact_rows = nodes[..., :-1, None] + np.diff(nodes)[..., None] * fractions
    rows = exact_rows.reshape(2, len(points), -1).round().astype(np.int32)
    steps = np.diff(rows, axis=1).astype(np.float32)[:, :, None]
    centers = np.empty((2, len(points) - 1, spacing, rows.shape[2]), np.int32)
    np.multiply(steps, fractions[:, None], out=centers, casting="unsafe")
    centers += rows[:, :-1, None]
    return centers.reshape(2, *aligned.shape)[:, *box.relative_to(aligned).slices]
