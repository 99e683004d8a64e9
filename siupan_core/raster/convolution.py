"""Interpolation of a block at arbitrary positions, with a separable kernel."""

from functools import lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Block, Mask
from ..image.positions import PHASE_BITS, PHASE_COUNT, Integers

Floats = NDArray[np.float32]

WINDOW_SIZE = 256  # pixels per axis that are cached, and that are interpolated at once
MAX_RADIUS = 3  # of the kernels, in pixels

# A kernel is a table of weights, with a row for each phase and a column for each tap.
_PHASES = np.arange(PHASE_COUNT)[:, None] / PHASE_COUNT
_DISTANCES = np.arange(1 - MAX_RADIUS, 1 + MAX_RADIUS) - _PHASES
_SINCS = (np.sinc(_DISTANCES) * np.sinc(_DISTANCES / MAX_RADIUS)).round(12)
LANCZOS_KERNEL = (_SINCS / _SINCS.sum(axis=1, keepdims=True)).astype(np.float32)
# The Catmull-Rom cubic, plus a term with no sum or first moment that makes it as sharp as Lanczos.
# Its weight of 1/8 minimizes the error on WorldView-3 and Pleiades PANs.
_CATMULL_ROM = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
_SHARPENING = _PHASES * (1 - _PHASES) * np.array([-1, 1, 1, -1])
CUBIC_KERNEL = (_PHASES ** np.arange(4) @ _CATMULL_ROM + _SHARPENING / 8).astype(np.float32)


def get_kernel_support(x: Integers, y: Integers) -> Box:
    limits = y.min(), x.min(), y.max(), x.max()
    top, left, bottom, right = (int(limit) >> PHASE_BITS for limit in limits)
    return Box(top, left, bottom + 1, right + 1).add_margin(MAX_RADIUS)


def sample_block(
    block: Block, positions: Integers, inside: Mask | None, kernel: Floats
) -> tuple[Floats, Mask]:
    """Return the values and the valid mask at the `positions` that are `inside` the block."""
    shape = positions.shape[1:]
    values = np.empty((len(block.values), *shape), np.float32)
    valid = np.ones(shape, bool) if inside is None else inside.copy()
    chunk_size = WINDOW_SIZE >> (len(values).bit_length() - 1) // 3  # many bands need much memory
    for chunk in Box(0, 0, *shape).iterate_tiles(chunk_size):
        slices = chunk.slices
        x, y = positions[:, *slices]
        if (mask := valid[slices]).all():
            samples, has_data = _sample_chunk(block, x, y, kernel)
            values[:, *slices] = samples.T.reshape(-1, *chunk.shape)
            valid[slices] = has_data.reshape(chunk.shape)
            continue
        values[:, *slices] = 0
        if mask.any():
            samples, has_data = _sample_chunk(block, x[mask], y[mask], kernel)
            for band, band_samples in zip(values[:, *slices], samples.T, strict=True):
                band[mask] = band_samples
            mask[mask.copy()] = has_data
    return values, valid


def _sample_chunk(block: Block, x: Integers, y: Integers, kernel: Floats) -> tuple[Floats, Mask]:
    """Return the values (n, bands), which are 0 where invalid, and the valid mask (n,)."""
    support = get_kernel_support(x, y)
    pixels, missing = _read_pixels(block, support)
    # Positions relative to the center of the first pixel of the support.
    x = (x - (support.left * PHASE_COUNT + PHASE_COUNT // 2)).ravel()
    y = (y - (support.top * PHASE_COUNT + PHASE_COUNT // 2)).ravel()
    samples, has_data = _interpolate_pixels(pixels, x, y, kernel), np.ones(len(x), bool)
    if missing is not None and len(edge := _find_incomplete_samples(missing, x, y)):
        # Assign the weight of missing taps to the nearest pixel, which avoids a dark fringe.
        weights = _interpolate_pixels(missing[..., None].astype("f4"), x[edge], y[edge], kernel)
        nearest = tuple((axis[edge] + PHASE_COUNT // 2) >> PHASE_BITS for axis in (y, x))
        has_data[edge] = ~missing[nearest]
        samples[edge] = (samples[edge] + weights * pixels[nearest]) * has_data[edge, None]
    return _remove_undershoot(samples, pixels, x, y), has_data


def _read_pixels(block: Block, box: Box) -> tuple[Floats, Mask | None]:
    """Return `box` of `block` as (rows, columns, bands), and its missing pixels, which are 0."""
    available = box.intersection(Box(0, 0, *block.values.shape[1:]))
    values, missing = block.values[:, *available.slices], None
    valid = None if block.valid is None else intersect_masks(block.valid[available.slices])
    if valid is not None or available != box:
        slices, missing = available.relative_to(box).slices, np.ones(box.shape, bool)
        missing[slices] = False if valid is None else ~valid
        stored, values = values, np.zeros((len(values), *box.shape), values.dtype)
        np.copyto(values[:, *slices], stored, where=True if valid is None else valid)
    return np.stack(list(values), axis=-1, dtype=np.float32, casting="unsafe"), missing


def _find_incomplete_samples(missing: Mask, x: Integers, y: Integers) -> NDArray[np.intp]:
    """Return the indices of the positions that have a missing pixel within MAX_RADIUS."""
    for axis in (0, 1):
        shifted = (np.roll(missing, shift, axis) for shift in range(-MAX_RADIUS, MAX_RADIUS))
        missing = reduce(np.logical_or, shifted)
    return np.flatnonzero(missing.take((y >> PHASE_BITS) * missing.shape[1] + (x >> PHASE_BITS)))


def _remove_undershoot(samples: Floats, pixels: Floats, x: Integers, y: Integers) -> Floats:
    """Replace each negative sample between four non-negative pixels with the lowest of them."""
    if samples.min() < 0:
        indices, bands = np.nonzero(samples < 0)
        rows, columns = y[indices] >> PHASE_BITS, x[indices] >> PHASE_BITS
        lowest = np.min([pixels[rows + i, columns + j, bands] for i, j in np.ndindex(2, 2)], 0)
        samples[indices, bands] = np.where(lowest < 0, samples[indices, bands], lowest)
    return samples


def _interpolate_pixels(pixels: Floats, x: Integers, y: Integers, kernel: Floats) -> Floats:
    """Interpolate `pixels` (rows, columns, bands); the origin is the first pixel's center."""
    (height, width, band_count), tap_count = pixels.shape, kernel.shape[1]
    indices = (y >> PHASE_BITS) * width + (x >> PHASE_BITS)
    if not np.bitwise_or.reduce(x | y) & (PHASE_COUNT - 1):  # every position is a pixel's center
        return pixels.reshape(-1, band_count).take(indices, axis=0)
    # The horizontal taps are contiguous, so the vertical pass filters all of them at once.
    # Copying each run of taps as one opaque item is faster than copying its values.
    pixel_bytes, run_count = pixels.strides[1], height * width - tap_count + 1
    items = np.ndarray(run_count, f"V{tap_count * pixel_bytes}", pixels, strides=pixel_bytes)
    runs = items.copy().view(np.float32).reshape(run_count, -1)
    # Each int64 holds the indices of two consecutive taps, which halves the strided writes.
    pairs = indices.astype(np.int64) * (2**32 + 1)
    offsets = (np.arange(tap_count, dtype=np.int32) * width).view(np.int64)
    offsets += (1 - tap_count // 2) * (width + 1) * (2**32 + 1)
    taps = np.empty((len(pairs), len(offsets)), np.int64)
    for index, offset in enumerate(offsets):
        np.add(pairs, offset, out=taps[:, index])
    columns = _sum_taps(runs, taps.view(np.int32), y, kernel).reshape(-1, band_count)
    return _sum_taps(columns, _get_indices(1)[: len(columns)], x, kernel)


@lru_cache
def _get_indices(step: int) -> Integers:
    return np.arange(0, 2 * MAX_RADIUS * (WINDOW_SIZE**2 + 1), step, dtype=np.int32)


def _sum_taps(table: Floats, indices: Integers, positions: Integers, kernel: Floats) -> Floats:
    """For each position, sum the `table` rows at its `indices`, weighted by `kernel`."""
    import torch  # imported lazily, so that opening a file does not load it

    # NumPy would gather all taps before summing them, which is several times slower.
    weights = kernel.take(positions & (PHASE_COUNT - 1), axis=0).ravel()
    offsets = _get_indices(kernel.shape[1])[: len(positions) + 1]
    sums = torch.nn.functional.embedding_bag(
        torch.from_numpy(indices.ravel()),
        torch.from_numpy(table),
        torch.from_numpy(offsets),
        mode="sum",
        per_sample_weights=torch.from_numpy(weights),
        include_last_offset=True,
    )
    return sums.numpy()
