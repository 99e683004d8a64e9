"""The translation error estimation module, TEM (section 2.3).

Its inputs are the degraded PAN and an intensity image at the MS resolution, so one set of weights
applies to every ratio and band count. Shifts are in MS pixels.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..sensor import filters
from ..sensor.geometry import sample_grid

MAX_SHIFT_MS_PIXELS = 2.25  # per axis


def prepare_tem_inputs(pan_low: Tensor, ms: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalized detail of the PAN and of the MS intensity, for windows of one scene."""
    images = filters.standardize_bands(torch.cat([pan_low, ms], 1), valid)
    details = filters.normalize_rms(filters.apply_highpass(images, 3.0, valid))
    # The regression uses blurred detail, which stays correlated when the images are misregistered.
    blurred = (filters.compute_masked_mean(details, 1.5, valid) * valid).transpose(0, 1).flatten(1)
    moments = blurred @ blurred.T
    ridge = (0.05 * moments[1:, 1:].trace() + 1e-9) * torch.eye(ms.shape[1], device=ms.device)
    weights = torch.linalg.solve(moments[1:, 1:] + ridge, moments[0, 1:])
    intensity = filters.normalize_rms(torch.einsum("b,nbhw->nhw", weights, details[:, 1:])[:, None])
    pan = filters.normalize_contrast(details[:, :1], valid)
    return pan, filters.normalize_contrast(intensity, valid)


def translate_images(images: Tensor, shifts: Tensor) -> Tensor:
    """Translate each image by its (dx, dy) with bilinear sampling (equations 16 and 17)."""
    size = shifts.new_tensor([images.shape[-1], images.shape[-2]])
    identity = torch.eye(2, device=shifts.device).expand(len(shifts), 2, 2)
    affine = torch.cat([identity, (-2 * shifts / size)[..., None]], 2)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return sample_grid(images, grid, "bilinear")


def _make_conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.LeakyReLU(0.1, inplace=True))


class TEM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pan_extractor, self.ms_extractor = _make_conv_block(1, 16), _make_conv_block(2, 16)
        self.mid_block = nn.Sequential(_make_conv_block(32, 16), _make_conv_block(16, 32))
        pool = nn.AvgPool2d(3, stride=2, padding=1)
        down_blocks = (nn.Sequential(pool, _make_conv_block(32, 32)) for _ in range(3))
        self.down_blocks = nn.Sequential(*down_blocks)
        self.head = nn.Conv2d(32, 2, 1, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, pan: Tensor, ms: Tensor) -> Tensor:
        """Return the shift (batch, 2) that aligns each `ms` with its `pan`."""
        stacked = torch.cat([ms, pan], 1).contiguous(memory_format=torch.channels_last)
        features = torch.cat([self.pan_extractor(stacked[:, 1:]), self.ms_extractor(stacked)], 1)
        local_shifts: Tensor = self.head(self.down_blocks(self.mid_block(features)))
        return 1.5 * MAX_SHIFT_MS_PIXELS * local_shifts.tanh().mean((2, 3))
