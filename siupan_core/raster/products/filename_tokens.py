"""Infer the role and the bands of an image from the tokens in its path."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import and_

from ...image.categorical import is_declared_categorical
from ..metadata import Band, create_band
from ..mosaic import get_natural_sort_key
from ..stack import RasterAsset

AUXILIARY_TOKENS = {
    *("browse", "br", "brw", "preview", "quicklook", "ql", "qlk", "thumb", "thumbnail", "th"),
    *("icon", "logo", "layout", "overview", "ovr", "visual", "tci", "pvi", "dem", "dsm", "dtm"),
    *("masks", "msk", "qi", "err", "error", "cld", "glint", "aot", "wvp", "ndvi"),
    *("angle", "angles", "saa", "sza", "vaa", "vza", "lat", "lon", "latlon"),
}
PAN_TOKENS = {"pan", "p", "panchromatic", "panchro"}
MS_TOKENS = {"ms", "mss", "mul", "multi", "multispectral", "xs", "mux", "mx"}
FUSED_TOKENS = {"pansharpened", "pansharp", "sharpened", "psh", "pms", "fused", "fusion"}
COLOR_TOKENS = {  # in order of wavelength
    "coastal": {"coastal"},
    "blue": {"blue", "blu", "b"},
    "green": {"green", "grn", "g"},
    "yellow": {"yellow"},
    "red": {"red", "r"},
    "red edge": {"rededge", "re"},
    "NIR": {"nir", "n"},
}
# Single bands, then multiband spectral ranges, each in order of wavelength.
_SPECTRAL_TOKENS = [*COLOR_TOKENS.values(), {"rgb"}, {"vis"}, {"vnir"}, {"ned"}, {"swir"}]
_SPECTRAL_TOKENS += [{"tir", "thermal", "lwir"}]
# B8A of Sentinel-2 and B3N of ASTER; then one of several bands in a range, such as "swir16".
_BAND_NUMBER = re.compile(r"(b|band|ms)\d+[an]?|(rededge|nir|swir|tir|lwir)\d+")
_COMPOUNDS = {  # replacements that keep a band's name, or KOMPSAT-2's band letter, in one token
    r"(?<=\d{8})m\d[pn]\d\d([bgrn])(?![a-z0-9])": r" \1",  # "04591264M1P05G"
    r"red[ _-]edge": "rededge",
    r"(coastal|deep)[ _-]?blue": "coastal",
    r"near[ _-]?(infra[ _-]?red|ir)": "nir",
    r"band[ _-](?=\d)": "band",
}


def extract_tokens(name: str) -> set[str]:
    """Return the tokens of `name`, with "udm2" and "nir08" also as "udm" and "nir"."""
    tokens = split_name(name)
    stems = (re.fullmatch(r"(?!band)([a-z]{3,})\d|(.?.ir)\d+", token) for token in tokens)
    return {*tokens, *(stem[1] or stem[2] for stem in stems if stem)}


def extract_unique_tokens(assets: Sequence[RasterAsset]) -> dict[str, set[str]]:
    """Return, by path, the tokens of each path and band name that are not common to all assets."""
    counts = {}
    for asset in assets:
        path = asset.paths[0]
        counts[path] = Counter(split_name(posixpath.splitext(path)[0]))
        if len(asset.bands) == 1:
            counts[path][asset.bands[0].name.lower().replace(" ", "")] += 1
    common = reduce(and_, counts.values()) if counts else Counter()
    tokens = {path: extract_tokens(" ".join(count - common)) for path, count in counts.items()}
    if all(map(is_auxiliary, tokens.values())):  # in TH_pan, TH_ms and dem, TH is a site's name
        pan_tokens = set().union(*(words for words in tokens.values() if words & PAN_TOKENS))
        site = {token for token in pan_tokens if is_auxiliary({token})}
        return {path: words - site for path, words in tokens.items()}
    return tokens


def is_auxiliary(tokens: set[str]) -> bool:
    """Return whether `tokens` name a preview, a mask or another layer that is not fused."""
    return any(token in AUXILIARY_TOKENS or is_declared_categorical(token, {}) for token in tokens)


def get_band_tokens(tokens: set[str]) -> frozenset[str]:
    """Return the `tokens` that name a band or a spectral range."""
    spectral = set().union(*_SPECTRAL_TOKENS)
    return frozenset(t for t in tokens if t in spectral or _BAND_NUMBER.fullmatch(t))


def infer_bands(tokens: set[str]) -> list[Band]:
    """Return one band if `tokens` name exactly one color, unlike "nir2", or else none."""
    colors = [color for color, spellings in COLOR_TOKENS.items() if tokens & spellings]
    is_numbered = any(re.fullmatch(r"(rededge|nir)\d+", token) for token in tokens)
    return [create_band(colors[0])] if len(colors) == 1 and not is_numbered else []


def get_band_sort_key(path: str, tokens: set[str], band: Band) -> tuple[float, int, list[str]]:
    """Return a key that sorts by wavelength, then color, then band number, then path."""
    ranks = (rank for rank, spellings in enumerate(_SPECTRAL_TOKENS) if tokens & spellings)
    names = [*sorted(filter(_BAND_NUMBER.fullmatch, tokens)), path]
    rank = next(ranks, len(_SPECTRAL_TOKENS))
    return band.wavelength or 0, rank, [get_natural_sort_key(name) for name in names]


def split_name(name: str) -> list[str]:
    name = name.lower()
    for pattern, replacement in _COMPOUNDS.items():
        name = re.sub(pattern, replacement, name)
    return re.findall(r"[a-z0-9]+", name)
