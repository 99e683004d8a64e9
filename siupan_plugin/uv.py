"""Download and run the pinned release of uv, the package installer that setup uses."""

from __future__ import annotations

import hashlib
import html
import io
import os
import re
import sys
import zipfile
from pathlib import Path
from urllib.parse import urljoin

from qgis.core import QgsProcessingException, QgsProcessingFeedback

from .child_process import build_child_environment, run_child
from .interpreter import get_managed_interpreter, get_setup_directory
from .network import DownloadSources, build_proxy_variables, download_url, get_hostname
from .resources import RESOURCE_DIRECTORY, tr

MEGABYTES_PER_UNIT = {"KiB": 2**10 / 1e6, "MiB": 2**20 / 1e6, "GiB": 2**30 / 1e6}
DOWNLOAD_PROGRESS_PERCENT = 90  # the rest of the progress bar is for installation and testing


class Uv:
    """Runs uv with its cache and its Python downloads inside the QGIS profile."""

    def __init__(
        self, platform_key: str, sources: DownloadSources, feedback: QgsProcessingFeedback
    ) -> None:
        self.sources = sources
        self.cache_directory = get_setup_directory() / "downloads"
        self._executable = _fetch_executable(platform_key, sources.index, feedback)
        self._feedback = feedback
        self._environment = {
            "UV_SYSTEM_CERTS": "1",  # a corporate proxy's certificate is in the system trust store
            "UV_HTTP_TIMEOUT": "300",
            **build_child_environment(),
            **build_proxy_variables(sources.all_urls),
            "UV_DEFAULT_INDEX": sources.index,
            "UV_CACHE_DIR": str(self.cache_directory),
            "UV_PYTHON_INSTALL_DIR": str(get_setup_directory() / "python"),
            "NO_COLOR": "1",
        }
        self._environment.pop("UV_TORCH_BACKEND", None)  # would override the selected build
        if sources.python_mirror:
            self._environment["UV_PYTHON_INSTALL_MIRROR"] = sources.python_mirror
        # On Linux, QGIS's interpreter also runs standalone, which avoids downloading one.
        if sys.platform == "linux":
            search_path = [str(Path(sys.base_prefix, "bin")), *os.get_exec_path(self._environment)]
            self._environment["PATH"] = os.pathsep.join(search_path)

    def run_command(self, *arguments: str, silent: bool = False) -> bool:
        """Return whether the command succeeded. Its output is logged unless `silent`."""
        handler = (lambda line: None) if silent else DownloadProgress(self._feedback).handle_line
        command = [str(self._executable), *arguments]
        return run_child(command, self._environment, self._feedback, handler, handler) == 0

    def install_packages(self, *arguments: str, silent: bool = False) -> bool:
        """Return whether installation succeeded. Wheels only: users may have no compiler."""
        options = "--python", str(get_managed_interpreter()), "--only-binary=:all:"
        return self.run_command("pip", "install", *options, *arguments, silent=silent)

    def has_packages(self, *arguments: str) -> bool:
        """Return whether the packages are already installed, without network access."""
        return self.install_packages(*arguments, "--check", "--offline", silent=True)


class DownloadProgress:
    """Derives progress from uv's log, which reports the size and completion of large downloads."""

    def __init__(self, feedback: QgsProcessingFeedback) -> None:
        self._feedback = feedback
        self._package_megabytes: dict[str, float] = {}
        self._completed_megabytes = 0.0

    def handle_line(self, line: str) -> None:
        if match := re.match(r"Downloading (\S+).* \(([\d.]+)([KMG]iB)\)", line):
            package, size, unit = match.groups()
            self._package_megabytes[package] = float(size) * MEGABYTES_PER_UNIT[unit]
        elif match := re.match(r"\s*Downloaded (\S+)", line):
            package = match[1]
            self._completed_megabytes += self._package_megabytes.get(package, 0)
            completed, total = self._completed_megabytes, sum(self._package_megabytes.values())
            total = max(total, 1)
            self._feedback.setProgress(DOWNLOAD_PROGRESS_PERCENT * completed / total)
            self._feedback.pushInfo(tr("{:.0f} of {:.0f} MB: {}").format(completed, total, package))
        else:
            self._feedback.pushConsoleInfo(line)


def read_pinned_wheel(platform_key: str) -> tuple[str, str]:
    """Return the SHA-256 digest and the file name of uv's wheel for the platform."""
    lines = (RESOURCE_DIRECTORY / "uv-wheels.txt").read_text(encoding="utf-8").splitlines()
    _, digest, name = next(line for line in lines if line.startswith(f"{platform_key} ")).split()
    return digest, name


def _fetch_executable(platform_key: str, index_url: str, feedback: QgsProcessingFeedback) -> Path:
    """Return the path of the uv executable, downloading it first if it is missing."""
    digest, wheel_name = read_pinned_wheel(platform_key)
    version = wheel_name.split("-")[1]
    executable_name = "uv.exe" if sys.platform == "win32" else "uv"
    executable = get_setup_directory() / f"uv-{version}" / executable_name
    if executable.exists():
        return executable
    feedback.setProgressText(tr("Downloading the installer, uv {} (under 20 MB)").format(version))
    wheel = download_url(_find_wheel_url(index_url, wheel_name, feedback), feedback)
    if hashlib.sha256(wheel).hexdigest() != digest:
        message = tr(
            "The downloaded {} does not match its pinned SHA-256 checksum. Run setup again, or "
            'set "Package index" to another URL.'
        )
        raise QgsProcessingException(message.format(wheel_name))
    executable.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = executable.with_suffix(".part")
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        temporary_path.write_bytes(archive.read(f"uv-{version}.data/scripts/{executable_name}"))
    temporary_path.chmod(0o700)
    return temporary_path.replace(executable)


def _find_wheel_url(index_url: str, wheel_name: str, feedback: QgsProcessingFeedback) -> str:
    page_url = f"{index_url.rstrip('/')}/uv/"
    page = download_url(page_url, feedback).decode(errors="replace")
    match = re.search(rf"""href=["']([^"'#]*{re.escape(wheel_name)}[^"'#]*)""", page)
    if match is None:
        message = tr('The index at {} does not list {}. Set "Package index" to another URL.')
        raise QgsProcessingException(message.format(get_hostname(index_url), wheel_name))
    return urljoin(page_url, html.unescape(match[1]))
