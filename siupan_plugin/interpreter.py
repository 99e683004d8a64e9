"""Select the engine's Python interpreter: the user's, or the managed environment's.

The managed environment is the virtual environment that setup creates in the QGIS profile.
"""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path

from processing.core.ProcessingConfig import ProcessingConfig
from qgis.core import QgsApplication

from .resources import PLUGIN_DIRECTORY

REQUIREMENTS_PATH = PLUGIN_DIRECTORY / "requirements.txt"
INTERPRETER_VARIABLE = "SIUPAN_PYTHON"
INTERPRETER_SETTING = "SIUPAN_PYTHON"


def find_interpreter() -> Path | None:
    """Return the engine's interpreter, or None if setup must run first."""
    is_ready = get_ready_marker().exists() and not is_environment_outdated()
    return get_user_interpreter() or (get_managed_interpreter() if is_ready else None)


def get_user_interpreter() -> Path | None:
    path = os.environ.get(INTERPRETER_VARIABLE) or ProcessingConfig.getSetting(INTERPRETER_SETTING)
    return Path(path) if path else None


def set_user_interpreter(python: Path | None) -> None:
    """Store `python` in the Processing settings; None clears the setting."""
    ProcessingConfig.setSettingValue(INTERPRETER_SETTING, str(python or ""))


def get_setup_directory() -> Path:
    """Return where setup writes. It is outside the plugin directory, which an upgrade replaces."""
    return Path(QgsApplication.qgisSettingsDirPath()) / "siupan"


def get_managed_environment() -> Path:
    return get_setup_directory() / "engine"


def get_managed_interpreter() -> Path:
    relative_path = "Scripts/python.exe" if sys.platform == "win32" else "bin/python"
    return get_managed_environment() / relative_path


def get_ready_marker() -> Path:
    """Return the path of the file that exists once the managed environment has passed its test."""
    return get_managed_environment() / "ready"


def write_ready_marker() -> None:
    get_ready_marker().write_text(_serialize_pinned_versions(), "utf-8")


def is_environment_outdated() -> bool:
    """Return whether the managed environment was set up with different pinned versions."""
    marker = get_ready_marker()
    return marker.exists() and marker.read_text("utf-8") != _serialize_pinned_versions()


def read_pinned_versions() -> dict[str, str]:
    """Return the version of each package in requirements.txt, by package name."""
    requirements = REQUIREMENTS_PATH.read_text("utf-8")
    return dict(re.findall(r"^([\w.-]+)==(\S+)", requirements, re.MULTILINE))


def _serialize_pinned_versions() -> str:
    return json.dumps(read_pinned_versions(), sort_keys=True)
