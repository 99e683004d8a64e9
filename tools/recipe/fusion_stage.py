"""The training of the fusion networks, on simulated sensors and on native pairs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from siupan_core.model.diffusion import add_noise
from siupan_core.model.network import FusionNetwork
from siupan_core.model.reconstruction import run_network
from siupan_core.model.unet import FusionConfig
from siupan_core.model.weights import SIUPan
from siupan_core.training.batches import sample_choice, sample_native_batch
from siupan_core.training.objectives import Objective, compute_output_loss, sample_noise

from .pool import SamplePool, Samples, pack_batch, unpack_samples
from .sensors import (
    BAND_COUNT_PROBABILITIES,
    RATIO_PROBABILITIES,
    SimulatedDataset,
    simulate_sensors,
)
from .trainer import GraphTrainer


class NetworkSpec(NamedTuple):
    config: FusionConfig
    learning_rate: float  # at FULL_BATCH_SIZE; it scales with the square root of the batch size
    steps_per_round: int


FULL_BATCH_SIZE = 64
NETWORKS = {
    "small": NetworkSpec(FusionConfig(), 0.003, 24),
    "medium": NetworkSpec(FusionConfig(64, 96, 2, 2, 2), 0.003, 10),
    "large": NetworkSpec(FusionConfig(128, 192, 4, 4, 4), 0.0025, 6),
}


class FusionStep(NamedTuple):
    pool_name: str
    ddim_steps: int
    start_time: float = 1.0
    with_error: bool = False


POOL_BAND_COUNTS = {"4-band": 4, "8-band": 8}  # samples go to the first pool with enough bands
STEP_WEIGHTS = {
    FusionStep("4-band", 1): 0.08,
    FusionStep("4-band", 2): 0.34,
    FusionStep("4-band", 2, with_error=True): 0.16,
    FusionStep("4-band", 2, start_time=0.6): 0.02,
    FusionStep("4-band", 3): 0.04,
    FusionStep("4-band", 4): 0.08,
    FusionStep("8-band", 2): 0.14,
    FusionStep("8-band", 2, with_error=True): 0.06,
    FusionStep("native", 2): Objective.native_fraction,
}


class FusionPools:
    """The simulated pools are refreshed during training, and the native pool is fixed."""

    def __init__(self, dataset: SimulatedDataset, sensor_count: int, batch_count: int) -> None:
        self._dataset, self._sensor_count = dataset, sensor_count
        self.pools: dict[str, SamplePool] = {}
        for name in POOL_BAND_COUNTS:
            self.pools[name] = SamplePool(partial(self._simulate_batch, name), batch_count)
        pairs = iter(dataset.native_pairs)
        self.pools["native"] = SamplePool(
            lambda: pack_batch(sample_native_batch(next(pairs), 2 * sensor_count), 8),
            len(dataset.native_pairs),
        )

    def simulate_samples(self) -> Callable[[], None]:
        name = _get_pool_name(sample_choice(BAND_COUNT_PROBABILITIES))
        return partial(self.pools[name].insert_batch, self._simulate_batch(name))

    def _simulate_batch(self, pool_name: str) -> Samples:
        weights = BAND_COUNT_PROBABILITIES.items()
        band_count = sample_choice({n: p for n, p in weights if _get_pool_name(n) == pool_name})
        ratio = sample_choice(RATIO_PROBABILITIES)
        batch = simulate_sensors(self._dataset.sampler, self._sensor_count, ratio, band_count)
        return pack_batch(batch, POOL_BAND_COUNTS[pool_name])


def _get_pool_name(band_count: int) -> str:
    return next(name for name, count in POOL_BAND_COUNTS.items() if band_count <= count)


def initialize_model(start: SIUPan, config: FusionConfig) -> SIUPan:
    """Copy the TEM and δ of `start` and, if the widths agree, every tensor of the same shape."""
    model, old = SIUPan(config), start.fusion.config
    model.tem, model.fusion.delta = start.tem, start.fusion.delta
    if (config.fine_width, config.coarse_width) == (old.fine_width, old.coarse_width):
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        matching = {k: v for k, v in start.state_dict().items() if shapes.get(k) == v.shape}
        model.load_state_dict(matching, strict=False)
    return model


def create_fusion_trainer(
    network: FusionNetwork, spec: NetworkSpec, pools: FusionPools, batch_size: int
) -> GraphTrainer[FusionStep]:
    def compute_loss(step: FusionStep) -> Tensor:
        samples = pools.pools[step.pool_name].sample_batch(batch_size)
        inputs, conditioning = unpack_samples(samples)
        noise = sample_noise(network, inputs.pan)
        x_t = add_noise(torch.zeros_like(noise), step.start_time, noise)
        output = run_network(network, inputs, x_t, *step[1:], conditioning=conditioning)
        return compute_output_loss(output, inputs, samples.get("target"), Objective())

    if not network.get_buffer("msdi.levels.0.pan.norm.num_batches_tracked"):  # a new network
        _calibrate_batch_norm(network, pools.pools["4-band"].sample_batch(8 * batch_size))
    network.eval()  # freezes the statistics
    if next(network.parameters()).is_cuda:
        network.precision = torch.bfloat16
    learning_rate = spec.learning_rate * (batch_size / FULL_BATCH_SIZE) ** 0.5
    return GraphTrainer(network, compute_loss, STEP_WEIGHTS, learning_rate, spec.steps_per_round)


@torch.no_grad()
def _calibrate_batch_norm(network: FusionNetwork, samples: Samples) -> None:
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    network.msdi.train()(samples["pan_features"], samples["ms_features"])
