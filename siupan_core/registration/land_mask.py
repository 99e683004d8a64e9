"""Classification of clear land, and selection of the windows that have the most of it.

Water and cloud move between the PAN and MS exposures, so only land is registered. Land has color
texture, calm water has only noise, and waves have only brightness texture. Cloud is much brighter
than dark land. All thresholds are relative to the scene's own statistics.
"""

import logging
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import SiupanError
from ..image.box import Box
from ..image.pair import Pair
from ..image.tensors import gather_valid_pixels
from ..image.tiling import distribute_windows
from ..image.wrappers import MaskedImage
from ..sensor.filters import apply_highpass, dilate_mask
from ..sensor.geometry import SensorGeometry
from ..sensor.shift_field import NODE_SPACING, sum_cells
from .windows import MaskedBatch, find_overlap, read_windows

MAX_SAMPLED_BANDS = 4
DOWNSAMPLED_CELL_SIZE = NODE_SPACING // 2
NOISE_MARGIN = 1.2  # the multiple of the noise power that is subtracted from texture
MIN_LAND_CHROMA_FRACTION = 0.02  # of the texture's power; waves stay below it
REFERENCE_NODE_COUNT = 16  # more than one roof, and less than a small island
LAND_TEXTURE_FRACTION = 0.05  # of the reference nodes' chroma; more is certainly land
WATER_CHROMA_FRACTION = 0.15  # of the chroma fraction of certain land; less is waves
DARK_QUANTILES = 0.02, 0.2  # of brightness; both are on land up to two thirds cloud cover
CLOUD_RANGE_FACTOR = 2.5  # cloud exceeds the second quantile by this times their difference

WINDOW_SIZE_MS_PIXELS = 64
MAX_WINDOW_COUNT = 16
MIN_LAND_WINDOW_COUNT = 12  # with fewer, the next denser candidate grid is read
CANDIDATE_GRIDS = 5, 16, 48  # windows per axis; the last has no gaps up to 3072 MS pixels
MIN_WINDOW_LAND_FRACTION = 0.1  # relative to the best window's

logger = logging.getLogger(__name__)


def subsample_bands(ms: Tensor) -> Tensor:
    """Return at most `MAX_SAMPLED_BANDS` evenly spaced bands."""
    if ms.shape[1] <= MAX_SAMPLED_BANDS:
        return ms
    return ms[:, torch.linspace(0, ms.shape[1] - 1, MAX_SAMPLED_BANDS).round().long()]


def upsample_mask(mask: Tensor, factor: int, like: Tensor) -> Tensor:
    """Repeat each pixel `factor` times per axis, and crop the result to the shape of `like`."""
    rows, columns = like.shape[-2:]
    return torch.from_numpy(mask.numpy().repeat(factor, 3).repeat(factor, 2))[..., :rows, :columns]


def _compute_cell_power(highpass: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's power and its chroma: the power outside the first principal component."""
    power, squared_norm = torch.zeros(1), torch.zeros(1)
    for band in range(highpass.shape[1]):
        row = sum_cells(highpass[:, band : band + 1] * highpass[:, band:], DOWNSAMPLED_CELL_SIZE)
        power = power + row[:, :1]
        squared_norm = squared_norm + 2 * row.square().sum(1, True) - row[:, :1].square()
    # The covariance's Frobenius norm approximates its largest eigenvalue. The factor 1.001 keeps
    # chroma proportional to power in a grayscale scene.
    return power, 1.001 * power - squared_norm.sqrt()


class DownsampledBands(NamedTuple):
    """The sampled bands summed over 2 x 2 pixels, which weakens the fringes of band shifts."""

    sums: Tensor
    noise: Tensor  # the Haar diagonal coefficient: the noise of `sums`, with little signal
    valid: Tensor

    @classmethod
    def from_bands(cls, ms: Tensor, valid: Tensor) -> "DownsampledBands":
        ms, padding = subsample_bands(ms), (0, ms.shape[3] % 2, 0, ms.shape[2] % 2)
        ms, valid = (F.pad(x, padding) if any(padding) else x for x in (ms, valid))
        sums, differences = ms[:, :, ::2] + ms[:, :, 1::2], ms[:, :, ::2] - ms[:, :, 1::2]
        valid = valid[:, :, ::2] & valid[:, :, 1::2]
        valid = valid[..., ::2] & valid[..., 1::2]
        noise = (differences[..., ::2] - differences[..., 1::2]).mul_(valid)
        return cls(sums[..., ::2] + sums[..., 1::2], noise, valid)

    def compute_highpass(self, offset: Tensor) -> Tensor:
        """High-pass filter `sums`, subtracting `offset` first to limit float32 rounding errors."""
        return apply_highpass(self.sums - offset, 1.0, None if self.valid.all() else self.valid)

    def compute_brightness(self, highpass: Tensor, median: Tensor, deviation: Tensor) -> Tensor:
        """Return the mean of the standardized, low-pass bands."""
        return (self.sums - highpass).sub_(median).div_(deviation).mean(1, True)

    def measure_texture(self, highpass: Tensor, contrast: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minimum power and chroma over 3 x 3 cells, so that a shore counts as water."""
        power, chroma = _compute_cell_power(highpass / contrast)
        _, noise = _compute_cell_power(self.noise / contrast)
        count = sum_cells(self.valid.float(), DOWNSAMPLED_CELL_SIZE)
        negated = torch.cat([power, chroma - NOISE_MARGIN * noise], 1) / -count
        negated.masked_fill_(count == 0, -torch.inf)
        minimum = F.max_pool2d(negated, 3, 1, 1).neg_().masked_fill_(count == 0, 0).relu_()
        return minimum[:, :1], minimum[:, 1:]

    def has_texture(self) -> bool:
        """Return whether any band's high-pass amplitude exceeds its noise."""
        amplitude = self.compute_highpass(self.sums[..., :1, :1]).abs().sum((0, 2, 3))
        rounding = 1e-5 * self.sums.abs().sum((0, 2, 3))
        return bool((amplitude > NOISE_MARGIN * self.noise.abs().sum((0, 2, 3)) + rounding).any())

    def count_land_windows(self) -> int:
        """Return how many windows contain land, without using scene statistics."""
        highpass = self.compute_highpass(self.sums[..., :1, :1])
        power, chroma = self.measure_texture(highpass, highpass.abs().mean((2, 3), True) + 1e-30)
        land = chroma > MIN_LAND_CHROMA_FRACTION * power
        return int((land.float().mean((1, 2, 3)) > 0.25).sum())


@dataclass(frozen=True, eq=False)
class LandClassifier:
    """A scene's thresholds for water and cloud, in the units of `DownsampledBands`."""

    median: Tensor  # of each sampled band
    deviation: Tensor  # mean absolute, from `median`
    contrast: Tensor  # mean absolute high-pass value
    land_chroma: float  # a cell with at least this chroma is certainly land
    chroma_fraction: float  # the median chroma / power of those cells
    cloud_brightness: float

    @classmethod
    def from_bands(cls, bands: DownsampledBands) -> "LandClassifier":
        def sample_pixels(image: Tensor, mask: Tensor = bands.valid) -> Tensor:
            mask = mask if mask.any() else ~mask
            return gather_valid_pixels(image, mask, 20_000)[..., None, None]

        sums = sample_pixels(bands.sums)
        median = sums.median(1).values
        deviation = (sums - median[:, None]).abs().mean(1).clamp_min(1e-30)
        highpass = bands.compute_highpass(median)
        contrast = sample_pixels(highpass).abs().mean(1) + 1e-4 * deviation
        power, chroma = bands.measure_texture(highpass, contrast)
        top = chroma.flatten().topk(min(REFERENCE_NODE_COUNT, 1 + int((chroma > 0).sum()) // 4))
        land_chroma = LAND_TEXTURE_FRACTION * float(top.values[-1])
        land = chroma >= land_chroma
        land_pixels = upsample_mask(land, DOWNSAMPLED_CELL_SIZE, bands.valid) & bands.valid
        brightness = bands.compute_brightness(highpass, median, deviation)
        brightness = sample_pixels(brightness, land_pixels)
        threshold = torch.inf
        for _ in range(2):  # the second pass excludes most of the cloud
            low, high = brightness[brightness <= threshold].quantile(torch.tensor(DARK_QUANTILES))
            threshold = float(high + CLOUD_RANGE_FACTOR * (high - low))
        chroma_fraction = float((chroma / (power + 1e-20))[land].median())
        return cls(median, deviation, contrast, land_chroma, chroma_fraction, threshold)

    def _classify(self, bands: DownsampledBands) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cells of certain land, those of probable land, and the cloud-free pixels."""
        highpass = bands.compute_highpass(self.median)
        power, chroma = bands.measure_texture(highpass, self.contrast)
        certain = chroma >= self.land_chroma
        probable = certain | (chroma > WATER_CHROMA_FRACTION * self.chroma_fraction * power)
        brightness = bands.compute_brightness(highpass, self.median, self.deviation)
        bright = brightness > self.cloud_brightness
        return certain, probable, ~dilate_mask(bright & bands.valid, 1)

    def compute_land_fraction(self, bands: DownsampledBands) -> Tensor:
        """Return the fraction of each window that is certainly cloud-free land."""
        certain, _, cloud_free = self._classify(bands)
        land = upsample_mask(certain, DOWNSAMPLED_CELL_SIZE, cloud_free)
        return (land & cloud_free & bands.valid).float().mean((1, 2, 3))

    def compute_masks(self, ms: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cells that are not water, and the MS pixels that are too dark to be cloud."""
        _, land, cloud_free = self._classify(DownsampledBands.from_bands(ms, valid))
        return land, upsample_mask(cloud_free, 2, valid) & valid

    def compute_land_mask(self, ms: Tensor, valid: Tensor) -> Tensor:
        """Return the MS pixels that are neither water nor cloud."""
        land, cloud_free = self.compute_masks(ms, valid)
        return upsample_mask(land, NODE_SPACING, cloud_free) & cloud_free


class SelectedWindows(NamedTuple):
    boxes: list[Box]  # of the MS, equally sized, in descending order of land fraction
    classifier: LandClassifier
    ms: MaskedBatch


def _select_windows(
    pair: Pair, geometry: SensorGeometry, boxes: list[Box], fractions: Tensor
) -> list[Box]:
    """Rank `boxes` by land fraction. Only the best are read from the PAN, the larger image."""
    # A golden-ratio sequence breaks ties, which spreads the selection over the scene.
    tie_breaker = 0.01 * ((torch.arange(len(boxes)) * 0.618) % 1)
    order = (fractions.clamp_max(0.5) + tie_breaker).argsort(descending=True, stable=True)
    selected: dict[Box, float] = {}
    for index, fraction in zip(order.tolist(), fractions[order].tolist(), strict=True):
        is_sea = fraction < MIN_WINDOW_LAND_FRACTION * max(selected.values(), default=0)
        if len(selected) == MAX_WINDOW_COUNT or (is_sea and len(boxes) > MAX_WINDOW_COUNT):
            break
        pan_box = geometry.to_pan_box(boxes[index]).intersection(pair.pan.box)
        if pan_box.area and ((valid := pair.pan.read(pan_box).valid) is None or valid.any()):
            selected[boxes[index]] = fraction
    return list(selected)


def select_land_windows(
    pair: Pair, geometry: SensorGeometry, require_chroma: bool = True
) -> SelectedWindows:
    """Select windows by land fraction, from denser candidate grids until enough contain land.

    With `require_chroma`, a grid that may have only waves is not enough, nor is a grayscale one.
    """
    region, ratio, selection = find_overlap(pair, geometry), pair.placement.ratio, None
    grids = (distribute_windows(region, n, WINDOW_SIZE_MS_PIXELS, ratio) for n in CANDIDATE_GRIDS)
    for candidates, _ in groupby(grids):  # in a small scene, the grids are equal
        reads = ((box, read_windows(pair.ms, [box])) for box in candidates)
        if windows := {box: DownsampledBands.from_bands(*ms) for box, ms in reads if ms[1].any()}:
            bands = DownsampledBands(*map(torch.cat, zip(*windows.values(), strict=True)))
            classifier = LandClassifier.from_bands(bands)
            fractions = classifier.compute_land_fraction(bands)
            boxes = _select_windows(pair, geometry, list(windows), fractions)
            selection = (boxes, classifier) if boxes else selection
            land_count = bands.count_land_windows() if require_chroma else len(boxes)
            if min(len(boxes), land_count) >= MIN_LAND_WINDOW_COUNT:
                break
    if selection is None:
        raise create_no_overlap_error(pair)
    logger.debug("Selected %d of %d windows", len(selection[0]), len(candidates))
    return SelectedWindows(*selection, read_windows(pair.ms, selection[0]))


def create_no_overlap_error(pair: Pair) -> SiupanError:
    pan = pair.pan
    if isinstance(pan, MaskedImage) and (fraction := pan.estimate_excluded_fraction()) > 0.5:
        return SiupanError(
            f"The mask '{pan.excluded.name}' covers {fraction:.0%} of the scene, which leaves no "
            "pixels to measure; use a mask that is zero on the pixels to keep. A QA band is "
            "nonzero everywhere, and cloud_mask (--cloud-mask) decodes it."
        )
    return SiupanError(
        f"'{pair.pan.name}' and '{pair.ms.name}' have no valid pixels in common; check their "
        "nodata values and extents, or clip them if they are very large and mostly nodata."
    )
