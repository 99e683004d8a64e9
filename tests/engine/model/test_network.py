"""The layers of the networks, and their contribution to a fusion with the bundled weights."""

import numpy as np
import pytest
import torch
from scenes import compute_relative_rmse, make_scene
from scipy.special import softmax
from scipy.stats import spearmanr
from torch.nn import functional as F

from siupan_core import FuseOptions, fuse_arrays
from siupan_core.model.basis import estimate_basis
from siupan_core.model.cells import pool_cells, to_cells, to_pixels
from siupan_core.model.conditioning import compute_conditioning, prepare_network_input
from siupan_core.model.diffusion import get_tiled_noise
from siupan_core.model.msdi import ConvEmbedding, LinearCrossAttention, attend_mutually
from siupan_core.model.reconstruction import run_network
from siupan_core.model.tem import translate_images
from siupan_core.model.unet import FusionConfig
from siupan_core.model.weights import SIUPan, get_bundled_weights_path, load_weights
from siupan_core.sensor.geometry import WindowGeometry
from siupan_core.sensor.resampler import create_resampler


@pytest.fixture
def model():
    return load_weights(get_bundled_weights_path())


@pytest.fixture(scope="module")
def shifted_scene():
    return make_scene(256, shift=(2.2, -1.4))


def fuse_scene(scene, **options):
    return fuse_arrays(scene.pan, scene.ms, options=FuseOptions(**options))[0]


def make_network_input(scene, device="cpu"):
    """Return the network input for a registered `scene` with an MTF gain of 0.3."""
    pan, ms = (torch.tensor(image, dtype=torch.float32)[None] for image in scene[:2])
    corner, blur = torch.zeros(1, 1, 2), torch.full((1, 1, 2), 0.494)
    resampler = create_resampler(pan.shape[2:], scene.ratio, corner, blur)
    basis = estimate_basis(resampler.degrade(pan), ms, ms[:, :1].isfinite()).to(device)
    return prepare_network_input(pan.to(device), ms.to(device), WindowGeometry(resampler), basis)


@torch.no_grad()
def run_model(model, scene, **options):
    """Return the network's output, without registration or confidence blending."""
    device = next(model.parameters()).device
    cell_shape = [size // 4 for size in scene.pan.shape[1:]]
    noise = get_tiled_noise(0, model.fusion.state_channels, (0, 0), cell_shape, device)
    return run_network(model.fusion, make_network_input(scene, device), noise, 2, **options)


def test_to_cells_matches_pixel_unshuffle():
    image = torch.rand(2, 3, 8, 12)
    assert to_cells(image).equal(F.pixel_unshuffle(image, 4))
    assert to_cells(image, 2).equal(F.pixel_unshuffle(image, 2))
    assert to_pixels(to_cells(image)).equal(image)


@torch.no_grad()
def test_cross_attention_matches_quadratic_form():
    attentions, streams = [LinearCrossAttention(6) for _ in range(2)], torch.randn(2, 1, 10, 6)
    outputs, inputs = attend_mutually(streams.clone().unbind(), attentions), streams[:, 0].numpy()
    for attention, output, x, y in zip(attentions, outputs, inputs, inputs[::-1], strict=True):
        q = softmax(x @ attention.query.numpy().T, axis=1)
        k = softmax(y @ attention.key.numpy().T, axis=0)
        expected = x + (q @ k.T) @ (y @ attention.value.weight.numpy().T)
        assert output[0].numpy() == pytest.approx(expected, abs=1e-5)


@torch.no_grad()
def test_conv_embedding_folds_batch_norm_exactly():
    layer, image = ConvEmbedding(3, 5), 3 * torch.rand(4, 3, 8, 8)
    layer(image)  # updates the running statistics
    layer.eval().norm.bias += 0.3
    torch.testing.assert_close(layer(image), F.leaky_relu(layer.norm(layer.conv(image)), 0.1))


def test_translate_images_moves_right_and_down():
    image = torch.zeros(1, 1, 6, 8)
    image[..., 2, 3] = 1
    shifted = translate_images(image, torch.tensor([[1.25, 2.0]]))[0, 0]
    assert shifted[4, 4:6].tolist() == pytest.approx([0.75, 0.25], abs=1e-5)


@pytest.mark.parametrize("ablated", [".value.", "levels.1."], ids=["attention", "coarse level"])
def test_msdi_ablation_raises_error_by_10_percent(model, ablated):
    scene = make_scene(256)
    baseline = compute_relative_rmse(run_model(model, scene).bands[0].numpy(), scene.reference)
    for name, parameter in model.fusion.msdi.named_parameters():
        if ablated in name:
            parameter.zero_()
    error = compute_relative_rmse(run_model(model, scene).bands[0].numpy(), scene.reference)
    assert error > 1.1 * baseline


@torch.no_grad()
def test_prediction_head_commutes_with_pooling(model):
    conditioning = compute_conditioning(make_network_input(make_scene(64)))
    features = torch.randn(1, model.fusion.config.fine_width, 16, 16)
    full, pooled = (model.fusion.readout(features, conditioning, size) for size in (4, 2))
    torch.testing.assert_close(pooled, pool_cells(full, 2), rtol=1e-4, atol=1e-4)
    assert to_cells(2 * F.avg_pool2d(to_pixels(full), 2), 2).allclose(pooled, atol=1e-4)


def test_run_network_agrees_with_and_without_autograd(model):
    inputs = make_network_input(make_scene(288))  # more than MATMUL_CHUNK_CELLS
    noise = torch.randn(1, model.fusion.state_channels, 72, 72)
    with torch.inference_mode():
        expected = run_network(model.fusion, inputs, noise, 2).bands
    fused = run_network(model.requires_grad_().fusion, inputs, noise, 2).bands
    assert fused.requires_grad
    torch.testing.assert_close(fused.detach(), expected, rtol=0, atol=0.01)


def test_run_network_adds_no_grid_pattern_to_flat_area(model):
    scene = make_scene(256)
    scene.pan[:, 64:192, 64:192], scene.ms[:, 16:48, 16:48] = 300, 300
    flat = run_model(model, scene).bands[0, :, 112:144, 112:144]
    assert (flat - flat.mean((1, 2), True)).abs().max() < 0.3


def test_run_network_preserves_brightness_when_bands_predict_pan(model):
    scene = make_scene(256)
    weights = make_network_input(scene).basis.analysis[0, 0].numpy()
    fused = run_model(model, scene).bands[0].numpy()
    brightness_error = np.tensordot(weights, fused - scene.reference, 1)[16:-16, 16:-16]
    assert brightness_error.std() < 0.02 * np.tensordot(weights, scene.reference, 1).std()


def test_run_network_keeps_shadows_positive_at_high_contrast(model):
    scene = make_scene(256)
    scene = scene._replace(pan=(scene.pan / 600) ** 4, ms=(scene.ms / 600) ** 4)
    fused = run_model(model, scene).bands[0].numpy()
    assert (fused.min((1, 2)) > 0.49 * scene.ms.min((1, 2))).all()


def test_error_head_predicts_location_and_magnitude_of_error(model):
    scene = make_scene(256)
    fused, _, predicted = run_model(model, scene, with_error=True)
    squared_error = (fused - torch.tensor(scene.reference)).square().mean(1)
    actual = F.avg_pool2d(squared_error, 4).sqrt().ravel()
    predicted = predicted.square().mean(1).sqrt().ravel()
    assert spearmanr(predicted, actual).statistic > 0.5
    assert 0.5 < (predicted / actual).median() < 2


@pytest.mark.parametrize(("ratio", "band_count"), [(2, 6), (3, 3), (4, 4), (4, 8), (8, 4)])
def test_bundled_weights_beat_gsa(ratio, band_count):
    scene = make_scene(64 * ratio, band_count, ratio, (0.7, -0.4))
    error = compute_relative_rmse(fuse_scene(scene), scene.reference)
    assert error < 0.85 * compute_relative_rmse(fuse_scene(scene, method="gsa"), scene.reference)


def test_fuse_is_stable_over_ddim_step_count(shifted_scene):
    # More steps need not lower the RMSE: training applies the same loss to the last prediction of
    # every unrolled step count, so one step already estimates the conditional mean.
    fusions = [fuse_scene(shifted_scene, steps=steps) for steps in (1, 2, 4, 50)]
    errors = [compute_relative_rmse(fused, shifted_scene.reference) for fused in fusions]
    assert compute_relative_rmse(fusions[0], fusions[1]) > 0.01 * errors[1]
    assert max(errors) < 1.01 * min(errors)


def test_fuse_is_invariant_to_band_order_units_and_pan_polarity(shifted_scene):
    order, scale = [2, 0, 3, 1], np.array([1e-4, 1, 30, 2])[:, None, None]
    fused, _ = fuse_arrays(5000 - 2 * shifted_scene.pan, (shifted_scene.ms[order] - 700) * scale)
    assert compute_relative_rmse(fused / scale + 700, fuse_scene(shifted_scene)[order]) < 1e-3


def test_fuse_in_float16_approximates_float32(shifted_scene):
    full, half = (fuse_scene(shifted_scene, precision=name) for name in ("float32", "float16"))
    assert 0 < compute_relative_rmse(half, full) < 1e-3


def test_run_network_keeps_tensors_on_model_device():
    meta = torch.device("meta")
    model = SIUPan(FusionConfig()).eval().to(meta)
    fused, _, error = run_model(model, make_scene(128), with_error=True)
    assert (fused.device, fused.shape) == (meta, (1, 4, 128, 128))
    assert (error.device, error.shape) == (meta, (1, 4, 32, 32))
