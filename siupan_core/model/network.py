"""The fusion network, which runs MSDI once and the U-Net at every DDIM step.

The sampler's state is the paper's x_t relative to the proxy, x_t - sqrt(alpha_bar) x̂0, which obeys
the same equations. Its x0 is therefore a correction to the initial estimate, in the spectral basis
and in units of local contrast. The U-Net's input is a pooled x_t and DDIM is linear, so only the
last x0 is computed at full resolution.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ..image.box import Box
from .basis import COMPONENT_COUNT
from .cells import CELL_PIXELS, CELL_SIZE
from .conditioning import MS_FEATURE_COUNT, PAN_FEATURE_COUNT, SCENE_FEATURE_COUNT, Conditioning
from .diffusion import sample_ddim
from .heads import ErrorHead, PredictionHead, ResidualGateHead
from .msdi import ATTENTION_WINDOW_CELLS, MSDI
from .unet import FusionConfig, UNet

# The origin and the size of the input must be multiples of this number of PAN pixels.
INPUT_ALIGNMENT = CELL_SIZE * ATTENTION_WINDOW_CELLS


class FusionNetwork(nn.Module):
    def __init__(self, config: FusionConfig) -> None:
        super().__init__()
        self.config, self.state_channels = config, COMPONENT_COUNT * config.state_side**2
        width = config.fine_width
        # The names of the submodules are keys in the weights file.
        self.msdi = MSDI(PAN_FEATURE_COUNT, MS_FEATURE_COUNT, (width, config.coarse_width))
        self.unet = UNet(self.state_channels, SCENE_FEATURE_COUNT, config)
        self.readout = PredictionHead(width)
        self.doubt = ResidualGateHead(width, config.least_doubt)
        self.error = ErrorHead(width)
        self.delta = 0.5  # the RMS of x0 - x̂0 (equation 4), estimated during training
        self.precision = torch.float32  # the autocast dtype

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.delta, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.delta = float(state)

    def _autocast(self, device: torch.device) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(device.type, self.precision)

    def compute_injection(self, conditioning: Conditioning, cells: Box | None) -> list[Tensor]:
        """Return the features that every step injects into the U-Net, over `cells` if given."""
        with self._autocast(conditioning.contrast.device):
            fine, coarse = self.msdi(conditioning.pan_features, conditioning.ms_features, cells)
            fine = fine.contiguous(memory_format=torch.channels_last)
            return [self.unet.encode_injected(fine, conditioning.scene_features), coarse]

    def forward(
        self,
        conditioning: Conditioning,
        injected: list[Tensor],
        x_t: Tensor,
        steps: int,
        start: float,
        with_error: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return x0, the residual attenuation and, if `with_error`, the expected error, per cell.

        `injected` is cleared, to free its memory before the heads run.
        """
        scene_features = conditioning.scene_features
        features: Tensor | None = None

        def predict_pooled(x_t: Tensor, time: float) -> Tensor:
            nonlocal features
            features = self.unet(x_t, time, scene_features, injected, features, is_final=False)
            return self.readout(features, conditioning, self.config.state_side)

        with self._autocast(x_t.device):
            x_t, time = sample_ddim(predict_pooled, x_t, start, steps, self.delta)
            features = self.unet(x_t, time, scene_features, injected, features, is_final=True)
            injected.clear()
            x_0 = self.readout(features, conditioning, CELL_SIZE)
            attenuation = self.doubt(features, conditioning)
            if self.config.doubts_x_0:
                x_0 = x_0 * (1 - attenuation[:, :COMPONENT_COUNT]).repeat_interleave(CELL_PIXELS, 1)
            error = self.error(features, conditioning, x_0, attenuation) if with_error else None
        return x_0, attenuation, error
