"""The registration file: both formats, pair identification, and corrupt content."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene

from siupan_core import PairOptions, SiupanError
from siupan_core.image.arrays import create_array_pair
from siupan_core.image.box import Box
from siupan_core.registration.register import build_shift_result, register_scene
from siupan_core.registration.serialization import load_registration, serialize_registration
from siupan_core.runtime.progress import ignore_progress

# Written by releases 0.1.0 and 0.2.0 for `make_misregistered_images()`.
FORMAT_1_PATH = Path(__file__).with_name("data") / "format-1.json"
FORMAT_2_PATH = FORMAT_1_PATH.with_name("format-2.json")


def make_misregistered_images(seed=0):
    def compute_field(x, y):
        return 2 * np.sin(y / 70), 1.5 * np.cos(x / 80)

    shifts = [(1.5, 0), (0, -1), (-1.5, 0), (0, 1)]
    return make_scene(256, shift=(-7, 5), seed=seed, band_shifts=shifts, field=compute_field)[:2]


@pytest.fixture(scope="module")
def pair():
    return create_array_pair(*make_misregistered_images())


@pytest.fixture(scope="module")
def text_by_version(pair):
    registration = register_scene(pair, PairOptions(), ignore_progress)
    return {1: FORMAT_1_PATH.read_text(), 2: serialize_registration(registration, pair)}


@pytest.fixture(scope="module")
def load_content(tmp_path_factory):
    def write_and_load(content, pair):
        path = tmp_path_factory.getbasetemp() / "registration.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return load_registration(path, pair)

    return write_and_load


def test_load_registration_reads_format_1(pair):
    stored, loaded = json.loads(FORMAT_1_PATH.read_text()), load_registration(FORMAT_1_PATH, pair)
    geometry = loaded.geometry
    assert (list(geometry.shift), list(geometry.blur)) == (stored["shift"], stored["blur"])
    assert np.array_equal(geometry.band_shifts, stored["band_shifts"])
    assert np.allclose(geometry.field.shifts, stored["field"]["shifts"])
    assert (loaded.uncertainty, loaded.intensity_model) == (stored["uncertainty"], None)


def test_load_registration_reads_format_2(pair):
    stored, loaded = json.loads(FORMAT_2_PATH.read_text()), load_registration(FORMAT_2_PATH, pair)
    geometry = loaded.geometry
    assert (list(geometry.shift), list(geometry.blur)) == (stored["shift"], stored["blur"])
    assert np.array_equal(geometry.band_shifts, stored["band_shifts"])
    assert build_shift_result(loaded, 4).local_range == pytest.approx(3.865, abs=0.01)


def test_register_scene_refines_coarse_field_of_format_1(pair, text_by_version, tmp_path):
    content, path = json.loads(text_by_version[1]), tmp_path / "coarse.json"
    expected = np.array(content["field"]["shifts"])
    coarse = expected.reshape(2, 2, 4, 2, 4).mean((2, 4))
    content["field"] = {"spacing": 32, "shifts": coarse.tolist()}
    path.write_text(json.dumps(content | {"correlation": 0.8}))
    field = register_scene(pair, PairOptions(registration=path), ignore_progress).geometry.field
    assert np.abs(field.shifts.numpy() - expected).mean() < 0.25


@pytest.mark.parametrize("version", [1, 2])
def test_load_registration_rejects_other_scene(text_by_version, load_content, version):
    other_pair = create_array_pair(*make_scene(256, shift=(2, 1), seed=1)[:2])
    with pytest.raises(SiupanError, match="belongs to another pair"):
        load_content(text_by_version[version], other_pair)


@pytest.mark.parametrize("change", ["other content", "bands reversed", "shifted by a pixel"])
def test_load_registration_rejects_changed_pixels(text_by_version, load_content, change):
    pan, ms = make_misregistered_images(seed=int(change == "other content"))
    ms = {"bands reversed": ms[::-1], "shifted by a pixel": np.roll(ms, 1, 2)}.get(change, ms)
    with pytest.raises(SiupanError, match="belongs to another pair"):
        load_content(text_by_version[2], create_array_pair(pan, ms))


def test_load_registration_accepts_other_units_and_nodata(text_by_version, load_content):
    pan, ms = make_misregistered_images()
    pan[:, :100] = np.nan
    rescaled_pair = create_array_pair(pan, ms.round() / 10_000 - 0.1)
    assert load_content(text_by_version[2], rescaled_pair).confident


@pytest.mark.parametrize(
    ("version", "key", "value", "cause"),
    [
        (1, "spacing", 10**30, "spacing must have .* from 8 to 72"),
        (1, "spacing", 0, "spacing must have .* from 8 to 72"),
        (2, "box", [0, 0, 8 * 10**6, 8 * 10**6], "box must be within the MS"),
        (2, "affine", [[-4, 0, 0], [0, -4, 0]], "affine has a slope above 0.8"),
        (2, "shifts", "AAAA", "decompressing"),
    ],
)
def test_load_registration_rejects_invalid_field(
    pair, text_by_version, load_content, version, key, value, cause
):
    content = json.loads(text_by_version[version])
    content["field"][key] = value
    with pytest.raises(SiupanError, match=f"damaged.*{cause}"):
        load_content(content, pair)


JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
JSON_VALUES = st.recursive(JSON_SCALARS, lambda items: st.lists(items, max_size=4), max_leaves=5)


@settings(max_examples=150)
@given(st.sampled_from([1, 2, 2, 2]), st.data())
def test_load_registration_raises_or_returns_bounded_geometry(
    pair, text_by_version, load_content, version, data
):
    content = parent = json.loads(text_by_version[version])
    while True:
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        key = data.draw(st.sampled_from(keys))
        if not isinstance(parent[key], dict | list) or data.draw(st.integers(0, 3)) == 0:
            break
        parent = parent[key]
    parent[key] = data.draw(JSON_VALUES)
    with suppress(SiupanError):
        ms_box, window = load_content(content, pair).geometry.locate_window(Box(0, 0, 64, 64))
        assert ms_box.area < 200**2
        assert window.offsets is None or window.offsets.isfinite().all()
