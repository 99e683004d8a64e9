"""Report the installed versions and the device, with hints for known installation errors."""

import importlib
import platform
import shutil
import sys
import warnings
from dataclasses import dataclass
from types import ModuleType

from .. import __version__
from ..errors import SiupanError, SiupanWarning

# Dependencies with native code, which can be installed and still fail to import.
NATIVE_MODULES = "numpy PIL.Image psutil pyogrio rasterio safetensors shapely torch".split()  # noqa: SIM905
SETUP_HINT = 'in QGIS, run "Set up SIUPan"'
REINSTALL_HINT = f'{SETUP_HINT} with "Reinstall" checked'


@dataclass(frozen=True)
class Installation:
    """Versions, and the default device."""

    siupan: str
    python: str
    interpreter: str
    torch: str
    numpy: str
    rasterio: str
    gdal: str
    device: str


def inspect_installation() -> Installation:
    """Import every native dependency; raise `SiupanError` with a hint if one fails."""
    modules = {name: _import_module(name) for name in NATIVE_MODULES}
    numpy, rasterio, torch = modules["numpy"], modules["rasterio"], modules["torch"]
    return Installation(
        siupan=__version__,
        python=platform.python_version(),
        interpreter=sys.executable,
        torch=str(torch.__version__),
        numpy=numpy.__version__,
        rasterio=rasterio.__version__,
        gdal=rasterio.__gdal_version__,
        device=_get_device_name(torch),
    )


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a broken native library can raise anything
        hint = _get_import_hint(name, error)
        raise SiupanError(f"{name} does not load in {sys.executable} ({error}). {hint}") from error


def _get_import_hint(name: str, error: Exception) -> str:
    if name == "torch" and (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        return (
            "PyTorch has no current build for Intel Macs. On Apple silicon use an arm64 Python; "
            "otherwise run SIUPan on another computer."
        )
    if "WinError" in str(error) or "DLL load failed" in str(error):
        return (
            "Install Microsoft's current Visual C++ Redistributable (x64) and restart. "
            f"If that does not help, reinstall {name}: {REINSTALL_HINT}."
        )
    return f"Install it with pip or, {REINSTALL_HINT}."


def _get_device_name(torch: ModuleType) -> str:
    """Return the name of the default device, and warn if PyTorch cannot use an NVIDIA GPU."""
    from ..runtime.devices import select_device  # imports torch, which may be broken

    if select_device().type == "cuda":
        return f"cuda ({torch.cuda.get_device_name()})"
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        message = (
            "There is an NVIDIA driver, but PyTorch finds no GPU that it can use. Update the "
            f"driver, or install a compatible build: {SETUP_HINT}."
            if torch.version.cuda
            else "There is an NVIDIA driver, but this PyTorch is a CPU build. To use the GPU, "
            f'install a CUDA build: {SETUP_HINT} without "CPU only".'
        )
        warnings.warn(message, SiupanWarning, stacklevel=2)
    return "cpu"
