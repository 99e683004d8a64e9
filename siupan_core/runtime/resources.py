"""The CPU cores and memory available to this process, within its cgroup and resource limits."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
THREAD_OVERHEAD_BYTES = 32 << 20  # stack and per-thread library buffers
MEMORY_FRACTION = 0.6  # of the available memory; the rest is for GDAL's cache and other programs
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup (v1 or v2) and of its ancestors."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / path for path in (group, *group.parents))


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1]
    for directory in _iterate_cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other cgroup version, or no limit
                text = " ".join((directory / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def get_worker_count(requested_count: int | None) -> int:
    """Return `requested_count` capped at the core count, since extra threads only use memory."""
    return min(requested_count or sys.maxsize, get_core_count())


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, counting the page cache as free."""
    free_bytes = [psutil.virtual_memory().available]
    for directory in _iterate_cgroups("memory"):
        for limit_name, key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):  # the other cgroup version, or no limit
                usage = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                free_bytes.append(int((directory / limit_name).read_text()) - int(usage[key]))
    if sys.platform == "linux":
        process = psutil.Process()
        memory = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used)
    return min(free_bytes)


def limit_workers_by_memory(worker_count: int, bytes_per_worker: int) -> int:
    """Return how many of `worker_count` workers fit in the available memory, possibly 0."""
    budget = MEMORY_FRACTION * get_available_memory()
    return min(worker_count, max(int(budget / (bytes_per_worker + THREAD_OVERHEAD_BYTES)), 0))


def configure_allocator() -> None:
    """Make glibc reuse freed memory, which avoids page faults for every tile's arrays.

    The setting is process-wide, so only entry points may call this, never the Python API.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_ARENA_MAX, 1)  # per-thread arenas unmap large blocks despite M_MMAP_MAX
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
