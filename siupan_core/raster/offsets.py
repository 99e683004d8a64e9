"""Validation of the reflectance offset that a STAC item declares, against the pixels."""

import warnings
from collections.abc import Iterable

import numpy as np

from ..errors import SiupanWarning, require
from ..image.masks import get_sample_boxes
from .metadata import Band
from .mosaic import RasterSource

SENTINEL2_SCALING = 1e-4, -0.1
# Of a Sentinel-2 band, below a quarter of the offset. Atmospheric correction leaves water only
# slightly negative, whereas a second offset moves water, shadow and vegetation far below zero.
MAX_NEGATIVE_FRACTION = 0.05


def check_offsets(sources: Iterable[RasterSource]) -> None:
    """Correct or reject a reflectance offset that an item declares although it is already applied.

    Earth Search has such items, even with `earthsearch:boa_offset_applied` set to false.
    """
    sources = [source for source in sources if any(band.offset < 0 for band in source.bands)]
    area = max((source.grid.box.area for source in sources), default=0)
    for source in (source for source in sources if source.grid.box.area == area):
        blocks = (source.read(box).values for box in get_sample_boxes(source.grid.box, 4))
        sample = np.hstack([block.reshape(len(block), -1) for block in blocks])
        for band, values, nodata in zip(source.bands, sample, source.nodata, strict=True):
            values = values[np.isfinite(values) & ~np.isin(values, [0, *nodata])]
            is_negative = band.scale * values + band.offset < band.offset / 4
            fraction = is_negative.sum() / max(values.size, 1) if band.offset < 0 else 0
            problem = (
                f"The STAC item's offset of {band.offset:g} makes {fraction:.0%} of "
                f"'{source.name}' clearly negative"
            )
            if (band.scale, band.offset) == SENTINEL2_SCALING and fraction > MAX_NEGATIVE_FRACTION:
                message = f"{problem}, so it is taken to be already applied, and is ignored."
                warnings.warn(message, SiupanWarning, stacklevel=2)
                for other in sources:
                    other.bands[:] = map(Band.remove_offset, other.bands)
                return
            hint = "correct the item, or specify the image files"
            require(not band.reflectance or fraction <= 1 / 2, f"{problem}; {hint}.")
