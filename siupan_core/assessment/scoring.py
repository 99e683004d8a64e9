"""Assessment of a fused image over its whole extent, and conversion of summed metrics to scores."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..errors import MismatchError, SiupanWarning, require
from ..image.box import Box
from ..image.pair import Pair
from ..image.wrappers import apply_exclusion_mask
from ..model.losses import compute_ergas
from ..options import PairOptions
from ..registration.register import add_local_shifts, resolve_registration
from ..runtime.progress import Progress, scale_progress
from ..runtime.resources import get_worker_count
from ..sensor.geometry import SensorGeometry, compute_halo
from . import accumulators, metrics, verdicts
from .accumulators import FULL_RESOLUTION, PairSums, Sums, accumulate_tile_sums, compute_means
from .images import AssessmentInputs, OffsetImage, interpolate_ms, select_pair_bands
from .results import (
    REFERENCE_INDICES,
    Assessment,
    BandError,
    BandScores,
    PairScores,
    ReferenceScores,
)

FUSED, BASELINE = range(2)  # image indices in the sums
MAX_BAND_BIAS = 0.25  # a larger relative bias suggests different units or band order

logger = logging.getLogger(__name__)


def assess_fusion(
    inputs: AssessmentInputs, options: PairOptions, progress: Progress
) -> tuple[Assessment, SensorGeometry]:
    """Return the scores, and the registered geometry of all MS bands."""
    pair, box, name = apply_exclusion_mask(inputs.pair), inputs.fused.box, inputs.fused.image.name
    registered, mismatch = _register_pair(pair, box, options, scale_progress(progress, 0, 0.1))
    pair, geometry = select_pair_bands(pair, registered, inputs.bands)
    original = replace(geometry, shift=(0.0, 0.0), band_shifts=None, field=None)
    readers = inputs.fused.read, partial(interpolate_ms, pair, geometry)
    geometries = {"corrected": geometry, "original": original}
    compute_sums = partial(accumulators.compute_pair_sums, pair, readers, geometries)
    halo = compute_halo(original, 0)
    plan = accumulators.plan_scoring_tiles(box, pair.ms.band_count, len(readers), halo, options)
    logger.debug("Scoring %d tiles on %d threads", len(plan.tiles), plan.worker_count)
    pair_end = 0.5 if inputs.reference else 1
    totals = accumulate_tile_sums(compute_sums, plan, scale_progress(progress, 0.1, pair_end))
    pixel_count = count_scored_pixels(totals, pair, [name])
    warn_unit_mismatch(name, totals[FUSED, "corrected"], inputs.pair, inputs.bands)
    reference, reference_errors = None, None
    if inputs.reference:
        progress = scale_progress(progress, pair_end, 1)
        reference, reference_errors = _score_reference(inputs, inputs.reference, options, progress)

    fused, ms = (compute_means(totals[FUSED, key]) for key in (FULL_RESOLUTION, "corrected"))
    d_s, ms_errors = (fused["pan_q"] - ms["pan_q"]).abs().tolist(), _compute_band_errors(ms)
    bands = tuple(
        BandScores(
            band=inputs.pair.get_band_number(band),
            d_s=d_s[index],
            ms=ms_errors[index],
            reference=reference_errors[index] if reference_errors else None,
        )
        for index, band in enumerate(inputs.bands)
    )
    corrected, baseline = (compute_pair_scores(totals, i, "corrected") for i in (FUSED, BASELINE))
    assessment = Assessment(
        verdict=verdicts.format_assessment_verdict(corrected, baseline, mismatch),
        matched=mismatch is None,
        corrected=corrected,
        original=compute_pair_scores(totals, FUSED, "original"),
        baseline=baseline,
        reference=reference,
        dx=geometry.mean_shift[0],
        dy=geometry.mean_shift[1],
        bands=bands,
        pixels=pixel_count,
    )
    return assessment, registered


def _register_pair(
    pair: Pair, box: Box, options: PairOptions, progress: Progress
) -> tuple[SensorGeometry, str | None]:
    """Return the geometry over `box`, and a message if the PAN and the MS do not match."""
    progress(0, "Measuring the shift")
    try:
        registration = resolve_registration(pair, options)
    except MismatchError as error:
        warnings.warn(str(error), SiupanWarning, stacklevel=2)
        return SensorGeometry(pair.placement), verdicts.MISMATCH_MESSAGE
    worker_count = get_worker_count(options.threads)
    registration = add_local_shifts(pair, registration, box, worker_count, progress)
    return registration.geometry, None if registration.confident else verdicts.LOW_TEXTURE_MESSAGE


def _score_reference(
    inputs: AssessmentInputs, reference: OffsetImage, options: PairOptions, progress: Progress
) -> tuple[ReferenceScores, list[BandError]]:
    pair, fused, halo = inputs.pair, inputs.fused, accumulators.SSIM_RADIUS
    # Three images are in memory: the fused one, the reference and their difference.
    plan = accumulators.plan_scoring_tiles(fused.box, len(inputs.bands), 3, halo, options)
    extremes = [0.0]  # SSIM's dynamic range spans zero and the values of the reference

    def record_extremes(box: Box) -> dict[int, Sums]:
        values, valid = reference.read(box)
        extremes.extend(map(float, torch.aminmax(values if valid is None else values * valid)))
        return {}

    def compute_sums(box: Box) -> dict[int, Sums]:
        return {0: accumulators.compute_reference_sums(fused, reference, pair.excluded, span, box)}

    accumulate_tile_sums(record_extremes, plan, scale_progress(progress, 0, 0.05))
    span = max(extremes) - min(extremes) or 1.0
    totals = accumulate_tile_sums(compute_sums, plan, scale_progress(progress, 0.05, 1))
    means = compute_means(totals[0])
    require(
        bool(means),
        f"'{fused.image.name}' and '{reference.image.name}' have no valid pixels in common; "
        "check their nodata values and extents.",
    )
    means["ergas"] = compute_ergas(means["squared_error"], means["mean"], pair.placement.ratio)
    means["sam"] = means["angle"].rad2deg()
    scores = {name: _to_finite_float(means[name]) for name in REFERENCE_INDICES}
    return ReferenceScores(**scores), _compute_band_errors(means)


def _to_finite_float(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None


def _compute_band_errors(means: dict[str, Tensor]) -> list[BandError]:
    errors = torch.stack([means["bias"], means["squared_error"].sqrt()]) / means["mean"].abs()
    return [BandError(_to_finite_float(bias), _to_finite_float(rmse)) for bias, rmse in errors.T]


def count_scored_pixels(totals: PairSums, pair: Pair, names: Sequence[str]) -> int:
    """Return the pixel count of `totals`; raise if it is zero or a total is not finite."""
    images = ", ".join(f"'{name}'" for name in (*names, pair.pan.name)) + f" and '{pair.ms.name}'"
    pixel_count = int(totals[0, FULL_RESOLUTION]["pan_q"].weight) if totals else 0
    require(
        pixel_count > 0,
        f"{images} have too few valid pixels in common to score; check their nodata values and "
        "extents.",
    )
    require(
        all(mean.total.isfinite().all() for sums in totals.values() for mean in sums.values()),
        f"One of {images} contains values too extreme to score; if they are fill values, set them "
        "as the nodata value.",
    )
    return pixel_count


def warn_unit_mismatch(name: str, ms_sums: Sums, pair: Pair, bands: Sequence[int]) -> None:
    biases = [error.bias or 0 for error in _compute_band_errors(compute_means(ms_sums))]
    if abs(bias := max(biases, key=abs)) > MAX_BAND_BIAS:
        number = pair.get_band_number(bands[biases.index(bias)])
        message = (
            f"In '{name}' the mean of band {number} is {bias:+.0%} from the "
            "MS's; the scores are valid only for an image in the MS's units and band order."
        )
        warnings.warn(message, SiupanWarning, stacklevel=2)


def compute_pair_scores(totals: PairSums, image_index: int, geometry_name: str) -> PairScores:
    fused = compute_means(totals[image_index, FULL_RESOLUTION])
    ms = compute_means(totals[image_index, geometry_name])
    d_lambda = float(metrics.compute_d_lambda(fused["band_q"], ms["band_q"]))
    d_s, q2n = float((fused["pan_q"] - ms["pan_q"]).abs().mean()), float(ms["q2n"])
    fused_slope, ms_slope = (x["band_covariance"] / x["pan_covariance"] for x in (fused, ms))
    detail = metrics.compute_detail_fraction(fused_slope, ms_slope, ms["variance"])
    return PairScores(
        detail=_to_finite_float(detail),
        colour=q2n,
        d_lambda=d_lambda,
        d_s=d_s,
        qnr=(1 - d_lambda) * (1 - d_s),
        hqnr=q2n * (1 - d_s),
        d_lambda_khan=1 - q2n,
    )
