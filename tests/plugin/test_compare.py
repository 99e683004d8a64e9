from pathlib import Path

import processing
import pytest
from plugin_helpers import PAN_PATH, SAMPLE_PARAMETERS, TEMPORARY_OUTPUT, parse_flags
from qgis.core import (
    QgsCoordinateTransform,
    QgsFeature,
    QgsGeometry,
    QgsRasterLayer,
    QgsVectorLayer,
)


def test_compare_ranks_methods_and_reports_external_fusion(shifted_ms_path, fuse_results):
    parameters = {
        "PAN": PAN_PATH,
        "MS": [shifted_ms_path],
        "FUSED": [fuse_results["OUTPUT"]],
        "REPORT": TEMPORARY_OUTPUT,
    }
    results = processing.run("siupan:compare", parameters)
    ergas_by_output = {key: value for key, value in results.items() if key.endswith("_ERGAS")}
    assert len(ergas_by_output) == 4
    assert min(ergas_by_output, key=ergas_by_output.get) == f"{results['BEST'].upper()}_ERGAS"
    assert results["MATCHED"] is True
    assert "fused $HOME" in Path(results["REPORT"]).read_text("utf-8")


def test_compare_transforms_points_to_pan_crs(project, capture_arguments):
    pan = QgsRasterLayer(PAN_PATH)
    points = QgsVectorLayer("Point?crs=EPSG:4326", "points", "memory")
    project.addMapLayers([pan, points])
    center, feature = pan.extent().center(), QgsFeature()
    to_wgs84 = QgsCoordinateTransform(pan.crs(), points.crs(), project)
    feature.setGeometry(QgsGeometry.fromPointXY(to_wgs84.transform(center)))
    points.dataProvider().addFeatures([feature, feature])
    flags = parse_flags(
        capture_arguments("siupan:compare", {**SAMPLE_PARAMETERS, "PLACES": points})
    )
    assert list(map(float, flags["--at"])) == pytest.approx([center.x(), center.y()] * 2, abs=0.01)
    flags = parse_flags(
        capture_arguments("siupan:compare", {"PRODUCT": "scene.zip", "PLACES": points})
    )
    assert flags["--at-crs"] == ["EPSG:4326"]
    assert float(flags["--at"][0]) == pytest.approx(-87.35, rel=1e-3)
