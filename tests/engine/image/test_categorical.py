"""Recognition of categorical bands by name and by content."""

import numpy as np
import pytest
from scenes import make_scene
from scipy import ndimage

from siupan_core.image.arrays import create_array_image
from siupan_core.image.categorical import is_declared_categorical
from siupan_core.image.pair import BandKind

MS = make_scene(256, ratio=2).ms.round()
RANDOM = np.random.default_rng(0)
SMOOTH = ndimage.gaussian_filter(RANDOM.normal(size=MS.shape[1:]), 8)
SMOOTH /= SMOOTH.std()
ROWS, COLUMNS = np.indices(SMOOTH.shape)


def make_regions(count, size):
    """Return a map of square regions with random codes below `count`."""
    return RANDOM.integers(count, size=SMOOTH.shape)[ROWS // size, COLUMNS // size]


def find_categorical(bands):
    kinds = create_array_image("the MS", np.array(bands)).kinds
    return [index for index, kind in enumerate(kinds) if kind is BandKind.CATEGORICAL]


@pytest.mark.parametrize(
    "name",
    ["QA_PIXEL", "SR_CLOUD_QA", "LC08_BQA", "QA60", "SCL_20m", "cloud mask", "Fmask", "udm2"],
)
def test_is_declared_categorical_accepts_quality_band_names(name):
    assert is_declared_categorical(name, {})


@pytest.mark.parametrize("name", ["", "aqua", "cloud_free_B11", "masked swir", "cirrus cloud"])
def test_is_declared_categorical_needs_a_tag_for_other_names(name):
    assert not is_declared_categorical(name, {"LAYER_TYPE": "athematic"})
    assert is_declared_categorical(name, {"flag_meanings": "clear cloud"})


CATEGORICAL_BANDS = {
    "nested codes": np.array([21824, 21952, 22080, 22280, 23888])[
        np.digitize(SMOOTH, [-1, 0, 1, 2])
    ],
    "ordinal classes": np.digitize(SMOOTH, np.linspace(-2, 2, 9)),
    "per-pixel flags": make_regions(5, 1),
    "land cover": make_regions(40, 4),
    "parcel identifiers": make_regions(10**6, 12),
}
CONTINUOUS_BANDS = {
    "quantized thermal": (140 + 3 * SMOOTH + ROWS / 8).round(),
    "clipped over water": np.where(COLUMNS < 12, MS[3], 0),
    "replicated": MS[3][ROWS // 6 * 6, COLUMNS // 6 * 6],
}


@pytest.mark.parametrize("name", [*CATEGORICAL_BANDS, *CONTINUOUS_BANDS])
def test_kinds_separate_codes_from_measurements(name):
    band = (CATEGORICAL_BANDS | CONTINUOUS_BANDS)[name]
    assert find_categorical([band, *MS]) == [0] * (name in CATEGORICAL_BANDS)


@pytest.mark.parametrize("divisor", [60, 150, 400])
def test_kinds_keep_low_contrast_bands_spectral(divisor):
    assert find_categorical((MS / divisor).round()) == []


def test_kinds_find_island_between_sample_windows():
    sea = RANDOM.integers(200, 300, (2, 800, 800))
    sea[1] = 0
    sea[:, 135:263, 135:263] = MS[:2]
    assert find_categorical(sea) == []


def test_kinds_find_class_regions_among_bands_with_few_levels():
    assert find_categorical([make_regions(12, 16), *(MS / 20).round()]) == [0]
