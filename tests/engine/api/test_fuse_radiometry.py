"""Fusion with unusual data types, units, value ranges and band sets."""

from contextlib import nullcontext

import numpy as np
import pytest
import rasterio
from rasterio.enums import ColorInterp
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

from siupan_core import FuseOptions, OutputOptions, SiupanWarning, fuse, fuse_arrays
from siupan_core.options import OUTPUT_TYPES
from siupan_core.registration import land_mask

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

SCENE = make_scene(160, shift=(1, -2))


def test_fuse_sharpens_and_preserves_band_means(baseline_fusion):
    _, ms, reference, _ = ALIGNED_SCENE
    upsampled = ndimage.zoom(ms, (1, 4, 4), mode="nearest", grid_mode=True)
    assert compute_relative_rmse(upsampled, reference) > MAX_RELATIVE_RMSE
    assert compute_relative_rmse(baseline_fusion, reference) < MAX_RELATIVE_RMSE
    assert baseline_fusion.mean((1, 2)) == pytest.approx(ms.mean((1, 2)), rel=0.003)


@pytest.mark.parametrize("dtype", OUTPUT_TYPES)
def test_fuse_preserves_dtype(tmp_path, output_path, dtype):
    offset = 0 if dtype.startswith("u") else -100
    scene = SCENE._replace(pan=SCENE.pan / 8 + offset, ms=SCENE.ms / 8 + offset)
    fuse(*write_scene_pair(tmp_path, scene, dtype=dtype, photometric="minisblack"), output_path)
    with rasterio.open(output_path) as dataset:
        assert dataset.dtypes[0] == dtype
    fused = (read_raster(output_path) - offset) * 8
    assert compute_relative_rmse(fused, SCENE.reference) < MAX_RELATIVE_RMSE


def test_fuse_warns_when_output_dtype_clips_few_values(tmp_path, output_path):
    scene = SCENE._replace(ms=SCENE.ms * 255 / np.quantile(SCENE.reference, 0.999))
    with pytest.warns(SiupanWarning, match="0 to 255, .* clipped"):
        fuse(*write_scene_pair(tmp_path, scene), output_path, None, OutputOptions(dtype="uint8"))


def test_fuse_accepts_narrower_dtype_that_fits_values(tmp_path, output_path):
    paths = write_scene_pair(tmp_path, SCENE)
    assert fuse(*paths, output_path, None, OutputOptions(dtype="int16")).trusted


@pytest.mark.parametrize("method", ["siupan", "gsa"])
@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-20, 0), (1e25, 0), (1, 1e7), (1, -1e7), (1e-3, 300)]
)
def test_fuse_arrays_is_invariant_to_scale_and_offset(method, scale, offset):
    pan = np.where(np.add(*np.indices((160, 160))) > 40, SCENE.pan, np.nan)
    options = FuseOptions(method=method)
    baseline, _ = fuse_arrays(pan, SCENE.ms, options=options)
    fused, result = fuse_arrays(pan * scale + offset, SCENE.ms * scale + offset, None, options)
    assert (result.dx, result.dy) == pytest.approx((1, -2), abs=0.1)
    error = compute_relative_rmse((fused.astype(float) - offset) / scale, SCENE.reference)
    assert error < 1.1 * compute_relative_rmse(baseline, SCENE.reference)


@pytest.mark.parametrize("method", ["siupan", "gsa"])
def test_fuse_arrays_is_invariant_to_per_band_scales(method):
    scales, options = np.array([1e-6, 1, 1e6, 1])[:, None, None], FuseOptions(method=method)
    expected, _ = fuse_arrays(SCENE.pan, SCENE.ms, options=options)
    fused, _ = fuse_arrays(SCENE.pan, SCENE.ms * scales, options=options)
    assert np.abs(fused / scales - expected).max() < 1


@pytest.mark.parametrize("method", ["siupan", "gsa"])
@pytest.mark.parametrize("value", [0, 700, 65535])
def test_fuse_preserves_constant_band(tmp_path, output_path, method, value):
    scene = SCENE._replace(ms=np.concatenate([np.full_like(SCENE.ms[:1], value), SCENE.ms]))
    fuse(*write_scene_pair(tmp_path, scene), output_path, FuseOptions(method=method))
    fused = read_raster(output_path)
    assert (fused[0] == value).all()
    assert compute_relative_rmse(fused[1:], SCENE.reference) < 1.2 * MAX_RELATIVE_RMSE


def test_fuse_preserves_means_without_overflow_when_saturated(tmp_path, output_path):
    scene = SCENE._replace(pan=SCENE.pan / 3, ms=SCENE.ms / 3, reference=SCENE.reference / 3)
    pan_path, ms_path = write_scene_pair(tmp_path, scene, dtype="uint8", photometric="minisblack")
    fuse(pan_path, ms_path, output_path)
    fused = read_raster(output_path)
    assert fused[scene.reference > 300].min() > 100
    assert fused.mean((1, 2)) == pytest.approx(read_raster(ms_path).mean((1, 2)), rel=0.007)
    assert compute_relative_rmse(fused, scene.reference.clip(0, 255)) < MAX_RELATIVE_RMSE


def test_fuse_preserves_means_when_only_snow_is_saturated(tmp_path, output_path, monkeypatch):
    monkeypatch.setattr(land_mask, "MAX_WINDOW_COUNT", 1)  # the samples miss the snow
    scene, snow = make_scene((128, 512)), np.arange(512) >= 384
    ms = (scene.ms / 6 + np.array([220, 220, 220, 0])[:, None, None] * snow[::4]).clip(0, 255)
    scene = scene._replace(pan=scene.pan / 6 + 120 * snow, ms=ms)
    paths = write_scene_pair(tmp_path, scene, dtype="uint8", photometric="minisblack")
    fuse(*paths, output_path, FuseOptions(method="gsa"))
    assert read_raster(output_path).mean((1, 2)) == pytest.approx(ms.mean((1, 2)), rel=0.01)


@pytest.mark.parametrize("bands", [[0], [1, 1], [0, 1, 2, 3, 3, 0], [0, 1, 2, 3] * 10])
def test_fuse_arrays_accepts_single_and_duplicate_bands(bands):
    fused, result = fuse_arrays(SCENE.pan, SCENE.ms[bands])
    assert (result.dx, result.dy) == pytest.approx((1, -2), abs=0.4)
    assert compute_relative_rmse(fused, SCENE.reference[bands]) < 1.2 * MAX_RELATIVE_RMSE
    first_occurrences = [bands.index(band) for band in bands]
    assert np.abs(fused - fused[first_occurrences]).max() < 0.1


def test_fuse_is_invariant_to_band_order(pan_path, ms_path, output_path, baseline_fusion):
    band_order = [2, 1, 0, 3]
    write_scene_raster(ms_path, ALIGNED_SCENE.ms[band_order], make_transform(4))
    fuse(pan_path, ms_path, output_path)
    assert np.abs(read_raster(output_path) - baseline_fusion[band_order]).max() <= 1


def test_fuse_selects_bands_without_changing_values(tmp_path, output_path):
    scene = make_scene(bands=8)
    reflectance = scene._replace(pan=scene.pan / 2048, ms=scene.ms / 2048)
    paths = write_scene_pair(tmp_path, reflectance, dtype="float32")
    fuse(*paths, output_path)
    all_bands = read_raster(output_path)
    result = fuse(*paths, output_path, FuseOptions(bands=[5, 3, 2]))
    assert compute_relative_rmse(all_bands * 2048, scene.reference) < MAX_RELATIVE_RMSE
    assert np.array_equal(read_raster(output_path), all_bands[[4, 2, 1]])
    assert [change.band for change in result.bands] == [5, 3, 2]


@pytest.mark.parametrize("tags", [None, ("blue", "green", "red", "undefined")])
def test_fuse_treats_fourth_uint8_band_as_spectral(pan_path, ms_path, output_path, tags):
    write_scene_raster(ms_path, ALIGNED_SCENE.ms / 8, make_transform(4), "uint8")
    if tags:
        with rasterio.open(ms_path, "r+") as dataset:
            dataset.colorinterp = [ColorInterp[name] for name in tags]
    with nullcontext() if tags else pytest.warns(SiupanWarning, match="tagged as alpha"):
        fuse(pan_path, ms_path, output_path)
    fused = read_raster(output_path) * 8
    assert compute_relative_rmse(fused, ALIGNED_SCENE.reference) < MAX_RELATIVE_RMSE
    with rasterio.open(output_path) as dataset:
        output_tags = tuple(color.name for color in dataset.colorinterp)
    assert output_tags == (tags or ("red", "green", "blue", "undefined"))
