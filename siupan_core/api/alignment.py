"""Correction of a coordinate mapping, so that its image lies on a reference image."""

import cmath
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..errors import MismatchError, SiupanError
from ..image.box import Box
from ..image.masks import create_masked_block, intersect_masks
from ..image.pair import Block, Image, Placement
from ..image.wrappers import find_spectral_bands, select_spectral_bands
from ..raster.adapters import Rasters, list_source_files, resolve_dataset_paths, to_raster_list
from ..raster.alignment import find_covered_box, from_pan_pixels, to_pan_pixels
from ..raster.grid import UNIT_STEPS, Grid, Points, get_step_size
from ..raster.mapping import CoordinateMapping
from ..raster.stack import RasterImage, open_image
from ..registration.coregistration import Correction, estimate_correction
from ..registration.register import to_similarity
from ..results import CoregistrationResult
from ..runtime.progress import Progress
from ..sensor.shift_field import NODE_SPACING, ShiftField

# Multiples of the coarser image's pixel size at which matching is tried. The second finds a shift
# beyond the search radius, and an image that is much blurrier than its pixel size suggests.
PIXEL_SIZE_FACTORS = 1, 4


class Alignment(NamedTuple):
    """`points` and `shifts` sample the correction, in pixels of `mapping.grid`."""

    mapping: CoordinateMapping
    result: CoregistrationResult
    points: Points  # corrected positions
    shifts: Points  # the displacement that moves the image to each of them


class _MappedImage:
    """`source` through `mapping`, without a cache, and invalid where the DEM has no heights."""

    def __init__(
        self, mapping: CoordinateMapping, source: Image, field: ShiftField | None = None
    ) -> None:
        self.name, self.band_count, self.box = source.name, source.band_count, mapping.box
        correction = partial(_apply_field, field) if field else None
        self._mapping = replace(mapping, correction=correction)
        self._source = source

    def read(self, box: Box) -> Block:
        values, valid = self._mapping.warp_box(self._source, box)
        if self._mapping.terrain:
            nodes = np.mgrid[box.slices][::-1, ::NODE_SPACING, ::NODE_SPACING]
            has_heights = self._mapping.has_heights(nodes.reshape(2, -1).T + 0.5)
            mask = (
                has_heights.reshape(nodes.shape[1:]).repeat(NODE_SPACING, 0).repeat(NODE_SPACING, 1)
            )
            valid = intersect_masks(valid, mask[: box.shape[0], : box.shape[1]])
        return create_masked_block(values, valid)


@contextmanager
def open_rasters(rasters: Rasters) -> Iterator[RasterImage]:
    """Open a path, an open dataset or an xarray object, or a list of bands or tiles."""
    sources = to_raster_list(rasters)
    with resolve_dataset_paths(sources) as paths, open_image(paths) as opened:
        image = RasterImage(opened.sources, inpaint=False, may_be_categorical=True)
        image.files += tuple(list_source_files(sources))
        yield image


def select_matched_bands(image: RasterImage) -> Image:
    """Return the spectral bands, or all bands of an image that has only class codes."""
    return select_spectral_bands(image, image.kinds) if find_spectral_bands(image.kinds) else image


def align_mapping(
    mapping: CoordinateMapping,
    image: Image,
    reference: RasterImage,
    worker_count: int,
    progress: Progress,
    *,
    affine_only: bool = False,
    max_pixel_count: float = math.inf,
) -> Alignment:
    """Return `mapping` with the correction that puts `image`, its source, on `reference`."""
    grid, names = mapping.grid, f"'{image.name}' and the reference '{reference.name}'"
    if grid.is_georeferenced != reference.grid.is_georeferenced:
        raise SiupanError(f"Only one of {names} is georeferenced; georeference the other roughly.")
    if not (overlap := find_covered_box(reference.grid, grid)):
        raise SiupanError(f"{names} do not overlap; check their georeferencing and their CRS.")
    steps = np.reshape(overlap, (2, 2)).mean(0)[::-1] + UNIT_STEPS
    source_grids = reference.grid, mapping.source_grid
    pixel_size = max(1 / get_step_size(grid.transform_pixels(g, steps)) for g in source_grids)
    for factor in PIXEL_SIZE_FACTORS:
        size = factor * float(f"{pixel_size:.3g}")
        placement = Placement(size, size, overlap.left, overlap.top)
        rows, columns = (math.ceil(length / size) for length in overlap.shape)
        if min(rows, columns) < NODE_SPACING:
            break
        common_grid = grid.derive_grid(placement, (rows, columns))
        reference_mapping = CoordinateMapping(reference.grid, common_grid)
        correction = estimate_correction(
            (select_matched_bands(reference), partial(_MappedImage, reference_mapping)),
            (image, partial(_MappedImage, replace(mapping, grid=common_grid))),
            worker_count,
            progress,
            affine_only=affine_only,
            max_pixel_count=max_pixel_count,
        )
        if correction:
            return _build_alignment(mapping, correction, placement)
    raise MismatchError(
        f"{names} match nowhere, so they show different places, have no clear, textured ground in "
        "common, are offset by over a third of their overlap, or differ by over 3 degrees in "
        "rotation or 3% in scale; check their georeferencing, or use another reference."
    )


def _apply_field(field: ShiftField, points: Points) -> Points:
    return points + field.sample_points(torch.tensor(points, dtype=torch.float64)).numpy()


def _build_alignment(
    mapping: CoordinateMapping, correction: Correction, placement: Placement
) -> Alignment:
    """Convert `correction` from the common grid, which has `placement` on `mapping.grid`."""

    def correct_points(points: Points) -> Points:
        points = _apply_field(correction.field, from_pan_pixels(placement, points))
        return to_pan_pixels(placement, points)

    points = to_pan_pixels(placement, correction.matched_points.numpy())
    shifts = points - correct_points(points)
    dx, dy = (-placement.ratio * correction.mean_shift).tolist()
    similarity = 1 / to_similarity(correction.field.affine[:, :2])
    result = CoregistrationResult(
        dx=dx,
        dy=dy,
        residual=placement.ratio * correction.residual,
        local_range=math.hypot(*np.ptp(shifts, axis=0)),
        rotation=math.degrees(cmath.phase(similarity)),
        scale=abs(similarity),
        matched=correction.matched_fraction,
    )
    result = _add_map_units(result, mapping.grid)
    result = replace(result, summary=_format_summary(result))
    return Alignment(replace(mapping, correction=correct_points), result, points, shifts)


def _add_map_units(result: CoregistrationResult, grid: Grid) -> CoregistrationResult:
    """Return `result` with the fields in map units and meters that `grid` defines."""
    shift = np.array([[0, 0], [result.dx, result.dy]])
    if grid.is_georeferenced:
        map_dx, map_dy = np.diff(grid.to_map(grid.center + shift), axis=0)[0].tolist()
        result = replace(result, map_dx=map_dx, map_dy=map_dy)
    if (pixel_meters := grid.get_pixel_size_meters()) is None:
        return result
    return replace(
        result,
        shift_meters=pixel_meters * math.hypot(result.dx, result.dy),
        residual_meters=pixel_meters * result.residual,
    )


def _format_summary(result: CoregistrationResult) -> str:
    shift, residual = (
        f"({result.dx:+.2f}, {result.dy:+.2f}) pixels",
        f"{result.residual:.2f} pixels",
    )
    if result.shift_meters is not None:
        shift = f"{result.shift_meters:.2f} m, or {shift},"
        residual = f"{result.residual_meters:.2f} m, or {residual}"
    return (
        f"Moved by {shift} onto the reference, with a residual of {residual}. The shift varies by "
        f"{result.local_range:.1f} pixels, and {result.matched:.0%} of the overlap matches."
    )
