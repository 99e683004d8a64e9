"""The output heads on the U-Net's features: x0, the residual attenuation and the expected error."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .basis import COMPONENT_COUNT
from .cells import (
    CELL_PIXELS,
    add_pointwise_conv,
    addcmul_in_place,
    apply_pointwise_conv,
    pool_cells,
)
from .conditioning import MS_FEATURE_COUNT, PAN_FEATURE_COUNT, SCENE_FEATURE_COUNT, Conditioning
from .unet import init_zeros

SHARED_PATTERN_COUNT = 3  # multiplied by slope, gradient_x and gradient_y
INITIAL_SLOPE_GAIN = 0.6  # an untrained network injects this fraction of the local slope
ERROR_WIDTH = 48
RESIDUAL_FEATURE_INDEX = 2  # the scene feature that holds the log scale of the brightness residual
# That feature at a scale of 0.5. MS artifacts explain a residual up to this size; a larger one
# means that the PAN covers wavelengths outside the bands.
MAX_ARTIFACT_FEATURE = 0.8


class PredictionHead(nn.Module):
    """Predicts x0 as a 4 x 4 pattern per component, plus spectral features times shared patterns.

    The shared terms treat all components alike, so they generalize across sensors. The patterns
    are scaled by `texture`; otherwise they would repeat as a visible grid in flat areas.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain_head = init_zeros(nn.Conv2d(width, COMPONENT_COUNT + 2, 1, bias=False))
        pattern_count = COMPONENT_COUNT + SHARED_PATTERN_COUNT
        self.pattern_head = nn.Parameter(torch.zeros(pattern_count * CELL_PIXELS, width))

    def forward(self, features: Tensor, conditioning: Conditioning, size: int) -> Tensor:
        """Return `pool_cells(x0, size)` without computing x0 at full resolution."""
        weight = pool_cells(self.pattern_head[None], size)[0]
        weight = torch.cat([weight, self.gain_head.weight.flatten(1)])
        sizes = COMPONENT_COUNT * size**2, *SHARED_PATTERN_COUNT * [size**2], COMPONENT_COUNT, 1, 1
        outputs = apply_pointwise_conv(weight, features).split(list(sizes), 1)
        x_0, *patterns, gain, chroma_gain, slope_gain = outputs
        gain = gain.addcmul(chroma_gain, conditioning.chromaticity)
        gain.addcmul_(slope_gain + INITIAL_SLOPE_GAIN, conditioning.slope)
        x_0 = x_0.unflatten(1, (COMPONENT_COUNT, -1))
        spectra = conditioning.slope, conditioning.gradient_x, conditioning.gradient_y
        for spectrum, pattern in zip(spectra, patterns, strict=True):
            x_0 = addcmul_in_place(x_0, spectrum[:, :, None], pattern[:, None])
        texture = conditioning.texture[:, None]
        x_0 = x_0 * texture if x_0.requires_grad else x_0.mul_(texture)
        pan_detail = pool_cells(conditioning.pan_detail, size)
        return addcmul_in_place(x_0, gain[:, :, None], pan_detail[:, None]).flatten(1, 2)


class ResidualGateHead(nn.Module):
    """Predicts the attenuation: the fraction of the high-frequency MS residual that is artifact.

    There is one channel per component, and a last one for the spectra outside their span.
    """

    def __init__(self, width: int, min_attenuation: float) -> None:
        super().__init__()
        self.min_attenuation = min_attenuation
        self.local_head = init_zeros(nn.Conv2d(width, COMPONENT_COUNT + 1, 1, bias=False))
        self.scene_head = init_zeros(nn.Linear(SCENE_FEATURE_COUNT + 1, COMPONENT_COUNT + 1))

    def forward(self, features: Tensor, conditioning: Conditioning) -> Tensor:
        scene_features = conditioning.scene_features
        excess = (scene_features[:, RESIDUAL_FEATURE_INDEX, None] - MAX_ARTIFACT_FEATURE).relu()
        scene_logit = self.scene_head(torch.cat([scene_features, excess], 1))[:, :, None, None]
        logit = apply_pointwise_conv(self.local_head.weight, features) + scene_logit
        attenuation = self.min_attenuation + (1 - self.min_attenuation) * logit.sigmoid_()
        # Color that follows the PAN is no artifact, even if it is as periodic as crop rows.
        return attenuation.minimum(1 - F.pad(conditioning.coherence.square(), (0, 0, 0, 0, 1, 1)))


class ErrorHead(nn.Module):
    """Predicts the RMS error per component and cell. Fusion runs it only for the quality layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        feature_count = width + PAN_FEATURE_COUNT + MS_FEATURE_COUNT + SCENE_FEATURE_COUNT
        self.hidden = nn.Sequential(
            nn.Conv2d(feature_count + 2 * COMPONENT_COUNT + 1, ERROR_WIDTH, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(ERROR_WIDTH, ERROR_WIDTH, 3, padding=1),
            nn.ReLU(inplace=True),
        )
        self.head = init_zeros(nn.Conv2d(ERROR_WIDTH, COMPONENT_COUNT, 1))

    def forward(
        self, features: Tensor, conditioning: Conditioning, x_0: Tensor, attenuation: Tensor
    ) -> Tensor:
        scene = conditioning.scene_features[:, :, None, None].expand(-1, -1, *features.shape[2:])
        x_0_rms = x_0.detach().unflatten(1, (COMPONENT_COUNT, -1)).square().mean(2).sqrt()
        inputs = conditioning.pan_features, conditioning.ms_features, scene, x_0_rms, attenuation
        # Detached, so that the calibration loss does not change the fusion itself.
        features, stacked = features.detach(), torch.cat(inputs, 1).detach()
        # The first layer is applied in two parts, whose inputs have different memory formats.
        layer = self.hidden[0]
        weights = layer.get_parameter("weight").tensor_split([features.shape[1]], 1)
        hidden = F.conv2d(features, weights[0], layer.get_parameter("bias"))
        log_error = self.head(self.hidden[1:](add_pointwise_conv(hidden, weights[1], stacked)))
        return (log_error.float() - 1).clamp_max(3).exp() * conditioning.contrast
