"""The result is independent of the tile size, the thread count and the extent."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scenes import compute_relative_rmse, make_scene, make_transform, read_raster, write_scene_pair

from siupan_core import FuseOptions, OutputOptions, Placement, fuse, fuse_arrays
from siupan_core.fusion import consistency

pytestmark = pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")

SHAPE = 200, 330
ONE_TILE = FuseOptions(tile_size=4096, threads=1)
# No shrink phase: it would fuse hundreds of scenes.
few_examples = settings(max_examples=6, phases=[Phase.generate])
SHIFTS = {
    "global": {},
    "per band": {"band_shifts": [(1.5, 0), (0, -1), (-1.5, 0), (0, 1)]},
    "local": {"field": lambda x, y: (2 * np.sin(y / 60), 1.5 * np.cos(x / 80))},
}
nodata_boxes = st.lists(
    st.tuples(st.integers(0, 190), st.integers(0, 320), st.integers(1, 90), st.integers(1, 130)),
    max_size=3,
)


@cache
def make_shifted_scene(shift_kind, ratio):
    return make_scene(SHAPE, ratio=ratio, shift=(-2.3, 3.1), **SHIFTS[shift_kind])


def insert_nodata(image, boxes, ratio=1):
    image = image.copy()
    for box in boxes:
        top, left, height, width = (int(value / ratio) for value in box)
        image[0, top : top + height + 1, left : left + width + 1] = np.nan
    return image


def assert_within_one_count(first, second):
    assert np.array_equal(np.isnan(first), np.isnan(second))
    assert np.nanmax(np.abs(first - second)) <= 1


@pytest.mark.parametrize("shift_kind", SHIFTS)
@few_examples
@given(
    ratio=st.sampled_from([4, 2, 2.5, 3.3, 1.5, 6]),
    pan_nodata=nodata_boxes,
    ms_nodata=nodata_boxes,
    tile_size=st.sampled_from([96, 128, 160]),
    threads=st.integers(1, 3),
)
def test_fuse_arrays_ignores_tile_size_and_thread_count(
    shift_kind, ratio, pan_nodata, ms_nodata, tile_size, threads
):
    scene = make_shifted_scene(shift_kind, ratio)
    arguments = (
        insert_nodata(scene.pan, pan_nodata),
        insert_nodata(scene.ms, ms_nodata, ratio),
        Placement(ratio, ratio),
    )
    tiled, _ = fuse_arrays(*arguments, FuseOptions(tile_size=tile_size, threads=threads))
    assert_within_one_count(tiled, fuse_arrays(*arguments, ONE_TILE)[0])


@pytest.mark.parametrize(
    "method_options", [{"steps": 1}, {"steps": 5}, {"steps": 12}, {"method": "gsa"}]
)
def test_fuse_arrays_ignores_tile_size_for_each_method(method_options):
    scene = make_scene((96, 512), ratio=2)
    untiled, tiled = (
        fuse_arrays(scene.pan, scene.ms, options=FuseOptions(tile_size=size, **method_options))[0]
        for size in (512, 128)
    )
    assert_within_one_count(untiled, tiled)


def test_fuse_arrays_ignores_tile_size_on_unchecked_16_bit_tiles(monkeypatch):
    """Most tiles of a large scene have no check window, whose margin would add to the network's."""
    monkeypatch.setattr(consistency, "_iterate_check_windows", lambda box, extent: iter(()))
    bands = read_raster(Path(__file__).parents[3] / "resources/sample/ms.tif")[:, :120, :160]
    pan, ms = bands.mean(0), bands.reshape(-1, 30, 4, 40, 4).mean((2, 4))
    untiled, tiled = (
        fuse_arrays(pan, ms, options=FuseOptions(tile_size=size))[0] for size in (192, 64)
    )
    assert_within_one_count(untiled, tiled)


def test_fuse_ignores_tile_size_when_uint8_clips(tmp_path):
    scene = make_scene((96, 400), bands=3)
    paths = write_scene_pair(
        tmp_path, scene._replace(pan=scene.pan / 3, ms=scene.ms / 3), dtype="uint8"
    )
    fuse(*paths, tmp_path / "untiled.tif", ONE_TILE)
    fuse(*paths, tmp_path / "tiled.tif", FuseOptions(tile_size=96))
    assert_within_one_count(
        read_raster(tmp_path / "untiled.tif"), read_raster(tmp_path / "tiled.tif")
    )


def test_fuse_keeps_compressed_size_with_small_tiles(tmp_path):
    scene = make_scene(512, bands=8)
    pan, ms = np.tile(scene.pan, 6), np.tile(scene.ms, 6)
    paths = write_scene_pair(tmp_path, scene._replace(pan=pan, ms=ms))
    output_options = OutputOptions(creation_options={"COMPRESS": "DEFLATE"})
    for tile_size in 512, 256:
        options = FuseOptions(method="gsa", shift=(0, 0), tile_size=tile_size, threads=1)
        fuse(*paths, tmp_path / f"{tile_size}.tif", options, output_options)
    untiled, tiled = ((tmp_path / f"{tile_size}.tif").stat().st_size for tile_size in (512, 256))
    assert tiled < 1.01 * untiled


def test_fuse_arrays_is_bit_identical_across_thread_counts():
    scene = make_shifted_scene("local", 2)
    serial, parallel = (
        fuse_arrays(scene.pan, scene.ms, options=FuseOptions(tile_size=128, threads=threads))
        for threads in (1, 3)
    )
    assert np.array_equal(serial[0], parallel[0], equal_nan=True)
    assert serial[1] == parallel[1]


@few_examples
@given(pan_nodata=nodata_boxes, ms_nodata=nodata_boxes)
def test_fuse_arrays_ignores_masked_values(pan_nodata, ms_nodata):
    scene = make_shifted_scene("per band", 2)
    pan, ms = insert_nodata(scene.pan, pan_nodata), insert_nodata(scene.ms, ms_nodata, 2)
    masked = (np.ma.array(np.nan_to_num(x, nan=1e9), mask=np.isnan(x)) for x in (pan, ms))
    assert np.array_equal(fuse_arrays(pan, ms)[0], fuse_arrays(*masked)[0], equal_nan=True)


@pytest.fixture(scope="module")
def wide_fusion(tmp_path_factory):
    """A scene whose shift field spans several chunks, and its fusion in serial tile."""
    directory = tmp_path_factory.mktemp("wide_scene")
    scene = make_scene(
        (128, 1700), ratio=2, field=lambda x, y: (1.5 * np.sin(x / 120), np.cos(x / 150))
    )
    paths = write_scene_pair(directory, scene)
    result = fuse(*paths, directory / "untiled.tif", ONE_TILE)
    untiled = read_raster(directory / "untiled.tif")
    assert result.local_range > 2
    assert compute_relative_rmse(untiled, scene.reference) < 0.07
    return paths, untiled


@pytest.mark.parametrize(
    ("left", "top", "right", "bottom"), [(0, 0, 1700, 128), (701, 13, 830, 99), (1699, 5, 1700, 6)]
)
def test_fuse_matches_full_scene_within_extent(wide_fusion, tmp_path, left, top, right, bottom):
    (paths, untiled), extent_path = wide_fusion, tmp_path / "extent.tif"
    extent = (
        make_transform(1).c + left,
        make_transform(1).f - bottom,
        make_transform(1).c + right,
        make_transform(1).f - top,
    )
    fuse(*paths, extent_path, FuseOptions(tile_size=256), OutputOptions(extent=extent))
    assert_within_one_count(read_raster(extent_path), untiled[:, top:bottom, left:right])
    with rasterio.open(extent_path) as dataset:
        assert dataset.transform == make_transform(1, left, top)
