"""The mapping from output pixels to PAN pixels: DEMs, the geoid and the output grid."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from rasterio import Affine, warp
from scenes import make_noise, make_rpcs, make_transform, write_noise_pair, write_raster
from terrain_scenes import (
    DEM_STEP,
    DEM_TRANSFORM,
    GEOID_HEIGHT,
    SIZE,
    evaluate_terrain,
    get_pixel_lonlat,
    make_heights,
    project_to_pan,
    write_dem,
    write_rpc_pair,
)

from siupan_core import OutputOptions, SiupanError, SiupanWarning
from siupan_core.raster.dem import sample_geoid
from siupan_core.raster.inputs import open_inputs
from siupan_core.raster.mapping import open_mapping
from siupan_core.raster.output_plan import plan_output


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    pan, ms = write_rpc_pair(tmp_path_factory.mktemp("rpc"))
    with open_inputs(pan, ms) as inputs:
        yield inputs


@contextmanager
def open_planned_mapping(inputs, **values):
    """Yield the mapping after planning an output with it, which checks the DEM's coverage."""
    with open_mapping(inputs, options := OutputOptions(**values)) as mapping:
        plan_output(inputs, options, None, mapping)
        yield mapping


def measure_error(mapping, get_heights=evaluate_terrain):
    """Return the largest error in PAN pixels, and check that the grid just encloses the scene."""
    grid, margin = mapping.grid, 3
    shape = np.add(grid.box.shape, 2 * margin)
    lonlat = get_pixel_lonlat(
        grid.transform @ Affine.translation(-margin, -margin), grid.crs, shape
    )
    expected = project_to_pan(*lonlat, get_heights(*lonlat) + GEOID_HEIGHT)
    inside = ((expected > 0.1) & (expected < SIZE - 0.1)).all(0)
    pixels = np.argwhere(inside)[:, ::-1] - margin + 0.5
    gaps = np.r_[pixels.min(0), grid.box.shape[::-1] - pixels.max(0)]
    assert gaps.min() > 0 and gaps.max() < margin
    return np.abs(mapping.to_source(pixels[::7]) - expected[:, inside].T[::7]).max()


def write_projected_dem(directory):
    (x,), (y,) = warp.transform("EPSG:4326", "EPSG:3035", [15], [45])
    transform = Affine(5, 0, x - 250, 0, -5, y + 250)
    heights = make_heights(transform, "EPSG:3035", (100, 100))
    return write_dem(directory / "dem.tif", heights, transform, "EPSG:3035")


def write_dem_tiles(directory):
    """Write two tiles on one grid, and a third with wider pixels, as Copernicus has."""
    for name, left, top, width, shape in (
        ("a", 0, 0, 1, (40, 37)),
        ("b", 37, 0, 1, (40, 43)),
        ("c", 0, 40, 1.25, (40, 64)),
    ):
        transform = DEM_TRANSFORM @ Affine.translation(left, top) @ Affine.scale(width, 1)
        write_dem(directory / f"{name}.tif", make_heights(transform, shape=shape), transform)
    return directory


def write_dem_with_voids(directory):
    heights = make_heights()
    heights[:, 30:34, 35:39], heights[:, 50:53, 45:48], heights[:, :, 25] = -32768, -9999, np.nan
    return write_dem(directory / "dem.tif", heights, nodata=-32768)


def write_scaled_dem(directory, unit, unit_meters):
    scale = 0.03 / unit_meters
    path = write_dem(directory / "dem.tif", ((make_heights() - 300) / 0.03).astype("int16"))
    with rasterio.open(path, "r+") as dataset:
        dataset.scales, dataset.offsets, dataset.units = [scale], [300 / unit_meters], [unit]
    return path


DEM_WRITERS = {
    "geographic": lambda directory: write_dem(directory / "dem.tif"),
    "projected": write_projected_dem,
    "tiles": write_dem_tiles,
    "voids": write_dem_with_voids,
    "scaled_feet": lambda directory: write_scaled_dem(directory, "US survey foot", 0.3048),
    "centimeters": lambda directory: write_scaled_dem(directory, "cm", 0.01),
    "vertical_crs_in_feet": lambda d: write_dem(
        d / "dem.tif", make_heights() / 0.3048, crs="EPSG:4326+8228"
    ),
    "ellipsoidal_crs": lambda d: write_dem(
        d / "dem.tif", make_heights() + GEOID_HEIGHT, crs="EPSG:4979"
    ),
    "longitudes_past_360": lambda d: write_dem(
        d / "dem.tif", None, Affine.translation(360, 0) @ DEM_TRANSFORM
    ),
}


@pytest.mark.parametrize("kind", DEM_WRITERS)
def test_open_mapping_follows_terrain_of_any_dem(inputs, tmp_path, kind):
    with open_planned_mapping(inputs, dem=DEM_WRITERS[kind](tmp_path)) as mapping:
        assert measure_error(mapping) < (0.07 if kind == "tiles" else 0.04)
        assert mapping.grid.crs == "EPSG:32633"


def test_open_mapping_accepts_open_dataset(inputs, tmp_path):
    with (
        rasterio.open(write_dem(tmp_path / "dem.tif")) as dem,
        open_planned_mapping(inputs, dem=dem) as mapping,
    ):
        assert measure_error(mapping) < 0.04 and mapping.files == [tmp_path / "dem.tif"]


@pytest.mark.parametrize(("height", "datum"), [(-30, None), (GEOID_HEIGHT - 30, "ellipsoid")])
def test_open_mapping_uses_constant_height_above_datum(inputs, height, datum):
    with open_planned_mapping(inputs, height=height, dem_datum=datum) as mapping:
        assert measure_error(mapping, lambda *_: -30) < 0.01


@pytest.mark.parametrize(("crs", "size"), [(3857, 1.5), ("EPSG:4326", 1e-5), ("EPSG:3035", None)])
def test_open_mapping_snaps_grid_to_resolution(inputs, tmp_path, crs, size):
    dem = write_dem(tmp_path / "dem.tif")
    with open_planned_mapping(inputs, dem=dem, crs=crs, resolution=size) as mapping:
        assert measure_error(mapping) < 0.03
    transform, size = mapping.grid.transform, size or 0.73  # the PAN's pixels are 0.62 x 0.87 m
    assert (transform.a, transform.b, transform.d, transform.e) == (size, 0, 0, -size)
    origin = np.array([transform.c, transform.f]) / size
    assert origin == pytest.approx(origin.round(), abs=1e-6)


def test_open_mapping_samples_heights_before_correction(inputs, tmp_path):
    with open_mapping(inputs, OutputOptions(dem=write_dem(tmp_path / "dem.tif"))) as mapping:
        corrected = replace(mapping, correction=lambda pixels: pixels + np.array([40, 0]))
        corrected = plan_output(inputs, OutputOptions(), None, corrected).resampling.mapping
        grid, pixel = corrected.grid, np.array([[100.5, 150.5]])
        lonlat = get_pixel_lonlat(grid.transform, grid.crs, grid.box.shape)[:, 150]
        expected = project_to_pan(*lonlat[:, 140], evaluate_terrain(*lonlat[:, 100]) + GEOID_HEIGHT)
        assert corrected.to_source(pixel)[0] == pytest.approx(expected, abs=0.02)
    assert (mapping.grid.transform.c - grid.transform.c) / 0.73 == pytest.approx(40, abs=2)


def test_sample_geoid_matches_published_test_points():
    lonlat = np.array([[269.779155, 38.628155], [305.021114, -14.621217], [359.9995, 38.625473]])
    assert sample_geoid(lonlat) == pytest.approx([-31.628, -2.969, 50.066], abs=0.1)
    east, west, pole = sample_geoid(np.array([[179.9999, 10], [-179.9999, 10], [33, -90]]))
    assert east == pytest.approx(west, abs=0.01) and pole == pytest.approx(-29.53, abs=0.1)


@pytest.mark.parametrize("is_cropped", [True, False])
def test_plan_output_reports_bounds_that_dem_lacks(inputs, tmp_path, is_cropped):
    heights = make_heights()
    heights[..., 46:] = np.nan
    dem = write_dem(tmp_path / "dem.tif", heights[..., :46] if is_cropped else heights)
    with (
        pytest.raises(SiupanError, match=r"longitudes 15.0003\d to 15.0011\d and latitudes 44.999"),
        open_planned_mapping(inputs, dem=dem),
    ):
        pass
    extent = 14.9995, 44.9995, 14.998 + 46 * DEM_STEP, 45.0005  # up to the edge of the DEM
    with open_planned_mapping(inputs, dem=dem, extent=extent):
        pass


def evaluate_coast(longitude, latitude):
    """Return heights that rise to the north-west from a diagonal shore, and 0 on the sea."""
    return np.maximum(5e4 * (15.0003 - longitude + 0.4 * (latitude - 45)), 0)


def write_coastal_dem(path, offset):
    heights = evaluate_coast(*get_pixel_lonlat(DEM_TRANSFORM, "EPSG:4326", (80, 80)))[None]
    return write_dem(path, np.where(heights > 0, heights + offset, -32768), nodata=-32768)


@pytest.mark.parametrize(("offset", "datum"), [(0, None), (GEOID_HEIGHT, "ellipsoid")])
def test_open_mapping_takes_nodata_along_coast_as_sea(inputs, tmp_path, offset, datum):
    values = {"dem": write_coastal_dem(tmp_path / "dem.tif", offset), "dem_datum": datum}
    for extent in (None, (15.0007, 44.9995, 15.0008, 44.9996)):  # the second contains no land
        with (
            pytest.warns(SiupanWarning, match="sea level"),
            open_planned_mapping(inputs, extent=extent, **values) as mapping,
        ):
            assert measure_error(mapping, evaluate_coast) < 0.07


@pytest.mark.parametrize("offset", [20, np.where(np.arange(80)[:, None] < 35, 300, 0)])
def test_plan_output_rejects_nodata_along_plain_or_partly_along_highland(inputs, tmp_path, offset):
    with (
        pytest.raises(SiupanError, match="does not cover"),
        open_planned_mapping(inputs, dem=write_coastal_dem(tmp_path / "dem.tif", offset)),
    ):
        pass


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dem": "far.tif"}, "does not cover the scene"),
        ({"dem": "rgb.tif"}, "has 3 bands"),
        ({"dem": "plain.tif"}, "no geotransform or no CRS"),
        ({"dem": "duplicates"}, "cover the same area"),
        ({"dem": "empty"}, "has 0 tiles"),
        ({"dem": "far.tif", "height": 0}, "not both"),
        ({"dem_datum": "ellipsoid"}, "also pass dem or height"),
        ({"height": float("nan")}, "must be from"),
        ({"resolution": 0}, "must be positive"),
        ({"resolution": 1e-5}, r"specify 0.073 to 365, in the units .*\(metre\)"),
        ({"resolution": 0.5, "crs": 4326}, r"\(degree\)"),
        ({"crs": "UTM"}, "not a projected or geographic CRS"),
        ({"crs": "+proj=ortho +lat_0=-45 +lon_0=-165"}, "valid at the scene"),
    ],
)
def test_open_mapping_rejects_invalid_options(inputs, tmp_path, monkeypatch, values, message):
    monkeypatch.chdir(tmp_path)
    for name in ("duplicates", "empty"):
        (tmp_path / name).mkdir()
    for name in ("far.tif", "duplicates/dem.tif", "duplicates/num.tif"):
        write_dem(name, make_noise(1, 8), Affine(30, 0, 5e5, 0, -30, 4e6), "EPSG:32618")
    write_dem("rgb.tif", make_noise(3, 8))
    write_raster("plain.tif", make_noise(1, 8))
    with pytest.raises(SiupanError, match=message), open_planned_mapping(inputs, **values):
        pass


def test_open_mapping_requires_rpcs_for_terrain(tmp_path):
    with (
        open_inputs(*write_noise_pair(tmp_path)) as inputs,
        pytest.raises(SiupanError, match="has no RPCs"),
        open_planned_mapping(inputs, height=0),
    ):
        pass


def test_open_mapping_uses_rpcs_of_ortho_ready_product(inputs):
    transform = Affine(0.002 / SIZE, 0, 14.999, 0, -0.002 / SIZE, 45.001)
    grid = replace(inputs.grid, transform=transform, crs=rasterio.CRS.from_epsg(4326))
    with open_planned_mapping(replace(inputs, grid=grid), height=900) as mapping:
        assert measure_error(mapping, lambda *_: 900) < 0.01
    stale = replace(grid, transform=transform @ Affine.translation(500, 0))
    with (
        pytest.raises(SiupanError, match="contradict"),
        open_planned_mapping(replace(inputs, grid=stale), height=900),
    ):
        pass


def test_open_mapping_crosses_antimeridian(inputs, tmp_path):
    rpcs = rasterio.rpc.RPC(**make_rpcs(SIZE).to_dict() | {"long_off": 179.9999})
    scene = replace(inputs, grid=replace(inputs.grid, rpcs=rpcs))
    globe = Affine(1, 0, -180, 0, -1, 90)
    dem = write_dem(tmp_path / "dem.tif", np.full((1, 180, 360), 300, "int16"), globe)
    for crs in (None, "EPSG:4326"):
        with open_planned_mapping(scene, dem=dem, dem_datum="ellipsoid", crs=crs) as mapping:
            assert mapping.to_source(mapping.grid.center)[0] == pytest.approx([128, 128], abs=1)
            assert max(mapping.box.shape) < 2 * SIZE


def test_open_mapping_keeps_pixel_size_of_projected_input(inputs):
    grid = replace(
        inputs.grid, transform=make_transform(1.24), crs=rasterio.CRS.from_epsg(32633), rpcs=None
    )
    with open_planned_mapping(replace(inputs, grid=grid), crs="EPSG:32633") as mapping:
        assert mapping.grid.transform.a == 1.24
