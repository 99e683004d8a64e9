"""Estimation of a scene's shift, rotation, scale and blur from a bounded number of windows."""

import logging
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..image.box import Box
from ..image.pair import Pair
from ..model.tem import TEM
from ..sensor.geometry import SensorGeometry, Vector
from ..sensor.regression import solve_ridge
from ..sensor.shift_field import ShiftField, get_cell_centers
from .band_shifts import estimate_band_lags, estimate_band_shifts
from .land_mask import (
    DownsampledBands,
    SelectedWindows,
    create_no_overlap_error,
    select_land_windows,
)
from .local_shifts import MIN_PEAK_SHIFT, IntensityModel, LocalShifts, estimate_local_shifts
from .refinement import (
    TOLERANCE_MS_PIXELS,
    ResidualEvaluator,
    compute_standard_error,
    refine_on_land,
)
from .tie_points import find_tie_points, refine_with_tem
from .windows import PARTIAL_COVERAGE, WindowBatch, align_bands, find_overlap

IRLS_ITERATIONS = 20
MIN_AFFINE_IMPROVEMENT = 3.0  # the factor by which the residual must fall; at a seam it does not
MAX_AFFINE_SLOPE = 0.2  # in MS pixels per MS pixel; tie points cannot measure more

MIN_CORRELATION = 0.3
MAX_UNCERTAINTY_MS_PIXELS = 0.5
COVERAGE_FACTOR = 2.45  # the 95% radius of a bivariate normal error, in standard errors
MODEL_ERROR_MS_PIXELS = 0.035, 0.05  # a constant, and a multiple of the relative residual RMS
MIN_MISMATCH_PIXEL_COUNT = 32**2  # in fewer MS pixels, a true match may be missed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Registration:
    """A pair's geometry and the reliability of its estimate."""

    geometry: SensorGeometry
    uncertainty: float | None  # the 95% error radius of the shift, in PAN pixels
    confident: bool
    correlation: float  # between the high-pass PAN and the high-pass MS intensity
    overridden_shift: Vector | None = None  # the estimate, if the user's shift is far from it
    intensity_model: IntensityModel | None = None  # set until the local shifts are estimated
    mismatched: bool = False  # both images have texture, but no window matches
    selection: SelectedWindows | None = None  # by the nominal geometry; reused for statistics


def compute_weighted_median(values: Tensor, weight: Tensor) -> float:
    values, order = values.flatten().sort()
    cumulative = weight.flatten()[order].cumsum(0)
    return float(values[torch.searchsorted(cumulative, cumulative[-1] / 2)])


def fit_robustly(design: Tensor, shifts: Tensor, weight: Tensor) -> tuple[Tensor, float]:
    """Minimize the sum of distances by IRLS; return the coefficients and the median distance."""
    distance = torch.ones_like(weight)
    for _ in range(IRLS_ITERATIONS):
        weighted = design.T * (weight / (distance + TOLERANCE_MS_PIXELS))
        coefficients = solve_ridge(weighted @ design, weighted @ shifts, 1e-9)
        distance = (shifts - design @ coefficients).norm(dim=1)
    return coefficients, compute_weighted_median(distance, weight)


def fit_affine_transform(
    geometry: SensorGeometry, windows: WindowBatch, local: LocalShifts, overlap: Box
) -> tuple[SensorGeometry, LocalShifts]:
    """Fit a translation or an affine transform to the node shifts; also return their residuals.

    The global shift becomes the transform's value at the center of `overlap`.
    """
    center = torch.tensor(overlap).double().view(2, 2).mean(0).flip(0)
    points = torch.stack([get_cell_centers(box) for box in windows.ms_boxes])
    shifts = local.shifts.movedim(1, -1) + windows.window_shifts[:, None, None].double()
    ratio = torch.tensor(geometry.ratio, dtype=torch.float64)
    matched = local.weight[:, 0] > 0
    scale = (points - center).abs().max() + 1
    design = torch.cat([(points - center) / scale, torch.ones_like(points[..., :1])], -1)
    observations = shifts[matched], local.weight[:, 0][matched].double()
    translation, translation_error = fit_robustly(design[matched][:, 2:], *observations)
    affine, affine_error = fit_robustly(design[matched], *observations)
    min_error = max(MIN_PEAK_SHIFT, MIN_AFFINE_IMPROVEMENT * affine_error)
    if translation_error > min_error and affine[:2].abs().max() < MAX_AFFINE_SLOPE * scale:
        slopes = affine[:2].T / scale * ratio[:, None]
        field = ShiftField(affine=torch.cat([slopes, -slopes @ center[:, None]], 1))
    else:
        field, affine = None, torch.cat([torch.zeros(2, 2), translation])
    residuals = local._replace(shifts=(shifts - design @ affine).movedim(-1, 1).float())
    dx, dy = (affine[2] * ratio).tolist()
    return replace(geometry.add_shift((dx, dy)), field=field), residuals


def _fit_tie_points(
    pair: Pair, initial: SensorGeometry, selection: SelectedWindows, tem: TEM
) -> tuple[SensorGeometry, LocalShifts, Tensor] | None:
    """Return a coarse geometry, its residuals and the land mask, or None if no window matches."""
    boxes, classifier, (ms, ms_valid) = selection
    land = classifier.compute_land_mask(ms, ms_valid)
    lags, matched = find_tie_points(pair, initial, boxes, (ms, land))
    if not matched.any() and not land.equal(ms_valid):
        # The gaps between clouds can be too small for a peak, but still refine the cloud's shift.
        lags, matched = find_tie_points(pair, initial, boxes, selection.ms, radius_count=1)
    logger.debug("Found tie points in %d of %d windows", matched.sum(), len(matched))
    if not matched.any():
        return None
    lags[~matched] = lags[matched].median(0).values
    windows = WindowBatch.from_pair(pair, initial, boxes, lags, ms=selection.ms)
    geometry = estimate_band_lags(windows, initial, land)
    ms, ms_valid = align_bands(windows, geometry)
    pan_low, valid = windows.degrade_pan(geometry)
    land = classifier.compute_land_mask(ms, ms_valid) & valid
    windows = refine_with_tem(tem, windows, pan_low, ms, land)
    model = IntensityModel.from_windows(classifier, windows, geometry, land)
    local = estimate_local_shifts(windows, geometry, model, is_initial=True)
    if not local.weight.any():
        return None
    return *fit_affine_transform(geometry, windows, local, find_overlap(pair, initial)), land


def _register_windows(
    pair: Pair, initial: SensorGeometry, selection: SelectedWindows, tem: TEM
) -> Registration | None:
    """Return None if no window matches, or the correlation or uncertainty is out of bounds."""
    if (coarse := _fit_tie_points(pair, initial, selection, tem)) is None:
        return None
    geometry, local, land = coarse
    is_uniform = not local.is_significant()
    shifts = local.shifts.mean((2, 3)).round() * (not is_uniform)
    windows = WindowBatch.from_pair(pair, geometry, selection.boxes, shifts, ms=selection.ms)
    if not is_uniform:
        windows = windows.add_offsets(local.to_pixels(land) - shifts[..., None, None])
    geometry, fit = refine_on_land(windows, geometry, land)
    with_band_shifts = estimate_band_shifts(windows, geometry, land)
    if with_band_shifts.band_shifts != geometry.band_shifts:
        # Misregistered bands inflate the blur estimate, so estimate it again.
        geometry, fit = refine_on_land(windows, with_band_shifts, land)
    error = COVERAGE_FACTOR * compute_standard_error(fit)
    logger.debug("Refined the shift to %s, correlation %.2f", geometry.shift, fit.correlation)
    if fit.correlation < MIN_CORRELATION or error > MAX_UNCERTAINTY_MS_PIXELS:
        return None
    constant, factor = MODEL_ERROR_MS_PIXELS
    bias = constant + factor * math.sqrt(max(1 - fit.correlation**2, 0))
    uncertainty = pair.placement.ratio * math.hypot(error, bias)
    model = IntensityModel.from_windows(selection.classifier, windows, geometry, land)
    model = replace(model, has_uniform_shift=is_uniform)
    return Registration(geometry, uncertainty, True, fit.correlation, intensity_model=model)


def _diagnose_failure(pair: Pair, geometry: SensorGeometry, boxes: list[Box]) -> Registration:
    """Return a registration without confidence, distinguishing a mismatch from missing texture."""
    windows = WindowBatch.from_pair(pair, geometry, boxes)
    _, valid = windows.degrade_pan(geometry, PARTIAL_COVERAGE)
    if not valid.any():
        raise create_no_overlap_error(pair)
    correlation = ResidualEvaluator(windows, geometry).compute_residual(geometry).correlation
    pan_valid = ~windows.pan.isnan() if windows.pan_valid is None else windows.pan_valid
    mismatched = (
        correlation < MIN_CORRELATION
        and int(valid.sum()) >= MIN_MISMATCH_PIXEL_COUNT
        and DownsampledBands.from_bands(windows.ms, valid).has_texture()
        and DownsampledBands.from_bands(windows.pan, pan_valid).has_texture()
    )
    return Registration(geometry, None, False, correlation, mismatched=mismatched)


@torch.inference_mode()
def estimate_registration(pair: Pair, tem: TEM, initial_shift: Vector = (0.0, 0.0)) -> Registration:
    """Estimate everything but the local shifts. If not `confident`, keep `initial_shift`."""
    initial = SensorGeometry(pair.placement, initial_shift)
    selection = select_land_windows(pair, initial)
    # The retry is for a classifier that labels a rough sea as land, and the land as cloud.
    unmasked = replace(selection.classifier, land_chroma=0.0, cloud_brightness=torch.inf)
    registration = (
        _register_windows(pair, initial, selection, tem)
        or _register_windows(pair, initial, selection._replace(classifier=unmasked), tem)
        or _diagnose_failure(pair, initial, selection.boxes)
    )
    return replace(registration, selection=selection)
