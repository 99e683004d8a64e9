"""Read WorldView, Legion, GeoEye-1 and QuickBird products from Maxar IMD, TIL and XML files."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from rasterio.rpc import RPC

from ...errors import SiupanError
from ...image.box import Box
from ...image.pair import Placement
from ..grid import Grid
from ..metadata import Acquisition, Band, create_band
from ..stack import AssetRole, RasterAsset
from ..validation import create_corrupt_file_error
from .listing import ProductFile
from .metadata import Node, parse_time, read_metadata
from .product import (
    MissingImagesError,
    Product,
    calibrate_radiance,
    format_missing_error,
    format_pansharpened_error,
    resolve_tile_paths,
)
from .rpcs import read_rpcs

NAME_PATTERN = r".*\.(IMD|TIL)|\d\d[A-Z]{3}\d{8}-\w+-\w+\.XML"
CONTENT_MARKER = b"<isd>"


class _BandSpec(NamedTuple):
    wavelength_range: tuple[float, float]  # µm
    irradiance: float  # W/m²/µm, from Thuillier's solar spectrum
    gain: float = 1.0  # with `offset`, Maxar's adjustment of the IMD's radiance calibration
    offset: float = 0.0


_BAND_NAMES = {
    **{"C": "coastal", "B": "blue", "G": "green", "Y": "yellow", "R": "red", "RE": "red edge"},
    **{"N": "NIR", "N2": "NIR 2", "RE1": "red edge 1", "RE2": "red edge 2", "P": "PAN"},
}
_BAND_SPECS = {  # adjustment version 2018v0; 2016v0 for QB02 and 2017v0 for WV04
    "WV02": {
        "C": _BandSpec((0.400, 0.450), 1773.81, 1.203, -11.839),
        "B": _BandSpec((0.450, 0.510), 2007.27, 1.002, -9.835),
        "G": _BandSpec((0.510, 0.580), 1829.62, 0.953, -7.218),
        "Y": _BandSpec((0.585, 0.625), 1701.85, 0.946, -5.675),
        "R": _BandSpec((0.630, 0.690), 1538.85, 0.955, -5.046),
        "RE": _BandSpec((0.705, 0.745), 1346.09, 0.980, -6.114),
        "N": _BandSpec((0.770, 0.895), 1053.21, 0.966, -5.096),
        "N2": _BandSpec((0.860, 1.040), 856.599, 1.010, -4.059),
    },
    "WV03": {
        "C": _BandSpec((0.400, 0.450), 1757.89, 0.938, -13.099),
        "B": _BandSpec((0.450, 0.510), 2004.61, 0.946, -9.409),
        "G": _BandSpec((0.510, 0.580), 1830.18, 0.958, -7.771),
        "Y": _BandSpec((0.585, 0.625), 1712.07, 0.979, -5.489),
        "R": _BandSpec((0.630, 0.690), 1535.33, 0.969, -4.579),
        "RE": _BandSpec((0.705, 0.745), 1348.08, 1.027, -5.552),
        "N": _BandSpec((0.770, 0.895), 1055.94, 0.977, -6.508),
        "N2": _BandSpec((0.860, 1.040), 858.77, 1.007, -3.699),
    },
    "WV04": {
        "B": _BandSpec((0.450, 0.510), 2009.45),
        "G": _BandSpec((0.510, 0.580), 1831.88),
        "R": _BandSpec((0.655, 0.690), 1492.12),
        "N": _BandSpec((0.780, 0.920), 937.80),
    },
    "GE01": {
        "B": _BandSpec((0.450, 0.510), 1993.18, 1.041),
        "G": _BandSpec((0.510, 0.580), 1828.83, 0.972),
        "R": _BandSpec((0.655, 0.690), 1491.49, 0.979),
        "N": _BandSpec((0.780, 0.920), 1022.58, 0.951),
    },
    "QB02": {
        "B": _BandSpec((0.430, 0.545), 1949.59, 1.105, -2.820),
        "G": _BandSpec((0.466, 0.620), 1823.64, 1.071, -3.338),
        "R": _BandSpec((0.590, 0.710), 1553.78, 1.060, -2.954),
        "N": _BandSpec((0.715, 0.918), 1102.85, 1.020, -4.722),
    },
}
_LEGION_BANDS = {  # wavelength range, and the irradiances of LG01 and LG02
    "C": ((0.400, 0.450), 1756.808, 1748.182),
    "B": ((0.450, 0.510), 2020.761, 2021.502),
    "G": ((0.510, 0.580), 1877.814, 1878.494),
    "Y": ((0.585, 0.625), 1750.532, 1745.874),
    "R": ((0.630, 0.690), 1551.612, 1552.111),
    "RE1": ((0.695, 0.715), 1413.868, 1411.140),
    "RE2": ((0.730, 0.750), 1298.429, 1292.678),
    "N": ((0.770, 0.895), 1047.560, 1049.999),
}
_BAND_SPECS |= {  # later satellites get the mean of these two, which differ by at most 0.5%
    sensor: {
        key: _BandSpec(wavelength_range, (1 - weight) * first + weight * second)
        for key, (wavelength_range, first, second) in _LEGION_BANDS.items()
    }
    for sensor, weight in (("LG01", 0), ("LG02", 1), ("LG", 0.5))
}


def read_product(file: ProductFile) -> Product | None:
    """Return the PAN or the MS that `file` describes."""
    imd_file = file.find_sibling(".IMD", ".XML")
    imd = read_metadata(imd_file or file)
    band_id = imd.get_text("BANDID")
    # "All-" denotes WorldView-3 SWIR, whose resolution is too low for the PAN.
    if not imd_file or not band_id or band_id.startswith("All-"):
        return None
    til_file = file.find_sibling(".TIL")
    metadata = [imd_file, til_file] if til_file else [imd_file]
    acquisition = Acquisition(
        file.stem,
        imd.get_text("SATID"),
        parse_time(imd.get_text("FIRSTLINETIME") or imd.get_text("EARLIESTACQTIME")),
        imd.get_number("MEANSUNEL|SUNEL"),
        imd.get_number("MEANSUNAZ|SUNAZ"),
    )
    if imd.get_text("PANSHARPENALGORITHM") not in ("", "None"):
        return Product(metadata, acquisition, error_message=format_pansharpened_error(file))

    role: AssetRole = "pan" if band_id == "P" else "ms"
    groups = {node.tag.removeprefix("BAND_"): node for node in imd.find_all(r"BAND_\w+")}
    # A band id such as "RGB" also specifies the band order.
    is_order = re.fullmatch("[BGRN]{3,4}", band_id) and set(band_id) == set(groups)
    keys = band_id if is_order else groups
    bands = [_read_band(imd, key, groups[key], acquisition) for key in keys]
    try:
        if tiles := list((read_metadata(til_file) if til_file else imd).find_all(r"TILE(_\d+)?")):
            paths = resolve_tile_paths(file, [tile.get_text("FILENAME") for tile in tiles])
            offsets = [_get_tile_offset(til_file or imd_file, tile) for tile in tiles]
            asset = RasterAsset(role, paths, bands, offsets, til_file.path if til_file else None)
        elif image := file.find_sibling(".TIF", ".NTF", ".JP2", ".TIFF"):
            asset = RasterAsset(role, [image.path], bands)
        else:
            raise MissingImagesError(format_missing_error(file, "the image"))
        # GDAL looks for an RPB file under each tile's name, but it has the name of the scene.
        rpc_file = file.find_sibling(".RPB", ".XML") or imd_file
        asset = asset._replace(rpcs=_offset_rpcs(read_rpcs(rpc_file), asset.tile_offsets))
    except SiupanError as error:
        return Product.from_error(metadata, acquisition, error)
    return Product([*metadata, rpc_file], acquisition, [asset])


def _offset_rpcs(rpcs: RPC | None, tile_offsets: Iterable[tuple[int, int]]) -> list[RPC | None]:
    """Return a scene's `rpcs` in the pixels of each tile, given its first row and column."""
    scene = Grid(Box(0, 0, 1, 1), rpcs=rpcs)
    return [scene.derive_grid(Placement(1, 1, x, y), (1, 1)).rpcs for y, x in tile_offsets]


def _get_tile_offset(file: ProductFile, tile: Node) -> tuple[int, int]:
    top, left = tile.get_number("ULROWOFFSET"), tile.get_number("ULCOLOFFSET")
    if top is None or left is None:
        raise create_corrupt_file_error(file.path, f"{tile.tag} lacks ULRowOffset or ULColOffset")
    return int(top), int(left)


def _read_band(imd: Node, key: str, group: Node, acquisition: Acquisition) -> Band:
    specs = _BAND_SPECS.get(acquisition.sensor) or _BAND_SPECS.get(acquisition.sensor[:2], {})
    spec, reflectance = specs.get(key), None
    factor, bandwidth = group.get_number("ABSCALFACTOR"), group.get_number("EFFECTIVEBANDWIDTH")
    # A stretch (DRA) or an atmospheric correction (ACOMP) invalidates the calibration factors.
    if spec and factor and bandwidth and imd.get_text("RADIOMETRICENHANCEMENT") in ("", "Off"):
        gain = spec.gain * factor / bandwidth
        reflectance = calibrate_radiance(gain, spec.offset, spec.irradiance, acquisition)
    return create_band(_BAND_NAMES.get(key, key), spec and spec.wavelength_range, reflectance)
