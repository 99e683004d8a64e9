"""Band selection, and identification of the color bands."""

import numpy as np
import pytest

from siupan_core import SiupanError
from siupan_core.image.bands import BandLabel, find_composite_bands, select_bands

NAMES = ["B2 blue", "B4 red", "B5 red edge", "B8 NIR", "B8A narrow NIR", ""]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, [0, 1, 2, 3, 4, 5]),
        ([3, 2, 1], [2, 1, 0]),
        ("1-3, 6", [0, 1, 2, 5]),
        ("3-1", [2, 1, 0]),
        ("nir,Red", [3, 1]),
        (["B04", "b8a", 1], [1, 4, 0]),
        ("red-edge,B2 blue", [2, 0]),
    ],
)
def test_select_bands_resolves_numbers_ranges_and_names(selection, expected):
    assert select_bands(selection, NAMES, "ms.tif") == expected


@pytest.mark.parametrize("selection", [[0], [-1], [1.5], "7", "2-999999999", "1,,2", "swir"])
def test_select_bands_lists_bands_on_unknown_token(selection):
    with pytest.raises(SiupanError, match=r"'ms.tif' has bands 1 to 6 \(B2 blue, B4 red"):
        select_bands(selection, NAMES, "ms.tif")


def make_labels(names):
    return [BandLabel(name) for name in names.split(",")]


@pytest.mark.parametrize(
    ("labels", "natural", "false_color"),
    [
        (
            make_labels("Coastal Blue,Blue,Green,Yellow,Red Edge,Red,NIR1,NIR2"),
            [5, 2, 1],
            [6, 5, 2],
        ),
        (make_labels("B4 red,B3 green,B2 blue,near_infrared,deep_blue"), [0, 1, 2], [3, 0, 1]),
        (make_labels("LC08_B2,LC08_B3,LC08_B4"), [2, 1, 0], None),
        (make_labels("B1,B2,B3,B4,B5,B7"), [2, 1, 0], [3, 2, 1]),
        (make_labels("B04_10m,B03_10m,B02_10m,B05_20m,B08_10m"), [0, 1, 2], [4, 0, 1]),
        (make_labels("B05,B06,B07,B8A,B11,B12,B01,B09"), None, None),
        (make_labels("B1,B2,B3,B4,B5,B6,B7,B9,B10,B11"), [3, 2, 1], [4, 3, 2]),
        (make_labels("LC09_B1,LC09_B2,LC09_B3,LC09_B4"), [3, 2, 1], None),
        (
            [BandLabel(f"LE07_B{n}") for n in (1, 2, 3, 4, 5, 6, "6_VCID_2", 7)],
            [2, 1, 0],
            [3, 2, 1],
        ),
        ([BandLabel(is_categorical=True), *[BandLabel()] * 8], [5, 3, 2], [7, 5, 3]),
        (list(map(BandLabel, ("b1", "b2", "b3"), ("red", "green", "blue"))), [0, 1, 2], None),
        (list(map(BandLabel, ("B2", "B3", "B4"), ("red", "green", "blue"))), [2, 1, 0], None),
        (
            list(map(BandLabel, ("", "", "", "nir"), ("red", "green", "blue", ""))),
            [0, 1, 2],
            [3, 0, 1],
        ),
        (make_labels("red_mask,blue,green,red"), [3, 2, 1], None),
        (make_labels("B01,B02,B03,B04,B8A"), [3, 2, 1], [4, 3, 2]),
        (list(map(BandLabel, ("nir", "red", "green"), ("red", "green", "blue"))), None, [0, 1, 2]),
        (make_labels("G,R,Near-IR"), None, [2, 1, 0]),
        ([BandLabel(wavelength=w) for w in (0.443, 0.49, 0.56, 0.665, 0.705)], [3, 2, 1], None),
        ([BandLabel(color=c) for c in ("red", "green", "blue", "")], [0, 1, 2], [3, 0, 1]),
        ([BandLabel()] * 8, [4, 2, 1], [6, 4, 2]),
        ([BandLabel()] * 3, [0, 1, 2], None),
        ([BandLabel()] * 2, None, None),
    ],
)
def test_find_composite_bands_uses_labels_or_default_order(labels, natural, false_color):
    sample = np.ones((len(labels), 9), "float32")
    assert find_composite_bands(sample, labels, "natural") == natural
    assert find_composite_bands(sample, labels, "false-colour") == false_color
