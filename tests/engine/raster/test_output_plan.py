"""Outputs in reflectance, as pictures and with cutlines."""

import json
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyogrio.raw
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import Affine, warp
from rasterio.crs import CRS
from scenes import (
    UTM_CRS,
    make_noise,
    make_rpcs,
    make_transform,
    open_without_warnings,
    write_noise_pair,
)

from siupan_core import OutputOptions, SiupanError, SiupanWarning
from siupan_core.image.arrays import ArrayImage
from siupan_core.image.box import Box
from siupan_core.raster.grid import Grid
from siupan_core.raster.inputs import open_inputs
from siupan_core.raster.metadata import Acquisition, Band, Calibration
from siupan_core.raster.output_plan import plan_output
from siupan_core.raster.outputs import create_fused_output
from siupan_core.raster.polygons import read_polygons

MS = make_noise(4, 40)  # 50 to 119
MS[:, 20:] //= 3
BAND_NAMES = "blue", "green", "red", "nir"
FUSED = np.kron(MS, np.ones((4, 4), "float32"))
PAN_GRID = Grid(Box(0, 0, 160, 160), make_transform(1), CRS.from_string(UTM_CRS))


@pytest.fixture
def inputs(tmp_path):
    """A scene whose reflectance is 0 at a stored 50, and negative in its lower half."""
    bands = tuple(Band(name, nodata=0, reflectance=Calibration(0.002, -0.1)) for name in BAND_NAMES)
    acquisition = Acquisition(time=datetime(2020, 5, 1, 10, 30), sun_elevation=55.5)
    with open_inputs(*write_noise_pair(tmp_path, MS)) as opened:
        yield replace(opened, band_info=bands, acquisition=acquisition)


@pytest.fixture
def write_output(inputs, tmp_path):
    def write_tiles(bands=None, fused=FUSED, scene=inputs, **options):
        plan = plan_output(scene, OutputOptions(**options), bands)
        with create_fused_output(tmp_path / "out.tif", plan) as writer:
            for box in filter(plan.intersects_box, plan.box.iterate_tiles(64)):
                writer.write(box, fused[plan.band_indices][:, *box.slices].copy())
        return open_without_warnings(tmp_path / "out.tif")

    return write_tiles


def write_layer(path, shapes, crs=UTM_CRS, name=None, grid=PAN_GRID):
    """Write `shapes`, which are in pixels of `grid`, to a vector file in `crs`."""

    def to_crs(pixels):
        return np.stack(warp.transform(grid.map_crs, crs or UTM_CRS, *grid.to_map(pixels).T), 1)

    encoded, kind = shapely.to_wkb(shapely.transform(shapes, to_crs)), shapes[0].geom_type
    pyogrio.raw.write(str(path), encoded, [], [], layer=name, geometry_type=kind, crs=crs)
    return str(path)


def test_reflectance_output_is_calibrated_and_tagged(write_output):
    with write_output(units="reflectance") as result:
        assert result.read() == pytest.approx(0.002 * FUSED - 0.1, abs=1e-7)
        assert (result.dtypes[0], result.nodata, result.units[0]) == (
            "float32",
            None,
            "reflectance",
        )
        assert result.tags()["SIUPAN_UNITS"] == "top-of-atmosphere reflectance"
        assert result.tags()["ACQUISITION_TIME"] == "2020-05-01T10:30:00Z"
        assert result.tags()["SUN_ELEVATION"] == "55.5"
    with write_output(units="reflectance", dtype="int16") as result:
        assert result.read() * result.scales[0] == pytest.approx(0.002 * FUSED - 0.1, abs=1e-7)


def test_plan_output_converts_display_to_output_units_and_bands(inputs):
    stored = plan_output(inputs, OutputOptions()).display
    calibrated = plan_output(inputs, OutputOptions(units="reflectance"), [3, 2, 1, 0]).display
    assert (stored.bands, calibrated.bands) == ((3, 2, 1), (2, 3, 4))
    assert calibrated.white == pytest.approx(0.002 * np.array(stored.white) - 0.1)


@pytest.mark.parametrize(
    ("uncalibrated_count", "options", "bands", "message"),
    [
        (4, {"units": "reflectance"}, None, "calibration of .* is unknown"),
        (1, {"units": "reflectance"}, None, "Band 1 has no calibration"),
        (0, {"units": "reflectance", "dtype": "uint8"}, None, "does not fit"),
        (0, {"units": "reflectance", "dtype": "uint16"}, None, "only 0 to 65535"),
        (0, {"picture": "natural"}, [0, 1], "three bands, not 2"),
        (1, {"picture": "natural"}, None, "not known to have the bands"),
    ],
)
def test_plan_output_rejects_unsupported_options(
    inputs, uncalibrated_count, options, bands, message
):
    band_info = (Band(),) * uncalibrated_count + inputs.band_info[uncalibrated_count:]
    with pytest.raises(SiupanError, match=message):
        plan_output(replace(inputs, band_info=band_info), OutputOptions(**options), bands)


@pytest.mark.parametrize(
    ("bands", "expected_colors"),
    [([3, 2, 1], "gray undefined undefined"), ([1, 0, 2], "green blue red")],
)
def test_output_tags_three_selected_bands_only_with_their_colors(
    write_output, bands, expected_colors
):
    with write_output(bands) as result:
        assert [color.name for color in result.colorinterp] == expected_colors.split()


def test_output_keeps_band_order_with_ambiguous_color_name(write_output, inputs):
    bands = tuple(map(Band, ("blue-green", "yellow", "red", "nir")))
    with write_output([0, 1, 2], scene=replace(inputs, band_info=bands)) as result:
        assert [color.name for color in result.colorinterp] == ["gray", "undefined", "undefined"]


@pytest.mark.parametrize(
    ("names", "bands", "expected_colors"),
    [
        (BAND_NAMES, None, "blue green red undefined"),
        (None, [2, 1, 0], "blue green red"),
    ],
)
def test_output_tags_declared_colors(tmp_path, names, bands, expected_colors):
    pan, (ms,) = write_noise_pair(tmp_path, MS, photometric="rgb")
    with open_without_warnings(ms, "r+") as dataset:
        dataset.descriptions = names or [None] * 4
    with open_inputs(pan, ms) as scene:
        plan = plan_output(scene, OutputOptions(), bands)
    assert [band.color.name for band in plan.profile.bands] == expected_colors.split()


@pytest.mark.parametrize("compression", [{}, {"compress": "jpeg"}])
def test_picture_output_is_masked_rgb_cog(write_output, compression):
    fused = FUSED.copy()
    fused[3, :9, :30] = np.nan
    with write_output(fused=fused, picture="false-colour", creation_options=compression) as result:
        assert (result.dtypes, result.nodata) == (("uint8",) * 3, None)
        assert result.descriptions == ("nir", "red", "green")
        assert [color.name for color in result.colorinterp] == ["red", "green", "blue"]
        assert result.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert result.compression.name == compression.get("compress", "deflate")
        assert np.array_equal(result.dataset_mask() == 0, np.isnan(fused[3]))
        assert len(result.files) == 1


def test_plan_output_warns_for_picture_of_unnamed_bands(inputs):
    unnamed, options = replace(inputs, band_info=(Band(),) * 4), OutputOptions(picture="natural")
    with pytest.warns(SiupanWarning, match="3, 2, 1 are taken to be red, green, blue"):
        plan_output(unnamed, options)
    with pytest.raises(SiupanError, match="choose three bands"):
        plan_output(replace(unnamed, pairs=2 * unnamed.pairs), options)


def test_plan_output_excludes_masked_pixels_from_stretch(inputs):
    upper_half = ArrayImage("mask", (FUSED[:1] >= 50).astype("uint8"))
    masked = replace(inputs, pairs=(replace(inputs.pairs[0], excluded=upper_half),))
    assert max(plan_output(masked, OutputOptions()).display.white) < 50


def test_picture_stretch_is_independent_of_cutline(write_output, tmp_path):
    with write_output(picture="natural") as result:
        unclipped = result.read()
    cutline = write_layer(
        tmp_path / "a.gpkg", [shapely.box(10, 20, 30, 40), shapely.box(130, 70, 150, 90)]
    )
    with write_output(picture="natural", cutline=cutline) as result:
        valid = result.dataset_mask() > 0
        assert (result.transform, result.shape, valid.sum()) == (
            make_transform(1, 10, 20),
            (70, 140),
            800,
        )
        assert np.array_equal(result.read(), unclipped[:, 20:90, 10:150] * valid)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", "EPSG:4326"), ("a.shp", "EPSG:3857"), ("a.shp", None)]
)
def test_cutline_clips_output_for_any_format_and_crs(write_output, inputs, tmp_path, name, crs):
    ring = shapely.box(4.2, -50, 149.7, 139.8) - shapely.box(50.2, 50.2, 135.2, 135.2)
    cutline = write_layer(tmp_path / name, [ring], crs)
    expected = np.ones((160, 160), bool)
    expected[50:135, 50:135] = False
    with write_output(cutline=cutline) as result:
        assert result.transform == make_transform(1, 4, 0)
        assert np.array_equal(result.read(), (FUSED * expected)[:, :140, 4:150])
    plan = plan_output(inputs, OutputOptions(cutline=cutline))
    assert [box for box in plan.box.iterate_tiles(64) if not plan.intersects_box(box)] == [
        Box(64, 64, 128, 128)
    ]


def test_intersects_box_excludes_tile_that_cutline_only_touches(tmp_path):
    triangle = shapely.Polygon([(0, 0), (128, 0), (0, 128)])
    polygons = read_polygons(write_layer(tmp_path / "a.gpkg", [triangle]), PAN_GRID)
    assert [*map(polygons.intersects_box, polygons.box.iterate_tiles(64))] == [True] * 3 + [False]


@pytest.mark.parametrize(
    "grid",
    [
        Grid(PAN_GRID.box, rpcs=make_rpcs(160, 0.2)),
        Grid(PAN_GRID.box, Affine(100, 0, 826_000, 0, -100, 20_000), CRS.from_epsg(32660)),
    ],
    ids=["sensor-level", "across 180 degrees"],
)
def test_read_polygons_supports_rpcs_and_antimeridian(tmp_path, grid):
    shapes = [shapely.box(10, 20, 30, 40), shapely.box(130, 70, 150, 90)]
    polygons = read_polygons(write_layer(tmp_path / "a.gpkg", shapes, "EPSG:4326", grid=grid), grid)
    mask = polygons.rasterize_mask(grid.box)
    assert (mask.sum(), mask[20:40, 10:30].all(), mask[70:90, 130:150].all()) == (800, 1, 1)


def test_read_polygons_covers_scene_with_global_polygon(tmp_path):
    world = shapely.geometry.mapping(shapely.box(-180, -90, 180, 90))
    (tmp_path / "world.json").write_text(json.dumps(world))
    assert read_polygons(tmp_path / "world.json", PAN_GRID).rasterize_mask(PAN_GRID.box).all()


@settings(max_examples=25)
@given(seed=st.integers(0, 999), tile_size=st.integers(20, 170))
def test_rasterize_mask_is_independent_of_tiling(tmp_path_factory, seed, tile_size):
    self_intersecting = shapely.Polygon(np.random.default_rng(seed).uniform(-40, 200, (7, 2)))
    polygons = read_polygons(
        write_layer(tmp_path_factory.mktemp("a") / "a.gpkg", [self_intersecting]), PAN_GRID
    )
    y, x = np.indices(PAN_GRID.box.shape) + 0.5
    expected = shapely.contains_xy(shapely.make_valid(self_intersecting), x, y)
    assert expected[polygons.box.slices].sum() == expected.sum()
    for box in PAN_GRID.box.iterate_tiles(tile_size):
        assert np.array_equal(polygons.rasterize_mask(box), expected[box.slices])
        assert polygons.intersects_box(box) or not expected[box.slices].any()


def test_plan_output_rejects_invalid_cutline(inputs, tmp_path):
    (tmp_path / "corrupt.gpkg").write_text("damaged")
    for name in ("one", "two"):
        two_layer_path = write_layer(
            tmp_path / "two_layers.gpkg", [shapely.box(0, 0, 9, 9)], name=name
        )
    for cutline, message in {
        write_layer(tmp_path / "line.gpkg", [shapely.LineString([(0, 0), (9, 9)])]): "no polygons",
        write_layer(
            tmp_path / "far.gpkg", [shapely.box(900, 0, 909, 9)]
        ): f"{UTM_CRS}.* lie outside",
        two_layer_path: r"several layers \(one, two\)",
        f"{two_layer_path}|layername=three": "Cannot read polygons",
        tmp_path / "corrupt.gpkg": "Cannot read polygons",
        tmp_path / "missing.shp": "does not exist",
    }.items():
        with pytest.raises(SiupanError, match=message):
            plan_output(inputs, OutputOptions(cutline=cutline))
    assert plan_output(
        inputs, OutputOptions(cutline=f"{two_layer_path}|layername=two")
    ).box.shape == (9, 9)
