"""The `fuse` function: pansharpen files into a GeoTIFF."""

from dataclasses import replace
from functools import partial

from ..errors import SiupanError
from ..fusion.scene import fuse_stack, plan_stack
from ..fusion.sink import DtypeRange, TileSink
from ..image.bands import select_bands
from ..image.wrappers import apply_exclusion_mask
from ..model.weights import get_weights_path
from ..options import FuseOptions, OutputOptions
from ..raster.adapters import Rasters
from ..raster.mapping import open_mapping
from ..raster.output_plan import plan_output
from ..raster.outputs import create_fused_output, create_quality_output
from ..results import FusionResult
from ..runtime.files import GEOTIFF, StrPath, check_outputs, commit_together
from ..runtime.progress import Progress, ignore_progress, scale_progress, split_progress
from ..runtime.resources import get_worker_count
from ..runtime.torch_state import isolate_torch_state
from .alignment import align_mapping, open_rasters
from .opening import OPEN_PROGRESS_FRACTION, open_job_inputs
from .provenance import (
    add_map_units,
    add_terrain_status,
    build_provenance_tags,
    build_result_tags,
    build_terrain_tags,
)

# The whole scene is measured, so that the extent has no effect. This bounds the time that takes.
MAX_ALIGNED_PIXELS = 4096**2


@isolate_torch_state()
def fuse(
    pan: Rasters,
    ms: Rasters = (),
    output: StrPath | None = None,
    options: FuseOptions | None = None,
    output_options: OutputOptions | None = None,
    progress: Progress = ignore_progress,
) -> FusionResult:
    """Fuse a PAN/MS pair, or the vendor product `pan`, into a GeoTIFF.

    Each image is a path, an open rasterio dataset or an xarray object; `ms` may be a list of them.
    The output has the PAN's grid, unless `output_options` orthorectify or resample it.
    A failure raises `SiupanError` and leaves every output path unchanged.
    """
    if output is None:
        raise SiupanError("output is None; specify a path, as in fuse(product, output='out.tif').")
    options, output_options = options or FuseOptions(), output_options or OutputOptions()
    is_scanned = output_options.extent is None and output_options.cutline is None
    with (
        commit_together(),
        open_job_inputs(pan, ms, options, progress, is_scanned=is_scanned) as inputs,
        open_mapping(inputs, output_options) as mapping,
    ):
        option_paths = get_weights_path(options), options.registration, output_options.cutline
        quality_path = output_options.quality
        input_paths = [*inputs.files, *option_paths, output_options.stretch_from]
        input_paths += mapping.files if mapping else ()
        outputs = (output, GEOTIFF), (quality_path, GEOTIFF)
        check_outputs(input_paths, *outputs)
        names, ms_name = [band.name for band in inputs.band_info], inputs.pairs[0].ms.name
        bands = None if options.bands is None else select_bands(options.bands, names, ms_name)
        progress = scale_progress(progress, OPEN_PROGRESS_FRACTION, 1)
        threads, alignment = get_worker_count(options.threads), None
        if mapping and output_options.align_to is not None:
            align_progress, progress = split_progress(progress)
            with open_rasters(output_options.align_to) as reference:
                check_outputs(reference.files, *outputs)
                masked_pan = apply_exclusion_mask(inputs.pairs[0]).pan
                mapping, alignment, *_ = align_mapping(
                    mapping,
                    masked_pan,
                    reference,
                    threads,
                    align_progress,
                    max_pixel_count=MAX_ALIGNED_PIXELS,
                )
        map_progress = scale_progress(progress, 0, 0.02)
        plan = plan_output(inputs, output_options, bands, mapping, map_progress)
        plan_progress = scale_progress(progress, 0.02, 0.1)
        stack = plan_stack(
            inputs, plan.band_indices, options, plan.box, plan_progress, plan.zero_levels
        )
        check_canceled = partial(progress, 0.99, "Finishing the file")
        with (
            create_quality_output(quality_path, plan, threads, check_canceled) as quality,
            create_fused_output(
                output,
                plan,
                tags=build_provenance_tags(stack.geometry, options) | build_terrain_tags(mapping),
                threads=threads,
                check_canceled=check_canceled,
            ) as writer,
        ):
            ms_range = DtypeRange.from_dtype(inputs.dtype)
            is_picture = bool(output_options.picture)
            sink = TileSink(
                writer.write, plan.dtype, ms_range, plan.intersects_box, quality, is_picture
            )
            result = fuse_stack(stack, sink, scale_progress(progress, 0.1, 0.99))
            result = add_terrain_status(result, inputs, output_options)
            result = replace(result, alignment=alignment)
            writer.add_tags(build_result_tags(result))
        return add_map_units(replace(result, display=plan.display), inputs)
