"""The display stretch."""

import numpy as np
import pytest

from siupan_core.image.arrays import ArrayImage
from siupan_core.image.bands import BandLabel
from siupan_core.image.stretch import apply_stretch, compute_display, sample_pixels
from siupan_core.results import Display

HAZE = np.array([[900], [600], [300], [100]])
GAINS = np.array([[0.6], [1], [0.8], [1.2]])


def make_pixels(reflectance, count, seed=0):
    """Return stored blue, green, red and near-infrared values with random brightness."""
    brightness = np.random.default_rng(seed).uniform(0.1, 1.9, count)
    return (HAZE + 1e4 * GAINS * np.array(reflectance)[:, None] * brightness).astype("float32")


LAND = np.hstack([make_pixels([0.03, 0.06, 0.04, 0.35], 5000), make_pixels([0.12] * 4, 1000)])
CLOUD = make_pixels([0.2] * 4, 12000) + 1e4 * GAINS.astype("float32") * 0.5
SEA = make_pixels([0.01, 0.005, 0.001, 0.001], 30000)


def test_compute_display_identifies_blue_by_haze_only_without_tags():
    labels = [BandLabel(color=color) for color in ("red", "green", "blue", "")]
    assert compute_display(LAND, labels).bands == (1, 2, 3)
    assert compute_display(LAND).bands == (3, 2, 1)
    assert compute_display(LAND[[2, 1, 0, 3]]).bands == (1, 2, 3)


@pytest.mark.parametrize("background", [LAND, CLOUD, SEA], ids=["clear", "cloud", "sea"])
def test_compute_display_exposes_for_land(background):
    display = compute_display(
        np.hstack([LAND, background]), [BandLabel(name) for name in ("blue", "green", "red", "nir")]
    )
    forest, roofs = (
        np.median(apply_stretch(LAND[2::-1, columns], display), 1)
        for columns in np.s_[:5000, 5000:]
    )
    assert 70 < forest.mean() < 140
    assert forest[1] > max(forest[0], forest[2]) + 10
    assert np.ptp(roofs) < 15


@pytest.mark.parametrize("cloud", [1.5, 5])
def test_compute_display_limits_overexposure_and_gamma(cloud):
    radiance = np.concatenate([np.linspace(0, 1.5, 850), np.linspace(cloud - 1, cloud, 150)])
    display = compute_display(np.tile(100 + 100 * radiance, (3, 1)))
    assert np.mean(100 + 100 * radiance > display.white[0]) < 0.06
    assert 1.25 <= display.gamma <= 2


def test_compute_display_keeps_tint_of_scene_without_white():
    sand = np.array([[1], [1.3], [1.6]]) * np.random.default_rng(0).triangular(0, 700, 999, 5000)
    red, _, blue = np.median(apply_stretch(sand, compute_display(sand)), 1)
    assert blue > red + 15


def test_apply_stretch_separates_values_above_white():
    levels = apply_stretch(np.array([[1.0, 1.2, 1.5]]), Display((1,), (0,), (1,), 1.5))
    assert (np.diff(levels) > 0).all()


def test_sample_pixels_finds_island_between_windows():
    values = np.full((1, 1600, 1600), np.nan, np.float32)
    values[:, :40, :40] = 5
    assert set(sample_pixels(ArrayImage("sparse", values)).flat) == {5}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sample", [LAND[:, :0], LAND[:1], 0 * LAND, 0 * LAND + 1e25, LAND * 1e-20])
def test_compute_display_handles_degenerate_samples(sample):
    display = compute_display(sample)
    levels = apply_stretch(np.array([display.black, display.white]).T, display)
    assert not levels[:, 0].any()
    assert (levels[:, 1] > 220).all()
