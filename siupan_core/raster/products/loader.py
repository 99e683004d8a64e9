"""Resolve a directory, an archive, a metadata file or image paths to a `Product`."""

import logging
import os
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from ...errors import SiupanError, SiupanWarning, require
from ...runtime.progress import Progress
from ...runtime.urls import Url, to_dataset_name
from ..metadata import Acquisition
from ..stack import MAX_FILE_COUNT, AssetRole, RasterAsset
from ..validation import resolve_gdal_path
from . import bundles, dimap, generic, sentinel2, stac
from .bundles import match_name
from .directory_cache import cache_directories
from .filename_tokens import extract_tokens, is_auxiliary
from .image_files import (
    PREVIEW_SUFFIXES,
    is_image,
    list_image_assets,
    list_unused_formats,
    read_geom_asset,
)
from .listing import (
    ProductFile,
    Skipped,
    get_common_directory,
    is_archive,
    list_files,
    open_archive,
)
from .product import Product, format_skipped, quote_paths

INDEX_PATTERN = f"{dimap.INDEX_PATTERN}|{sentinel2.INDEX_PATTERN}"  # these denote their directory

logger = logging.getLogger(__name__)


@contextmanager
def open_product(location: str, progress: Progress) -> Iterator[Product]:
    """Yield the bundle in a directory or an archive, or that of a metadata file or a STAC URL."""
    location = to_dataset_name(location)
    resolve_gdal_path(location)  # raises if it does not exist
    path = Path(location)
    with ExitStack() as stack:
        if isinstance(location, Url):
            product = _assign_roles(location, stac.read_remote_product(location))
        elif is_archive(path):
            product = _find_bundle(location, stack.enter_context(open_archive(path, progress)), {})
        elif path.is_dir() or match_name(INDEX_PATTERN, path.name):
            files, skipped = list_files(path if path.is_dir() else path.parent)
            product = _find_bundle(location, files, skipped, search_sibling_directories=True)
        else:
            product = _read_bundle(ProductFile(path.as_posix()))
        require(not product.error_message, product.error_message)
        if product.warning_message:
            warnings.warn(product.warning_message, SiupanWarning, stacklevel=2)
        yield product


def build_product_from_paths(pan: Sequence[str], ms: Sequence[str]) -> Product:
    """Combine the images at these paths, with any vendor metadata, into one product."""
    known: list[Product] = []
    with cache_directories():
        pan_products = [_read_input_path("pan", path, known) for path in pan]
        ms_products = [_read_input_path("ms", path, known) for path in ms]
    products = pan_products + ms_products
    return Product(
        [file for product in products for file in product.metadata],
        next((product for product in ms_products if product.metadata), products[0]).acquisition,
        [asset for product in products for asset in product.assets],
    )


def list_unexpected_files(files: Sequence[ProductFile], products: Sequence[Product]) -> Skipped:
    """Return the unused rasters among the `files` around `products`.

    Masks, previews and bands that a vendor's reader omits are expected, so they are only logged.
    """
    used = {path for product in products for asset in product.assets for path in asset.paths}
    omitted_names = {name.lower() for product in products for name in product.omitted_names}
    reason = "not an image of the product's metadata"
    unused = {file.path: reason for file in filter(is_image, files)}
    unused |= list_unused_formats(files)
    common_tokens = extract_tokens(get_common_directory(used))
    unexpected = {}
    used = {posixpath.normpath(path).lower() for path in used}  # as in `resolve_href`
    for path in (path for path in unused if posixpath.normpath(path).lower() not in used):
        name = posixpath.basename(path).lower()
        is_omitted = name in omitted_names or name.endswith(PREVIEW_SUFFIXES)
        if is_omitted or is_auxiliary(extract_tokens(path) - common_tokens):
            logger.debug("Ignoring %s, a mask, a preview or a band that is not fused", path)
        else:
            unexpected[path] = unused[path]
    return unexpected


def _find_bundle(
    location: str,
    files: Sequence[ProductFile],
    skipped: Skipped,
    search_sibling_directories: bool = False,
) -> Product:
    """Return the only bundle among the `files` of a directory or an archive."""
    products = bundles.read_products(files)
    items = [] if products else [p for p in bundles.read_stac_items(files) if not p.error_message]
    if len(items) == 1:
        return _assign_roles(location, items[0], skipped | list_unexpected_files(files, items))
    if not products and not items:  # the metadata may have been renamed
        renamed = bundles.read_products(files, by_content=True)
        products = [product for product in renamed if not product.error_message]
    if not products:
        return _select_images(location, files, skipped)

    bundle = _select_bundle(location, products, search_sibling_directories)
    valid = [product for product in products if not product.error_message]
    is_partial = len({p.has_pan for p in valid}) < 2 and not any(p.is_bundle for p in valid)
    if (
        bundle.error_message
        and is_partial
        and all(p.has_no_images for p in products if p.error_message)
    ):
        with suppress(SiupanError):  # the images were renamed, or only one has metadata
            product = _select_images(location, files, skipped, valid)
            problem = bundle.error_message.rsplit(";", 1)[0].removesuffix(".")
            return product._replace(warning_message=f"{problem}. {product.warning_message}")
    if skipped := skipped | list_unexpected_files(files, [bundle]):
        names = format_skipped(skipped, get_common_directory([*skipped, *(f.path for f in files)]))
        message = f"In '{location}', '{bundle.metadata[0].name}' is used, ignoring {names}."
        return bundle._replace(warning_message=f"{bundle.warning_message} {message}".strip())
    return bundle


def _select_bundle(
    location: str, products: Sequence[Product], search_sibling_directories: bool
) -> Product:
    """Return the one scene that `products` form, which may have an `error_message`."""
    valid = [product for product in products if not product.error_message]
    if len(valid) > 2 and len(valid) == len(products) and (joined := bundles.join_parts(valid)):
        return joined
    if len(scenes := bundles.build_bundles(products)) > 1:
        prefix = get_common_directory(product.metadata[0].path for product in products)
        names = quote_paths((scene.metadata[0].path for scene in scenes), prefix)
        raise SiupanError(
            f"'{location}' contains {len(scenes)} scenes; specify the metadata file of one "
            f"({names}), or fuse them all with `siupan batch`."
        )
    if scenes and not scenes[0].error_message:
        return scenes[0]
    if len(products) == 1 and search_sibling_directories:
        return bundles.complete_bundle_nearby(products[0])
    # A product's own error explains why the other one has no complement.
    failed = (product for product in products if product.error_message)
    return next(failed, scenes[0] if scenes else bundles.complete_bundle(products[0], []))


def _select_images(
    location: str, files: Sequence[ProductFile], skipped: Skipped, described: Sequence[Product] = ()
) -> Product:
    """Select a PAN and an MS by their pixel sizes, with the bands of the `described` products."""
    declared = {p: asset.bands for d in described for asset in d.assets for p in asset.paths}
    assets = [a._replace(bands=declared.get(a.paths[0], a.bands)) for a in list_image_assets(files)]
    prefix = get_common_directory(file.path for file in files)
    if not assets and (archives := [file.path for file in files if is_archive(Path(file.name))]):
        names = quote_paths(archives, prefix)
        raise SiupanError(f"'{location}' has only archives; specify one: {names}.")
    skipped = skipped | list_unused_formats(files)
    metadata = [file for product in described for file in product.metadata]
    product = Product(metadata, described[0].acquisition if described else Acquisition(), assets)

    if nested := _find_nested_scenes(images := list(filter(is_image, files))):
        nested_paths = {file.path for group in nested.values() for file in group}
        outer_paths = {file.path for file in generic.drop_auxiliary(images)} - nested_paths
        outer = product._replace(assets=[a for a in assets if a.paths[0] not in nested_paths])
        with suppress(SiupanError):
            if outer_paths:  # previews alone do not take precedence over a subdirectory's scene
                reasons = skipped | dict.fromkeys(nested, "another scene")
                return _assign_roles(location, outer, reasons)
    return _assign_roles(location, product, skipped)


def _find_nested_scenes(images: Sequence[ProductFile]) -> dict[str, list[ProductFile]]:
    """Return the subdirectories of the common directory of `images` that have their own scene."""
    prefix, groups = get_common_directory(file.path for file in images), defaultdict(list)
    for file in images if len(images) <= MAX_FILE_COUNT else ():
        name, separator, _ = file.path.removeprefix(prefix).partition("/")
        if separator:
            groups[prefix + name].append(file)
    return {path: group for path, group in groups.items() if generic.has_pair(group)}


def _read_bundle(file: ProductFile) -> Product:
    """Return the bundle of a metadata file. Its other image may be in a sibling directory."""
    product = bundles.read_vendor_metadata(file)
    may_be_stac = not product and match_name(stac.NAME_PATTERN, file.name)
    if may_be_stac and (item := stac.read_product(file, allow_remote=True)):
        return _assign_roles(file.path, item)
    if not product:
        raise SiupanError(
            f"'{file.path}' is not a product; specify a directory, an archive or a vendor's "
            "metadata file, or both a PAN and an MS image."
        )
    return bundles.complete_bundle_nearby(product)


def _read_input_path(role: AssetRole, path: str, known: list[Product]) -> Product:
    """Return the image at `path`, or the images of the metadata file at `path`, with `role`.

    `known` keeps the products that were read for the previous path, which may list this one too.
    """
    asset = RasterAsset(role, [to_dataset_name(path)], offline=False)
    if not os.path.isfile(path):  # noqa: PTH113  # Path.is_file raises for a name that is too long
        return Product([], Acquisition(), [asset])
    file = ProductFile(Path(path).as_posix())
    if (product := bundles.read_vendor_metadata(file)) and not product.is_bundle:
        require(not product.error_message, product.error_message)
        return product._replace(assets=[listed._replace(role=role) for listed in product.assets])
    tile_path = posixpath.normpath(file.path)
    if not any(tile_path in listed.paths for product in known for listed in product.assets):
        candidates = bundles.list_metadata(file, posixpath.dirname(file.path), by_content=True)
        known[:] = bundles.read_products(islice(candidates, bundles.CANDIDATE_COUNT), True)
    for product in known:
        for listed in (listed for listed in product.assets if tile_path in listed.paths):
            header_path = listed.header_path if len(listed.paths) == 1 else None
            rpcs = listed.rpcs[listed.paths.index(tile_path) :][:1]
            asset = asset._replace(bands=listed.bands, header_path=header_path, rpcs=rpcs)
            return product._replace(assets=[asset])
    described = read_geom_asset(file)._replace(role=role, paths=asset.paths, offline=False)
    return Product([], Acquisition(), [described])


def _assign_roles(location: str, product: Product, skipped: Skipped | None = None) -> Product:
    if product.error_message:
        return product
    assets, warning_message = generic.select_pair(location, product.assets, skipped)
    return product._replace(assets=assets, warning_message=warning_message)
