"""Tensor operations on cells: blocks of 4 x 4 PAN pixels, unshuffled into channels.

Images are channels-first, which is faster for arithmetic, and learned features are channels-last,
which is faster for convolutions. A 1 x 1 convolution written as a matrix product converts between
the two memory formats without a copy.
"""

import torch
from torch import Tensor

from ..image.box import Box

CELL_SIZE = 4
CELL_PIXELS = CELL_SIZE**2
MATMUL_CHUNK_CELLS = 4096  # a product of this size fits the CPU cache, and is up to 3x faster


def to_cell_box(pixel_box: Box) -> Box:
    return Box(*(edge // CELL_SIZE for edge in pixel_box))


def to_cells(image: Tensor, size: int = CELL_SIZE) -> Tensor:
    """Equivalent to `F.pixel_unshuffle(image, size)`, and 2 to 3 times faster on a CPU."""
    blocks = image.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return blocks.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


def to_pixels(cells: Tensor, size: int = CELL_SIZE) -> Tensor:
    blocks = cells.unflatten(1, (-1, size, size))
    return blocks.permute(0, 1, 4, 2, 5, 3).flatten(4, 5).flatten(2, 3)


def pool_cells(cells: Tensor, size: int) -> Tensor:
    """Pool each cell (on axis 1) to `size` x `size`, preserving the variance of white noise."""
    if size == CELL_SIZE:
        return cells
    pooling = torch.eye(size, device=cells.device).repeat_interleave(CELL_SIZE // size, 1)
    pixels = cells.unflatten(1, (-1, CELL_PIXELS)).flatten(3)
    pooled = torch.kron(pooling, pooling * size / CELL_SIZE) @ pixels
    return pooled.reshape(len(cells), -1, *cells.shape[2:])


def apply_pointwise_conv(weight: Tensor, features: Tensor) -> Tensor:
    """Return the 1 x 1 convolution of `features` (any memory format) as channels-first float32."""
    matrix, cells = weight.flatten(1).to(features.dtype), features.flatten(2)
    if len(cells) > 1 or torch.is_grad_enabled() or not cells.is_cpu:
        product = torch.bmm(matrix.expand(len(cells), -1, -1), cells)
    else:
        product = cells.new_empty(1, len(matrix), cells.shape[2])
        for start in range(0, cells.shape[2], MATMUL_CHUNK_CELLS):
            chunk = slice(start, start + MATMUL_CHUNK_CELLS)
            torch.mm(matrix, cells[0, :, chunk], out=product[0, :, chunk])
    return product.unflatten(2, features.shape[2:]).float()


def add_pointwise_conv(features: Tensor, weight: Tensor, image: Tensor) -> Tensor:
    """Add the 1 x 1 convolution of `image` (any memory format) to channels-last `features`."""
    matrix = weight.flatten(1).T.expand(len(image), -1, -1)
    total = add_product_in_place(features.flatten(2).mT, image.flatten(2).mT, matrix)
    return total.unflatten(1, image.shape[2:]).permute(0, 3, 1, 2)


def add_product_in_place(target: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return `target + first @ second`, overwriting `target` unless autograd needs it."""
    if torch.is_grad_enabled():
        return torch.baddbmm(target, first, second)
    return target.baddbmm_(first.to(target.dtype), second.to(target.dtype))  # autocast skips it


def addcmul_in_place(target: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return `target + first * second`, overwriting `target` unless autograd needs it."""
    return target.addcmul(first, second) if target.requires_grad else target.addcmul_(first, second)
