"""Identify the images among files that have no vendor metadata, by their suffixes and sidecars."""

import re
from collections.abc import Sequence

from ..metadata import create_band
from ..stack import RasterAsset
from .dimap import BAND_NAMES
from .listing import ARCHIVE_SUFFIXES, ProductFile, Skipped
from .product import IMAGE_SUFFIXES
from .rpcs import read_rpcs

ENVI_SUFFIXES = (".dat", ".bsq", ".bil", ".bip", ".raw", ".bin", ".envi", "")  # with a .hdr file
PREVIEW_SUFFIXES = (".jpg", ".jpeg", ".png")  # used only if there is no other image
UNUSED_FORMATS = {
    PREVIEW_SUFFIXES: "in a preview format",
    ARCHIVE_SUFFIXES: "an archive",
    (".7z", ".rar", ".gz", ".bz2"): "compressed in a format that must be extracted first",
    (".vrt", ".h5", ".he5", ".hdf", ".nc", ".ecw", ".sid", ".pix", ".gpkg"): (
        "in a format that is opened only as an explicit PAN or MS"
    ),
}


def is_image(file: ProductFile) -> bool:
    """Return whether `file` has the suffix of an image format other than a preview's."""
    if file.name.removeprefix(file.stem).lower() in ENVI_SUFFIXES:
        return bool(file.find_sibling(".hdr") or file.resolve_href(f"{file.name}.hdr"))
    return file.name.lower().endswith(IMAGE_SUFFIXES)


def list_unused_formats(files: Sequence[ProductFile]) -> Skipped:
    """Return the `files` that may contain images but are not `is_image`."""
    return {
        file.path: reason
        for suffixes, reason in reversed(UNUSED_FORMATS.items())
        for file in files
        if file.name.lower().endswith(suffixes)
    }


def list_image_assets(files: Sequence[ProductFile]) -> list[RasterAsset]:
    """Return the images among `files`, all with the role "ms", for `select_pair`."""
    previews = [file for file in files if file.name.lower().endswith(PREVIEW_SUFFIXES)]
    images = list(filter(is_image, files)) or previews
    return list(map(read_geom_asset, images))


def read_geom_asset(image: ProductFile) -> RasterAsset:
    """Return `image` as an MS, with the RPCs and bands in the sidecar of Orfeo ToolBox, if any."""
    if not (geom := image.find_sibling(".geom")):
        return RasterAsset("ms", [image.path])
    match = re.search(r'band_name_list:[ "]*([\w ]+)', geom.read_text())
    ids = match[1].split() if match else []
    # Only Airbus numbers its bands from B0.
    bands = [create_band(BAND_NAMES.get(band_id, band_id)) for band_id in ids if "B0" in ids]
    return RasterAsset("ms", [image.path], bands, header_path=geom.path, rpcs=[read_rpcs(geom)])
