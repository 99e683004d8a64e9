"""The styles and legends of the output layers."""

import numpy as np
import pytest
from osgeo import gdal
from plugin_helpers import MS_PATH, render_layer, translate_raster
from qgis.core import QgsLayerTreeModel, QgsMultiBandColorRenderer, QgsRasterLayer
from qgis.PyQt.QtCore import Qt
from siupan.siupan_plugin.styling import (
    apply_quality_style,
    create_display_style,
    style_output_layer,
)

SIZE = 200


def create_quality_layer(expected_error, path):
    dataset = gdal.GetDriverByName("GTiff").Create(str(path), SIZE, SIZE, 2, gdal.GDT_Float32)
    dataset.SetGeoTransform((0, 1, 0, SIZE, 0, -1))
    dataset.GetRasterBand(1).SetNoDataValue(np.nan)
    dataset.GetRasterBand(1).WriteArray(np.broadcast_to(expected_error, (SIZE, SIZE)))
    del dataset
    layer = QgsRasterLayer(str(path))
    apply_quality_style(layer)
    return layer


def get_legend_labels(layer):
    return [label for label, _ in layer.renderer().legendSymbologyItems()]


def test_quality_style_highlights_only_largest_errors(tmp_path):
    # From 0 to 20% across the columns, as in a well-fused urban scene, with half the rows nodata.
    expected_error = np.tile(np.linspace(0, 0.2, SIZE), (SIZE, 1))
    expected_error[SIZE // 2 :] = np.nan
    expected_error[:5, :5] = 0.6
    layer = create_quality_layer(expected_error, tmp_path / "quality.tif")

    image = render_layer(layer, layer.extent(), SIZE)[: SIZE // 2]

    is_colored = (image < 255).any(-1)
    assert is_colored.mean() == pytest.approx(0.1, abs=0.01)
    assert is_colored[:, -15:].all() and not is_colored[10:, :170].any()
    blue, green, red, _ = image[2, 2]
    assert red > 200 and max(green, blue) < 80


@pytest.mark.parametrize(
    ("expected_error", "upper_bounds", "is_colored"),
    [(0.04, (5, 10, 20), False), (np.nan, (5, 10, 20), False), (0.6, (25, 35, 50), True)],
)
def test_quality_style_limits_class_bounds(expected_error, upper_bounds, is_colored, tmp_path):
    layer = create_quality_layer(expected_error, tmp_path / "quality.tif")
    expected_labels = [*(f"up to {bound}%" for bound in upper_bounds), f"over {upper_bounds[-1]}%"]
    assert get_legend_labels(layer) == expected_labels
    assert ((render_layer(layer) < 255).any(-1) == is_colored).all()


def test_quality_style_has_distinct_classes_for_uniform_error(tmp_path):
    layer = create_quality_layer(0.22, tmp_path / "quality.tif")
    assert get_legend_labels(layer) == ["up to 22%", "up to 23%", "up to 24%", "over 24%"]


def test_legend_omits_color_tags_that_contradict_swatches(project, tmp_path):
    def get_tree_labels():
        nodes = model.layerLegendNodes(project.layerTreeRoot().findLayer(layer))
        return [node.data(Qt.ItemDataRole.DisplayRole) for node in nodes]

    path = translate_raster(
        MS_PATH, tmp_path / "ms.tif", options="-colorinterp red,green,blue,undefined"
    )
    model = QgsLayerTreeModel(project.layerTreeRoot())
    layer = project.addMapLayer(QgsRasterLayer(path))
    display = {"bands": [3, 2, 1], "black": [0] * 3, "white": [20_000] * 3, "gamma": 1}

    style_output_layer(layer, create_display_style(display))

    assert get_tree_labels() == ["Band 3: red", "Band 2: green", "Band 1: blue"]
    layer.setRenderer(QgsMultiBandColorRenderer(layer.dataProvider(), 4, 3, 2))
    assert get_tree_labels()[0] == "Band 4: nir"
