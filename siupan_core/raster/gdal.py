"""GDAL's configuration, block cache and error log, as context managers."""

import ctypes
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio._base
from rasterio._err import CPLE_BaseError  # raised by public calls, but not exported
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from ..runtime.warning_capture import add_warning_filter

Dataset = Any  # rasterio has no type annotations
GDAL_ERRORS = (RasterioError, CPLE_BaseError, CRSError)

MIN_CACHE_BYTES = 4 << 20  # small, because cached blocks fragment the heap
MAX_CACHE_BYTES = 320 << 20

# GDAL has no option that disables the network. Its remote file systems serve only the allowed
# filename, and other requests fail before connecting because curl rejects the proxy scheme. Hosts
# in NO_PROXY bypass the proxy, so `check_sidecars` rejects sidecars that could name one. Without
# a directory listing, GDAL probes only the sidecar names that are checked there.
OFFLINE_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://none",
    "GDAL_HTTPS_PROXY": "offline://none",
}

_lock = threading.RLock()  # loggers and the cache size are process-wide
_cache_reservations: list[int] = []
_original_cache_bytes = 0
_original_log_levels: dict[str, int] = {}


def create_env(offline: bool = False, **options: str) -> Any:
    """Return the `rasterio.Env` for this thread, which also keeps GDAL's messages off stderr."""
    # By default, the missing part of a truncated JPEG is read as gray.
    options |= OFFLINE_OPTIONS if offline else {}
    return rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, **options)


def load_library(name: str) -> ctypes.CDLL:
    """Return a native library that rasterio has loaded, such as "gdal"."""
    path = Path(rasterio._base.__file__)  # a POSIX loader also searches its dependencies
    if os.name == "nt":
        path = next(
            path.parent.with_name("rasterio.libs").glob(f"{name}*.dll"), Path(f"{name}.dll")
        )
    return ctypes.CDLL(str(path))


def open_dataset(name: str, mode: str = "r", **profile: Any) -> Dataset:
    with _lock, add_warning_filter("ignore", NotGeoreferencedWarning):
        return rasterio.open(name, mode, **profile)


def open_reader(name: str, drivers: Sequence[str] | None) -> Dataset:
    """Open `name` with a list of `drivers`, which `rasterio.open` rejects. Needs `create_env`."""
    with _lock, add_warning_filter("ignore", NotGeoreferencedWarning):
        return DatasetReader(name, driver=drivers and list(drivers), sharing=False)


def format_error(error: BaseException | str) -> str:
    """Return the root cause of `error` on one line, without a final period."""
    while isinstance(error, BaseException) and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split()).rstrip(".")


@contextmanager
def reserve_cache(byte_count: int) -> Iterator[None]:
    """Size GDAL's block cache to the sum of all reservations, instead of 5% of the memory."""
    global _original_cache_bytes

    def resize_cache() -> None:
        total = min(MIN_CACHE_BYTES + sum(_cache_reservations), MAX_CACHE_BYTES)
        set_gdal_config("GDAL_CACHEMAX", total if _cache_reservations else _original_cache_bytes)

    with _lock:
        if not _cache_reservations:
            _original_cache_bytes = get_gdal_config("GDAL_CACHEMAX")
        _cache_reservations.append(byte_count)
        resize_cache()
    try:
        yield
    finally:
        with _lock:
            _cache_reservations.remove(byte_count)
            resize_cache()


class GdalLogCapture(logging.Filter):
    """Collects the GDAL errors and warnings that rasterio logs in the creating thread."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._thread = threading.get_ident()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.thread != self._thread or not isinstance(record.args, tuple) or not record.args:
            return True
        if str(record.msg).startswith("GDAL signalled an error"):
            self.errors.append(format_error(str(record.args[-1])))
        elif record.levelno >= logging.WARNING:
            self.warnings.append(format_error(str(record.args[-1])))
        return False


@contextmanager
def capture_errors(options: Mapping[str, str] | None = None) -> Iterator[GdalLogCapture]:
    """Collect this thread's GDAL errors. One that is raised is suppressed and listed first."""
    capture = GdalLogCapture()
    loggers = [logging.getLogger(name) for name in ("rasterio._env", "rasterio._err")]
    with _lock:
        for logger in loggers:
            _original_log_levels.setdefault(logger.name, logger.level)
            logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))  # errors log as INFO
            logger.filters = [*logger.filters, capture]  # another thread may be iterating the list
    try:
        with create_env(False, **options or {}):
            yield capture
    except GDAL_ERRORS as error:
        capture.errors.insert(0, format_error(error))
    finally:
        with _lock:
            for logger in loggers:
                logger.filters = [other for other in logger.filters if other is not capture]
                if not any(isinstance(other, GdalLogCapture) for other in logger.filters):
                    logger.setLevel(_original_log_levels.pop(logger.name))
