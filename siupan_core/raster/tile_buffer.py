"""A buffer of the source pixels that target tiles have yet to read, in memory or in a file."""

import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image.box import Box
from ..image.pair import Block
from .convolution import WINDOW_SIZE
from .mosaic import get_bounding_box
from .warp import join_blocks

# Two rows of windows for 12,000 columns and four 16-bit bands. More go to a temporary file.
MAX_MEMORY_BYTES = 48 << 20


class _FileSlot(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


_Handle = NDArray[Any] | _FileSlot | None


class _ArrayStore:
    """Thread-safe storage of arrays in memory and, past a limit, in reused slots of a file."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._file: IO[bytes] | None = None
        self._memory_bytes = self.file_bytes = 0
        self._free_offsets: dict[tuple[Any, ...], list[int]] = defaultdict(list)

    def put_array(self, array: NDArray[Any] | None) -> _Handle:
        if array is None:
            return None
        array = array.copy()
        with self._lock:
            if self._memory_bytes + array.nbytes <= MAX_MEMORY_BYTES:
                self._memory_bytes += array.nbytes
                return array
            if not (offsets := self._free_offsets[array.shape, array.dtype]):
                offsets.append(self.file_bytes)
                self.file_bytes += array.nbytes
            self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            slot = _FileSlot(offsets.pop(), array.shape, array.dtype)
            self._file.seek(slot.offset)
            self._file.write(array.data)
            return slot

    def get_array(self, handle: _Handle) -> Any:
        if not isinstance(handle, _FileSlot):
            return handle
        array = np.empty(handle.shape, handle.dtype)
        with self._lock:
            self._file.seek(handle.offset)  # type: ignore[union-attr]
            self._file.readinto(array.data)  # type: ignore[union-attr]
        return array

    def free_array(self, handle: _Handle) -> None:
        with self._lock:
            if isinstance(handle, _FileSlot):
                self._free_offsets[handle[1:]].append(handle.offset)
            elif handle is not None:
                self._memory_bytes -= handle.nbytes

    def close(self) -> None:
        if self._file:
            self._file.close()


class TileBuffer:
    """An `Image` of the blocks that were added, for target tiles that read `source_boxes`.

    Each pixel is kept only until the last target tile has read it.
    Blocks may arrive in any size and order, from any thread. Those that never arrive are invalid.
    """

    name = "the fused image"

    def __init__(
        self, box: Box, band_count: int, source_boxes: Mapping[Box, Box], directory: Path
    ) -> None:
        self.box, self.band_count, self.store = box, band_count, _ArrayStore(directory)
        self._source_boxes, self._lock = source_boxes, threading.Lock()
        self._parts: dict[Box, list[tuple[Box, _Handle, _Handle]]] = defaultdict(list)
        self._readers: dict[Box, set[Box]] = defaultdict(set)  # the target tiles of each window
        self._incomplete = {tile: set(list_windows(b)) for tile, b in source_boxes.items()}
        for tile, windows in self._incomplete.items():
            for window in windows:
                self._readers[window].add(tile)
        self._bounds = get_bounding_box(source_boxes.values())
        self._ready: deque[Box] = deque()

    def add_block(self, box: Box, block: Block) -> None:
        for part in box.iterate_tiles(WINDOW_SIZE):
            if (window := part.align_to_grid(WINDOW_SIZE)) not in self._readers:
                continue
            slices = part.relative_to(box).slices
            values, valid = (None if array is None else array[..., *slices] for array in block)
            valid = None if valid is None or valid.all() else valid
            stored = part, self.store.put_array(values), self.store.put_array(valid)
            with self._lock:
                (parts := self._parts[window]).append(stored)
                if sum(other.area for other, *_ in parts) == window.intersection(self._bounds).area:
                    for tile in sorted(self._readers[window]):
                        self._incomplete[tile].remove(window)
                        if not self._incomplete[tile]:
                            del self._incomplete[tile]
                            self._ready.append(tile)

    def pop_ready_tile(self) -> Box | None:
        """Return a target tile whose source pixels have all arrived."""
        with self._lock:
            return self._ready.popleft() if self._ready else None

    def list_remaining_tiles(self) -> list[Box]:
        return sorted([*self._ready, *self._incomplete])

    def release_tile(self, tile: Box) -> None:
        """Free the pixels that no target tile other than `tile` needs."""
        with self._lock:
            for window in list_windows(self._source_boxes.get(tile, Box(0, 0, 0, 0))):
                self._readers[window].remove(tile)
                if not self._readers[window]:
                    for _, values, valid in self._parts.pop(window, ()):
                        self.store.free_array(values)
                        self.store.free_array(valid)

    def read(self, box: Box) -> Block:
        with self._lock:
            parts = [part for window in list_windows(box) for part in self._parts.get(window, ())]
        blocks = [
            (part, Block(*map(self.store.get_array, handles)))
            for part, *handles in parts
            if part.intersection(box).area
        ]
        return join_blocks(blocks, box, self.band_count)


def list_windows(box: Box) -> list[Box]:
    """Return the units of storage that `box` intersects."""
    return list(box.align_to_grid(WINDOW_SIZE).iterate_tiles(WINDOW_SIZE))
