"""The per-band changes and the trust verdict, derived from the consistency statistics."""

import warnings
from collections.abc import Iterator, Sequence

from ..errors import SiupanWarning
from ..results import BandChange
from .consistency import PixelCounts
from .plan import FusionPlan

MAX_MEAN_CHANGE, MAX_DETAIL_CHANGE = 0.01, 0.6
MIN_TRUSTED_CORRELATION = 0.5
MAX_MISALIGNED_FRACTION = 0.02  # vendor pairs score about 0.002; uncorrected relief exceeds it
MAX_UNMATCHED_FRACTION = 0.9  # water and cloud included
MIN_REPORTED_FRACTION = 0.005  # a smaller unmatched fraction is not mentioned


def compute_band_change(sums: Sequence[Sequence[float]], plan: FusionPlan, band: int) -> BandChange:
    """Return the change of `band`, given the scene's `sums` from `compute_consistency`."""
    residual, magnitude, power, residual_detail, ms_detail = (row[band] for row in sums)
    number, mode = plan.band_numbers[band], plan.statistics.modes[band]
    if not magnitude:
        return BandChange(number, None, None, mode.label)
    # The detail of a constant band is rounding error, so the denominator needs a lower bound.
    detail_change = (residual_detail / (ms_detail + 1e-9 * power)) ** 0.5
    return BandChange(number, residual / magnitude, detail_change, mode.label)


def _format_bands(numbers: Sequence[int]) -> str:
    return f"band{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _describe_failed_checks(
    plan: FusionPlan, changes: Sequence[BandChange], counts: PixelCounts
) -> Iterator[str]:
    if (correlation := plan.registration.correlation) < MIN_TRUSTED_CORRELATION:
        yield f"the PAN hardly resembles the MS (correlation {correlation:.2f})"
    if (shift := plan.registration.overridden_shift) is not None:
        yield f"the images show a shift of {shift[0]:+.1f}, {shift[1]:+.1f}, far from the one given"
    if counts.misaligned_fraction > MAX_MISALIGNED_FRACTION:
        yield f"the images do not line up on {counts.misaligned_fraction:.0%} of the ground"
    elif counts.unmatched_fraction > MAX_UNMATCHED_FRACTION:
        yield "the images disagree nearly everywhere"
    elif bands := [band for band in plan.bands if band in plan.statistics.misaligned_bands]:
        numbers = [plan.band_numbers[band] for band in bands]
        yield f"the PAN does not line up with {_format_bands(numbers)}"
    for change in (change for change in changes if change.treatment == "sharpened"):
        if abs(change.mean_change or 0) > MAX_MEAN_CHANGE:
            yield f"the mean of band {change.band} moved by {change.mean_change:+.1%}"
        elif (change.detail_change or 0) > MAX_DETAIL_CHANGE:
            yield f"the detail of band {change.band} moved by {change.detail_change:.0%}"


def _describe_caveats(changes: Sequence[BandChange], counts: PixelCounts) -> Iterator[str]:
    """Yield what was not sharpened or not checked, although no check failed."""
    if not counts.total:
        yield "this extent is masked or too small, so none of it was checked"
    elif (fraction := counts.unmatched_fraction) >= MIN_REPORTED_FRACTION:
        yield f"the images disagree on {fraction:.0%} of the scene, which is only interpolated"
    for label, description in (
        ("interpolated", "interpolated, having none of the PAN's detail"),
        ("nearest", "copied by nearest neighbour, having class codes or little data"),
    ):
        if numbers := [change.band for change in changes if change.treatment == label]:
            yield f"{_format_bands(numbers)} {'are' if len(numbers) > 1 else 'is'} {description}"


def build_verdict(
    plan: FusionPlan, changes: Sequence[BandChange], counts: PixelCounts
) -> tuple[bool, str]:
    """Return `trusted` and `verdict` for `FusionResult`, and warn if a check failed."""
    if not plan.registration.confident:  # the registration has already warned
        return False, "Do not trust this result: the images have too little in common to align."
    if failures := "; ".join(_describe_failed_checks(plan, changes, counts)):
        verdict = f"Do not trust this result: {failures}."
        has_flags = counts.unmatched_fraction >= MIN_REPORTED_FRACTION
        hint = " The quality layer shows where the images disagree." if has_flags else ""
        warnings.warn(verdict + hint, SiupanWarning, stacklevel=2)
        return False, verdict
    if caveats := "; ".join(_describe_caveats(changes, counts)):
        return True, f"The result can be trusted, but {caveats}."
    scope = "throughout" if plan.pair.excluded is None else "wherever they are not masked"
    return True, f"The result can be trusted: the images agree {scope}."
