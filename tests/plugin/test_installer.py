"""The packages that setup installs on each platform, with the real uv and mocked hardware."""

import os
import re
import shutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import processing
import pytest
from build_zip import ROOT
from package_indexes import serve_directory, write_empty_wheel
from plugin_helpers import SAMPLE_PARAMETERS
from qgis.core import QgsProcessingException, QgsProcessingFeedback
from siupan.algorithms import setup
from siupan.siupan_plugin import installer, interpreter, network, torch_build, uv

PINNED_VERSIONS = interpreter.read_pinned_versions()
TORCH_VERSION = PINNED_VERSIONS["torch"]
HOST_PLATFORM = torch_build.detect_platform()

# Name -> (sys.platform, architecture, kernel release, kernel version, uv's target triple).
PLATFORMS = {
    "Windows": ("win32", "AMD64", "11", "", "x86_64-pc-windows-msvc"),
    "Windows on ARM": ("win32", "ARM64", "11", "", "x86_64-pc-windows-msvc"),
    "Linux": ("linux", "x86_64", "6.1.0", "", "x86_64-manylinux_2_28"),
    "Linux on ARM": ("linux", "aarch64", "6.1.0", "", "aarch64-manylinux_2_28"),
    "macOS 15": ("darwin", "arm64", "24.1.0", "RELEASE_ARM64_T6000", "aarch64-apple-darwin"),
    "macOS 14, Rosetta": ("darwin", "x86_64", "23.6.0", "RELEASE_ARM64", "aarch64-apple-darwin"),
    "macOS 13": ("darwin", "arm64", "22.6.0", "RELEASE_ARM64_T8103", "aarch64-apple-darwin"),
    "Intel Mac": ("darwin", "x86_64", "23.6.0", "RELEASE_X86_64", "x86_64-apple-darwin"),
}
OLD_DRIVER_OUTPUT = 'Field "compute_cap" is not a valid field to query.'
# (platform, nvidia-smi output, expected local version of torch or "" for PyPI's, expected warning)
MACHINE_CASES = [
    ("Windows", None, "", None),
    ("Windows", "6.1, 581.57, NVIDIA GeForce GTX 1060 6GB", "+cu126", None),
    ("Windows", "8.6, 581.57, NVIDIA GeForce RTX 3060", "+cu130", None),
    ("Windows", "8.9, 560.94, NVIDIA GeForce RTX 4070", "+cu126", None),
    ("Windows", "7.5, 527.56, NVIDIA T1000", "", "driver 528.33 or later"),
    ("Windows", "12.0, 576.88, NVIDIA GeForce RTX 5080", "", "driver 580 or later"),
    ("Windows on ARM", None, "", None),
    ("Linux", None, "+cpu", None),
    ("Linux", "5.2, 535.261.03, NVIDIA GeForce GTX 970", "+cu126", None),
    ("Linux", "7.0, 580.95.05, Tesla V100-SXM2-16GB", "+cu126", None),
    ("Linux", "6.1, 580.95.05, Quadro P400\n12.0, 580.95.05, NVIDIA GeForce RTX 5090", "", None),
    ("Linux", "9.0, 580.95.05, NVIDIA H100 PCIe", "", None),
    ("Linux", OLD_DRIVER_OUTPUT, "+cpu", "driver is too old"),
    ("Linux on ARM", "8.7, 540.4.0, Orin (nvgpu)", "+cpu", "no build for the Orin"),
    ("Linux on ARM", "12.1, 580.95.05, NVIDIA GB10", "", None),
    ("macOS 15", None, "", None),
    ("macOS 14, Rosetta", None, "", None),
    ("macOS 13", None, "", "require macOS 14"),
]


class RecordingFeedback(QgsProcessingFeedback):
    def __init__(self):
        super().__init__()
        self.warnings = []

    def pushWarning(self, text):
        self.warnings.append(text)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """The URLs of local mirrors, in a new profile that already has uv."""
    settings = SimpleNamespace(qgisSettingsDirPath=lambda: str(tmp_path / "R&D scène"))
    monkeypatch.setattr(interpreter, "QgsApplication", settings)
    executable = Path(os.environ["SIUPAN_PYTHON"]).with_name("uv")
    monkeypatch.setattr(uv, "_fetch_executable", lambda *_: executable)
    monkeypatch.delenv("SIUPAN_PYTHON")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    for name, version in PINNED_VERSIONS.items():
        write_empty_wheel(tmp_path / "simple", name, version)
    write_empty_wheel(tmp_path / "simple", "sympy", "9")  # represents the libraries of a CUDA build
    write_empty_wheel(tmp_path / "whl" / "cpu", "torch", f"{TORCH_VERSION}+cpu")
    for build in ("cu126", "cu130"):
        write_empty_wheel(
            tmp_path / "whl" / build, "torch", f"{TORCH_VERSION}+{build}", requirements=["sympy"]
        )
    with serve_directory(tmp_path) as url:
        yield network.DownloadSources(f"{url}/simple", f"{url}/whl", f"{url}/python")


@pytest.fixture
def mock_platform(tmp_path, monkeypatch):
    """A function that mocks the platform and the output of nvidia-smi, for setup and for uv."""

    def apply_mock(platform_name, smi_output=None):
        name, architecture, release, version, target = PLATFORMS[platform_name]
        monkeypatch.setattr(torch_build, "sys", SimpleNamespace(platform=name))
        values = {"machine": architecture, "release": release, "version": version}
        functions = {key: (lambda value=value: value) for key, value in values.items()}
        monkeypatch.setattr(torch_build, "platform", SimpleNamespace(**functions))
        # The environment uses the host's Python, but receives the mocked platform's wheels.
        host_python_platform = torch_build.PYTHON_PLATFORMS[HOST_PLATFORM]
        python_platforms = dict.fromkeys(torch_build.PYTHON_PLATFORMS, host_python_platform)
        monkeypatch.setattr(installer, "PYTHON_PLATFORMS", python_platforms)
        monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", f"{int(release.split('.')[0]) - 9}.0")
        (tmp_path / "uv.toml").write_text(f'[pip]\npython-platform = "{target}"')
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        monkeypatch.setenv("PATH", str(tmp_path))
        (tmp_path / "nvidia-smi").unlink(missing_ok=True)
        if smi_output:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi_output}'")
            (tmp_path / "nvidia-smi").chmod(0o700)

    return apply_mock


def run_installer(sources, cpu_only=False):
    """Return the installed versions by package name, and the logged warnings."""
    feedback = RecordingFeedback()
    installer.install_engine(sources, cpu_only, False, feedback)
    dist_infos = interpreter.get_managed_environment().glob("lib/*/site-packages/*.dist-info")
    return dict(dist_info.stem.split("-") for dist_info in dist_infos), feedback.warnings


@pytest.mark.parametrize(("platform_name", "smi_output", "suffix", "warning"), MACHINE_CASES)
def test_select_packages_chooses_compatible_build(
    platform_name, smi_output, suffix, warning, mock_platform
):
    mock_platform(platform_name, smi_output)
    feedback, default_sources = RecordingFeedback(), network.DownloadSources.from_urls()
    uv_runner = SimpleNamespace(sources=default_sources, install_packages=lambda *_: True)
    packages = installer.select_packages(uv_runner, torch_build.detect_platform(), False, feedback)
    requirements_path = str(ROOT / "requirements.txt")
    if platform_name == "macOS 13":
        expected = [str(ROOT / "pyproject.toml")]
    elif suffix:
        links_url = f"https://download.pytorch.org/whl/{suffix[1:]}/torch/"
        expected = [requirements_path, f"torch=={TORCH_VERSION}{suffix}", "--find-links", links_url]
    else:
        expected = [requirements_path, f"torch==={TORCH_VERSION}"]
    assert packages == ["--requirement", *expected]
    assert [warning in text for text in feedback.warnings] == ([True] if warning else [])


@pytest.mark.download
@pytest.mark.parametrize(
    ("platform_name", "smi_output", "suffix"), [row[:3] for row in MACHINE_CASES]
)
def test_select_packages_resolves_against_package_index(
    platform_name, smi_output, suffix, sources, mock_platform
):
    mock_platform(platform_name, smi_output)
    feedback = RecordingFeedback()
    uv_runner = uv.Uv(
        HOST_PLATFORM, network.DownloadSources.from_urls("", sources.torch_index), feedback
    )
    uv_runner.run_command(
        "venv", "--python", sys.executable, str(interpreter.get_managed_environment())
    )
    packages = installer.select_packages(uv_runner, torch_build.detect_platform(), False, feedback)
    assert uv_runner.install_packages(*packages, "--dry-run"), feedback.textLog()
    resolved = dict(re.findall(r"\+ (\S+)==(\S+)", feedback.textLog()))
    print(platform_name, smi_output, resolved)
    if platform_name == "macOS 13":
        assert resolved.keys() >= PINNED_VERSIONS.keys()
    else:
        assert resolved.items() >= {**PINNED_VERSIONS, "torch": TORCH_VERSION + suffix}.items()


def test_install_engine_rejects_intel_mac_before_downloading(sources, mock_platform):
    mock_platform("Intel Mac")
    with pytest.raises(QgsProcessingException, match="Intel Macs"):
        run_installer(sources)
    assert not interpreter.get_setup_directory().exists()


def test_install_engine_ignores_source_distributions(sources, mock_platform, tmp_path):
    mock_platform("macOS 13")
    (tmp_path / "simple" / "rasterio" / "rasterio-9.0.tar.gz").write_text("source code")
    assert run_installer(sources)[0]["rasterio"] == PINNED_VERSIONS["rasterio"]


def test_install_engine_replaces_build_when_gpu_or_cpu_only_changes(sources, mock_platform):
    mock_platform("Windows")
    assert run_installer(sources)[0] == PINNED_VERSIONS
    mock_platform("Windows", "8.6, 581.57, NVIDIA GeForce RTX 3060")
    expected = {**PINNED_VERSIONS, "torch": f"{TORCH_VERSION}+cu130", "sympy": "9"}
    assert run_installer(sources)[0] == expected
    assert run_installer(sources, cpu_only=True)[0] == PINNED_VERSIONS


def test_install_engine_needs_no_network_when_up_to_date(sources, mock_platform, tmp_path):
    mock_platform("Linux")
    expected = run_installer(sources, cpu_only=True)
    for directory in ("simple", "whl"):
        shutil.rmtree(tmp_path / directory)
    assert run_installer(sources, cpu_only=True) == expected


def test_install_engine_falls_back_to_pypi_unless_cpu_only(sources, mock_platform, tmp_path):
    mock_platform("Linux")
    shutil.rmtree(tmp_path / "whl")
    with pytest.raises(QgsProcessingException, match=r"from 127\.0\.0\.1.*3 GB"):
        run_installer(sources, cpu_only=True)
    versions, (warning,) = run_installer(sources)
    assert versions == PINNED_VERSIONS
    assert "about 3 GB" in warning


def test_install_engine_names_python_mirror_on_failure(sources, mock_platform, monkeypatch):
    mock_platform("Linux")
    monkeypatch.setattr(sys, "base_prefix", "/nonexistent")
    feedback = RecordingFeedback()
    with pytest.raises(QgsProcessingException, match=r"Python 3\.11 .* from 127\.0\.0\.1"):
        installer.install_engine(sources, False, False, feedback)
    assert re.search(rf"{sources.python_mirror}/\d+/cpython-3\.11", feedback.textLog())


def test_install_engine_succeeds_when_cache_is_locked(sources, mock_platform, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError("[WinError 32] The file is being used by another process")

    mock_platform("Windows")
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", raise_permission_error)
        assert run_installer(sources)[0] == PINNED_VERSIONS


@pytest.fixture
def run_setup(sources, mock_platform, monkeypatch):
    """A function that runs setup without its verification step, which empty wheels would fail."""
    mock_platform("Linux", "9.0, 580.95.05, NVIDIA H100 PCIe")
    monkeypatch.setattr(setup, "_verify_installation", lambda *_: "cpu")
    urls = {"INDEX": sources.index, "TORCH_INDEX": sources.torch_index}
    urls["PYTHON_MIRROR"] = sources.python_mirror
    return lambda **parameters: processing.run("siupan:setup", {**urls, **parameters})


def test_setup_persists_cpu_only(run_setup):
    def has_cpu_build():
        return any(interpreter.get_managed_environment().glob("lib/*/*/torch-*+cpu.dist-info"))

    run_setup(CPU_ONLY=True)
    run_setup(AFRESH=True)
    assert has_cpu_build()
    run_setup(CPU_ONLY=False)
    run_setup()
    assert not has_cpu_build()


def test_run_engine_requires_setup_after_pinned_versions_change(run_setup):
    run_setup()
    interpreter.get_ready_marker().write_text("")  # as written by version 0.1.0
    with pytest.raises(QgsProcessingException, match=r"upgraded.*Set up SIUPan"):
        processing.run("siupan:estimateshift", SAMPLE_PARAMETERS)
    run_setup()
    assert interpreter.find_interpreter() == interpreter.get_managed_interpreter()


def test_requirements_pin_every_dependency_and_match_uv_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    dependency_names = {re.match(r"[\w-]+", spec)[0] for spec in project["dependencies"]}
    assert dependency_names <= PINNED_VERSIONS.keys()
    assert installer.SUPPORTED_PYTHON_VERSIONS.startswith(project["requires-python"])
    wheel_names = [uv.read_pinned_wheel(key)[1] for key in torch_build.PYTHON_PLATFORMS]
    (version,) = {name.split("-")[1] for name in wheel_names}
    assert f"uv=={version}\n" in (ROOT / "requirements-dev.txt").read_text("utf-8")
