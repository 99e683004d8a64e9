"""Run a subprocess isolated from QGIS's libraries, with line-by-line output and cancellation."""

from __future__ import annotations

import contextlib
import os
import queue
import subprocess  # nosec B404
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from qgis.core import QgsApplication, QgsProcessingException, QgsProcessingFeedback

from .resources import tr

LineHandler = Callable[[str], None]

POLL_INTERVAL_SECONDS = 0.1
# Timeouts for a cancelled child to exit. The GUI must stay responsive, whereas a script that calls
# qgis_process relies on the child having exited.
GUI_EXIT_TIMEOUT_SECONDS = 1.5
HEADLESS_EXIT_TIMEOUT_SECONDS = 30

# If inherited, these make the child load QGIS's modules, native libraries or data files.
QGIS_VARIABLES = frozenset(
    {
        "CONDA_PREFIX",
        "DYLD_FALLBACK_LIBRARY_PATH",
        "DYLD_FRAMEWORK_PATH",
        "DYLD_INSERT_LIBRARIES",
        "DYLD_LIBRARY_PATH",
        "GDAL_DATA",
        "GDAL_DRIVER_PATH",
        "GEOTIFF_CSV",
        "LD_LIBRARY_PATH",
        "LD_PRELOAD",
        "PROJ_DATA",
        "PROJ_LIB",
        "VIRTUAL_ENV",
        "__PYVENV_LAUNCHER__",
    }
)


def build_child_environment(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return `inherited` without the variables and search paths that refer to QGIS's libraries."""
    environment = {
        name: value
        for name, value in inherited.items()
        if name not in QGIS_VARIABLES and not name.startswith("PYTHON")
    }
    # QGIS for Windows prepends its own DLLs and certificates. PyTorch fails to load with them.
    if root := inherited.get("OSGEO4W_ROOT"):
        for name in ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE"):
            paths = environment.pop(name, "").split(os.pathsep)
            if external_paths := [path for path in paths if path and not _is_subpath(path, root)]:
                environment[name] = os.pathsep.join(external_paths)
    return {**environment, "PYTHONUTF8": "1"}


def _is_subpath(path: str, directory: str) -> bool:
    # realpath also expands the Windows 8.3 short names that QGIS's launcher uses.
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))


def run_child(
    command: Sequence[str],
    environment: Mapping[str, str],
    feedback: QgsProcessingFeedback,
    on_stdout: LineHandler,
    on_stderr: LineHandler,
    *,
    exits_on_stdin_eof: bool = False,
) -> int:
    """Run `command` and return its exit code. Raise QgsProcessingException if cancelled.

    If `exits_on_stdin_eof`, cancellation closes the child's stdin instead of terminating it, so
    that it can delete its temporary files.
    """
    process = _start_process(command, environment)
    line_queue: queue.SimpleQueue[tuple[LineHandler, str] | None] = queue.SimpleQueue()

    def enqueue_lines(stream: IO[str], handler: LineHandler) -> None:
        with stream:
            for line in stream:
                line_queue.put((handler, line.rstrip()))
        line_queue.put(None)  # EOF

    for arguments in ((process.stdout, on_stdout), (process.stderr, on_stderr)):
        threading.Thread(target=enqueue_lines, args=arguments, daemon=True).start()
    try:
        open_stream_count = 2
        while open_stream_count:
            raise_if_cancelled(feedback)
            with contextlib.suppress(queue.Empty):
                if item := line_queue.get(timeout=POLL_INTERVAL_SECONDS):
                    handler, line = item
                    handler(line)
                else:
                    open_stream_count -= 1
        return process.wait()
    finally:
        if process.stdin:
            process.stdin.close()
        if not exits_on_stdin_eof:
            process.terminate()
        timeout = HEADLESS_EXIT_TIMEOUT_SECONDS if _is_headless() else GUI_EXIT_TIMEOUT_SECONDS
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)


def _start_process(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[str]:
    creation_flags = 0
    if sys.platform == "win32":
        creation_flags = subprocess.CREATE_NO_WINDOW
    try:
        # An argument list without a shell: user input is never interpreted.
        return subprocess.Popen(  # nosec B603
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            creationflags=creation_flags,
            start_new_session=True,  # a signal to QGIS's process group must not skip the cleanup
        )
    except OSError as error:
        message = tr(
            '{} cannot be started ({}). Run "Set up SIUPan" with "Reinstall" checked, or select a '
            "working interpreter."
        )
        raise QgsProcessingException(message.format(command[0], error.strerror)) from error


def raise_if_cancelled(feedback: QgsProcessingFeedback) -> None:
    """Raise if cancelled, because qgis_process exits with 0 if a cancelled algorithm returns."""
    # qgis_process receives SIGINT only through its event loop.
    if _is_headless():
        QgsApplication.processEvents()
    if feedback.isCanceled():
        raise QgsProcessingException(tr("Cancelled."))


def _is_headless() -> bool:
    return QgsApplication.platform() == "qgis_process"
