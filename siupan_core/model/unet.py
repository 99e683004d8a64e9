"""The time-conditioned, two-level U-Net whose features predict x0 (section 2.2)."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cells import add_pointwise_conv

Layer = TypeVar("Layer", bound=nn.Module)

EMBEDDING_WIDTH = 64
ACTIVATION_FLOOR = -0.3  # a negative ReLU floor lets a residual block subtract as well as add


@dataclass(frozen=True)
class FusionConfig:
    """The architecture. The field names are keys in the header of the weights file."""

    fine_width: int = 32
    coarse_width: int = 64
    encoder_blocks: int = 1
    middle_blocks: int = 1
    decoder_blocks: int = 1
    state_side: int = 2  # each cell of x_t is pooled to this size per axis
    outer_blocks_once: bool = True  # run the encoder before sampling, the decoder in the last step
    least_doubt: float = -0.5  # minimum attenuation; negative values offset deconvolution damping
    doubts_x_0: bool = False  # also attenuate x0, for networks trained without MS artifacts
    motion_width: int = 0  # of the motion head; 0 if there is none


def init_zeros(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ResBlock(nn.Module):
    """Half of SR3's block, without group normalization, which would depend on the tile.

    The embedding sets a FiLM scale and bias, and the time interpolates between an early and a late
    kernel. For a single image, all of these fold into one convolution.
    """

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        kernel = torch.randn(width, width, 3, 3) / (27 * width * depth) ** 0.5
        self.early, self.late = nn.Parameter(kernel), nn.Parameter(kernel.clone())
        self.film_head = init_zeros(nn.Linear(EMBEDDING_WIDTH, 2 * width))

    def forward(self, features: Tensor, time: float, embedding: Tensor) -> Tensor:
        kernel = self.late.lerp(self.early, max(2 * time - 1, 0))
        scale, bias = self.film_head(embedding)[:, :, None, None].chunk(2, 1)
        if len(embedding) == 1:
            update = F.conv2d(features, kernel * (1 + scale[0, :, None]), bias.flatten(), padding=1)
        else:
            update = torch.addcmul(bias, F.conv2d(features, kernel, padding=1), 1 + scale)
        update = torch.threshold_(update, ACTIVATION_FLOOR, ACTIVATION_FLOOR)
        return update + features if update.requires_grad else update.add_(features)


def _make_blocks(width: int, depth: int) -> nn.ModuleList:
    return nn.ModuleList(ResBlock(width, depth) for _ in range(depth))


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    """Return `fine` plus the nearest-neighbor 2x upsampling of `coarse`."""
    if fine.requires_grad:  # the backward pass of the broadcast below is slow
        return fine + F.interpolate(coarse, scale_factor=2)
    blocks = fine.permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    blocks.add_(coarse.permute(0, 2, 3, 1)[:, :, None, :, None])
    return fine


class UNet(nn.Module):
    def __init__(self, state_channels: int, scene_feature_count: int, config: FusionConfig) -> None:
        super().__init__()
        fine, coarse, width = config.fine_width, config.coarse_width, EMBEDDING_WIDTH
        self.outer_blocks_once = config.outer_blocks_once
        self.embed = nn.Sequential(
            nn.Linear(scene_feature_count + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.from_state = init_zeros(nn.Conv2d(state_channels, fine, 1, bias=False))
        self.memory = nn.Parameter(torch.zeros(fine, 1, 1))  # gate logits for the previous features
        self.encode = _make_blocks(fine, config.encoder_blocks)
        self.middle = _make_blocks(coarse, config.middle_blocks)
        self.decode = _make_blocks(fine, config.decoder_blocks)
        self.down = nn.Conv2d(fine, coarse, 2, stride=2)
        self.up = nn.Conv2d(coarse, fine, 1, bias=False)

    def _apply_blocks(
        self, blocks: nn.ModuleList, features: Tensor, time: float, scene_features: Tensor
    ) -> Tensor:
        embedding = self.embed(F.pad(scene_features, (0, 1), value=4 * time - 2))
        for block in blocks:
            features = block(features, time, embedding)
        return features

    def encode_injected(self, fine: Tensor, scene_features: Tensor) -> Tensor:
        """Apply the encoder to MSDI's `fine` features, unless it runs at every step."""
        if not self.outer_blocks_once:
            return fine
        return self._apply_blocks(self.encode, fine, 1.0, scene_features)

    def forward(
        self,
        x_t: Tensor,
        time: float,
        scene_features: Tensor,
        injected: list[Tensor],
        previous: Tensor | None,
        is_final: bool,
    ) -> Tensor:
        """Return the features for the heads; this may overwrite the `previous` step's."""
        if previous is None:
            fine = injected[0].clone()
        else:
            gate = self.memory.sigmoid().to(previous.dtype)
            out = None if torch.is_grad_enabled() else previous
            fine = torch.addcmul(injected[0], previous, gate, out=out)
        fine = add_pointwise_conv(fine, self.from_state.weight, x_t)
        if not self.outer_blocks_once:
            fine = self._apply_blocks(self.encode, fine, time, scene_features)
        coarse = self.down(fine).add_(injected[1])
        coarse = self._apply_blocks(self.middle, coarse, time, scene_features)
        fine = _add_upsampled(fine, self.up(coarse))
        if is_final or not self.outer_blocks_once:
            fine = self._apply_blocks(self.decode, fine, time, scene_features)
        return fine
