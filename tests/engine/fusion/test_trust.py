"""Confidence blending, band classification, the verdict and the quality layer."""

import json
import re

import numpy as np
import pytest
import rasterio
from scenes import (
    compute_relative_rmse,
    make_reference_image,
    make_scene,
    make_transform,
    read_raster,
    write_scene_pair,
    write_scene_raster,
)
from scipy import ndimage

from siupan_core import FuseOptions, OutputOptions, SiupanError, SiupanWarning, fuse, fuse_arrays
from siupan_core.fusion import consistency
from siupan_core.image.box import Box
from siupan_core.results import QualityFlag

SHIFTED = make_scene(384, shift=(1.5, -1))
ALIGNED = make_scene(384)
ZERO_SHIFT_OPTIONS = FuseOptions(shift=(0, 0))
ZERO_SHIFT_GSA_OPTIONS = FuseOptions(shift=(0, 0), method="gsa")
TRANSFORM = make_transform(1)


@pytest.fixture(scope="module")
def baseline():
    return fuse_arrays(SHIFTED.pan, SHIFTED.ms)


def upsample_ms(ms):
    return ndimage.zoom(ms, (1, 4, 4), mode="nearest", grid_mode=True)


def simulate_ms_band(band):
    return ndimage.zoom(ndimage.gaussian_filter(band, 1.9), 0.25, mode="nearest", grid_mode=True)


def compute_error_ratio(fused, baseline, reference):
    return compute_relative_rmse(fused, reference) / compute_relative_rmse(baseline, reference)


def make_coastal_pair():
    """Return `ALIGNED` with flat, noisy water from PAN column 160 on."""
    random, pan, ms = np.random.default_rng(1), ALIGNED.pan.copy(), ALIGNED.ms.copy()
    pan[..., 160:] = random.normal(400, 4, pan[..., 160:].shape)
    ms[..., 40:] = random.normal(400, 1, ms[..., 40:].shape)
    return pan, ms


def make_mismatched_pair():
    """Return `ALIGNED` with the MS flipped vertically from PAN column 240 on."""
    return ALIGNED.pan, np.dstack([ALIGNED.ms[..., :60], ALIGNED.ms[:, ::-1, 60:]])


def test_fuse_arrays_trusts_matching_pair(baseline):
    result = baseline[1]
    assert (result.trusted, result.unmatched) == (True, 0)
    assert "agree throughout" in result.verdict
    assert {band.treatment for band in result.bands} == {"sharpened"}
    assert all(0 < band.detail_change < 0.3 for band in result.bands)


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
@pytest.mark.parametrize("defect", ["fill", "glint", "salt noise", "stuck column"])
def test_fuse_arrays_confines_effect_of_defect(baseline, defect):
    pan, ms = SHIFTED.pan.copy(), SHIFTED.ms.copy()
    if defect == "fill":
        ms[:, 50, 10] = -9999
    elif defect == "glint":
        ms[1:3] += 2e5 * np.exp(-2 * ((np.indices((96, 96)).T - (50, 10)) ** 2).sum(2).T)
    elif defect == "salt noise":
        ms[..., :20][np.random.default_rng(0).random(ms[..., :20].shape) < 0.01] = 30_000
    else:
        pan[..., 40] = 9000
    fused, result = fuse_arrays(pan, ms)
    crop = np.s_[..., 140:]
    assert compute_error_ratio(fused[crop], baseline[0][crop], SHIFTED.reference[crop]) < 1.03
    assert np.isfinite(fused).all() == (defect in ("glint", "stuck column"))
    assert result.trusted


def test_fuse_arrays_suppresses_pan_noise_on_flat_water():
    fused, result = fuse_arrays(*make_coastal_pair(), options=ZERO_SHIFT_OPTIONS)
    assert fused[..., 230:].std() < 1
    assert compute_relative_rmse(fused[..., :150], ALIGNED.reference[..., :150]) < 0.1
    assert result.trusted
    assert result.unmatched < 0.01


def test_fuse_arrays_is_trusted_when_checked_windows_have_only_water(monkeypatch):
    monkeypatch.setattr(consistency, "WINDOW_SPACINGS", [(np.inf, 384)])
    monkeypatch.setattr(consistency, "WINDOW", Box(0, 224, 384, 384))
    pan, ms = make_coastal_pair()
    # The two noises correlate weakly, as they do by chance in parts of a large sea.
    ms[..., 40:] += 2 * (simulate_ms_band(pan[0])[:, 40:] - 400).clip(-3, 3)
    ms[..., 40:] += np.random.default_rng(2).normal(0, 2, ms[..., 40:].shape)
    assert fuse_arrays(pan, ms, options=ZERO_SHIFT_OPTIONS)[1].trusted


def test_fuse_arrays_keeps_texture_finer_than_ms_pixels():
    pan, ms = make_coastal_pair()
    pan[..., 160:] += 80 * np.sin(2 * np.arange(224))
    assert fuse_arrays(pan, ms, options=ZERO_SHIFT_OPTIONS)[0][..., 230:].std() > 30


def test_fuse_arrays_interpolates_and_reports_mismatched_region():
    pan, ms = make_mismatched_pair()
    with pytest.warns(SiupanWarning, match="do not line up"):
        fused, result = fuse_arrays(pan, ms, options=ZERO_SHIFT_OPTIONS)
    assert not result.trusted
    assert result.verdict.startswith("Do not trust")
    assert result.unmatched == pytest.approx(0.33, abs=0.07)
    assert compute_relative_rmse(fused[..., 290:], upsample_ms(ms)[..., 290:]) < 0.03
    assert compute_relative_rmse(fused[..., :200], ALIGNED.reference[..., :200]) < 0.1


def make_cloudy_pair(sigma, cloud_fraction, parallax):
    """Return `ALIGNED` under textured cloud, which moves by `parallax` (dx, dy) in the MS."""
    noise = np.random.default_rng(1).normal(size=(384, 384))
    depth, top = (ndimage.gaussian_filter(*args) for args in ((noise, sigma), (noise.T, 2)))
    cover = (2 * (depth - np.quantile(depth, 1 - cloud_fraction)) / depth.std()).clip(0, 1)
    cloud = cover * (2000 + 150 * top / top.std())
    ms_cover, ms_cloud = (
        simulate_ms_band(ndimage.shift(image, np.negative(parallax[::-1]), order=0, mode="reflect"))
        for image in (cover, cloud)
    )
    return ALIGNED.pan * (1 - cover) + cloud, ALIGNED.ms * (1 - ms_cover) + ms_cloud


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
def test_fuse_arrays_reports_no_misalignment_at_moving_cloud_or_its_edges():
    _, result = fuse_arrays(*make_cloudy_pair(12, 0.25, (20, 12)), options=ZERO_SHIFT_GSA_OPTIONS)
    assert "line up" not in result.verdict


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
def test_fuse_arrays_keeps_land_between_clouds_matched():
    _, result = fuse_arrays(*make_cloudy_pair(12, 0.25, (12, 0)), options=ZERO_SHIFT_GSA_OPTIONS)
    assert 0.2 < result.unmatched < 0.44  # 0.48 if the band weights are fitted to the cloud too


def test_fuse_arrays_excludes_pan_glint_from_band_changes():
    glint = np.zeros((384, 384))
    glint[200, 200] = 2e6
    pan = ALIGNED.pan + ndimage.gaussian_filter(glint, 1)
    _, result = fuse_arrays(pan, ALIGNED.ms, options=ZERO_SHIFT_GSA_OPTIONS)
    assert max(band.detail_change for band in result.bands) < 0.3


def test_fuse_arrays_reports_misaligned_band():
    scene = make_scene(band_shifts=[(0, 0), (0, 0), (0, 0), (7, -5)])
    with pytest.warns(SiupanWarning, match="line up with band 4"):
        assert not fuse_arrays(scene.pan, scene.ms, options=ZERO_SHIFT_OPTIONS)[1].trusted


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
@pytest.mark.parametrize("make_pair", [make_coastal_pair, make_mismatched_pair])
def test_fuse_arrays_reports_same_statistics_for_any_tile_size(make_pair):
    (expected_fused, expected), (fused, result) = (
        fuse_arrays(*make_pair(), options=FuseOptions(shift=(0, 0), tile_size=size, method="gsa"))
        for size in (512, 96)
    )
    assert np.abs(fused - expected_fused).max() <= 1
    assert result.unmatched == pytest.approx(expected.unmatched, abs=1e-3)
    assert result.bands[0].detail_change == pytest.approx(expected.bands[0].detail_change, 0.02)


def make_large_pair(shifted_count):
    """Return a 1024 x 5120 pair, larger than the 2048² pixels up to which every pixel is checked.

    It repeats a 256 x 256 scene, so each of its five sampled windows is representative. The MS is
    shifted by 0.6 MS pixels in the first `shifted_count` of its five 1024 x 1024 squares.
    """
    reference = make_reference_image(256, 256, bands=2).astype(np.float32)
    blurred = ndimage.gaussian_filter(reference, (0, 2, 2), mode="wrap")  # periodic, so no seams
    aligned, shifted = (
        ndimage.shift(blurred, (0, -1.5, -1.5 - dx), mode="grid-wrap")[:, ::4, ::4]
        for dx in (0, 2.4)
    )
    squares = [shifted] * shifted_count + [aligned] * (5 - shifted_count)
    ms = np.dstack([np.tile(square, (4, 4)) for square in squares])
    return np.tile(reference.mean(0, keepdims=True), (4, 20)), ms


def test_fuse_arrays_estimates_band_changes_from_sampled_windows():
    pan, ms = make_large_pair(shifted_count=0)
    _, sampled = fuse_arrays(pan, ms, options=ZERO_SHIFT_GSA_OPTIONS)
    # The sampled windows avoid the image border, where the error is larger.
    border = np.pad(np.zeros((512, 512), bool), 256, constant_values=True)
    small_pair = pan[..., :1024], ms[..., :256]
    _, exhaustive = fuse_arrays(*small_pair, options=ZERO_SHIFT_GSA_OPTIONS, mask=border)
    assert sampled.trusted
    for change, expected in zip(sampled.bands, exhaustive.bands, strict=True):
        assert change.detail_change == pytest.approx(expected.detail_change, rel=0.01)
        assert change.mean_change == pytest.approx(expected.mean_change, abs=1e-4)


def test_fuse_arrays_detects_residual_shift_in_sampled_windows():
    with pytest.warns(SiupanWarning, match="do not line up"):
        _, result = fuse_arrays(*make_large_pair(shifted_count=2), options=ZERO_SHIFT_GSA_OPTIONS)
    assert result.unmatched < 0.01  # the shift is too small to destroy the correlation
    assert int(re.search(r"line up on (\d+)%", result.verdict)[1]) == pytest.approx(40, abs=5)


def test_fuse_arrays_classifies_bands_unrelated_to_pan():
    thermal = 25_000 + 10 * ndimage.gaussian_filter(ALIGNED.reference[2], 7)
    class_indices = np.digitize(simulate_ms_band(thermal.T), np.quantile(thermal, [0.4, 0.9]))
    classes = np.choose(class_indices, [8, 322, 2800])
    noise = np.random.default_rng(0).normal(4, 4, classes.shape)
    sparse_noise, blank = np.where(noise > 0, noise, np.nan), np.nan * noise
    extra_bands = [simulate_ms_band(thermal), classes, noise, sparse_noise, blank]
    ms = np.concatenate([ALIGNED.ms, extra_bands])
    fused, result = fuse_arrays(ALIGNED.pan, ms, options=ZERO_SHIFT_OPTIONS)
    treatments = ["interpolated", "nearest", "interpolated", "nearest", "nearest"]
    assert [band.treatment for band in result.bands] == ["sharpened"] * 4 + treatments
    assert result.trusted
    assert "bands 5, 7 are interpolated" in result.verdict
    four_bands, _ = fuse_arrays(ALIGNED.pan, ALIGNED.ms, options=ZERO_SHIFT_OPTIONS)
    assert compute_error_ratio(fused[:4], four_bands, ALIGNED.reference) < 1.03
    assert compute_error_ratio(fused[4:5], upsample_ms(ms[4:5]), thermal[None]) < 1
    for band in (5, 7, 8):
        expected = np.float32(ms[band]).repeat(4, 0).repeat(4, 1)
        assert np.array_equal(fused[band], expected, equal_nan=True)


def test_fuse_arrays_copies_band_with_large_nodata_regions():
    scene = make_scene((64, 1600), ratio=2)
    ms = scene.ms.copy()
    ms[3, :, np.r_[200:336, 464:800]] = np.nan
    fused, result = fuse_arrays(scene.pan, ms, options=ZERO_SHIFT_GSA_OPTIONS)
    assert result.trusted
    assert np.array_equal(fused[3], np.float32(ms[3]).repeat(2, 0).repeat(2, 1), equal_nan=True)


def test_fuse_arrays_sharpens_weakly_correlated_band():
    infrared = 900 - 0.4 * ALIGNED.reference[0] + 0.6 * ALIGNED.reference[3]
    ms = np.concatenate([ALIGNED.ms, simulate_ms_band(infrared)[None]])
    fused, result = fuse_arrays(ALIGNED.pan, ms, options=ZERO_SHIFT_OPTIONS)
    assert result.bands[4].treatment == "sharpened"
    assert compute_error_ratio(fused[4:], upsample_ms(ms[4:]), infrared[None]) < 0.9


def fuse_with_quality_layer(directory, scene, options=None, **profile):
    """Return the result, the expected error, and the mask of each `QualityFlag`."""
    paths, quality_path = write_scene_pair(directory, scene, **profile), directory / "quality.tif"
    result = fuse(*paths, directory / "fused.tif", options, OutputOptions(quality=quality_path))
    with rasterio.open(quality_path) as dataset:
        assert (dataset.dtypes, dataset.transform) == (("float32",) * 2, TRANSFORM)
        assert dataset.tags(2)["flag_meanings"] == "unmatched saturated masked clipped moving"
        expected_error, bits = dataset.read()
    return result, expected_error, {flag: bits.astype(int) & flag > 0 for flag in QualityFlag}


# The network predicts its own error. GSA's comes from two factors fitted on real scenes; a
# synthetic PAN is exactly the mean of the bands, GSA's best case, so they overestimate the error.
@pytest.mark.parametrize(
    ("method", "min_correlation", "max_ratio"), [("siupan", 0.6, 2), ("gsa", 0.55, 2.6)]
)
def test_quality_layer_predicts_actual_error(tmp_path, method, min_correlation, max_ratio):
    _, predicted, flags = fuse_with_quality_layer(tmp_path, SHIFTED, FuseOptions(method=method))
    error = read_raster(tmp_path / "fused.tif") - SHIFTED.reference
    error /= SHIFTED.reference.mean((1, 2), keepdims=True)
    predicted_rmse, actual_rmse = (
        squares.reshape(48, 8, 48, 8).mean((1, 3))[1:-1, 1:-1].ravel() ** 0.5
        for squares in (predicted**2, (error**2).mean(0))
    )
    assert np.corrcoef(predicted_rmse, actual_rmse)[0, 1] > min_correlation
    assert 0.5 < np.median(predicted_rmse / actual_rmse) < max_ratio
    assert not any(mask.any() for mask in flags.values())


def test_quality_layer_sets_each_flag(tmp_path):
    pan, ms = (np.minimum(image / 3.5, 255) for image in make_mismatched_pair())
    pan[..., :128, :128] = ms[..., :32, :32] = 0
    scene, options = ALIGNED._replace(pan=pan, ms=ms), FuseOptions(shift=(0, 0), tile_size=128)
    with pytest.warns(SiupanWarning, match="do not line up"):
        _, expected_error, flags = fuse_with_quality_layer(
            tmp_path, scene, options, dtype="uint8", nodata=0, photometric="minisblack"
        )
    assert np.array_equal(flags[QualityFlag.MASKED], pan[0] == 0)
    assert np.array_equal(np.isnan(expected_error), pan[0] == 0)
    assert flags[QualityFlag.UNMATCHED][:, 290:].mean() > 0.9
    assert not flags[QualityFlag.UNMATCHED][:, :220].any()
    saturated = (pan[0].round() == 255) | (ms.round() == 255).any(0).repeat(4, 0).repeat(4, 1)
    assert np.array_equal(flags[QualityFlag.SATURATED], saturated)
    clipped = flags[QualityFlag.CLIPPED]
    assert clipped.any()
    assert np.isin(read_raster(tmp_path / "fused.tif")[:, clipped], (1, 255)).any(0).mean() > 0.9


def write_mask(directory, kind):
    """Write a mask that covers the PAN columns from 224 on, and return its path."""
    if kind == "polygons":
        (west, north), (east, south) = TRANSFORM @ (224, 0), TRANSFORM @ (384, 384)
        ring = [[west, north], [east, north], [east, south], [west, south], [west, north]]
        crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
        feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
        path = directory / "mask.geojson"
        path.write_text(
            json.dumps({"type": "FeatureCollection", "crs": crs, "features": [feature]})
        )
        return path
    if kind == "partial raster":
        values, transform = np.full((1, 24, 10), 255), make_transform(16, left=224)
    else:
        values, transform = np.indices((1, 96, 96))[2] // 56, None
    return write_scene_raster(directory / "mask.tif", values, transform, "uint8")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("kind", ["polygons", "partial raster", "ungeoreferenced raster"])
def test_fuse_flags_masked_pixels_and_excludes_them_from_statistics(tmp_path, kind):
    pan, ms = make_mismatched_pair()
    options = FuseOptions(mask=write_mask(tmp_path, kind), method="gsa")
    result, _, flags = fuse_with_quality_layer(tmp_path, ALIGNED._replace(pan=pan, ms=ms), options)
    assert (result.trusted, result.unmatched) == (True, 0)
    assert "wherever they are not masked" in result.verdict
    assert np.array_equal(flags[QualityFlag.MASKED], np.indices((384, 384))[1] >= 224)
    assert np.isfinite(read_raster(tmp_path / "fused.tif")).all()


def test_fuse_reports_fully_masked_extent_as_unchecked(tmp_path):
    options = FuseOptions(mask=write_mask(tmp_path, "polygons"), method="gsa", shift=(0, 0))
    paths = write_scene_pair(tmp_path, ALIGNED)
    output_options = OutputOptions(extent=(*TRANSFORM @ (300, 200), *TRANSFORM @ (380, 100)))
    result = fuse(*paths, tmp_path / "fused.tif", options, output_options)
    assert "none of it was checked" in result.verdict


def test_fuse_rejects_mask_outside_scene(tmp_path):
    transform = make_transform(4, left=9000)
    mask = write_scene_raster(tmp_path / "mask.tif", np.ones((1, 8, 8)), transform)
    with pytest.raises(SiupanError, match=r"mask.tif' is not on"):
        fuse(*write_scene_pair(tmp_path, SHIFTED), tmp_path / "fused.tif", FuseOptions(mask=mask))
