"""The `Image` protocol and the PAN/MS `Pair`, which hide whether pixels are in files or arrays."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .box import Box

Mask = NDArray[np.bool_]


class BandKind(Enum):
    """How a band is processed. Only the nodata of a `SPECTRAL` band masks the other bands."""

    SPECTRAL = auto()
    DARK = auto()  # spectral, but so dark that scattered pixels equal the nodata value
    EMPTY = auto()  # mostly nodata, or noise that reaches the nodata value
    CATEGORICAL = auto()

    @property
    def is_spectral(self) -> bool:
        """Whether the band is fused. The others are copied by nearest neighbor."""
        return self in (BandKind.SPECTRAL, BandKind.DARK)


class Block(NamedTuple):
    """Finite pixel values of shape (bands, rows, columns), in the source dtype."""

    values: NDArray[Any]
    # (rows, columns), or None if all pixels are valid. Raw and stored blocks can have one per band.
    valid: Mask | None


@dataclass(frozen=True)
class Placement:
    """The nominal scale and offset of the MS grid on the PAN grid, in PAN pixels.

    Pixels are areas: MS column i spans `left + ratio_x * i` to `left + ratio_x * (i + 1)`.
    """

    ratio_x: float
    ratio_y: float
    left: float = 0.0
    top: float = 0.0

    @property
    def ratio(self) -> float:
        return float(np.sqrt(self.ratio_x * self.ratio_y))


class Image(Protocol):
    """A thread-safe source of pixels."""

    @property
    def name(self) -> str:
        """The name used in messages."""

    @property
    def band_count(self) -> int: ...

    @property
    def box(self) -> Box:
        """The whole image, starting at (0, 0)."""

    def read(self, box: Box) -> Block:
        """Return the pixels of `box`, which must be non-empty and inside the image."""


@dataclass(frozen=True)
class Pair:
    """A single-band PAN and a lower-resolution MS with the same axis orientation."""

    pan: Image
    ms: Image
    placement: Placement
    footprint_assumed: bool = False  # no georeferencing supports `placement`
    excluded: Image | None = None  # on the PAN grid; non-zero pixels are excluded from statistics
    band_numbers: tuple[int, ...] = ()  # of the bands of `ms` in its input, if it omits any

    def get_band_number(self, index: int) -> int:
        """Return the one-based number, for results and messages, of band `index` of `ms`."""
        return self.band_numbers[index] if self.band_numbers else index + 1
