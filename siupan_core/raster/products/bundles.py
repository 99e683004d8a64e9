"""Read vendors' metadata files, and join each PAN with the MS of the same acquisition."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path

import numpy as np

from ...errors import SiupanError
from ..metadata import Acquisition
from ..mosaic import Mosaic
from ..stack import open_assets
from . import dimap, gaofen, landsat, maxar, sentinel2, stac
from .directory_cache import get_or_compute
from .filename_tokens import split_name
from .listing import HEAD_BYTES, ProductFile
from .product import Product

# A reader returns None if the content of the file is not in its vendor's format.
Reader = Callable[[ProductFile], Product | None]

VENDORS = landsat, dimap, maxar, gaofen, sentinel2
READERS: dict[str, Reader] = {vendor.NAME_PATTERN: vendor.read_product for vendor in VENDORS}
CONTENT_READERS: dict[bytes, Reader] = {
    vendor.CONTENT_MARKER: vendor.read_product for vendor in VENDORS if vendor is not gaofen
}
MAX_PAN_MS_DELAY = timedelta(seconds=10)  # the views of a stereo pair are further apart
CANDIDATE_COUNT = 8  # files that are compared at a time in a search for related metadata


class NameIndex:
    """Orders `paths` by the number of tokens that their `names` share with another name."""

    def __init__(self, paths: Sequence[str], names: Sequence[str]) -> None:
        indices = defaultdict(list)
        for index, name in enumerate(names):
            for token in set(split_name(name)):
                indices[token].append(index)
        self._paths, self._indices = paths, {k: np.array(v) for k, v in indices.items()}

    def iterate_similar(self, name: str) -> Iterator[str]:
        """Yield all paths, the most similar first."""
        counts = np.zeros(len(self._paths), np.int16)
        for token in set(split_name(name)) & self._indices.keys():
            counts[self._indices[token]] += 1
        return (self._paths[index] for index in np.argsort(-counts, kind="stable"))


def match_name(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name, re.IGNORECASE) is not None


def get_reader(file: ProductFile, by_content: bool = False) -> Reader | None:
    """Return the reader for the name of `file` or else, if `by_content`, for its first bytes."""
    reader = next((READERS[pattern] for pattern in READERS if match_name(pattern, file.name)), None)
    if by_content and not reader and match_name(r".*\.(txt|json|xml)", file.name):
        with suppress(SiupanError):
            head = file.read_head(HEAD_BYTES)
            return next((CONTENT_READERS[key] for key in CONTENT_READERS if key in head), None)
    return reader


def read_vendor_metadata(file: ProductFile) -> Product | None:
    return reader(file) if (reader := get_reader(file, by_content=True)) else None


def read_products(files: Iterable[ProductFile], by_content: bool = False) -> list[Product]:
    """Read the vendor metadata among `files`. Those with one stem or image are one product."""
    variants: dict[str, list[ProductFile]] = {}
    for file in files:
        if get_reader(file, by_content):
            variants.setdefault(posixpath.splitext(file.path)[0].lower(), []).append(file)
    products: dict[object, Product] = {}
    for stem in sorted(variants, key=len):  # a copy, such as "MTL (1).txt", has a longer name
        if product := _read_first_valid(variants[stem]):
            products.setdefault(tuple(asset.paths[0] for asset in product.assets) or stem, product)
    return sorted(products.values(), key=lambda product: product.metadata[0].path)


def read_stac_items(files: Sequence[ProductFile]) -> list[Product]:
    """Return the STAC items among `files`. One without local images has an `error_message`."""
    items = []
    for file in files:
        if match_name(stac.NAME_PATTERN, file.name):
            with suppress(SiupanError):  # most JSON files are not STAC items
                items.append(stac.read_product(file))
    return list(filter(None, items))


def build_bundles(products: Sequence[Product]) -> list[Product]:
    """Return each product that has a PAN, joined with its MS if that is among `products`."""
    index = defaultdict(list)
    for product in products:
        for key in () if product.has_pan else _get_keys(product):
            index[key].append(product)

    def list_candidates(pan: Product) -> list[Product]:
        """Return the MS products that share the rarest keys, which keeps the search linear."""
        found: list[Product] = []
        for others in sorted((index[key] for key in _get_keys(pan)), key=len):
            if not found or len(others) <= CANDIDATE_COUNT:
                found += [other for other in others if _is_complement(pan, other)]
        return found

    pans = (product for product in products if product.has_pan)
    return [pan if pan.has_ms else complete_bundle(pan, list_candidates(pan)) for pan in pans]


def complete_bundle(product: Product, others: Sequence[Product]) -> Product:
    """Join a PAN with the MS of the same acquisition among `others`, or an MS with its PAN."""
    if product.error_message or product.is_bundle:
        return product
    path, time = product.metadata[0].path, product.acquisition.time
    if not (complements := [other for other in others if _is_complement(product, other)]):
        role = "MS" if product.has_pan else "PAN"
        message = f"No {role} of the same scene was found for '{path}'; specify both images."
        return product._replace(error_message=message)

    def get_rank(other: Product) -> tuple[bool, float]:
        matcher = SequenceMatcher(None, other.metadata[0].path, path, autojunk=False)
        return other.acquisition.time == time, matcher.ratio()

    unique = list({other.metadata[0].path: other for other in complements}.values())
    closest = max(unique, key=get_rank) if len(unique) > 1 else unique[0]
    pan, ms = (product, closest) if product.has_pan else (closest, product)
    return Product([*pan.metadata, *ms.metadata], ms.acquisition, [*pan.assets, *ms.assets])


def complete_bundle_nearby(product: Product) -> Product:
    """Like `complete_bundle`, with the products in the same directory and in its siblings."""
    file = product.metadata[0]
    if product.error_message or product.is_bundle or file.members:
        return complete_bundle(product, [])
    parent, by_content = Path(file.path).absolute().parent, not get_reader(file)

    def index_siblings() -> NameIndex:
        names = next(os.walk(parent.parent), ("", [], []))[1] or [parent.name]
        return NameIndex([(parent.parent / name).as_posix() for name in names], names)

    siblings = get_or_compute(("directories", parent.parent), index_siblings)
    directories = siblings.iterate_similar(parent.name)
    candidates = (f for path in directories for f in list_metadata(file, path, by_content))
    while files := list(islice(candidates, CANDIDATE_COUNT)):
        if not (bundle := complete_bundle(product, read_products(files, by_content))).error_message:
            return bundle
    return complete_bundle(product, [])


def list_metadata(file: ProductFile, directory: str, by_content: bool) -> Iterator[ProductFile]:
    """Yield the metadata files in `directory`, starting with the names most like that of `file`."""

    def index_metadata() -> NameIndex:
        files = [other for other in file.list_directory(directory) if get_reader(other, by_content)]
        return NameIndex([other.path for other in files], [other.stem for other in files])

    index = get_or_compute(("metadata", directory, by_content), index_metadata)
    return (replace(file, path=path) for path in index.iterate_similar(file.stem))


def join_parts(products: Sequence[Product]) -> Product | None:
    """Return one bundle if `products` are adjacent parts of the PAN and the MS of one scene."""
    pans, ms = [p for p in products if p.has_pan], [p for p in products if not p.has_pan]
    if not (pans and ms and all(_is_complement(pans[0], part) for part in ms)):
        return None
    if not all(_is_complement(ms[0], part) for part in pans):
        return None
    assets = [asset for part in pans + ms for asset in part.assets]
    with suppress(SiupanError), open_assets(assets) as sources:
        is_joined = len(sources) == len(pans[0].assets) + len(ms[0].assets)
        if is_joined and all(s.is_connected for s in sources if isinstance(s, Mosaic)):
            return Product(
                [f for part in pans + ms for f in part.metadata], ms[0].acquisition, assets
            )
    return None


def _is_complement(product: Product, other: Product) -> bool:
    """Return whether one is the PAN and the other the MS of the same acquisition."""
    time, other_time = product.acquisition.time, other.acquisition.time
    if other.error_message or (time and other_time and abs(other_time - time) >= MAX_PAN_MS_DELAY):
        return False
    has_other_role = product.has_pan == other.has_ms != other.has_pan == product.has_ms
    return has_other_role and other.acquisition.sensor == product.acquisition.sensor


def _get_keys(product: Product) -> set[object]:
    """Return what a PAN may share with its MS: the time, directories and parts of the name."""
    path = Path(product.metadata[0].path)
    return {product.acquisition.time, *map(str, path.parents), *split_name(path.stem)}


def _read_first_valid(variants: Sequence[ProductFile]) -> Product | None:
    """Return the first valid product of `variants`, or else one with an `error_message`."""
    product = None
    for file in variants:
        try:
            product = read_vendor_metadata(file) or product
        except SiupanError as error:
            product = product or Product.from_error([file], Acquisition(), error)
        if product and not product.error_message:
            return product._replace(metadata=[*product.metadata, *variants])
    return product
