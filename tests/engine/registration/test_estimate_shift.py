"""Shift estimation through the public API, and the outputs that derive from it."""

import json

import numpy as np
import pytest
from affine import Affine
from click.testing import CliRunner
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

from siupan_core import (
    FuseOptions,
    SiupanError,
    SiupanWarning,
    estimate_shift,
    estimate_shift_arrays,
    fuse,
    fuse_arrays,
)
from siupan_core.cli import siupan
from siupan_core.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

BAND_SHIFTS = [(1.5, 0), (0, -1), (-1.5, 0), (0, 1)]


def compute_sine_field(x, y):
    return 2 * np.sin(y / 90), 1.5 * np.cos(x / 110)


def compute_shift_error(result, expected):
    """Return the largest error of any band, in PAN pixels."""
    return np.linalg.norm(np.subtract(result.band_shifts, expected), axis=1).max()


def assert_global_shift_only(result, expected, tolerance):
    assert result.confident
    assert compute_shift_error(result, expected) < tolerance
    assert (len(set(result.band_shifts)), result.local_range) == (1, 0)


def test_shift_command_reports_correction_in_pixels_and_map_units(tmp_path):
    scene = make_scene()
    displaced_left_and_down = np.roll(scene.ms, (1, -2), (1, 2))
    paths = write_scene_pair(tmp_path, scene._replace(ms=displaced_left_and_down))
    run = CliRunner().invoke(siupan, ["shift", *map(str, paths), "--json"])
    result = json.loads(run.stdout.splitlines()[-1])
    shifts = [result[key] for key in ("dx", "dy", "map_dx", "map_dy")]
    assert shifts == pytest.approx([8, -4, 8, 4], abs=0.1)


def test_shift_command_prints_meters_for_geographic_crs(tmp_path):
    scene, paths = make_scene(128, shift=(3, 4)), [tmp_path / "pan.tif", tmp_path / "ms.tif"]
    for path, image, size in zip(paths, scene[:2], (1e-5, 4e-5), strict=True):
        write_scene_raster(path, image, Affine(size, 0, 15, 0, -size, 0), crs="EPSG:4326")
    output = CliRunner().invoke(siupan, ["shift", *map(str, paths)]).stdout
    meters = float(output.split("On the ground: ")[1].split()[0])
    assert meters == pytest.approx(5 * 1.11, abs=0.15)


def test_estimate_shift_reports_mean_over_bands():
    band_shifts = [(0, 0)] * 3 + [(0, 4)]
    scene = make_scene(band_shifts=band_shifts)
    result = estimate_shift_arrays(scene.pan, scene.ms)
    assert (result.dx, result.dy) == pytest.approx((0, 1), abs=0.15)
    assert (result.dx, result.dy) == pytest.approx(np.mean(result.band_shifts, 0))


@pytest.mark.parametrize(("ratio", "gain"), [(2, 0.4), (2.5, 0.3), (4, 0.2), (8, 0.3)])
def test_estimate_shift_finds_shift_and_mtf_at_any_ratio(ratio, gain):
    scene = make_scene(320, ratio=ratio, shift=(-3.3, 1.6), gain=gain)
    result = estimate_shift_arrays(scene.pan, scene.ms)
    assert_global_shift_only(result, (-3.3, 1.6), 0.02 * ratio)
    assert result.mtf_gain == pytest.approx((gain, gain), abs=0.05)


@pytest.mark.parametrize(
    ("size", "shift"), [(256, (64, -64)), (256, (-37, 5)), (640, (-160, 160)), (640, (3, -130))]
)
def test_estimate_shift_finds_shift_up_to_quarter_of_image(size, shift):
    margin = size // 4
    scene, (dx, dy) = make_scene(size + 2 * margin), shift
    pan = scene.pan[:, margin - dy :, margin - dx :][:, :size, :size]
    ms = scene.ms[:, margin // 4 : -margin // 4, margin // 4 : -margin // 4]
    assert_global_shift_only(estimate_shift_arrays(pan, ms), shift, 0.1)


def test_fuse_arrays_corrects_band_shifts():
    aligned, scene = make_scene(), make_scene(shift=(2, 1), band_shifts=BAND_SHIFTS)
    fused, result = fuse_arrays(scene.pan, scene.ms)
    assert compute_shift_error(result, np.add(BAND_SHIFTS, (2, 1))) < 0.25
    assert result.local_range == 0
    aligned_rmse = compute_relative_rmse(fuse_arrays(aligned.pan, aligned.ms)[0], scene.reference)
    assert compute_relative_rmse(fused, scene.reference) < 1.1 * aligned_rmse


@pytest.mark.parametrize("size", [(384, 384), (192, 2200)], ids=["one chunk", "two chunks"])
def test_estimate_shift_writes_field_as_vectors(tmp_path, size):
    paths = write_scene_pair(tmp_path, make_scene(size, field=compute_sine_field))
    estimate_shift(*paths, vectors=tmp_path / "vectors.geojson")
    features = json.loads((tmp_path / "vectors.geojson").read_text())["features"]
    shifts = np.array([(f["properties"]["dx"], f["properties"]["dy"]) for f in features])
    east, north = np.array([feature["geometry"]["coordinates"][1] for feature in features]).T
    expected = compute_sine_field(east - make_transform(1).c, make_transform(1).f - north)
    assert np.linalg.norm(shifts.T - expected, axis=0).mean() < 0.25


def test_estimate_shift_adds_no_field_to_wide_uniform_scene():
    scene = make_scene((128, 2200), shift=(1, 2))
    assert_global_shift_only(estimate_shift_arrays(scene.pan, scene.ms), (1, 2), 0.05)


@pytest.mark.parametrize("band_type", ["inverted", "unrelated", "noise"])
def test_estimate_shift_ignores_band_outside_pan_range(band_type):
    scene = make_scene(shift=(1.3, -2.6))
    band = {
        "inverted": 2000 - scene.ms[:1],
        "unrelated": make_scene(seed=9).ms[:1],
        "noise": np.random.default_rng(0).normal(500, 200, (1, 64, 64)),
    }[band_type]
    result = estimate_shift_arrays(scene.pan, np.concatenate([band, scene.ms[1:]]))
    assert_global_shift_only(result, (1.3, -2.6), 0.2)


def make_covered_images(opacity, value, cover_shift):
    """Return a PAN and an MS with shift (1, -2), under a cover of `value` with its own shift."""
    scene, random = make_scene(384, shift=(1, -2)), np.random.default_rng(0)
    ms_opacity = ndimage.gaussian_filter(np.roll(opacity, np.negative(cover_shift), (1, 0)), 1.6)
    ms_opacity = ms_opacity.reshape(96, 4, 96, 4).mean((1, 3))
    return [
        image + alpha * (value - image) + random.normal(0, 3, image.shape)
        for image, alpha in ((scene.pan, opacity), (scene.ms, ms_opacity))
    ]


def make_opacity(sigma, cover_fraction):
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(384, 384)), sigma)
    return ((noise - np.quantile(noise, 1 - cover_fraction)) / noise.std() * 3).clip(0, 1)


@pytest.mark.parametrize(("cover_fraction", "drift"), [(0.1, -10), (0.3, 24)])
def test_estimate_shift_ignores_moving_cloud(cover_fraction, drift):
    images = make_covered_images(make_opacity(14, cover_fraction), 2000, (drift, 0))
    assert_global_shift_only(estimate_shift_arrays(*images), (1, -2), 0.2)


@pytest.mark.parametrize(
    ("sigma", "cover_fraction"),
    [(14, 0.3), (14, 0.75)],
)
def test_estimate_shift_ignores_nearly_static_cloud(sigma, cover_fraction):
    images = make_covered_images(make_opacity(sigma, cover_fraction), 2000, (-2, 0))
    assert compute_shift_error(estimate_shift_arrays(*images), (1, -2)) < 0.2


def test_estimate_shift_uses_land_when_scene_is_mostly_water():
    images = make_covered_images((make_opacity(40, 0.85) > 0) * 1.0, 120, (1, -2))
    assert_global_shift_only(estimate_shift_arrays(*images), (1, -2), 0.2)


def make_unregistrable_scene(content):
    scene, random = make_scene(), np.random.default_rng(0)
    pan, ms = {
        "flat": (np.full_like(scene.pan, 500), np.full_like(scene.ms, 300)),
        "noise": (random.normal(500, 20, scene.pan.shape), random.normal(500, 20, scene.ms.shape)),
        "unrelated": (scene.pan, make_scene(seed=1).ms),
        "stripes": (scene.pan[:, :1].repeat(256, 1), scene.ms[:, :1].repeat(64, 1)),
    }[content]
    return scene._replace(pan=pan, ms=ms)


@pytest.mark.parametrize("content", ["flat", "noise", "stripes"])
def test_fuse_applies_no_shift_without_texture(tmp_path, content):
    paths = write_scene_pair(tmp_path, make_unregistrable_scene(content))
    with pytest.warns(SiupanWarning) as captured_warnings:
        result = fuse(*paths, tmp_path / "fused.tif")
    assert "too little texture" in str(captured_warnings[0].message)
    assert (result.dx, result.dy, result.uncertainty) == (0, 0, None)
    assert not result.confident
    assert not result.trusted


def test_fuse_arrays_rejects_unrelated_images_without_user_shift():
    pan, ms = make_unregistrable_scene("unrelated")[:2]
    with pytest.raises(MismatchError, match="different places"):
        fuse_arrays(pan, ms)
    with pytest.warns(SiupanWarning):
        _, result = fuse_arrays(pan, ms, options=FuseOptions(shift=(0, 0)))
    assert not result.trusted


def test_estimate_shift_only_warns_about_unrelated_images_that_are_too_small_to_judge():
    with pytest.warns(SiupanWarning, match="too little texture"):
        estimate_shift_arrays(make_scene(120).pan, make_scene(120, seed=1).ms)


def test_fuse_arrays_rejects_flat_images_without_georeferencing():
    with pytest.warns(SiupanWarning), pytest.raises(SiupanError, match="cover the same ground"):
        fuse_arrays(*make_unregistrable_scene("flat")[:2])


def test_estimate_shift_reports_calibrated_uncertainty():
    errors, uncertainties = [], []
    for seed in range(30):
        random = np.random.default_rng(seed)
        ratio, shift = random.choice([2, 3, 4]), random.uniform(-6, 6, 2)
        size, gain = ratio * random.integers(32, 64), random.uniform(0.15, 0.45)
        scene = make_scene(size, 5, ratio, shift, gain, seed)
        unrelated = make_reference_image(size, size, 1, 100 + seed)[0]
        pan = scene.pan[0] + random.uniform(0, 0.4) * unrelated
        ms = scene.ms[:3] + random.normal(0, random.uniform(2, 30), scene.ms[:3].shape)
        result = estimate_shift_arrays(pan, ms)
        errors.append(np.hypot(*(shift - (result.dx, result.dy))) / ratio)
        uncertainties.append(result.uncertainty / ratio)
    assert np.less(errors, uncertainties).mean() >= 0.9
    assert np.median(uncertainties) < 0.15


@pytest.fixture(scope="module")
def misregistered_paths(tmp_path_factory):
    """A pair with a global shift, band shifts and a shift field."""
    scene = make_scene(320, shift=(-7, 5), band_shifts=BAND_SHIFTS, field=compute_sine_field)
    return write_scene_pair(tmp_path_factory.mktemp("misregistered"), scene)


def test_estimate_shift_writes_aligned_ms_without_residual_shift(misregistered_paths, tmp_path):
    aligned_path = tmp_path / "aligned.tif"
    assert estimate_shift(*misregistered_paths, aligned=aligned_path).local_range > 2
    residual = estimate_shift(misregistered_paths[0], aligned_path)
    assert compute_shift_error(residual, (0, 0)) < 0.25
    assert residual.local_range < 1
    assert compute_relative_rmse(read_raster(aligned_path), make_scene(320).ms) < 0.03


def test_fuse_gives_identical_pixels_with_registration_file(misregistered_paths, tmp_path):
    registration_path = tmp_path / "shift.json"
    expected_path, output_path = tmp_path / "expected.tif", tmp_path / "output.tif"
    estimate_shift(*misregistered_paths, registration=registration_path)
    result = fuse(*misregistered_paths, output_path, FuseOptions(registration=registration_path))
    assert result == fuse(*misregistered_paths, expected_path)
    assert np.array_equal(read_raster(output_path), read_raster(expected_path), equal_nan=True)


def test_fuse_arrays_applies_user_shift_unchanged():
    scene = make_scene(shift=(6, -3))
    fused, result = fuse_arrays(scene.pan, scene.ms, options=FuseOptions(shift=(6, -3)))
    assert (result.dx, result.dy, result.uncertainty) == (6, -3, None)
    assert compute_relative_rmse(fused, scene.reference) < 0.1


def test_fuse_arrays_distrusts_wrong_user_shift():
    scene = make_scene(shift=(6, -3))
    with pytest.warns(SiupanWarning, match="Do not trust"):
        _, result = fuse_arrays(scene.pan, scene.ms, options=FuseOptions(shift=(-6, 3)))
    assert not result.trusted
