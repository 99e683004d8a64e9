"""Fusion of pairs whose extents, grids, coordinate systems or content are misaligned."""

import numpy as np
import pytest
import rasterio
from rasterio import Affine
from rasterio.warp import Resampling, calculate_default_transform, reproject
from scenes import (
    ALIGNED_SCENE,
    MAX_RELATIVE_RMSE,
    UTM_CRS,
    compute_relative_rmse,
    make_rpcs,
    make_scene,
    make_transform,
    read_raster,
    write_scene_pair,
    write_scene_raster,
)

from siupan_core import FuseOptions, SiupanError, SiupanWarning, estimate_shift, fuse

pytestmark = [
    pytest.mark.filterwarnings("error::siupan_core.SiupanWarning"),
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]

PAN, MS, REFERENCE, _ = ALIGNED_SCENE


def read_grid(path):
    with rasterio.open(path) as dataset:
        return dataset.shape, dataset.transform, dataset.crs


def compute_file_error(path, reference=REFERENCE):
    return compute_relative_rmse(read_raster(path), reference)


def test_fuse_accepts_extents_that_differ_by_under_one_ms_pixel(pan_path, ms_path, output_path):
    crop = np.s_[:, 1:-2, 3:-1]
    write_scene_raster(pan_path, PAN[crop], make_transform(1, left=3, top=1))
    result = fuse(pan_path, ms_path, output_path)
    assert read_grid(output_path) == read_grid(pan_path)
    assert (result.dx, result.dy) == pytest.approx((0, 0), abs=0.1)
    assert np.isfinite(read_raster(output_path)).all()
    assert compute_file_error(output_path, REFERENCE[crop]) < MAX_RELATIVE_RMSE


def test_fuse_masks_pan_outside_ms_extent(pan_path, ms_path, output_path):
    write_scene_raster(ms_path, MS[..., 32:], make_transform(4, left=128))
    fuse(pan_path, ms_path, output_path)
    fused = read_raster(output_path)
    assert np.isnan(fused[..., :124]).all()
    assert np.isfinite(fused[..., 128:]).all()
    assert compute_relative_rmse(fused, REFERENCE) < MAX_RELATIVE_RMSE


def test_fuse_rejects_disjoint_extents(pan_path, ms_path, output_path):
    write_scene_raster(ms_path, MS, make_transform(4, left=100_000))
    with pytest.raises(SiupanError, match="do not overlap"):
        fuse(pan_path, ms_path, output_path)


def test_fuse_accepts_south_up_ms(pan_path, ms_path, output_path, baseline_fusion):
    north_up = make_transform(4)
    write_scene_raster(ms_path, MS[:, ::-1], Affine(4, 0, north_up.c, 0, 4, north_up.f - 256))
    fuse(pan_path, ms_path, output_path)
    assert np.array_equal(read_raster(output_path), baseline_fusion)


def test_fuse_applies_half_pixel_origin(pan_path, ms_path, output_path):
    # As in Landsat products, the PAN grid starts half a PAN pixel inside the MS grid.
    scene = make_scene(ratio=2, shift=(-0.5, -0.5))
    write_scene_raster(pan_path, scene.pan[:, :-1, :-1], make_transform(1, left=0.5, top=0.5))
    write_scene_raster(ms_path, scene.ms, make_transform(2))
    result = fuse(pan_path, ms_path, output_path)
    assert (result.dx, result.dy) == pytest.approx((0, 0), abs=0.05)
    assert compute_file_error(output_path, scene.reference[:, :-1, :-1]) < 0.7 * MAX_RELATIVE_RMSE


def test_fuse_applies_geotransforms_without_crs(pan_path, ms_path, output_path):
    scene = make_scene(shift=(0.5, 0.5))
    write_scene_raster(pan_path, scene.pan, Affine(1, 0, 0.5, 0, -1, -0.5), crs=None)
    write_scene_raster(ms_path, scene.ms, Affine(4, 0, 1, 0, -4, -1), crs=None)
    result = fuse(pan_path, ms_path, output_path)
    assert (result.dx, result.dy) == pytest.approx((0, 0), abs=0.1)
    assert read_grid(output_path) == read_grid(pan_path)


def test_fuse_keeps_pan_grid_at_high_latitude(pan_path, ms_path, output_path, baseline_fusion):
    for path, image, pixel_size in ((pan_path, PAN, 15), (ms_path, MS, 60)):
        write_scene_raster(path, image, Affine(pixel_size, 0, 430_000, 0, -pixel_size, 8_660_000))
    fuse(pan_path, ms_path, output_path)
    assert read_grid(output_path) == read_grid(pan_path)
    assert np.array_equal(read_raster(output_path), baseline_fusion)


def test_fuse_warps_ms_from_geographic_crs(pan_path, ms_path, output_path):
    with rasterio.open(ms_path) as dataset:
        transform, width, height = calculate_default_transform(
            UTM_CRS, "EPSG:4326", 64, 64, *dataset.bounds, resolution=(4e-5, 3e-5)
        )
        warped = np.zeros((4, height, width), "uint16")
        target = {"dst_transform": transform, "dst_crs": "EPSG:4326", "dst_nodata": 0}
        source = rasterio.band(dataset, dataset.indexes)
        reproject(source, warped, resampling=Resampling.cubic, **target)
    write_scene_raster(ms_path, warped, transform, crs="EPSG:4326", nodata=0)
    result = fuse(pan_path, ms_path, output_path)
    assert (result.dx, result.dy) == pytest.approx((0, 0), abs=0.2)
    assert read_grid(output_path) == read_grid(pan_path)
    assert compute_file_error(output_path) < MAX_RELATIVE_RMSE


@pytest.mark.parametrize("pan_transform", [make_transform(1), None])
def test_fuse_warns_without_georeferencing(
    pan_path, ms_path, output_path, baseline_fusion, pan_transform
):
    write_scene_raster(pan_path, PAN, pan_transform)
    write_scene_raster(ms_path, MS, None)
    with pytest.warns(SiupanWarning, match="taken to cover the same ground"):
        fuse(pan_path, ms_path, output_path)
    assert np.array_equal(read_raster(output_path), baseline_fusion)
    assert read_grid(output_path) == read_grid(pan_path)


def test_fuse_aligns_by_rpcs_and_copies_them(pan_path, ms_path, output_path):
    write_scene_raster(pan_path, PAN, None, rpcs=make_rpcs(256))
    write_scene_raster(ms_path, MS, None, rpcs=make_rpcs(64))
    fuse(pan_path, ms_path, output_path)
    assert compute_file_error(output_path) < MAX_RELATIVE_RMSE
    with rasterio.open(output_path) as fused, rasterio.open(pan_path) as pan:
        assert fused.rpcs.to_dict() == pan.rpcs.to_dict()


def test_fuse_corrects_shift_of_half_an_ms_pixel(tmp_path, output_path, baseline_fusion):
    baseline_error = compute_relative_rmse(baseline_fusion, REFERENCE)
    paths = write_scene_pair(tmp_path, make_scene(shift=(2, -2)))
    fuse(*paths, output_path)
    assert compute_file_error(output_path) < 1.1 * baseline_error
    with pytest.warns(SiupanWarning, match="do not line up"):
        fuse(*paths, output_path, FuseOptions(shift=(0, 0)))
    assert compute_file_error(output_path) > 1.2 * baseline_error


def test_fuse_corrects_linearly_varying_shift(tmp_path, output_path, baseline_fusion):
    scene = make_scene(field=lambda x, y: (3 * x / 256, 0))
    result = fuse(*write_scene_pair(tmp_path, scene), output_path)
    assert result.local_range == pytest.approx(3, abs=0.8)
    assert compute_file_error(output_path) < 1.1 * compute_relative_rmse(baseline_fusion, REFERENCE)


def test_estimate_shift_reports_correction_in_pixel_and_map_axes(pan_path, ms_path):
    # The MS is georeferenced too far north-east, so the correction points south-west.
    write_scene_raster(ms_path, MS, make_transform(4, left=1.5, top=-0.5))
    result = estimate_shift(pan_path, ms_path)
    assert (result.dx, result.dy) == pytest.approx((-1.5, 0.5), abs=0.1)
    assert (result.map_dx, result.map_dy) == pytest.approx((-1.5, -0.5), abs=0.1)
    write_scene_raster(ms_path, MS, make_transform(4, left=1.5 + result.dx, top=-0.5 + result.dy))
    residual = estimate_shift(pan_path, ms_path)
    assert (residual.dx, residual.dy) == pytest.approx((0, 0), abs=0.01)


def test_estimate_shift_ignores_moving_objects(tmp_path):
    scene = make_scene(shift=(1, -2))
    for row, column in np.random.default_rng(0).integers(4, 50, (6, 2)):
        scene.pan[:, 4 * row : 4 * row + 8, 4 * column : 4 * column + 8] = 2000
        for index, band in enumerate(scene.ms):
            band[row : row + 2, column + 2 * index + 1 : column + 2 * index + 3] = 2000
    result = estimate_shift(*write_scene_pair(tmp_path, scene))
    assert np.array(result.band_shifts) == pytest.approx(np.tile((1, -2), (4, 1)), abs=0.2)
    assert result.local_range == 0
