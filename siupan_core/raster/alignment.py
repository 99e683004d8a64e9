"""Flipping or warping of an image so that a scale and an offset map it to the PAN grid."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..image.box import Box
from ..image.pair import Image, Placement
from ..image.positions import PointTransform
from ..image.wrappers import CroppedImage
from .grid import Grid, Points, get_enclosing_box, make_point_grid
from .warp import WarpedImage

MAX_ALIGNMENT_ERROR = 0.1  # PAN pixels; a larger error requires warping
ROUNDING_TOLERANCE = 0.01  # PAN pixels of error attributed to rounded georeferencing
WARP_MARGIN = 256  # PAN pixels warped outside the PAN, to leave data for the registration shift


class AlignedImage(NamedTuple):
    image: Image
    placement: Placement


def to_pan_pixels(placement: Placement, pixels: Points) -> Points:
    return pixels * (placement.ratio_x, placement.ratio_y) + (placement.left, placement.top)


def from_pan_pixels(placement: Placement, pixels: Points) -> Points:
    return (pixels - (placement.left, placement.top)) / (placement.ratio_x, placement.ratio_y)


def get_footprint(placement: Placement, box: Box) -> Box:
    """Return the PAN pixels that intersect `box` of an image with `placement`."""
    return get_enclosing_box(to_pan_pixels(placement, make_point_grid(box, 2)))


def align_image(image: Image, grid: Grid, pan_grid: Grid) -> AlignedImage | None:
    """Align `image`, which has `grid`, with `pan_grid`. Return None if they do not overlap."""
    if not (covered := find_covered_box(grid, pan_grid)):
        return None
    overlap = covered.intersection(pan_grid.box)
    pan_points = make_point_grid(overlap, 9)
    if (image_points := pan_grid.try_transform_pixels(grid, pan_points)) is None:
        return None
    aligned = _fit_scale_and_offset(image, pan_points, image_points)
    return aligned or _warp_image(image, partial(pan_grid.transform_pixels, grid), overlap, covered)


def find_covered_box(grid: Grid, pan_grid: Grid) -> Box | None:
    """Return the PAN pixels that `grid` covers within WARP_MARGIN, or None without overlap."""
    # Transform only the part near the PAN: a global image has no outline in a UTM zone.
    padded, subset = pan_grid.box.add_margin(WARP_MARGIN), grid.box
    if (points := pan_grid.try_transform_pixels(grid, make_point_grid(padded, 17))) is not None:
        subset = get_enclosing_box(points).add_margin(1).intersection(grid.box)
    if not subset.area:
        return None
    outline = grid.try_transform_pixels(pan_grid, make_point_grid(subset, 17))
    covered = None if outline is None else get_enclosing_box(outline).intersection(padded)
    return covered if covered and covered.intersection(pan_grid.box).area else None


def _fit_scale_and_offset(image: Image, pan_points: Points, points: Points) -> AlignedImage | None:
    """Fit a scale, an offset and a flip per axis. Return None above MAX_ALIGNMENT_ERROR."""
    ratios, origins, flips = [], [], []
    for pan, source, size in zip(pan_points.T, points.T, image.box.shape[::-1], strict=True):
        slope = float(np.polyfit(pan - pan.mean(), source, 1)[0])
        if abs(slope) < 1e-9:
            return None
        ratio = 1 / abs(slope)
        if abs(ratio - round(ratio)) * np.ptp(source) < ROUNDING_TOLERANCE and round(ratio):
            ratio = round(ratio)
        offsets = pan - ratio * (size - source if slope < 0 else source)
        if np.abs(offsets - offsets.mean()).max() > MAX_ALIGNMENT_ERROR:
            return None
        ratios.append(float(ratio))
        origins.append(round(float(offsets.mean()), 4) + 0.0)  # adding 0.0 normalizes -0.0
        flips.append(slope < 0)
    if any(flips):
        image = CroppedImage(image, image.box, image.band_count, flip_x=flips[0], flip_y=flips[1])
    return AlignedImage(image, Placement(*ratios, *origins))


def _warp_image(image: Image, to_image: PointTransform, overlap: Box, extent: Box) -> AlignedImage:
    """Resample `image` to the PAN's axes over `extent`, at about its native pixel size."""
    center = make_point_grid(overlap, 3)[4]
    position, *neighbors = to_image(center + np.array([[0, 0], [1, 0], [0, 1]]))
    jacobian = (np.array(neighbors) - position).T
    ratios = 1 / np.linalg.norm(jacobian, axis=0)
    ratios = np.where(np.abs(ratios - ratios.round()) < 0.02 * ratios, ratios.round(), ratios)
    # Anchor the grid at one source pixel's center, which minimizes blur for nearly aligned grids.
    anchor = center + np.linalg.solve(jacobian, np.floor(position) + 0.5 - position) - ratios / 2
    origin = anchor + np.floor(((extent.left, extent.top) - anchor) / ratios + 1e-6) * ratios
    columns, rows = np.ceil(((extent.right, extent.bottom) - origin) / ratios - 1e-6)
    placement = Placement(*ratios.tolist(), *origin.round(6).tolist())
    box = Box(0, 0, int(rows), int(columns))
    warped = WarpedImage(image, box, lambda pixels: to_image(to_pan_pixels(placement, pixels)))
    return AlignedImage(warped, placement)
