"""An output format in which every code of the categorical bands survives."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import require
from ..image.box import Box
from ..image.copying import StoredBand
from ..image.masks import cast_values
from ..image.tiling import DEFAULT_TILE_SIZE
from .alignment import WARP_MARGIN
from .geotiff import LOSSY_CODECS, GeoTiffProfile
from .grid import get_enclosing_box, make_point_grid
from .writer import select_nodata


def _iterate_codes(bands: Sequence[StoredBand], pan_box: Box) -> Iterator[NDArray[Any]]:
    """Yield the distinct valid values of `bands` around `pan_box`, tile by tile."""
    points = make_point_grid(pan_box.add_margin(WARP_MARGIN), 9)
    for image in {band.image for band in bands}:
        indices = [band.band_index for band in bands if band.image is image]
        box = get_enclosing_box(image.to_source(points) if image.to_source else points)
        box = box.add_margin(1).intersection(image.box)
        for tile in box.iterate_tiles(DEFAULT_TILE_SIZE) if box.area else ():
            values, valid = image.read(tile)
            yield np.unique(values[indices][np.asarray(valid)[indices]])


def protect_class_codes(
    profile: GeoTiffProfile,
    stored_bands: Sequence[StoredBand],
    pan_box: Box,
    working_dtype: np.dtype[Any],
) -> GeoTiffProfile:
    """Return `profile` with a nodata value that is not a code. Raise if it would change a code.

    `stored_bands` is parallel to `profile.bands`, and the tiles pass through `working_dtype`.
    """
    if not (indices := [i for i, band in enumerate(profile.bands) if band.is_categorical]):
        return profile
    subject = f"The class codes of output band {', '.join(str(i + 1) for i in indices)}"
    require(
        profile.compression not in LOSSY_CODECS,
        f"{subject} would be changed by COMPRESS={profile.compression}; use COMPRESS=DEFLATE.",
    )
    dtype, (preferred, is_declared) = profile.dtype, select_nodata(profile.dtype, profile.bands)
    # Zero is a code of most masks, so it is avoided even if this extent does not contain it.
    is_usable = is_declared and (preferred or all(profile.bands[i].nodata == 0 for i in indices))
    candidates = [preferred] if is_usable else []
    if dtype.kind == "f":
        candidates.append(np.nan)
    else:  # rasterio passes the value as a double, which is exact only up to 2**53
        candidates += (min(np.iinfo(dtype).max, 2**53) - np.arange(256)).tolist()
    for codes in _iterate_codes([stored_bands[i] for i in indices], pan_box):
        written = cast_values(cast_values(codes, working_dtype), dtype)
        lost = codes[cast_values(written, codes.dtype) != codes]
        require(
            not lost.size,
            f"{subject} include {lost[-1:].tolist()}, which the output type cannot hold; keep the "
            "stored units and data type, or choose the other bands.",
        )
        candidates = np.array(candidates)[~np.isin(candidates, codes)].tolist()
    require(bool(candidates), f"{subject} leave no nodata value in {dtype}; choose a wider type.")
    return profile._replace(nodata=candidates[0])
