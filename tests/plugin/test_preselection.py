"""The default layers of the dialogs."""

import pytest
from plugin_helpers import MS_PATH, PAN_PATH, extract_band, translate_raster
from qgis.core import QgsApplication, QgsProcessingParameterDefinition, QgsRasterLayer
from siupan.siupan_plugin.styling import style_output_layer

OPTIONAL_FLAG = QgsProcessingParameterDefinition.Flag.FlagOptional


def create_dialog_algorithm(name):
    algorithm = QgsApplication.processingRegistry().createAlgorithmById(f"siupan:{name}")
    assert algorithm.createCustomParametersWidget(None) is None
    return algorithm


def get_preselected_paths(project, *paths):
    """Add the layers, and return the paths of the fuse dialog's default PAN and MS."""
    project.addMapLayers([QgsRasterLayer(path) for path in paths])
    algorithm = create_dialog_algorithm("fuse")
    pan, ms = (algorithm.parameterDefinition(name).defaultValueForGui() for name in ("PAN", "MS"))
    return [project.mapLayer(layer_id).source() for layer_id in ([pan, *ms] if pan else [])]


@pytest.mark.parametrize("step", [1, -1])
def test_dialog_preselects_pair_among_unrelated_layers(step, project, tmp_path):
    disjoint_path = translate_raster(MS_PATH, tmp_path / "disjoint.tif", outputSRS="EPSG:32633")
    dem_path = translate_raster(PAN_PATH, tmp_path / "dem.tif")
    paths = [disjoint_path, PAN_PATH, dem_path, MS_PATH][::step]
    assert get_preselected_paths(project, *paths) == [PAN_PATH, MS_PATH]


def test_dialog_sorts_band_files_by_number(project, tmp_path):
    bands = [
        extract_band(MS_PATH, 1, tmp_path / f"scene_B{number}.TIF") for number in ("2", "4", "10")
    ]
    qa_path = extract_band(MS_PATH, 1, tmp_path / "scene_QA.TIF")
    pan = translate_raster(PAN_PATH, tmp_path / "scene_B8.TIF")
    paths = bands[1], qa_path, bands[2], pan, bands[0]
    assert get_preselected_paths(project, *paths) == [pan, *bands]


def test_dialog_preselects_nothing_when_layers_do_not_overlap(project, tmp_path):
    disjoint_path = translate_raster(MS_PATH, tmp_path / "disjoint.tif", outputSRS="EPSG:32633")
    assert not get_preselected_paths(project, PAN_PATH, disjoint_path)
    fuse = create_dialog_algorithm("fuse")
    assert fuse.parameterDefinition("PAN").flags() & OPTIONAL_FLAG


def test_dialog_preselects_output_as_fused_layer_but_not_as_input(project, tmp_path):
    pan = translate_raster(PAN_PATH, tmp_path / "pan.tif")
    ms = translate_raster(MS_PATH, tmp_path / "ms.tif")
    get_preselected_paths(project, pan, ms)
    for name, size in (("fused", "200%"), ("aligned", "100%")):
        path = translate_raster(
            MS_PATH, tmp_path / f"{name}.tif", options=f"-outsize {size} {size}"
        )
        style_output_layer(project.addMapLayer(QgsRasterLayer(path, name)), lambda layer: None)
    assert get_preselected_paths(project) == [pan, ms]
    assess = create_dialog_algorithm("assess")
    fused = assess.parameterDefinition("FUSED").defaultValueForGui()
    assert project.mapLayer(fused).name() == "fused"


def test_dialog_defaults_do_not_affect_scripts(sample_layers):
    dialog_algorithm = create_dialog_algorithm("fuse")
    script_algorithm = QgsApplication.processingRegistry().createAlgorithmById("siupan:fuse")
    for name in ("PAN", "MS", "METHOD", "SEED"):
        assert not dialog_algorithm.parameterDefinition(name).flags() & OPTIONAL_FLAG
        assert script_algorithm.parameterDefinition(name).flags() & OPTIONAL_FLAG
    assert not script_algorithm.parameterDefinition("PAN").defaultValueForGui()
    assert dialog_algorithm.parameterDefinition("METHOD").defaultValueForGui() == "siupan"
