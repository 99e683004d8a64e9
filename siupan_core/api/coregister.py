"""The `coregister` function: resample an image so that it lies on a reference."""

from dataclasses import replace
from functools import partial

import numpy as np

from .. import __version__
from ..image.box import Box
from ..image.copying import StoredBand, StoredImage
from ..image.masks import cast_values, create_masked_block
from ..image.pair import Block, Placement
from ..image.stretch import compute_display, sample_pixels
from ..image.tiling import TIFF_BLOCK_SIZE, plan_tiles
from ..image.wrappers import ImageWrapper, apply_exclusion_mask, find_spectral_bands
from ..options import CoregisterOptions, OutputOptions
from ..raster.adapters import Rasters
from ..raster.class_codes import protect_class_codes
from ..raster.exclusion import attach_exclusion_mask
from ..raster.geotiff import GeoTiffProfile, create_geotiff
from ..raster.grid import Grid
from ..raster.inputs import RasterPair
from ..raster.mapping import CoordinateMapping, open_mapping
from ..raster.metadata import Acquisition
from ..raster.output_plan import get_band_labels
from ..raster.outputs import write_shift_vectors
from ..raster.stack import RasterImage
from ..results import CoregistrationResult, Display
from ..runtime.files import GEOTIFF, JSON, StrPath, check_outputs, commit_together
from ..runtime.progress import Progress, ignore_progress, split_progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import map_tiles
from ..runtime.torch_state import isolate_torch_state
from .alignment import align_mapping, open_rasters, select_matched_bands

GEOREFERENCING_TAGS = "AREA_OR_POINT", "NITF_"  # prefixes of the tags that the output must not copy


class _StoredValues(ImageWrapper):
    """The bands of a `RasterImage` as stored, each with its own mask."""

    source: RasterImage

    def read(self, box: Box) -> Block:
        return create_masked_block(*self.source.read_stored(box))


@isolate_torch_state()
def coregister(
    reference: Rasters,
    target: Rasters,
    output: StrPath,
    options: CoregisterOptions | None = None,
    *,
    vectors: StrPath | None = None,
    progress: Progress = ignore_progress,
) -> CoregistrationResult:
    """Measure the shifts of `target` against `reference`, and write it corrected to `output`.

    Each image is a path, an open rasterio dataset or an xarray object, or a list of its bands or
    tiles. `vectors` receives the local shifts as GeoJSON. If the images match nowhere, the
    function raises `MismatchError` and writes nothing.
    """
    options = options or CoregisterOptions()
    worker_count = get_worker_count(options.threads)
    measure_progress, write_progress = split_progress(progress)
    with (
        commit_together(),
        open_rasters(reference) as reference_image,
        open_rasters(target) as opened,
        attach_exclusion_mask(_create_scene(opened, reference_image), options.mask) as scene,
    ):
        check_outputs(scene.files, (output, GEOTIFF), (vectors, JSON))
        alignment = align_mapping(
            CoordinateMapping(scene.grid, _select_output_grid(scene, reference_image.grid)),
            apply_exclusion_mask(scene).pan,
            reference_image,
            worker_count,
            measure_progress,
            affine_only=options.no_local_shifts,
        )
        mapping = alignment.mapping
        if vectors is not None:
            output_scene = replace(scene, grid=mapping.grid)
            write_shift_vectors(vectors, output_scene, alignment.points, alignment.shifts)
        # Two images on one grid keep it, so that their arrays can be stacked.
        if scene.grid.find_aligned_box(reference_image.grid) != reference_image.box:
            mapping = mapping.crop_to_footprint()
        tags = {k: v for k, v in opened.tags.items() if not k.startswith(GEOREFERENCING_TAGS)}
        tags |= {"SIUPAN_VERSION": __version__, "SIUPAN_ALIGNMENT": alignment.result.summary}
        _write_corrected(output, opened, scene, mapping, options, tags, write_progress)
        return replace(alignment.result, display=_compute_display(opened))


def _create_scene(target: RasterImage, reference: RasterImage) -> RasterPair:
    """Return `target` as both images of a pair, the form in which masks and outputs take it."""
    bands = select_matched_bands(target)
    return RasterPair(
        pan=bands,
        ms=bands,
        placement=Placement(1, 1),
        name=target.name,
        grid=target.grid,
        band_info=target.band_info,
        dtype=target.dtype,
        files=(*target.files, *reference.files),
        acquisition=Acquisition(),
    )


def _select_output_grid(scene: RasterPair, reference: Grid) -> Grid:
    """Return a grid over the target, on the reference's pixels if they have the target's size."""
    grid = scene.grid
    if not grid.transform:  # RPCs and GCPs would not describe the corrected image
        if not (grid.map_crs and reference.map_crs and reference.transform):
            return grid
        with open_mapping(scene, OutputOptions(crs=reference.map_crs.to_wkt())) as mapping:
            return mapping.grid if mapping else grid
    to_pixels, grid = ~grid.transform, replace(grid, rpcs=None)
    if reference.transform and reference.crs == grid.crs:
        relative = to_pixels @ reference.transform
        if np.allclose(relative.column_vectors[:2], np.eye(2), rtol=0, atol=1e-6):
            left, top = ((offset + 0.5) % 1 - 0.5 for offset in (relative.c, relative.f))
            return grid.derive_grid(Placement(1, 1, left, top), grid.box.shape)
    return grid


def _write_corrected(
    path: StrPath,
    target: RasterImage,
    scene: RasterPair,
    mapping: CoordinateMapping,
    options: CoregisterOptions,
    tags: dict[str, str],
    progress: Progress,
) -> None:
    worker_count, dtype = get_worker_count(options.threads), target.dtype
    gdal_options = {key.upper(): str(value) for key, value in options.creation_options.items()}
    profile = GeoTiffProfile(
        dtype, target.band_info, gdal_options, options.cog, options.overviews, threads=worker_count
    )
    stored = StoredImage(target.box, dtype, target.read_stored)
    stored_bands = [StoredBand(stored, *band) for band in enumerate(target.kinds)]
    profile = protect_class_codes(profile, stored_bands, target.box, dtype)
    nearest_bands = [index for index, kind in enumerate(target.kinds) if not kind.is_spectral]

    def write_tile(box: Box) -> None:
        values, valid = mapping.warp_box(_StoredValues(target), box, nearest_bands)
        if valid is None or valid.any():
            writer.write(box, cast_values(values, dtype) if nearest_bands else values, valid)

    plan = plan_tiles(mapping.box, target.band_count, worker_count, max_tile_size=TIFF_BLOCK_SIZE)
    check_canceled = partial(progress, 1, "Finishing the file")
    with create_geotiff(
        path, scene, mapping.grid, mapping.box, profile, tags, check_canceled
    ) as writer:
        map_tiles(write_tile, plan, lambda _: None, lambda done: progress(done, "Resampling"))


def _compute_display(target: RasterImage) -> Display:
    indices = list(find_spectral_bands(target.kinds) or range(target.band_count))
    labels = get_band_labels([target.band_info[index] for index in indices])
    display = compute_display(sample_pixels(select_matched_bands(target)), labels)
    return replace(display, bands=tuple(indices[number - 1] + 1 for number in display.bands))
