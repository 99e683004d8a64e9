"""Random simulated sensors: spectral responses, PAN, sharpness, haze, ratio and blur."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from siupan_core.model.basis import mix_bands
from siupan_core.training.batches import Batch, sample_choice, simulate_batch
from siupan_core.training.datasets import (
    NativePair,
    PatchBatch,
    PatchSampler,
    group_by_sensor,
    repeat_per_patch,
)
from siupan_core.training.degradations import (
    ParameterSampler,
    blur_patches,
    compute_detail_rms,
    compute_sensor_mean,
)

RATIO_PROBABILITIES = {2: 0.25, 2.5: 0.02, 3: 0.06, 3.5: 0.02, 4: 0.55, 5: 0.03, 6: 0.04, 8: 0.03}
BAND_COUNT_PROBABILITIES = {1: 0.03, 2: 0.03, 3: 0.13, 4: 0.57, 6: 0.07, 8: 0.17}
REAL_PAN_PROBABILITY = 0.6  # of using the source's PAN, if it has one
DISJOINT_PAN_PROBABILITY = 0.1  # of a PAN whose spectral response does not overlap the MS bands
WORLDVIEW_BAND_COUNT, WORLDVIEW_BGRN_INDICES = 8, [1, 2, 4, 6]


@dataclass(frozen=True)
class SimulatedDataset:
    """A `TrainingDataset` whose reduced batches come from random sensors."""

    sampler: PatchSampler
    native_pairs: Sequence[NativePair]

    def sample_reduced_batch(self, sensor_count: int) -> Batch:
        ratio = sample_choice(RATIO_PROBABILITIES)
        band_count = sample_choice(BAND_COUNT_PROBABILITIES)
        return simulate_sensors(self.sampler, sensor_count, ratio, band_count)


def simulate_sensors(
    sampler: PatchSampler, sensor_count: int, ratio: float, band_count: int
) -> Batch:
    """Return a batch in which each sensor has its own bands, blur and artifacts."""
    patches = sampler.sample_patches(sensor_count, band_count)
    with sampler.device:
        random = ParameterSampler(len(patches.pan))
        target, pan = simulate_scene(random, patches, band_count)
        return simulate_batch(add_pan_noise(random, pan), target, ratio, sample_blur(random, ratio))


def add_pan_noise(random: ParameterSampler, pan: Tensor) -> Tensor:
    return pan + random.uniform(0, 0.25, power=4) * compute_detail_rms(pan) * torch.randn_like(pan)


def sample_blur(random: ParameterSampler, ratio: float) -> Tensor:
    mtf_gain = random.uniform(0.15, 0.45, 1, 1)
    typical_blur = (-2 * mtf_gain.log()).sqrt() / math.pi
    anisotropic_blur = random.uniform(0.2, 0.85, 1, 1) * random.uniform(0.8, 1.2, 1, 2)
    blur = torch.where(random.bernoulli(0.6, 1, 1), typical_blur, anisotropic_blur)
    return blur.clamp_min(0.5 / ratio)


def simulate_scene(
    random: ParameterSampler, patches: PatchBatch, band_count: int
) -> tuple[Tensor, Tensor]:
    """Return the target bands, at about unit mean, and the PAN."""
    # Native imagery is often blurrier than downsampled imagery.
    sigma = random.bernoulli(0.4) * random.uniform(0.3, 1.1, power=2)
    layers = blur_patches(torch.cat([patches.bands, patches.pan], 1), sigma)
    layers = layers - repeat_per_patch(group_by_sensor(layers).amin(2))[..., None, None]
    layers = layers / compute_sensor_mean(layers).clamp_min(1e-6)
    source, real_pan = layers[:, :-1], layers[:, -1:]
    channel_count = source.shape[1]
    responses = _sample_band_responses(random, patches.band_count, channel_count, band_count)
    in_ms = (responses.amax(1) > 0.3).gather(1, torch.arange(channel_count) % patches.band_count)
    is_disjoint = random.bernoulli(DISJOINT_PAN_PROBABILITY if band_count > 2 else 0.5, 1)
    pan = _simulate_pan(random, source, in_ms & is_disjoint)
    pan = torch.where(patches.has_pan & random.bernoulli(REAL_PAN_PROBABILITY), real_pan, pan)

    bands = mix_bands(responses, source)
    chroma_gain = random.bernoulli(0.3) * random.uniform(-0.5, 0.6)
    bands = (bands + chroma_gain * (bands - source.mean(1, True))).clamp_min(0)
    bands, pan = _add_water(random, bands, pan)
    stretched = (bands + 0.05) ** random.uniform(0.6, 1.1, band_count, 1, 1)
    bands = torch.where(random.bernoulli(0.12), stretched.minimum(random.uniform(2.5, 6)), bands)
    sigma = random.bernoulli(0.04) * random.uniform(0.8, 3)  # a band with a coarser detector
    bands = torch.cat([bands[:, :-1], blur_patches(bands[:, -1:], sigma)], 1)
    haze = random.uniform(0.05, 1.5, band_count, 1, 1) * random.uniform(0.1, 1.5)
    return (bands + haze) / (1 + haze), pan


def _sample_band_responses(
    random: ParameterSampler, source_band_count: Tensor, channel_count: int, band_count: int
) -> Tensor:
    """Return the weight of each source channel in each band, as (patches, bands, channels)."""
    is_repeated = torch.arange(channel_count) >= source_band_count
    order = (random.uniform(0, 1, channel_count) + is_repeated).argsort(1)
    order = order.gather(1, torch.arange(band_count) % source_band_count)
    if band_count == len(WORLDVIEW_BGRN_INDICES):
        use_bgrn = (source_band_count == WORLDVIEW_BAND_COUNT) & random.bernoulli(0.6, 1)
        order = torch.where(use_bgrn, torch.tensor(WORLDVIEW_BGRN_INDICES), order)
    has_overlap = ((band_count > source_band_count) | random.bernoulli(0.3, 1))[..., None]
    overlap = has_overlap * random.uniform(0, 0.5, band_count, channel_count, power=4)
    responses = F.one_hot(order, channel_count) + overlap
    return responses / responses.sum(2, True)


def _simulate_pan(random: ParameterSampler, source: Tensor, excluded: Tensor) -> Tensor:
    """Return a slightly nonlinear mixture of the `source` channels that are not `excluded`."""
    channel_count = source.shape[1]
    gains = torch.where(random.bernoulli(0.25, 1, channel_count), random.uniform(0, 0.3, 2, 1), 1)
    gains = gains * torch.where(excluded[:, None], 0.01, 1)
    exponents = torch.tensor([[1], [4]])  # a broad and a narrow response
    responses = (random.uniform(0.3, 1, 2, channel_count) * gains) ** exponents + 1e-9
    pan, narrow = mix_bands(responses / responses.sum(2, True), source).chunk(2, 1)
    nonlinear = (pan - narrow).square() / (pan + narrow + 0.3)  # wavelengths between the bands
    return pan + random.uniform(0, 1, power=2) * random.normal().tanh() * nonlinear


def _add_water(random: ParameterSampler, bands: Tensor, pan: Tensor) -> tuple[Tensor, Tensor]:
    """Cover part of some scenes with dark, uniform water."""
    depth = F.interpolate(torch.randn(len(bands), 1, 4, 4), bands.shape[2:], mode="bicubic")
    depth = depth + random.uniform(-0.8, 0.8) - 0.25 * pan
    opacity = random.bernoulli(0.15) * (depth * random.uniform(4, 40)).clamp(0, 1)
    color = random.uniform(0, 0.8, bands.shape[1], 1, 1, power=2)
    return bands.lerp(color, opacity), pan.lerp(color.mean(1, True), opacity)
