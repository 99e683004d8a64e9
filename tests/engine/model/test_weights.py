"""The weights file: round trip, migration from format 1, and corrupt files."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recipe.__main__ import START_PATH as FORMAT_2_PATH
from safetensors.torch import load_file, save
from scenes import compute_relative_rmse, make_scene
from scipy import ndimage

from siupan_core import FuseOptions, SiupanError, fuse_arrays
from siupan_core.model.weights import get_bundled_weights_path, load_weights, serialize_weights

BUNDLED_PATH = get_bundled_weights_path()
FORMAT_1_PATH = Path(__file__).with_name("data") / "format-1.safetensors"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 99) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
FIELDS = st.sampled_from(["fine_width", "coarse_width", "middle_blocks", "state_side", "other"])
HEADERS = JSON_VALUES | st.fixed_dictionaries(
    {
        "format": st.integers(1, 3) | JSON_VALUES,
        "config": JSON_VALUES | st.dictionaries(FIELDS, JSON_VALUES),
    }
)


def write_weights(path, header, tensors=None):
    path.write_bytes(save(tensors or {"x": torch.zeros(1)}, {"siupan": json.dumps(header)}))
    return path


def test_serialize_weights_round_trips(tmp_path):
    path = tmp_path / "copy.safetensors"
    path.write_bytes(expected := serialize_weights(load_weights(BUNDLED_PATH)))
    assert serialize_weights(load_weights(path)) == expected


def test_bundled_weights_are_under_15_megabytes():
    assert BUNDLED_PATH.stat().st_size < 15_000_000


def test_load_weights_preserves_every_format_1_value():
    stored, migrated = load_file(FORMAT_1_PATH), load_weights(FORMAT_1_PATH).state_dict()
    values = np.concatenate([tensor.float().numpy().ravel() for tensor in migrated.values()])
    assert all(np.isin(tensor.float().numpy(), values).all() for tensor in stored.values())


def test_format_1_weights_beat_gsa_and_attenuate_ms_noise():
    (pan, ms, reference, _), options = make_scene(256), FuseOptions(weights=FORMAT_1_PATH)
    fused, _ = fuse_arrays(pan, ms, options=options)
    gsa, _ = fuse_arrays(pan, ms, options=FuseOptions(method="gsa"))
    assert compute_relative_rmse(fused, reference) < 0.8 * compute_relative_rmse(gsa, reference)

    sigma = 0.3 * (ms - ndimage.gaussian_filter(ms, (0, 1, 1))).std()
    noise = np.random.default_rng(0).normal(0, sigma, ms.shape)
    noisy, _ = fuse_arrays(pan, ms + noise, options=options)
    # Deconvolution without attenuation would more than double the noise.
    assert (noisy - fused).std() < 1.7 * sigma


def test_load_weights_rejects_newer_format(tmp_path):
    with pytest.raises(SiupanError, match="format 4, from a newer SIUPan"):
        load_weights(write_weights(tmp_path / "newer.safetensors", {"format": 4}))


@settings(max_examples=60)
@given(HEADERS)
def test_load_weights_rejects_any_header_without_tensors(tmp_path_factory, header):
    path = write_weights(tmp_path_factory.getbasetemp() / "fuzzed.safetensors", header)
    with pytest.raises(SiupanError, match=r"fuzzed\.safetensors"):
        load_weights(path)


def test_load_weights_names_missing_config_field(tmp_path):
    config = asdict(load_weights(BUNDLED_PATH).fusion.config)
    del config["least_doubt"]
    header = {"format": 3, "config": config}
    path = write_weights(tmp_path / "partial.safetensors", header, load_file(BUNDLED_PATH))
    with pytest.raises(SiupanError, match=r"damaged.*missing configuration fields.*least_doubt"):
        load_weights(path)


def test_load_weights_opens_format_2_without_motion_head():
    model = load_weights(FORMAT_2_PATH)
    assert model.motion is None
    torch.testing.assert_close(dict(model.state_dict()), load_file(FORMAT_2_PATH), rtol=0, atol=0)
