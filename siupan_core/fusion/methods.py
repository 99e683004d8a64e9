"""The fusion methods, diffusion and adaptive Gram-Schmidt, and the tile that they take as input."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Image, Pair
from ..image.tensors import gather_valid_pixels, may_contain_true, read_padded, upload_tensor
from ..model.basis import SpectralBasis, mix_bands
from ..model.cells import CELL_SIZE, to_cell_box
from ..model.conditioning import NetworkInput, prepare_network_input
from ..model.diffusion import get_tiled_noise
from ..model.network import INPUT_ALIGNMENT, FusionNetwork
from ..model.reconstruction import run_network
from ..registration.samples import AlignedSamples
from ..runtime.devices import get_module_on_device
from ..sensor.filters import apply_gaussian_blur
from ..sensor.geometry import SensorGeometry, WindowGeometry
from ..sensor.regression import regress_pan_on_bands
from ..sensor.resampler import crop_resampler, get_full_ms_box

STEP_MARGIN = 5  # PAN pixels of boundary effect per U-Net pass
DECONVOLUTION_MARGIN_MS_PIXELS = 8  # with 5, the tiling changes 16-bit values by up to 12
MATCHING_SIGMA_MS_PIXELS = 2.0  # the widest Gaussian that fits the halo


MaskedTensor = tuple[Tensor, Tensor | None]  # as `read_padded` returns


class HostTile(NamedTuple):
    """The pixels of one tile and its halo, as read into CPU memory."""

    box: Box  # in PAN pixels of the scene
    context: Box  # `box` plus the halo
    valid: Tensor | None  # (rows, columns) of `box`
    pan: MaskedTensor  # the part of `context` that is inside the image
    ms: MaskedTensor
    guides: MaskedTensor | None  # over `context`, if the PAN is the mean of several bands
    ms_bounds: Box  # the whole MS image, relative to `ms`
    geometry: WindowGeometry  # of `ms` relative to `context`


class Tile(NamedTuple):
    """A tile that is ready for fusion. Tensors outside `host` are on the compute device."""

    host: HostTile
    inputs: NetworkInput  # covers the context, with the MS resampled to a regular grid
    ms_valid: Tensor | None  # on that regular grid
    raw_ms: Tensor  # as read, before resampling
    motion_gate: Tensor | None = None  # on the regular grid: the weight of the motion correction

    @property
    def inner_box(self) -> Box:
        """The tile relative to its context."""
        return self.host.box.relative_to(self.host.context)

    @property
    def full_box(self) -> Box:
        """The context relative to itself."""
        return Box(0, 0, *self.host.context.shape)

    def expand_ms_box(self, ms_box: Box, margin: int) -> Box:
        """Add `margin` to `ms_box`, and clip it to the tile's MS grid."""
        return ms_box.add_margin(margin).intersection(get_full_ms_box(self.inputs.resampler))

    def sample_nearest(self, values: Tensor, bands: Sequence[int]) -> Tensor:
        """Resample `bands` of `values`, on the grid of `raw_ms`, to the tile's nearest pixels."""
        host = self.host
        return host.geometry.sample_nearest(values, self.inner_box, host.ms_bounds, bands)[0]


def read_tile(
    pair: Pair,
    geometry: SensorGeometry,
    box: Box,
    halo: int,
    guides: Image | None = None,
    pinned: bool = False,
) -> HostTile | None:
    """Read `box` without using the GPU; return None if no pixel is valid in both images."""
    pan_box = box.add_margin(halo).align_to_grid(INPUT_ALIGNMENT).intersection(pair.pan.box)
    context = pan_box.align_to_grid(INPUT_ALIGNMENT)
    ms_box, window = geometry.locate_window(context, pan_box)
    _, ms_valid = ms = read_padded(pair.ms, ms_box, pinned)
    ms_bounds, valid = pair.ms.box.relative_to(ms_box), None
    if ms_valid is not None:
        valid = window.sample_nearest(ms_valid, box.relative_to(context), ms_bounds)[0, 0]
        if not may_contain_true(valid):
            return None
    _, pan_valid = pan = read_padded(pair.pan, pan_box, pinned)
    if pan_valid is not None:
        valid = intersect_masks(valid, pan_valid[0, 0, *box.relative_to(pan_box).slices])
        if valid is not None and not may_contain_true(valid):
            return None
    valid = None if valid is None or valid.numpy().all() else valid
    guide_values = None if guides is None else read_padded(guides, context, pinned)
    return HostTile(box, context, valid, pan, ms, guide_values, ms_bounds, window)


def upload_masked(image: MaskedTensor, device: torch.device) -> MaskedTensor:
    """Return the values as float32, and the mask, on `device`."""
    values, valid = image
    return upload_tensor(values, device).float(), None if valid is None else upload_tensor(
        valid, device
    )


def prepare_tile(host: HostTile, basis: SpectralBasis, device: torch.device) -> Tile:
    """Move `host` to `device`, fill its nodata, and resample its MS to a regular grid."""
    (pan, pan_valid), (ms, ms_valid) = (upload_masked(x, device) for x in (host.pan, host.ms))
    (rows, columns), window = host.context.shape, host.geometry
    if any(padding := (0, columns - pan.shape[3], 0, rows - pan.shape[2])):
        pan = F.pad(pan, padding, mode="replicate")
        if pan_valid is not None:
            pan_valid = F.pad(pan_valid.float(), padding, mode="replicate") > 0
    basis = SpectralBasis._make(upload_tensor(tensor, device) for tensor in basis)
    inputs = prepare_network_input(pan, ms, window, basis, pan_valid, ms_valid)
    return Tile(host, inputs, None if ms_valid is None else window.resample_mask(ms_valid), ms)


class Estimate(NamedTuple):
    """The output of a fusion method, in the units of the MS."""

    bands: Tensor  # (1, bands, rows, columns) of the requested box
    error: Tensor | None = None  # expected RMS error per band and cell, over the whole context


class FusionMethod(Protocol):
    receptive_radius: int  # PAN pixels
    extra_channels: int  # working memory, as a number of full-resolution channels

    def __call__(self, tile: Tile, box: Box, with_error: bool) -> Estimate:
        """Fuse `box`, which is relative to the tile's context."""


class DiffusionMethod:
    """SIUPan: DDIM sampling with the fusion network."""

    def __init__(self, network: FusionNetwork, steps: int, seed: int) -> None:
        self.network, self.steps, self.seed = network, steps, seed
        # Attention propagates a boundary effect by two attention windows.
        self.receptive_radius = 96 if steps <= 6 else 128
        self.extra_channels = network.config.fine_width // 8

    def __call__(self, tile: Tile, box: Box, with_error: bool) -> Estimate:
        inputs, full_box = tile.inputs, tile.full_box
        filter_margin = math.ceil(DECONVOLUTION_MARGIN_MS_PIXELS * max(inputs.resampler.ratio))
        margin = max(STEP_MARGIN * (self.steps + 2), filter_margin)
        region = box.add_margin(margin).align_to_grid(2 * CELL_SIZE).intersection(full_box)
        cells, context = to_cell_box(region), to_cell_box(tile.host.context)
        corner, device = (context.top + cells.top, context.left + cells.left), inputs.pan.device
        noise = get_tiled_noise(self.seed, self.network.state_channels, corner, cells.shape, device)
        network = get_module_on_device(self.network, device)
        bands, _, error = run_network(
            network, inputs, noise, self.steps, with_error=with_error, region=region
        )
        if error is not None:
            bottom, right = context.shape[0] - cells.bottom, context.shape[1] - cells.right
            error = F.pad(error, (cells.left, right, cells.top, bottom), mode="replicate")
        return Estimate(bands[..., *box.relative_to(region).slices], error)


class GramSchmidtMethod:
    """GSA (Aiazzi, Baronti and Selva, 2007) on the registered pair. It has no error estimate."""

    receptive_radius, extra_channels = 0, 1

    def __init__(self, samples: AlignedSamples, basis: SpectralBasis) -> None:
        images = basis.normalize_pan(samples.pan_low), samples.ms - basis.ms_mean
        values = gather_valid_pixels(torch.cat(images, 1), samples.valid).double()
        values -= values.mean(1, True)
        # Standardize the bands, so that one ridge suits all of them.
        std = values[1:].std(1, correction=0)
        std = torch.where(std > 0, std, 1)
        values[1:] /= std[:, None]
        gram = values @ values.T
        weights = regress_pan_on_bands(gram, 1e-9)
        covariance = gram[1:, 1:] @ weights  # of each band with the intensity
        gains = std * covariance / (weights @ covariance + 1e-30)
        self.gains = gains.float().view(1, -1, 1, 1)
        self.weights = (weights / std).float().view(1, 1, -1)

    def __call__(self, tile: Tile, box: Box, with_error: bool) -> Estimate:
        inputs, mean = tile.inputs, tile.inputs.basis.ms_mean
        weights, gains = (upload_tensor(x, mean.device) for x in (self.weights, self.gains))
        intensity = mix_bands(weights, inputs.ms - mean)
        # Matching the PAN to the intensity locally, not only over the scene, preserves the means.
        intensity -= apply_gaussian_blur(intensity - inputs.pan_low, MATCHING_SIGMA_MS_PIXELS)
        chroma = inputs.ms.addcmul(gains, intensity, value=-1)
        fused = crop_resampler(inputs.resampler, box).upsample(chroma)
        return Estimate(fused.addcmul_(gains, inputs.pan[..., *box.slices]))
