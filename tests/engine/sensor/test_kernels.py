"""Filter matrices and the resampler, compared with independently computed values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene

from siupan_core.sensor import kernels
from siupan_core.sensor.resampler import create_resampler


def test_build_lagrange_matrix_matches_published_23_tap_filter():
    # Aiazzi et al. (2002) list half of each odd tap.
    published = [0.305334091185, -0.072698593239, 0.021809577942, -0.005192756653]
    published += [0.000807762146, -0.000060081482]
    row = kernels.build_lagrange_matrix(torch.tensor([9.5]), 20).to_dense()[0]
    assert row[10:16] == pytest.approx(2 * np.array(published), abs=1e-6)
    assert row[4:10].flip(0) == pytest.approx(row[10:16], abs=1e-7)


@settings(max_examples=25)
@given(st.floats(6, 13))
def test_build_lagrange_matrix_reproduces_polynomial_of_degree_11(position):
    polynomial = np.polynomial.Chebyshev(np.ones(12), domain=[0, 19])
    row = kernels.build_lagrange_matrix(
        torch.tensor([position], dtype=torch.float64), 20
    ).to_dense()[0]
    assert row.numpy() @ polynomial(np.arange(20)) == pytest.approx(polynomial(position), abs=1e-5)


@settings(max_examples=60)
@given(
    rows=st.integers(5, 600),  # a run of blocks needs over 480 inputs at the smallest scale
    columns=st.integers(5, 600),
    scale=st.floats(0.2, 4) | st.sampled_from([0.25, 1, 4]),
    offset=st.floats(-150, 150),
    batch_shape=st.sampled_from([(), (1, 1), (2, 1), (1, 3)]),
    requires_grad=st.booleans(),
)
def test_apply_separable_equals_dense_product(
    rows, columns, scale, offset, batch_shape, requires_grad
):
    offsets = offset + 1.7 * torch.arange(math.prod(batch_shape)).view(*batch_shape, 1)
    image = torch.rand(2, 3, rows, columns, generator=torch.Generator().manual_seed(0))
    vertical, horizontal = (
        kernels.build_gaussian_matrix(torch.arange(int(size * scale)) / scale + offsets, 1.3, size)
        for size in (rows, columns)
    )
    matrices = map(kernels.BandedMatrix, (vertical, horizontal), 2 * [image.device], (-2, -1))
    product = kernels.apply_separable(*matrices, image.requires_grad_(requires_grad))
    torch.testing.assert_close(product, vertical.to_dense() @ image @ horizontal.to_dense().mT)


@pytest.mark.parametrize("batch_shape", [(), (2, 3)])
def test_sparse_matrix_product_equals_dense_product(batch_shape):
    interpolation = kernels.build_lagrange_matrix(torch.arange(-9, 90) / 4, 20)
    sigma = 0.3 + 0.05 * torch.arange(math.prod(batch_shape)).view(batch_shape)
    deconvolution = kernels.build_deconvolution_matrix(sigma, 20)
    expected = interpolation.to_dense() @ deconvolution.to_dense()
    torch.testing.assert_close((interpolation @ deconvolution).to_dense(), expected)


def test_cache_filter_supports_autograd_after_inference_mode():
    built_sizes = []

    @kernels.cache_filter
    def get_scaling_filter(size, factor):
        built_sizes.append(size)
        return kernels.SparseMatrix(
            torch.full((size, 1), factor), torch.arange(size)[:, None], size
        )

    image = torch.ones(1, 1, 3, 5, requires_grad=True)
    with torch.inference_mode():
        kernels.apply_filter(get_scaling_filter, image, 2.0)
    kernels.apply_filter(get_scaling_filter, image, 2.0).sum().backward()
    assert built_sizes == [3, 5]
    assert image.grad.unique().tolist() == [4]


@pytest.mark.parametrize("gain", [0.1, 0.3, 0.6])
def test_degrade_applies_mtf_gain_at_nyquist(gain):
    wave = torch.cos(torch.pi * (torch.arange(128) - 1.5) / 4).expand(1, 1, 128, 128)
    blur = torch.full((1, 1, 2), kernels.mtf_gain_to_sigma(gain))
    degraded = create_resampler((128, 128), 4, torch.zeros(1, 1, 2), blur).degrade(wave)
    assert degraded[0, 0, 16, 16:18].tolist() == pytest.approx([gain, -gain], abs=1e-3)


def test_upsample_deconvolved_reduces_ms_residual():
    ms = torch.tensor(make_scene(192).ms, dtype=torch.float32)[None]
    resampler = create_resampler((192, 192), 4, torch.zeros(1, 1, 2), torch.full((1, 1, 2), 0.494))
    deconvolved_error = (resampler.degrade(resampler.upsample_deconvolved(ms)) - ms).std()
    interpolated_error = (resampler.degrade(resampler.upsample(ms)) - ms).std()
    assert deconvolved_error < 0.3 * interpolated_error
