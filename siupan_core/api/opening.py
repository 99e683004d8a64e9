"""Open a job's inputs, which are paths, open rasterio datasets or xarray objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..options import ShiftOptions
from ..raster.adapters import Rasters, list_source_files, resolve_dataset_paths, to_raster_list
from ..raster.exclusion import attach_exclusion_mask
from ..raster.inputs import RasterInputs, open_inputs
from ..runtime.progress import Progress, ignore_progress, scale_progress

OPEN_PROGRESS_FRACTION = 0.02  # of a job's progress, reserved for extracting an archive


@contextmanager
def open_job_inputs(
    pan: Rasters,
    ms: Rasters,
    options: ShiftOptions,
    progress: Progress = ignore_progress,
    allow_equal_pixels: bool = False,
    is_scanned: bool = False,
) -> Iterator[RasterInputs]:
    """Yield the inputs with their exclusion mask. `progress` is that of the whole job."""
    pan_sources, ms_sources = to_raster_list(pan), to_raster_list(ms)
    open_progress = scale_progress(progress, 0, OPEN_PROGRESS_FRACTION)
    with (
        resolve_dataset_paths(pan_sources) as pan_paths,
        resolve_dataset_paths(ms_sources) as ms_paths,
        open_inputs(pan_paths, ms_paths, open_progress, allow_equal_pixels, is_scanned) as inputs,
        attach_exclusion_mask(inputs.pairs[0], options.mask, options.cloud_mask) as masked,
    ):
        open_progress(1, "Reading")  # the first reads of a JPEG 2000 scene are slow
        files = (*masked.files, *list_source_files(pan_sources + ms_sources))
        pairs = (replace(pair, excluded=masked.excluded, files=files) for pair in inputs.pairs)
        yield replace(inputs, pairs=tuple(pairs), files=files)
