"""Atomic file output, and checks that an output overwrites no input or unrelated file.

An output is written in a hidden, locked staging directory next to it, then renamed. A later run
removes the staging directories of killed processes.
"""

import errno
import fnmatch
import hashlib
import logging
import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import combinations
from os.path import abspath, isfile, realpath  # Path.is_file raises if the name is too long
from pathlib import Path
from typing import NamedTuple, cast

from filelock import FileLock, Timeout

from ..errors import SiupanError, require
from .urls import Url, to_dataset_name

StrPath = str | os.PathLike[str]
Paths = StrPath | Sequence[StrPath]
InputNames = Iterable[StrPath | None]

STAGING_PREFIX, LOCK_NAME, CONTENT_NAME = ".siupan-", "lock", "draft"
# Some network file systems do not share locks, so another host's directory must also be this old.
STALE_AFTER_SECONDS = 6 * 3600
SCANNED_ENTRIES_PER_WRITE = 100  # on average; listing this many costs less than one write
FINGERPRINT_CHUNK_COUNT, FINGERPRINT_CHUNK_BYTES = 16, 1 << 14
SIDECAR_SUFFIXES = ".aux.xml", ".ovr", ".ovr.aux.xml", ".msk", ".msk.ovr"  # opened by GDAL
SHAPEFILE_SUFFIXES = ".shx", ".dbf", ".prj"

logger = logging.getLogger(__name__)
_scans_to_skip: dict[Path, int] = {}  # by directory


class FileFormat(NamedTuple):
    """An output format. An output may replace only a file of the same format."""

    name: str
    suffixes: tuple[str, ...]
    signature: bytes  # regular expression for the first bytes


GEOTIFF = FileFormat("a GeoTIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]")
JSON = FileFormat("JSON", (".json", ".geojson"), rb"\s*\{")
HTML = FileFormat("a web page", (".html", ".htm"), rb"(?i)\s*<(!doctype )?html")
WEIGHTS = FileFormat("a weights file", (".safetensors",), rb"(?s).{8}\{")
# Raster, archive and vector suffixes, which an output of another format must not use.
DATA_SUFFIXES = (
    *(".tif", ".tiff", ".vrt", ".jp2", ".ntf", ".img", ".png", ".jpg", ".jpeg", ".webp", ".pdf"),
    *(".nc", ".hdf", ".zip", ".tar", ".gz", ".tgz", ".gpkg", ".shp"),
)


def to_path_list(paths: Paths) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def is_same_file(first: StrPath, second: StrPath) -> bool:
    """Return whether both paths exist and refer to one file, following links."""
    try:
        return Path(first).samefile(second)
    except (OSError, ValueError):
        return False


def compute_fingerprint(path: Path) -> str:
    """Hash the file size and evenly spaced chunks; a raster is too large to hash completely."""
    size = path.stat().st_size
    digest, last_offset = hashlib.sha256(str(size).encode()), max(size - FINGERPRINT_CHUNK_BYTES, 0)
    with path.open("rb") as file:
        for index in range(FINGERPRINT_CHUNK_COUNT):
            file.seek(last_offset * index // (FINGERPRINT_CHUNK_COUNT - 1))
            digest.update(file.read(FINGERPRINT_CHUNK_BYTES))
    return digest.hexdigest()


def find_local_files(name: StrPath) -> list[Path]:
    """Return the local files that GDAL reads for the dataset `name`.

    For /vsizip/a.zip/b.tif, NETCDF:"a.nc":b or a.gpkg|layername=b, these are the substrings that
    name an existing file.
    """
    if isinstance(text := to_dataset_name(name), Url):
        return []
    if isfile(text):  # noqa: PTH113
        suffixes = SHAPEFILE_SUFFIXES if text.lower().endswith(".shp") else ()
        return [Path(text), *filter(isfile, map(Path(text).with_suffix, suffixes))]
    starts = [match.end() for match in re.finditer(r'^|vsi\w+[/\\]?|://|[{":,]', text)]
    starts += [match.end() for match in re.finditer(r"vsi\w+(?=/[^/])", text)]  # Path merges "//"
    stops = [match.start() for match in re.finditer(r'[/\\}":?!|]|$', text)]
    substrings = (text[start:stop] for start in starts for stop in stops)
    return sorted(set(map(Path, filter(isfile, substrings))))


def check_outputs(inputs: InputNames, *outputs: tuple[StrPath | None, FileFormat]) -> None:
    """Raise `SiupanError` if an output is unwritable, duplicated or has the wrong format."""
    inputs, requested = list(inputs), [(path, kind) for path, kind in outputs if path is not None]
    for (first, _), (second, _) in combinations(requested, 2):
        if realpath(first).casefold() == realpath(second).casefold():
            raise SiupanError(f"Two outputs have the same name, '{second}'; rename one.")
    for path, file_format in requested:
        check_output_path(path, inputs)
        with translate_write_errors(path):
            _check_format(path, file_format)


def check_output_path(path: StrPath, inputs: InputNames = ()) -> None:
    """Raise `SiupanError` if `path` is unwritable, or if writing it would modify an input."""
    with translate_write_errors(path):
        target = Path(realpath(path))
        with suppress(FileNotFoundError, NotADirectoryError):
            target.stat()  # raises ENAMETOOLONG or ELOOP
        _check_inputs_preserved(path, [target, *_list_sidecars(path)], inputs)
        if not target.parent.is_dir():
            raise SiupanError(f"The directory of '{path}' does not exist; create it first.")
        if target.exists() and not target.is_file():
            raise SiupanError(f"The output '{path}' is a directory or device; specify a file name.")
        if not all(os.access(part, os.W_OK) for part in (target, target.parent) if part.exists()):
            raise SiupanError(f"'{path}' or its directory is read-only; choose another path.")


def _list_sidecars(path: StrPath) -> set[Path]:
    names = abspath(path), realpath(path)  # noqa: PTH100  # they differ for a symlink
    return {Path(name + suffix) for name in names for suffix in SIDECAR_SUFFIXES}


def _check_inputs_preserved(path: StrPath, replaced: list[Path], inputs: InputNames) -> None:
    """Raise if the output `path` or a file in `replaced` is an input or an input's sidecar."""
    sources = {file for name in inputs if name is not None for file in find_local_files(name)}
    if any(is_same_file(path, source) for source in sources):
        raise SiupanError(f"The output '{path}' is also an input; choose another name.")
    for source in sorted(sources):
        sidecars = _list_sidecars(source)
        if any(is_same_file(file, source) or file in sidecars for file in replaced):
            message = f"Writing '{path}' would change the input '{source}'; choose another name."
            raise SiupanError(message)


def _check_format(path: StrPath, file_format: FileFormat) -> None:
    (name, suffixes, signature), target = file_format, Path(realpath(path))
    if target.suffix.lower() in suffixes:
        return
    require(
        target.suffix.lower() not in DATA_SUFFIXES,
        f"The output is {name}, so '{path}' would mislead; end it in {suffixes[0]}.",
    )
    if target.exists():
        with target.open("rb") as file:
            header = file.read(256)
        if header and not re.match(signature, header):
            raise SiupanError(f"'{path}' exists and is not {name}; choose another name.")


def create_write_error(path: StrPath, reason: object) -> SiupanError:
    return SiupanError(
        f"Cannot write '{path}' ({reason}); check the free disk space and that no other program "
        "has the file open, or choose another path."
    )


@contextmanager
def translate_write_errors(path: StrPath) -> Iterator[None]:
    """Convert an `OSError` to a `SiupanError` that names the output `path`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            message = f"Cannot write '{path}' ({error.strerror}); choose another name."
            raise SiupanError(message) from error
        raise create_write_error(path, error.strerror or error) from error


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Hold the file lock `path` and yield True, or yield False if another process holds it."""
    lock, is_free = FileLock(path, blocking=False), True
    try:
        lock.acquire()
    except Timeout:
        is_free = False
    except (OSError, NotImplementedError):
        logger.debug("The file system of %s does not support locks", path)
    try:
        yield is_free
    finally:
        lock.release()


def _get_host_prefix() -> str:
    return f"{STAGING_PREFIX}{zlib.crc32(platform.node().encode()) & 0xFFFF:04x}-"


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory under `parent`, and remove it on exit."""
    # A scan lists all of `parent`, so a batch would take quadratic time if every write did one.
    if skip_count := _scans_to_skip.pop(parent, 0):
        _scans_to_skip[parent] = skip_count - 1
    elif skip_count := remove_stale_staging(parent) // SCANNED_ENTRIES_PER_WRITE:
        _scans_to_skip[parent] = skip_count
    # Not mkdtemp: on Windows a file keeps that directory's private ACL when it is moved out.
    directory = parent / f"{_get_host_prefix()}{uuid.uuid4().hex[:8]}"
    try:
        directory.mkdir()
        with try_lock(directory / LOCK_NAME):
            (directory / CONTENT_NAME).mkdir()  # after locking, or another run could remove it
            yield directory / CONTENT_NAME
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_staging(parent: Path) -> int:
    """Remove the staging directories of exited processes; return the entry count of `parent`."""
    names = []
    with suppress(OSError):
        names = os.listdir(parent)  # noqa: PTH208  # much faster than creating a Path for each
    for name in fnmatch.filter(names, f"{STAGING_PREFIX}????-????????"):
        directory, content = parent / name, parent / name / CONTENT_NAME
        with suppress(OSError):  # the lock is held or unsupported, or the directory just vanished
            if content.exists() and (name.startswith(_get_host_prefix()) or _is_idle(content)):
                with FileLock(directory / LOCK_NAME, blocking=False):
                    logger.debug("Removing the stale staging directory %s", directory)
                shutil.rmtree(directory)
    return len(names)


def _is_idle(directory: Path) -> bool:
    modified_time = max(path.stat().st_mtime for path in (directory, *directory.rglob("*")))
    return time.time() - modified_time > STALE_AFTER_SECONDS


class _StagedFile(NamedTuple):
    output: StrPath  # the path that the caller specified
    source: Path
    target: Path


class _Transaction(NamedTuple):
    cleanup: ExitStack  # removes the staging directories
    files: list[_StagedFile]


_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


@contextmanager
def commit_together() -> Iterator[None]:
    """Defer the renames of this thread's `write_atomically` calls until the block succeeds.

    Either every output is replaced or none is. A nested block commits on its own exit.
    """
    with ExitStack() as cleanup:
        transaction = _Transaction(cleanup, [])
        cleanup.callback(_transaction.reset, _transaction.set(transaction))
        yield
        _commit_files(transaction.files)


def _commit_files(files: list[_StagedFile]) -> None:
    """Rename `files`, or restore all targets if one fails, as an open file does on Windows."""
    with ExitStack() as rollback:
        for file in files:
            with translate_write_errors(file.output):
                _copy_permissions(file.target, file.source)
                if file is not files[-1] and file.target.is_file():  # the last needs no rollback
                    backup = file.target.replace(file.source.parent.with_name(uuid.uuid4().hex[:8]))
                    rollback.callback(backup.replace, file.target)
                file.source.replace(file.target)
                rollback.callback(file.target.unlink)
        rollback.pop_all()
    for output in {os.fspath(file.output) for file in files}:
        with translate_write_errors(output):
            for sidecar in filter(isfile, _list_sidecars(output)):
                if not any(is_same_file(sidecar, file.target) for file in files):
                    sidecar.unlink()


def _copy_permissions(previous: Path, replacement: Path) -> None:
    """Keep the group and the mode of the replaced file, where the file system allows it."""
    with suppress(OSError, AttributeError):  # Windows has no chown
        os.chown(replacement, -1, previous.stat().st_gid)
    with suppress(OSError):
        shutil.copymode(previous, replacement)


@contextmanager
def write_atomically(path: StrPath, inputs: InputNames = ()) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises no exception.

    Files created next to it, such as a world file, are moved too, and the previous output's
    sidecars are deleted. The caller wraps its own writes in `translate_write_errors`.
    """
    inputs = list(inputs)
    check_output_path(path, inputs)
    target = Path(realpath(path))
    with nullcontext() if _transaction.get() else commit_together():
        cleanup, files = cast(_Transaction, _transaction.get())
        with translate_write_errors(path):
            staging = cleanup.enter_context(create_staging_directory(target.parent))
        yield staging / target.name
        with translate_write_errors(path):
            extra_names = [file.name for file in staging.iterdir() if file != staging / target.name]
            _check_inputs_preserved(path, [target.with_name(name) for name in extra_names], inputs)
        for name in (*extra_names, target.name):
            files.append(_StagedFile(path, staging / name, target.with_name(name)))


def write_text(path: StrPath, text: str, inputs: InputNames = ()) -> None:
    """Write `text` as UTF-8, atomically."""
    with write_atomically(path, inputs) as temporary_path, translate_write_errors(path):
        temporary_path.write_text(text, encoding="utf-8")
