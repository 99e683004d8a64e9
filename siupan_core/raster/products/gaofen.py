"""Read Gaofen PMS products from the XML sidecar of each image, which has no calibration."""

from datetime import timedelta, timezone

from ..metadata import Acquisition, create_band
from ..stack import RasterAsset
from .listing import ProductFile
from .metadata import parse_time, read_metadata
from .product import Product, format_missing_error

NAME_PATTERN = r"GF\d.*-(PAN|MSS|MUX)\d?\.xml"
BEIJING_TIME = timezone(timedelta(hours=8))
_BANDS = {"blue": (0.45, 0.52), "green": (0.52, 0.59), "red": (0.63, 0.69), "NIR": (0.77, 0.89)}


def read_product(file: ProductFile) -> Product | None:
    """Return the PAN or the MS that `file` describes."""
    xml = read_metadata(file)
    if not xml.get_text("SATELLITEID"):
        return None
    name, _, image_type = file.stem.rpartition("-")
    zenith = xml.get_number("SOLARZENITH")
    acquisition = Acquisition(
        name,
        f"{xml.get_text('SATELLITEID')} {xml.get_text('SENSORID')}".strip(),
        parse_time(xml.get_text("CENTERTIME"), BEIJING_TIME),
        None if zenith is None else 90 - zenith,
        xml.get_number("SOLARAZIMUTH"),
    )
    if not (image := file.find_sibling(".tiff", ".tif")):
        return Product([file], acquisition, (), format_missing_error(file, f"'{file.stem}.tiff'"))
    if image_type.upper().startswith("PAN"):
        return Product([file], acquisition, [RasterAsset("pan", [image.path])])
    bands = [create_band(name, wavelength_range) for name, wavelength_range in _BANDS.items()]
    return Product([file], acquisition, [RasterAsset("ms", [image.path], bands)])
