"""The time, peak memory and temporary storage of a command. A megabyte is 2 ** 20 bytes."""

import json
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MEGABYTE = 1 << 20
POLL_SECONDS = 0.05


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory_mb: float  # peak resident
    temporary_mb: float  # peak size of the open files that have no name, on Linux


def measure_command(*arguments: object) -> Usage:
    """A child's peak memory includes its parent's at the fork, so a small process starts it."""
    command = sys.executable, __file__, *map(str, arguments)
    return Usage(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def _measure_child(command: list[str]) -> Usage:
    start_time, temporary_bytes = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.returncode is None:
        with suppress(OSError):  # the process has closed a file
            statuses = (path.stat() for path in Path(f"/proc/{process.pid}/fd").glob("*"))
            byte_count = sum(status.st_size for status in statuses if status.st_nlink == 0)
            temporary_bytes = max(temporary_bytes, byte_count)
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
    if process.returncode:
        sys.exit(f"{command} exited with code {process.returncode}")
    seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    memory_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Usage(seconds, cpu_seconds, memory_bytes / MEGABYTE, temporary_bytes / MEGABYTE)


if __name__ == "__main__":
    print(json.dumps(_measure_child(sys.argv[1:])))
