"""Recognition of categorical bands: from their metadata or, if it is silent, from their values."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Matches the end of a band name, such as QA_PIXEL, SR_CLOUD_QA, SCL_20m or "cloud mask".
CATEGORICAL_NAME = re.compile(
    r"(\b(b?qa\d*( \w+)?|qc|scl|udm\d?|c?f?mask|cloudmask|flags?|quality|labels?"
    r"|class(es|ification)?|land ?cover|lulc)|^clouds?)( \d+m)?$"
)
CATEGORICAL_TAGS = "flag_values", "flag_masks", "flag_meanings"  # from the CF conventions
FEW_LEVELS, MANY_LEVELS = 16, 64  # Sentinel-2's SCL has 12 codes, and a Landsat QA band up to 40
# The spectral bands of one sensor differ by less than these factors in their number of levels and
# in their change rate. A band replicated 6x, as Sentinel-2's at 60 m often is, is within the first.
LARGE_FACTOR, SMALL_FACTOR = 8, 3
MIN_JUMP_FRACTION = 0.15  # a coarsely quantized thermal band hardly ever skips a level


class BandTexture(NamedTuple):
    level_count: float
    change_rate: float  # the fraction of adjacent pixels that differ
    jump_fraction: float = 0.0  # of the changes that skip a level
    slope_fraction: float = 0.0  # of the changes that another one follows at once


def is_declared_categorical(name: str, tags: Mapping[str, str]) -> bool:
    """Return whether a band's `name` or `tags` state that its values are codes."""
    return (
        tags.get("LAYER_TYPE") == "thematic"
        or any(key.lower() in CATEGORICAL_TAGS for key in tags)
        or bool(CATEGORICAL_NAME.search(re.sub(r"[\W_]+", " ", name.lower()).strip()))
    )


def _measure_texture(band: NDArray[np.float64]) -> BandTexture:
    levels = np.unique(band[np.isfinite(band)])
    steps = np.abs(np.diff(np.searchsorted(levels, band) + 0 * band))  # NaN next to nodata
    changes = steps > 0
    count = max(int(changes.sum()), 1)
    return BandTexture(
        len(levels),
        changes.sum() / max(np.isfinite(steps).sum(), 1),
        (steps > 1).sum() / count,
        (changes[..., 1:] & changes[..., :-1]).sum() / count,
    )


def _has_class_texture(band: BandTexture, spectral: BandTexture) -> bool:
    factor = SMALL_FACTOR if band.level_count <= MANY_LEVELS else LARGE_FACTOR
    has_regions = factor * band.change_rate < spectral.change_rate
    if band.level_count <= FEW_LEVELS:
        return has_regions or LARGE_FACTOR * band.level_count < spectral.level_count
    # A band that is clipped to a constant over water still has slopes on land.
    return has_regions and band.jump_fraction > MIN_JUMP_FRACTION and band.slope_fraction < 0.5


def detect_categorical_bands(sample: NDArray[np.float64], undeclared: Sequence[int]) -> list[int]:
    """Return the `undeclared` bands that are categorical.

    `sample` is (bands, windows, rows, columns), with NaN for nodata. Each band is compared with the
    spectral bands that have more levels, because low contrast makes all bands piecewise constant.
    """
    textures = [_measure_texture(band) for band in sample]
    spectral: list[BandTexture] = []
    categorical = []
    for index in sorted(range(len(sample)), key=lambda index: -textures[index].level_count):
        # Without a spectral band, assume the texture of low-contrast 8-bit imagery.
        reference = (
            BandTexture(*np.median(spectral, 0)) if spectral else BandTexture(MANY_LEVELS, 0.5)
        )
        if index in undeclared and _has_class_texture(textures[index], reference):
            categorical.append(index)
        elif textures[index].level_count:
            spectral.append(textures[index])
    return sorted(categorical)
