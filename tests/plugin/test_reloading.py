"""Overwriting a file that is open in the project."""

from pathlib import Path

import numpy as np
import processing
import pytest
from plugin_helpers import (
    GSA_PARAMETERS,
    MS_PATH,
    PAN_PATH,
    SAMPLE_PARAMETERS,
    render_layer,
    translate_raster,
)
from qgis.core import QgsProcessingException, QgsRasterLayer, QgsRasterRange
from siupan.siupan_plugin.reloading import close_layers_temporarily


@pytest.fixture
def open_layer(project, tmp_path):
    """A layer that has been rendered, which opens a second handle to its file."""
    layer = project.addMapLayer(
        QgsRasterLayer(translate_raster(MS_PATH, tmp_path / "fused.tif"), "old")
    )
    render_layer(layer)
    return layer


def test_fuse_reloads_layer_after_overwriting_its_file(open_layer, project):
    parameters = {
        **SAMPLE_PARAMETERS,
        "BANDS": "4",
        "OUTPUT": open_layer.source(),
        **GSA_PARAMETERS,
    }
    processing.run("siupan:fuse", parameters)
    assert list(project.mapLayers().values()) == [open_layer]
    assert (open_layer.bandCount(), open_layer.width()) == (1, QgsRasterLayer(PAN_PATH).width())
    image = render_layer(open_layer)
    assert np.array_equal(image[..., 0], image[..., 2]) and image[..., 0].std() > 10


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="requires /proc/self/fd")
def test_close_layers_temporarily_closes_file_and_keeps_source(open_layer, project):
    def is_file_open():
        return any(fd.resolve() == Path(path) for fd in Path("/proc/self/fd").iterdir())

    path = open_layer.source()
    assert is_file_open()
    with close_layers_temporarily(project, path):
        assert (render_layer(open_layer) == 255).all()
        assert not is_file_open()
        assert open_layer.source() == path


def test_fuse_restores_layer_after_failure(open_layer):
    open_layer.dataProvider().setUserNoDataValue(1, [QgsRasterRange(0, 9000)])
    expected = render_layer(open_layer)
    with pytest.raises(QgsProcessingException, match="not both"):
        shifts = {"SHIFT_X": 1, "SHIFT_Y": 1, "NO_SHIFT": True}
        processing.run(
            "siupan:fuse", {**SAMPLE_PARAMETERS, "OUTPUT": open_layer.source(), **shifts}
        )
    assert np.array_equal(render_layer(open_layer), expected)
