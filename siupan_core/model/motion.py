"""The motion head, which moves each vehicle in the MS to its position in the PAN.

The PAN and the MS are exposed a fraction of a second apart. Let an object differ from its
background by c per unit of brightness, and let d_pan and d_ms be its brightness in the degraded PAN
and in the MS. The MS contains c d_ms, and one exposed together with the PAN would contain c d_pan.
A network finds the object in both images. Its color c is then regressed where the MS shows it, so
the correction needs no velocity and applies to any bands. Fusion then sees a static scene.

Stored weights depend on every constant here: changing one requires a new weights format version.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..sensor.filters import apply_box_sum, apply_gaussian_blur, apply_highpass, subtract_background
from .basis import SpectralBasis, mix_bands
from .cells import to_pixels
from .conditioning import apply_soft_clip
from .unet import init_zeros

MOTION_STRIDE = 4  # of the network; the origin and size of its input are multiples of this
# Lengths in MS pixels, chosen on training scenes with simulated traffic.
DETAIL_SIGMA = 2.0  # of the network's high-pass filter; about a vehicle's length
BACKGROUND_SIGMA = 1.3  # a wider one reaches from the road to its surroundings
COLOR_RADIUS = 6  # from an object in the PAN to the same object in the MS


class Motion(NamedTuple):
    """Weights from 0 to 1 per MS pixel."""

    gate: Tensor  # a moving object covers the pixel in either image
    fringe: Tensor  # the remaining color is a fringe between bands with different exposure times

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Motion":
        """The gate is exactly 0 below a probability of 0.25, and 1 above 0.75."""
        moving, fringe = logits.sigmoid().split(1, 1)
        return cls((2 * moving - 0.5).clamp(0, 1), fringe)


class MotionHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(8, width, 4, stride=2, padding=1)
        self.down = nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)
        self.middle = nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.decode = nn.Conv2d(width, width, 3, padding=1)
        self.head = init_zeros(nn.Conv2d(width, 4 * len(Motion._fields), 1))
        nn.init.constant_(self.head.get_parameter("bias")[:4], -4)  # no motion until trained

    def forward(self, pan_low: Tensor, residual: Tensor, basis: SpectralBasis) -> Tensor:
        """Return the logits of `Motion`. The arguments are those of `NetworkInput`."""
        features = _compute_features(pan_low, residual, basis)
        fine = self.embed(features.contiguous(memory_format=torch.channels_last)).relu_()
        coarse = self.down(fine).relu_()
        fine = fine + self.up(coarse + self.middle(coarse).relu_())
        return to_pixels(self.head(fine + self.decode(fine).relu_()), 2)


def _compute_features(pan_low: Tensor, residual: Tensor, basis: SpectralBasis) -> Tensor:
    """Return brightness and color details, relative to the local contrast and to the scene's."""
    components = mix_bands(basis.analysis[:, :3], residual)
    details = apply_highpass(torch.cat([pan_low, components], 1), DETAIL_SIGMA)
    pan, whitened = details.tensor_split([1], 1)
    scales = basis.scales[:, :3, None, None]
    mismatch, color = (whitened * scales).tensor_split([1], 1)
    energy = pan.square() + (pan + mismatch).square() + color.square().sum(1, True)
    contrast = (apply_gaussian_blur(energy, 1.0) + 0.02).sqrt()
    relative = torch.cat([pan, 2 * mismatch, 3 * color], 1) * (2 / contrast)
    local = apply_soft_clip(torch.cat([relative, whitened[:, :2] / 2], 1))
    return torch.cat([local, contrast.log(), (scales[:, :1].log() + 1).expand_as(pan)], 1)


def compensate_motion(
    pan_low: Tensor, residual: Tensor, basis: SpectralBasis, motion: Motion
) -> tuple[Tensor, Tensor]:
    """Return the change of the MS that moves objects to the PAN's time, and its weight."""
    gate, images = motion.gate, torch.cat([pan_low, residual * basis.is_sharpened], 1)
    d_pan, d_residual = subtract_background(images, BACKGROUND_SIGMA, gate).tensor_split([1], 1)
    mismatch = mix_bands(basis.analysis[:, :1] * basis.scales[:, :1, None], d_residual)
    d_ms, chroma = d_pan + mismatch, d_residual.addcmul(basis.injection_gain, mismatch, value=-1)
    # The regression is weighted by |d_ms|, so that it follows the object and not its background.
    instrument, d_pan_squared = d_ms * d_ms.abs(), d_pan.square()
    residual_squared = (d_residual / basis.ms_scale).square().mean(1, True)
    terms = residual_squared, d_pan_squared, d_pan_squared * d_pan.abs(), instrument * d_ms
    sums = apply_box_sum(gate * torch.cat([*terms, instrument * chroma], 1), COLOR_RADIUS)
    residual_energy, pan_energy, pan_cubes, ms_cubes, products = sums.tensor_split([1, 2, 3, 4], 1)
    pan_cubes, ms_cubes = pan_cubes + 0.05, ms_cubes + 0.05
    color = products / ms_cubes  # c minus the injection gains, which the residual excludes
    # The scene's band weights misjudge the brightness of vivid paint, which is therefore measured
    # against the PAN. For gray paint, that measurement would add more noise than it removes.
    vividness = (color / basis.ms_scale).square().mean(1, True)
    excess = (((ms_cubes / pan_cubes) ** (1 / 3)).clamp(0.5, 2) - 1) * vividness / (vividness + 0.1)
    change = (basis.injection_gain + color) * mismatch.addcmul(excess, d_pan, value=-1)
    change = change.addcmul(motion.fringe, chroma.addcmul(color, d_ms, value=-1))
    # Moving a gray object leaves twice its energy in the residual. Beyond 10 to 20 times, which
    # allows for vivid paint, the PAN shows no such object, as at a fire.
    weight = gate * (2 - residual_energy / (10 * pan_energy + 1e-6)).clamp(0, 1)
    return change * -weight, weight
