"""The spatially varying part of the shift, stored on a grid of nodes.

A node is the center of a square cell of MS pixels. Points and shifts are (x, y).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from .kernels import SparseMatrix, apply_filter, cache_filter

NODE_SPACING = 8  # MS pixels
# Each iteration multiplies the error by the field's slope, which is small except at a seam.
INVERSION_ITERATIONS = 5


def get_cell_centers(ms_box: Box, spacing: int = NODE_SPACING) -> Tensor:
    """Return the center of each cell of `spacing` pixels, as (rows, columns, 2)."""
    x = torch.arange(ms_box.left, ms_box.right, spacing, dtype=torch.float64)
    y = torch.arange(ms_box.top, ms_box.bottom, spacing, dtype=torch.float64)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1) + spacing / 2


def sum_cells(image: Tensor, cell_size: int = NODE_SPACING) -> Tensor:
    """Return the sum over each cell, with zero padding at the right and bottom."""
    rows, columns = image.shape[-2:]
    if rows % cell_size or columns % cell_size:
        image = F.pad(image, (0, -columns % cell_size, 0, -rows % cell_size))
    row_sums = image.unflatten(2, (-1, cell_size)).sum(3)
    return row_sums.unflatten(3, (-1, cell_size)) @ torch.ones(cell_size)


@cache_filter
def _get_linear_filter(node_count: int) -> SparseMatrix:
    positions = torch.arange(0.5, NODE_SPACING * node_count)[:, None] / NODE_SPACING - 0.5
    indices = positions.floor() + torch.arange(2)
    return SparseMatrix.from_taps(1 - (indices - positions).abs(), indices, node_count)


def interpolate_nodes(nodes: Tensor) -> Tensor:
    """Interpolate `nodes` (..., rows, columns) bilinearly to every MS pixel."""
    return apply_filter(_get_linear_filter, nodes.contiguous())


def _interpolate_over_box(compute_shifts: Callable[[Tensor], Tensor], ms_box: Box) -> Tensor:
    """Evaluate `compute_shifts` at the nodes around `ms_box` and interpolate to its pixels."""
    context = ms_box.add_margin(NODE_SPACING // 2).align_to_grid(NODE_SPACING)
    nodes = compute_shifts(get_cell_centers(context)).movedim(-1, -3).float()
    return interpolate_nodes(nodes)[..., *ms_box.relative_to(context).slices]


@dataclass(frozen=True, eq=False)
class ShiftField:
    """An affine transform plus per-node shifts, in PAN pixels. Points are in MS pixels."""

    shifts: Tensor = field(default_factory=lambda: torch.zeros(2, 1, 1))  # (2, rows, columns)
    spacing: int = NODE_SPACING
    origin: tuple[int, int] = (0, 0)  # the MS row and column of the first cell's corner
    affine: Tensor = field(default_factory=lambda: torch.zeros(2, 3).double())  # times (x, y, 1)

    @property
    def box(self) -> Box:
        """The MS pixels that the cells cover. Outside it, `shifts` is edge-replicated."""
        (top, left), (rows, columns) = self.origin, self.shifts.shape[1:]
        return Box(top, left, top + self.spacing * rows, left + self.spacing * columns)

    @property
    def node_shifts(self) -> Tensor:
        """The total shift at each node, as (rows, columns, 2)."""
        nodes = get_cell_centers(self.box, self.spacing)
        return self.shifts.movedim(0, -1) + self._apply_affine(nodes)

    @cached_property
    def _grid_transform(self) -> tuple[Tensor, Tensor]:
        """The scale and the center that map points to the coordinates of `grid_sample`."""
        start, stop = torch.tensor(self.box, dtype=torch.float64).view(2, 2).flip(1)
        return 2 / (stop - start), (start + stop) / 2

    def _apply_affine(self, points: Tensor) -> Tensor:
        return points @ self.affine[:, :2].T + self.affine[:, 2]

    def _interpolate_shifts(self, points: Tensor) -> Tensor:
        scale, center = self._grid_transform
        grid = ((points - center) * scale).view(1, 1, -1, 2).float()
        shifts = F.grid_sample(self.shifts[None], grid, padding_mode="border", align_corners=False)
        return shifts[0, :, 0].T.reshape(points.shape)

    def sample_points(self, points: Tensor) -> Tensor:
        """Return the total shift at `points` (..., 2)."""
        return self._apply_affine(points) + self._interpolate_shifts(points)

    def sample_box(self, ms_box: Box) -> Tensor:
        """Return the total shift at each pixel of `ms_box`, as (2, rows, columns)."""
        return _interpolate_over_box(self.sample_points, ms_box)

    def invert_points(
        self, points: Tensor, ratio: Tensor, iterations: int = INVERSION_ITERATIONS
    ) -> Tensor:
        """Return the points that the field maps to `points`; 0 `iterations` invert `affine`."""
        (xx, xy, dx), (yx, yy, dy) = (self.affine / ratio[:, None]).tolist()
        inverse = points.new_tensor([[1 + yy, -yx], [-xy, 1 + xx]])  # transposed
        inverse /= (1 + xx) * (1 + yy) - xy * yx
        sources = initial = (points - points.new_tensor([dx, dy])) @ inverse
        inverse = (inverse / ratio[:, None]).float()
        for _ in range(iterations):
            sources = initial - self._interpolate_shifts(sources) @ inverse
        return sources

    def sample_offsets(self, ms_box: Box, ratio: Tensor) -> Tensor:
        """Return the field and its inverse over `ms_box`, in MS pixels, as (2, 2, rows, columns).

        The inverse is the offset of the sample that maps to each pixel. It is applied along x and
        then along y, so its x component is that of the field without vertical shifts.
        """
        horizontal_ratio = ratio * torch.tensor([1, torch.inf])

        def compute_offsets(points: Tensor) -> Tensor:
            x = self.invert_points(points, horizontal_ratio)[..., 0]
            sources = torch.stack([x, self.invert_points(points, ratio)[..., 1]], -1)
            return torch.stack([self.sample_points(points) / ratio, points - sources])

        return _interpolate_over_box(compute_offsets, ms_box)

    def crop_to_box(self, ms_box: Box) -> "ShiftField":
        """Return the field resampled to the default node spacing over `ms_box`."""
        box = ms_box.align_to_grid(NODE_SPACING)
        shifts = self._interpolate_shifts(get_cell_centers(box)).movedim(-1, 0)
        return ShiftField(shifts, NODE_SPACING, (box.top, box.left), self.affine)

    def subtract_shift(self, shift: Tensor) -> "ShiftField":
        return replace(self, affine=self.affine - F.pad(shift[:, None], (2, 0)))
