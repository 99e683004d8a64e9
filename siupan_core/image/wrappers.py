"""Images that cache, average, mask or crop another image."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .masks import create_masked_block, expand_mask, get_sample_boxes, intersect_masks
from .pair import BandKind, Block, Image, Pair

AnyPair = TypeVar("AnyPair", bound=Pair)


class ImageWrapper:
    """Base class that takes `name`, `box` and, by default, `band_count` from `source`."""

    def __init__(self, source: Image, band_count: int | None = None) -> None:
        self.source, self.name, self.box = source, source.name, source.box
        self.band_count = source.band_count if band_count is None else band_count


class CachedImage(ImageWrapper):
    """Caches each thread's last block, because each MS grid reads a tile's guide bands twice."""

    def __init__(self, source: Image) -> None:
        super().__init__(source)
        self._cache = threading.local()

    def read(self, box: Box) -> Block:
        if getattr(self._cache, "box", None) != box:
            self._cache.block, self._cache.box = self.source.read(box), box
        return self._cache.block


class MeanImage(ImageWrapper):
    """The mean of the source's bands, which serves as the PAN when there are several guides."""

    def __init__(self, source: Image) -> None:
        super().__init__(source, band_count=1)

    def read(self, box: Box) -> Block:
        values, valid = self.source.read(box)
        return Block(values.mean(0, np.float32, keepdims=True), valid)


class SpectralImage(ImageWrapper):
    """The spectral `bands` of `source`."""

    def __init__(self, source: Image, bands: Sequence[int]) -> None:
        super().__init__(source, len(bands))
        self.bands = list(bands)

    def read(self, box: Box) -> Block:
        values, valid = self.source.read(box)
        return Block(values[self.bands], valid)


def find_spectral_bands(kinds: Sequence[BandKind]) -> dict[int, int]:
    """Map the index of each spectral band to its index among the spectral bands."""
    indices = (index for index, kind in enumerate(kinds) if kind.is_spectral)
    return {index: position for position, index in enumerate(indices)}


def select_spectral_bands(image: Image, kinds: Sequence[BandKind]) -> Image:
    bands = list(find_spectral_bands(kinds))
    return image if len(bands) == len(kinds) else SpectralImage(image, bands)


class CroppedImage(ImageWrapper):
    """The first `band_count` bands of `source` within `region`, optionally flipped."""

    def __init__(
        self,
        source: Image,
        region: Box,
        band_count: int,
        flip_x: bool = False,
        flip_y: bool = False,
    ) -> None:
        super().__init__(source, band_count)
        self.box = Box(0, 0, *region.shape)
        self._region, self._flip_x, self._flip_y = region, flip_x, flip_y

    def read(self, box: Box) -> Block:
        top = self._region.bottom - box.bottom if self._flip_y else self._region.top + box.top
        left = self._region.right - box.right if self._flip_x else self._region.left + box.left
        values, valid = self.source.read(Box(top, left, top + box.shape[0], left + box.shape[1]))
        flip = np.s_[..., :: -1 if self._flip_y else 1, :: -1 if self._flip_x else 1]
        values = values[: self.band_count][flip].copy()  # torch rejects negative strides
        return Block(values, None if valid is None else valid[flip].copy())

    def to_source(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        top, left, bottom, right = self._region
        flips = self._flip_x, self._flip_y
        return np.where(flips, np.subtract((right, bottom), points), np.add((left, top), points))


class MaskedImage(ImageWrapper):
    """The source, with nodata wherever the `excluded` image is non-zero."""

    def __init__(self, source: Image, excluded: Image) -> None:
        super().__init__(source)
        self.excluded = excluded

    def estimate_excluded_fraction(self) -> float:
        """Return the fraction of the source's valid pixels that is excluded, in sample windows."""
        valid_count = excluded_count = 0
        for box in get_sample_boxes(self.box):
            valid = expand_mask(self.source.read(box).valid, box.shape)
            valid_count += int(valid.sum())
            excluded_count += int(np.count_nonzero(self.excluded.read(box).values[0][valid]))
        return excluded_count / max(valid_count, 1)

    def read(self, box: Box) -> Block:
        block, included = self.source.read(box), self.excluded.read(box).values[0] == 0
        if included.all():
            return block
        return create_masked_block(block.values, intersect_masks(block.valid, included))


def apply_exclusion_mask(pair: AnyPair) -> AnyPair:
    """Turn `pair.excluded` into PAN nodata, which suffices as statistics need both images valid."""
    if pair.excluded is None:
        return pair
    return replace(pair, pan=MaskedImage(pair.pan, pair.excluded), excluded=None)
