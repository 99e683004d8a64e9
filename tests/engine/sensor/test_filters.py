"""Masked filters, morphology and regression, compared with SciPy and with analytic values."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from siupan_core.sensor import filters
from siupan_core.sensor.regression import compute_moments, regress_pan_on_bands


def make_random_image(*shape, seed=0):
    return torch.rand(1, *shape, generator=torch.Generator().manual_seed(seed))


def test_apply_gaussian_blur_matches_scipy():
    image, interior = make_random_image(1, 200, 130), np.s_[..., 10:-10, 10:-10]
    expected = ndimage.gaussian_filter(image.numpy(), (0, 0, 2, 2), truncate=5)
    blurred = filters.apply_gaussian_blur(image, 2.0).numpy()
    assert blurred[interior] == pytest.approx(expected[interior], abs=1e-4)


@settings(max_examples=25)
@given(st.integers(0, 1000))
def test_masked_filters_ignore_nodata_values(seed):
    image, mask_values = make_random_image(3, 30, 40, seed=seed).split([2, 1], 1)
    valid = mask_values > 0.1
    for apply in (
        partial(filters.apply_highpass, valid=valid),
        partial(filters.fill_holes, valid=valid, sigmas=(1.0, 3.0)),
        partial(filters.fill_nodata_edges, valid=valid, sigma=1.5),
    ):
        assert apply(torch.where(valid, image, 1e6)).equal(apply(image))


@settings(max_examples=25)
@given(st.integers(0, 1000), st.integers(1, 3))
def test_erode_and_dilate_mask_match_scipy(seed, radius):
    mask, size = make_random_image(1, 30, 40, seed=seed) > 0.1, (1, 1, *[2 * radius + 1] * 2)
    eroded = ndimage.minimum_filter(mask.numpy(), size, mode="constant")
    dilated = ndimage.maximum_filter(~mask.numpy(), size, mode="constant")
    assert np.array_equal(filters.erode_mask(mask, radius), eroded)
    assert np.array_equal(filters.dilate_mask(~mask, radius), dilated)


@pytest.mark.parametrize("hole", [np.s_[60:75, 90:93], np.s_[:3, :], np.s_[140:, 170:]])
def test_fill_holes_is_independent_of_distant_holes(hole):
    image, valid = make_random_image(2, 190, 200), torch.ones(1, 1, 190, 200, dtype=torch.bool)
    valid[..., *hole] = False
    more_holes = valid.clone()
    more_holes[..., 30, 0] = more_holes[..., 110, -1] = more_holes[..., -1, 30] = False
    filled, expected = (filters.fill_holes(image, mask, (1.0, 4.0)) for mask in (valid, more_holes))
    torch.testing.assert_close(filled[..., *hole], expected[..., *hole])
    assert (filled * valid).equal(image * valid)


def test_degrade_masked_normalizes_by_coverage():
    image = torch.tensor([[[[4.0, 8, 2, 999], [999, 999, 999, 999]]]])
    degraded, coverage = filters.degrade_masked(torch.nn.AvgPool2d(2), image, image < 999, 0.1)
    assert (degraded.flatten().tolist(), coverage.flatten().tolist()) == ([6, 2], [0.5, 0.25])


def test_find_glints_dilates_isolated_pixels_above_band_threshold():
    image = torch.zeros(1, 2, 30, 30)
    image[0, 0, 15:20, 15:20] = image[0, 1, 0, 5] = 10  # an area, and one pixel on the border
    image[0, 1, 8, 8] = 3  # above only the other band's threshold
    thresholds = torch.tensor([2.0, 5.0]).view(2, 1, 1)
    assert filters.find_glints(image, thresholds, None, 1).sum() == 2 * 3


def test_regress_pan_on_bands_recovers_band_weights():
    bands, weights = torch.eye(3).view(1, 3, 1, 3), torch.tensor([0.2, 0.5, 0.3])
    images = torch.cat([(bands * weights[:, None, None]).sum(1, True), bands], 1)
    moments = compute_moments(images, images, torch.ones(1))
    assert regress_pan_on_bands(moments, 0).tolist() == pytest.approx(weights.tolist(), abs=1e-5)
    # The bands are orthonormal, so a ridge of 1 halves the weights.
    assert regress_pan_on_bands(moments, 1).tolist() == pytest.approx([0.1, 0.25, 0.15], abs=1e-5)
