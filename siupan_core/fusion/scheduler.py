"""The tiles and workers of a fusion, and recovery when its GPU runs out of memory."""

import logging
import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from ..errors import SiupanError, SiupanWarning
from ..image.box import Box
from ..image.tiling import BYTES_PER_VALUE, MIN_TILE_SIZE, TilePlan, plan_tiles
from ..options import FuseOptions
from ..runtime.devices import get_free_gpu_memory, is_out_of_memory
from ..runtime.resources import get_worker_count, limit_workers_by_memory
from ..sensor.geometry import compute_halo
from .plan import FusionPlan

Result = TypeVar("Result")

MAX_GPU_TILE_SIZE = 4096  # with 2048, launching the kernels takes twice as long as running them
MAX_GPU_WORKERS = 4  # they only read and write, while one more thread launches the kernels
GPU_BYTES_PER_VALUE = 2 * BYTES_PER_VALUE  # the rest is for fragmentation and cuDNN's workspace

logger = logging.getLogger(__name__)


class TileScheduler:
    """Plans the tiles of `box`, and runs each on the GPU if it fits, whole or in parts."""

    def __init__(
        self, box: Box, band_count: int, options: FuseOptions, plan: FusionPlan | None
    ) -> None:
        self.device = plan.device if plan else torch.device("cpu")
        self._may_use_cpu, self._lock = options.device == "auto", threading.Lock()
        self._max_size = sys.maxsize
        halo = compute_halo(plan.geometry, plan.method.receptive_radius) if plan else 0
        channel_count = band_count + (plan.method.extra_channels if plan else 0)
        worker_count = get_worker_count(options.threads)
        plan_box = partial(plan_tiles, box, channel_count, tile_size=options.tile_size, halo=halo)
        self.tile_plan = plan_box(worker_count)
        self._cpu_tile_size = max(max(tile.shape) for tile in self.tile_plan.tiles)
        if self.device.type != "cpu":  # which holds one tile at a time
            max_values = get_free_gpu_memory(self.device) // GPU_BYTES_PER_VALUE
            tiles = plan_box(1, max_tile_size=MAX_GPU_TILE_SIZE, max_values=max_values).tiles
            tile_bytes = BYTES_PER_VALUE * channel_count * max(tile.area for tile in tiles)
            worker_count = limit_workers_by_memory(min(worker_count, MAX_GPU_WORKERS), tile_bytes)
            self.tile_plan = TilePlan(tiles, worker_count or 1)
        tiles, worker_count = self.tile_plan
        logger.debug("Fusing %d tiles on %s with %d threads", len(tiles), self.device, worker_count)

    def run_tile(self, box: Box, fuse: Callable[[Box, torch.device], Result]) -> list[Result]:
        """Return the results of `fuse` for `box`, or for its parts once that size has failed."""
        with self._lock:
            device, max_size = self.device, self._max_size
        if max(box.shape) <= max_size:
            try:
                return [fuse(box, device)]
            except RuntimeError as error:
                if device.type == "cpu" or not is_out_of_memory(error):
                    raise
                self._reduce_memory_use(max(box.shape), error)
        parts = box.iterate_tiles(self._max_size)
        return [result for part in parts for result in self.run_tile(part, fuse)]

    def _reduce_memory_use(self, failed_size: int, error: RuntimeError) -> None:
        """Halve the size of all remaining tiles or, at the smallest size, move them to the CPU."""
        problem = f"The GPU is out of memory even with tile_size={MIN_TILE_SIZE}"
        with self._lock:
            if self.device.type == "cpu":
                return
            if failed_size > MIN_TILE_SIZE:
                self._max_size = min(self._max_size, 1 << (failed_size - 1).bit_length() - 1)
            elif self._may_use_cpu:
                self.device, self._max_size = torch.device("cpu"), self._cpu_tile_size
                message = (
                    f"{problem}, so the CPU finishes the job. Close other programs that use it."
                )
                warnings.warn(message, SiupanWarning, stacklevel=2)
            else:
                hint = 'close other programs that use it, or set device="cpu".'
                raise SiupanError(f"{problem}; {hint}") from error
