"""Reading images as tensors, and moving tensors to and from a GPU.

This is the only module of `image` that imports torch.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .box import Box
from .pair import Image


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. A blocking copy would first wait for a GPU's queued kernels."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def download_tensor(tensor: Tensor) -> NDArray[Any]:
    """Return `tensor` as an array. PyTorch reuses its pinned buffer once the array is freed."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()


def may_contain_true(mask: Tensor) -> bool:
    """Return whether work on `mask` is needed. On a GPU, the test would cost more than the work."""
    return not mask.is_cpu or bool(mask.numpy().any())


def read_padded(image: Image, box: Box, pinned: bool = False) -> tuple[Tensor, Tensor | None]:
    """Return float32 (1, bands, rows, columns) and the valid mask, both on the CPU.

    Pixels of `box` outside the image are zero and invalid. `pinned` values are ready for a transfer
    to CUDA, and keep their type if it is narrower.
    """
    overlap = box.intersection(image.box)
    if overlap == box:
        values, valid = image.read(box)
    else:
        values = np.zeros((image.band_count, *box.shape), np.float32)
        valid = np.zeros(box.shape, bool)
        if overlap.area:
            block, slices = image.read(overlap), overlap.relative_to(box).slices
            values[:, *slices] = block.values
            valid[slices] = True if block.valid is None else block.valid
    mask = None if valid is None else torch.from_numpy(np.array(valid))[None, None]
    if not pinned:
        return torch.from_numpy(values.astype(np.float32, order="C"))[None], mask
    dtype = getattr(torch, values.dtype.name) if values.itemsize <= 2 else torch.float32
    buffer = torch.empty(1, *values.shape, dtype=dtype, pin_memory=True)
    buffer.numpy()[0] = values
    return buffer, mask


def gather_valid_pixels(image: Tensor, valid: Tensor, target_count: int | None = None) -> Tensor:
    """Return a batch's valid pixels as (bands, pixels), subsampled to about `target_count`."""
    indices = valid.flatten().nonzero()[:, 0]
    if target_count is not None:
        indices = indices[:: max(len(indices) // target_count, 1)]
    return image.transpose(0, 1).flatten(1).index_select(1, indices.to(image.device))
