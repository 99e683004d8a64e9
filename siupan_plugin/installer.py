"""Create the managed environment in the QGIS profile and install the engine's dependencies."""

from __future__ import annotations

import shutil

from qgis.core import QgsProcessingException, QgsProcessingFeedback

from .interpreter import (
    REQUIREMENTS_PATH,
    get_managed_environment,
    get_managed_interpreter,
    get_ready_marker,
    read_pinned_versions,
)
from .network import DownloadSources, get_hostname
from .resources import PLUGIN_DIRECTORY, tr
from .torch_build import (
    CPU_BUILD,
    PYTHON_PLATFORMS,
    detect_gpu,
    detect_platform,
    get_pypi_build,
    is_macos_before_14,
    select_build,
)
from .uv import Uv

SUPPORTED_PYTHON_VERSIONS = ">=3.11,<3.15"  # every pinned package has wheels for these
DOWNLOADED_PYTHON_VERSION = "3.11"  # the version that the tests run on


def install_engine(
    sources: DownloadSources, cpu_only: bool, reinstall: bool, feedback: QgsProcessingFeedback
) -> None:
    """Install the missing packages. Completed downloads stay cached until installation succeeds."""
    platform_key = detect_platform()
    uv = Uv(platform_key, sources, feedback)
    if reinstall or not get_managed_interpreter().exists():
        _create_environment(uv, platform_key, feedback)
    packages = select_packages(uv, platform_key, cpu_only, feedback)
    feedback.setProgressText(tr("Downloading and installing PyTorch, rasterio and dependencies"))
    # Without --exact, the CUDA libraries of two builds would overwrite each other's files.
    if not (
        uv.has_packages(*packages)
        or uv.install_packages(*packages, "--exact", "--compile-bytecode")
    ):
        message = tr(
            "The installer failed; see the log above. Check the network, the proxy under Settings "
            "> Options > Network and the free disk space, then run setup again. Completed "
            "downloads are cached."
        )
        raise QgsProcessingException(message)
    # On Windows a virus scanner may still lock a file. The next setup deletes the remainder.
    shutil.rmtree(uv.cache_directory, ignore_errors=True)


def select_packages(
    uv: Uv, platform_key: str, cpu_only: bool, feedback: QgsProcessingFeedback
) -> list[str]:
    """Return the `uv pip install` arguments for the package versions and the PyTorch build."""
    if is_macos_before_14():
        message = tr(
            "The pinned versions of PyTorch and rasterio require macOS 14, so the newest "
            "compatible versions are installed."
        )
        feedback.pushWarning(message)
        return ["--requirement", str(PLUGIN_DIRECTORY / "pyproject.toml")]

    feedback.setProgressText(tr("Selecting the PyTorch build for this machine"))
    build, fallback_reason = select_build(platform_key, None if cpu_only else detect_gpu(feedback))
    if fallback_reason:
        feedback.pushWarning(tr("{} SIUPan will use the CPU.").format(fallback_reason))
    feedback.pushInfo(tr("PyTorch build: {}").format(build))
    requirements = ["--requirement", str(REQUIREMENTS_PATH)]
    version, pypi_build = read_pinned_versions()["torch"], get_pypi_build(platform_key)
    if build == pypi_build:
        return [*requirements, f"torch==={version}"]  # `==` would match any installed build
    # --find-links takes only torch from PyTorch's index; CUDA libraries can come from a mirror.
    links_url = uv.sources.get_torch_links_url(build)
    packages = [*requirements, f"torch=={version}+{build}", "--find-links", links_url]
    if uv.install_packages(*packages, "--dry-run", "--quiet"):
        return packages
    hostname = get_hostname(uv.sources.torch_index)
    if cpu_only:
        message = tr(
            "The CPU build of PyTorch is not available from {}; see the log above. Allow that "
            'host, set "PyTorch index" to a mirror, or uncheck "CPU only" to install the package '
            "index's build (about 3 GB)."
        )
        raise QgsProcessingException(message.format(hostname))
    limitation = (
        tr("cannot use a GPU")
        if pypi_build == CPU_BUILD
        else tr("is about 3 GB and requires a Turing or newer GPU with driver 580 or later")
    )
    message = tr(
        "The {} build of PyTorch is not available from {}. If PyTorch is missing, it is installed "
        "from the package index, whose build {}."
    )
    feedback.pushWarning(message.format(build, hostname, limitation))
    return requirements


def _create_environment(uv: Uv, platform_key: str, feedback: QgsProcessingFeedback) -> None:
    """Create the environment from a supported local Python, or else from one that uv downloads."""

    def create_venv(version: str, *arguments: str, silent: bool = False) -> bool:
        # The platform suffix excludes 32-bit interpreters and those of other architectures.
        request = f"--python=cpython-{version}-{PYTHON_PLATFORMS[platform_key]}"
        command = "venv", "--clear", "--force", "--no-project", str(directory), request
        return uv.run_command(*command, *arguments, silent=silent)

    directory = get_managed_environment()
    feedback.setProgressText(tr("Creating a Python environment in {}").format(directory))
    get_ready_marker().unlink(missing_ok=True)
    if create_venv(SUPPORTED_PYTHON_VERSIONS, "--no-python-downloads", silent=True):
        return
    if not create_venv(DOWNLOADED_PYTHON_VERSION):
        message = tr(
            "Python {} could not be downloaded from {} and installed; see the log above. Allow "
            'that host, set "Python mirror", or install that version yourself, then run setup '
            "again."
        )
        hostnames = tr(" or ").join(map(get_hostname, uv.sources.python_urls))
        raise QgsProcessingException(message.format(DOWNLOADED_PYTHON_VERSION, hostnames))
