"""Plain-language summaries of the scores. The first line of a verdict is its conclusion."""

import math
from collections.abc import Sequence
from pathlib import Path

from .results import METHODS, FullScores, PairScores, ReducedScores

MISMATCH_MESSAGE = "The PAN and the MS do not show the same place."
LOW_TEXTURE_MESSAGE = (
    "The PAN and the MS have too little in common to tell that they show the same place."
)
MIN_DETAIL_FRACTION, MAX_DETAIL_FRACTION = 0.5, 1.5
Q2N_TOLERANCE = 0.01  # a smaller difference is not visible
ERGAS_TOLERANCE = 0.02  # relative; a different selection of windows can change ERGAS this much


def format_assessment_verdict(fused: PairScores, baseline: PairScores, mismatch: str | None) -> str:
    if mismatch or fused.detail is None or baseline.detail is None:
        reason = mismatch or LOW_TEXTURE_MESSAGE
        return f"{reason}\nThe scores therefore say nothing about the fusion."
    if fused.detail < MIN_DETAIL_FRACTION:
        conclusion = "lacks most of the PAN's detail"
    elif fused.detail > MAX_DETAIL_FRACTION:
        conclusion = "is far sharper than the PAN; look for halos along its edges"
    elif fused.colour >= baseline.colour - Q2N_TOLERANCE:
        conclusion = "has the PAN's detail and keeps the MS's colours"
    else:
        conclusion = "has the PAN's detail, at some cost to the MS's colours"
    return (
        f"The fused image {conclusion}.\nIt has {fused.detail:z.0%} of the detail, and its "
        f"colours score {fused.colour:.3f} out of 1. The MS interpolated with no sharpening has "
        f"{baseline.detail:z.0%} and scores {baseline.colour:.3f}."
    )


def format_comparison_verdict(
    reduced: Sequence[ReducedScores], window_count: int, shift: float, full: Sequence[FullScores]
) -> str:
    """`reduced` must be sorted by ERGAS; `shift` is the largest band shift in PAN pixels."""
    names = METHODS | {"interpolation": "interpolation"}  # not capitalized within a sentence
    best, *others = (row for row in reduced if row.shift_corrected)
    if best.ergas >= (1 - ERGAS_TOLERANCE) * others[0].ergas:
        conclusion = f"and {names[others[0].method]} are about equally accurate"
    else:
        conclusion = f"is the most accurate of {len(others) + 1} methods"
    *margins, last_margin = (
        f"{1 - best.ergas / (row.ergas or math.inf):.0%} below {names[row.method]}'s"
        for row in others
    )
    siupan_ergas = {row.shift_corrected: row.ergas for row in reduced if row.method == "siupan"}
    change = siupan_ergas[True] / siupan_ergas[False] - 1
    effect = f"{'lowers' if change < 0 else 'raises'} SIUPan's error by {abs(change):.0%}"
    if abs(change) < ERGAS_TOLERANCE:
        effect = "makes little difference"
    lines = [
        f"{METHODS[best.method]} {conclusion} on this pair.",
        f"At reduced resolution, {names[best.method]}'s error is {', '.join(margins)} and "
        f"{last_margin}. It is the best in {best.windows_won} of {window_count} windows.",
        f"The MS bands are shifted by up to {shift:.1f} PAN pixels; correcting that {effect}.",
    ]
    lines += [
        f"At full resolution, {Path(row.name).name} has {row.detail or 0:z.0%} of the PAN's "
        f"detail and its colours score {row.colour:.3f} out of 1; SIUPan has "
        f"{full[0].detail or 0:z.0%} and scores {full[0].colour:.3f}."
        for row in full[len(METHODS) :]
    ]
    return "\n".join(lines)
