"""Read Sentinel-2 Level-1C and Level-2A products from the MTD file of a SAFE directory."""

import re

from ..metadata import Acquisition, Band, CloudFlags, create_band
from ..stack import RasterAsset
from .listing import ProductFile
from .metadata import Node, parse_number, parse_time, read_metadata
from .product import (
    FILL_VALUE,
    Product,
    create_calibration,
    format_band_warning,
    format_missing_error,
    resolve_image,
)

NAME_PATTERN = r"MTD_MSIL(1C|2A)\.xml"
CONTENT_MARKER = b"<IMAGE_FILE"
INDEX_PATTERN = r"manifest\.safe"
# The scene classes of shadow, cloud of medium and of high probability, and cirrus.
CLOUD_PATTERNS = [(0xFF, code) for code in (3, 8, 9, 10)]

# Name and pixel size in meters. The order is that of the metadata's band indices.
_BAND_SPECS = {
    "B01": ("coastal", 60),
    "B02": ("blue", 10),
    "B03": ("green", 10),
    "B04": ("red", 10),
    "B05": ("red edge 1", 20),
    "B06": ("red edge 2", 20),
    "B07": ("red edge 3", 20),
    "B08": ("NIR", 10),
    "B8A": ("narrow NIR", 20),
    "B09": ("water vapour", 60),
    "B10": None,  # cirrus, which has no surface signal
    "B11": ("SWIR 1", 20),
    "B12": ("SWIR 2", 20),
}


def read_product(file: ProductFile) -> Product | None:
    """Return each band whose file exists, at its native pixel size."""
    mtd = read_metadata(file)
    if not (hrefs := [node.value for node in mtd.find_all("IMAGE_FILE(_2A)?")]):
        return None
    tile_file = file.resolve_href(hrefs[0].partition("IMG_DATA")[0] + "MTD_TL.xml")
    tile = read_metadata(tile_file) if tile_file else mtd
    sun = tile.find_first("MEAN_SUN_ANGLE")
    zenith = sun.get_number("ZENITH_ANGLE")
    acquisition = Acquisition(
        mtd.get_text("PRODUCT_URI(_2A)?").removesuffix(".SAFE"),
        mtd.get_text("SPACECRAFT_NAME"),
        parse_time(tile.get_text("SENSING_TIME") or mtd.get_text("PRODUCT_START_TIME")),
        None if zenith is None else 90 - zenith,
        sun.get_number("AZIMUTH_ANGLE"),
        _find_cloud_flags(file, hrefs),
    )
    assets, missing = [], []
    for index, (band_id, spec) in enumerate(_BAND_SPECS.items()):
        if not spec:
            continue
        name, pixel_size = spec
        # Level 2A also contains resampled copies of most bands.
        native = (href for href in hrefs if re.search(rf"_{band_id}(_{pixel_size}m)?$", href))
        if image := resolve_image(file, f"{next(native, '')}.jp2"):
            band = _read_band(mtd, str(index), band_id.replace("B0", "B"), name)
            is_guide = pixel_size == min(other[1] for other in _BAND_SPECS.values() if other)
            assets.append(RasterAsset("guide" if is_guide else "ms", [image.path], [band]))
        else:
            missing.append(band_id)
    metadata = [file, tile_file] if tile_file else [file]
    names = [f"{href.rpartition('/')[2]}.jp2" for href in hrefs]
    product = Product(metadata, acquisition, assets, omitted_names=names, has_no_images=not assets)
    if product.is_bundle:
        return product._replace(warning_message=format_band_warning(file, missing))
    return product._replace(error_message=format_missing_error(file, ", ".join(missing)))


def _find_cloud_flags(file: ProductFile, hrefs: list[str]) -> CloudFlags | None:
    """Return the finest scene classification, or else the mask of opaque cloud and cirrus."""
    for href in sorted(href for href in hrefs if "_SCL_" in href):
        if image := resolve_image(file, f"{href}.jp2"):
            return CloudFlags(image.path, CLOUD_PATTERNS)
    image = resolve_image(file, hrefs[0].partition("IMG_DATA")[0] + "QI_DATA/MSK_CLASSI_B00.jp2")
    return CloudFlags(image.path, [(1, 1)], band_count=2) if image else None


def _read_band(mtd: Node, index: str, band_id: str, name: str) -> Band:
    wavelength_range = reflectance = None
    for spectrum in mtd.find_all("SPECTRAL_INFORMATION"):
        if spectrum.get_attribute("bandId") == index:
            wavelength = spectrum.find_first("WAVELENGTH")
            center, low, high = map(wavelength.get_number, ("CENTRAL", "MIN", "MAX"))  # nm
            if center and low and high:
                half_width = (high - low) / 2
                wavelength_range = (center - half_width) / 1000, (center + half_width) / 1000

    # ρ = (DN + offset) / quantification. Products from before 2022 have no offsets.
    nodes = mtd.find_all("(BOA|RADIO)_ADD_OFFSET")
    offsets = {node.get_attribute("band_id"): node.value for node in nodes}
    offset = parse_number(offsets.get(index)) if offsets else 0.0
    surface_quantification = mtd.get_number("(L2A_)?BOA_QUANTIFICATION_VALUE")
    quantification = surface_quantification or mtd.get_number("QUANTIFICATION_VALUE")
    if quantification and offset is not None:
        is_surface = bool(surface_quantification)
        reflectance = create_calibration(1 / quantification, offset / quantification, is_surface)
    return create_band(name, wavelength_range, reflectance, FILL_VALUE, band_id)
