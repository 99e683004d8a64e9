"""Read a STAC item, whose assets are local files or URLs."""

import json
import posixpath
import re
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...errors import require
from ...runtime.urls import Url, to_dataset_name
from .. import remote
from ..metadata import Acquisition, Band, CloudFlags, create_band
from ..stack import RasterAsset
from . import landsat, sentinel2
from .image_files import is_image
from .listing import MAX_METADATA_BYTES, ProductFile
from .metadata import parse_number, parse_time, read_json
from .product import IMAGE_SUFFIXES, Product, create_calibration

NAME_PATTERN = r".*\.(geo)?json"
IGNORED_ROLES = {"thumbnail", "overview", "visual", "metadata", "cloud", "data-mask", "saturation"}
_NAMES = {"pan": "PAN", "nir": "NIR", "rededge": "red edge", "swir16": "SWIR 1", "swir22": "SWIR 2"}
_CLOUD_ASSETS = {  # by a pattern in an asset's key or file name
    r"(\b|_)scl(\b|_)": sentinel2.CLOUD_PATTERNS,
    "qa_pixel": landsat.CLOUD_PATTERNS[2],
}
_BAND_LISTS = "eo:bands", "raster:bands", "bands"  # STAC 1.0 has the first two, and 1.1 the third

Fields = dict[str, Any]


class _Asset(NamedTuple):
    path: str
    fields: Fields
    bands: list[Fields]  # with inherited fields, and without the prefixes of their keys


def read_product(file: ProductFile, allow_remote: bool = False) -> Product | None:
    """Return the item's images, all with the role "ms", for `generic.select_pair`.

    Set `allow_remote` only for an item that the user specified. Even then, URLs are ignored if a
    pair of images has been downloaded next to the item.
    """
    item = _to_dict(read_json(file))
    if not _is_item(item):
        return None

    def resolve_path(href: str) -> str | None:
        # A downloaded item may still have URLs, so fall back to the last path component.
        href = unquote(href.partition("?")[0]).removeprefix("file://")
        local = None if "://" in href else file.resolve_href(href)
        image = local or file.resolve_href(href.rpartition("/")[2])
        return image.path if image and is_image(image) else None

    paths = {key: resolve_path(href) for key, href in _get_hrefs(item).items()}
    if len(_list_images(item, paths)) < 2:
        urls = _resolve_urls(item, None) if allow_remote else {}
        paths = {key: path or urls.get(key) for key, path in paths.items()}
    return _build_product(file.path, item, paths)._replace(metadata=[file])


def read_remote_product(url: Url) -> Product:
    """Return the images of the item at `url`, none of which is a local file."""
    try:
        item = _to_dict(json.loads(remote.read_bytes(url, MAX_METADATA_BYTES)))
    except (ValueError, RecursionError):
        item = {}
    hint = "specify the URL of one item, or those of a PAN and an MS image"
    require(_is_item(item), f"'{url}' is not a STAC item; {hint}.")
    return _build_product(url, item, dict(_resolve_urls(item, url)))


def _is_item(item: Fields) -> bool:
    return "stac_version" in item and bool(_to_dict(item.get("assets")))


def _get_hrefs(item: Fields) -> dict[str, str]:
    return {key: str(_to_dict(asset).get("href", "")) for key, asset in item["assets"].items()}


def _resolve_urls(item: Fields, base: Url | None) -> dict[str, Url]:
    """Return the URL of each remote image. A relative one inherits the query string of `base`."""
    urls = {}
    for key, href in _get_hrefs(item).items():
        if base and not re.match(r"\w+:|//", href):
            root, _, query = base.unredacted.removeprefix("/vsicurl/").partition("?")
            origin, path = re.split(r"(?<=[^/:])(?=/|$)", root, maxsplit=1)
            href, _, own_query = href.partition("?")
            href = href if origin.lower().startswith("http") else unquote(href)
            href = origin + posixpath.normpath(posixpath.join(posixpath.dirname(path), href))
            url = Url(f"{href}?{own_query or query}".removesuffix("?"))
        elif isinstance(name := to_dataset_name(href), Url) and not name.is_gdal_name:
            url = name
        else:
            continue
        media_type = str(_to_dict(item["assets"][key]).get("type"))
        if url.lower().endswith(IMAGE_SUFFIXES) or re.match("image/(tiff|jp2)", media_type):
            urls[key] = url
    return urls


def _list_images(item: Fields, paths: dict[str, str | None]) -> list[_Asset]:
    properties, images = _to_dict(item.get("properties")), {}
    for key, path in paths.items():
        asset = _to_dict(item["assets"][key])
        if path and not _get_roles(asset) & IGNORED_ROLES and not _find_cloud_flags({key: path}):
            images[path] = _Asset(path, asset, _inherit_band_fields(properties, asset))
    return _remove_remote_copies(list(images.values()))


def _inherit_band_fields(properties: Fields, asset: Fields) -> list[Fields]:
    """Return each band's fields, which override the asset's, which override the item's."""

    def merge_bands(fields: Fields) -> list[Fields]:
        lists = (_to_list(fields.get(key)) for key in _BAND_LISTS)
        return [_merge_fields(*entries) for entries in zip_longest(*lists)]

    item_bands, bands = merge_bands(properties), merge_bands(asset)
    # In STAC 1.0, the item's list is the union of all assets' bands, which they refer to by name.
    by_name = {str(band["name"]): band for band in item_bands if "name" in band}
    defaults = {key: value for key, value in properties.items() if key != "name"}
    return [
        _merge_fields(defaults, by_name.get(str(band.get("name"))), asset, band)
        for band in bands or (item_bands if "bands" in properties else []) or [{}]
    ]


def _merge_fields(*levels: Any) -> Fields:
    """Merge `levels`, of which the last wins. Only the extensions that describe bands count."""
    fields = ((key, value) for level in levels for key, value in _to_dict(level).items())
    return {re.sub("^(eo|raster):", "", key): value for key, value in fields if value is not None}


def _remove_remote_copies(images: list[_Asset]) -> list[_Asset]:
    """Keep the finest GeoTIFF of each band, which a catalog also offers resampled or as JP2."""

    def get_identity(image: _Asset) -> str:
        keys = "name", "common_name", "center_wavelength"
        values = [image.bands[0].get(key) for key in keys]
        return str(values) if len(image.bands) == 1 and any(values) else image.path

    def get_rank(image: _Asset) -> tuple[bool, float, bool]:
        size = parse_number(image.bands[0].get("spatial_resolution") or image.bands[0].get("gsd"))
        return isinstance(image.path, Url), size or 0, image.path.lower().endswith(".jp2")

    best = {get_identity(i): get_rank(i) for i in sorted(images, key=get_rank, reverse=True)}
    return [i for i in images if not get_rank(i)[0] or get_rank(i) == best[get_identity(i)]]


def _build_product(name: str, item: Fields, paths: dict[str, str | None]) -> Product:
    properties = _to_dict(item.get("properties"))
    acquisition = Acquisition(
        str(item.get("id", "")),
        str(properties.get("platform", "")),
        parse_time(str(properties.get("datetime") or properties.get("start_datetime"))),
        parse_number(properties.get("view:sun_elevation")),
        parse_number(properties.get("view:sun_azimuth")),
        _find_cloud_flags(paths),
    )
    level = re.search(r"L([12])", f"{properties.get('processing:level', '')} {acquisition.name}")
    assets = []
    for path, asset, band_fields in _list_images(item, paths):
        surface = level[1] == "2" if level and "reflectance" in _get_roles(asset) else None
        bands = [_read_band(fields, surface) for fields in band_fields]
        if properties.get("earthsearch:boa_offset_applied") is True:
            bands = list(map(Band.remove_offset, bands))
        assets.append(RasterAsset("ms", [path], bands))
    hint = "specify the item itself to read its URLs, or download its assets next to it"
    message = f"The STAC item '{name}' lacks a readable PAN and MS; {hint}."
    return Product([], acquisition, assets, "" if len(assets) > 1 else message)


def _find_cloud_flags(paths: dict[str, str | None]) -> CloudFlags | None:
    for key, path in sorted(paths.items()):  # "scl" precedes "scl-jp2", and 20 m precedes 60 m
        for pattern, patterns in _CLOUD_ASSETS.items():
            if path and re.search(pattern, f"{key} {posixpath.basename(path)}", re.IGNORECASE):
                return CloudFlags(path, patterns)
    return None


def _read_band(fields: Fields, surface: bool | None) -> Band:
    """If `surface` is None, omit the calibration."""
    keys = "center_wavelength", "full_width_half_max", "scale", "offset", "nodata"
    center, width, scale, offset, nodata = (parse_number(fields.get(key)) for key in keys)
    name = str(fields.get("common_name") or fields.get("name") or "")
    band = create_band(
        _NAMES.get(name, name),
        (center - (width or 0) / 2, center + (width or 0) / 2) if center else None,
        create_calibration(scale, offset or 0, surface) if scale and surface is not None else None,
        nodata,
    )
    return replace(band, scale=scale or 1.0, offset=offset or 0.0)


def _get_roles(asset: Fields) -> set[str]:
    return set(map(str, _to_list(asset.get("roles"))))


def _to_dict(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
