"""The training/validation split, and evaluation of a network on the validation set."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..errors import require
from ..model.losses import compute_ergas
from ..model.network import FusionNetwork
from ..model.reconstruction import run_network
from ..options import FuseOptions
from ..runtime.torch_state import seed_generators
from .batches import PairDataset, TrainingDataset
from .datasets import PATCH_SIZE, PATCH_STRIDE, NativePair, SourceImage
from .objectives import INTERIOR, compute_log_error_ratios, sample_noise

HOLDOUT_INTERVAL = 4  # a quarter of the data is for validation
VALIDATION_BATCH_COUNT = 24


class ValidationScore(NamedTuple):
    ergas: float
    log_error_ratio: float  # log(predicted / actual) of the RMS error


def split_dataset(
    windows: Sequence[tuple[SourceImage, NativePair]], device: torch.device
) -> tuple[PairDataset, PairDataset]:
    """Return a training set and a validation set that share no pixel."""
    sources, native_pairs, validation_sources = [], [], []
    min_size = PATCH_SIZE + PATCH_STRIDE
    for index, (source, native) in enumerate(windows):
        holdout = torch.zeros_like(source.valid)
        if len(windows) >= HOLDOUT_INTERVAL:
            holdout[:] = (index + 1) % HOLDOUT_INTERVAL == 0
        else:  # hold out the end of each window's longer axis
            axis, length = max(enumerate(holdout.shape), key=lambda item: item[1])
            start = length - max(length // HOLDOUT_INTERVAL, min_size - 1)
            holdout.transpose(0, axis)[max(start - start % PATCH_STRIDE, 0) :] = True
        sources.append(replace(source, valid=source.valid & ~holdout))
        native_pairs.append(replace(native, valid=source.valid & ~holdout))
        validation_sources.append(replace(source, valid=source.valid & holdout))
    training = PairDataset(sources, native_pairs, device)
    validation = PairDataset(validation_sources, [], device)
    require(
        bool(training.sampling_weights and validation.sampling_weights),
        f"There is too little training data in {len(windows)} registered window(s); provide a pair "
        f"with at least {min_size} x {2 * min_size} valid MS pixels that match the PAN.",
    )
    return training, validation


@torch.no_grad()
def evaluate_network(
    network: FusionNetwork,
    dataset: TrainingDataset,
    steps: int = FuseOptions.steps,
    sensor_count: int = 1,
) -> ValidationScore:
    """Return geometric means over seeded batches, so that all networks see the same patches."""
    device, scores = next(network.parameters()).device, []
    for seed in range(VALIDATION_BATCH_COUNT):
        seed_generators(seed, device)
        batch = dataset.sample_reduced_batch(sensor_count).to(device)
        inputs, noise = batch.to_network_input(), sample_noise(network, batch.pan)
        fused, _, predicted_error = run_network(network, inputs, noise, steps, with_error=True)
        if batch.target is None or predicted_error is None:
            raise TypeError("A reduced batch must have a target and a predicted error.")
        error, mean = fused - batch.target, batch.target.abs().mean((2, 3))
        ergas = compute_ergas(error[INTERIOR].square().mean((2, 3)), mean, batch.resampler.ratio[0])
        log_ratio = compute_log_error_ratios(predicted_error, error).median()
        scores.append(torch.stack([ergas.log(), log_ratio]))
    log_ergas, log_ratio = torch.stack(scores).mean(0)
    return ValidationScore(float(log_ergas.exp()), float(log_ratio))
