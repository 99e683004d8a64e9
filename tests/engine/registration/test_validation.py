"""Corrections that the data do not support: periodic texture, shading, and partial offsets."""

import numpy as np
import pytest
import torch
from scenes import Scene, make_scene, simulate_ms
from scipy import ndimage

from siupan_core import FuseOptions, SiupanWarning, estimate_shift_arrays, fuse_arrays
from siupan_core.image.arrays import create_array_pair
from siupan_core.image.box import Box
from siupan_core.registration.band_shifts import (
    estimate_band_lags,
    estimate_band_shifts,
    fit_band_offsets,
)
from siupan_core.registration.field_solver import search_unmatched_nodes
from siupan_core.registration.validation import find_misaligned_bands, get_held_out_mask
from siupan_core.registration.windows import WindowBatch
from siupan_core.sensor.filters import erode_mask
from siupan_core.sensor.geometry import SensorGeometry

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

TOWN, SHIFT = make_scene(320), (2, -1)
SOIL, CROP = np.array([[240, 300, 390, 480], [120, 180, 110, 780]])[..., None, None]


def make_crop_rows(period, angle, top, light_amplitude=0.03):
    """Return a scene with a visible-only PAN: a town above row `top`, and crop rows below it."""
    random, (y, x) = np.random.default_rng(1), np.indices((320, 320))
    light = ndimage.gaussian_filter(random.normal(size=x.shape), 6)
    cover = 0.5 + 0.45 * np.sin(2 * np.pi * (np.cos(angle) * x + np.sin(angle) * y) / period)
    field = (SOIL + cover * (CROP - SOIL)) * (1 + light_amplitude * light / light.std())
    reference = np.where(y > top, field, TOWN.reference)
    ms = np.stack([simulate_ms(band, SHIFT) for band in reference])
    pan = reference[:3].mean(0) + random.normal(0, 2, x.shape)
    return Scene(pan, ms + random.normal(size=ms.shape), reference, 4)


def assert_no_correction(result):
    assert np.abs(np.subtract(result.band_shifts, SHIFT)).max() < 0.3
    assert result.local_range == 0


@pytest.mark.parametrize(("period", "angle"), [(16, 0.4), (32, 0.4)])
def test_estimate_shift_selects_smallest_shift_on_crop_rows(period, angle):
    assert_no_correction(estimate_shift_arrays(*make_crop_rows(period, angle, top=60)[:2]))


def test_estimate_shift_adds_no_local_shift_on_inverted_rows():
    pan, ms = make_crop_rows(20, 0.8, top=200)[:2]
    assert_no_correction(estimate_shift_arrays(pan, ms[3:]))


@pytest.mark.parametrize(("period", "angle", "top"), [(11, 1.3, 120), (20, 0.8, 60)])
def test_estimate_shift_keeps_polarity_of_dominant_inverted_rows(period, angle, top):
    pan, ms = make_crop_rows(period, angle, top)[:2]
    result = estimate_shift_arrays(pan, ms[3:])
    error = complex(result.dx - SHIFT[0], result.dy - SHIFT[1]) * np.exp(-1j * angle)
    assert abs(error.real) < 0.2  # across the rows
    assert abs(error.imag) < 0.7
    assert result.local_range < 0.2


def test_search_unmatched_nodes_keeps_noisy_inverted_rows():
    rows = np.sin(np.arange(64) * np.pi / 3) * np.array([1, -1])[:, None, None]
    images = torch.tensor(rows + np.random.default_rng(0).normal(0, 0.7, (1, 2, 64, 64))).float()
    nodes, shifts = torch.ones(1, 1, 8, 8, dtype=torch.bool), torch.zeros(1, 2, 8, 8)
    valid = images[:, :1].isfinite()
    assert not search_unmatched_nodes(images, valid, shifts, nodes, ~nodes, nodes)[1].any()


def test_estimate_band_lags_proposes_no_lag_for_noise_or_subpixel_shift():
    pan, ms = make_scene(band_shifts=[(0, 0), (2.2, 0), (8, -4), (0, 0)])[:2]
    ms[3] = np.random.default_rng(0).normal(size=ms[3].shape)
    pair = create_array_pair(pan, ms)
    geometry, boxes = SensorGeometry(pair.placement), list(pair.ms.box.iterate_tiles(32))
    windows = WindowBatch.from_pair(pair, geometry, boxes)
    lags = estimate_band_lags(windows, geometry, windows.ms_valid).band_shifts
    assert lags == ((0, 0), (0, 0), (8, -4), (0, 0))


def test_estimate_band_shifts_uses_all_pixels_if_land_is_scarce():
    pair = create_array_pair(*make_scene(band_shifts=[(0, 0)] * 3 + [(1.5, 0)])[:2])
    geometry = SensorGeometry(pair.placement)
    windows = WindowBatch.from_pair(pair, geometry, [pair.ms.box])
    shifts = estimate_band_shifts(windows, geometry, torch.arange(64) < 8).band_shifts
    assert shifts[3] == pytest.approx((1.5, 0), abs=0.2)


def test_fit_band_offsets_keeps_unconstrained_offsets_small():
    rows = np.sin(np.arange(48) - np.array([0, 0, 0.4])[:, None, None]).repeat(48, 1)
    images = torch.tensor(rows + np.random.default_rng(0).normal(0, 0.05, rows.shape)).float()
    images = torch.cat([images, torch.zeros(1, 48, 48)])[None]
    offsets = fit_band_offsets(images, erode_mask(images[:, :1].isfinite(), 6).float())
    assert offsets.numpy() == pytest.approx(np.array([(0, 0), (-0.4, 0), (0, 0)]), abs=0.2)


@pytest.mark.parametrize(("offset", "is_applied"), [(0.5, False), (0.7, True)])
def test_estimate_shift_applies_only_band_shift_that_gains_measurably(offset, is_applied):
    scene = make_scene(band_shifts=[(0, 0)] * 3 + [(offset, 0)])
    assert (len(set(estimate_shift_arrays(scene.pan, scene.ms).band_shifts)) > 1) == is_applied


def test_estimate_shift_adds_no_local_shift_that_neighboring_cells_contradict():
    def compute_field(x, y):
        return (-1) ** (x // 32 + y // 32), 0 * y

    assert estimate_shift_arrays(*make_scene(field=compute_field)[:2]).local_range == 0


def test_estimate_shift_ignores_small_offset_of_weakly_explained_band():
    scene = make_scene(shift=SHIFT)
    shaded = simulate_ms((scene.pan[0] - 500) * np.sign(191.5 - np.arange(256)), (3, -1))
    assert_no_correction(estimate_shift_arrays(scene.pan, np.concatenate([scene.ms, [shaded]])))


def test_estimate_shift_corrects_large_offset_of_weakly_explained_band():
    _, ms, reference, _ = make_scene(384, shift=(0, 0))
    ms[3] = simulate_ms(reference[3] + 1.2 * reference[3, ::-1].T, (3.4, 0))
    shift = estimate_shift_arrays(reference[:3].mean(0), ms).band_shifts[3]
    assert shift == pytest.approx((3.4, 0), abs=0.7)


def test_fuse_arrays_injects_unresolved_rows_only_with_known_polarity():
    scene = make_crop_rows(4.5, 0.3, top=160, light_amplitude=0)
    fused, tiled = (
        fuse_arrays(scene.pan, scene.ms, options=FuseOptions(method="gsa", tile_size=size))[0]
        for size in (512, 128)
    )
    field = np.s_[:, 200:-16, 16:-16]
    errors = (fused - scene.reference)[field].std((1, 2)) / scene.reference[field].std((1, 2))
    assert errors[0] < 0.7
    assert errors[3] < 1.02  # interpolated, not inverted
    assert np.abs(fused - tiled)[:, 16:-16, 16:-16].max() <= 1


def test_estimate_shift_finds_offset_of_band_that_only_other_bands_explain():
    scene = make_scene()
    infrared = simulate_ms(800 + scene.reference[2] - scene.reference[0], (1.6, -1.2))
    result = estimate_shift_arrays(scene.pan, np.concatenate([scene.ms, infrared[None]]))
    assert np.abs(np.subtract(result.band_shifts, [(0, 0)] * 4 + [(1.6, -1.2)])).max() < 0.2


def test_fuse_arrays_reports_band_that_is_misaligned_in_half_of_scene():
    ms = TOWN.ms.copy()
    ms[3, :, 40:] = simulate_ms(TOWN.reference[3], (8, 0))[:, 40:]
    with pytest.warns(SiupanWarning, match="line up with band 4"):
        fuse_arrays(TOWN.pan, ms, options=FuseOptions(method="gsa"))


def test_find_misaligned_bands_returns_every_band_of_misaligned_group():
    ms = make_scene(192, 14, band_shifts=[(0, 0)] * 10 + [(5, -9)] * 4).ms
    ms = torch.from_numpy(ms[None]).float()
    valid = torch.ones(1, 1, 48, 48, dtype=torch.bool)
    assert find_misaligned_bands(ms[:, :10].mean(1, True), ms, valid) == [10, 11, 12, 13]


def test_get_held_out_mask_agrees_between_overlapping_windows():
    mask = get_held_out_mask([Box(0, 0, 64, 64), Box(5, 21, 69, 85)])
    assert mask[0, 0, 5:, 21:].equal(mask[1, 0, :59, :43])
    assert mask.float().mean() == 0.5


@pytest.mark.parametrize(("period", "top"), [(16, 60), (10, 200)])
def test_fuse_arrays_beats_cubic_on_inverted_crop_rows(period, top):
    pan, ms, reference, _ = make_crop_rows(period, 0.4, top)
    aligned = simulate_ms(reference[3], (0, 0))
    cubic = ndimage.zoom(aligned, 4, mode="reflect", grid_mode=True)
    fused_error, cubic_error = (
        (image - reference[3])[top + 24 : -16, 16:-16].std()
        for image in (fuse_arrays(pan, ms)[0][3], cubic)
    )
    assert fused_error < 0.7 * cubic_error
