"""The `estimate_shift` function: register files without fusing them."""

from dataclasses import replace

import numpy as np

from ..fusion.scene import get_band_shift
from ..image.arrays import RATIO_LIMITS
from ..image.box import Box
from ..image.copying import copy_stored_bands
from ..image.masks import cast_values, expand_mask
from ..image.pair import BandKind
from ..image.stretch import compute_display, sample_pixels
from ..image.tiling import plan_tiles
from ..image.wrappers import apply_exclusion_mask
from ..model.weights import get_weights_path
from ..options import PairOptions, ShiftOptions
from ..raster.adapters import Rasters
from ..raster.alignment import to_pan_pixels
from ..raster.grid import Points
from ..raster.inputs import RasterInputs, get_finest_pair
from ..raster.output_plan import get_band_labels
from ..raster.outputs import create_ms_output, write_shift_vectors
from ..registration.equal_pixels import register_equal_pixels
from ..registration.register import (
    build_shift_result,
    read_aligned_tile,
    register_scene,
    sample_shift_vectors,
)
from ..registration.serialization import serialize_registration
from ..results import ShiftResult
from ..runtime.files import GEOTIFF, JSON, StrPath, check_outputs, commit_together, write_text
from ..runtime.progress import Progress, ignore_progress, scale_progress, split_progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import map_tiles
from ..runtime.torch_state import isolate_torch_state
from ..sensor.geometry import SensorGeometry
from .opening import OPEN_PROGRESS_FRACTION, open_job_inputs
from .provenance import add_map_units, build_provenance_tags

SUPERSAMPLED_COPIES = 4  # memory per band: a shift field is applied on a 2 x 2 supersampled grid


@isolate_torch_state()
def estimate_shift(
    pan: Rasters,
    ms: Rasters = (),
    *,
    registration: StrPath | None = None,
    aligned: StrPath | None = None,
    vectors: StrPath | None = None,
    mask: StrPath | None = None,
    cloud_mask: bool = False,
    weights: StrPath | None = None,
    device: str = ShiftOptions.device,
    threads: int | None = None,
    progress: Progress = ignore_progress,
) -> ShiftResult:
    """Estimate the shift that aligns the MS with the PAN.

    `pan` and `ms` are as for `fuse`, but may have the same pixel size. Pixels under `mask` are
    excluded. The optional outputs are a `registration` file for `fuse`, the `aligned` MS, and the
    local shifts as GeoJSON `vectors`.
    """
    options = PairOptions(
        weights=weights, device=device, threads=threads, mask=mask, cloud_mask=cloud_mask
    )
    with (
        commit_together(),
        open_job_inputs(
            pan, ms, options, progress, allow_equal_pixels=True, is_scanned=True
        ) as inputs,
    ):
        pair = get_finest_pair(inputs)
        outputs = (registration, JSON), (aligned, GEOTIFF), (vectors, JSON)
        check_outputs([*pair.files, get_weights_path(options)], *outputs)
        register_progress = write_progress = scale_progress(progress, OPEN_PROGRESS_FRACTION, 1)
        if aligned is not None:
            register_progress, write_progress = split_progress(register_progress)
        has_equal_pixels = pair.placement.ratio < RATIO_LIMITS[0] - 1e-6
        register = register_equal_pixels if has_equal_pixels else register_scene
        estimate = register(pair, options, register_progress)
        geometry, display = estimate.geometry, None
        if registration is not None:
            write_text(registration, serialize_registration(estimate, apply_exclusion_mask(pair)))
        bands = [i for i, source in enumerate(inputs.band_sources) if source.pair_index == 0]
        if aligned is not None:
            tags = build_provenance_tags(geometry, options)
            _write_aligned_ms(aligned, inputs, bands, geometry, tags, threads, write_progress)
            display = compute_display(sample_pixels(pair.ms), get_band_labels(pair.band_info))
            numbers = [n for n, i in enumerate(bands, 1) if inputs.stored_bands[i].kind.is_spectral]
            display = replace(display, bands=tuple(numbers[n - 1] for n in display.bands))
        if vectors is not None:
            write_shift_vectors(vectors, pair, *sample_shift_vectors(pair, geometry))
        result = build_shift_result(estimate, pair.ms.band_count)
        shifts = tuple(get_band_shift(result, inputs.band_sources[i].band_index) for i in bands)
        return add_map_units(replace(result, band_shifts=shifts, display=display), pair)


def _write_aligned_ms(
    path: StrPath,
    inputs: RasterInputs,
    bands: list[int],
    geometry: SensorGeometry,
    tags: dict[str, str],
    threads: int | None,
    progress: Progress,
) -> None:
    """Write the input `bands` on the grid of the finest MS, with the shifts corrected."""
    pair, stored = inputs.pairs[0], [inputs.stored_bands[index] for index in bands]
    spectral = [position for position, band in enumerate(stored) if band.kind.is_spectral]
    copied = {i: band for i, band in enumerate(stored) if band.kind is not BandKind.SPECTRAL}
    dtype = np.result_type(*(band.image.dtype for band in stored))
    output = replace(pair, band_info=tuple(inputs.band_info[i] for i in bands), dtype=dtype)

    def to_pan(points: Points) -> Points:
        return geometry.to_nominal(to_pan_pixels(pair.placement, points))

    def write_tile(box: Box) -> None:
        values, valid = read_aligned_tile(pair, geometry, box)
        if copied:
            shape = len(stored), *box.shape
            merged, valid = np.zeros(shape, dtype), expand_mask(valid, shape).copy()
            merged[spectral] = cast_values(values, dtype)
            copy_stored_bands(copied, box, to_pan, values := merged, valid)
        if valid is None or valid.any():
            writer.write(box, values, valid)

    plan = plan_tiles(pair.ms.box, SUPERSAMPLED_COPIES * len(bands), get_worker_count(threads))
    with create_ms_output(path, output, stored, tags=tags) as writer:
        map_tiles(write_tile, plan, lambda _: None, lambda done: progress(done, "Aligning"))
