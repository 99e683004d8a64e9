"""Values that fusion must not invent: crosstalk from hot spots, rings, negatives, mean shifts."""

import numpy as np
import pytest
from scenes import compute_relative_rmse, make_reference_image, make_scene, simulate_ms
from scipy import ndimage

from siupan_core import FuseOptions, fuse_arrays
from siupan_core.fusion import outliers


@pytest.fixture(scope="module")
def scene():
    return make_scene(256, shift=(0, 0))


def test_fuse_arrays_keeps_hot_spot_in_its_band(scene):
    ms = scene.ms.copy()
    ms[3, 31:33, 31:33] += 100 * np.diff(ms[3]).std()
    window = np.s_[:3, 112:144, 112:144]
    errors = [
        compute_relative_rmse(fuse_arrays(scene.pan, image)[0][window], scene.reference[window])
        for image in (scene.ms, ms)
    ]
    assert errors[1] < 1.3 * errors[0]


def test_fuse_arrays_ignores_interpolated_band_at_hot_spot(scene):
    ms = scene.ms.copy()
    ms[3, 31:33, 31:33] += 100 * np.diff(ms[3]).std()
    noise = np.random.default_rng(0).normal(1000, 100, ms[:1].shape)
    expected, actual = (
        fuse_arrays(scene.pan, image)[0][:3, 112:144, 112:144]
        for image in (ms, np.concatenate([ms, noise]))
    )
    assert compute_relative_rmse(actual, expected) < 0.02


def test_fuse_arrays_keeps_ms_glint_compact(scene):
    ms, amplitude = scene.ms.copy(), 6 * np.diff(scene.ms).std()
    ms[:, 31:33, 31:33] += amplitude
    (clean, _), (fused, result) = (fuse_arrays(scene.pan, image) for image in (scene.ms, ms))
    change = (fused - clean).mean(0) / amplitude
    assert change[127:129, 127:129].min() > 0.9
    assert change.min() > -0.1
    assert result.trusted


@pytest.mark.parametrize("method", ["siupan", "gsa"])
def test_fuse_arrays_is_negative_only_near_negative_ms(scene, method):
    ms = np.maximum(scene.ms - np.median(scene.ms, (1, 2), keepdims=True), 1)
    ms[0, :6, :6] = -20
    fused = fuse_arrays(scene.pan, ms, options=FuseOptions(method=method))[0]
    assert fused[1:].min() >= 0
    assert fused[0, 64:].min() >= 0
    assert fused[0, :16, :16].mean() < 0


def test_gsa_preserves_local_means_under_pan_gradient(scene):
    pan = scene.pan + np.linspace(-0.2, 0.2, 256) * scene.pan.mean()
    fused = fuse_arrays(pan, scene.ms, options=FuseOptions(method="gsa"))[0]
    actual, expected = (ndimage.uniform_filter(x, (0, 64, 64)) for x in (fused, scene.reference))
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_fuse_arrays_sharpens_vivid_roof_that_pan_shows(monkeypatch):
    reference = 300 + 0.05 * make_reference_image(256, 256)  # fields with little contrast
    reference[:, 124:132, 122:134] += np.array([100, 150, 900, 700])[:, None, None]
    ms = np.stack([simulate_ms(band, (0, 0)) for band in reference])

    def measure_error():
        error = fuse_arrays(reference.mean(0), ms)[0] - reference
        return np.abs(error[:, 116:140, 114:142]).mean()

    error = measure_error()
    monkeypatch.setattr(outliers, "MAX_PAN_CONTRAST", np.inf)  # the roof becomes a hot spot
    assert error < 0.9 * measure_error()
