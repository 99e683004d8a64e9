"""Training: convergence, exact resumption, and weights that can be used for fusion."""

from dataclasses import replace

import pytest
import torch
from scenes import compute_relative_rmse, make_scene, read_raster, write_scene_pair

from siupan_core import FuseOptions, SiupanError, TrainOptions, fuse, train
from siupan_core.image.arrays import create_array_pair
from siupan_core.model.basis import mix_bands
from siupan_core.model.cells import pool_cells, to_cells
from siupan_core.model.conditioning import compute_conditioning
from siupan_core.model.unet import FusionConfig
from siupan_core.model.weights import (
    SIUPan,
    get_bundled_weights_path,
    load_weights,
    serialize_weights,
)
from siupan_core.runtime.thread_pool import limit_torch_threads
from siupan_core.training import loop, objectives, validation
from siupan_core.training.batches import sample_native_batch
from siupan_core.training.datasets import extract_training_windows
from siupan_core.training.loop import Trainer, TrainingStage
from siupan_core.training.objectives import Objective, compute_fusion_loss

CPU = torch.device("cpu")


class InterruptedRunError(Exception):
    pass


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    with limit_torch_threads(1):
        yield


@pytest.fixture(scope="module")
def scene():
    return make_scene((256, 480), ratio=2, shift=(1.2, -0.6))


@pytest.fixture(scope="module")
def windows(scene):
    tem = load_weights(get_bundled_weights_path()).tem
    return list(extract_training_windows(create_array_pair(scene.pan, scene.ms), tem))


@pytest.fixture(scope="module")
def datasets(windows):
    return validation.split_dataset(windows, CPU)


def make_untrained_model():
    torch.manual_seed(0)
    return SIUPan(FusionConfig())


def test_split_dataset_shares_no_pixels(windows):
    ((source, native),) = windows
    columns = torch.arange(1.0, source.valid.shape[1] + 1).expand_as(source.bands)
    windows = [(replace(source, bands=columns), native)]
    training_set, validation_set = validation.split_dataset(windows, CPU)

    def sample_column_numbers(dataset):
        ((sampler, _),) = dataset.sampling_weights
        patches = sampler.sample_patches(30).bands  # normalized, so the scale must be recovered
        column_step = (patches.amax((1, 2, 3)) - patches.amin((1, 2, 3))).mean() / 95
        return patches / column_step

    first_validation_column = sample_column_numbers(validation_set).min()
    assert sample_column_numbers(training_set).max() < first_validation_column
    assert training_set.native_pairs[0].valid.any(0).nonzero().max() + 1 < first_validation_column


def test_trainer_lowers_validation_ergas_by_15_percent(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "WARMUP_STEPS", 10)
    monkeypatch.setattr(validation, "VALIDATION_BATCH_COUNT", 4)
    (training_set, validation_set), model = datasets, make_untrained_model()
    initial = validation.evaluate_network(model.eval().fusion, validation_set).ergas
    stages = [TrainingStage("fusion", 0.01, 70, batch_size=3)]
    trainer = Trainer(model, stages, tmp_path / "checkpoint", "")
    trainer.run_stages(training_set, Objective(), 0, lambda *_: None)
    assert validation.evaluate_network(model.fusion, validation_set).ergas < 0.85 * initial


def test_trainer_resumes_to_identical_weights(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "SIMULATIONS_PER_ROUND", 1)
    monkeypatch.setattr(loop, "BATCH_REUSE_COUNT", 1)
    stages = [TrainingStage("tem", 0.01, 2), TrainingStage("fusion", 0.01, 7, batch_size=2)]
    step_log = []

    def run_training(name, interrupt_at=None, signature=""):
        def report_step(*_):
            step_log.append(name)
            if step_log.count(name) == interrupt_at:
                raise InterruptedRunError

        trainer = Trainer(make_untrained_model(), stages, tmp_path / name, signature)
        trainer.run_stages(datasets[0], Objective(), 0, report_step)
        return serialize_weights(trainer.model)

    with pytest.raises(InterruptedRunError):
        run_training("resumed", interrupt_at=8)
    with pytest.raises(SiupanError, match="other data or options"):
        run_training("resumed", signature="other")
    assert run_training("resumed") == run_training("uninterrupted")
    assert step_log.count("resumed") == 8 + 3  # only the interrupted round is repeated


@pytest.mark.parametrize("objective", ["full", "paper"])
def test_train_writes_usable_weights(scene, tmp_path, objective, monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_BATCH_COUNT", 2)
    pan, ms = write_scene_pair(tmp_path / "scenes" / "one", scene)
    weights = tmp_path / "trained.safetensors"
    result = train(tmp_path / "scenes", weights, TrainOptions(minutes=0.01, objective=objective))
    assert result.score == pytest.approx(result.bundled_score, rel=0.1)
    assert weights.read_bytes() != get_bundled_weights_path().read_bytes()
    assert not list(tmp_path.glob("*.checkpoint"))
    fuse(pan, ms, tmp_path / "fused.tif", FuseOptions(weights=weights))
    assert compute_relative_rmse(read_raster(tmp_path / "fused.tif"), scene.reference) < 0.05


def test_train_prefers_bundled_weights_to_barely_trained_ones(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_BATCH_COUNT", 2)
    write_scene_pair(tmp_path, scene)
    options = TrainOptions(minutes=0.01, from_scratch=True)
    result = train(tmp_path, tmp_path / "trained.safetensors", options)
    assert result.better == "bundled"
    assert result.score > 1.05 * result.bundled_score
    heads = (
        load_weights(p).motion
        for p in (tmp_path / "trained.safetensors", get_bundled_weights_path())
    )
    torch.testing.assert_close(*(head.state_dict() for head in heads), rtol=0, atol=0)


def test_train_keeps_better_weights_at_output(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "VALIDATION_BATCH_COUNT", 2)
    write_scene_pair(tmp_path, scene)
    output, previous = tmp_path / "own.safetensors", get_bundled_weights_path().read_bytes()
    output.write_bytes(previous)
    generator_state = torch.get_rng_state()
    with torch.no_grad(), pytest.warns(UserWarning, match=r"kept.*own-rejected\.safetensors"):
        train(tmp_path, output, TrainOptions(minutes=0.001, from_scratch=True))
    assert output.read_bytes() == previous
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert load_weights(tmp_path / "own-rejected.safetensors")


def test_train_rejects_checkpoint_of_other_pixels(scene, tmp_path, monkeypatch):
    def save_and_interrupt(trainer, *arguments):
        trainer._save_checkpoint()
        raise InterruptedRunError

    monkeypatch.setattr(Trainer, "run_stages", save_and_interrupt)
    for gain, error in ((1, InterruptedRunError), (1, InterruptedRunError), (2, SiupanError)):
        write_scene_pair(tmp_path, scene._replace(ms=gain * scene.ms))
        with pytest.raises(error, match="other data" if gain > 1 else None):
            train(tmp_path, tmp_path / "own.safetensors")


def test_fusion_loss_starts_from_stacked_pan_proxy(windows, monkeypatch):
    batch, network = sample_native_batch(windows[0][1], 2), make_untrained_model().fusion
    proxies = []

    def record_proxy(proxy, time, noise):
        proxies.append(proxy)
        return proxy

    monkeypatch.setattr(objectives, "add_noise", record_proxy)
    compute_fusion_loss(network, batch, Objective(stacked_pan_proxy=True)).backward()
    assert network.readout.gain_head.weight.grad.abs().sum() > 0
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)

    inputs, basis = batch.to_network_input(), batch.basis
    pan_detail = inputs.pan - inputs.resampler.upsample_deconvolved(inputs.pan_low)
    initial = inputs.resampler.upsample_deconvolved(batch.ms) + basis.injection_gain * pan_detail
    expected = pool_cells(to_cells(mix_bands(basis.analysis, batch.pan - initial)), 2)
    actual = proxies[0] * compute_conditioning(inputs).contrast
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * expected.abs().max())


def test_train_rejects_too_little_data(tmp_path):
    write_scene_pair(tmp_path, make_scene(128))
    with (
        pytest.raises(SiupanError, match="too little training data"),
        pytest.warns(UserWarning, match=r"ms\.tif.*left out"),
    ):
        train(tmp_path, tmp_path / "trained.safetensors")


def test_train_rejects_directory_without_pairs(tmp_path):
    with pytest.raises(SiupanError, match=r"no pan\.tif"):
        train(tmp_path, tmp_path / "trained.safetensors")
