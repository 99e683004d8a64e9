"""Select the build of the pinned PyTorch version from the platform, the GPU and its driver."""

from __future__ import annotations

import platform
import re
import shutil
import sys
from dataclasses import dataclass

from qgis.core import QgsProcessingException, QgsProcessingFeedback

from .child_process import build_child_environment, run_child
from .resources import tr

Version = tuple[int, ...]


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU. The versions are empty if the driver does not report them."""

    name: str
    compute_capability: Version = ()
    driver_version: Version = ()


@dataclass(frozen=True)
class CudaBuild:
    name: str
    min_capability: Version
    max_major_capability: int
    min_driver_version: Version


CPU_BUILD = "cpu"
# The platforms for which PyTorch has wheels, with uv's name for each in a Python request.
PYTHON_PLATFORMS = {
    "darwin-arm64": "macos-aarch64-none",
    "linux-aarch64": "linux-aarch64-gnu",
    "linux-x86_64": "linux-x86_64-gnu",
    "win32-amd64": "windows-x86_64-none",
}
# By platform, newest first. The compute capabilities are from PYTORCH_RELEASES_CODE_CC in
# torch/cuda/__init__.py, and the driver versions from CUDA's minor version compatibility table.
CUDA_BUILDS = {
    "linux-aarch64": (
        CudaBuild("cu130", (8, 0), 12, (580,)),
        CudaBuild("cu126", (8, 0), 9, (525, 60)),
    ),
    "linux-x86_64": (
        CudaBuild("cu130", (7, 5), 12, (580,)),
        CudaBuild("cu126", (5, 0), 9, (525, 60)),
    ),
    "win32-amd64": (
        CudaBuild("cu130", (7, 5), 12, (580,)),
        CudaBuild("cu126", (5, 0), 9, (528, 33)),
    ),
}
JETSON_ORIN_CAPABILITY = (8, 7)  # within those ranges, but cannot run other 8.x kernels
MACOS_14_DARWIN_VERSION = 23


def detect_platform() -> str:
    """Return this machine's key in PYTHON_PLATFORMS. Raise if PyTorch does not support it."""
    architecture = platform.machine().lower()
    # Under Rosetta, machine() is x86_64, but the kernel version string still contains ARM64.
    if sys.platform == "darwin" and "ARM64" in platform.version():
        architecture = "arm64"
    # PyPI has no PyTorch for Windows on ARM, which emulates x86-64 programs, including QGIS.
    if sys.platform == "win32" and architecture == "arm64":
        architecture = "amd64"
    platform_key = f"{sys.platform}-{architecture}"
    if platform_key not in PYTHON_PLATFORMS:
        message = tr(
            "PyTorch has no current build for {}. Run SIUPan on another computer, or install "
            'PyTorch yourself and select that interpreter in "Set up SIUPan".'
        )
        platform_name = tr("Intel Macs") if sys.platform == "darwin" else platform_key
        raise QgsProcessingException(message.format(platform_name))
    return platform_key


def is_macos_before_14() -> bool:
    # Uses the kernel version, because macOS reports 10.16 to programs built with an older SDK.
    is_macos = sys.platform == "darwin"
    return is_macos and _parse_version(platform.release())[0] < MACOS_14_DARWIN_VERSION


def detect_gpu(feedback: QgsProcessingFeedback) -> Gpu | None:
    """Return the NVIDIA GPU with the highest compute capability, or None without nvidia-smi."""
    environment = build_child_environment()
    executable = shutil.which("nvidia-smi", path=environment.get("PATH"))
    if executable is None:
        return None
    lines: list[str] = []
    command = [executable, "--query-gpu=compute_cap,driver_version,name", "--format=csv,noheader"]
    run_child(command, environment, feedback, lines.append, lines.append)
    output = "\n".join(lines)
    feedback.pushConsoleInfo(output)
    gpus = [
        Gpu(name, _parse_version(capability), _parse_version(driver))
        for capability, driver, name in re.findall(r"(?m)^([\d.]+), ([\d.]+), (.+)$", output)
    ]
    # The list is empty if the driver is broken, or lacks `compute_cap` as version 470 does.
    return max(gpus, key=lambda gpu: gpu.compute_capability, default=Gpu(tr("NVIDIA GPU")))


def _parse_version(text: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", text)))


def select_build(platform_key: str, gpu: Gpu | None) -> tuple[str, str | None]:
    """Return the build's name, and the reason if it is the CPU build although there is a `gpu`."""
    if gpu is None:
        return CPU_BUILD, None
    if not (capability := gpu.compute_capability):
        return CPU_BUILD, tr("The NVIDIA driver is too old or reports no GPU; update the driver.")
    builds = [
        build
        for build in CUDA_BUILDS.get(platform_key, ())
        if capability >= build.min_capability and capability[0] <= build.max_major_capability
    ]
    if not builds or capability == JETSON_ORIN_CAPABILITY:
        return CPU_BUILD, tr("PyTorch has no build for the {}.").format(gpu.name)
    for build in builds:
        if gpu.driver_version >= build.min_driver_version:
            return build.name, None
    message = tr("The {} requires NVIDIA driver {} or later; update it and run setup again.")
    return CPU_BUILD, message.format(gpu.name, ".".join(map(str, builds[-1].min_driver_version)))


def get_pypi_build(platform_key: str) -> str:
    """Return the build that PyPI publishes as `torch`, without a local version suffix."""
    return "cu130" if platform_key.startswith("linux") else CPU_BUILD
