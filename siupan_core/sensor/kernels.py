"""Separable filters, as one banded matrix per image axis.

Positions are fractional indices: sample i is at position i. Matrices are (..., outputs, inputs).
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..image.tensors import upload_tensor

Indices = NDArray[np.int64]

POLYNOMIAL_TAPS = 12  # the paper's 11th-order interpolator
DECONVOLUTION_RADIUS = 5
DECONVOLUTION_DAMPING = 0.01  # trades consistency with the MS against noise amplification
GAUSSIAN_RADIUS_SIGMAS = 4.0
# Output samples per block. On a CPU, a vertical block advances by at most 16 input rows, because
# spanning more halves the speed, and a horizontal block is fastest with 48 outputs.
VERTICAL_BLOCK_HEIGHT, BLOCK_HEIGHT = 16, 48
# Smaller matrices stay dense. On a GPU, a kernel launch costs more than multiplying by zeros,
# so the limit includes the MS of a 2048-pixel tile at ratio 4.
MIN_BLOCKED_SIZE, MIN_GPU_BLOCKED_SIZE = 144, 640


class SparseMatrix(NamedTuple):
    """The nonzero entries of each row, as (..., outputs, taps). Duplicate columns are summed."""

    weights: Tensor
    columns: Tensor
    input_size: int

    @classmethod
    def from_taps(cls, weights: Tensor, indices: Tensor, size: int) -> "SparseMatrix":
        """Clamp the increasing `indices` to `size`, which replicates the edge of the input."""
        return cls(weights.float(), indices.long().clamp(0, size - 1).expand_as(weights), size)

    def to_dense(self) -> Tensor:
        matrix = self.weights.new_zeros(*self.weights.shape[:-1], self.input_size)
        return matrix.scatter_add_(-1, self.columns, self.weights)

    def __matmul__(self, other: "SparseMatrix") -> "SparseMatrix":
        """Multiply by a convolution `other`, whose rows differ only in their columns."""
        weights = self.weights[..., None] * other.weights[..., :1, None, :]
        columns = other.columns.flatten(0, -2)[self.columns].expand_as(weights)
        return SparseMatrix(weights.flatten(-2), columns.flatten(-2), other.input_size)


class _BlockRun(NamedTuple):
    """Equal-sized dense blocks on consecutive rows, whose columns advance by a constant stride."""

    top: int
    left: int
    stride: int
    blocks: Tensor  # (..., count, height, width)


def _find_block_runs(
    first: Indices, last: Indices, size: int, min_height: int
) -> list[tuple[int, ...]]:
    """Return (top, left, stride, count, height, width) of the runs that cover a banded matrix.

    Row i spans the columns `first[i]` to `last[i]`. Rows that reach an edge get their own block.
    """

    def cover_rows(top: int, bottom: int) -> tuple[int, ...]:
        return top, first[top], 1, 1, bottom - top, last[bottom - 1] + 1 - first[top]

    start, stop = int(np.searchsorted(first, 1)), int(np.searchsorted(last, size - 1))
    candidates = []
    # If the ratio is not an integer, one of the larger heights drifts less from a constant stride.
    for height in range(min_height, min(min_height + 16, (stop - start) // 2) + 1):
        tops = np.arange(start, stop - height + 1, height)
        stride = max(round((first[tops[-1]] - first[start]) / (len(tops) - 1)), 1)
        offsets = stride * np.arange(len(tops))
        lefts, rights = first[tops] - offsets, last[tops + height - 1] + 1 - offsets
        left, width = lefts.min(), rights.max() - lefts.min()
        if len(inside := np.flatnonzero((left + offsets >= 0) & (left + width + offsets <= size))):
            index = inside[0]
            candidates.append(
                (tops[index], left + offsets[index], stride, len(inside), height, width)
            )
            if not np.ptp(lefts):
                break
    if not candidates:
        return [cover_rows(0, len(first))]
    top, _, _, count, height, _ = run = min(candidates, key=lambda run: run[-1])
    edges = (0, top), (top + count * height, len(first))
    head, tail = ([cover_rows(*rows)] if rows[0] < rows[1] else [] for rows in edges)
    return [*head, run, *tail]


class BandedMatrix:
    """A banded matrix for `axis` (-2 or -1) of an image, applied as products of strided views."""

    def __init__(self, matrix: SparseMatrix, device: torch.device, axis: int) -> None:
        weights, columns, self.input_size = matrix
        self.axis, self.output_size, self.batch_shape = axis, weights.shape[-2], weights.shape[:-2]
        self.runs: list[_BlockRun] = []
        self.dense: Tensor | None = None
        min_size = MIN_BLOCKED_SIZE if device.type == "cpu" else MIN_GPU_BLOCKED_SIZE
        if max(self.output_size, self.input_size) < min_size or not weights.is_cpu:
            self.dense = upload_tensor(matrix.to_dense(), device)
            return
        height = BLOCK_HEIGHT
        if axis == -2 and device.type == "cpu":
            height = math.ceil(VERTICAL_BLOCK_HEIGHT * min(self.output_size / self.input_size, 1))
        first, last = (columns[..., tap].reshape(-1, self.output_size).numpy() for tap in (0, -1))
        for run in _find_block_runs(first.min(0), last.max(0), self.input_size, height):
            top, left, stride, count, height, width = map(int, run)
            rows = (x.narrow(-2, top, count * height) for x in (weights, columns))
            taps, indices = (x.unflatten(-2, (count, height)) for x in rows)
            indices = indices - (left + stride * torch.arange(count)).view(-1, 1, 1)
            blocks = upload_tensor(SparseMatrix(taps, indices, width).to_dense(), device)
            blocks = blocks if axis == -2 else blocks.mT.contiguous().mT
            self.runs.append(_BlockRun(top, left, stride, blocks))

    def apply(self, image: Tensor) -> Tensor:
        axis = self.axis
        if self.dense is not None:
            return self.dense @ image if axis == -2 else image @ self.dense.mT
        if image.requires_grad or self.runs[0].blocks.requires_grad:
            source = image.transpose(axis, -2)
            products = [
                (run.blocks @ _unfold_rows(source, run)).flatten(-3, -2) for run in self.runs
            ]
            return torch.cat(products, -2).transpose(axis, -2).contiguous()
        is_shared = self.batch_shape.numel() == 1
        if not is_shared or image.ndim < len(self.batch_shape) + 2:
            image = image.expand(*np.broadcast_shapes(self.batch_shape, image.shape[:-2]), -1, -1)
        shape = list(image.shape)
        shape[axis] = self.output_size
        result = image.new_empty(shape)
        # With one matrix for all bands, the horizontal pass treats them as one tall image.
        plane_count = 1 if is_shared and axis == -1 else math.prod(shape[:-2])
        source, target = (x.reshape(plane_count, -1, x.shape[-1]) for x in (image, result))
        for top, left, stride, blocks in self.runs:
            count, height, width = block_shape = blocks.shape[-3:]
            if is_shared:
                blocks = blocks.as_strided((plane_count, *block_shape), (0, *blocks.stride()[-3:]))
            else:
                blocks = blocks.expand(*shape[:-2], -1, -1, -1).reshape(-1, *block_shape)
            inputs = _view_blocks(source, axis, left, stride, count, width)
            outputs = _view_blocks(target, axis, top, height, count, height)
            # A batched product covers one of the two leading axes, so loop over the shorter.
            slices = (x.unbind(int(count < plane_count)) for x in (blocks, inputs, outputs))
            for weights, rows, out in zip(*slices, strict=True):
                torch.bmm(weights, rows, out=out)
        return result


def _view_blocks(planes: Tensor, axis: int, start: int, step: int, count: int, size: int) -> Tensor:
    """Return `count` slices along `axis`, as (planes, count, `size`, the other axis).

    The equivalent chain of views would take longer than filtering a small image.
    """
    strides, other_axis = planes.stride(), -3 - axis
    return planes.as_strided(
        (planes.shape[0], count, size, planes.shape[other_axis]),
        (strides[0], step * strides[axis], strides[axis], strides[other_axis]),
        planes.storage_offset() + start * strides[axis],
    )


def _unfold_rows(image: Tensor, run: _BlockRun) -> Tensor:
    """Return a view (..., count, width, columns) of the rows that each block multiplies."""
    count, _, width = run.blocks.shape[-3:]
    rows = image.narrow(-2, run.left, (count - 1) * run.stride + width)
    return rows.unfold(-2, width, run.stride).mT


def cache_filter(build_matrix: Callable[..., SparseMatrix]) -> Callable[..., BandedMatrix]:
    """Turn `build_matrix(*args)` into `get_filter(device, axis, *args)`, with an LRU cache."""

    @lru_cache(maxsize=256)
    def get_filter(device: torch.device, axis: int, *args: object) -> BandedMatrix:
        # Autograd rejects inference tensors, and training may reuse a filter cached by fusion.
        with torch.inference_mode(False):
            return BandedMatrix(build_matrix(*args), device, axis)

    return get_filter


def apply_separable(vertical: BandedMatrix, horizontal: BandedMatrix, image: Tensor) -> Tensor:
    # The vertical pass reads contiguous rows and is faster, so it processes the larger image.
    if vertical.output_size < vertical.input_size:
        return horizontal.apply(vertical.apply(image))
    return vertical.apply(horizontal.apply(image))


def apply_filter(get_filter: Callable[..., BandedMatrix], image: Tensor, *args: object) -> Tensor:
    """Apply `get_filter(device, axis, size, *args)` along both spatial axes of `image`."""
    device, shape = image.device, image.shape
    vertical, horizontal = (get_filter(device, axis, shape[axis], *args) for axis in (-2, -1))
    return apply_separable(vertical, horizontal, image)


def mtf_gain_to_sigma(gain: float) -> float:
    """Return the sigma, in pixels, of the Gaussian whose MTF at the Nyquist frequency is `gain`."""
    return math.sqrt(-2 * math.log(gain)) / math.pi


def sigma_to_mtf_gain(sigma: float) -> float:
    return math.exp(-0.5 * (math.pi * sigma) ** 2)


def build_gaussian_matrix(positions: Tensor, sigma: Tensor | float, size: int) -> SparseMatrix:
    """Return Gaussian weights around `positions`, against which `sigma` broadcasts."""
    max_sigma = float(sigma.max()) if isinstance(sigma, Tensor) else sigma
    radius = math.ceil(GAUSSIAN_RADIUS_SIGMAS * max_sigma)
    sigma = sigma[..., None] if isinstance(sigma, Tensor) else sigma
    positions = positions.clamp(0, size - 1)[..., None]
    indices = positions.floor() + torch.arange(-radius, radius + 2, device=positions.device)
    exponent = -0.5 * ((indices - positions) / sigma) ** 2
    # Truncate the tails, which would be subnormal numbers and slow to multiply.
    unused = (indices < 0) | (indices >= size) | (exponent < exponent.amax(-1, True) - 12)
    weights = exponent.masked_fill(unused, -math.inf).softmax(-1)
    return SparseMatrix.from_taps(weights, indices, size)


@lru_cache
def _get_lagrange_coefficients(device: torch.device) -> Tensor:
    """Return a matrix whose row p is each tap's coefficient of (fraction - 1/2) ** p."""
    nodes = torch.arange(POLYNOMIAL_TAPS, dtype=torch.float64) - (POLYNOMIAL_TAPS - 1) / 2
    return torch.linalg.inv(torch.vander(nodes, increasing=True)).to(device)


def build_lagrange_matrix(positions: Tensor, size: int) -> SparseMatrix:
    """Return Lagrange interpolation weights at `positions`, with replicate padding."""
    positions = positions.double().clamp(-1, size)
    floor = positions.floor()
    powers = torch.linalg.vander(positions - floor - 0.5, N=POLYNOMIAL_TAPS)
    offsets = torch.arange(POLYNOMIAL_TAPS, device=floor.device) - (POLYNOMIAL_TAPS // 2 - 1)
    weights = powers @ _get_lagrange_coefficients(floor.device)
    return SparseMatrix.from_taps(weights, floor[..., None] + offsets, size)


def build_deconvolution_matrix(sigma: Tensor, size: int) -> SparseMatrix:
    """Return the regularized inverse, with unit DC gain, of a Gaussian blur per batch item."""
    frequencies = (torch.arange(32, device=sigma.device) + 0.5) / 64
    transfer = torch.exp(-2 * (math.pi * sigma.float()[..., None] * frequencies) ** 2)
    response = transfer / (transfer**2 + DECONVOLUTION_DAMPING * (2 * frequencies) ** 2)
    offsets = torch.arange(-DECONVOLUTION_RADIUS, DECONVOLUTION_RADIUS + 1, device=sigma.device)
    taper = torch.cos(0.5 * math.pi * offsets / (DECONVOLUTION_RADIUS + 1)).sqrt()
    taps = response @ torch.cos(2 * math.pi * frequencies[:, None] * offsets) * taper
    taps = (taps / taps.sum(-1, keepdim=True))[..., None, :].expand(*sigma.shape, size, -1)
    indices = torch.arange(size, device=sigma.device)[:, None] + offsets
    return SparseMatrix.from_taps(taps, indices, size)
