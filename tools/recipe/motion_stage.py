"""The training of the motion head, on simulated traffic whose displacement is known."""

import torch
from torch import Tensor
from torch.nn import functional as F

from siupan_core.model.motion import Motion, MotionHead, compensate_motion
from siupan_core.sensor.filters import apply_gaussian_blur
from siupan_core.training.batches import sample_choice, simulate_batch
from siupan_core.training.datasets import PatchSampler, group_by_sensor, repeat_per_patch
from siupan_core.training.degradations import ParameterSampler, compute_sensor_mean

from .pool import SamplePool, Samples, pack_basis, repeat_bands, unpack_basis
from .sensors import BAND_COUNT_PROBABILITIES, add_pan_noise, sample_blur, simulate_scene
from .traffic import render_traffic
from .trainer import GraphTrainer

# The head works on the MS grid, so the cheapest ratio serves all.
RATIO, MOTION_PATCH_SIZE = 2, 64
BAND_COUNT = 8
TRAFFIC_FRACTION = 0.5  # of the patches
LABEL_RAMP = 0.1, 0.35  # a vehicle's contrast over the bands' detail RMS, for the labels 0 and 1
CROSS_ENTROPY_WEIGHT = 4.0


@torch.no_grad()
def simulate_traffic_samples(sampler: PatchSampler, sensor_count: int) -> Samples:
    """Return the head's inputs, the part of the MS that is due to motion, and the labels."""
    band_count = sample_choice(BAND_COUNT_PROBABILITIES)
    patches = sampler.sample_patches(sensor_count, band_count)
    with sampler.device:
        random = ParameterSampler(len(patches.pan))
        layers = torch.cat(simulate_scene(random, patches, band_count), 1)
        haze = repeat_per_patch(group_by_sensor(layers).amin(2))[..., None, None]
        scale = (compute_sensor_mean(layers) - haze).clamp_min(1e-6)
        indices = torch.randperm(len(layers))[: round(TRAFFIC_FRACTION * len(layers))]
        haze, scale = haze[indices], scale[indices]
        traffic = render_traffic((layers[indices] - haze) / scale, RATIO)
        layers[indices] = haze + scale * traffic.scene
        footprint = torch.zeros_like(layers[:, :1])
        footprint[indices] = scale[:, :-1].mean(1, True) * traffic.footprint
        pan, blur = add_pan_noise(random, layers[:, -1:]), sample_blur(random, RATIO)
        seed, batches = int(torch.randint(2**31, ())), []
        for bands in (traffic.static, traffic.moved):
            ms_offset = torch.zeros_like(layers[:, :-1])
            ms_offset[indices] = scale[:, :-1] * (bands - traffic.scene[:, :-1])
            torch.manual_seed(seed)  # both get the same artifacts, so they differ only by motion
            batches.append(simulate_batch(pan, layers[:, :-1], RATIO, blur, ms_offset))

    static, batch = batches
    # A fusion's statistics exclude motion, except in its first pass.
    basis = static.basis if torch.rand(()) < 2 / 3 else batch.basis
    pan_low = basis.normalize_pan(batch.resampler.degrade(batch.pan))
    contrast = batch.resampler.degrade(footprint) / basis.ms_scale.mean(1, True)
    motion = (batch.ms - static.ms) * (apply_gaussian_blur(contrast, 1.0) > 0.01)
    contrast = contrast.maximum((motion / basis.ms_scale).square().mean(1, True).sqrt())
    low, high = LABEL_RAMP
    return pack_basis(basis, BAND_COUNT) | {
        "pan_low": pan_low,
        "residual": repeat_bands(basis.compute_residual(batch.ms, pan_low), BAND_COUNT),
        "motion": repeat_bands(motion, BAND_COUNT),
        "label": ((contrast - low) / (high - low)).clamp(0, 1),
    }


def compute_motion_loss(head: MotionHead, samples: Samples) -> Tensor:
    """Return the error that remains in the MS, relative to the motion, plus the cross-entropy."""
    inputs = samples["pan_low"], samples["residual"], unpack_basis(samples)
    logits = head(*inputs)
    error = compensate_motion(*inputs, Motion.from_logits(logits))[0] + samples["motion"]
    remaining, original = (
        ((image / samples["ms_scale"]).square().mean((1, 2, 3)) + 1e-5).sqrt()
        for image in (error, samples["motion"])
    )
    cross_entropy = F.binary_cross_entropy_with_logits(logits[:, :1], samples["label"])
    return (remaining / (original + 0.1)).mean() + CROSS_ENTROPY_WEIGHT * cross_entropy


def create_motion_trainer(head: MotionHead, pool: SamplePool, batch_size: int) -> GraphTrainer[int]:
    def compute_loss(quarter_turns: int) -> Tensor:
        samples = pool.sample_batch(batch_size)
        images = {k: v.rot90(quarter_turns, (2, 3)) for k, v in samples.items() if v.ndim == 4}
        return compute_motion_loss(head, samples | images)

    return GraphTrainer(head, compute_loss, dict.fromkeys(range(4), 1), 0.008, steps_per_round=32)
