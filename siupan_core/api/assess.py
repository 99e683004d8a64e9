"""The `assess` and `compare` functions: quality metrics for files."""

from collections.abc import Sequence
from dataclasses import replace

from ..assessment.comparison import ComparisonInputs, compare_methods
from ..assessment.images import AssessmentInputs
from ..assessment.report import render_assessment_page, render_comparison_page
from ..assessment.results import Assessment, Comparison
from ..assessment.scoring import assess_fusion
from ..options import FuseOptions, PairOptions
from ..raster.adapters import Raster, Rasters, to_raster_list
from ..runtime.files import StrPath, write_text
from ..runtime.progress import Progress, ignore_progress, scale_progress
from ..runtime.torch_state import isolate_torch_state
from .assessment_inputs import BandSelection, open_assessment_inputs
from .opening import OPEN_PROGRESS_FRACTION


@isolate_torch_state()
def assess(
    pan: Rasters,
    ms: Rasters,
    fused: Raster,
    reference: "Raster | None" = None,
    *,
    fused_bands: BandSelection | None = None,
    report: StrPath | None = None,
    options: PairOptions | None = None,
    progress: Progress = ignore_progress,
) -> Assessment:
    """Score a `fused` image from any tool against its PAN/MS pair and an optional `reference`.

    `pan` and `ms` are as for `fuse`. `fused_bands` lists the MS bands that `fused` contains, if it
    has a subset that its metadata does not identify. `report` is the path of an HTML file to write.
    """
    options = options or PairOptions()
    images = {"Fused": [fused], "Reference": [] if reference is None else [reference]}
    with open_assessment_inputs(pan, ms, images, fused_bands, options, report, progress) as opened:
        reference_image = None if reference is None else opened.images[1]
        inputs = AssessmentInputs(opened.pair, opened.images[0], reference_image, opened.bands)
        score_progress = scale_progress(progress, OPEN_PROGRESS_FRACTION, 0.95 if report else 1)
        result, geometry = assess_fusion(inputs, options, score_progress)
        if report is not None:
            page_progress = scale_progress(progress, 0.95, 1)
            page = render_assessment_page(result, inputs, geometry, opened.context, page_progress)
            write_text(report, page)
        return replace(result, report=report)


@isolate_torch_state()
def compare(
    pan: Rasters,
    ms: Rasters = (),
    fused: Rasters = (),
    *,
    fused_bands: BandSelection | None = None,
    places: Sequence[tuple[float, float]] = (),
    places_crs: str | None = None,
    report: StrPath | None = None,
    options: FuseOptions | None = None,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Score SIUPan, GSA, Brovey and interpolation on windows of the pair, by Wald's protocol.

    `pan` and `ms` are as for `fuse`, and `fused_bands` and `report` as for `assess`. These methods
    and other tools' `fused` files are also scored at full resolution, around the (x, y) points in
    `places`. Those are in `places_crs` or else the PAN's CRS, and are selected if none are passed.
    """
    options, images = options or FuseOptions(), {"Fused": to_raster_list(fused)}
    with open_assessment_inputs(pan, ms, images, fused_bands, options, report, progress) as opened:
        inputs = ComparisonInputs(opened.pair, opened.guides, opened.images, opened.bands)
        points = [opened.pair.get_pixel_index(x, y, places_crs) for x, y in places]
        score_progress = scale_progress(progress, OPEN_PROGRESS_FRACTION, 0.9)
        result, details = compare_methods(inputs, points, options, score_progress)
        if report is not None:
            progress(0.9, "Writing the report")
            write_text(report, render_comparison_page(result, inputs, details, opened.context))
        return replace(result, report=report)
