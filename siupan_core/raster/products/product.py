"""The result type of the vendor readers, and the messages and calibration that they share."""

import math
import posixpath
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from ...errors import SiupanError, require
from ..metadata import Acquisition, Calibration
from ..stack import RasterAsset
from .listing import ProductFile, Skipped

J2000 = datetime(2000, 1, 1, 12, tzinfo=UTC)
IMAGE_SUFFIXES = (".tif", ".tiff", ".jp2", ".j2k", ".ntf", ".nitf", ".img")
MAX_LISTED_NAMES = 12
FILL_VALUE = 0  # in every Landsat and Sentinel-2 band, although few of the files tag it


class MissingImagesError(SiupanError):
    """None of the images that a metadata file lists exists; they may have been renamed."""


class Product(NamedTuple):
    """The images that a metadata file describes: a PAN, an MS, or both (a bundle)."""

    metadata: Sequence[ProductFile]
    acquisition: Acquisition
    assets: Sequence[RasterAsset] = ()  # in output band order
    error_message: str = ""  # set if the product cannot be fused
    warning_message: str = ""
    omitted_names: Sequence[str] = ()  # files that it lists and that are never fused
    has_no_images: bool = False  # see `MissingImagesError`

    @classmethod
    def from_error(
        cls, metadata: Sequence[ProductFile], acquisition: Acquisition, error: SiupanError
    ) -> "Product":
        has_no_images = isinstance(error, MissingImagesError)
        return cls(metadata, acquisition, error_message=str(error), has_no_images=has_no_images)

    @property
    def has_pan(self) -> bool:
        return any(asset.role != "ms" for asset in self.assets)

    @property
    def has_ms(self) -> bool:
        return any(asset.role == "ms" for asset in self.assets)

    @property
    def is_bundle(self) -> bool:
        return self.has_pan and self.has_ms


def join_names(names: Sequence[object]) -> str:
    """Return `names` separated by commas, truncated after `MAX_LISTED_NAMES`."""
    rest = f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(map(str, names[:MAX_LISTED_NAMES])) + rest


def quote_paths(paths: Iterable[str], prefix: str) -> str:
    """Return a list of `paths` for a message, without their common `prefix`."""
    return join_names([f"'{path.removeprefix(prefix)}'" for path in paths])


def format_skipped(skipped: Skipped, prefix: str) -> str:
    """Return the `skipped` paths without their common `prefix`, grouped by reason."""
    groups: dict[str, list[str]] = {}
    for path, reason in sorted(skipped.items()):
        groups.setdefault(reason, []).append(path)
    return "; ".join(f"{quote_paths(paths, prefix)} ({reason})" for reason, paths in groups.items())


def format_pansharpened_error(file: ProductFile) -> str:
    return f"The product '{file.path}' is already pansharpened; order a bundle (PAN and MS)."


def format_missing_error(file: ProductFile, missing: str) -> str:
    return f"The product '{file.path}' lacks {missing}; extract all its files, without renaming."


def format_band_warning(file: ProductFile, missing_bands: Sequence[str]) -> str:
    """Return the warning about `missing_bands`, or "" if there are none."""
    names = ", ".join(missing_bands)
    return names and f"The product '{file.path}' lacks {names}, so the other bands are used."


def resolve_tile_paths(file: ProductFile, hrefs: Sequence[str]) -> list[str]:
    """Return the paths of the tiles that `file` lists; raise `SiupanError` if one is missing."""
    require(bool(hrefs), f"'{file.path}' lists no image; download the product again.")
    tiles = [resolve_image(file, href) for href in hrefs]
    if None in tiles:
        error_type = SiupanError if any(tiles) else MissingImagesError
        raise error_type(format_missing_error(file, f"'{hrefs[tiles.index(None)]}'"))
    return [tile.path for tile in tiles if tile]


def resolve_image(file: ProductFile, href: str) -> ProductFile | None:
    """Return the image at `href` or, if it has been converted, the one with another suffix."""
    hrefs = href, *(posixpath.splitext(href)[0] + suffix for suffix in IMAGE_SUFFIXES)
    return next(filter(None, map(file.resolve_href, hrefs)), None)


def compute_sun_distance(time: datetime) -> float:
    """Return the Earth-Sun distance in astronomical units, from the mean anomaly g."""
    g = math.radians(357.529 + 0.98560028 * ((time - J2000) / timedelta(days=1)))
    return 1.00014 - 0.01671 * math.cos(g) - 0.00014 * math.cos(2 * g)


def create_calibration(gain: float, offset: float, surface: bool = False) -> Calibration | None:
    """Return None unless `gain` is positive and both coefficients are finite."""
    is_valid = 0 < gain < math.inf and math.isfinite(offset)
    return Calibration(gain, offset, surface) if is_valid else None


def correct_sun_elevation(
    gain: float | None, offset: float | None, acquisition: Acquisition
) -> Calibration | None:
    """Return ρ = (gain · DN + offset) / sin(sun elevation), or None if a term is unknown."""
    elevation = acquisition.sun_elevation or 0
    if gain is None or offset is None or not 0 < elevation <= 90:
        return None
    sine = math.sin(math.radians(elevation))
    return create_calibration(gain / sine, offset / sine) if sine else None


def calibrate_radiance(
    gain: float | None, offset: float | None, irradiance: float | None, acquisition: Acquisition
) -> Calibration | None:
    """Return ρ = π L d² / (E sin(sun elevation)), for L = gain · DN + offset and irradiance E."""
    if gain is None or offset is None or not irradiance or not acquisition.time:
        return None
    factor = math.pi * compute_sun_distance(acquisition.time) ** 2 / irradiance
    return correct_sun_elevation(factor * gain, factor * offset, acquisition)
