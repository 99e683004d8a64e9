"""Read Landsat 7, 8 and 9 products from an MTL file in text, JSON or XML format."""

import re
from typing import NamedTuple

from ..metadata import Acquisition, Calibration, CloudFlags, create_band
from ..stack import RasterAsset
from .listing import ProductFile
from .metadata import Node, parse_time, read_metadata
from .product import (
    FILL_VALUE,
    Product,
    calibrate_radiance,
    correct_sun_elevation,
    create_calibration,
    format_band_warning,
    format_missing_error,
    resolve_image,
)

NAME_PATTERN = r".*MTL.*\.(txt|json|xml)"
CONTENT_MARKER = b"FILE_NAME_BAND_"

# The bits of the quality band that must all be set, by collection. Two bits are high confidence.
CLOUD_PATTERNS = {
    collection: [(bits, bits) for bits in masks]
    for collection, masks in {
        0: (3 << 12, 3 << 14),  # before the collections: cirrus, cloud
        1: (1 << 4, 3 << 7, 3 << 11),  # cloud, shadow, cirrus
        2: (1 << 1, 1 << 2, 1 << 3, 1 << 4),  # dilated cloud, cirrus, cloud, shadow
    }.items()
}


class _BandSpec(NamedTuple):
    number: int
    name: str
    wavelength_range: tuple[float, float]  # µm
    irradiance: float | None = None  # W/m²/µm; older MTL files calibrate only to radiance


_ETM = (  # irradiances of Chander, Markham and Helder (2009)
    _BandSpec(1, "blue", (0.45, 0.52), 1997),
    _BandSpec(2, "green", (0.52, 0.60), 1812),
    _BandSpec(3, "red", (0.63, 0.69), 1533),
    _BandSpec(4, "NIR", (0.77, 0.90), 1039),
    _BandSpec(5, "SWIR 1", (1.55, 1.75), 230.8),
    _BandSpec(7, "SWIR 2", (2.09, 2.35), 84.9),
)
_OLI = (  # without band 9 (cirrus), which has no surface signal
    _BandSpec(1, "coastal", (0.43, 0.45)),
    _BandSpec(2, "blue", (0.45, 0.51)),
    _BandSpec(3, "green", (0.53, 0.59)),
    _BandSpec(4, "red", (0.64, 0.67)),
    _BandSpec(5, "NIR", (0.85, 0.88)),
    _BandSpec(6, "SWIR 1", (1.57, 1.65)),
    _BandSpec(7, "SWIR 2", (2.11, 2.29)),
)
_BAND_SPECS = {"LANDSAT_7": _ETM, "LANDSAT_8": _OLI, "LANDSAT_9": _OLI}


def read_product(file: ProductFile) -> Product | None:
    """Return the PAN and the reflective bands whose files exist."""
    # Lookups return the first match: a Level-2 file repeats the keys for its Level-1 source.
    mtl = read_metadata(file)
    # Before 2012, the id was "Landsat7". EO-1 has MTL files too, with other band numbers.
    if not (match := re.fullmatch(r"LANDSAT_?(\d)", mtl.get_text("SPACECRAFT_ID").upper())):
        return None
    spacecraft = f"LANDSAT_{match[1]}"

    def find_image(number: int) -> ProductFile | None:
        return resolve_image(file, mtl.get_text(f"FILE_NAME_BAND_{number}|BAND{number}_FILE_NAME"))

    acquisition = Acquisition(
        mtl.get_text("LANDSAT_PRODUCT_ID") or mtl.get_text("LANDSAT_SCENE_ID"),
        spacecraft.replace("_", " ").title(),
        parse_time(f"{mtl.get_text('DATE_ACQUIRED')}T{mtl.get_text('SCENE_CENTER_TIME')}"),
        mtl.get_number("SUN_ELEVATION"),
        mtl.get_number("SUN_AZIMUTH"),
        _find_cloud_flags(file, mtl),
    )
    is_level_1 = (mtl.get_text("PROCESSING_LEVEL") or "L1").startswith("L1")
    assets, missing = [], []
    for spec in _BAND_SPECS.get(spacecraft, ()):
        band_id = f"B{spec.number}"
        if image := find_image(spec.number):
            reflectance = _read_calibration(mtl, spec, acquisition, is_level_1)
            band = create_band(spec.name, spec.wavelength_range, reflectance, FILL_VALUE, band_id)
            assets.append(RasterAsset("ms", [image.path], [band]))
        else:
            missing.append(band_id)
    if spacecraft not in _BAND_SPECS or not is_level_1:
        error_message = (
            f"The product '{file.path}' has no panchromatic band; use a Level-1 product of "
            "Landsat 7, 8 or 9, or specify its B8 file with the Level-2 band files."
        )
    elif pan := find_image(8):
        error_message = "" if assets else format_missing_error(file, "the reflective bands")
        assets.insert(0, RasterAsset("pan", [pan.path], [create_band("PAN", nodata=FILL_VALUE)]))
    else:
        error_message = format_missing_error(file, "the panchromatic band (B8)")
    return Product(
        [file],
        acquisition,
        assets,
        error_message,
        format_band_warning(file, missing),
        [node.value for node in mtl.find_all(r"\w*FILE_NAME\w*")],
        has_no_images=spacecraft in _BAND_SPECS and is_level_1 and not assets,
    )


def _find_cloud_flags(file: ProductFile, mtl: Node) -> CloudFlags | None:
    if image := resolve_image(file, mtl.get_text("FILE_NAME_QUALITY_L1_PIXEL")):
        return CloudFlags(image.path, CLOUD_PATTERNS[2])
    image = resolve_image(file, mtl.get_text("FILE_NAME_BAND_QUALITY"))
    collection = 1 if mtl.get_number("COLLECTION_NUMBER") else 0
    return CloudFlags(image.path, CLOUD_PATTERNS[collection]) if image else None


def _read_calibration(
    mtl: Node, spec: _BandSpec, acquisition: Acquisition, is_level_1: bool
) -> Calibration | None:
    group = mtl if is_level_1 else mtl.find_first("LEVEL2_SURFACE_REFLECTANCE_PARAMETERS")
    is_radiance = is_level_1 and not mtl.get_text(f"REFLECTANCE_MULT_BAND_{spec.number}")
    quantity = "RADIANCE" if is_radiance else "REFLECTANCE"
    gain = group.get_number(f"{quantity}_MULT_BAND_{spec.number}")
    offset = group.get_number(f"{quantity}_ADD_BAND_{spec.number}")
    if is_radiance:
        return calibrate_radiance(gain, offset, spec.irradiance, acquisition)
    if is_level_1:
        return correct_sun_elevation(gain, offset, acquisition)
    # Level-2 values are already corrected for the sun elevation.
    return create_calibration(gain, offset, surface=True) if gain and offset is not None else None
