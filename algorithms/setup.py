"""The "Set up SIUPan" algorithm."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from qgis.core import (
    Qgis,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingOutputString,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterFile,
    QgsProcessingParameterString,
)

from ..siupan_plugin import interpreter
from ..siupan_plugin.engine import run_engine
from ..siupan_plugin.installer import install_engine
from ..siupan_plugin.network import TORCH_INDEX_URL, DownloadSources
from ..siupan_plugin.resources import RESOURCE_DIRECTORY, tr
from .base import Parameters, SiupanAlgorithm

# Parameter name -> (label, help), in the argument order of DownloadSources.from_urls.
URL_PARAMETERS = {
    "INDEX": (
        "Package index",
        "The URL of a PyPI mirror. Default: the index configured for pip or uv, or else PyPI.",
    ),
    "TORCH_INDEX": (
        "PyTorch index",
        f"The URL of a mirror of {TORCH_INDEX_URL}, which has the builds that PyPI lacks.",
    ),
    "PYTHON_MIRROR": (
        "Python mirror",
        "The URL of a mirror of the python-build-standalone releases, used if no supported Python "
        "is installed. Default: the mirror configured for uv, or else uv's own source.",
    ),
}


class SetUp(SiupanAlgorithm):
    ID = "setup"
    TITLE = "Set up SIUPan"
    SUMMARY = "Installs and tests the engine that the other SIUPan algorithms require."
    TAGS = ("install", "doctor", "torch")
    HELP = """Run this once. It installs PyTorch and the engine's other dependencies in your QGIS
    profile, then tests them by fusing a sample. QGIS's own Python is not modified.

    <b>The download</b> is about 0.3 GB, or 3 GB if you have an NVIDIA GPU that PyTorch supports.
    Check <b>CPU only</b> for the smaller one. If you cancel, completed downloads stay cached.

    Run it again after adding a GPU or updating its driver, or to list the versions and the device
    in use. Check <b>Reinstall</b> to repair a broken installation.

    On an offline machine, select an <b>existing interpreter</b> that has the engine's
    dependencies; nothing is downloaded in that case."""

    def flags(self) -> Any:
        # PYTHON is executed, so QGIS should ask for confirmation before loading a batch file.
        if Qgis.versionInt() >= 34000:
            return super().flags() | Qgis.ProcessingAlgorithmFlag.SecurityRisk
        return super().flags()

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_parameter(
            QgsProcessingParameterBoolean(
                "CPU_ONLY", tr("CPU only (smaller download)"), _get_cpu_only_marker().exists()
            ),
            "Install the CPU build of PyTorch even if there is an NVIDIA GPU. The choice is saved.",
        )
        self.add_parameter(
            QgsProcessingParameterBoolean("AFRESH", tr("Reinstall"), False),
            "Recreate the profile's environment, and use it instead of any selected interpreter.",
        )
        self.add_parameter(
            QgsProcessingParameterFile(
                "PYTHON",
                tr("Use an existing interpreter"),
                optional=True,
                fileFilter=tr("All files (*)"),  # the default filter requires an extension
            ),
            "A Python executable with the engine's dependencies. It is tested and then saved.",
            advanced=True,
        )
        for name, (label, help_text) in URL_PARAMETERS.items():
            parameter = QgsProcessingParameterString(name, tr(label), optional=True)
            self.add_parameter(parameter, help_text, advanced=True)
        self.addOutput(QgsProcessingOutputString("INTERPRETER", tr("Interpreter")))
        self.addOutput(QgsProcessingOutputString("DEVICE", tr("Device")))

    def processAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        reinstall = self.parameterAsBoolean(parameters, "AFRESH", context)
        user_python = interpreter.get_user_interpreter()
        if selected_path := self.parameterAsFile(parameters, "PYTHON", context):
            # Not resolve(): a virtual environment's interpreter is a symlink to the base Python.
            python = Path(selected_path).absolute()
            device = _verify_installation(python, feedback)
            interpreter.set_user_interpreter(python)
        elif user_python and not reinstall:
            python = user_python
            device = _verify_installation(python, feedback)
        else:
            urls = [self.parameterAsString(parameters, name, context) for name in URL_PARAMETERS]
            sources = DownloadSources.from_urls(*(url.strip() for url in urls))
            cpu_only = self.parameterAsBoolean(parameters, "CPU_ONLY", context)
            install_engine(sources, cpu_only, reinstall, feedback)
            if cpu_only:
                _get_cpu_only_marker().touch()
            else:
                _get_cpu_only_marker().unlink(missing_ok=True)
            python = interpreter.get_managed_interpreter()
            device = _verify_installation(python, feedback)
            interpreter.write_ready_marker()
            interpreter.set_user_interpreter(None)
        if interpreter.find_interpreter() != python:
            message = tr("The environment variable {} overrides {} for as long as it is set.")
            feedback.pushWarning(message.format(interpreter.INTERPRETER_VARIABLE, python))
        feedback.pushInfo(tr('SIUPan is ready. Next: Raster > SIUPan > "SIUPan fuse".'))
        return {"INTERPRETER": str(python), "DEVICE": device}


def _get_cpu_only_marker() -> Path:
    """Return the file that persists CPU_ONLY, so that an upgrade does not download 3 GB of CUDA."""
    return interpreter.get_setup_directory() / "cpu-only"


def _verify_installation(python: Path, feedback: QgsProcessingFeedback) -> str:
    """Log the package versions, fuse the sample, and return the device name."""
    feedback.setProgressText(tr("Testing the engine"))
    installation = run_engine("doctor", [], {}, feedback, python)
    for name, value in installation.items():
        feedback.pushInfo(f"{name}: {value}")
    sample_paths = [str(RESOURCE_DIRECTORY / "sample" / name) for name in ("pan.tif", "ms.tif")]
    with tempfile.TemporaryDirectory() as directory:
        run_engine("fuse", sample_paths, {"-o": Path(directory, "fused.tif")}, feedback, python)
    return installation["device"]
