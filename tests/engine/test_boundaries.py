"""Import boundaries that separate the engine from QGIS, and tensor code from GDAL.

tests/plugin/test_package.py checks the imports of the plugin.
"""

import ast
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ENGINE_DIRECTORY = Path(__file__).parents[2] / "siupan_core"


@cache
def list_absolute_imports(path):
    modules = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.append(node.module)
    return modules


def find_importers(package):
    """Return the relative paths of the engine modules with an absolute import of `package`."""
    return {
        path.relative_to(ENGINE_DIRECTORY)
        for path in ENGINE_DIRECTORY.rglob("*.py")
        if any(module.split(".")[0] == package for module in list_absolute_imports(path))
    }


def test_engine_never_imports_qgis():
    assert find_importers("qgis") == set()


def test_engine_imports_itself_relatively():
    # QGIS loads the engine's options as a subpackage of the plugin, under another qualified name.
    assert find_importers("siupan_core") == set()


def test_engine_imports_rasterio_only_in_raster_package():
    assert {path.parts[0] for path in find_importers("rasterio")} == {"raster"}


@pytest.mark.parametrize(
    ("code", "unexpected_module"),
    [
        ("from siupan_core.cli import siupan; siupan(['--help'], standalone_mode=False)", "torch"),
        ("import siupan_core.raster.inputs, siupan_core.raster.outputs", "torch"),
        (
            "from siupan_core import assess_arrays, fuse_arrays; import siupan_core.training.loop",
            "rasterio",
        ),
    ],
)
def test_import_does_not_load_heavy_module(code, unexpected_module):
    script = f"{code}; import sys; assert {unexpected_module!r} not in sys.modules"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
