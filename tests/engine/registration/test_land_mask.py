"""Classification of land, water and cloud, and the selection of sample windows."""

import numpy as np
import pytest
import torch
from scenes import make_reference_image
from scipy import ndimage

from siupan_core.image.arrays import create_array_pair
from siupan_core.registration.coregistration import _iterate_window_sets
from siupan_core.registration.land_mask import DownsampledBands, LandClassifier, select_land_windows
from siupan_core.sensor.geometry import SensorGeometry

RANDOM, TOWN = np.random.default_rng(0), make_reference_image(64, 64)
SEA = np.array([260.0, 180, 110, 50])[:, None, None]
WAVES = ndimage.gaussian_filter(RANDOM.normal(0, 100, (64, 64)), 1)
COVERS = {
    "faint land": 450 + 0.1 * TOWN,
    "noisy water": SEA + RANDOM.normal(0, 10, TOWN.shape),
    "waves": SEA + WAVES + RANDOM.normal(0, 1, TOWN.shape),
    "turbid water": SEA + ndimage.gaussian_filter(RANDOM.normal(0, 5, TOWN.shape), (0, 1, 1)),
    "cloud": 2000 + TOWN,
}


def classify_windows(*windows):
    """Return each window's fractions of certain land and of land."""
    ms = torch.tensor(np.stack(windows)).float()
    bands = DownsampledBands.from_bands(ms, valid := torch.ones_like(ms[:, :1], dtype=torch.bool))
    classifier = LandClassifier.from_bands(bands)
    land = classifier.compute_land_mask(ms, valid).float().mean((1, 2, 3))
    return classifier.compute_land_fraction(bands), land


@pytest.mark.parametrize("cover", ["faint land", "noisy water", "waves", "cloud"])
def test_compute_land_mask_keeps_only_land(cover):
    _, (town, other) = classify_windows(TOWN, COVERS[cover])
    assert town > 0.7
    assert other > 0.7 if cover == "faint land" else other < 0.1


def test_compute_land_mask_keeps_land_that_is_brighter_than_turbid_water():
    _, land = classify_windows(TOWN, *[COVERS["turbid water"]] * 3)
    assert land[0] > 0.7


def test_compute_land_mask_excludes_thin_cloud_beside_thick_cloud():
    _, land = classify_windows(*(TOWN + offset for offset in (0, 700, 5000, 5000)))
    assert land[0] > 0.7 and land[1] < 0.1


def test_compute_land_fraction_ignores_one_colorful_roof():
    with_roofs = TOWN.copy()
    with_roofs[:, 16:40, 16:40] *= 10
    certain, _ = classify_windows(TOWN, with_roofs)
    assert certain[0] > 0.5


def select_windows(ms):
    pair = create_array_pair(ndimage.zoom(ms[0], 2, order=1), ms)
    return np.array(select_land_windows(pair, SensorGeometry(pair.placement)).boxes)


def test_select_land_windows_omits_sea():
    ms = np.tile(COVERS["noisy water"], (5, 5))
    ms[:, :64] = np.tile(TOWN, 5)
    assert select_windows(ms)[:, 0].tolist() == [0] * 5


def test_select_land_windows_finds_island_between_windows_of_waves():
    ms = np.tile(COVERS["waves"], (7, 7))
    ms[:, 64:128, 64:128] = TOWN
    assert select_windows(ms)[0].tolist() == [64, 64, 128, 128]


def test_iterate_window_sets_yields_sparsest_grid_before_searching_for_island():
    ms = np.tile(COVERS["waves"], (7, 7))
    ms[:, 64:128, 64:128] = TOWN
    sparse, land, _ = _iterate_window_sets(
        create_array_pair(ndimage.zoom(ms[0], 2, order=1), ms), []
    )
    assert (64, 64, 128, 128) not in sparse and land[0] == (64, 64, 128, 128)


def test_select_land_windows_spreads_over_uniform_land():
    boxes = select_windows(np.tile(TOWN, (5, 5)))
    assert len(set(boxes[:, 0])) == len(set(boxes[:, 1])) == 5
