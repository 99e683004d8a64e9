"""List the files of a product directory or archive, under paths that GDAL can open."""

import io
import json
import logging
import lzma
import os
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from ...errors import SiupanError, require
from ...runtime.files import create_staging_directory
from ...runtime.progress import Progress
from ..validation import create_corrupt_file_error
from .directory_cache import get_or_compute

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_FILE_COUNT = 100_000  # a product has a few hundred files
MAX_METADATA_BYTES = 32 << 20  # the largest real files, with ephemerides, have a few megabytes
# Larger members are extracted, because GDAL inflates a whole member each time that it opens it.
MAX_IN_PLACE_DEFLATED_BYTES = 32 << 20
HEAD_BYTES = 64 << 10  # read to identify a file by its content
DEFLATE_64 = 9  # Windows' zip method for files over 2 GB; GDAL supports it and zipfile does not
# Raised by the standard library for corrupt or encrypted archives and unsupported compression.
READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
)

Opener = Callable[[], IO[bytes] | None]
Skipped = dict[str, str]  # the reason why each path is not used
_DirectoryIndex = dict[str, list[str]]  # the paths of a directory's files, by lower-case name

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ProductFile:
    """A file on disk or in an archive."""

    path: str  # a GDAL path, with forward slashes
    members: Mapping[str, Opener] | None = None  # every file of its archive, by path
    # A cache that the files of one listing share, so that each directory is indexed once.
    directories: dict[str, _DirectoryIndex] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    def read_head(self, size: int) -> bytes:
        """Return at most the first `size` bytes."""
        try:
            file = self.members[self.path]() if self.members else Path(self.path).open("rb")  # noqa: SIM115
            with file or io.BytesIO() as stream:
                return stream.read(size)
        except READ_ERRORS as error:
            raise _create_read_error(self.path, error) from error

    def read_text(self) -> str:
        """Return the content of a non-empty file of at most `MAX_METADATA_BYTES`."""
        content = self.read_head(MAX_METADATA_BYTES + 1)
        if not content:
            raise create_corrupt_file_error(self.path, "it is empty")
        require(
            len(content) <= MAX_METADATA_BYTES,
            f"'{self.path}' is over the limit of {MAX_METADATA_BYTES >> 20} MB for a metadata "
            "file; download the product again.",
        )
        # Only ASCII values matter, so comments may be in any code page, such as GBK.
        return content.decode(json.detect_encoding(content), errors="replace")

    def resolve_href(self, href: str) -> "ProductFile | None":
        """Return the existing local file at `href`, relative to this one, ignoring name case."""
        href = href.replace("\\", "/")
        if href.startswith("//") or "\0" in href:  # Windows would contact the host of a UNC path
            return None
        # normpath would collapse the double slash after a /vsizip/ or /vsitar/ prefix.
        prefix = self.path[: len("/vsizip/")] if self.members else ""
        parent = posixpath.dirname(self.path).removeprefix(prefix)
        path = prefix + posixpath.normpath(posixpath.join(parent, href))
        # Path.is_file would raise for a name that is too long.
        if path in self.members if self.members else os.path.isfile(path):  # noqa: PTH113
            return replace(self, path=path)
        directory, name = posixpath.split(path)
        match = self._index_directory(directory).get(name.lower())
        return replace(self, path=match[0]) if match else None

    def find_sibling(self, *suffixes: str) -> "ProductFile | None":
        """Return the first existing file with this file's stem and one of `suffixes`."""
        siblings = (self.resolve_href(self.stem + suffix) for suffix in suffixes)
        return next(filter(None, siblings), None)

    def list_directory(self, directory: str) -> list["ProductFile"]:
        """Return the files directly in `directory`, on disk or in this file's archive."""
        index = self._index_directory(directory)
        return [replace(self, path=path) for paths in index.values() for path in paths]

    def _index_directory(self, directory: str) -> _DirectoryIndex:
        if self.members and not self.directories:
            self.directories.update(_index_paths(self.members))
        elif not self.members and directory not in self.directories:
            index = get_or_compute(("files", directory), lambda: _index_local_files(directory))
            self.directories[directory] = index
        return self.directories.get(directory, {})


def _index_paths(paths: Iterable[str]) -> dict[str, _DirectoryIndex]:
    directories: dict[str, _DirectoryIndex] = {}
    for path in sorted(paths):
        parent, name = posixpath.split(path)
        directories.setdefault(parent, {}).setdefault(name.lower(), []).append(path)
    return directories


def _index_local_files(directory: str) -> _DirectoryIndex:
    _, _, names = next(os.walk(directory or os.curdir), ("", [], []))
    paths = (posixpath.join(directory, name) for name in names if _is_visible(name))
    return _index_paths(paths).get(directory, {})


class _Member(NamedTuple):
    name: str
    size: int
    open: Opener


def list_files(root: Path, excluded: Path | None = None) -> tuple[list[ProductFile], Skipped]:
    """Return the files under `root`, except hidden and `excluded` ones, and the skipped paths."""
    paths, skipped, real_root = list[str](), Skipped(), root.resolve()
    visited = {excluded.resolve()} - {real_root} if excluded else set()
    queue = deque([(root, real_root)])  # links are last, so that their targets keep their names
    while queue:
        directory, real_path = queue.popleft()
        if real_path in visited or real_path in real_root.parents:
            if directory.is_symlink():
                skipped[directory.as_posix()] = "a link to a directory that is listed or excluded"
            continue
        visited.add(real_path)
        try:
            with os.scandir(directory) as entries:
                visible = {entry.name: entry for entry in entries if _is_visible(entry.name)}
        except OSError as error:
            if directory == root:
                raise _create_read_error(str(root), error) from error
            skipped[directory.as_posix()], visible = f"unreadable: {error.strerror}", {}
        for name, entry in sorted(visible.items()):
            path = directory / name
            if entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110  # Path's can raise
                skipped[path.as_posix()] = "a broken link"
            elif not entry.is_dir():
                paths.append(path.as_posix())
            elif entry.is_symlink():
                queue.append((path, path.resolve()))
            else:
                queue.appendleft((path, real_path / name))
        _check_file_count(root, len(paths))
    return _create_files(paths), skipped


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and not path.is_dir()


def is_extracted(path: Path, image_suffixes: tuple[str, ...]) -> bool:
    """Return whether an archive's images are next to it, or in a directory with its name."""
    stem = path.stem[: -len(".tar")] if path.stem.lower().endswith(".tar") else path.stem

    def has_copy(member: _Member) -> bool:
        copies = (parent / member.name for parent in (path.parent, path.parent / stem))
        for copy in copies:
            if copy.is_file() and copy.stat().st_size == member.size:
                with member.open() or io.BytesIO() as source, copy.open("rb") as file:
                    return source.read(HEAD_BYTES) == file.read(HEAD_BYTES)
        return False

    with suppress(SiupanError, *READ_ERRORS), ExitStack() as stack:
        members, _ = _open_members(path, stack.enter_context(path.open("rb")), stack)
        images = (member for member in members if member.name.lower().endswith(image_suffixes))
        # Reaching the other images of a compressed tar archive would decompress all of it.
        count = None if path.suffix.lower() in (".zip", ".tar") else 1
        checks = map(has_copy, islice(images, count))
        return next(checks, False) and all(checks)
    return False


@contextmanager
def open_archive(path: Path, progress: Progress) -> Iterator[list[ProductFile]]:
    """Yield an archive's files, in place if GDAL can seek in them, else extracted temporarily."""
    with ExitStack() as stack:
        try:
            file, size = stack.enter_context(path.open("rb")), path.stat().st_size
            members, in_place = _open_members(path, file, stack)
            if in_place:
                root = f"/vsi{'zip' if _is_zip(path) else 'tar'}/{path.absolute().as_posix()}"
                openers = {f"{root}/{member.name}": member.open for member in members}
                files = _create_files(openers, openers)
            else:
                # Windows limits paths to 260 characters, so the common directories are omitted.
                prefix = ""
                if _is_zip(path):
                    members = list(members)
                    prefix = get_common_directory(member.name for member in members)
                members = (m._replace(name=m.name.removeprefix(prefix)) for m in members)
                staging = stack.enter_context(create_staging_directory(Path(tempfile.gettempdir())))
                staging.chmod(0o700)
                stack.enter_context(_rename_in_errors(staging, f"{path.as_posix()}/{prefix}"))
                _extract_members(
                    path, members, staging, lambda: progress(file.tell() / size, "Unpacking")
                )
                files, _ = list_files(staging)
        except READ_ERRORS as error:
            raise _create_read_error(str(path), error) from error
        yield files


def get_common_directory(paths: Iterable[str]) -> str:
    """Return the directories that `paths` have in common, with a final slash, or ""."""
    # commonpath would alter URLs and /vsizip// names.
    prefix = os.path.commonprefix(list(paths))  # noqa: RUF071
    return prefix[: prefix.rfind("/") + 1]


def _create_files(
    paths: Iterable[str], members: Mapping[str, Opener] | None = None
) -> list[ProductFile]:
    directories: dict[str, _DirectoryIndex] = {}
    return [ProductFile(path, members, directories) for path in sorted(paths)]


@contextmanager
def _rename_in_errors(directory: Path, prefix: str) -> Iterator[None]:
    """Make error messages name the archive's members instead of their temporary copies."""
    try:
        yield
    except SiupanError as error:
        error.args = (str(error).replace(f"{directory.as_posix()}/", prefix),)
        raise


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _open_members(path: Path, file: IO[bytes], stack: ExitStack) -> tuple[Iterable[_Member], bool]:
    """Return the files of an archive, and whether to read them in place."""
    members, in_place = _open_zip(file, stack) if _is_zip(path) else _open_tar(path, file, stack)
    return _sanitize_members(path, members), in_place


def _open_zip(file: IO[bytes], stack: ExitStack) -> tuple[Iterable[_Member], bool]:
    """Return the files of a zip archive, and whether to read them in place."""
    archive = stack.enter_context(zipfile.ZipFile(file))
    infos = [info for info in archive.infolist() if not info.is_dir()]
    deflated = (info.file_size for info in infos if info.compress_type == zipfile.ZIP_DEFLATED)
    has_space = 2 * sum(info.file_size for info in infos) < _get_free_bytes()
    can_extract = has_space and all(info.compress_type != DEFLATE_64 for info in infos)
    members = [_Member(i.filename, i.file_size, partial(archive.open, i)) for i in infos]
    return members, max(deflated, default=0) <= MAX_IN_PLACE_DEFLATED_BYTES or not can_extract


def _open_tar(path: Path, file: IO[bytes], stack: ExitStack) -> tuple[Iterable[_Member], bool]:
    """Return the regular files of a tar archive, and whether to read them in place."""
    archive = stack.enter_context(tarfile.open(fileobj=file))  # noqa: SIM115
    members = (  # a generator, so that a compressed archive is decompressed in one pass
        _Member(info.name, info.size, partial(archive.extractfile, info))
        for info in islice(archive, 2 * MAX_FILE_COUNT)
        if info.isfile()
    )
    is_uncompressed = path.suffix.lower() == ".tar" and archive.fileobj is file
    # GDAL does not support the PAX headers for long names and large sizes.
    pax_keys = (key for info in islice(archive, 2 * MAX_FILE_COUNT) for key in info.pax_headers)
    return members, is_uncompressed and {"path", "size"}.isdisjoint(pax_keys)


def _sanitize_members(path: Path, members: Iterable[_Member]) -> Iterator[_Member]:
    """Yield `members` with relative names, skipping hidden files and path traversal ("..")."""
    for count, member in enumerate(members, 1):
        _check_file_count(path, count)
        parts = [p for p in member.name.replace("\\", "/").split("/") if p not in ("", ".")]
        has_drive = os.name == "nt" and ":" in member.name
        if parts and all(map(_is_visible, parts)) and not has_drive:
            yield member._replace(name="/".join(parts))


def _extract_members(
    path: Path, members: Iterable[_Member], directory: Path, on_chunk: Callable[[], None]
) -> None:
    logger.debug("Extracting %s into %s", path, directory)
    for member in members:
        require(
            member.size < _get_free_bytes(),
            f"'{tempfile.gettempdir()}' has too little free space to extract '{path}'; extract "
            "it elsewhere and specify that directory.",
        )
        target = directory / member.name
        target.parent.mkdir(parents=True, exist_ok=True)
        with member.open() or io.BytesIO() as source, target.open("wb") as destination:
            while chunk := source.read(MAX_IN_PLACE_DEFLATED_BYTES):
                destination.write(chunk)
                on_chunk()


def _get_free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _check_file_count(path: Path, count: int) -> None:
    if count > MAX_FILE_COUNT:
        raise SiupanError(f"'{path}' contains over {MAX_FILE_COUNT:,} files; specify one product.")


def _create_read_error(path: str, error: Exception) -> SiupanError:
    if isinstance(error, OSError) and error.strerror:
        return SiupanError(f"Cannot read '{path}' ({error.strerror}); check the path.")
    reason = str(error).splitlines()[0].rstrip(":") if str(error) else "unexpected end of file"
    return create_corrupt_file_error(path, reason)
