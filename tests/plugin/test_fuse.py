import re
import shutil

import numpy as np
import processing
import pytest
from osgeo import gdal
from plugin_helpers import (
    GSA_PARAMETERS,
    LANDSAT_SCENE_ID,
    MS_PATH,
    PAN_PATH,
    PAN_PIXEL_SIZE,
    SAMPLE_PARAMETERS,
    TEMPORARY_OUTPUT,
    extract_band,
    get_rgb_bands,
    parse_flags,
    read_pixels,
    render_layer,
    run_and_load,
    translate_raster,
    write_landsat_product,
)
from qgis.core import (
    QgsApplication,
    QgsContrastEnhancement,
    QgsCoordinateReferenceSystem,
    QgsCoordinateTransform,
    QgsMultiBandColorRenderer,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsRasterLayer,
    QgsRectangle,
    QgsReferencedRectangle,
)


def test_fuse_copies_name_and_custom_style_from_ms_layer(sample_layers):
    pan, ms = sample_layers
    renderer = QgsMultiBandColorRenderer(ms.dataProvider(), 4, 3, 2)
    stretch = QgsContrastEnhancement(ms.dataProvider().dataType(4))
    stretch.setMinimumValue(7000)
    stretch.setMaximumValue(21000)
    renderer.setRedContrastEnhancement(stretch)
    renderer.setAlphaBand(4)
    ms.setRenderer(renderer)
    ms.brightnessFilter().setGamma(1.5)
    feedback, progress_values = QgsProcessingFeedback(), []
    feedback.progressChanged.connect(progress_values.append)

    _, layers = run_and_load(
        "siupan:fuse", {"PAN": pan, "MS": [ms], "OUTPUT": TEMPORARY_OUTPUT}, feedback
    )

    layer = layers["ms fused"]
    assert (layer.extent(), layer.width(), layer.bandCount()) == (pan.extent(), pan.width(), 4)
    assert get_rgb_bands(layer) == (4, 3, 2)
    assert layer.renderer().redContrastEnhancement().maximumValue() == 21000
    assert layer.renderer().alphaBand() == -1
    assert layer.brightnessFilter().gamma() == 1.5
    assert layer.dataProvider().hasPyramids()
    assert any(0 < percent < 100 for percent in progress_values)


def test_fuse_stacks_band_files_in_parameter_order(
    project, shifted_ms_path, fuse_results, tmp_path
):
    bands = [
        extract_band(shifted_ms_path, band, tmp_path / f"{name}.tif")
        for band, name in enumerate("zyxw", start=1)
    ]
    results, layers = run_and_load(
        "siupan:fuse", {"PAN": PAN_PATH, "MS": bands, "OUTPUT": TEMPORARY_OUTPUT}
    )
    assert np.array_equal(read_pixels(results["OUTPUT"]), read_pixels(fuse_results["OUTPUT"]))
    assert get_rgb_bands(layers["z fused"]) == (3, 2, 1)


@pytest.mark.parametrize("scaling", ["", "-a_scale 0.00002 -a_offset -0.1"])
def test_fuse_applies_natural_color_when_ms_has_default_style(scaling, sample_layers, tmp_path):
    ms = QgsRasterLayer(translate_raster(MS_PATH, tmp_path / "ms.tif", options=scaling), "ms")
    parameters = {"PAN": PAN_PATH, "MS": [ms], "OUTPUT": TEMPORARY_OUTPUT, **GSA_PARAMETERS}
    layer = run_and_load("siupan:fuse", parameters)[1]["ms fused"]
    assert get_rgb_bands(layer) == (3, 2, 1)
    low, median, high = np.percentile(render_layer(layer)[..., :3], [2, 50, 98])
    assert low < 80 and 50 < median < 190 and high > 140


def test_fuse_styles_quality_layer_with_error_and_mask_flags(project, tmp_path):
    mask_path = str(tmp_path / "mask.tif")
    mask = gdal.Translate(mask_path, PAN_PATH, options="-scale 0 1 0 0 -a_nodata none")
    mask.WriteArray(np.ones((mask.RasterYSize, mask.RasterXSize // 2)))
    del mask
    options = {"OUTPUT": TEMPORARY_OUTPUT, "QUALITY": TEMPORARY_OUTPUT, "MASK": mask_path}
    feedback = QgsProcessingFeedback()

    results, layers = run_and_load("siupan:fuse", {**SAMPLE_PARAMETERS, **options}, feedback)

    assert results["UNMATCHED"] < 0.05
    assert results["TRUSTED"] is True
    assert re.fullmatch(r"The result can be trusted: .*masked.*\.", results["VERDICT"])
    assert results["VERDICT"] in feedback.textLog()
    quality = layers["ms quality"]
    assert quality.renderer().usesBands() == [1]
    assert quality.styleManager().setCurrentStyle("Flags")
    is_flagged = (render_layer(quality) < 255).any(-1)
    assert is_flagged[:, :90].all() and is_flagged[:, 110:].mean() < 0.05


def test_fuse_matches_full_run_for_extent_in_another_crs(project, shifted_ms_path, fuse_results):
    full_layer = QgsRasterLayer(fuse_results["OUTPUT"])
    center_bounds = QgsRectangle.fromCenterAndSize(full_layer.extent().center(), 1500, 900)
    wgs84 = QgsCoordinateReferenceSystem("EPSG:4326")
    to_wgs84 = QgsCoordinateTransform(full_layer.crs(), wgs84, project)
    extent = QgsReferencedRectangle(to_wgs84.transformBoundingBox(center_bounds), wgs84)
    parameters = {
        "PAN": PAN_PATH,
        "MS": [shifted_ms_path],
        "EXTENT": extent,
        "OUTPUT": TEMPORARY_OUTPUT,
    }

    output_path = processing.run("siupan:fuse", parameters)["OUTPUT"]

    crop_layer = QgsRasterLayer(output_path)
    assert crop_layer.extent().contains(center_bounds)
    assert crop_layer.width() < 110
    left = round((crop_layer.extent().xMinimum() - full_layer.extent().xMinimum()) / PAN_PIXEL_SIZE)
    top = round((full_layer.extent().yMaximum() - crop_layer.extent().yMaximum()) / PAN_PIXEL_SIZE)
    rows, columns = slice(top, top + crop_layer.height()), slice(left, left + crop_layer.width())
    expected = read_pixels(fuse_results["OUTPUT"])[:, rows, columns]
    assert np.abs(read_pixels(output_path).astype(int) - expected).max() <= 1


def test_fuse_passes_every_parameter_to_engine(capture_arguments):
    # Parameter name -> (value, expected arguments).
    cases = {
        "OUTPUT": ("/out/a.tif", "-o /out/a.tif"),
        "QUALITY": ("/out/q.tif", "--quality /out/q.tif"),
        "EXTENT": ("1,3,2,4", "--extent 1.0 2.0 3.0 4.0"),
        "SHIFT_X": (-3, "--shift -3.0 0.0"),
        "SHIFT_Y": (0, "--json"),
        "NO_SHIFT": (True, "--no-shift"),
        "REGISTRATION": ("/in/r.json", "--registration /in/r.json"),
        "MASK": (PAN_PATH, f"--mask {PAN_PATH}"),
        "METHOD": ("gsa", "--method gsa"),
        "STEPS": (7, "--steps 7"),
        "SEED": (11, "--seed 11"),
        "WEIGHTS": ("/in/w.safetensors", "--weights /in/w.safetensors"),
        "DEVICE": ("cuda", "--device cuda"),
        "PRECISION": ("float16", "--precision float16"),
        "THREADS": (3, "--threads 3"),
        "TILE_SIZE": (96, "--tile-size 96"),
        "BANDS": ("nir,1-2", "--bands nir,1-2"),
        "DATA_TYPE": ("int8", "--dtype int8"),
        "UNITS": ("reflectance", "--units reflectance"),
        "PICTURE": ("false-colour", "--picture false-colour"),
        "LAYOUT": (3, "--cog"),
        "CREATION_OPTIONS": ("A=1 | B=2", "--co A=1 --co B=2"),
        "CLOUD_MASK": (True, "--cloud-mask"),
        "STRETCH_FROM": ("/in/p.tif", "--stretch-from /in/p.tif"),
        "ALIGN_TO": (PAN_PATH, f"--align-to {PAN_PATH}"),
        "DEM": (PAN_PATH, f"--dem {PAN_PATH}"),
        "HEIGHT": (5.5, "--height 5.5"),
        "DEM_DATUM": ("ellipsoid", "--dem-datum ellipsoid"),
        "RESOLUTION": (0.25, "--resolution 0.25"),
    }
    parameters = {name: value for name, (value, _) in cases.items()}

    arguments = capture_arguments("siupan:fuse", {**SAMPLE_PARAMETERS, **parameters})

    expected = " ".join(["fuse", *(text for _, text in cases.values()), "--"]).split()
    assert parse_flags(arguments) == parse_flags(expected)
    assert arguments[arguments.index("--") + 1 :] == [PAN_PATH, MS_PATH]
    algorithm = QgsApplication.processingRegistry().algorithmById("siupan:fuse")
    names = {parameter.name() for parameter in algorithm.parameterDefinitions()}
    assert names - set(cases) == {"PAN", "MS", "PRODUCT", "CUTLINE", "CRS"}  # in other tests


@pytest.mark.parametrize(
    ("extent", "crs"), [("1,3,2,4 [EPSG:4326]", ["EPSG:4326"]), ("1,3,2,4", None)]
)
def test_fuse_passes_extent_crs_for_product_only_when_specified(
    extent, crs, project, capture_arguments, tmp_path
):
    project.setCrs(QgsCoordinateReferenceSystem("EPSG:3857"))
    parameters = {"PRODUCT": f"{tmp_path}/", "EXTENT": extent, "OUTPUT": TEMPORARY_OUTPUT}
    flags = parse_flags(capture_arguments("siupan:fuse", parameters))
    assert (flags["--extent"], flags.get("--extent-crs")) == (["1.0", "2.0", "3.0", "4.0"], crs)


def test_fuse_prefers_product_and_resolves_image_to_directory(capture_arguments, tmp_path):
    image_path = shutil.copy(PAN_PATH, tmp_path)
    parameters = {**SAMPLE_PARAMETERS, "PRODUCT": image_path, "OUTPUT": TEMPORARY_OUTPUT}
    assert capture_arguments("siupan:fuse", parameters)[-2:] == ["--", str(tmp_path)]


@pytest.mark.parametrize("archive_format", [None, "tar"])
def test_fuse_reads_landsat_product(archive_format, project, tmp_path):
    (directory := tmp_path / LANDSAT_SCENE_ID).mkdir()
    product_path = write_landsat_product(directory)
    if archive_format:
        product_path = shutil.make_archive(str(directory), archive_format, directory)
    options = {
        "EXTENT": "-87.36,-87.34,30.655,30.67 [EPSG:4326]",
        "OUTPUT": TEMPORARY_OUTPUT,
        **GSA_PARAMETERS,
    }
    results, layers = run_and_load("siupan:fuse", {"PRODUCT": product_path, **options})
    layer = layers[f"{LANDSAT_SCENE_ID} fused"]
    assert (results["SHIFT_X"], results["SHIFT_Y"]) == (0, 0)
    assert (layer.bandCount(), get_rgb_bands(layer)) == (7, (4, 3, 2))
    assert 120 < layer.width() < 140


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MS": None}, "Select a PAN and an MS layer"),
        ({"MS": [MS_PATH, "missing.tif"]}, "every MS layer.*missing.tif"),
        ({"CREATION_OPTIONS": "LZW"}, "^Error: Invalid value for '--co'"),
        ({"SHIFT_X": 1}, r"SHIFT_X=1\.0 and SHIFT_Y=None"),
        ({"OUTPUT": "fused.png"}, "writes GeoTIFF|not supported"),
        ({"OUTPUT": MS_PATH}, "input.*ms.tif|ms.tif.*input"),
    ],
)
def test_fuse_rejects_invalid_parameters(overrides, message):
    with pytest.raises(QgsProcessingException, match=message):
        processing.run(
            "siupan:fuse", {**SAMPLE_PARAMETERS, "OUTPUT": TEMPORARY_OUTPUT, **overrides}
        )


def test_fuse_passes_map_options_and_extent_in_its_own_crs(capture_arguments, sample_layers):
    pan, ms = sample_layers
    parameters = {"PAN": pan, "MS": [ms], "OUTPUT": TEMPORARY_OUTPUT}
    map_parameters = {"DEM": pan, "HEIGHT": -12.5, "DEM_DATUM": "ellipsoid", "RESOLUTION": 0.25}
    map_parameters |= {"CRS": QgsCoordinateReferenceSystem("EPSG:2154")}
    map_parameters |= {"EXTENT": "1,2,3,4 [EPSG:2154]"}

    flags = parse_flags(capture_arguments("siupan:fuse", parameters | map_parameters))

    names = "dem", "height", "dem-datum", "resolution", "crs", "extent-crs"
    expected = [PAN_PATH, "-12.5", "ellipsoid", "0.25", "EPSG:2154", "EPSG:2154"]
    assert [flags[f"--{name}"] for name in names] == [[value] for value in expected]
    assert not {f"--{name}" for name in names} & set(
        parse_flags(capture_arguments("siupan:fuse", parameters))
    )
    feedback = QgsProcessingFeedback()
    with pytest.raises(QgsProcessingException):
        processing.run("siupan:fuse", parameters | {"CRS": "EPSG:1"}, feedback=feedback)
    assert "CRS must be a CRS such as" in feedback.textLog()


def test_fuse_loads_styled_layer_aligned_on_requested_grid(project, shifted_ms_path):
    parameters = {**SAMPLE_PARAMETERS, **GSA_PARAMETERS, "CRS": "EPSG:3857", "RESOLUTION": 40}
    parameters |= {"ALIGN_TO": shifted_ms_path, "OUTPUT": TEMPORARY_OUTPUT}
    results, layers = run_and_load("siupan:fuse", parameters)

    (layer,) = layers.values()
    assert (layer.crs().authid(), layer.rasterUnitsPerPixelX()) == ("EPSG:3857", 40)
    assert len(set(get_rgb_bands(layer))) == 3
    assert results["SHIFT_METERS"] == pytest.approx(np.hypot(45, 30), abs=4.5)
