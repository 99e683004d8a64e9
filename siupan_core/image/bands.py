"""Band selection by number, range or name, and identification of the color bands."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import SiupanError, require
from .categorical import is_declared_categorical

PixelSample = NDArray[np.float32]  # (bands, pixels), all valid

# The nominal, minimum and maximum center wavelength of each color, in micrometers.
WAVELENGTHS = {
    "blue": (0.48, 0.44, 0.52),
    "green": (0.555, 0.52, 0.59),
    "red": (0.66, 0.62, 0.695),
    "nir": (0.83, 0.76, 1.0),
}
COLOR_NAME_PATTERNS = {
    "blue": r"(?<!deep )(?<!coastal )(?<!ultra )\bblue\b|^b$",
    "green": r"\bgreen\b|^g$",
    "red": r"(?<!infra )\bred\b(?! edge)|^r$",
    "nir": r"\bnir\d*\b|near ?(infra ?red|ir)|^n1?$",
}
# The indices of blue, green, red and near infrared in an unlabeled image, by band count.
DEFAULT_BAND_ORDER = {
    3: (2, 1, 0),  # RGB
    6: (0, 1, 2, 3),  # Landsat 7
    7: (1, 2, 3, 4),  # Landsat 8 and 9
    8: (1, 2, 4, 6),  # WorldView-2 and 3
    10: (0, 1, 2, 6),  # Sentinel-2 at 10 and 20 m
    12: (1, 2, 3, 7),  # Sentinel-2 Level 2
    13: (1, 2, 3, 7),  # Sentinel-2 Level 1
    16: (1, 2, 4, 6),  # WorldView-3 with SWIR
}
HAZE_QUANTILE = 0.005  # dark-object estimate of the haze, robust to a few defective pixels
MIN_HAZE_DIFFERENCE = 0.15  # in haze / median, which is higher in blue than in red
COMPOSITES = {"natural": ("red", "green", "blue"), "false-colour": ("nir", "red", "green")}


class BandLabel(NamedTuple):
    name: str = ""
    color: str = ""  # the file's color interpretation
    wavelength: float | None = None  # in micrometers
    gain: float | None = None  # reflectance per stored unit
    is_categorical: bool = False


def select_bands(
    selection: str | Sequence[int | str] | None, names: Sequence[str], image_name: str
) -> list[int]:
    """Return the 0-based indices of `selection`. `names` has "" for an unnamed band."""
    if selection is None:
        return list(range(len(names)))
    tokens = selection.split(",") if isinstance(selection, str) else list(map(str, selection))
    require(bool(tokens), f"The band list for '{image_name}' is empty; select at least one band.")
    return [index for token in tokens for index in _resolve_token(token.strip(), names, image_name)]


def _resolve_token(token: str, names: Sequence[str], image_name: str) -> Sequence[int]:
    if match := re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", token):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= min(first, last) <= max(first, last) <= len(names):
            step = 1 if first <= last else -1
            return range(first - 1, last - 1 + step, step)
    elif key := _normalize_name(token):
        # Full names take precedence; then "B4 red" also matches "B4" and "red".
        for aliases in ([[name] for name in names], [name.split(maxsplit=1) for name in names]):
            if indices := [i for i, row in enumerate(aliases) if key in map(_normalize_name, row)]:
                return indices
    listing = f" ({', '.join(name or '?' for name in names)})" if any(names) else ""
    raise SiupanError(
        f"'{image_name}' has bands 1 to {len(names)}{listing}, not '{token}'; choose among those."
    )


def _normalize_name(name: str) -> str:
    """Remove case, punctuation and leading zeros: B04 becomes b4, and Red-Edge rededge."""
    return re.sub(r"[\W_]|(?<=[a-z])0+(?=\d)", "", name.lower())


def find_composite_bands(
    sample: PixelSample, labels: Sequence[BandLabel], composite: str
) -> list[int] | None:
    """Return the three band indices of `COMPOSITES[composite]`, or None if one is missing."""
    colors = find_color_bands(sample, labels)
    indices = [colors[color] for color in COMPOSITES[composite] if color in colors]
    return indices if len(indices) == 3 else None


def select_display_bands(
    sample: PixelSample, labels: Sequence[BandLabel], available: Sequence[int]
) -> list[int]:
    """Return the first composite within `available`, else its first three bands, or its first."""
    for composite in COMPOSITES:
        indices = find_composite_bands(sample, labels, composite)
        if indices and set(indices) <= set(available):
            return indices
    return list(available[: 3 if len(available) >= 3 else 1])


def find_color_bands(sample: PixelSample, labels: Sequence[BandLabel]) -> dict[str, int]:
    """Map "blue", "green", "red" and "nir" to band indices, omitting absent colors."""
    indices = [index for index, label in enumerate(labels) if not label.is_categorical]
    labels, sample = [labels[index] for index in indices], sample[indices]
    declared = find_declared_colors(labels)
    colors = declared if find_labeled_colors(labels) else _guess_colors(sample, labels, declared)
    return {color: indices[index] for color, index in colors.items()}


def find_declared_colors(labels: Sequence[BandLabel]) -> dict[str, int]:
    """Return the colors that wavelengths, names or color tags state.

    Tags rank last, because GDAL sets them on any 8-bit file with three or four bands.
    """
    colors = find_labeled_colors(labels)
    numbers = [find_band_number(label.name) for label in labels]
    if not colors and all(numbers) and numbers != [str(i + 1) for i in range(len(labels))]:
        return {}  # a vendor's band numbers, unlike a count from 1
    tags = [label.color for label in labels]
    is_labeled = [bool(colors and (label.name or label.wavelength)) for label in labels]
    for index, label in enumerate(labels):
        is_unique = label.color in WAVELENGTHS and tags.count(label.color) == 1
        if is_unique and not (is_labeled[index] or label.is_categorical):
            colors.setdefault(label.color, index)
    return colors


def find_band_number(name: str) -> str:
    """Return the vendor's band number at the end of `name`, such as 8A of B8A_20m, or ""."""
    match = re.search(r"(?<![A-Z])B0?(\d+A?)(_\d+M|_VCID_\d)?$", name.upper())
    return match[1] if match else ""


def find_labeled_colors(labels: Sequence[BandLabel]) -> dict[str, int]:
    """Return the colors that a band's wavelength or, failing that, its name identifies."""
    names = [re.sub(r"[\W_]+", " ", label.name.lower()).strip() for label in labels]
    names = ["" if is_declared_categorical(name, {}) else name for name in names]  # "nir mask"
    centers = [label.wavelength or math.inf for label in labels]
    colors = {}
    for color, (nominal, low, high) in WAVELENGTHS.items():
        pattern = COLOR_NAME_PATTERNS[color]
        if matches := [(abs(c - nominal), i) for i, c in enumerate(centers) if low < c <= high]:
            colors[color] = min(matches)[1]
        elif indices := [i for i, name in enumerate(names) if re.search(pattern, name)]:
            colors[color] = indices[0]
    return colors


def _guess_colors(
    sample: PixelSample, labels: Sequence[BandLabel], tagged: dict[str, int]
) -> dict[str, int]:
    """Complete the `tagged` colors from vendor band numbers or `DEFAULT_BAND_ORDER`."""
    if len(labels) < 3:
        return {}
    colors = dict(zip(WAVELENGTHS, DEFAULT_BAND_ORDER.get(len(labels), range(4)), strict=False))
    if len(tagged) >= 3:
        return {color: i for color, i in colors.items() if i not in tagged.values()} | tagged
    if (numbered := _match_band_numbers(labels)) is not None:
        return numbered
    if len(labels) == 4 and sample.size:  # BGRN or RGBN
        haze, median = np.quantile(sample[[2, 0]], [HAZE_QUANTILE, 0.5], axis=1)
        if (haze > 0).all() and np.subtract(*haze / median) > MIN_HAZE_DIFFERENCE:
            colors["red"], colors["blue"] = 0, 2
    return colors


def _match_band_numbers(labels: Sequence[BandLabel]) -> dict[str, int] | None:
    """Return the colors if every name ends in a band number, such as B4 or B08_10m."""
    indices = {find_band_number(label.name): index for index, label in enumerate(labels)}
    if "" in indices or len(indices) < len(labels) - 1:  # Landsat 7 has band 6 twice
        return None
    # Blue is band 2 in Sentinel-2, and in Landsat 8 and 9, whose band 8 is the PAN.
    is_landsat_8 = "8" not in indices and not indices.keys().isdisjoint(("9", "10", "11"))
    satellite = re.search(r"(?<![A-Z])L[COETM]0?([4-9])", labels[0].name.upper())
    if satellite and int(satellite[1]) < 8:
        numbers = ["1", "2", "3", "4"]
    elif satellite or is_landsat_8 or "1" not in indices or "8A" in indices:
        numbers = ["2", "3", "4", next((n for n in ("8", "8A") if n in indices), "5")]
    else:
        order = DEFAULT_BAND_ORDER.get(len(indices), range(4)) if len(indices) > 3 else range(4)
        numbers = [str(index + 1) for index in order]
    pairs = zip(WAVELENGTHS, numbers, strict=True)
    return {color: indices[number] for color, number in pairs if number in indices}
