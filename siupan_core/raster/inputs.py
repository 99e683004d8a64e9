"""A job's input files, opened as one PAN/MS pair for each MS resolution."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS

from ..errors import SiupanError, SiupanWarning, require
from ..image.box import Box
from ..image.copying import BandSource, BandStack, StoredBand, StoredImage
from ..image.masks import get_sample_boxes
from ..image.pair import Image, Pair, Placement
from ..image.positions import PointTransform
from ..image.wrappers import (
    CachedImage,
    CroppedImage,
    MeanImage,
    find_spectral_bands,
    select_spectral_bands,
)
from ..runtime.files import Paths, find_local_files, to_path_list
from ..runtime.progress import Progress, ignore_progress
from ..runtime.urls import to_dataset_name
from . import gdal, stack
from .alignment import ROUNDING_TOLERANCE, AlignedImage, align_image, from_pan_pixels, get_footprint
from .grid import Grid, Points, get_enclosing_box, make_box, make_point_grid, reproject_points
from .metadata import Acquisition, Band, assign_color_tags
from .mosaic import RasterSource, name_band_after_file
from .pairing import MIN_RATIO, align_pair
from .products.listing import is_archive
from .products.loader import build_product_from_paths, open_product
from .stack import AssetRole, RasterImage
from .warp import WarpedImage

UNIT_BOX = Box(0, 0, 1, 1)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RasterScene:
    """The grid and metadata that an output inherits from the inputs."""

    name: str  # the PAN's name in messages
    grid: Grid  # the PAN's grid
    band_info: tuple[Band, ...]  # the output's bands
    dtype: np.dtype[Any]  # of the MS files; a warped MS is read as float32
    files: tuple[Path, ...]  # images, sidecars, metadata, archives and VRT sources
    acquisition: Acquisition

    def get_extent_box(
        self, xmin: float, ymin: float, xmax: float, ymax: float, crs: str | None = None
    ) -> Box:
        """Return the PAN pixels that intersect an extent. `crs` defaults to `grid.map_crs`."""
        extent = xmin, ymin, xmax, ymax
        if not (np.isfinite(extent).all() and xmin < xmax and ymin < ymax):
            raise SiupanError(f"The extent {extent} is empty; specify xmin < xmax and ymin < ymax.")
        points = (xmin, ymin) + make_point_grid(UNIT_BOX, 21) * (xmax - xmin, ymax - ymin)
        points = self._to_map_crs(points, crs)
        outline = self.grid.to_map(make_point_grid(self.grid.box, 9))
        low, high = outline.min(axis=0), outline.max(axis=0)
        # Clip in map coordinates first: a sensor model is invalid far from its scene.
        start, stop = np.maximum(low, points.min(axis=0)), np.minimum(high, points.max(axis=0))
        if (start < stop).all():
            pixels = self.grid.to_pixels(start + make_point_grid(UNIT_BOX, 9) * (stop - start))
            if (box := get_enclosing_box(pixels).intersection(self.grid.box)).area:
                return box
        name = str(self.grid.map_crs or "the PAN's coordinates")[:40]
        raise SiupanError(
            f"The extent {extent} is outside '{self.name}'; choose one within x {low[0]:.10g} to "
            f"{high[0]:.10g} and y {low[1]:.10g} to {high[1]:.10g}, in {name}."
        )

    def get_pixel_index(self, x: float, y: float, crs: str | None = None) -> tuple[int, int]:
        """Return the PAN column and row at a point. `crs` defaults to `grid.map_crs`."""
        column, row = self.grid.to_pixels(self._to_map_crs(np.array([[x, y]], float), crs))[0]
        require(
            0 <= column < self.grid.box.right and 0 <= row < self.grid.box.bottom,
            f"The point {x:.10g}, {y:.10g} is outside '{self.name}'; choose one on the PAN.",
        )
        return int(column), int(row)

    def to_map_shift(self, dx: float, dy: float) -> tuple[float, float] | None:
        """Convert a shift in PAN pixels to map units, at the scene center."""
        if not self.grid.is_georeferenced:
            return None
        start, end = self.grid.to_map(self.grid.center + np.array([[0, 0], [dx, dy]]))
        return float(end[0] - start[0]), float(end[1] - start[1])

    def _to_map_crs(self, points: Points, crs: str | None) -> Points:
        if not crs:
            return points
        hint = "specify the coordinates that QGIS shows for it, without a CRS"
        require(self.grid.map_crs is not None, f"'{self.name}' has no CRS; {hint}.")
        try:
            with gdal.create_env(offline=True):  # GDAL would download a CRS that is a URL
                return reproject_points(points, CRS.from_user_input(crs), self.grid.map_crs)
        except (*gdal.GDAL_ERRORS, ValueError) as error:
            raise SiupanError(
                f"Cannot transform coordinates from '{crs}' to the CRS of '{self.name}' "
                f"({gdal.format_error(error)}); check them, and specify a CRS such as EPSG:4326."
            ) from error


@dataclass(frozen=True, kw_only=True)
class RasterPair(Pair, RasterScene):
    """A pair of files. If the high-resolution image has several bands, `pan` is their mean."""

    def align_to_pan(self, image: RasterImage) -> tuple[Image, Box]:
        """Return the part of `image` that overlaps the PAN, on the PAN grid, and its box there."""
        grid, pan_grid = image.grid, self.grid
        are_georeferenced = grid.is_georeferenced and pan_grid.is_georeferenced
        if grid.box == pan_grid.box and not are_georeferenced:
            return image, pan_grid.box
        can_align = are_georeferenced or grid.transform
        if not (aligned := align_image(image, grid, pan_grid) if can_align else None):
            raise SiupanError(
                f"'{image.name}' does not lie on '{self.pan.name}'; use an image of the same "
                "area, with the PAN's georeferencing or exactly its size."
            )
        source, placement = aligned
        origin = np.array([placement.left, placement.top])
        is_crop = not isinstance(source, WarpedImage) and placement == Placement(1, 1, *origin)
        if is_crop and np.abs(origin - origin.round()).max() < ROUNDING_TOLERANCE:
            footprint = make_box(round(placement.top), round(placement.left), source.box.shape)
            box = footprint.intersection(pan_grid.box)
            return CroppedImage(source, box.relative_to(footprint), image.band_count), box
        message = f"'{image.name}' is not on the grid of '{self.pan.name}', so it is resampled."
        warnings.warn(message, SiupanWarning, stacklevel=2)
        box = get_footprint(placement, source.box).intersection(pan_grid.box)

        def to_source(pixels: Points) -> Points:
            return pan_grid.transform_pixels(grid, pixels + np.array([box.left, box.top]))

        return WarpedImage(image, Box(0, 0, *box.shape), to_source), box


@dataclass(frozen=True, kw_only=True)
class RasterInputs(BandStack, RasterScene):
    """All inputs of a fusion. `band_info` is parallel to `band_sources`."""

    pairs: tuple[RasterPair, ...]


@contextmanager
def open_inputs(
    pan: Paths,
    ms: Paths = (),
    progress: Progress = ignore_progress,
    allow_equal_pixels: bool = False,
    is_scanned: bool = False,
) -> Iterator[RasterInputs]:
    """Open PAN and MS files or, if `ms` is empty, the product at `pan`. See also `open_file`."""
    with _open_sources(pan, ms, progress, is_scanned) as (roles, acquisition, files):
        yield _build_inputs(roles, acquisition, files, allow_equal_pixels)


@contextmanager
def _open_sources(
    pan: Paths, ms: Paths, progress: Progress, is_scanned: bool = False
) -> Iterator[tuple[Mapping[RasterSource, AssetRole], Acquisition, tuple[Path, ...]]]:
    pan_names, ms_names = _to_names(pan), _to_names(ms)
    names = pan_names + ms_names
    require(bool(pan_names), "No input is specified; specify a product, or a PAN and an MS image.")
    stack.check_distinct_paths(names, len(pan_names))
    with ExitStack() as resources:
        if len(names) > 1:
            product = build_product_from_paths(pan_names, ms_names)
        else:
            product = resources.enter_context(open_product(names[0], progress))
        roles = resources.enter_context(stack.open_assets(product.assets, is_scanned))
        paths = [file.path for file in product.metadata] + [a.header_path for a in product.assets]
        metadata_files = {Path(path).resolve() for path in paths if path}
        files = tuple(sorted(metadata_files.union(*(source.files for source in roles))))
        yield roles, product.acquisition, _find_archive(names) or files


@contextmanager
def open_pair(pan: Paths, ms: Paths = ()) -> Iterator[RasterPair]:
    with open_inputs(pan, ms) as inputs:
        yield get_finest_pair(inputs)


def get_finest_pair(inputs: RasterInputs) -> RasterPair:
    """Return the pair with the highest-resolution MS, and warn if there are others."""
    pair, *others = inputs.pairs
    if others:
        names = ", ".join(band.name for band in pair.band_info if band.name) or pair.ms.name
        message = f"The MS has several grids, so only the bands of the finest are used ({names})."
        warnings.warn(message, SiupanWarning, stacklevel=2)
    return pair


def list_input_files(pan: Paths, ms: Paths = (), cloud_mask: bool = False) -> tuple[Path, ...]:
    """Return `RasterInputs.files` without extracting an archive or classifying the bands."""
    if archive := _find_archive(_to_names(pan) + _to_names(ms)):
        return archive
    with _open_sources(pan, ms, ignore_progress) as (_, acquisition, files):
        flags = acquisition.cloud_flags if cloud_mask else None
        return (*files, *find_local_files(flags.path)) if flags else files


def _to_names(paths: Paths) -> list[str]:
    return [to_dataset_name(path) for path in to_path_list(paths)]


def _find_archive(names: Sequence[str]) -> tuple[Path, ...]:
    """Return the path of the only input if it is an archive, and otherwise an empty tuple."""
    is_single_archive = len(names) == 1 and is_archive(Path(names[0]))
    return (Path(names[0]).resolve(),) if is_single_archive and find_local_files(names[0]) else ()


def _build_inputs(
    roles: Mapping[RasterSource, AssetRole],
    acquisition: Acquisition,
    files: tuple[Path, ...],
    allow_equal_pixels: bool,
) -> RasterInputs:
    output_sources = [source for source in roles if roles[source] != "pan"]
    for source in output_sources if len(output_sources) > 1 else ():
        name_band_after_file(source)
    high_res = stack.stack_on_one_grid([s for s in roles if roles[s] != "ms"], inpaint=True)
    name, grid = high_res.name, high_res.grid
    hint = "also specify the lower-resolution MS of the same area"
    require("ms" in roles.values(), f"All the files are tiles of '{name}'; {hint}.")
    pan: Image = high_res
    if high_res.band_count > 1:
        pan = select_spectral_bands(high_res, high_res.kinds)
    pan = guides = pan if "guide" in roles.values() else _drop_duplicate_bands(pan)
    if guides.band_count > 1:
        guides = CachedImage(guides)
        pan = MeanImage(guides)

    ms_images = stack.stack_by_grid([source for source in roles if roles[source] == "ms"])
    aligned = {
        image: align_pair(
            pan, grid, select_spectral_bands(image, image.kinds), image.grid, allow_equal_pixels
        )
        for image in ms_images
        if find_spectral_bands(image.kinds)
    }
    names = ", ".join(f"'{image.name}'" for image in ms_images)
    require(
        bool(aligned),
        f"The bands of {names} are all categorical, by their names, tags or values; correct their "
        "metadata, or add a spectral band.",
    )
    scene: dict[str, Any] = {"name": name, "grid": grid, "files": files, "acquisition": acquisition}
    pairs: list[RasterPair] = []
    located: dict[RasterImage, tuple[int | None, PointTransform | None]] = {high_res: (None, None)}
    for ms, pair in sorted(aligned.items(), key=lambda item: item[1].placement.ratio):
        logger.debug("'%s' is aligned with '%s' by %s", ms.name, name, pair.placement)
        located[ms] = len(pairs), partial(_trace_to_source, AlignedImage(pair.ms, pair.placement))
        spectral = find_spectral_bands(ms.kinds)
        pair = replace(pair, band_numbers=tuple(index + 1 for index in spectral))
        band_info = tuple(ms.band_info[index] for index in spectral)
        pairs.append(RasterPair(**vars(pair), **scene, band_info=band_info, dtype=ms.dtype))
    _check_footprints_overlap(pairs)
    for image in set(ms_images) - aligned.keys():
        located[image] = _locate_categorical_image(image, pan, grid)

    bands: dict[RasterSource, list[tuple[Band, BandSource, StoredBand]]] = {}
    for image in [high_res, *ms_images] if "guide" in roles.values() else ms_images:
        (pair_index, to_source), spectral = located[image], find_spectral_bands(image.kinds)
        stored = StoredImage(image.box, image.dtype, image.read_stored, to_source)
        rows = (
            (band, BandSource(pair_index, spectral.get(i)), StoredBand(stored, i, kind))
            for i, (band, kind) in enumerate(zip(image.band_info, image.kinds, strict=True))
        )
        bands |= {source: list(islice(rows, len(source.bands))) for source in image.members}
    band_info, band_sources, stored_bands = zip(
        *(row for source in output_sources for row in bands[source]), strict=True
    )
    return RasterInputs(
        **scene,
        band_info=assign_color_tags(band_info),
        dtype=np.result_type(*(source.dtype for source in output_sources)),
        guides=guides,
        pairs=tuple(pairs),
        band_sources=band_sources,
        stored_bands=stored_bands,
    )


def _trace_to_source(aligned: AlignedImage, points: Points) -> Points:
    """Map PAN pixels to those of the file, through every warp and flip of `aligned`."""
    image, points = aligned.image, from_pan_pixels(aligned.placement, points)
    while isinstance(image, WarpedImage | CroppedImage):
        points = image.to_source(points)
        image = image.source
    return points


def _locate_categorical_image(
    image: RasterImage, pan: Image, pan_grid: Grid
) -> tuple[int | None, PointTransform]:
    """Return the pair whose shift applies to a grid without spectral bands, and its transform."""
    are_georeferenced = image.grid.is_georeferenced and pan_grid.is_georeferenced
    aligned = align_image(image, image.grid, pan_grid) if are_georeferenced else None
    if not aligned or aligned.placement.ratio * MIN_RATIO <= 1:
        pair = align_pair(pan, pan_grid, image, image.grid)
        aligned = AlignedImage(pair.ms, pair.placement)
    # A mask at the PAN's resolution was drawn on the PAN, and a coarser one derived from the MS.
    return None if aligned.placement.ratio < MIN_RATIO else 0, partial(_trace_to_source, aligned)


def _check_footprints_overlap(pairs: Sequence[Pair]) -> None:
    """Reject adjacent scenes, which would otherwise be treated as bands of one scene."""
    boxes = [get_footprint(p.placement, p.ms.box).intersection(p.pan.box) for p in pairs]
    names = ", ".join(f"'{pair.ms.name}'" for pair in pairs)
    require(
        2 * reduce(Box.intersection, boxes).area >= min(box.area for box in boxes),
        f"{names} are neither tiles on one grid nor bands of the same area; merge tiles first "
        "(in QGIS: Build Virtual Raster).",
    )


def _drop_duplicate_bands(image: Image) -> Image:
    """Return only the first band if all are equal, as in a grayscale image saved as RGB."""
    samples = (image.read(box).values for box in get_sample_boxes(image.box))
    if image.band_count > 1 and all((values == values[0]).all() for values in samples):
        return CroppedImage(image, image.box, band_count=1)
    return image
