"""Comparison of the fusion methods on one pair, at reduced and at full resolution."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch

from ..errors import MismatchError, SiupanWarning, require
from ..fusion.multiband import add_guides
from ..fusion.plan import FusionPlan, plan_fusion, update_plan
from ..fusion.scene import fuse_in_memory
from ..image.arrays import ArrayImage
from ..image.box import Box
from ..image.pair import Image, Pair
from ..image.wrappers import apply_exclusion_mask
from ..options import FuseOptions
from ..registration.register import add_local_shifts
from ..runtime.progress import Progress, ignore_progress, scale_progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import limit_torch_threads
from ..runtime.warning_capture import capture_warnings
from ..sensor.geometry import SensorGeometry, Vector, compute_halo
from . import accumulators, scoring, verdicts
from .images import BASELINES, OffsetImage, select_pair_bands, to_nan_array
from .regions import REGION_SIZE, find_land_boxes, get_square_at, select_diverse_regions
from .results import METHODS, Comparison, FullScores
from .wald import ReducedPair, WaldTrial, rank_trials, reduce_pair, score_trial

MAX_WALD_WINDOWS = 12  # estimating their local shifts dominates the run time

logger = logging.getLogger(__name__)


class ComparisonInputs(NamedTuple):
    pair: Pair
    guides: Image  # their mean is the PAN
    fused_files: Sequence[OffsetImage]  # the outputs of other tools
    bands: Sequence[int]  # the MS bands in `fused_files`


class FusedRegion(NamedTuple):
    box: Box
    geometry: SensorGeometry
    fusions: Sequence[OffsetImage]  # at full resolution, in the order of `METHODS`


class ComparisonDetails(NamedTuple):
    """The intermediate images that the report displays."""

    reduced: ReducedPair
    trials: Sequence[WaldTrial]
    shift_estimated: bool  # false if the trials were given the true shift of the reduced pair
    regions: Sequence[FusedRegion]


@torch.inference_mode()
def compare_methods(
    inputs: ComparisonInputs, points: Sequence[Vector], options: FuseOptions, progress: Progress
) -> tuple[Comparison, ComparisonDetails | None]:
    """Return the comparison, and its details if the PAN and the MS match.

    `points` are the (column, row) centers of the full-resolution regions; by default, regions are
    selected automatically.
    """
    options = replace(options, bands=[band + 1 for band in inputs.bands])
    pair = replace(inputs.pair, footprint_assumed=False)  # so that low confidence does not raise
    try:
        plan = plan_fusion(pair, options, Box(0, 0, 1, 1), scale_progress(progress, 0, 0.2))
    except MismatchError as error:
        warnings.warn(str(error), SiupanWarning, stacklevel=2)
        reason = verdicts.MISMATCH_MESSAGE
    else:
        if plan.registration.confident:
            with limit_torch_threads(1):
                return _compare_registered(inputs, plan, points, scale_progress(progress, 0.2, 1))
        reason = verdicts.LOW_TEXTURE_MESSAGE
    verdict = f"{reason}\nNo method was tested. Check that both images come from one acquisition."
    return Comparison(verdict=verdict, matched=False), None


def _compare_registered(
    inputs: ComparisonInputs, plan: FusionPlan, points: Sequence[Vector], progress: Progress
) -> tuple[Comparison, ComparisonDetails]:
    pair, geometry = apply_exclusion_mask(inputs.pair), plan.registration.geometry
    guides = apply_exclusion_mask(replace(inputs.pair, pan=inputs.guides)).pan
    windows, workers = find_land_boxes(pair, geometry), get_worker_count(plan.options.threads)
    register_box = partial(add_local_shifts, pair, plan.registration, cache={})
    geometries = {
        box: register_box(box, workers, ignore_progress).geometry
        for box in windows[:MAX_WALD_WINDOWS]
    }
    reduced = reduce_pair(pair, guides, geometry, geometries)

    bounds = reduce(Box.intersection, (file.box for file in inputs.fused_files), pair.pan.box)
    names = [file.image.name for file in inputs.fused_files]
    require(bounds.area > 0, f"The fused images {names} do not overlap; pass images of one area.")
    boxes = [get_square_at(*point, REGION_SIZE, pair.pan.box) for point in points]
    boxes = boxes or select_diverse_regions(pair, geometry, windows, inputs.fused_files, bounds)
    regions: list[FusedRegion] = []
    # These fusions would warn about the reduced pair and the crops, not about the user's inputs.
    with capture_warnings():
        trials, estimated = _run_trials(reduced, plan.options, scale_progress(progress, 0, 0.4))
        for box in boxes:
            progress(0.4 + 0.5 * len(regions) / len(boxes), "Fusing at full resolution")
            local_plan = replace(plan, registration=register_box(box, workers, ignore_progress))
            fusions = list(_fuse_by_each_method(local_plan, inputs.guides, box))
            regions.append(FusedRegion(box, local_plan.registration.geometry, fusions))
    logger.debug("Fused %d regions at full resolution", len(regions))

    progress(0.9, "Scoring")
    full = _score_full_resolution(inputs, regions, plan.options)
    ranked, count = rank_trials(reduced, trials)
    comparison = Comparison(
        verdict=verdicts.format_comparison_verdict(ranked, count, reduced.max_band_shift, full),
        matched=True,
        best=next(row.method for row in ranked if row.shift_corrected),
        dx=geometry.mean_shift[0],
        dy=geometry.mean_shift[1],
        windows=count,
        reduced=tuple(ranked),
        full=tuple(full),
    )
    return comparison, ComparisonDetails(reduced, trials, estimated, regions)


def _fuse_by_each_method(plan: FusionPlan, guides: Image, box: Box) -> Iterator[OffsetImage]:
    for method, name in METHODS.items():
        if method in BASELINES:
            pair, geometry = select_pair_bands(plan.pair, plan.geometry, plan.bands)
            values = to_nan_array(*BASELINES[method](pair, geometry, box))
        else:
            plan = update_plan(plan, replace(plan.options, method=method), box, ignore_progress)
            values = fuse_in_memory(add_guides(plan, guides), ignore_progress)[0]
        yield OffsetImage(ArrayImage(name, values), box)


def _run_trials(
    reduced: ReducedPair, options: FuseOptions, progress: Progress
) -> tuple[list[WaldTrial], bool]:
    """Return the trials with and without shift correction, and whether the shift was estimated."""
    trials: list[WaldTrial] = []

    def create_plan(shift: Vector | None) -> FusionPlan:
        trial_options = replace(options, shift=shift, registration=None, bands=None)
        return plan_fusion(reduced.pair, trial_options, reduced.reference.box, ignore_progress)

    try:
        plan = create_plan(None)
        is_estimated = plan.registration.confident
    except MismatchError:  # the reduced pair can be too small to register
        is_estimated = False
    plans = {True: plan if is_estimated else create_plan(reduced.shift), False: create_plan((0, 0))}
    for is_corrected, plan in plans.items():
        fusions = _fuse_by_each_method(plan, reduced.guides, reduced.reference.box)
        for method, fused in zip(METHODS, fusions, strict=True):
            trials.append(score_trial(reduced, method, is_corrected, fused.image))
            progress(len(trials) / (2 * len(METHODS)), "Fusing at reduced resolution")
    return trials, is_estimated


def _score_full_resolution(
    inputs: ComparisonInputs, regions: Sequence[FusedRegion], options: FuseOptions
) -> list[FullScores]:
    totals: accumulators.PairSums = {}
    masked_pair = apply_exclusion_mask(inputs.pair)
    for box, geometry, fusions in regions:
        pair, geometry = select_pair_bands(masked_pair, geometry, inputs.bands)
        readers = [image.read for image in (*fusions, *inputs.fused_files)]
        halo = compute_halo(geometry, 0)
        plan = accumulators.plan_scoring_tiles(box, len(inputs.bands), len(readers), halo, options)
        sum_tile = partial(accumulators.compute_pair_sums, pair, readers, {"corrected": geometry})
        sums = accumulators.accumulate_tile_sums(sum_tile, plan, ignore_progress)
        accumulators.add_sums(totals, sums)
    names = [file.image.name for file in inputs.fused_files]
    scoring.count_scored_pixels(totals, inputs.pair, names)
    full = []
    for index, name in enumerate([*METHODS, *names]):
        if index >= len(METHODS):
            scoring.warn_unit_mismatch(name, totals[index, "corrected"], inputs.pair, inputs.bands)
        scores = scoring.compute_pair_scores(totals, index, "corrected")
        full.append(FullScores(name=name, detail=scores.detail, colour=scores.colour))
    return full
