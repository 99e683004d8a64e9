"""Multi-scale detail injection (section 2.2.2): cross-attention between PAN and MS features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..image.box import Box
from .cells import add_product_in_place

# Attention windows are aligned to the scene's grid, so the result does not depend on the tiling.
ATTENTION_WINDOW_CELLS = 8
KEY_COUNT = 8


def _split_windows(features: Tensor, size: int) -> Tensor:
    """Reshape (batch, channels, rows, columns) to (windows, pixels, channels)."""
    blocks = features.permute(0, 2, 3, 1).unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return blocks.transpose(2, 3).reshape(-1, size * size, features.shape[1])


def _merge_windows(streams: list[Tensor], batch: int, shape: tuple[int, int], size: int) -> Tensor:
    """Invert `_split_windows` and concatenate the channels of `streams`, with a single copy."""
    rows, columns = shape
    blocks = (x.view(batch, rows // size, columns // size, size, size, -1) for x in streams)
    merged = torch.cat([x.transpose(2, 3) for x in blocks], 5)
    return merged.reshape(batch, rows, columns, -1).permute(0, 3, 1, 2)


class LinearCrossAttention(nn.Module):
    """The parameters of the paper's E(input, context) = softmax(Q) (softmax(K)ᵀ V)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(KEY_COUNT, width) / width**0.5)
        self.key = nn.Parameter(torch.randn(KEY_COUNT, width) / width**0.5)
        self.value = nn.Linear(width, width, bias=False)


def attend_mutually(
    streams: Sequence[Tensor], attentions: Sequence[LinearCrossAttention]
) -> list[Tensor]:
    """Add E(stream, the other stream) to both `streams`, which are (windows, pixels, channels).

    They are overwritten unless autograd needs them.
    """
    queries, summaries = [], []
    for x, own, other in zip(streams, attentions, attentions[::-1], strict=True):
        # One product over all windows is twice as fast as a batch of small ones.
        logits = torch.cat([own.query, other.key]) @ x.flatten(0, 1).T
        query, key = logits.view(2, KEY_COUNT, *x.shape[:2])
        queries.append(query.softmax(0).permute(1, 2, 0))
        # V is linear in the context, so it is cheaper to project after pooling.
        summaries.append(other.value(key.softmax(2).transpose(0, 1) @ x))
    return list(map(add_product_in_place, streams, queries, summaries[::-1]))


class ConvEmbedding(nn.Module):
    """Convolution, batch normalization and LeakyReLU."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width, momentum=0.02)

    def forward(self, image: Tensor) -> Tensor:
        norm, image = self.norm, image.contiguous(memory_format=torch.channels_last)
        if norm.training or norm.running_mean is None or norm.running_var is None:
            return F.leaky_relu_(norm(self.conv(image)), 0.1)
        # Fold the normalization into the kernel. torch's fuse_conv_bn_weights would detach the
        # gradients, which training needs after it freezes the statistics.
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = self.conv.weight * gain.view(-1, 1, 1, 1)
        bias = norm.bias - gain * norm.running_mean
        return F.leaky_relu_(F.conv2d(image, weight, bias, padding=1), 0.1)


class MSDILevel(nn.Module):
    def __init__(self, pan_channels: int, ms_channels: int, width: int, window_size: int) -> None:
        super().__init__()
        self.window_size = window_size
        self.pan, self.ms = ConvEmbedding(pan_channels, width), ConvEmbedding(ms_channels, width)
        self.pan_from_ms = LinearCrossAttention(width)
        self.ms_from_pan = LinearCrossAttention(width)

    def forward(self, pan: Tensor, ms: Tensor, box: Box) -> Tensor:
        """Return the features over `box`, which consists of whole windows."""
        context, size = box.add_margin(1).intersection(Box(0, 0, *pan.shape[2:])), self.window_size
        pan, ms = (
            _split_windows(
                embed(x[..., *context.slices])[..., *box.relative_to(context).slices], size
            )
            for embed, x in ((self.pan, pan), (self.ms, ms))
        )
        streams = attend_mutually((pan, ms), (self.pan_from_ms, self.ms_from_pan))
        return _merge_windows(streams, len(pan) * size**2 // box.area, box.shape, size)


class MSDI(nn.Module):
    """Computes the feature maps that are injected into the U-Net's fine and coarse levels."""

    def __init__(self, pan_channels: int, ms_channels: int, widths: tuple[int, int]) -> None:
        super().__init__()
        fine, coarse = widths[0] // 2, widths[1] // 2  # each stream supplies half the channels
        first = MSDILevel(pan_channels, ms_channels, fine, ATTENTION_WINDOW_CELLS)
        second = MSDILevel(fine, fine, coarse, ATTENTION_WINDOW_CELLS // 2)
        self.levels = nn.ModuleList([first, second])

    def forward(self, pan: Tensor, ms: Tensor, cells: Box | None = None) -> list[Tensor]:
        """Return both maps over `cells`, computing only the windows that they depend on."""
        full_box = Box(0, 0, *pan.shape[2:])
        cells = cells or full_box
        coarse_box = cells.align_to_grid(ATTENTION_WINDOW_CELLS)
        fine_box = coarse_box.add_margin(ATTENTION_WINDOW_CELLS).intersection(full_box)
        fine = self.levels[0](pan, ms, fine_box)
        pooled = F.avg_pool2d(fine, 2).chunk(2, 1)
        coarse = self.levels[1](*pooled, _halve_box(coarse_box.relative_to(fine_box)))
        return [
            fine[..., *cells.relative_to(fine_box).slices],
            coarse[..., *_halve_box(cells.relative_to(coarse_box)).slices],
        ]


def _halve_box(box: Box) -> Box:
    return Box(*(edge // 2 for edge in box))
