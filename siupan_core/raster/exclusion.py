"""The exclusion mask on the PAN grid, from a raster, polygons or a product's cloud flags."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from ..errors import SiupanError, require
from ..image.box import Box
from ..image.masks import compute_band_mask, intersect_masks
from ..image.pair import Block, Image, Mask
from ..runtime.files import StrPath
from .alignment import align_image, from_pan_pixels
from .block_cache import DiskRingBuffer
from .inputs import RasterPair
from .metadata import CloudFlags
from .reader import RasterFile, open_file
from .warp import WarpedImage

VECTOR_SUFFIXES = ".gpkg", ".shp", ".geojson", ".json", ".kml", ".kmz", ".gml", ".fgb", ".zip"


@dataclass(frozen=True)
class _MaskImage:
    name: str
    box: Box
    read_mask: Callable[[Box], Mask]
    band_count: int = 1

    def read(self, box: Box) -> Block:
        return Block(self.read_mask(box)[None].astype(np.uint8), None)


@contextmanager
def attach_exclusion_mask(
    pair: RasterPair, path: StrPath | None, cloud_mask: bool = False
) -> Iterator[RasterPair]:
    """Yield `pair` with `excluded` set to the mask at `path` and, optionally, to its clouds."""
    masks, files = list[Image](), list(pair.files)
    with closing(DiskRingBuffer()) as buffer, ExitStack() as stack:
        open_mask = partial(open_file, ring_buffer=buffer, allow_palette=True)
        name = None if path is None else os.fspath(path)
        if name and name.partition("|")[0].lower().endswith(VECTOR_SUFFIXES):
            from .polygons import read_polygons

            polygons = read_polygons(name, pair.grid)
            masks.append(_MaskImage(name, pair.grid.box, polygons.rasterize_mask))
            files += polygons.files
        elif name is not None:
            file = stack.enter_context(open_mask(name))
            hint = "use one band that is nonzero on the pixels to exclude"
            require(len(file.bands) == 1, f"The mask '{name}' has {len(file.bands)} bands; {hint}.")
            masks.append(_align_mask(file, partial(_read_nonzero_mask, file), pair))
            files += file.files
        if cloud_mask:
            if not (flags := pair.acquisition.cloud_flags):
                raise SiupanError(
                    f"cloud_mask is set, but no cloud flags were found for '{pair.name}'; use a "
                    "product with its Landsat QA or Sentinel-2 SCL file, or specify a mask."
                )
            file = stack.enter_context(open_mask(flags.path, offline=True))
            masks.append(_align_mask(file, partial(_read_cloud_mask, file, flags), pair))
            files += file.files
        excluded = reduce(_unite_masks, masks) if masks else None
        yield replace(pair, excluded=excluded, files=tuple(files))


def _unite_masks(first: Image, second: Image) -> Image:
    def read_mask(box: Box) -> Mask:
        return np.logical_or(first.read(box).values[0], second.read(box).values[0])

    return _MaskImage(first.name, first.box, read_mask)


def _read_nonzero_mask(file: RasterFile, box: Box) -> Mask:
    (values,), valid = file.read(box)
    valid = intersect_masks(valid, compute_band_mask(values, file.nodata[0]))
    return np.asarray(values != 0 if valid is None else (values != 0) & valid)


def _read_cloud_mask(file: RasterFile, flags: CloudFlags, box: Box) -> Mask:
    codes = np.nan_to_num(file.read(box).values[: flags.band_count]).astype(np.int64)
    is_cloud = np.any([codes & mask == bits for mask, bits in flags.patterns], axis=0)
    return np.asarray((is_cloud & ~np.isin(codes, file.nodata[0])).any(axis=0))


def _align_mask(file: RasterFile, read_mask: Callable[[Box], Mask], pair: RasterPair) -> Image:
    name, grid, pan_grid = file.name, file.grid, pair.grid
    mask = _MaskImage(name, grid.box, read_mask)
    if grid.is_georeferenced and pan_grid.is_georeferenced:
        overlaps = align_image(mask, grid, pan_grid) is not None
        require(overlaps, f"The mask '{name}' is not on '{pair.name}'; check its CRS.")
        to_source = partial(pan_grid.transform_pixels, grid)
        return WarpedImage(mask, pan_grid.box, to_source, nearest=True)
    if grid.box == pan_grid.box:
        return mask
    problem = f"No georeferencing relates the mask '{name}' to the PAN"
    require(grid.box == pair.ms.box, f"{problem}; use one of the PAN's or the MS's size.")
    return WarpedImage(mask, pan_grid.box, partial(from_pan_pixels, pair.placement), nearest=True)
