"""Orthorectification and reprojection of every kind of output."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from scenes import ALIGNED_SCENE, make_scene, make_transform, read_raster, write_scene_raster
from scipy import ndimage
from terrain_scenes import SIZE, get_pan_positions, make_heights, write_dem, write_rpc_pair
from vendor_products import write_landsat_product

from siupan_core import FuseOptions, OutputOptions, QualityFlag, SiupanError, fuse, fuse_batch
from siupan_core.cli import siupan
from siupan_core.raster.convolution import CUBIC_KERNEL

OPTIONS = FuseOptions(method="gsa", shift=(0, 0))
CLASSES = np.array([0, 7, 21824, 65000])[np.indices((64, 64)).sum(0) // 9 % 4]


def read_flags(path):
    return read_raster(path)[1].astype(int)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A scene with a categorical band, fused in sensor geometry and with its DEM."""
    directory = tmp_path_factory.mktemp("terrain")
    pair = write_rpc_pair(directory, np.concatenate([ALIGNED_SCENE.ms, CLASSES[None]]))
    raw, ortho, quality, dem = (
        directory / f"{name}.tif" for name in ("raw", "ortho", "quality", "dem")
    )
    results = [
        fuse(*pair, raw, OPTIONS),
        fuse(*pair, ortho, OPTIONS, OutputOptions(dem=write_dem(dem), quality=quality)),
    ]
    return SimpleNamespace(
        pair=pair, dem=dem, raw=raw, ortho=ortho, quality=quality, results=results
    )


def read_window(path, window_path):
    """Return the pixels of `path` within the bounds of `window_path`, which is on its grid."""
    with rasterio.open(path) as full, rasterio.open(window_path) as window:
        left, top = offset = np.array(~full.transform @ window.transform @ (0, 0))
        assert offset == pytest.approx(offset.round(), abs=1e-6) and full.res == window.res
        return read_raster(path)[:, round(top) :, round(left) :][:, : window.height, : window.width]


def interpolate_cubic(band, y, x):
    """Apply CUBIC_KERNEL, whose accuracy has its own tests, by direct summation."""
    (rows, y_weights), (columns, x_weights) = (
        (axis.astype(int) - 1, CUBIC_KERNEL[(axis % 1 * len(CUBIC_KERNEL)).astype(int)].T)
        for axis in (y, x)
    )
    return sum(
        y_weights[i] * x_weights[j] * band[rows + i, columns + j] for i, j in np.ndindex(4, 4)
    )


def test_fuse_places_every_band_on_terrain(scene):
    raw, ortho, (x, y) = (
        read_raster(scene.raw),
        read_raster(scene.ortho),
        get_pan_positions(scene.ortho),
    )
    distance = np.maximum(abs(x - SIZE / 2), abs(y - SIZE / 2)) - SIZE / 2
    assert (
        np.isfinite(ortho[:, distance < -0.05]).all() and np.isnan(ortho[:, distance > 0.05]).all()
    )
    inside = distance < -4
    positions = y[inside] - 0.5, x[inside] - 0.5
    for band, actual in zip(raw[:4], ortho, strict=False):
        expected = interpolate_cubic(band, *positions)
        gradients = [ndimage.map_coordinates(image, positions) for image in np.gradient(band)]
        shift = np.linalg.lstsq(np.transpose(gradients), actual[inside] - expected, rcond=None)[0]
        assert np.abs(shift).max() < 0.02  # PAN pixels
        assert np.std(actual[inside] - expected) < 0.01 * band.std()
    assert np.mean(ortho[4][inside] == ndimage.map_coordinates(raw[4], positions, order=0)) > 0.995
    assert set(ortho[4][np.isfinite(ortho[4])]) == set(CLASSES.ravel())
    assert (((read_flags(scene.quality) & QualityFlag.MASKED) > 0) == np.isnan(ortho[0])).all()
    with rasterio.open(scene.ortho) as dataset, rasterio.open(scene.quality) as quality:
        assert (dataset.rpcs, dataset.transform, dataset.crs) == (
            None,
            quality.transform,
            quality.crs,
        )
        assert dataset.tags()["SIUPAN_TERRAIN"] == "dem.tif above egm96"


def test_fuse_reports_whether_result_is_terrain_corrected(scene):
    raw, ortho = scene.results
    assert raw.terrain_corrected is False and "not terrain-corrected" in raw.verdict
    assert ortho.terrain_corrected is True and "terrain" not in ortho.verdict


@pytest.mark.parametrize(
    "extent", [(14.9995, 44.9996, 15.0004, 45.0003), (499_960, 4_982_910, 500_030, 4_982_985)]
)
def test_fuse_extent_in_either_crs_equals_full_run(scene, output_path, extent):
    options = FuseOptions(method="gsa", shift=(0, 0), tile_size=96, threads=2)
    fuse(*scene.pair, output_path, options, OutputOptions(dem=scene.dem, extent=extent))
    values = read_raster(output_path)
    assert min(values.shape[1:]) > 90 and max(values.shape) < 110
    difference = np.abs(values - read_window(scene.ortho, output_path))
    assert difference.max() <= 1 and difference.mean() < 0.001  # rounding of the fusion


def test_fuse_clips_picture_to_cutline_on_output_grid(scene, tmp_path, output_path):
    ring = [[14.9994, 44.9995], [15.0006, 44.9995], [15, 45.0005], [14.9994, 44.9995]]
    (cutline := tmp_path / "triangle.geojson").write_text(
        json.dumps({"type": "Polygon", "coordinates": [ring]})
    )
    options = OutputOptions(dem=scene.dem, cutline=cutline, picture="natural")
    fuse(*scene.pair, output_path, FuseOptions(method="gsa", shift=(0, 0), bands="3,2,1"), options)
    picture, values = read_raster(output_path)[0], read_window(scene.ortho, output_path)[2]
    valid = np.isfinite(picture)
    assert valid.mean() == pytest.approx(0.5, abs=0.02) and valid[-3].sum() > 10 * valid[3].sum()
    with rasterio.open(output_path) as dataset:
        stretch = json.loads(dataset.tags()["SIUPAN_STRETCH"])
    levels = ((values - stretch["black"][0]) / (stretch["white"][0] - stretch["black"][0])).clip(
        0, 1
    )
    assert np.median(np.abs(picture - 255 * levels ** (1 / stretch["gamma"]))[valid]) < 0.5


def test_fuse_averages_map_projected_input_to_larger_pixels(pan_path, ms_path, tmp_path):
    fuse(pan_path, ms_path, tmp_path / "1.tif", OPTIONS)
    result = fuse(pan_path, ms_path, tmp_path / "4.tif", OPTIONS, OutputOptions(resolution=4))
    expected = read_raster(tmp_path / "1.tif").reshape(4, 64, 4, 64, 4).mean((2, 4))
    assert np.abs(read_raster(tmp_path / "4.tif") - expected).max() <= 0.501
    assert result.terrain_corrected is None


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
def test_fuse_reprojects_reflectance(tmp_path):
    write_landsat_product(product := tmp_path / "product")
    landsat = make_scene(64, 7, ratio=2)
    for number, band in enumerate([*landsat.ms, *landsat.pan], 1):
        transform = make_transform(1 if number == 8 else 2)
        write_scene_raster(product / f"l_b{number}.tif", 5000 + 10 * band[None], transform)
    for name, crs in (("native.tif", None), ("mercator.tif", "EPSG:3857")):
        fuse(product, (), tmp_path / name, OPTIONS, OutputOptions(units="reflectance", crs=crs))
    native, mercator = (
        np.nanmean(read_raster(tmp_path / n), (1, 2)) for n in ("native.tif", "mercator.tif")
    )
    assert mercator == pytest.approx(native, rel=0.01)


def test_fuse_does_not_overwrite_dem_tile(scene, tmp_path):
    with pytest.raises(SiupanError, match="input"):
        fuse(*scene.pair, write_dem(tmp_path / "tile.tif"), OPTIONS, OutputOptions(dem=tmp_path))


@pytest.mark.parametrize("stage", ["Mapping", "Finishing the file"])
def test_fuse_leaves_no_file_if_canceled(scene, tmp_path, stage):
    def cancel_job(fraction, name):
        if name == stage:
            raise KeyboardInterrupt

    options = OutputOptions(dem=scene.dem, resolution=0.3, quality=tmp_path / "quality.tif")
    with pytest.raises(KeyboardInterrupt):
        fuse(*scene.pair, tmp_path / "out.tif", OPTIONS, options, cancel_job)
    assert not list(tmp_path.iterdir())


def test_fuse_command_accepts_map_options(scene, output_path):
    flags = "--method gsa --height -12.5 --dem-datum ellipsoid --crs EPSG:3035 --resolution 2"
    arguments = [
        "fuse",
        *map(str, scene.pair),
        "-o",
        str(output_path),
        "--no-shift",
        *flags.split(),
    ]
    assert CliRunner().invoke(siupan, arguments, catch_exceptions=False).exit_code == 0
    with rasterio.open(output_path) as dataset:
        assert (dataset.crs, dataset.res) == ("EPSG:3035", (2, 2))
        assert dataset.tags()["SIUPAN_TERRAIN"] == "-12.5 m above ellipsoid"


def test_fuse_batch_aligns_to_reference(scene, tmp_path):
    (pairs := tmp_path / "pairs.csv").write_text(
        "pan,ms,output\n{},{},out.tif\n".format(*scene.pair)
    )
    with rasterio.open(scene.ortho) as dataset:
        moved = dataset.transform @ rasterio.Affine.translation(4, -3)
    ortho = read_raster(scene.ortho)[:1]
    reference = write_scene_raster(tmp_path / "basemap.tif", ortho, moved, "float32", nodata=np.nan)

    options = OutputOptions(dem=scene.dem, align_to=reference)
    assert fuse_batch(pairs, options=OPTIONS, output_options=options).fused == 1

    with rasterio.open(tmp_path / "out.tif") as dataset:
        left, top = map(round, ~dataset.transform @ moved @ (50, 50))
    aligned = read_raster(tmp_path / "out.tif")[0, top : top + 150, left : left + 150]
    assert np.std(aligned - ortho[0, 50:200, 50:200]) < 0.2 * np.nanstd(ortho)


def test_fuse_batch_repeats_row_if_dem_tile_changes(scene, tmp_path):
    (tiles := tmp_path / "tiles").mkdir()
    (pairs := tmp_path / "pairs.csv").write_text(
        "pan,ms,output\n{},{},out.tif\n".format(*scene.pair)
    )
    counts = []
    for offset in (0, None, 5):
        if offset is not None:
            write_dem(tiles / "dem.tif", make_heights() + offset)
        counts.append(
            fuse_batch(pairs, options=OPTIONS, output_options=OutputOptions(dem=tiles)).fused
        )
    assert counts == [1, 0, 1]
