"""A disk cache of decoded pixels, so that each block of a compressed file is decoded once.

A job reads its inputs in scattered windows, then in chunks, then in overlapping tiles. A scene does
not fit in memory, and decoding JPEG 2000 is about 100 times slower than reading from this cache.
"""

import logging
import math
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from io import FileIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..image.box import Box
from ..image.tiling import MIN_TILE_SIZE, TIFF_BLOCK_SIZE
from .jpeg2000 import WindowDecoder

Planes = NDArray[Any]  # (planes, rows, columns)

MAX_FREE_DISK_FRACTION = 0.25  # the output may need the rest, and the directory may be a RAM disk
MAX_CHUNK_BYTES = 8 << 20  # decoded per call, unless one block is larger
# Of a chunk's cost. The chunks of a costlier read are usually needed completely by later reads.
MAX_WINDOW_COST = 0.2

logger = logging.getLogger(__name__)


class DiskRingBuffer:
    """A thread-safe ring buffer of arrays in an anonymous temporary file."""

    def __init__(self) -> None:
        self.is_writable = True
        self._file: FileIO | None = None
        # Each array's offset, row shape and dtype. Offsets do not wrap around with the file.
        self._entries: dict[Hashable, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}
        self._capacity = self._end = 0
        self._lock = threading.Lock()

    def write_array(self, key: Hashable, array: NDArray[Any]) -> None:
        """Store `array` under `key`. An I/O error clears `is_writable` instead of raising."""
        array = np.ascontiguousarray(array)
        with self._lock:
            try:
                if self.is_writable:
                    self._entries[key] = self._append_array(array), array.shape[1:], array.dtype
            except OSError as error:
                logger.debug("Disabling the cache of decoded pixels: %s", error)
                self.is_writable = False

    def read_rows(self, key: Hashable, start: int, stop: int) -> NDArray[Any] | None:
        """Return `array[start:stop]`, or None if the array is absent or was overwritten."""
        with self._lock:
            if key not in self._entries or not self._file:
                return None
            offset, row_shape, dtype = self._entries[key]
            if offset < self._end - self._capacity:
                return None
            rows = np.empty((stop - start, *row_shape), dtype)
            self._file.seek(offset % self._capacity + start * rows.strides[0])
            return rows if self._file.readinto(rows.data) == rows.nbytes else None

    def close(self) -> None:
        with self._lock:
            file, self._file, self.is_writable = self._file, None, False
            if file:
                file.close()

    def _append_array(self, array: NDArray[Any]) -> int:
        if not self._file:
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            self._capacity = int(MAX_FREE_DISK_FRACTION * free_bytes)
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if array.nbytes > self._capacity:
            raise OSError("the temporary directory is nearly full")
        bytes_until_wrap = -self._end % self._capacity
        offset = self._end + bytes_until_wrap * (array.nbytes > bytes_until_wrap)
        self._end = offset + array.nbytes
        self._file.seek(offset % self._capacity)
        if self._file.write(array.data) != array.nbytes:
            raise OSError("the temporary directory is full")
        return offset


class DecodedBlockCache:
    """Caches the results of `decode` for the image `box`, in chunks of `chunk_shape`.

    A `sequential` file, such as a PNG, is decoded completely on the first read. A `window_decoder`
    serves small reads, until those of one chunk cost as much as the chunk, which indicates a scan.
    """

    def __init__(
        self,
        decode: Callable[[Box], Planes],
        box: Box,
        chunk_shape: tuple[int, int],
        ring_buffer: DiskRingBuffer,
        sequential: bool,
        window_decoder: WindowDecoder | None = None,
    ) -> None:
        self._decode, self._box, self._buffer = decode, box, ring_buffer
        self._window_decoder = window_decoder
        self._windows: defaultdict[Box, list[Box]] = defaultdict(list)  # the decoded ones, by chunk
        # Chunks are stored in vertical panels, so that the narrowest tile reads few columns.
        self._chunk_shape, self._panel_shape = chunk_shape, (chunk_shape[0], MIN_TILE_SIZE)
        self._prefetch_chunks = _iterate_blocks(box, chunk_shape, box) if sequential else iter(())
        self._chunk_locks: defaultdict[Box, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    def read(self, box: Box, out: Planes) -> None:
        """Copy the pixels of `box` to `out`. Chunks that other threads are decoding come last."""
        with self._lock:
            for chunk in self._prefetch_chunks:
                if self._buffer.is_writable:
                    self._store_planes(chunk, self._decode(chunk))
            chunks = _iterate_blocks(box, self._chunk_shape, self._box)
            locks = {chunk: self._chunk_locks[chunk] for chunk in chunks}
        while locks:
            chunk = min(locks, key=lambda chunk: locks[chunk].locked())
            overlap = chunk.intersection(box)
            target = out[:, *overlap.relative_to(box).slices]
            with locks.pop(chunk):
                cached = (
                    x for x in (chunk, *self._windows[chunk]) if x.intersection(box) == overlap
                )
                if any(self._read_cached(part, overlap, target) for part in cached):
                    continue
                if (planes := self._decode_window(chunk, box)) is not None:
                    part = overlap
                else:
                    part = chunk if self._buffer.is_writable else overlap
                    planes = self._decode(part)
                self._store_planes(part, planes)
                target[:] = planes[:, *overlap.relative_to(part).slices]

    def _decode_window(self, chunk: Box, box: Box) -> Planes | None:
        """Return the part of `box` in `chunk`, or None if the whole chunk should be decoded."""
        if not (decoder := self._window_decoder):
            return None
        windows, chunk_area = self._windows[chunk], math.prod(self._chunk_shape)
        costs = [part.add_margin(decoder.margin).area / chunk_area for part in (box, *windows)]
        if costs[0] > MAX_WINDOW_COST:
            return None
        if sum(costs) > 1:
            self._window_decoder = None
            return None
        windows.append(chunk.intersection(box))
        return decoder.decode(windows[-1])

    def _store_planes(self, chunk: Box, planes: Planes) -> None:
        for panel in _iterate_blocks(chunk, self._panel_shape, chunk):
            row_major = planes[:, *panel.relative_to(chunk).slices].swapaxes(0, 1)
            self._buffer.write_array((self, panel), row_major)

    def _read_cached(self, chunk: Box, box: Box, out: Planes) -> bool:
        """Copy `box`, which is inside `chunk`, to `out`. Return False on a cache miss."""
        for panel in _iterate_blocks(box, self._panel_shape, chunk):
            overlap = panel.intersection(box)
            rows, columns = overlap.relative_to(panel).slices
            if (row_major := self._buffer.read_rows((self, panel), rows.start, rows.stop)) is None:
                return False
            out[:, *overlap.relative_to(box).slices] = row_major[..., columns].swapaxes(0, 1)
        return True


def get_chunk_shape(block_shape: tuple[int, int], pixel_bytes: int) -> tuple[int, int]:
    """Return the shape to decode in one GDAL call, which is a multiple of `block_shape`."""

    def round_to_blocks(size: float, block_size: int) -> int:
        return max(int(min(size, TIFF_BLOCK_SIZE)) // block_size, 1) * block_size

    columns = round_to_blocks(math.sqrt(MAX_CHUNK_BYTES / pixel_bytes), block_shape[1])
    return round_to_blocks(MAX_CHUNK_BYTES / pixel_bytes / columns, block_shape[0]), columns


def _iterate_blocks(box: Box, shape: tuple[int, int], extent: Box) -> Iterator[Box]:
    """Divide `extent` into blocks of `shape`, and yield those that intersect `box`."""
    (rows, columns), offset = shape, box.relative_to(extent)
    for top in range(box.top - offset.top % rows, box.bottom, rows):
        for left in range(box.left - offset.left % columns, box.right, columns):
            yield Box(top, left, top + rows, left + columns).intersection(extent)
