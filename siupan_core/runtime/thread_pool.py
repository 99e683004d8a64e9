"""Thread pools for tile jobs, and PyTorch's intra-op thread count."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import islice
from typing import TypeVar

import torch

Tile = TypeVar("Tile")
Result = TypeVar("Result")

_lock = threading.Lock()
_caller_counts: dict[int, int] = {}  # the count to restore, by thread that has a limit
_thread_state = threading.local()
# By process ID and device; a forked process inherits the executors but not their threads.
_device_threads: dict[tuple[int, torch.device], ThreadPoolExecutor] = {}


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Set the intra-op thread count. Small operations stall if any thread waits for a core."""
    thread = threading.get_ident()
    with _lock:
        previous_count = torch.get_num_threads()
        if is_outermost := thread not in _caller_counts and not hasattr(_thread_state, "is_worker"):
            # A new thread inherits the count that was set last, which may be another job's limit.
            previous_count = next(iter(_caller_counts.values()), previous_count)
            _caller_counts[thread] = previous_count
        torch.set_num_threads(count)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(previous_count)
            if is_outermost:
                del _caller_counts[thread]


def _limit_worker_threads() -> None:
    """Use one intra-op thread: one tile per core is faster than intra-op parallelism."""
    _thread_state.is_worker = True
    torch.get_num_threads()  # runs the lazy initialization that would otherwise reset the count
    torch.set_num_threads(1)


@contextmanager
def run_in_background(task: Callable[[], Result], thread_count: int) -> Iterator[Future[Result]]:
    """Yield the future of `task`, which runs concurrently unless `thread_count` is 1."""
    pool = ThreadPoolExecutor(1, "siupan", _limit_worker_threads)
    with limit_torch_threads(1), pool:
        future = pool.submit(copy_context().run, task)
        if thread_count == 1:
            future.result()
        yield future


def _initialize_worker() -> None:
    _limit_worker_threads()
    torch.set_flush_denormal(True)


def run_on_device(device: torch.device, task: Callable[[], Result]) -> Result:
    """Run `task` on the thread that does all of this process's work on the GPU `device`.

    One thread and one stream keep one tile in GPU memory, make cached tensors safe to share, and
    reuse the per-thread state of cuBLAS and cuDNN. MPS is not thread-safe in any case.
    """
    if device.type == "cpu":
        return task()
    with _lock:
        if (key := (os.getpid(), device)) not in _device_threads:
            _device_threads[key] = ThreadPoolExecutor(1, "siupan-gpu", _initialize_worker)
    return _device_threads[key].submit(copy_context().run, _run_device_task, task).result()


@torch.inference_mode()
def _run_device_task(task: Callable[[], Result]) -> Result:
    try:
        return task()
    except RuntimeError as error:  # free the task's tensors before the next task starts
        traceback.clear_frames(error.__traceback__)
        raise


def map_tiles(
    process_tile: Callable[[Tile], Result],
    plan: tuple[Sequence[Tile], int],
    on_result: Callable[[Result], None],
    on_progress: Callable[[float], None],
) -> None:
    """Run `process_tile` on a thread pool, for the (tiles, worker count) in `plan`.

    The callbacks run on the calling thread, in tile order. A short queue keeps cancellation fast.
    """
    tiles, worker_count = plan
    pool = ThreadPoolExecutor(worker_count, "siupan", _initialize_worker)
    run_tile = torch.inference_mode()(process_tile)
    futures = (pool.submit(copy_context().run, run_tile, tile) for tile in tiles)
    with limit_torch_threads(1):
        try:
            pending = deque(islice(futures, 3 * worker_count))
            for completed_count in range(1, len(tiles) + 1):
                pending.extend(islice(futures, 1))
                on_result(pending.popleft().result())
                on_progress(completed_count / len(tiles))
        finally:
            pool.shutdown(cancel_futures=True)
