"""Read DIMAP files, one per image.

Pléiades, Pléiades Neo and SPOT 6 and 7 use version 2. GEOSAT, SPOT 1 to 5 and others use version 1.
"""

from ..metadata import Acquisition, Band, Calibration, create_band
from ..stack import AssetRole, RasterAsset
from .listing import ProductFile
from .metadata import Node, parse_number, parse_time, read_metadata
from .product import (
    IMAGE_SUFFIXES,
    Product,
    calibrate_radiance,
    format_pansharpened_error,
    resolve_tile_paths,
)

NAME_PATTERN = r"DIM_.*\.XML|.*\.DIM"
CONTENT_MARKER = b"<Dimap_Document"
INDEX_PATTERN = r"(VOL_.*|SPOT_(LIST|PROD|VOL))\.XML"
REFLECTANCE_CALIBRATION = Calibration(1e-4, surface=True)  # corrected for Rayleigh scattering only

BAND_NAMES = {
    **{"B0": "blue", "B1": "green", "B2": "red", "B3": "NIR", "P": "PAN"},
    **{"DB": "deep blue", "B": "blue", "G": "green", "R": "red", "RE": "red edge"},
    **{"XS1": "green", "XS2": "red", "XS3": "NIR", "RED": "red", "GREEN": "green", "BLUE": "blue"},
}


def read_product(file: ProductFile) -> Product | None:
    """Return the PAN or the MS that `file` describes."""
    dim = read_metadata(file)
    processing = dim.get_text("SPECTRAL_PROCESSING")
    version = dim.find_first("METADATA_FORMAT").get_attribute("version")
    if version.startswith("1"):  # band files and raw data are left to GDAL's own driver
        hrefs = [node.get_attribute("href").lower() for node in dim.find_all("DATA_FILE_PATH")]
        is_one_image = len(hrefs) == 1 and hrefs[0].endswith(IMAGE_SUFFIXES)
        has_image = is_one_image and dim.get_text("BAND_DESCRIPTION")
    else:  # unlike index and RPC files, and SNAP's own format
        has_image = version.startswith("2") and processing
    if not has_image:
        return None
    time = f"{dim.get_text('IMAGING_DATE')}T{dim.get_text('IMAGING_TIME')}"
    center = dim.find_first("LOCATED_GEOMETRIC_VALUES", LOCATION_TYPE="Center")
    center = center if center.tag else dim
    acquisition = Acquisition(
        (dim.get_text("DATASET_NAME") if version < "2" else "") or file.stem.removeprefix("DIM_"),
        f"{dim.get_text('MISSION')} {dim.get_text('MISSION_INDEX')}".strip(),
        parse_time(time) or parse_time(dim.get_text("START_TIME")),
        center.get_number("SUN_ELEVATION"),
        center.get_number("SUN_AZIMUTH"),
    )
    if processing.startswith("PMS"):
        return Product([file], acquisition, error_message=format_pansharpened_error(file))
    if version.startswith("1"):
        return Product([file], acquisition, [_read_version_1_asset(file, dim, acquisition)])
    role: AssetRole = "pan" if processing in ("P", "PAN") else "ms"
    # The files store bands in display order (red first), not in the order of their ids.
    channels = dim.find_first("BAND_DISPLAY_ORDER").find_all(r"\w+_CHANNEL")
    display_order = dict.fromkeys(channel.value for channel in channels)
    assets = []
    for tile_set in dim.find_all("DATA_FILES"):  # a Neo MS has two, each with its own bands
        tiles = list(tile_set.find_all("DATA_FILE"))
        hrefs = [tile.find_first("DATA_FILE_PATH").get_attribute("href") for tile in tiles]
        offsets = [(_get_offset(dim, tile, "row"), _get_offset(dim, tile, "col")) for tile in tiles]
        band_ids = [node.get_text("BAND_ID") for node in tile_set.find_all("RASTER_INDEX")]
        bands = [_read_band(dim, band_id, acquisition) for band_id in band_ids or display_order]
        assets.append(RasterAsset(role, resolve_tile_paths(file, hrefs), bands, offsets, file.path))
    return Product([file], acquisition, assets)


def _read_version_1_asset(file: ProductFile, dim: Node, acquisition: Acquisition) -> RasterAsset:
    infos = sorted(
        dim.find_all("SPECTRAL_BAND_INFO"), key=lambda n: n.get_number("BAND_INDEX") or 0
    )
    values = (n for n in dim.find_all("SPECIAL_VALUE") if "nodata" in n.get_text(".*_TEXT").lower())
    nodata = next((value.get_number("SPECIAL_VALUE_INDEX") for value in values), None)
    bands = []
    for info in infos:
        # Only GEOSAT states ESUN. Its gain is a factor, whereas other vendors' may be a divisor.
        gain, bias, irradiance = map(info.get_number, ("PHYSICAL_GAIN", "PHYSICAL_BIAS", "ESUN"))
        reflectance = calibrate_radiance(gain, bias, irradiance, acquisition)
        name = info.get_text("BAND_DESCRIPTION")
        # "B1" is a band number here, and not the id of Pléiades' green band.
        name = name if name[1:].isdigit() else BAND_NAMES.get(name.upper(), name)
        bands.append(create_band(name, None, reflectance, nodata))
    href = dim.find_first("DATA_FILE_PATH").get_attribute("href")
    role: AssetRole = "pan" if len(bands) == 1 else "ms"
    return RasterAsset(role, resolve_tile_paths(file, [href]), bands, header_path=file.path)


def _get_offset(dim: Node, tile: Node, axis: str) -> int:
    """Return the first pixel of `tile` along `axis`, which is "row" or "col"."""
    size = parse_number(dim.find_first("NTILES_SIZE").get_attribute(f"n{axis}s")) or 0
    overlap = parse_number(dim.find_first("NTILES_OVERLAP").get_attribute(f"n{axis}s"))
    overlap = overlap or dim.get_number(f"OVERLAP_{axis.upper()}") or 0
    tile_number = parse_number(tile.get_attribute("tile_R" if axis == "row" else "tile_C")) or 1
    return (int(tile_number) - 1) * (int(size) - int(overlap))


def _read_band(dim: Node, band_id: str, acquisition: Acquisition) -> Band:
    spectrum = dim.find_first("BAND_SPECTRAL_RANGE", BAND_ID=band_id)
    low, high = spectrum.get_number("MIN"), spectrum.get_number("MAX")
    unit = 1e-3 if spectrum.get_text("MEASURE_UNIT").startswith("nano") else 1
    wavelength_range = (low * unit, high * unit) if low and high else None
    radiance = dim.find_first("BAND_RADIANCE", BAND_ID=band_id)
    processing, reflectance = dim.get_text("RADIOMETRIC_PROCESSING"), None
    if processing == "REFLECTANCE" and dim.get_number("NBITS") != 8:
        reflectance = REFLECTANCE_CALIBRATION
    elif processing in ("BASIC", "LINEAR_STRETCH") and (gain := radiance.get_number("GAIN")):
        irradiance = dim.find_first("BAND_SOLAR_IRRADIANCE", BAND_ID=band_id).get_number("VALUE")
        bias = radiance.get_number("BIAS")
        reflectance = calibrate_radiance(1 / gain, bias, irradiance, acquisition)
    special_value = dim.find_first("SPECIAL_VALUE", SPECIAL_VALUE_TEXT="NODATA")
    nodata = special_value.get_number("SPECIAL_VALUE_COUNT")
    return create_band(BAND_NAMES.get(band_id, band_id), wavelength_range, reflectance, nodata)
