"""The training losses of the fusion network and of the TEM."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.basis import mix_bands
from ..model.cells import CELL_SIZE, pool_cells, to_cells
from ..model.conditioning import NetworkInput, compute_conditioning
from ..model.diffusion import add_noise
from ..model.losses import FUSION_LOSS_WEIGHTS, compute_ancps_loss, compute_fusion_losses
from ..model.network import FusionNetwork
from ..model.reconstruction import NetworkOutput, compute_initial_estimate, run_network
from ..model.tem import MAX_SHIFT_MS_PIXELS, TEM, prepare_tem_inputs, translate_images
from .batches import Batch, sample_choice

# The PAN pixels that have MS samples on every side.
INTERIOR = ..., slice(CELL_SIZE, -CELL_SIZE), slice(CELL_SIZE, -CELL_SIZE)
# Loss weights, relative to the RMSE. The mean error emphasizes flat and dark areas, and L_spe1
# limits how much of a real MS the network attenuates.
ANGLE_WEIGHT, MEAN_ERROR_WEIGHT, SPE1_WEIGHT = 0.8, 0.25, 0.6
# Penalizes brightness that differs from the PAN, if the bands predict the PAN: that is, if the
# scale of the brightness residual is below MAX_BRIGHTNESS_SCALE.
BRIGHTNESS_WEIGHT, MAX_BRIGHTNESS_SCALE = 0.15, 0.5
CALIBRATION_WEIGHT, CALIBRATION_PROBABILITY = 0.1, 0.3  # of the error head's loss, per step
ANCPS_WEIGHT = 0.5
STEP_COUNT_PROBABILITIES = {1: 0.12, 2: 0.72, 3: 0.06, 4: 0.08, 7: 0.02}  # unrolled DDIM steps
LATE_START_PROBABILITY = 0.05  # of starting from the noised proxy at a random time below 1


@dataclass(frozen=True)
class Objective:
    """The defaults are the full method. Other values select the paper's loss or an ablation."""

    native_fraction: float = 0.08  # native batches per reduced batch; 1 means native batches only
    loss_weights: dict[str, float] = field(default_factory=FUSION_LOSS_WEIGHTS.copy)
    stacked_pan_proxy: bool = False  # the paper's proxy, which is the PAN in every band

    @property
    def paper_only(self) -> bool:
        return self.native_fraction == 1


def sample_noise(network: FusionNetwork, pan: Tensor) -> Tensor:
    batch_size, _, rows, columns = pan.shape
    shape = batch_size, network.state_channels, rows // CELL_SIZE, columns // CELL_SIZE
    return torch.randn(shape, device=pan.device)


def compute_reference_loss(fused: Tensor, target: Tensor, inputs: NetworkInput) -> Tensor:
    """Return the error against the target, the PAN and the MS, relative to the residual's RMS."""
    error, target, basis = (fused - target)[INTERIOR], target[INTERIOR], inputs.basis
    squared_error, power = error.square().mean(1) + 1e-8, target.square().mean(1) + 0.01
    squared_radial_error = (error * target).mean(1).square() / power
    angle = (((squared_error - squared_radial_error).clamp_min(0) + 1e-7) / power).sqrt()
    residual = basis.compute_residual(fused, inputs.pan)
    brightness_error = mix_bands(basis.analysis[:, :1], residual)[INTERIOR].square().mean((1, 2, 3))
    gain = basis.synthesis[..., 0].square().mean(1) * (basis.scales[:, 0] < MAX_BRIGHTNESS_SCALE)
    total = (
        BRIGHTNESS_WEIGHT * (gain * brightness_error + 1e-10).sqrt()
        + squared_error.mean((1, 2)).sqrt()
        + (ANGLE_WEIGHT * angle + MEAN_ERROR_WEIGHT * squared_error.sqrt()).mean((1, 2))
        + SPE1_WEIGHT * (inputs.resampler.degrade(fused) - inputs.ms).abs().mean((1, 2, 3))
    )
    return (total / (basis.synthesis.square().sum(2).mean(1).sqrt() + 1e-3)).mean()


def compute_log_error_ratios(predicted: Tensor, error: Tensor) -> Tensor:
    """Return log(predicted / actual) of the RMS error over all bands, for each interior cell."""
    actual_mse = F.avg_pool2d(error.square().mean(1, True), CELL_SIZE)
    log_ratios = (predicted.square().mean(1, True) + 1e-8).log() - (actual_mse + 1e-8).log()
    return 0.5 * log_ratios[..., 1:-1, 1:-1]


def compute_output_loss(
    output: NetworkOutput, inputs: NetworkInput, target: Tensor | None, objective: Objective
) -> Tensor:
    """Return L_F (equation 24) if there is no `target`, and otherwise the supervised loss."""
    if target is None:
        terms = compute_fusion_losses(output.bands, inputs.pan, inputs.ms, inputs.resampler)
        return torch.stack([w * terms[name] for name, w in objective.loss_weights.items()]).sum()
    loss = compute_reference_loss(output.bands, target, inputs)
    if output.error is None:
        return loss
    ratios = compute_log_error_ratios(output.error, output.bands.detach() - target)
    return loss + CALIBRATION_WEIGHT * F.smooth_l1_loss(ratios, torch.zeros_like(ratios))


def compute_fusion_loss(network: FusionNetwork, batch: Batch, objective: Objective) -> Tensor:
    """Return the loss of `batch`, and update the moving average `network.delta`."""
    start = min(0.05 + float(torch.rand(())) / LATE_START_PROBABILITY, 1)
    inputs, noise = batch.to_network_input(), sample_noise(network, batch.pan)
    proxy = torch.zeros_like(noise)  # the sampler's origin is the initial estimate
    if objective.stacked_pan_proxy:
        offset = batch.pan - compute_initial_estimate(inputs, inputs.residual)
        cells = to_cells(mix_bands(batch.basis.analysis, offset))
        proxy = pool_cells(cells, network.config.state_side) / compute_conditioning(inputs).contrast
    x_t, steps = add_noise(proxy, start, noise), sample_choice(STEP_COUNT_PROBABILITIES)
    with_error = batch.target is not None and bool(torch.rand(()) < CALIBRATION_PROBABILITY)
    output = run_network(network, inputs, x_t, steps, start, with_error)
    if output.x_0_rms is not None and output.x_0_rms.isfinite():
        network.delta += 0.01 * (min(float(output.x_0_rms), 2) - network.delta)
    return compute_output_loss(output, inputs, batch.target, objective)


def compute_tem_loss(tem: TEM, batches: list[Batch]) -> Tensor:
    """Return L_R after a random shift, plus the shift error for simulated batches."""
    losses = []
    for batch in batches:
        shift = MAX_SHIFT_MS_PIXELS * (2 * torch.rand(2) - 1)
        shift *= sample_choice({0.3: 1, 0.6: 1, 1: 1})
        resampler = batch.resampler.shift_origin(-shift * torch.tensor(batch.resampler.ratio))
        pan_low = resampler.degrade(batch.pan)
        pan, ms = prepare_tem_inputs(pan_low, batch.ms, torch.ones_like(pan_low, dtype=torch.bool))
        estimate = tem(pan, ms)
        loss = ANCPS_WEIGHT * compute_ancps_loss(pan, translate_images(ms, estimate))
        if batch.target is not None:
            loss += F.smooth_l1_loss(estimate, shift.to(estimate).expand_as(estimate), beta=0.1)
        losses.append(loss)
    return torch.stack(losses).mean()
