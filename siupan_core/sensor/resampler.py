"""Resampling between a window of the PAN grid and a regular grid of MS samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..image.box import Box
from ..image.masks import find_bounding_box
from .kernels import (
    BandedMatrix,
    SparseMatrix,
    apply_separable,
    build_deconvolution_matrix,
    build_gaussian_matrix,
    build_lagrange_matrix,
    cache_filter,
)

INTERPOLATION_SIGMA = 0.6  # in samples; a narrower Gaussian interpolates in visible steps
PATCH_SIZE_MS_PIXELS = 96
PATCH_ALIGNMENT_MS_PIXELS = 16  # few distinct patch sizes keep the filter cache effective

Operation = Literal["degrade", "from_cells", "upsample", "deconvolve", "upsample_gaussian"]


class _AxisFilter(NamedTuple):
    """The hashable parameters of one operation along one axis."""

    operation: Operation
    step: int
    pan_size: int
    ms_size: int
    ratio: float

    def build_matrix(self, corner: Tensor, blur: Tensor) -> SparseMatrix:
        operation, step, pan_size, ms_size, ratio = self
        corner, cell_count = corner[..., None].double(), pan_size // step
        if operation in ("degrade", "from_cells"):
            centers = torch.arange(0.5, ms_size, dtype=torch.float64, device=corner.device)
            sigma = ratio * blur[..., None] if operation == "degrade" else INTERPOLATION_SIGMA
            return build_gaussian_matrix((corner + ratio * centers) / step - 0.5, sigma, cell_count)
        centers = torch.arange(0.5, cell_count, dtype=torch.float64, device=corner.device)
        positions = (step * centers - corner) / ratio - 0.5
        if operation == "upsample_gaussian":
            return build_gaussian_matrix(positions, INTERPOLATION_SIGMA, ms_size)
        matrix = build_lagrange_matrix(positions, ms_size)
        if operation == "deconvolve":
            return matrix @ build_deconvolution_matrix(blur, ms_size)
        return matrix


@cache_filter
def _get_shared_filter(axis_filter: _AxisFilter, corner: float, blur: float) -> SparseMatrix:
    return axis_filter.build_matrix(torch.tensor(corner, dtype=torch.float64), torch.tensor(blur))


@dataclass(frozen=True, eq=False)
class GridResampler:
    """Resamples images (batch, bands, rows, columns) between the PAN grid and the MS grid.

    `corner` and `blur` are (batch or 1, bands or 1, 2), as (x, y). Filters are built on their
    device. A `step` selects a grid of cells of `step` x `step` PAN pixels instead of the PAN grid.
    """

    pan_shape: tuple[int, int]
    ms_shape: tuple[int, int]
    ratio: tuple[float, float]  # x, y
    corner: Tensor  # of the first MS pixel, in PAN pixels from the corner of the first PAN pixel
    blur: Tensor  # sigma of the MS's Gaussian PSF relative to the PAN's, in MS pixels
    # Batched filters bypass the shared cache, and training applies each one several times.
    _filters: dict[object, list[BandedMatrix]] = field(default_factory=dict, init=False)

    def shift_origin(self, shift: Tensor) -> "GridResampler":
        return replace(self, corner=self.corner + shift.to(self.corner))

    def double_density(self) -> "GridResampler":
        """Return twice the MS samples per axis with the same PSF; sample 2i is the old sample i."""
        corner = self.corner + self.corner.new_tensor(self.ratio) / 4
        ms_shape = 2 * self.ms_shape[0], 2 * self.ms_shape[1]
        ratio = self.ratio[0] / 2, self.ratio[1] / 2
        return GridResampler(self.pan_shape, ms_shape, ratio, corner, 2 * self.blur)

    def degrade(self, image: Tensor) -> Tensor:
        """Blur and decimate `image` as the MS sensor does: the paper's D(G(.))."""
        return self._resample("degrade", 1, image)

    def upsample(self, ms: Tensor, step: int = 1) -> Tensor:
        """Shift and interpolate `ms`: the paper's I_Rms."""
        return self._resample("upsample", step, ms)

    def upsample_deconvolved(self, ms: Tensor, step: int = 1) -> Tensor:
        """Upsample `ms` and invert the blur, so that `degrade` approximately returns `ms`."""
        return self._resample("deconvolve", step, ms)

    def upsample_gaussian(self, ms: Tensor, step: int) -> Tensor:
        """Upsample `ms` without overshoot."""
        return self._resample("upsample_gaussian", step, ms)

    def from_cells(self, cells: Tensor, step: int) -> Tensor:
        """Sample the image `cells` at the MS pixel centers."""
        return self._resample("from_cells", step, cells)

    def build_matrices(self, operation: Operation, step: int) -> list[Tensor]:
        """Return the dense vertical and horizontal matrices of `operation`."""
        filters = (self._get_axis_filter(operation, step, axis) for axis in (1, 0))
        return [axis.build_matrix(corner, blur).to_dense() for axis, corner, blur in filters]

    def _resample(self, operation: Operation, step: int, image: Tensor) -> Tensor:
        if (key := (operation, step, image.device)) not in self._filters:
            self._filters[key] = [self._build_filter(*key, axis) for axis in (1, 0)]
        vertical, horizontal = self._filters[key]
        return apply_separable(vertical, horizontal, image)

    def _get_axis_filter(
        self, operation: Operation, step: int, axis: int
    ) -> tuple[_AxisFilter, Tensor, Tensor]:
        sizes = self.pan_shape[1 - axis], self.ms_shape[1 - axis]
        axis_filter = _AxisFilter(operation, step, *sizes, self.ratio[axis])
        return axis_filter, self.corner[..., axis], self.blur[..., axis]

    def _build_filter(
        self, operation: Operation, step: int, device: torch.device, axis: int
    ) -> BandedMatrix:
        axis_filter, corner, blur = self._get_axis_filter(operation, step, axis)
        if corner.numel() == blur.numel() == 1:  # the tiles of a row or column share one filter
            key = axis_filter, round(float(corner), 6), float(blur)
            return _get_shared_filter(device, -1 - axis, *key)
        return BandedMatrix(axis_filter.build_matrix(corner, blur), device, -1 - axis)


def create_resampler(
    pan_shape: tuple[int, int], ratio: float, corner: Tensor, blur: Tensor
) -> GridResampler:
    """Return a resampler whose MS grid has the extent of the PAN."""
    ms_shape = round(pan_shape[0] / ratio), round(pan_shape[1] / ratio)
    return GridResampler(pan_shape, ms_shape, (ratio, ratio), corner.to(torch.float64), blur)


def crop_resampler(
    resampler: GridResampler, pan_box: Box, ms_box: Box | None = None
) -> GridResampler:
    """Return the resampler between `pan_box` and `ms_box`, by default the whole MS grid."""
    ms_box, (ratio_x, ratio_y) = ms_box or get_full_ms_box(resampler), resampler.ratio
    shift = ratio_x * ms_box.left - pan_box.left, ratio_y * ms_box.top - pan_box.top
    cropped = replace(resampler, pan_shape=pan_box.shape, ms_shape=ms_box.shape)
    return cropped.shift_origin(torch.tensor(shift, dtype=torch.float64))


def get_full_ms_box(resampler: GridResampler) -> Box:
    return Box(0, 0, *resampler.ms_shape)


def _zip_edges(resampler: GridResampler, box: Box) -> Iterator[tuple[int, float, float]]:
    """Pair each edge of `box` with the MS origin and the ratio along its axis."""
    corner = resampler.corner.flatten().tolist()
    return zip(box, corner[::-1] * 2, resampler.ratio[::-1] * 2, strict=True)


def find_ms_box(resampler: GridResampler, pan_box: Box) -> Box:
    """Return the MS pixels whose centers are in `pan_box`."""
    edges = _zip_edges(resampler, pan_box)
    box = Box(*(math.ceil((edge - origin) / ratio - 0.5 - 1e-6) for edge, origin, ratio in edges))
    return box.intersection(get_full_ms_box(resampler))


def find_pan_box(resampler: GridResampler, ms_box: Box) -> Box:
    """Return the PAN pixels whose centers are in `ms_box`."""
    edges = _zip_edges(resampler, ms_box)
    box = Box(*(math.ceil(origin + ratio * edge - 0.5) for edge, origin, ratio in edges))
    return box.intersection(Box(0, 0, *resampler.pan_shape))


def restrict_mask(mask: Tensor, valid: Tensor | None, box: Box | None) -> Tensor:
    """Return `mask` cleared outside `valid` and outside `box`; None means no restriction."""
    mask = mask if valid is None else mask & valid
    if box is None:
        return mask
    restricted = torch.zeros_like(mask)
    restricted[..., *box.slices] = mask[..., *box.slices]
    return restricted


def iterate_patches(mask: Tensor, margin: int = 0, pixel_cost: float = 1) -> Iterator[Box]:
    """Yield disjoint boxes that cover `mask` dilated by `margin`, to process only those areas.

    The whole image is one box if that is faster: for a dense mask, and always on a GPU.
    `pixel_cost` is the number of pixels that are processed per pixel of `mask`.
    """
    full_box, patches = Box(0, 0, *mask.shape[2:]), []
    for tile in full_box.iterate_tiles(PATCH_SIZE_MS_PIXELS) if mask.is_cpu else ():
        context = tile.add_margin(margin).intersection(full_box)
        if (crop := mask.numpy()[0, 0, *context.slices]).any():
            box = find_bounding_box(crop, context).add_margin(margin)
            patches.append(box.align_to_grid(PATCH_ALIGNMENT_MS_PIXELS).intersection(tile))
    # Each patch has a halo, and its operator calls cost about as much as another whole patch.
    areas = (patch.add_margin(PATCH_ALIGNMENT_MS_PIXELS).area for patch in patches)
    cost = sum(area + PATCH_SIZE_MS_PIXELS**2 / pixel_cost for area in areas)
    yield from patches if mask.is_cpu and cost < full_box.area else [full_box]


def iterate_upsampling_patches(
    resampler: GridResampler, mask: Tensor, radius: int, box: Box
) -> Iterator[tuple[Box, Box, GridResampler]]:
    """Cover the part of the PAN `box` that is within `radius` MS pixels of `mask`.

    Yield disjoint boxes relative to `box`, the MS pixels that each needs, and their resampler.
    """
    ms_bounds = get_full_ms_box(resampler)
    for patch in iterate_patches(mask, radius, math.prod(resampler.ratio)):
        # A patch on the border of the MS grid also covers the PAN pixels beyond that border.
        edges = zip(patch, patch.add_margin(2), ms_bounds, strict=True)
        extended = Box(*(outer if edge == border else edge for edge, outer, border in edges))
        if (pan_box := find_pan_box(resampler, extended).intersection(box)).area:
            ms_box = patch.add_margin(radius).intersection(ms_bounds)
            yield pan_box.relative_to(box), ms_box, crop_resampler(resampler, pan_box, ms_box)
