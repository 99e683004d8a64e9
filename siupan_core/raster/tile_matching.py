"""Matching of the bands of tiles by their descriptors, and conversion to one tile's encoding."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import require
from ..image.bands import find_band_number, find_declared_colors
from ..image.masks import compute_block_mask, expand_mask
from ..image.pair import Block
from .metadata import Band

BAND_HINT = "correct their band metadata, or fuse them separately"


class TileConversion(NamedTuple):
    """Band i of the mosaic is `gains[i]` times the tile's band `order[i]`, plus `offsets[i]`."""

    order: list[int]
    gains: list[float]
    offsets: list[float]

    @property
    def changes_values(self) -> bool:
        return any(gain != 1 for gain in self.gains) or any(self.offsets)

    def convert_block(self, block: Block, nodata: Sequence[Sequence[float]]) -> Block:
        """Return `block` with one mask per band, as `nodata` applies only to this tile."""
        masks = [compute_block_mask(block, index, nodata[index]) for index in self.order]
        valid = np.stack([expand_mask(mask, block.values.shape[1:]) for mask in masks])
        values = np.where(valid, block.values[self.order], 0)
        if self.changes_values:
            gains, offsets = np.array([self.gains, self.offsets])[..., None, None]
            # An untagged collar must stay zero to be detected.
            is_data = valid & (any(nodata) or values.any(axis=0))
            values = np.where(is_data, gains * values + offsets, 0)
        return Block(values, valid)


def _iterate_identities(bands: Sequence[Band]) -> Iterator[list[str]]:
    """Yield the bands' colors, vendor numbers, names and wavelengths, with "" for unknown ones."""
    colors = {i: color for color, i in find_declared_colors([b.label for b in bands]).items()}
    yield [colors.get(index, "") for index in range(len(bands))]
    yield [find_band_number(band.name) for band in bands]
    yield [re.sub(r"[\W_]", "", band.name.lower()) for band in bands]
    yield [f"{band.wavelength:.3f}" if band.wavelength else "" for band in bands]


def find_band_order(reference: Sequence[Band], bands: Sequence[Band]) -> list[int] | None:
    """Return the index in `bands` of each band of `reference`, or None if they are other bands."""
    pairs = list(zip(_iterate_identities(reference), _iterate_identities(bands), strict=True))
    matches: dict[int, int] = {}
    for expected, actual in pairs:
        for index, key in enumerate(expected):
            is_unique = key and expected.count(key) == actual.count(key) == 1
            if is_unique and actual.index(key) not in matches.values():
                matches.setdefault(index, actual.index(key))
    remaining = (index for index in range(len(bands)) if index not in matches.values())
    order = [matches[i] if i in matches else next(remaining) for i in range(len(reference))]
    colors, numbers, names, _ = pairs
    # Names may differ freely, such as "west.tif" and "east.tif", unless some of them agree.
    decisive = [colors, numbers, names] if any(set(names[0]) & set(names[1])) else [colors, numbers]
    for position in set(range(len(order))) - matches.keys():
        index = order[position]
        first, second = reference[position].wavelength, bands[index].wavelength
        # The wavelengths of twin satellites, such as Sentinel-2A and 2B, differ by up to 1%.
        is_shifted = first and second and not math.isclose(first, second, rel_tol=0.02)
        keys = ({expected[position], actual[index]} - {""} for expected, actual in decisive)
        if is_shifted or any(len(distinct) > 1 for distinct in keys):
            return None
    return order


def match_tile_bands(
    names: str, reference: Sequence[Band], bands: Sequence[Band], are_integers: bool
) -> TileConversion:
    """Return the conversion of `bands` to `reference`. Raise if the tiles `names` conflict."""
    order = find_band_order(reference, bands) or []
    listings = [", ".join(b.name or b.color.name for b in tile) for tile in (reference, bands)]
    require(
        bool(order), f"The tiles {names} have different bands ({'; '.join(listings)}); {BAND_HINT}."
    )
    conversion = TileConversion(order, [], [])
    for number, (target, index) in enumerate(zip(reference, order, strict=True), 1):
        band, subject = bands[index], f"In band {number}, the tiles {names}"
        require(
            len({target.unit.lower(), band.unit.lower()} - {""}) < 2,
            f"{subject} have the units '{target.unit}' and '{band.unit}'; {BAND_HINT}.",
        )
        encodings = [(target.scale, target.offset), (band.scale, band.offset)]
        if target.reflectance and band.reflectance:
            encodings = [target.reflectance[:2], band.reflectance[:2]]
        gain, offset = 1.0, 0.0
        is_equal = np.allclose(encodings[0], encodings[1], 1e-6, 0)  # tags may be float32
        if not (is_equal or target.is_categorical or band.is_categorical):
            (target_scale, target_offset), (scale, band_offset) = encodings
            # Integers without a scale next to scaled ones have lost their tags.
            has_lost_tags = are_integers and (1, 0) in encodings and scale != target_scale
            require(
                bool(scale and target_scale) and not has_lost_tags,
                f"{subject} have the scales {target_scale:g} and {scale:g}, of which one is "
                f"evidently missing; {BAND_HINT}.",
            )
            gain, offset = scale / target_scale, (band_offset - target_offset) / target_scale
        conversion.gains.append(gain)
        conversion.offsets.append(offset)
    return conversion
