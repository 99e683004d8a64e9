"""Registration of scenes with difficult geometry or content, compared with the true shifts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import make_reference_image, make_scene, simulate_ms
from scipy import ndimage

from siupan_core import FuseOptions, PairOptions, SiupanError, fuse_arrays
from siupan_core.image.arrays import create_array_pair
from siupan_core.image.box import Box
from siupan_core.image.pair import Block, Pair, Placement
from siupan_core.model.tem import TEM
from siupan_core.model.weights import load_model
from siupan_core.registration import land_mask, local_shifts
from siupan_core.registration.global_shift import estimate_registration
from siupan_core.registration.refinement import refine_on_land
from siupan_core.registration.register import (
    add_local_shifts,
    build_shift_result,
    register_scene,
    resolve_registration,
)
from siupan_core.registration.samples import read_aligned_samples
from siupan_core.registration.tie_points import refine_with_tem
from siupan_core.registration.windows import WindowBatch
from siupan_core.runtime.progress import ignore_progress
from siupan_core.sensor.geometry import SensorGeometry

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

SHIFT = 1.5, -2.0


def make_pair(*args, **kwargs):
    return create_array_pair(*make_scene(*args, **kwargs)[:2])


def register_arrays(pan, ms):
    return register_scene(create_array_pair(pan, ms), PairOptions(threads=1), ignore_progress)


def get_pan_coordinates(ms_shape):
    """Return the x and y of each MS pixel's center at ratio 4, as PAN pixel indices."""
    return np.indices(ms_shape)[::-1] * 4 + 1.5


def compute_shift_errors(pan, ms, field=lambda x, y: (0 * x, 0 * y), shift=SHIFT):
    """Register the pair, and return the error at each MS pixel in PAN pixels."""
    geometry, (x, y) = register_arrays(pan, ms).geometry, get_pan_coordinates(ms.shape[1:])
    errors = np.subtract(geometry.shift, shift)[:, None, None] - np.broadcast_arrays(*field(x, y))
    if geometry.field is not None:
        errors += geometry.field.sample_box(Box(0, 0, *x.shape)).numpy()
    return np.hypot(*errors)


def make_island_images(size, land_box, wave_amplitude=0.0):
    """Return a PAN and an MS of land in a noisy sea, whose waves move between the exposures."""
    random, island = np.random.default_rng(0), make_scene(land_box.shape)
    waves = ndimage.gaussian_filter(random.normal(size=(size, size)), 3)
    waves *= wave_amplitude / waves.std()
    pan = 150 + waves[None] + random.normal(0, 3, waves.shape)
    ms = np.array([260, 180, 110, 50])[:, None, None] + simulate_ms(waves, (-5, 3))
    ms += random.normal(0, 2, ms.shape)
    pan[:, *land_box.slices] = island.pan
    land, reference = np.zeros((size, size)), np.zeros((4, size, size))
    land[land_box.slices], reference[:, *land_box.slices] = 1, island.reference
    land_ms = np.stack([simulate_ms(band, SHIFT) for band in reference])
    return pan, ms * (1 - simulate_ms(land, SHIFT)) + land_ms


@pytest.mark.parametrize("jump", [(3, 0), (-20, 25)])
def test_register_scene_preserves_discontinuity_at_seam(jump):
    def compute_field(x, y):
        return [component * (x + y / 3 > 350) for component in jump]

    scene = make_scene(512, shift=SHIFT, field=compute_field)
    errors = compute_shift_errors(scene.pan, scene.ms, compute_field)
    x, y = get_pan_coordinates(errors.shape)
    far_from_seam = (abs(x + y / 3 - 350) > 64) & (np.maximum(x, y) < 480)
    assert np.quantile(errors[far_from_seam], 0.99) < 0.3


def test_register_scene_follows_steep_terrain():
    def compute_field(x, y):
        height = np.exp(-((x - 280) ** 2 + (y - 230) ** 2) / 2 / 90**2)
        return 12 * height, -6 * height

    scene = make_scene(512, shift=SHIFT, field=compute_field)
    errors = compute_shift_errors(scene.pan, scene.ms, compute_field)
    assert errors.mean() < 0.2
    assert np.quantile(errors, 0.99) < 0.8


@pytest.mark.parametrize("cover", ["snow", "roofs"])
def test_register_scene_follows_seam_on_bright_land(cover):
    reference, noise = make_scene(320).reference, np.random.default_rng(1).normal(size=(320, 320))
    if cover == "snow":
        reference = reference + 3000 * (np.arange(320) >= 112)
    else:
        depth = ndimage.gaussian_filter(noise, 16)
        reference = reference * (
            1 + 2 * (9 * (depth - np.quantile(depth, 0.7)) / depth.std()).clip(0, 1)
        )
    left, right = (np.stack([simulate_ms(band, (dx, 0)) for band in reference]) for dx in (0, 10))
    ms = np.where(np.arange(80) < 48, left, right)
    assert compute_shift_errors(reference.mean(0), ms, shift=(10, 0))[:, 60:].mean() < 0.3


def test_register_scene_ignores_small_displaced_patch():
    scene = make_scene(shift=SHIFT)
    ms = scene.ms.copy()
    ms[:, 16:40, 16:48] = scene.ms[:, 21:45, 12:44]
    assert compute_shift_errors(scene.pan, ms).max() < 0.3


def test_register_scene_finds_bright_land_beside_rough_dark_sea():
    random, (pan, ms) = np.random.default_rng(0), make_scene(384, shift=SHIFT)[:2]
    pan, ms = pan + 1500, ms + 1500
    pan[..., 128:] = 200 + ndimage.gaussian_filter(random.normal(0, 300, (384, 256)), 2)
    ms[..., 32:] = 200 + ndimage.gaussian_filter(random.normal(0, 150, (4, 96, 64)), (0, 1, 1))
    assert compute_shift_errors(pan, ms)[:, :24].mean() < 0.3


def test_register_scene_finds_blur_despite_interpolated_band_shifts():
    scene = make_scene(gain=0.45, band_shifts=[(0, 0), (2, 2), (-2, 2), (2, -2)])
    result = build_shift_result(register_arrays(scene.pan, scene.ms), 4)
    assert result.mtf_gain == pytest.approx((0.45, 0.45), abs=0.04)


def test_refine_on_land_uses_all_pixels_if_land_agrees():
    pair = make_pair(128, shift=(0.5, 0))
    geometry = SensorGeometry(pair.placement)
    windows = WindowBatch.from_pair(pair, geometry, [pair.ms.box])
    half, full = (refine_on_land(windows, geometry, torch.arange(32) < n)[0] for n in (16, 32))
    assert half.shift == full.shift == pytest.approx((0.5, 0), abs=0.02)


def test_read_aligned_samples_uses_partial_coverage_in_narrow_overlap():
    pan, ms = make_scene()[:2]
    pair = create_array_pair(np.where(np.arange(256) < 5, pan, np.nan), ms)
    assert read_aligned_samples(pair, SensorGeometry(pair.placement)).valid.sum() >= 64


def test_read_aligned_samples_excludes_cloud_that_moved():
    pan, ms = make_scene()[:2]
    clouds = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(0, 3000, (2, 256, 96)), (0, 4, 4)
    )
    pan[..., 160:], ms[..., 40:] = 3000 + clouds[0], 3000 + simulate_ms(clouds[1], (0, 0))
    pair = create_array_pair(pan, ms)
    valid = read_aligned_samples(pair, SensorGeometry(pair.placement)).valid.float()
    assert valid[..., :32].mean() > 0.8
    assert valid[..., 48:].mean() < 0.2


def test_register_scene_reports_rotation_and_scale():
    def compute_field(x, y):
        shift = (0.97 * np.exp(1j * np.radians(3)) - 1) * (x - 255.5 + 1j * (y - 255.5))
        return shift.real, shift.imag

    scene = make_scene(512, shift=SHIFT, field=compute_field)
    result = build_shift_result(register_arrays(scene.pan, scene.ms), 4)
    assert (result.rotation, result.scale) == pytest.approx((3, 0.97), rel=0.004)
    assert (result.dx, result.dy) == pytest.approx(SHIFT, abs=0.15)


def test_fuse_arrays_is_independent_of_tile_size_with_large_drift():
    scene = make_scene((128, 3200), field=lambda x, y: (0.03 * (3200 - x), 0 * y))  # to 96 pixels
    first, second = (
        fuse_arrays(scene.pan, scene.ms, options=FuseOptions(method="gsa", tile_size=tile_size))[0]
        for tile_size in (256, 1024)
    )
    np.testing.assert_allclose(first, second, atol=1)
    assert np.isnan(first[..., :80]).all()  # outside the footprint of the MS
    assert np.std((first - scene.reference)[:, 16:-16, 128:400]) < 0.15 * scene.reference.mean()


def test_add_local_shifts_is_independent_of_extent_and_worker_count(monkeypatch):
    def compute_field(x, y):
        return 0.5 * np.sin(x / 150), 0 * y

    monkeypatch.setattr(local_shifts, "MAX_CHUNK_SIZE_PAN_PIXELS", 384)  # five chunks
    pan, ms = make_scene((192, 1800), shift=SHIFT, field=compute_field)[:2]
    assert compute_shift_errors(pan, ms, compute_field).mean() < 0.1
    pair, extent = create_array_pair(pan, ms), Box(0, 1500, 192, 1600)
    registration = resolve_registration(pair, PairOptions())
    full, partial = (
        add_local_shifts(pair, registration, box, worker_count, ignore_progress).geometry
        for box, worker_count in ((pair.pan.box, 1), (extent, 2))
    )
    assert partial.field.box.area < full.field.box.area
    torch.testing.assert_close(*(g.field.sample_box(g.to_ms_box(extent)) for g in (full, partial)))


@pytest.mark.parametrize(
    "shifts",
    [
        [(0, 0)] * 3 + [(9, -13)],
        [(8, 0), (-5, 6), (0, -8), (-7, -3)],
        [(0, 0)] * 25 + [(6, 15)] * 15,
    ],
    ids=["one band", "every band", "hyperspectral"],
)
def test_register_scene_finds_band_shifts_of_four_ms_pixels(shifts):
    scene = make_scene(320, len(shifts), band_shifts=shifts)
    result = build_shift_result(register_arrays(scene.pan, scene.ms), len(shifts))
    assert np.abs(np.subtract(result.band_shifts, shifts)).max() < 0.25


def test_register_scene_extends_land_shift_over_moving_waves():
    pan, ms = make_island_images(512, Box(0, 0, 512, 128), wave_amplitude=30)
    assert compute_shift_errors(pan, ms).max() < 0.3


def test_resolve_registration_finds_island_between_initial_windows(monkeypatch):
    # A 2 x 2 grid misses the island in a scene that is small enough to simulate quickly.
    monkeypatch.setattr(land_mask, "CANDIDATE_GRIDS", (2, 48))
    pair = create_array_pair(*make_island_images(1120, Box(480, 480, 640, 640)))
    geometry = resolve_registration(pair, PairOptions()).geometry
    assert geometry.shift == pytest.approx(SHIFT, abs=0.2)
    assert (read_aligned_samples(pair, geometry).pan_low > 250).float().mean() > 0.05


@pytest.mark.parametrize("thickness", [3, 0.6], ids=["thick", "thin"])
def test_register_scene_ignores_cloud_over_half_of_scene(thickness):
    pan, ms = make_scene(512, shift=SHIFT)[:2]
    noise = np.random.default_rng(1).normal(size=(512, 512))
    depth = ndimage.gaussian_filter(noise, 24) + 0.03 * ndimage.gaussian_filter(noise, 3)
    pan_cover = (thickness * (depth - np.median(depth)) / depth.std()).clip(0, 1)
    ms_cover = simulate_ms(pan_cover, (9, 6))
    errors = compute_shift_errors(pan + pan_cover * (1800 - pan), ms + ms_cover * (1800 - ms))
    assert np.quantile(errors[ndimage.maximum_filter(ms_cover, 9) < 0.01], 0.99) < 0.3


def test_register_scene_ignores_periodic_texture():
    shift, stripes = (11, -6), 400 * np.sin(np.indices((384, 384)).sum(0) / 2.6)
    scene = make_scene(384, shift=shift)
    pan, ms = 1000 + stripes + 0.3 * scene.pan, 1000 + simulate_ms(stripes, shift) + 0.3 * scene.ms
    assert compute_shift_errors(pan, ms, shift=shift).max() < 0.2


@pytest.mark.parametrize("ms_has_glints", [False, True])
def test_register_scene_ignores_glints(ms_has_glints):
    pan, ms = make_scene(shift=SHIFT)[:2]
    glints = np.zeros((256, 256))
    glints[40::90, 50::80] = 400_000
    glints = ndimage.gaussian_filter(glints, 1)
    errors = compute_shift_errors(pan + glints, ms + ms_has_glints * simulate_ms(glints, (5, 0)))
    assert errors.max() < 0.1


class NodataImage:
    """An image without valid pixels, which counts the pixels that are read."""

    def __init__(self, size):
        self.name, self.band_count, self.box = "empty", 1, Box(0, 0, size, size)
        self.read_pixel_count = 0

    def read(self, box):
        self.read_pixel_count += box.area
        return Block(np.zeros((1, *box.shape), np.uint16), np.zeros(box.shape, bool))


def test_resolve_registration_bounds_reads_of_large_nodata_pair():
    pair = Pair(NodataImage(300_000), NodataImage(75_000), Placement(4, 4))
    with pytest.raises(SiupanError, match="no valid pixels in common"):
        resolve_registration(pair, PairOptions())
    assert pair.pan.read_pixel_count + pair.ms.read_pixel_count < 20_000_000


def test_register_scene_handles_single_band():
    image = make_reference_image(256, 256, 1)
    assert compute_shift_errors(image, simulate_ms(image[0], SHIFT)[None]).max() < 0.1


@pytest.mark.parametrize("shift", [(3.5, -1.0), (-2.0, 3.0), (0.5, 0.0)])
def test_refine_with_tem_finds_subpixel_shift(shift):
    pair, tem = make_pair(192, shift=shift), load_model(PairOptions()).tem
    geometry = SensorGeometry(pair.placement)
    windows = WindowBatch.from_pair(pair, geometry, [pair.ms.box])
    with torch.inference_mode():
        refined = refine_with_tem(tem, windows, *windows.get_aligned_images(geometry))
    assert (4 * refined.window_shifts[0]).tolist() == pytest.approx(shift, abs=0.5)


def test_estimate_registration_runs_tem_and_converges_without_training():
    shift, tem, tem_outputs = (1.5, -1.0), load_model(PairOptions()).tem, []
    pair = make_pair(shift=shift)
    with tem.register_forward_hook(lambda module, inputs, output: tem_outputs.append(output)):
        trained = estimate_registration(pair, tem)
    untrained = estimate_registration(pair, TEM())  # whose output is zero
    assert (4 * tem_outputs[0][0]).tolist() == pytest.approx(shift, abs=0.5)
    assert trained.geometry.shift == pytest.approx(shift, abs=0.05)
    assert untrained.geometry.shift == pytest.approx(trained.geometry.shift, abs=0.02)


def test_register_scene_rejects_band_shift_that_misaligns_part_of_scene():
    aligned = make_scene(512, shift=SHIFT)
    ms = make_scene(512, shift=SHIFT, band_shifts=[(0, 0), (0, 0), (0, 0), (1, 1.6)]).ms
    assert register_arrays(aligned.pan, ms).geometry.band_shifts is not None
    ms[:, :16] = aligned.ms[:, :16]
    assert register_arrays(aligned.pan, ms).geometry.band_shifts is None


@pytest.fixture(scope="module")
def uniform_registration():
    """A registration whose windows contained no local shifts."""
    registration = resolve_registration(make_pair(512, shift=SHIFT), PairOptions())
    assert registration.intensity_model.has_uniform_shift
    return registration


def estimate_field(pair, registration):
    return add_local_shifts(pair, registration, pair.pan.box, 1, ignore_progress).geometry.field


def test_add_local_shifts_adds_no_field_on_flat_terrain(uniform_registration):
    assert estimate_field(make_pair(512, shift=SHIFT), uniform_registration) is None


# The prior shrinks slopes near the noise level, so it halves the low hill's peak of 0.5 MS pixels.
@pytest.mark.parametrize(("height", "expected_peak"), [(2, 1.1), (12, 10.6)])
def test_add_local_shifts_finds_hill_outside_sampled_windows(
    uniform_registration, height, expected_peak
):
    def compute_field(x, y):
        return height * np.exp(-((x - 300) ** 2 + (y - 200) ** 2) / 2 / 60**2), 0 * y

    pair = make_pair(512, shift=SHIFT, field=compute_field)
    field = estimate_field(pair, uniform_registration)
    true_shifts = compute_field(*get_pan_coordinates(pair.ms.box.shape))
    assert np.hypot(*(field.sample_box(pair.ms.box).numpy() - true_shifts)).mean() < 0.07
    assert field.shifts[0].max() == field.shifts[0, 200 // 32, 300 // 32]
    assert field.shifts[0].max().item() == pytest.approx(expected_peak, abs=0.1)
    model = replace(uniform_registration.intensity_model, has_uniform_shift=False)
    expected = estimate_field(pair, replace(uniform_registration, intensity_model=model))
    assert field.shifts.equal(expected.shifts)
