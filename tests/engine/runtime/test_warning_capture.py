"""Warnings are attributed to the job that issued them."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from siupan_core import SiupanWarning
from siupan_core.runtime.thread_pool import map_tiles
from siupan_core.runtime.warning_capture import capture_warnings

TIMEOUT_SECONDS = 60


def test_capture_warnings_separates_overlapping_jobs():
    """The first job starts, the second starts, the first ends, and the second ends."""
    original_state = list(warnings.filters), warnings.showwarning
    is_started, first_done = [threading.Event(), threading.Event()], threading.Event()

    def run_job(index):
        assert index == 0 or is_started[0].wait(TIMEOUT_SECONDS)
        with capture_warnings() as messages:
            is_started[index].set()
            assert (is_started[1], first_done)[index].wait(TIMEOUT_SECONDS)
            warnings.warn(f"job {index}", SiupanWarning, stacklevel=1)
        first_done.set()
        return messages

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_job, (0, 1))) == [["job 0"], ["job 1"]]
    assert (warnings.filters, warnings.showwarning) == original_state


def test_capture_warnings_includes_worker_threads():
    def process_tile(tile):
        warnings.warn(tile, SiupanWarning, stacklevel=1)

    with capture_warnings() as messages:
        map_tiles(process_tile, (["a", "b", "a"], 1), lambda _: None, lambda _: None)
    assert messages == ["a", "b"]
