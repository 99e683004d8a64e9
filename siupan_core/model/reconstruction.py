"""Reconstruction of the fused bands from the network's outputs, for training and for fusion."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..sensor.filters import apply_highpass
from ..sensor.resampler import crop_resampler
from .basis import COMPONENT_COUNT, mix_bands
from .cells import CELL_SIZE, to_cell_box, to_pixels
from .conditioning import Conditioning, NetworkInput, compute_conditioning
from .network import FusionNetwork

ATTENUATION_SIGMA_MS_PIXELS = 0.8  # lower frequencies of the MS residual are never attenuated
# A fused pixel may undershoot the darkest MS value by the smaller of two margins: a multiple of
# the band's detail RMS, and a fraction of that value, which keeps a positive band positive.
LOWER_MARGIN_DETAIL, LOWER_MARGIN_FRACTION = 1.0, 0.5


class NetworkOutput(NamedTuple):
    bands: Tensor
    x_0_rms: Tensor | None  # only during training
    error: Tensor | None  # expected RMS error per band and cell


def compute_initial_estimate(inputs: NetworkInput, residual: Tensor) -> Tensor:
    """Return injection_gain · PAN + the MS mean and `residual`, upsampled with deconvolution."""
    upsampled = inputs.resampler.upsample_deconvolved(residual + inputs.basis.ms_mean)
    return upsampled.addcmul_(inputs.basis.injection_gain, inputs.pan)


def reconstruct_bands(inputs: NetworkInput, correction: Tensor, attenuation: Tensor) -> Tensor:
    """Add `correction` to the initial estimate, and back-project the attenuated MS residual."""
    resampler, basis = inputs.resampler, inputs.basis
    # If the bands predict the PAN exactly, brightness_rms is 0 and brightness is not corrected.
    component_gains = F.pad(basis.brightness_rms[:, 0], (0, COMPONENT_COUNT - 1), value=1)
    synthesis = basis.synthesis * component_gains
    residual = inputs.residual - mix_bands(synthesis, resampler.degrade(correction))
    highpass = apply_highpass(residual, ATTENUATION_SIGMA_MS_PIXELS)
    in_span, outside_span = resampler.from_cells(attenuation, CELL_SIZE).split(COMPONENT_COUNT, 1)
    components = (in_span - outside_span) * mix_bands(basis.analysis, highpass)
    artifacts = outside_span * highpass + mix_bands(basis.synthesis, components)
    fused = compute_initial_estimate(inputs, residual - artifacts)
    if fused.requires_grad:
        return fused + mix_bands(synthesis, correction)
    fused.flatten(2).baddbmm_(synthesis.expand(len(fused), -1, -1), correction.flatten(2))
    return fused


def compute_lower_bound(inputs: NetworkInput) -> Tensor:
    """Return a bound per band and cell, below the dark-object level and the 3 x 3 MS minimum."""
    detail_margin = LOWER_MARGIN_DETAIL * inputs.basis.ms_scale
    ms = F.pad(inputs.ms.minimum(inputs.basis.ms_dark), (1, 1, 1, 1), mode="replicate")
    ms = ms[..., :-2, :].minimum(ms[..., 1:-1, :]).minimum(ms[..., 2:, :])
    darkest = ms[..., :-2].minimum(ms[..., 1:-1]).minimum(ms[..., 2:])
    margin = detail_margin.minimum(LOWER_MARGIN_FRACTION * darkest.abs())
    return inputs.resampler.upsample_gaussian(darkest - margin, CELL_SIZE)


def run_network(
    network: FusionNetwork,
    inputs: NetworkInput,
    x_t: Tensor,
    steps: int,
    start: float = 1.0,
    with_error: bool = False,
    region: Box | None = None,
    conditioning: Conditioning | None = None,
) -> NetworkOutput:
    """Fuse `inputs` with `steps` DDIM steps from the state `x_t` at the time `start`.

    If `region` is given, `x_t` and the output cover only that box of PAN pixels, whose edges must
    be multiples of two cells. By default, `conditioning` is computed from `inputs`.
    """
    conditioning = conditioning or compute_conditioning(inputs)
    cells = region and to_cell_box(region)
    injected = network.compute_injection(conditioning, cells)
    if not with_error:  # nothing else reads these features, and they would add to the peak memory
        conditioning = conditioning._replace(
            pan_features=x_t.new_empty(0), ms_features=x_t.new_empty(0)
        )
    if region and cells:
        conditioning, pan = conditioning.crop_cells(cells), inputs.pan[..., *region.slices]
        inputs = inputs._replace(pan=pan, resampler=crop_resampler(inputs.resampler, region))
    x_0, attenuation, error = network(conditioning, injected, x_t, steps, start, with_error)
    x_0_rms = x_0.detach().square().mean().sqrt() if x_0.requires_grad else None
    correction = to_pixels((x_0.mul if x_0.requires_grad else x_0.mul_)(conditioning.contrast))
    del conditioning, x_0  # lowers the peak memory use
    fused = reconstruct_bands(inputs, correction, attenuation)
    bound = F.interpolate(compute_lower_bound(inputs), scale_factor=(1, CELL_SIZE))[:, :, :, None]
    rows = fused.unflatten(2, (-1, CELL_SIZE))
    fused = (rows.clamp_min if fused.requires_grad else rows.clamp_min_)(bound).flatten(2, 3)
    if error is not None:
        error = (mix_bands(inputs.basis.synthesis.square(), error.square()) + 1e-30).sqrt()
    return NetworkOutput(fused, x_0_rms, error)
