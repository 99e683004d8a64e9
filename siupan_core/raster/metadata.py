"""Band and acquisition metadata, and its conversion from and to GDAL tags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

import numpy as np
from rasterio.enums import ColorInterp, MaskFlags

from ..image.bands import BandLabel, find_declared_colors, find_labeled_colors
from ..image.categorical import is_declared_categorical
from ..image.pair import BandKind
from .gdal import Dataset

WAVELENGTH_TAG, FWHM_TAG = "CENTRAL_WAVELENGTH_UM", "FWHM_UM"
WAVELENGTH_UNITS = {"micrometers": 1, "um": 1, "nanometers": 1e-3, "nm": 1e-3}
RGB = ColorInterp.red, ColorInterp.green, ColorInterp.blue
NON_SPECTRAL_COLORS = ColorInterp.alpha, ColorInterp.gray, ColorInterp.palette


class Calibration(NamedTuple):
    """`reflectance = gain * stored value + offset`, where a white surface is 1."""

    gain: float
    offset: float = 0.0
    surface: bool = False  # surface reflectance; otherwise top of atmosphere


class CloudFlags(NamedTuple):
    """A product's raster of classes or bit flags."""

    path: str
    # A pixel is cloud, cirrus or cloud shadow if `value & mask == bits` for any (mask, bits).
    patterns: Sequence[tuple[int, int]]
    band_count: int = 1  # the first bands, to which the patterns apply


class Acquisition(NamedTuple):
    """Scene metadata from a vendor product; empty for plain files."""

    name: str = ""
    sensor: str = ""
    time: datetime | None = None  # UTC
    sun_elevation: float | None = None  # degrees above the horizon, at the scene center
    sun_azimuth: float | None = None  # degrees clockwise from north
    cloud_flags: CloudFlags | None = None

    def to_tags(self) -> dict[str, str]:
        tags = {
            "SCENE": self.name,
            "SENSOR": self.sensor,
            "ACQUISITION_TIME": self.time and f"{self.time:%Y-%m-%dT%H:%M:%SZ}",
            "SUN_ELEVATION": self.sun_elevation,
            "SUN_AZIMUTH": self.sun_azimuth,
        }
        return {key: str(value) for key, value in tags.items() if value not in (None, "")}


@dataclass(frozen=True)
class Band:
    """A band's descriptor, from its file or product. The output inherits all of it."""

    name: str = ""
    color: ColorInterp = ColorInterp.undefined
    scale: float = 1.0
    offset: float = 0.0
    unit: str = ""
    nodata: float | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    imagery_tags: Mapping[str, str] = field(default_factory=dict)  # GDAL's IMAGERY domain
    reflectance: Calibration | None = None  # used instead of `scale` and `offset`
    kind: BandKind | None = None  # as declared or not at all, until `RasterImage` has inferred it

    @classmethod
    def from_dataset(cls, dataset: Dataset, index: int) -> "Band":
        """Read the metadata of band `index`, counted from 1."""
        color = dataset.colorinterp[index - 1]
        name, tags = dataset.descriptions[index - 1] or "", dataset.tags(index)
        is_categorical = is_declared_categorical(name, tags) or has_color_table(dataset, index)
        return cls(
            name=name,
            color=ColorInterp.undefined if color in NON_SPECTRAL_COLORS else color,
            scale=dataset.scales[index - 1],
            offset=dataset.offsets[index - 1],
            unit=dataset.units[index - 1] or "",
            nodata=_read_nodata(dataset, index),
            tags={k: v for k, v in tags.items() if not k.startswith("STATISTICS_")},
            imagery_tags=dataset.tags(index, ns="IMAGERY"),
            kind=BandKind.CATEGORICAL if is_categorical else None,
        )

    @property
    def wavelength(self) -> float | None:
        """The central wavelength in µm, if known. A file converted from ENVI has its own tags."""
        unit = WAVELENGTH_UNITS.get(self.tags.get("wavelength_units", "").lower(), math.nan)
        try:
            standard = self.imagery_tags.get(WAVELENGTH_TAG)
            wavelength = float(standard or unit * float(self.tags.get("wavelength", "")))
        except ValueError:
            return None
        return wavelength if 0 < wavelength < math.inf else None

    @property
    def label(self) -> BandLabel:
        gain = self.reflectance.gain if self.reflectance else None
        return BandLabel(self.name, self.color.name, self.wavelength, gain, self.is_categorical)

    @property
    def is_categorical(self) -> bool:
        return self.kind is BandKind.CATEGORICAL

    @property
    def declared_kind(self) -> BandKind | None:
        """`SPECTRAL` if the band has a wavelength, a calibration or a color, else `kind`."""
        has_color = self.color != ColorInterp.undefined or find_labeled_colors([self.label])
        is_spectral = self.wavelength or self.reflectance or has_color
        return BandKind.SPECTRAL if is_spectral and not self.is_categorical else self.kind

    def remove_offset(self) -> "Band":
        reflectance = self.reflectance and self.reflectance._replace(offset=0.0)
        return replace(self, offset=0.0, reflectance=reflectance)

    def merge_metadata(self, product_band: "Band") -> "Band":
        """Return this band overridden by `product_band`, except for the file's nodata value."""
        scaled = product_band if (product_band.scale, product_band.offset) != (1, 0) else self
        named = product_band if product_band.name else self
        return replace(
            self,
            name=named.name,
            color=named.color,
            scale=scaled.scale,
            offset=scaled.offset,
            nodata=product_band.nodata if self.nodata is None else self.nodata,
            imagery_tags={**self.imagery_tags, **product_band.imagery_tags},
            reflectance=product_band.reflectance,
            kind=product_band.kind or self.kind,
        )


def _read_nodata(dataset: Dataset, index: int) -> float | None:
    """Return the nodata value. rasterio omits the largest 64-bit integer, which is not a double."""
    nodata, dtype = dataset.nodatavals[index - 1], dataset.dtypes[index - 1]
    is_omitted = nodata is None and dtype in ("int64", "uint64")
    if is_omitted and dataset.mask_flag_enums[index - 1] == [MaskFlags.nodata]:
        return np.iinfo(dtype).max
    return nodata


def has_color_table(dataset: Dataset, index: int) -> bool:
    """Return whether band `index`, counted from 1, has a palette other than the gray ramp."""
    is_palette = dataset.colorinterp[index - 1] == ColorInterp.palette
    colormap = dataset.colormap(index) if is_palette else {}
    return any(color[:3] != (value,) * 3 for value, color in colormap.items())


def assign_color_tags(bands: Sequence[Band]) -> tuple[Band, ...]:
    """Return `bands` with the color tags that their wavelengths and names imply, if any."""
    colors = find_declared_colors([band.label for band in bands])
    tags = {index: ColorInterp[color] for color, index in colors.items() if color != "nir"}
    return tuple(
        replace(band, color=tags.get(index, ColorInterp.undefined))
        if index in tags or band.color in RGB
        else band
        for index, band in enumerate(bands)
    )


def create_band(
    name: str,
    wavelength_range: tuple[float, float] | None = None,
    reflectance: Calibration | None = None,
    nodata: float | None = None,
    number: str = "",
) -> Band:
    """Return a product's band with a `name` such as "red" or "NIR"; wavelengths are in µm."""
    tags = {}
    if wavelength_range:
        low, high = wavelength_range
        tags = {WAVELENGTH_TAG: f"{(low + high) / 2:.4g}", FWHM_TAG: f"{high - low:.4g}"}
    color = ColorInterp[name if name in ("red", "green", "blue") else "undefined"]
    label = f"{number} {name}".strip()
    return Band(label, color, nodata=nodata, imagery_tags=tags, reflectance=reflectance)


def write_band_metadata(dataset: Dataset, bands: Sequence[Band]) -> None:
    if any(band.color != ColorInterp.undefined for band in bands):
        dataset.colorinterp = [band.color for band in bands]
    dataset.scales = [band.scale for band in bands]
    dataset.offsets = [band.offset for band in bands]
    for index, band in enumerate(bands, 1):
        dataset.set_band_description(index, band.name)
        dataset.set_band_unit(index, band.unit)
        write_tags(dataset, index, band.tags)
        if band.is_categorical:
            dataset.update_tags(index, LAYER_TYPE="thematic")  # GDAL's term, from Erdas Imagine
        if band.reflectance:
            gain, offset, _ = band.reflectance
            dataset.update_tags(index, REFLECTANCE_GAIN=gain, REFLECTANCE_OFFSET=offset)
        dataset.update_tags(index, ns="IMAGERY", **band.imagery_tags)


def write_tags(dataset: Dataset, index: int, tags: Mapping[str, str]) -> None:
    """Add `tags` to band `index`, or to the dataset if `index` is 0."""
    # "bidx" and "ns" would collide with parameters of `update_tags`; GDAL's keys ignore case.
    keywords = {key.upper() if key in ("bidx", "ns") else key: tags[key] for key in tags}
    dataset.update_tags(index, **keywords)
