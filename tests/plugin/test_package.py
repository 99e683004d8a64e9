"""The QGIS plugin repository's requirements, and each algorithm's parameters and documentation."""

import ast
import configparser
import re
import sys
import zipfile

import pytest
from build_zip import ROOT, build_zip
from processing.core.ProcessingConfig import ProcessingConfig, Setting
from qgis.core import (
    Qgis,
    QgsApplication,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingParameterDefinition,
)
from siupan.siupan_core import __version__
from siupan.siupan_core.results import QualityFlag
from siupan.siupan_plugin.styling import FLAG_COLORS

ADVANCED_FLAG = QgsProcessingParameterDefinition.Flag.FlagAdvanced
INPUT_NAMES = ("PAN", "MS", "PRODUCT")
# The fields of metadata.txt that the publisher must supply, with the format of each. They identify
# the publisher, so the source tree has a placeholder.
PUBLISHER_FIELD_PATTERNS = {
    "author": r".+",
    "email": r"[^@\s]+@[^@\s]+\.\w+",
    "homepage": r"https://\S+",
    "repository": r"https://\S+",
    "tracker": r"https://\S+",
}
PLACEHOLDER = "FILL IN"


@pytest.fixture
def metadata():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "metadata.txt", encoding="utf-8")
    return parser["general"]


def test_zip_meets_plugin_repository_requirements(metadata, tmp_path):
    build_zip(tmp_path / "siupan.zip")
    assert (tmp_path / "siupan.zip").stat().st_size <= 25_000_000
    with zipfile.ZipFile(tmp_path / "siupan.zip") as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names} == {"siupan"}
    assert not [name for name in names if "/.git" in name or name.endswith((".pyc", ".so", ".exe"))]
    required_paths = "LICENSE", "metadata.txt", "__init__.py", "siupan_core/__init__.py"
    assert {f"siupan/{path}" for path in (*required_paths, metadata["icon"])} <= set(names)


def test_metadata_has_placeholders_only_in_publisher_fields(metadata):
    placeholder_fields = {name for name, value in metadata.items() if PLACEHOLDER in value}
    assert placeholder_fields <= PUBLISHER_FIELD_PATTERNS.keys()
    for name, pattern in PUBLISHER_FIELD_PATTERNS.items():
        assert re.fullmatch(f"{PLACEHOLDER}|{pattern}", metadata[name]), name


def test_metadata_describes_this_release(metadata):
    provider = QgsApplication.processingRegistry().providerById("siupan")
    assert metadata["name"] == provider.name() == "SIUPan"
    assert metadata["version"] == __version__
    assert metadata["description"].startswith("Pansharpening")
    # The plugin repository requires external dependencies to be stated in `about`.
    assert re.search(r"Dependencies: .*PyTorch and rasterio", metadata["about"])
    assert (metadata["qgisMinimumVersion"], metadata["qgisMaximumVersion"]) == ("3.34", "4.99")
    assert (metadata["category"], metadata["hasProcessingProvider"]) == ("Raster", "yes")
    assert metadata["license"] == "GPL-3.0-or-later"
    assert "pansharpening" in metadata["tags"].split(",")


def test_plugin_is_python_3_9_and_imports_only_qgis_and_stdlib():
    imported = set()
    shared_modules = [f"siupan_core/{name}.py" for name in ("__init__", "errors", "options")]
    for pattern in ("__init__.py", "algorithms/**/*.py", "siupan_plugin/**/*.py", *shared_modules):
        for path in ROOT.glob(pattern):
            for node in ast.walk(ast.parse(path.read_text("utf-8"), feature_version=(3, 9))):
                if isinstance(node, ast.Import):
                    imported |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and (
                    node.level == 0
                    or re.match(r"siupan_core(?!\.(errors|options)$)", node.module or "")
                ):
                    imported.add(node.module)
    packages = {name.split(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names == {"qgis", "processing"}


@pytest.mark.parametrize(
    ("name", "basic_names"),
    [
        ("fuse", [*INPUT_NAMES, "EXTENT", "OUTPUT", "QUALITY"]),
        ("estimateshift", [*INPUT_NAMES, "REGISTRATION", "ALIGNED", "VECTORS"]),
        ("coregister", ["REFERENCE", "TARGET", "OUTPUT", "VECTORS"]),
        ("compare", [*INPUT_NAMES, "FUSED", "PLACES", "REPORT"]),
        ("assess", [*INPUT_NAMES, "FUSED", "REPORT"]),
        ("train", ["FOLDER", "MINUTES", "OUTPUT"]),
        ("setup", ["CPU_ONLY", "AFRESH"]),
    ],
)
def test_algorithm_shows_basic_parameters_and_documents_every_id(name, basic_names):
    algorithm = QgsApplication.processingRegistry().algorithmById(f"siupan:{name}")
    parameters = algorithm.parameterDefinitions()
    assert [
        definition.name() for definition in parameters if not definition.flags() & ADVANCED_FLAG
    ] == basic_names
    assert not algorithm.icon().pixmap(16).isNull()
    assert all(definition.help() for definition in parameters)
    assert (ROOT / "docs" / algorithm.helpUrl().partition(":")[2]).is_file()
    manual = (ROOT / "docs" / "qgis.md").read_text("utf-8")
    names = [definition.name() for definition in (*parameters, *algorithm.outputDefinitions())]
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.skipif(Qgis.versionInt() < 33600, reason="QGIS 3.34 does not format outputs")
@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [
        ("SHIFT_X", -2.9859273307750054, "-2.986"),
        ("MAP_DX", -8.19812345e-07, "-8.198e-07"),
        ("BAND_SHIFTS_Y", [1.9810947364053668, 0.25], "1.981, 0.25"),
    ],
)
def test_log_rounds_number_outputs(name, value, expected_text):
    algorithm = QgsApplication.processingRegistry().createAlgorithmById("siupan:estimateshift")
    feedback = QgsProcessingFeedback()
    feedback.pushFormattedResults(algorithm, QgsProcessingContext(), {name: value})
    assert f"{name}: {expected_text}\n" in feedback.textLog()


def test_interpreter_setting_uses_file_widget():
    setting = ProcessingConfig.settings["SIUPAN_PYTHON"]
    assert (setting.hidden, setting.valuetype) == (False, Setting.FILE)


def test_flag_colors_match_engine_quality_flags():
    legend = {name: 1 << bit for bit, name in enumerate(FLAG_COLORS)}
    assert legend == {flag.name.lower(): flag.value for flag in QualityFlag}
