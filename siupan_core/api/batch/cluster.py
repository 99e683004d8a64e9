"""Run the rows of a batch on a Dask cluster whose workers share the client's file system."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...errors import SiupanError
from ...options import MAX_THREADS
from ...runtime.files import remove_stale_staging
from ...runtime.process import POLL_INTERVAL_SECONDS
from ...runtime.progress import ignore_progress
from .job import BatchOptions, format_row_error, run_row
from .manifest import Row
from .results import RowResult

try:
    import distributed
except ImportError as error:
    message = "A scheduler needs Dask, which is not installed; install siupan with its dask extra."
    raise SiupanError(message) from error

CONNECT_TIMEOUT_SECONDS = 10
REASSIGN_SECONDS = 10  # twice the longest heartbeat interval, by which a worker's state can lag
MAX_PLACEHOLDER_COUNT = 1000  # also the most threads that a batch requests of an adaptive cluster
TASK_PREFIX = "siupan"  # Dask estimates a task's duration from others with the same key prefix

_job_lock = threading.Lock()  # a job uses all the threads and memory of a worker


@dataclass
class _Assignment:
    row: Row
    worker: str  # the last known address
    active_time: float  # when the row was last not waiting on a paused worker


class _Dispatcher:
    """Keeps one row on each worker. Dask alone would send more to a worker with spare threads."""

    def __init__(self, client: Any, rows: Sequence[Row], run_task: Callable[[Row], RowResult]):
        self.queue, self.assignments = deque(rows), dict[Any, _Assignment]()
        self._client, self._run_task, self._has_result = client, run_task, threading.Event()
        # An adaptive cluster scales by its pending tasks. These require a resource that no worker
        # has, so they represent the queue without ever running.
        indices = range(min(len(rows), MAX_PLACEHOLDER_COUNT))
        keywords = {"key": TASK_PREFIX, "pure": False, "resources": {"siupan-placeholder": 1}}
        self._placeholders = client.map(abs, indices, **keywords)

    def assign_rows(self, timeout: float) -> tuple[int, int]:
        """Submit a row to each idle worker. Return the numbers of usable and of all workers."""
        client, now = self._client, time.monotonic()
        workers = client.sync(client.scheduler.identity, callback_timeout=timeout)["workers"]
        tasks = client.sync(client.scheduler.processing, callback_timeout=timeout)
        locations = {key: worker for worker, keys in tasks.items() for key in keys}
        running = {address for address, state in workers.items() if state["status"] == "running"}
        # A paused worker finishes the task that it has started, but starts no other.
        usable = running | {address for address, state in workers.items() if _is_executing(state)}
        for future, assignment in list(self.assignments.items()):
            assignment.worker = locations.get(future.key, assignment.worker)
            if future.done() or assignment.worker in usable or assignment.worker not in workers:
                assignment.active_time = now
            elif now - assignment.active_time > REASSIGN_SECONDS:
                self.queue.appendleft(self.assignments.pop(future).row)
                future.release()
        idle = running - {assignment.worker for assignment in self.assignments.values()}
        for worker in sorted(idle)[: len(self.queue)]:
            row, key = self.queue.popleft(), f"{TASK_PREFIX}-{uuid.uuid4().hex}"
            affinity = {"workers": worker, "allow_other_workers": True}
            future = client.submit(self._run_task, row, key=key, **affinity)
            future.add_done_callback(lambda _: self._has_result.set())
            self.assignments[future] = _Assignment(row, worker, now)
        while len(self._placeholders) > len(self.queue):
            self._placeholders.pop().release()
        return len(usable), len(workers)

    def collect_results(self) -> list[RowResult]:
        """Return the results that are ready, after waiting briefly for one."""
        self._has_result.wait(POLL_INTERVAL_SECONDS)
        self._has_result.clear()
        results = []
        for future in [future for future in self.assignments if future.done()]:
            with suppress(TimeoutError):  # the worker died with the result, so Dask repeats the row
                results.append(_get_result(future, self.assignments[future].row))
                del self.assignments[future]
                future.release()
        return results


def run_on_cluster(
    address: str,
    rows: Sequence[Row],
    options: BatchOptions,
    on_result: Callable[[RowResult], None],
    on_status: Callable[[str], None],
    timeout: float,
) -> None:
    """Call `on_result` for each row. Raise if no worker is usable for `timeout` seconds."""
    # Dask would log tracebacks for the connection errors that are raised as SiupanError.
    silence_logging = distributed.utils.silence_logging_cmgr(logging.CRITICAL)
    with silence_logging, _connect_client(address) as client:
        run_task = partial(_run_on_worker, options=options, lock_timeout=timeout)
        with _translate_scheduler_errors(address):
            dispatcher, usable_time = _Dispatcher(client, rows, run_task), time.monotonic()
        while dispatcher.queue or dispatcher.assignments:
            with _translate_scheduler_errors(address):
                usable_count, worker_count = dispatcher.assign_rows(timeout)
                results = dispatcher.collect_results()
            for result in results:
                on_result(result)
            if usable_count or results:
                on_status(f"Fusing on {usable_count} worker(s)")
                usable_time = time.monotonic()
            elif time.monotonic() - usable_time > timeout:
                raise _create_timeout_error(address, worker_count, timeout)
            else:
                paused = f": {worker_count} paused at the memory limit" if worker_count else ""
                on_status(f"Waiting for a worker{paused}")
    for directory in {row.output.parent for row in rows}:
        remove_stale_staging(directory)  # left by killed workers


@contextmanager
def _connect_client(address: str) -> Iterator[Any]:
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise SiupanError(
            f"Cannot connect to a Dask scheduler at '{address}' ({error}); check that it is "
            "running, and that the address has the form tcp://HOST:8786."
        ) from error
    try:
        yield client
    finally:
        with suppress(OSError):  # the scheduler is unresponsive
            client.close()  # type: ignore[no-untyped-call]


@contextmanager
def _translate_scheduler_errors(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the type depends on when the connection was lost
        raise SiupanError(
            f"The scheduler at '{address}' was lost or rejected a task ({error}); check that it "
            "runs with SIUPan installed, then run the list again to finish it."
        ) from error


def _create_timeout_error(address: str, worker_count: int, timeout: float) -> SiupanError:
    problem, remedy = "has had no worker", "start one or raise --worker-timeout"
    if worker_count:
        problem = "has had only workers that are paused at their memory limit"
        remedy = "restart them with a higher --memory-limit"
    return SiupanError(
        f"The scheduler at '{address}' {problem} for {timeout:g} s; {remedy}, then run the list "
        "again to finish it."
    )


def _is_executing(worker_state: dict[str, Any]) -> bool:
    return bool(worker_state["metrics"].get("task_counts", {}).get("executing"))


def _run_on_worker(row: Row, options: BatchOptions, lock_timeout: float) -> RowResult:
    fuse_options, output_options = options
    threads = fuse_options.threads or min(distributed.get_worker().state.nthreads, MAX_THREADS)
    fuse_options = replace(fuse_options, threads=threads)
    with _job_lock:
        return run_row(row, (fuse_options, output_options), ignore_progress, lock_timeout)


def _get_result(future: Any, row: Row) -> RowResult:
    if future.status == "cancelled":
        raise ConnectionError("the task was cancelled")
    if (error := future.exception(CONNECT_TIMEOUT_SECONDS)) is None:
        return future.result(CONNECT_TIMEOUT_SECONDS)
    if isinstance(error, distributed.KilledWorker):
        return row.create_failed_result("Every worker died on this pair; check their memory limit.")
    return row.create_failed_result(format_row_error(error))
