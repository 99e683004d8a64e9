"""Fixtures for real QGIS and the real engine, at SIUPAN_PYTHON. Run with `make test-qgis`."""

import gc
import importlib.util
import json
import sys

import processing
import pytest
from build_zip import ROOT
from plugin_helpers import MS_PATH, PAN_PATH, write_large_image, write_shifted_ms
from processing.gui import Postprocessing
from qgis.core import QgsProcessingException, QgsProject, QgsRasterLayer
from qgis_profile import QgisProfile

# Import the repository root as the package `siupan`, regardless of the clone's directory name.
spec = importlib.util.spec_from_file_location(
    "siupan", ROOT / "__init__.py", submodule_search_locations=[str(ROOT)]
)
sys.modules["siupan"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["siupan"])


@pytest.fixture(scope="session", autouse=True)
def plugin(qgis_processing, qgis_iface):
    Postprocessing.iface = None  # load layers headless: pytest-qgis has no layer tree view
    plugin = sys.modules["siupan"].classFactory(qgis_iface)
    plugin.initProcessing()
    yield
    gc.collect()  # a layer referenced by a traceback crashes if it is destroyed after QGIS exits
    plugin.unload()


@pytest.fixture
def project():
    yield QgsProject.instance()
    QgsProject.instance().clear()


@pytest.fixture
def sample_layers(project):
    """The sample's PAN and MS as layers in the project."""
    pan, ms = QgsRasterLayer(PAN_PATH, "pan"), QgsRasterLayer(MS_PATH, "ms")
    project.addMapLayers([pan, ms])
    return pan, ms


@pytest.fixture
def capture_arguments(monkeypatch):
    """A function that returns an algorithm's engine arguments without starting the engine."""
    commands = []

    def record_command(command, *args, **kwargs):
        commands.append(command[command.index("siupan_core") + 1 :])
        raise QgsProcessingException("recorded")

    def run_algorithm(algorithm_id, parameters):
        with pytest.raises(QgsProcessingException, match="recorded"):
            processing.run(algorithm_id, parameters)
        return commands.pop()

    monkeypatch.setattr("siupan.siupan_plugin.engine.run_child", record_command)
    return run_algorithm


@pytest.fixture(scope="session")
def profile(tmp_path_factory):
    return QgisProfile(tmp_path_factory.mktemp("profile"))


@pytest.fixture(scope="session")
def shifted_ms_path(tmp_path_factory):
    return write_shifted_ms(tmp_path_factory.mktemp("R&D scène") / "-shifted ms.tif")


@pytest.fixture(scope="session")
def fuse_results(profile, shifted_ms_path, tmp_path_factory):
    """The results of qgis_process for the shifted sample, fused with default options."""
    output_path = tmp_path_factory.mktemp("R&D scène") / "fused $HOME.tif"
    parameters = {"PAN": PAN_PATH, "MS": shifted_ms_path, "OUTPUT": output_path}
    process = profile.run_algorithm("siupan:fuse", **parameters)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)["results"]


@pytest.fixture(scope="session")
def large_pair(tmp_path_factory):
    """The parameters of a pair whose fusion takes long enough to be interrupted."""
    directory = tmp_path_factory.mktemp("large")
    return {
        "PAN": write_large_image(PAN_PATH, directory / "pan.tif"),
        "MS": write_large_image(MS_PATH, directory / "ms.tif"),
    }
