"""Option groups. Each field declares its default, limits and help text once.

The command line and the QGIS parameters are derived from these fields. QGIS imports this module,
so it must stay valid Python 3.9 and use the standard library alone.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from numbers import Real
from typing import Any

from .errors import require

OUTPUT_TYPES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float32", "float64"),
)
WEIGHTS_FILES = "Weights (*.safetensors)"
REGISTRATION_FILES = "Registration (*.json)"
GEOTIFF_FILES = "GeoTIFF (*.tif *.tiff)"
MAX_THREADS = 256
MIN_HEIGHT, MAX_HEIGHT = -600, 9000  # metres; they enclose all land, above either datum
SEED_RANGE = range(2**63)


class Kind(Enum):
    """An option's value type, which selects its click type and its QGIS parameter class."""

    FLAG = auto()
    INTEGER = auto()
    NUMBER = auto()
    NUMBERS = auto()  # one per word of `metavar`
    TEXT = auto()
    FILE = auto()
    OUTPUT_FILE = auto()
    RASTER = auto()  # any name that GDAL opens, which need not be a path
    VECTOR = auto()
    BANDS = auto()
    KEY_VALUES = auto()
    CRS = auto()


@dataclass(frozen=True)
class Option:
    """The presentation and the allowed values of one option."""

    kind: Kind
    label: str  # in QGIS's dialog
    help: str
    choices: Sequence[str] = ()  # the only values allowed
    suggestions: Sequence[str] = ()  # listed in QGIS; other values are allowed too
    limits: range | None = None
    unset: str = ""  # describes the default when it is None
    metavar: str | None = None
    file_filter: str = ""
    accepts_polygons: bool = False  # instead of a raster
    flag: str = ""  # on the command line; by default the field's name
    parameter: str = ""  # in QGIS; by default the field's name

    def make_field(self, default: Any) -> Any:
        """Return a dataclass field that has this declaration in its metadata."""
        return field(default=default, metadata={"option": self})

    def convert_value(self, name: str, value: Any) -> Any:
        """Return `value` as the built-in type of `kind`, or raise `SiupanError`."""

        def require_type(is_valid: bool, expected: str) -> None:
            require(is_valid, f"{name}={value!r} must be {expected}.")

        if self.kind is Kind.FLAG:
            require_type(value in (True, False), "True or False")
            return bool(value)
        if self.kind is Kind.INTEGER:
            require_type(isinstance(value, Real) and not value % 1, "an integer")
            return int(value)
        if self.kind is Kind.NUMBER:
            require_type(isinstance(value, Real), "a number")
            return float(value)
        if self.kind is Kind.NUMBERS:
            items: list[Any] = list(value) if isinstance(value, Iterable) else [None]
            require_type(all(isinstance(x, Real) for x in items), f"the numbers {self.metavar}")
            return tuple(map(float, items))
        if self.kind in (Kind.FILE, Kind.OUTPUT_FILE):
            require_type(isinstance(value, (str, os.PathLike)), "a path")
        if self.kind is Kind.CRS:  # also an EPSG code, or a rasterio or pyproj object
            return f"EPSG:{value}" if str(value).isdecimal() else str(value)
        if self.kind is Kind.KEY_VALUES:
            require_type(isinstance(value, Mapping), "a dictionary")
        return value

    def check_value(self, name: str, value: Any) -> None:
        """Raise `SiupanError` if `value` of the option `name` violates `choices` or `limits`."""
        require(
            not self.choices or value in self.choices,
            f"{name}={value!r} is not supported; use one of {', '.join(self.choices)}.",
        )
        if (limits := self.limits) is not None:
            step = f" that is a multiple of {limits.step}" if limits.step > 1 else ""
            require(
                limits[0] <= value <= limits[-1] and not (value - limits[0]) % limits.step,
                f"{name}={value} must be an integer from {limits[0]} to {limits[-1]}{step}.",
            )


def declarations(options: type[Options]) -> Iterator[tuple[str, Option, Any]]:
    """Yield each field's name, its `Option` with `flag` and `parameter` set, and its default."""
    for spec in fields(options):
        option = spec.metadata["option"]
        flag = option.flag or "--" + spec.name.replace("_", "-")
        option = replace(option, flag=flag, parameter=option.parameter or spec.name.upper())
        default = spec.default_factory() if callable(spec.default_factory) else spec.default
        yield spec.name, option, default


@dataclass(frozen=True)
class Options:
    """Base class of the option groups, which validate their fields on construction."""

    def __post_init__(self) -> None:
        for name, option, default in declarations(type(self)):
            if (value := getattr(self, name)) is None:
                value = default
            if value is not default:
                value = option.convert_value(name, value)
                option.check_value(name, value)
            object.__setattr__(self, name, value)  # the class is frozen


_DEVICE = Option(
    Kind.TEXT,
    "Device",
    "auto (an NVIDIA GPU if available, else the CPU), cpu, cuda, cuda:N, or mps (Apple GPU).",
    suggestions=("auto", "cpu", "cuda", "mps"),
)
_THREADS = Option(
    Kind.INTEGER,
    "Processor threads",
    "The maximum number of worker threads.",
    limits=range(1, MAX_THREADS + 1),
    unset="every core",
)


@dataclass(frozen=True)
class ShiftOptions(Options):
    """Options for estimating the shift. Pass them by keyword."""

    weights: str | os.PathLike[str] | None = Option(
        Kind.FILE,
        "Weights",
        "A weights file from your own training.",
        unset="the bundled ones",
        file_filter=WEIGHTS_FILES,
    ).make_field(None)
    device: str = _DEVICE.make_field("auto")
    threads: int | None = _THREADS.make_field(None)
    mask: str | os.PathLike[str] | None = Option(
        Kind.RASTER,
        "Mask",
        "Non-zero pixels or polygons, such as clouds, to exclude from measurements but still fuse.",
        accepts_polygons=True,
    ).make_field(None)
    cloud_mask: bool = Option(
        Kind.FLAG,
        "Mask the product's clouds",
        "Add the cloud, cirrus and shadow of a Landsat QA or Sentinel-2 SCL file to the mask.",
    ).make_field(False)


@dataclass(frozen=True)
class PairOptions(ShiftOptions):
    """Registration and tiling options, shared by assessment and fusion."""

    shift: tuple[float, float] | None = Option(
        Kind.NUMBERS,
        "Manual shift",
        "Shift the MS by this many PAN pixels instead of estimating the shift.",
        metavar="DX DY",
    ).make_field(None)
    registration: str | os.PathLike[str] | None = Option(
        Kind.FILE,
        "Registration file",
        "The saved result of an earlier shift estimate on the same pair.",
        unset="measured now",
        file_filter=REGISTRATION_FILES,
    ).make_field(None)
    tile_size: int | None = Option(
        Kind.INTEGER,
        "Tile size",
        "In PAN pixels; smaller tiles use less memory.",
        limits=range(64, 4096 + 1, 32),
        unset="to suit the machine",
    ).make_field(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.shift is None or self.registration is None,
            f"Got shift={self.shift} and registration='{self.registration}'; pass one, not both.",
        )
        require(
            self.shift is None or (len(self.shift) == 2 and all(map(math.isfinite, self.shift))),
            f"shift={self.shift} is not two finite numbers; pass dx and dy in PAN pixels.",
        )


@dataclass(frozen=True)
class FuseOptions(PairOptions):
    """Fusion options."""

    method: str = Option(
        Kind.TEXT,
        "Method",
        "siupan is the diffusion model. gsa is adaptive Gram-Schmidt, for a fast preview.",
        choices=("siupan", "gsa"),
    ).make_field("siupan")
    steps: int = Option(
        Kind.INTEGER,
        "Diffusion steps",
        "DDIM steps; each adds time, and more than two gain little.",
        limits=range(1, 51),
    ).make_field(2)
    seed: int = Option(
        Kind.INTEGER, "Random seed", "The same seed gives the same pixels.", limits=SEED_RANGE
    ).make_field(0)
    precision: str = Option(
        Kind.TEXT,
        "Precision",
        "The network's floating-point format. tf32 and float16 are for GPUs.",
        choices=("float32", "tf32", "float16"),
    ).make_field("float32")
    bands: str | Sequence[int | str] | None = Option(
        Kind.BANDS,
        "Bands to write",
        "Numbers, ranges or names in output order, such as 3,2,1 or 1-4 or nir,red. The fusion "
        "always uses all bands.",
        unset="all",
        metavar="3,2,1",
    ).make_field(None)


_CREATION_OPTIONS = Option(
    Kind.KEY_VALUES,
    "Creation options",
    "GDAL creation options, such as COMPRESS=DEFLATE.",
    metavar="KEY=VALUE",
    flag="--co",
)
_COG = Option(Kind.FLAG, "COG", "Write a Cloud Optimized GeoTIFF.")
_OVERVIEWS = Option(Kind.FLAG, "Overviews", "Add overviews for fast display.")


@dataclass(frozen=True)
class OutputOptions(Options):
    """Options for writing the fused GeoTIFF."""

    dtype: str | None = Option(
        Kind.TEXT,
        "Output data type",
        "Values are rounded and clipped to it, not rescaled.",
        choices=OUTPUT_TYPES,
        unset="the MS's",
        parameter="DATA_TYPE",
    ).make_field(None)
    creation_options: Mapping[str, str] = field(
        default_factory=dict, metadata={"option": _CREATION_OPTIONS}
    )
    cog: bool = _COG.make_field(False)
    overviews: bool = _OVERVIEWS.make_field(False)
    extent: tuple[float, float, float, float] | None = Option(
        Kind.NUMBERS,
        "Extent",
        "Fuse only this extent. Its pixels equal those of a full run.",
        metavar="XMIN YMIN XMAX YMAX",
        unset="the whole PAN",
    ).make_field(None)
    extent_crs: str | None = Option(
        Kind.TEXT,
        "Extent's CRS",
        "The coordinate system of the extent, such as EPSG:4326.",
        unset="the PAN's",
    ).make_field(None)
    cutline: str | os.PathLike[str] | None = Option(
        Kind.VECTOR, "Clip to polygons", "Fuse only the pixels inside this file's polygons."
    ).make_field(None)
    units: str = Option(
        Kind.TEXT,
        "Units",
        "stored keeps the MS's values. reflectance applies the product's calibration, and gives "
        "float32, or 10000 times the reflectance in an integer type.",
        choices=("stored", "reflectance"),
    ).make_field("stored")
    picture: str | None = Option(
        Kind.TEXT,
        "Picture",
        "Write a stretched 8-bit RGB image with a mask, as a compressed COG.",
        unset="the bands' values",
        choices=("natural", "false-colour"),
    ).make_field(None)
    stretch_from: str | os.PathLike[str] | None = Option(
        Kind.FILE,
        "Stretch from",
        "Write a picture with the stretch of this earlier picture, so that the two match.",
        unset="the scene's own",
        file_filter="Picture or stretch (*.tif *.tiff *.json)",
    ).make_field(None)
    quality: str | os.PathLike[str] | None = Option(
        Kind.OUTPUT_FILE,
        "Quality layer",
        "Also write a GeoTIFF of each pixel's expected error and quality flags.",
        file_filter=GEOTIFF_FILES,
    ).make_field(None)
    dem: str | os.PathLike[str] | None = Option(
        Kind.RASTER,
        "Elevation model (DEM)",
        "Orthorectify a product that has RPCs with these heights: a raster in any CRS, a VRT or a "
        "directory of tiles.",
    ).make_field(None)
    height: float | None = Option(
        Kind.NUMBER,
        "Terrain height, in metres",
        "Orthorectify on flat terrain at this height, instead of with a DEM.",
        metavar="METRES",
    ).make_field(None)
    dem_datum: str | None = Option(
        Kind.TEXT,
        "Datum of the heights",
        "egm96 for heights above sea level, as in SRTM, Copernicus and national DEMs. ellipsoid "
        "for heights above WGS 84.",
        choices=("egm96", "ellipsoid"),
        unset="egm96, unless the DEM's CRS is ellipsoidal",
    ).make_field(None)
    crs: str | None = Option(
        Kind.CRS,
        "Output CRS",
        "Resample the result to this coordinate system, such as EPSG:32631.",
        unset="the PAN's, or its UTM zone",
        metavar="CRS",
    ).make_field(None)
    resolution: float | None = Option(
        Kind.NUMBER,
        "Output pixel size",
        "Resample the result to this pixel size, in the units of the output CRS.",
        unset="the PAN's",
        metavar="SIZE",
    ).make_field(None)
    align_to: str | os.PathLike[str] | None = Option(
        Kind.RASTER,
        "Align to",
        "Move the result onto this basemap or earlier image, of any CRS, pixel size and bands.",
    ).make_field(None)

    @property
    def is_resampled(self) -> bool:
        """Whether the output has a grid of its own, instead of the PAN's."""
        values = self.dem, self.height, self.crs, self.resolution, self.align_to
        return any(value is not None for value in values)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stretch_from is not None and self.picture is None:
            object.__setattr__(self, "picture", "natural")
        require(
            self.dem is None or self.height is None,
            f"Got dem='{self.dem}' and height={self.height}; pass one, not both.",
        )
        require(
            self.dem_datum is None or self.dem is not None or self.height is not None,
            f"dem_datum={self.dem_datum!r} describes heights; also pass dem or height.",
        )
        require(
            self.height is None or MIN_HEIGHT < self.height < MAX_HEIGHT,
            f"height={self.height} must be from {MIN_HEIGHT} to {MAX_HEIGHT} metres.",
        )
        require(
            self.resolution is None or 0 < self.resolution < math.inf,
            f"resolution={self.resolution} must be positive and finite.",
        )
        require(
            self.picture is None or (self.dtype in (None, "uint8") and self.units == "stored"),
            f"picture={self.picture!r} is stretched to 8 bits, which conflicts with "
            f"dtype={self.dtype!r}, units={self.units!r}; set either picture, or dtype and units.",
        )


@dataclass(frozen=True)
class CoregisterOptions(Options):
    """Options for co-registering two images."""

    no_local_shifts: bool = Option(
        Kind.FLAG,
        "No local shifts",
        "Apply one affine transform, which preserves real movement such as a glacier's.",
    ).make_field(False)
    mask: str | os.PathLike[str] | None = Option(
        Kind.RASTER,
        "Mask",
        "Non-zero pixels or polygons on the target, such as moving ground, that are not measured.",
        accepts_polygons=True,
    ).make_field(None)
    creation_options: Mapping[str, str] = field(
        default_factory=dict, metadata={"option": _CREATION_OPTIONS}
    )
    cog: bool = _COG.make_field(False)
    overviews: bool = _OVERVIEWS.make_field(False)
    threads: int | None = _THREADS.make_field(None)


@dataclass(frozen=True)
class TrainOptions(Options):
    """Training options."""

    minutes: float = Option(
        Kind.NUMBER, "Time (minutes)", "Training time, excluding reading the pairs."
    ).make_field(10.0)
    start: str | os.PathLike[str] | None = Option(
        Kind.FILE,
        "Starting weights",
        "The weights to start from.",
        unset="the bundled ones",
        file_filter=WEIGHTS_FILES,
    ).make_field(None)
    from_scratch: bool = Option(
        Kind.FLAG, "Start from scratch", "Start from random weights, which takes far longer."
    ).make_field(False)
    objective: str = Option(
        Kind.TEXT,
        "Objective",
        "paper uses the published losses alone; full adds scale consistency and known shifts.",
        choices=("full", "paper"),
    ).make_field("full")
    seed: int = Option(
        Kind.INTEGER, "Random seed", "Sets the order of the training windows.", limits=SEED_RANGE
    ).make_field(0)
    device: str = _DEVICE.make_field("auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.minutes < math.inf, f"minutes={self.minutes} must be positive and finite.")
        require(
            self.start is None or not self.from_scratch,
            f"Got start='{self.start}' and from_scratch=True; pass one, not both.",
        )
