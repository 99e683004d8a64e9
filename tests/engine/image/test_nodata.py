"""Untagged fill and defects are masked; glints, saturation and class codes are not."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene, read_in_tiles
from scipy import ndimage

from siupan_core import SiupanWarning
from siupan_core.image.arrays import create_array_image
from siupan_core.image.box import Box
from siupan_core.image.collar import CollarDetector, label_regions
from siupan_core.image.nodata import NodataImage
from siupan_core.image.pair import Block

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

MS = make_scene(320, ratio=2).ms.round()
ROWS, COLUMNS = np.indices(MS.shape[1:])
REGIONS = {
    "collar": COLUMNS + ROWS / 3 < 60,
    "wide collar": COLUMNS + ROWS / 3 < 150,
    "patch": np.hypot(ROWS - 90, COLUMNS - 70) < 25,
    "pixel": (ROWS == 50) & (COLUMNS == 99),
    "column": COLUMNS == 77,
}


def compute_nodata_mask(values, tile_size=1000):
    return ~read_in_tiles(create_array_image("the MS", values), tile_size)[1]


def add_bright_spot(amplitude, sigma, saturation):
    """Return the MS with a Gaussian spot added, clipped at `saturation`."""
    spot = amplitude * np.exp(-((ROWS - 80) ** 2 + (COLUMNS - 60) ** 2) / 2 / sigma**2)
    return np.minimum(MS + spot, saturation).astype("uint16")


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    ("dtype", "scale", "fill"),
    [
        ("int16", 1, -9999),
        ("int16", 1, -32768),
        ("uint16", 1, 65535),
        ("float32", 1 / 4000, -9999),
        ("float32", 1 / 4000, -1),
        ("float32", 1 / 4000, 9999),
    ],
)
def test_read_masks_common_fill_with_one_warning(region, dtype, scale, fill):
    with pytest.warns(SiupanWarning, match="count as missing") as captured_warnings:
        nodata_mask = compute_nodata_mask(
            np.where(REGIONS[region], fill, MS * scale).astype(dtype), tile_size=50
        )
    assert np.array_equal(nodata_mask, REGIONS[region])
    assert len(captured_warnings) == 1


@pytest.mark.parametrize(
    ("scale", "fill"), [(1, 0), (1, 12345), (1, -1), (20, 65535), (1 / 7, 255)]
)
def test_read_masks_collar_of_any_extreme_value(scale, fill):
    values = np.where(REGIONS["collar"], fill, (MS * scale).clip(max=max(fill, 255 / scale**2)))
    with pytest.warns(SiupanWarning, match=str(fill)):
        assert np.array_equal(compute_nodata_mask(values.astype("int32")), REGIONS["collar"])


def test_read_masks_resampled_fill_boundary():
    blended = ndimage.uniform_filter(np.where(REGIONS["collar"], -9999, MS / 4000), (1, 3, 3))
    with pytest.warns(SiupanWarning):
        assert np.array_equal(compute_nodata_mask(blended), (blended < 0).any(0))


@pytest.mark.parametrize(
    ("region", "value", "message"),
    [("pixel", 40_000, "hot"), ("column", 0, "dead"), ("column", 16383, "dead")],
)
def test_read_masks_defect_in_one_band(region, value, message):
    values = MS.copy()
    values[2, REGIONS[region]] = value
    with pytest.warns(SiupanWarning, match=message):
        assert np.array_equal(compute_nodata_mask(values), REGIONS[region])


@pytest.mark.parametrize("tile_size", [33, 1000])
def test_read_inpaints_thin_defects_but_read_stored_does_not(tile_size):
    values = MS.copy()
    values[2, REGIONS["pixel"]], values[1, REGIONS["column"] & (ROWS < 40)] = 65535, 0
    values[3, REGIONS["patch"]] = -9999
    read_raw, box = (lambda box: Block(values[:, *box.slices], None)), Box(0, 0, *ROWS.shape)
    image = NodataImage("guides", box, read_raw, [[-9999]] * 4, zero_collar=False, inpaint=True)
    with pytest.warns(SiupanWarning, match="filled from their neighbours"):
        for tile in box.iterate_tiles(tile_size):
            inpainted, valid = image.read(tile)
            expected_valid = ~REGIONS["patch"][tile.slices]
            assert (expected_valid == (True if valid is None else valid)).all()
            assert (np.abs(inpainted / MS[:, *tile.slices] - 1)[:, expected_valid] < 0.25).all()
    stored = image.read_stored(box)
    assert np.array_equal(stored.values, values) and np.array_equal(stored.valid, values != -9999)


@pytest.mark.parametrize("saturation", [2047, 65535])
@pytest.mark.parametrize(("amplitude", "sigma"), [(3e4, 0.45), (1e5, 0.5), (1e6, 0.6), (1e6, 5)])
def test_read_keeps_glints_and_saturation(amplitude, sigma, saturation):
    assert not compute_nodata_mask(add_bright_spot(amplitude, sigma, saturation)).any()


def test_read_keeps_saturated_cloud_in_corner():
    cloud = 300 * np.exp(-(ROWS**2 + COLUMNS**2) / 90**2)
    assert not compute_nodata_mask(np.minimum(MS / 8 + cloud, 255).astype("uint8")).any()


def test_read_keeps_rare_class_codes():
    codes = np.where(ROWS > 60, 21824, 22280)
    codes[REGIONS["pixel"]], codes[REGIONS["column"]] = 55052, 0
    assert not compute_nodata_mask(np.concatenate([MS, codes[None]])).any()


def test_read_marks_nodata_per_band_in_blank_and_noisy_bands():
    noise = np.random.default_rng(0).normal(4, 4, MS.shape[1:])
    extra = np.stack([np.full_like(noise, np.nan), np.where(noise > 0, noise, np.nan)])
    image = create_array_image("the MS", np.concatenate([MS, extra]))
    values, valid = image.read(image.box)
    assert valid is None
    assert np.isfinite(values).all()
    assert np.array_equal(image.read_stored(image.box).valid[4:], np.isfinite(extra))


@settings(max_examples=20)
@given(seed=st.integers(0, 999), tile_size=st.integers(7, 90))
def test_read_mask_is_independent_of_tile_size(seed, tile_size):
    rng, values = np.random.default_rng(seed), add_bright_spot(1e6, 2, 65535).astype("int32")
    for value in (0, 0, 65535, 65535, -9999, 30_000, 30_000):
        (top, left), (rows, columns) = rng.integers(0, 160, 2), rng.choice([1, 2, 30], 2)
        values[rng.integers(4), top : top + rows, left : left + columns] = value
    with warnings.catch_warnings(action="ignore"):
        assert np.array_equal(compute_nodata_mask(values, tile_size), compute_nodata_mask(values))


@settings(max_examples=20)
@given(seed=st.integers(0, 999), density=st.floats(0, 1), rows=st.integers(1, 60))
def test_label_regions_matches_scipy(seed, density, rows):
    mask = np.random.default_rng(seed).random((rows, 45)) < density
    assert np.array_equal(label_regions(mask), ndimage.label(mask, np.ones((3, 3)))[0])


@settings(max_examples=20)
@given(seed=st.integers(0, 999), density=st.floats(0.1, 0.6), tile_size=st.integers(5, 50))
def test_collar_detector_matches_global_labeling(seed, density, tile_size):
    zeros = np.random.default_rng(seed).random((41, 50)) < density
    values = np.where(zeros, 0, MS[:2, :41, :50])
    labels = ndimage.label(np.pad(zeros, 1, constant_values=True), np.ones((3, 3)))[0]
    expected = labels[1:-1, 1:-1] != labels[0, 0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("siupan_core.image.collar.LABEL_BLOCK_SIZE", 8)
        detector = CollarDetector(lambda box: values[:, *box.slices], Box(0, 0, 41, 50), 0, [0, 1])
        for box in reversed(list(Box(0, 0, 41, 50).iterate_tiles(tile_size))):
            valid = detector.compute_valid_mask(box, values[:, *box.slices])
            assert (expected[box.slices] == (True if valid is None else valid)).all()


def test_read_skips_collar_tracing_in_blank_image():
    boxes = []

    def read_raw(box):
        boxes.append(box)
        return Block(np.zeros((1, *box.shape), np.uint16), None)

    image = NodataImage("blank", Box(0, 0, 300_000, 300_000), read_raw, [[]], zero_collar=True)
    with pytest.warns(SiupanWarning, match="collar of 0"):
        image.read(Box(0, 0, 8, 8))
    boxes.clear()
    center = Box(150_000, 150_000, 150_064, 150_064)
    assert not image.read(center).valid.any() and boxes == [center]


def test_collar_detector_reads_locally_for_interior_zeros():
    areas = []

    def read_values(box):
        areas.append(box.area)
        y, x = np.ogrid[box.slices]
        return np.where((abs(y - 9000) < 5) & (abs(x - 9000) < 5), 0, 100)[None]

    detector = CollarDetector(read_values, Box(0, 0, 26000, 26000), 0, [0])
    box = Box(8700, 8700, 9300, 9300)
    assert detector.compute_valid_mask(box, read_values(box)).all()
    assert sum(areas) < 1_500_000


def set_pixels(values, index, value):
    values = values.copy()
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("index", "value"), [(np.s_[:, 50:53, 50:53], 65535), (np.s_[2, 50:53, 50:53], -50_000)]
)
def test_read_masks_small_patch_of_impossible_values(index, value):
    values = set_pixels(MS, index, value)
    with pytest.warns(SiupanWarning, match="count as missing"):
        assert np.array_equal(compute_nodata_mask(values), (values == value).any(0))


def test_read_masks_blended_boundary_of_positive_fill():
    blended = ndimage.uniform_filter(np.where(REGIONS["collar"], 9999, MS / 4000), (1, 3, 3))
    with pytest.warns(SiupanWarning):
        assert np.array_equal(compute_nodata_mask(blended), (blended > 1).any(0))


PLAUSIBLE_IMAGES = {
    "white roof in a dark image": set_pixels(
        (MS / 60).astype("uint8"), np.s_[:, 50:53, 50:53], 255
    ),
    "signed values": set_pixels(MS // 8 - 120, np.s_[:, 50, 50], -99),
    "boat on flat water": set_pixels(
        set_pixels(MS, np.s_[:, 49:52, 49:52], 150), np.s_[:, 50, 50], 2200
    ),
    "bright pixel among few levels": set_pixels(MS // 200 + 1, np.s_[:, 50, 50], 250),
    "flat gray corner": set_pixels(MS, np.s_[:, :40, :40], 700),
}


@pytest.mark.parametrize("name", PLAUSIBLE_IMAGES)
def test_read_keeps_plausible_values(name):
    assert not compute_nodata_mask(PLAUSIBLE_IMAGES[name]).any()


def test_read_keeps_white_roof_inside_white_collar():
    values = np.where(REGIONS["collar"], 255, MS / 12).astype("uint8")
    values[:, 100:103, 100:103] = 255
    with pytest.warns(SiupanWarning, match="collar of 255"):
        assert np.array_equal(compute_nodata_mask(values), REGIONS["collar"])


def test_read_masks_defect_on_island_between_sample_windows():
    values = np.full((1, 800, 800), np.nan)
    values[:, 135:263, 135:263] = set_pixels(MS[:1, :128, :128], np.s_[:, 50, 50], -9999)
    image = create_array_image("the MS", values)
    with pytest.warns(SiupanWarning, match="-9999"):
        assert np.count_nonzero(~image.read(Box(135, 135, 263, 263)).valid) == 1


def test_kinds_classify_bands_by_their_nodata():
    noise = np.random.default_rng(0).normal(0, 10, MS.shape[1:])
    dark, partial = MS[0] / 4 - 50 + noise, np.where(COLUMNS < 50, MS[0], 0)
    bands = np.stack([MS[1], dark, noise + 10, partial])
    bands[bands <= 0] = np.nan
    kinds = [kind.name for kind in create_array_image("the MS", bands).kinds]
    assert kinds == ["SPECTRAL", "DARK", "EMPTY", "EMPTY"]
    all_dark = create_array_image("the MS", np.stack([bands[1], bands[1].T]))
    assert [kind.name for kind in all_dark.kinds] == ["SPECTRAL"] * 2
