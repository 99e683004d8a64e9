"""Selection of the regions to score and display, at a cost independent of the scene size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..image.box import Box
from ..image.pair import Pair
from ..image.tensors import gather_valid_pixels, read_padded
from ..image.tiling import distribute_windows
from ..registration.land_mask import select_land_windows
from ..sensor.filters import apply_highpass
from ..sensor.geometry import SensorGeometry
from .images import OffsetImage

REGION_COUNT, REGION_SIZE = 4, 256  # scored at full resolution; the size is in PAN pixels
CROP_SIZE = 160  # the center of a region, which the reports display
SHARPNESS_SIGMAS = 0.8, 6.0  # PAN pixels; sharpness is the ratio of these two high-pass details
MIN_SPECTRAL_DISTANCE = 0.01  # relative; among more similar regions, texture alone decides


def find_land_boxes(pair: Pair, geometry: SensorGeometry) -> list[Box]:
    """Return PAN windows on textured, cloud-free land, distributed over the scene."""
    boxes = select_land_windows(pair, geometry).boxes
    return [geometry.crop_to_box(geometry.to_pan_box(box)).to_pan_box(box) for box in boxes]


def get_square_at(column: float, row: float, size: int, bounds: Box) -> Box:
    """Return the square centered on a point, moved and if necessary cropped to fit `bounds`."""
    top = max(min(round(row - size / 2), bounds.bottom - size), bounds.top)
    left = max(min(round(column - size / 2), bounds.right - size), bounds.left)
    return Box(top, left, top + size, left + size).intersection(bounds)


def get_center_square(box: Box, size: int, bounds: Box | None = None) -> Box:
    column, row = (box.left + box.right) / 2, (box.top + box.bottom) / 2
    return get_square_at(column, row, size, bounds or box)


def _compute_region_features(
    pair: Pair, geometry: SensorGeometry, images: Sequence[OffsetImage], box: Box
) -> Tensor:
    """Return the valid fraction, the texture, the sharpness and the MS band means of `box`."""
    pan, pan_valid = read_padded(pair.pan, box)
    ms, ms_valid = read_padded(pair.ms, geometry.locate_window(box)[0])
    masks = [pan_valid, ms_valid, *(image.read(box)[1] for image in images)]
    valid_fraction = min(1.0 if mask is None else float(mask.float().mean()) for mask in masks)
    fine, coarse = (apply_highpass(pan, sigma, pan_valid) for sigma in SHARPNESS_SIGMAS)
    sharpness = float(fine.std()) / (float(coarse.abs().median()) or 1)
    scalars = torch.tensor([round(valid_fraction, 1), float(fine.abs().median()), sharpness])
    pixels = ms[0].flatten(1) if ms_valid is None else gather_valid_pixels(ms, ms_valid)
    return torch.cat([scalars, pixels.mean(1).nan_to_num()])


def select_diverse_regions(
    pair: Pair,
    geometry: SensorGeometry,
    windows: Sequence[Box],
    images: Sequence[OffsetImage],
    bounds: Box,
) -> list[Box]:
    """Select sharp regions within `bounds` by farthest-point sampling of the `windows`' spectra."""
    boxes = [box for box in windows if 2 * box.intersection(bounds).area >= box.area]
    if len(boxes) < REGION_COUNT:  # too few land windows overlap the fused images
        boxes += distribute_windows(bounds, REGION_COUNT, REGION_SIZE)
    regions = [get_center_square(box, REGION_SIZE, bounds) for box in boxes]
    crops = [get_center_square(region, CROP_SIZE) for region in regions]
    features = torch.stack([_compute_region_features(pair, geometry, images, c) for c in crops])
    valid_fraction, texture, sharpness = features.T[:3]
    spectra = features[:, 3:] / (features[:, 3:].abs().mean(0) + 1e-30)
    is_eligible = valid_fraction >= valid_fraction.max()
    # Thin cloud resembles land in the MS, but has no sharp edges in the PAN.
    ranked = sharpness[is_eligible].sort(descending=True).values
    is_eligible &= sharpness >= ranked[: max(len(ranked) // 2, REGION_COUNT)][-1]
    distance = torch.full((len(regions),), 1e6)
    selected: list[Box] = []
    while is_eligible.any() and len(selected) < REGION_COUNT:
        # Without the texture factor, the farthest spectra would be featureless water or shadow.
        scores = (distance + MIN_SPECTRAL_DISTANCE) * texture
        index = int(scores.masked_fill(~is_eligible, -1).argmax())
        selected.append(regions[index])
        distance = distance.minimum((spectra - spectra[index]).norm(dim=1))
        is_eligible &= torch.tensor([not crop.intersection(crops[index]).area for crop in crops])
    return selected
