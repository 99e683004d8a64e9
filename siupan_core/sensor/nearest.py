"""Nearest-neighbor reading of an image at PAN coordinates. `raster` uses it, so no torch here."""

import numpy as np
from numpy.typing import NDArray

from ..image.box import Box
from ..image.pair import Block, Image, Placement

Coordinates = NDArray[np.float64]


def find_nearest_indices(
    coordinates: Coordinates, origin: float, pixel_size: float, size: int
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the pixel index of each coordinate, clamped to `size`, and whether it was in range."""
    indices = ((coordinates - origin) // pixel_size).astype(np.intp)
    clamped = indices.clip(0, size - 1)
    return clamped, clamped == indices


def read_nearest(
    image: Image, placement: Placement, y: Coordinates, x: Coordinates, mask_outside: bool = False
) -> Block:
    """Read `image` at the grid of increasing PAN coordinates `y` by `x`.

    Coordinates outside the image get its edge pixels, which `mask_outside` marks as nodata.
    """
    rows, valid_rows = find_nearest_indices(y, placement.top, placement.ratio_y, image.box.bottom)
    columns, valid_columns = find_nearest_indices(
        x, placement.left, placement.ratio_x, image.box.right
    )
    values, valid = image.read(Box(*map(int, (rows[0], columns[0], rows[-1] + 1, columns[-1] + 1))))
    rows, columns = rows - rows[0], columns - columns[0]
    valid = None if valid is None else valid.take(columns, 1).take(rows, 0)
    if mask_outside:
        valid = valid_rows[:, None] & valid_columns & (True if valid is None else valid)
    return Block(values.take(columns, 2).take(rows, 1), valid)
