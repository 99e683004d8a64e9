"""`siupan doctor`."""

import json
import platform
import shutil
import sys

import pytest
import torch
from click.testing import CliRunner

from siupan_core.api.doctor import inspect_installation
from siupan_core.cli.doctor import doctor
from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.runtime import devices


@pytest.fixture
def break_torch(tmp_path, monkeypatch):
    def mock_import_error(error):
        (tmp_path / "torch.py").write_text(f"raise {error!r}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch")

    return mock_import_error


def test_doctor_reports_versions_and_device():
    result = json.loads(CliRunner().invoke(doctor, ["--json"]).stdout.splitlines()[-1])
    assert result["torch"] == torch.__version__
    assert result["device"].startswith("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("error", "processor", "hint"),
    [
        (OSError("[WinError 127] Error loading shm.dll"), "AMD64", r"shm\.dll.*Visual C\+\+"),
        (ModuleNotFoundError("No module named 'torch'"), "arm64", "Install it with pip"),
        (ModuleNotFoundError("No module named 'torch'"), "x86_64", "Intel Macs"),
    ],
)
def test_inspect_installation_explains_torch_import_error(
    error, processor, hint, break_torch, monkeypatch
):
    inspect_installation()  # import the other libraries before the platform is mocked
    break_torch(error)
    monkeypatch.setattr(sys, "platform", "win32" if processor == "AMD64" else "darwin")
    monkeypatch.setattr(platform, "machine", lambda: processor)
    with pytest.raises(SiupanError, match=hint):
        inspect_installation()


@pytest.mark.parametrize(("cuda", "hint"), [(None, "CPU build"), ("13.0", "Update the driver")])
def test_inspect_installation_warns_about_unused_gpu(cuda, hint, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(devices, "_detect_device", lambda: torch.device("cpu"))
    with pytest.warns(SiupanWarning, match=hint):
        assert inspect_installation().device == "cpu"
