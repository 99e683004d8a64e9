"""The engine receives each layer with the overrides from its QGIS properties."""

import zipfile

import numpy as np
import processing
import pytest
from osgeo import gdal, ogr
from plugin_helpers import (
    GSA_PARAMETERS,
    MS_PATH,
    PAN_PATH,
    SAMPLE_PARAMETERS,
    TEMPORARY_OUTPUT,
    parse_flags,
    read_pixels,
    translate_raster,
    write_ms_with_square,
)
from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsCoordinateTransform,
    QgsFeature,
    QgsGeometry,
    QgsProcessingException,
    QgsProcessingFeatureSourceDefinition,
    QgsRasterLayer,
    QgsRasterRange,
    QgsRectangle,
    QgsVectorLayer,
)
from siupan.siupan_plugin.layer_sources import build_dataset_name


def set_nodata(layer, *values, use_source=True):
    for band in range(1, layer.bandCount() + 1):
        layer.dataProvider().setUserNoDataValue(
            band, [QgsRasterRange(value, value) for value in values]
        )
        layer.dataProvider().setUseSourceNoDataValue(band, use_source)


def run_fusion(pan, ms, **options):
    parameters = {"PAN": pan, "MS": [ms], "OUTPUT": TEMPORARY_OUTPUT, **GSA_PARAMETERS, **options}
    return gdal.Open(processing.run("siupan:fuse", parameters)["OUTPUT"])


def read_valid_mask(image):
    return image.GetRasterBand(1).GetMaskBand().ReadAsArray() > 0


@pytest.mark.parametrize(
    ("user_nodata", "use_source", "expected_masked"),
    [
        ([], True, [5]),
        ([], False, []),
        ([0], True, [0, 5]),
        ([0], False, [0]),
        ([-9999], True, [5]),  # GDAL would clamp it to 0
        ([0.2], False, []),
    ],
)
def test_build_dataset_name_masks_same_pixels_as_qgis(
    user_nodata, use_source, expected_masked, tmp_path
):
    values = np.array([[0, 5, 9]])
    image = gdal.GetDriverByName("GTiff").Create(str(tmp_path / "a.tif"), 3, 1, 1, gdal.GDT_UInt16)
    image.WriteArray(values)
    image.GetRasterBand(1).SetNoDataValue(5)
    del image
    layer = QgsRasterLayer(str(tmp_path / "a.tif"))
    set_nodata(layer, *user_nodata, use_source=use_source)

    image = gdal.Open(build_dataset_name(layer))

    assert list(values[~read_valid_mask(image)]) == expected_masked
    assert np.array_equal(
        image.ReadAsArray()[read_valid_mask(image)], values[read_valid_mask(image)]
    )


def test_fuse_applies_nodata_and_crs_overrides(tmp_path):
    wrong_crs_path = write_ms_with_square(9001, tmp_path / "R&D ms.tif", outputSRS="EPSG:32633")
    ms = QgsRasterLayer(wrong_crs_path)
    ms.setCrs(QgsRasterLayer(MS_PATH).crs())
    set_nodata(ms, 9001)
    valid_mask = read_valid_mask(run_fusion(PAN_PATH, ms))
    assert not valid_mask[102:138, 102:138].any()
    assert valid_mask[150:].mean() > 0.95


def test_build_dataset_name_passes_custom_crs_and_open_options(tmp_path):
    path = translate_raster(MS_PATH, tmp_path / "ms.tif")
    gdal.Open(path).BuildOverviews("NEAREST", [2])
    layer = QgsRasterLayer(f"{path}|option:OVERVIEW_LEVEL=0")
    layer.setCrs(QgsCoordinateReferenceSystem("PROJ:+proj=tmerc +lon_0=-86.25 +datum=WGS84"))
    image = gdal.Open(build_dataset_name(layer))
    assert image.GetSpatialRef().GetProjParm("central_meridian") == -86.25
    assert image.RasterXSize == layer.width() < QgsRasterLayer(MS_PATH).width()


def test_fuse_reads_archived_layers_and_subdatasets(tmp_path):
    with zipfile.ZipFile(tmp_path / "pair.zip", "w") as archive:
        archive.write(MS_PATH, "ms.tif")
    pan = translate_raster(PAN_PATH, tmp_path / "pan.gpkg", creationOptions=["RASTER_TABLE=pan"])
    ms = QgsRasterLayer(f"/vsizip/{tmp_path}/pair.zip/ms.tif")
    fused = run_fusion(QgsRasterLayer(f"GPKG:{pan}:pan"), ms).ReadAsArray()
    assert fused.shape == (4, *read_pixels(PAN_PATH).shape)
    assert fused.mean((1, 2)) == pytest.approx(read_pixels(MS_PATH).mean((1, 2)), rel=0.01)


def test_fuse_suggests_export_for_unsupported_layer(sample_layers):
    pan, ms = sample_layers
    parameters = {"LAYERS": [pan], "EXPRESSION": '"pan@1" * 2', "LAYER_NAME": "doubled"}
    virtual_layer = processing.run("native:virtualrastercalc", parameters)["OUTPUT"]
    with pytest.raises(QgsProcessingException, match=r'"doubled" .* Export > Save As'):
        run_fusion(virtual_layer, ms)
    set_nodata(ms, 1, 2)
    with pytest.raises(QgsProcessingException, match=r'"ms" has nodata .* Export > Save As'):
        run_fusion(pan, ms)


@pytest.fixture
def polygon_layer(project):
    """An EPSG:4326 layer with a selected square of 100 x 100 PAN pixels and a smaller one."""
    layer = QgsVectorLayer("Polygon?crs=EPSG:4326&field=fid:text", "fields", "memory")
    pan = QgsRasterLayer(PAN_PATH)
    for offset_x, size in ((0, 1500), (2000, 300)):
        feature = QgsFeature(layer.fields())
        square = QgsGeometry.fromRect(
            QgsRectangle.fromCenterAndSize(pan.extent().center(), size, size)
        )
        square.translate(offset_x, 0)
        square.transform(QgsCoordinateTransform(pan.crs(), layer.crs(), project))
        feature.setGeometry(square)
        layer.dataProvider().addFeature(feature)
    layer.selectByIds([1])
    return project.addMapLayer(layer)


def test_fuse_clips_to_selected_features_of_memory_layer(polygon_layer):
    selection = QgsProcessingFeatureSourceDefinition(polygon_layer.id(), selectedFeaturesOnly=True)
    image = run_fusion(PAN_PATH, MS_PATH, CUTLINE=selection)
    assert read_valid_mask(image).sum() == pytest.approx(100**2, rel=0.03)
    assert image.RasterXSize < 110


def test_estimate_shift_exports_polygon_mask(polygon_layer, capture_arguments):
    parameters = {**SAMPLE_PARAMETERS, "MASK": polygon_layer}
    (path,) = parse_flags(capture_arguments("siupan:estimateshift", parameters))["--mask"]
    dataset = ogr.Open(path)
    areas = [feature.geometry().Area() for feature in dataset.GetLayer()]
    assert areas == pytest.approx(
        [feature.geometry().area() for feature in polygon_layer.getFeatures()]
    )
    assert dataset.GetLayer().GetSpatialRef().GetAuthorityCode(None) == "4326"
