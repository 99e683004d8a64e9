"""The recipe for the bundled weights: simulated sensors, the archive and the command."""

import pytest
import torch
from click.testing import CliRunner
from recipe.__main__ import main
from recipe.archive import Scene, read_archive, serialize_archive
from recipe.fusion_stage import NETWORKS
from recipe.pool import pack_batch, repeat_bands, unpack_samples
from recipe.sensors import simulate_sensors
from scenes import compute_relative_rmse, make_scene, read_raster, write_scene_pair

from siupan_core import FuseOptions, fuse
from siupan_core.image.arrays import create_array_pair
from siupan_core.model.basis import MIN_COMPONENT_SCALES
from siupan_core.model.reconstruction import run_network
from siupan_core.model.weights import get_bundled_weights_path, load_weights
from siupan_core.runtime.thread_pool import limit_torch_threads
from siupan_core.training import degradations, validation
from siupan_core.training.datasets import PatchSampler, SourceImage, extract_training_windows
from siupan_core.training.objectives import sample_noise


@pytest.fixture(autouse=True)
def single_thread():
    with limit_torch_threads(1):
        yield


@pytest.fixture(scope="module")
def scene():
    return make_scene((256, 480), ratio=2, shift=(1.2, -0.6))


def test_simulate_sensors_adds_artifacts_of_realistic_variance(scene, monkeypatch):
    bands = torch.tensor(scene.reference, dtype=torch.float32)
    sampler = PatchSampler([SourceImage(bands, bands[0] > 0)], [1.0], 96, torch.device("cpu"))

    def measure_residual_variance(artifact_probability):
        monkeypatch.setattr(degradations, "ARTIFACT_PROBABILITY", artifact_probability)
        torch.manual_seed(0)
        scales = simulate_sensors(sampler, 16, 4, 4).basis.scales
        return scales[:, 0].median() ** 2 - MIN_COMPONENT_SCALES[0] ** 2

    assert measure_residual_variance(0) < 0.01
    assert 0.02 < measure_residual_variance(1) < 0.15


def test_archive_quantization_error_is_small_relative_to_detail(scene, tmp_path):
    tem, path = load_weights(get_bundled_weights_path()).tem, tmp_path / "imagery.pt"
    source, native = next(extract_training_windows(create_array_pair(scene.pan, scene.ms), tem))
    path.write_bytes(serialize_archive([Scene("one", "coarse", source, native)]))
    (decoded,) = read_archive(path)
    assert decoded.source.valid.equal(source.valid)
    for actual, expected in (
        (decoded.source.layers, source.layers * source.valid),
        (decoded.native.ms, native.ms),
    ):
        assert (actual - expected).std() < 0.07 * expected.diff().abs().mean()


@pytest.mark.parametrize(("ratio", "band_count"), [(2, 3), (4, 4), (2.5, 6)])
def test_pack_batch_preserves_fusion(scene, ratio, band_count):
    bands = torch.tensor(scene.reference, dtype=torch.float32)
    sampler = PatchSampler([SourceImage(bands, bands[0] > 0)], [1.0], 96, torch.device("cpu"))
    torch.manual_seed(0)
    batch = simulate_sensors(sampler, 1, ratio, band_count)
    network = load_weights(get_bundled_weights_path()).fusion
    noise = sample_noise(network, batch.pan)
    expected = run_network(network, batch.to_network_input(), noise, 2).bands
    inputs, conditioning = unpack_samples(pack_batch(batch, 8))
    actual = run_network(network, inputs, noise, 2, conditioning=conditioning).bands
    interior = ..., slice(40, -40), slice(40, -40)  # mirroring changes the border
    torch.testing.assert_close(
        actual[interior], repeat_bands(expected, 8)[interior], atol=1e-3, rtol=0
    )


def test_recipe_writes_usable_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_BATCH_COUNT", 1)
    monkeypatch.setitem(NETWORKS, "small", NETWORKS["small"]._replace(steps_per_round=3))
    write_scene_pair(tmp_path / "data" / "training", make_scene(560))
    validation_scene = make_scene(320, ratio=2)
    pan, ms = write_scene_pair(tmp_path / "data" / "landsat8-navarre", validation_scene)
    weights, counts = tmp_path / "trained.safetensors", ["--round-count", 1, "--batch-size", 2]
    counts += ["--sensor-count", 1, "--pool-size", 1, "--generated-count", 2, "--device", "cpu"]
    for command in (
        ["archive", tmp_path / "data"],
        ["fusion", "small", "--start-fraction", 0.5, *counts],
        ["motion", tmp_path / "small.safetensors", "-o", weights, *counts],
    ):
        arguments = map(str, ["--run-directory", tmp_path, *command])
        assert CliRunner().invoke(main, list(arguments), catch_exceptions=False).exit_code == 0
    assert load_weights(weights).motion.head.weight.any()  # it is initialized to zero
    fuse(pan, ms, tmp_path / "fused.tif", FuseOptions(weights=weights))
    fused = read_raster(tmp_path / "fused.tif")
    assert compute_relative_rmse(fused, validation_scene.reference) < 0.08


def test_recipe_refuses_to_average_different_architectures(tmp_path):
    arguments = ["--run-directory", str(tmp_path), "fusion", "large", "--start-fraction", "0.5"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and "the start's architecture" in result.output
