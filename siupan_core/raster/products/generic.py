"""Select the PAN and the MS among images that have no vendor metadata.

The image with the smallest pixels is the PAN, and overlapping ones with larger pixels are the MS.
Every image that is not selected is reported with the reason.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...errors import SiupanError, require
from ...image.box import Box
from ...image.fill_detection import find_categorical_bands
from ...image.pair import BandKind, Block
from ...runtime.warning_capture import capture_warnings
from .. import gdal
from ..alignment import find_covered_box
from ..grid import UNIT_STEPS, Grid, get_step_size
from ..mosaic import Mosaic, RasterSource, join_tiles
from ..pairing import MAX_RATIO, MIN_RATIO
from ..reader import open_file
from ..stack import MAX_FILE_COUNT, AssetRole, RasterAsset
from ..validation import NotImageryError
from . import filename_tokens as naming
from .image_files import list_image_assets
from .listing import ProductFile, Skipped, get_common_directory
from .product import format_skipped, join_names, quote_paths

PIXEL_SIZE_TOLERANCE = 1.2  # pixel sizes within this factor are considered equal


class AmbiguityError(SiupanError):
    """The images contain more than one PAN or MS."""


@dataclass(eq=False)
class _Candidate:
    """An image of one file or of several tiles."""

    source: RasterSource
    assets: list[RasterAsset]
    tokens: set[str]  # see `extract_unique_tokens`
    label: str
    pixel_size: float = 0  # in a unit that all candidates share

    @property
    def band_count(self) -> int:
        return len(self.source.bands)

    @cached_property
    def band_key(self) -> tuple[object, ...]:
        """What identifies the bands, by their wavelengths or the file's name; empty if nothing."""
        if all(band.wavelength for band in self.source.bands):
            return tuple((band.name, band.wavelength) for band in self.source.bands)
        # An RGB image may be a preview, and in a.tif, b.tif and c.tif, "b" does not mean blue.
        tokens = sorted(t for t in naming.get_band_tokens(self.tokens) - {"rgb"} if len(t) > 1)
        return (self.band_count, *tokens) if tokens else ()

    @property
    def is_labeled(self) -> bool:
        """Whether metadata or the name identifies it as spectral, which overrides all inference."""
        return bool(self.band_key or self.tokens & (naming.MS_TOKENS | naming.PAN_TOKENS))

    @property
    def is_displayable(self) -> bool:
        """Whether it has the layout of a gray, RGB or RGBA preview."""
        return self.source.dtype == np.uint8 and self.band_count in (1, 3, 4)

    def has_pixel_size_of(self, other: "_Candidate") -> bool:
        return len(_select_finest([self, other])) == 2

    def __str__(self) -> str:
        tiles = f" and {len(self.assets) - 1} more tiles" if len(self.assets) > 1 else ""
        return f"'{self.label}'{tiles}"


def drop_auxiliary(images: Sequence[ProductFile]) -> list[ProductFile]:
    """Return the `images` that are not named as masks or previews, unlike the others."""
    tokens = naming.extract_unique_tokens([RasterAsset("ms", [file.path]) for file in images])
    return [file for file in images if not naming.is_auxiliary(tokens[file.path])]


def has_pair(images: Sequence[ProductFile]) -> bool:
    """Return whether `images` contain at least one scene of their own."""
    try:
        return len(images) > 1 and bool(select_pair("", list_image_assets(images)))
    except SiupanError as error:
        return isinstance(error, AmbiguityError)


def select_pair(
    location: str, assets: Sequence[RasterAsset], skipped: Skipped | None = None
) -> tuple[list[RasterAsset], str]:
    """Return the PAN and MS `assets` with their roles, and a warning that reports the selection.

    `location` is the directory, archive or STAC item that messages name. They also list `skipped`.
    """
    selection = _Selection(location, assets, skipped or {})
    with ExitStack() as stack:
        candidates = selection.open_candidates(stack)
        pans = selection.select_pan(candidates)
        ms = selection.select_ms(pans, [image for image in candidates if image not in pans])
    # Disconnected tiles are separate scenes that happen to share a grid.
    if isinstance(pans[0].source, Mosaic) and not pans[0].source.is_connected:
        paths = (asset.paths[0] for asset in pans[0].assets)
        raise selection.create_ambiguity_error("PAN", quote_paths(paths, selection.prefix))
    # Several high-resolution files are bands of the same camera, so the output includes them.
    pan_role: AssetRole = "guide" if len(pans) > 1 else "pan"
    if not _has_distinct_bands(pans + ms if pan_role == "guide" else ms):
        for image in pans + ms:  # in a.tif, b.tif and c.tif, "b" does not mean blue
            image.tokens = set()
    images = sorted(
        pans + ms,
        key=lambda c: naming.get_band_sort_key(c.source.name, c.tokens, c.source.bands[0]),
    )
    selected = []
    for image in images:
        role, bands = pan_role if image in pans else "ms", naming.infer_bands(image.tokens)
        selected += [a._replace(role=role, bands=a.bands or bands) for a in image.assets]
    return selected, (
        f"In '{location}', {join_names(pans)} {'are' if len(pans) > 1 else 'is'} selected as the "
        f"PAN and {join_names([image for image in images if image in ms])} as the MS"
        f"{selection.format_skipped()}."
    )


class _Selection:
    """The steps of `select_pair`, which record why they skip each image."""

    def __init__(self, location: str, assets: Sequence[RasterAsset], skipped: Skipped) -> None:
        self._location, self._assets = location, assets
        paths = [asset.paths[0] for asset in assets]
        self._skipped = {path: skipped[path] for path in skipped.keys() - set(paths)}
        self.prefix = get_common_directory([*paths, *skipped])

    def open_candidates(self, stack: ExitStack) -> list[_Candidate]:
        """Open the assets on `stack`, skipping masks, previews and SIUPan's own outputs."""
        tokens, opened = naming.extract_unique_tokens(self._assets), {}
        auxiliary = {path for path in tokens if naming.is_auxiliary(tokens[path])}
        self._skipped |= dict.fromkeys(auxiliary, "named as an auxiliary file")
        require(
            len(tokens) - len(auxiliary) <= MAX_FILE_COUNT,
            f"'{self._location}' contains over {MAX_FILE_COUNT} images; specify one product's "
            "directory.",
        )
        for asset in self._assets:
            path, rpcs = asset.paths[0], asset.rpcs[0] if asset.rpcs else None
            if path in auxiliary:
                continue
            try:
                # The selected files emit their warnings when they are opened again for the fusion.
                with capture_warnings():
                    file = stack.enter_context(
                        open_file(path, asset.bands, offline=True, rpcs=rpcs)
                    )
            except NotImageryError:
                self._skipped[path] = "not an optical image"
                continue
            if any(key.startswith("SIUPAN_") for key in file.tags):
                self._skipped[path] = "an output of SIUPan"
            else:
                opened[file] = asset
        images = []
        for source in join_tiles(list(opened)).values():
            tiles = [asset for file, asset in opened.items() if file.name in source.names]
            label = source.name.removeprefix(self.prefix)
            images.append(_Candidate(source, tiles, tokens[source.name], label))
        for box in {image.source.grid.box for image in images}:
            masks = set(_find_masks([image for image in images if image.source.grid.box == box]))
            images = self._drop(images, "classes or flags", masks.__contains__)
        if use_georeferencing := sum(c.source.grid.is_georeferenced for c in images) > 1:
            reason = "not georeferenced, unlike the others"
            images = self._drop(images, reason, lambda c: not c.source.grid.is_georeferenced)
        in_meters = any(c.source.grid.map_crs != images[0].source.grid.map_crs for c in images)
        for image in images:
            grid = image.source.grid
            size = _get_pixel_size(grid, in_meters) if use_georeferencing else grid.box.area**-0.5
            image.pixel_size = size if size > 0 else np.inf
        require(
            bool(images),
            f"'{self._location}' contains no image to fuse{self.format_skipped()}; specify a "
            "product, or a PAN and an MS image.",
        )
        return images

    def select_pan(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Return the PAN, a high-resolution multiband image, or the band files of one."""
        unfused = [c for c in candidates if not c.tokens & naming.FUSED_TOKENS] or candidates
        named = [c for c in unfused if c.band_count == 1 and c.tokens & naming.PAN_TOKENS]
        named, finest = _select_finest(named), _select_finest(unfused)
        pans = named or [c for c in finest if c.band_count == 1] or finest
        if len(pans) > 1 and (named or not _has_distinct_bands(pans)):
            if not named and len(finest) == len(unfused):
                raise self._create_no_pair_error(candidates)
            raise self.create_ambiguity_error("PAN", join_names(pans))
        return pans

    def select_ms(self, pans: list[_Candidate], others: list[_Candidate]) -> list[_Candidate]:
        """Return the lower-resolution images that overlap the PAN or, if none, an upsampled MS."""
        pan = pans[0]
        tokens = (naming.FUSED_TOKENS - pan.tokens) | naming.PAN_TOKENS  # PMS is also a camera
        ms = self._drop(others, "named as a PAN or as sharpened", lambda c: bool(c.tokens & tokens))
        ms = self._drop(ms, "outside the PAN", lambda c: not _has_overlap(c, pan))
        min_size, max_size = np.add((MIN_RATIO, MAX_RATIO), (-0.01, 0.01)) * pan.pixel_size
        if len(pans) == pan.band_count == 1 and all(c.pixel_size < min_size for c in ms):
            min_size = pan.pixel_size / PIXEL_SIZE_TOLERANCE
        ms = self._drop(ms, "not coarser than the PAN", lambda c: c.pixel_size < min_size)
        ms = self._drop(ms, "too coarse for the PAN", lambda c: c.pixel_size > max_size)
        ms = self._drop_unlabeled(pan, ms)
        # A lone PAN is not a copy of an MS band, even if both are named "band1".
        originals = ms + pans if len(pans) * pan.band_count > 1 else ms

        def has_finer_copy(image: _Candidate) -> bool:
            copies = [other for other in originals if other.band_key == image.band_key]
            return bool(image.band_key) and image not in _select_finest(copies)

        ms = self._drop(ms, "a coarser copy of a band", has_finer_copy)
        # A multiband "PAN" with the band count and dtype of the MS is its pansharpened version.
        is_labeled = _has_distinct_bands([pan, *ms])
        layouts = [(c.band_count, c.source.dtype) for c in ms if not is_labeled]
        if not ms or (pan.band_count > 1 and (pan.band_count, pan.source.dtype) in layouts):
            raise self._create_no_pair_error(pans + ms)
        for image in ms:
            same_size = list(filter(image.has_pixel_size_of, ms))
            if image.band_count > 1 and len(same_size) > 1 and not _has_distinct_bands(same_size):
                raise self.create_ambiguity_error("MS", join_names(same_size))
        return ms

    def format_skipped(self) -> str:
        return f", ignoring {format_skipped(self._skipped, self.prefix)}" if self._skipped else ""

    def create_ambiguity_error(self, role: str, names: str) -> SiupanError:
        hint = "specify the PAN and MS files"
        return AmbiguityError(f"In '{self._location}', the {role} could be any of {names}; {hint}.")

    def _drop_unlabeled(self, pan: _Candidate, ms: list[_Candidate]) -> list[_Candidate]:
        """Drop the unlabeled images whose layout suggests a preview or a derived layer."""
        finest = _select_finest(ms) if pan.source.dtype == np.uint8 else []
        ms = self._drop(
            ms,
            "unlabeled and 8-bit, like a preview",
            lambda c: c.is_displayable and not c.is_labeled and c not in finest,
        )
        if any(c.is_labeled and c.band_count > 1 for c in ms):  # such as ZY-3's oblique views
            reason = "one unlabeled band, next to a multiband MS"
            ms = self._drop(ms, reason, lambda c: c.band_count == 1 and not c.is_labeled)
        counts = Counter(c.source.dtype for c in ms for _ in c.source.bands)
        typical = [c for c in ms if counts[c.source.dtype] == max(counts.values())]

        def is_derived(image: _Candidate) -> bool:
            # Another camera, such as a thermal one, has several bands and its own pixel size.
            has_own_size = not any(map(image.has_pixel_size_of, typical))
            is_camera = image.band_count > 1 and has_own_size and not image.is_displayable
            return not (image in typical or image.is_labeled or is_camera)

        return self._drop(ms, "unlabeled, with another data type than the MS", is_derived)

    def _drop(
        self, images: list[_Candidate], reason: str, predicate: Callable[[_Candidate], bool]
    ) -> list[_Candidate]:
        dropped = set(filter(predicate, images))
        self._skipped |= {asset.paths[0]: reason for image in dropped for asset in image.assets}
        return [image for image in images if image not in dropped]

    def _create_no_pair_error(self, candidates: list[_Candidate]) -> SiupanError:
        return SiupanError(
            f"'{self._location}' has no PAN with a coarser MS that overlaps it among "
            f"{join_names(candidates)}{self.format_skipped()}, so it is incomplete or already "
            "pansharpened; specify a bundle, or its PAN and MS files."
        )


def _select_finest(candidates: list[_Candidate]) -> list[_Candidate]:
    min_size = min((c.pixel_size for c in candidates), default=0)
    return [c for c in candidates if c.pixel_size <= PIXEL_SIZE_TOLERANCE * min_size]


def _has_distinct_bands(candidates: list[_Candidate]) -> bool:
    """Return whether each one's name identifies a band or range, and no two identify the same."""
    band_tokens = [naming.get_band_tokens(c.tokens) for c in candidates]
    return all(band_tokens) and len(set(band_tokens)) == len(band_tokens)


def _has_overlap(image: _Candidate, pan: _Candidate) -> bool:
    """Assume an overlap if a CRS is missing; pairing checks it later and warns."""
    grids = image.source.grid, pan.source.grid
    return not all(grid.map_crs for grid in grids) or find_covered_box(*grids) is not None


def _find_masks(images: list[_Candidate]) -> Iterator[_Candidate]:
    """Yield the `images`, which have one shape, whose bands are all categorical."""
    bands = [(image, band) for image in images for band in image.source.bands]
    declared = [b.declared_kind or (BandKind.SPECTRAL if c.is_labeled else None) for c, b in bands]
    nodata = [values for image in images for values in image.source.nodata]

    def read_values(box: Box) -> Block:
        return Block(np.concatenate([image.source.read(box).values for image in images]), None)

    indices = find_categorical_bands(read_values, images[0].source.grid.box, nodata, declared)
    counts = Counter(bands[index][0] for index in indices)
    yield from (image for image in images if counts[image] == image.band_count)


def _get_pixel_size(grid: Grid, in_meters: bool) -> float:
    """Return the size in map units or, if `in_meters` and `grid` has a CRS, on the ground."""
    with suppress(*gdal.GDAL_ERRORS):
        size = grid.get_pixel_size_meters() if in_meters else None
        return size or get_step_size(grid.to_map(grid.center + UNIT_STEPS))
    return np.inf
