"""Nodata reaches the output exactly, and does not contaminate the adjacent valid pixels."""

import warnings

import numpy as np
import pytest
from scenes import (
    ALIGNED_SCENE,
    MAX_RELATIVE_RMSE,
    compute_relative_rmse,
    make_scene,
    make_transform,
    read_raster,
    write_scene_pair,
    write_scene_raster,
)
from scipy import ndimage

from siupan_core import FuseOptions, fuse, fuse_arrays

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

PAN, MS, REFERENCE, RATIO = ALIGNED_SCENE


def upsample_mask(mask):
    return mask.repeat(RATIO, -2).repeat(RATIO, -1)


def make_diamond_mask(size, radius):
    """Return the footprint of a scene rotated by 45 degrees; `radius` is in PAN pixels."""
    centers = (np.indices((size, size)) + 0.5) * 256 / size
    return np.abs(centers - 128).sum(0) < radius


def assert_masked_without_fringe(fused, expected_valid, baseline):
    assert (np.isfinite(fused) == expected_valid).all()
    edge = expected_valid & ~ndimage.binary_erosion(expected_valid, iterations=3, border_value=1)
    edge_error = compute_relative_rmse(np.where(edge, fused, np.nan), REFERENCE)
    assert edge_error < 1.6 * compute_relative_rmse(np.where(edge, baseline, np.nan), REFERENCE)
    assert compute_relative_rmse(fused, REFERENCE) < MAX_RELATIVE_RMSE


def test_fuse_masks_negative_nodata(pan_path, ms_path, output_path, baseline_fusion):
    offset, valid = np.percentile(MS, 5).round(), np.add(*np.indices((64, 64))) > 30
    ms = np.where(valid, MS - offset, -9999)
    write_scene_raster(ms_path, ms, make_transform(4), "int16", nodata=-9999)
    fuse(pan_path, ms_path, output_path, FuseOptions(shift=(0, 0)))
    fused = read_raster(output_path)
    assert np.nanmin(fused) < 0
    assert_masked_without_fringe(fused + offset, upsample_mask(valid), baseline_fusion)


def test_fuse_keeps_dark_pixels_above_nodata(tmp_path, output_path):
    pan, ms = PAN.copy(), MS.copy()
    pan[:, 80:120, 80:120], pan[:, 80:120, 120:160] = 1, 2000
    ms[:, 20:30, 20:30], ms[:, 20:30, 30:40] = 1, 2000
    fuse(*write_scene_pair(tmp_path, ALIGNED_SCENE._replace(pan=pan, ms=ms), nodata=0), output_path)
    fused = read_raster(output_path)
    assert fused.min() == 1
    assert fused[:, 84:116, 84:116].max() < 200


@pytest.mark.parametrize("nodata", [0, None])
@pytest.mark.parametrize("radii", [[150] * 5, [152, 150, 146, 158, 154]], ids=["equal", "per-band"])
def test_fuse_masks_zero_collar(tmp_path, output_path, baseline_fusion, nodata, radii):
    pan_valid = make_diamond_mask(256, radii[0])
    ms_valid = np.stack([make_diamond_mask(64, radius) for radius in radii[1:]])
    scene = ALIGNED_SCENE._replace(pan=PAN * pan_valid, ms=MS * ms_valid)
    with warnings.catch_warnings(action="ignore" if nodata is None else "error"):
        fuse(*write_scene_pair(tmp_path, scene, nodata=nodata), output_path)
    expected_valid = pan_valid & upsample_mask(ms_valid.all(0))
    assert_masked_without_fringe(read_raster(output_path), expected_valid, baseline_fusion)


def test_fuse_masks_scan_line_gaps(tmp_path, output_path, baseline_fusion):
    rows, columns = np.indices((64, 64))
    valid = (rows + columns // 7) % 30 >= 3
    scene = ALIGNED_SCENE._replace(pan=PAN * upsample_mask(valid), ms=MS * valid)
    fuse(*write_scene_pair(tmp_path, scene, nodata=0), output_path)
    assert_masked_without_fringe(read_raster(output_path), upsample_mask(valid), baseline_fusion)


@pytest.mark.parametrize("source", ["files", "arrays"])
def test_fuse_masks_undeclared_float_minimum(tmp_path, output_path, source):
    scene = make_scene(160, shift=(1, -2))
    scene.pan[:, :30], scene.ms[1, :, 30:] = -3.4e38, -3.4e38
    if source == "files":
        fuse(*write_scene_pair(tmp_path, scene, dtype="float32"), output_path)
        fused = read_raster(output_path)
    else:
        fused, _ = fuse_arrays(scene.pan, scene.ms)
    assert np.isnan(fused[:, :30]).all()
    assert np.isnan(fused[..., 122:]).all()
    assert np.isfinite(fused[:, 30:, :120]).all()
    assert compute_relative_rmse(fused, scene.reference) < MAX_RELATIVE_RMSE
