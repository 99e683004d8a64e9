"""The results of an assessment and of a comparison.

The field names are public: they are the keys of the command line's JSON. A score is None where it
is undefined, such as the relative error of a band whose mean is zero.
"""

from dataclasses import dataclass

from ..runtime.files import StrPath

# Display names, by method or by field.
METHODS = {"siupan": "SIUPan", "gsa": "GSA", "brovey": "Brovey", "interpolation": "Interpolation"}
MAIN_INDICES = {"detail": "PAN detail", "colour": "MS colours"}
PAIR_INDICES = {"d_lambda": "D_λ", "d_s": "D_s", "qnr": "QNR", "hqnr": "HQNR"}
REFERENCE_INDICES = {"ergas": "ERGAS", "sam": "SAM", "ssim": "SSIM", "scc": "SCC", "q2n": "Q2n"}


@dataclass(frozen=True, kw_only=True)
class PairScores:
    """No-reference scores of a fused image against the PAN and the MS."""

    detail: float | None  # fraction of the PAN's detail that is present
    colour: float  # Q2n against the MS at its resolution: 1 - `d_lambda_khan`
    d_lambda: float
    d_s: float
    qnr: float
    hqnr: float
    d_lambda_khan: float  # replaces `d_lambda` in `hqnr`


@dataclass(frozen=True, kw_only=True)
class ReferenceScores:
    ergas: float | None
    sam: float | None  # degrees
    ssim: float | None
    scc: float | None
    q2n: float | None


@dataclass(frozen=True)
class BandError:
    """Errors relative to the absolute value of the band's mean."""

    bias: float | None
    rmse: float | None


@dataclass(frozen=True, kw_only=True)
class BandScores:
    band: int  # one-based MS band number
    d_s: float  # with the shift corrected
    ms: BandError  # of the fused band degraded to the MS resolution, with the shift corrected
    reference: BandError | None


@dataclass(frozen=True, kw_only=True)
class Assessment:
    verdict: str
    matched: bool  # whether registration found the same scene in the PAN and the MS
    corrected: PairScores  # with the MS registered to the PAN
    original: PairScores  # with the MS as georeferenced
    baseline: PairScores  # like `corrected`, for the interpolated MS
    reference: ReferenceScores | None
    dx: float
    dy: float
    bands: tuple[BandScores, ...]
    pixels: int  # number of PAN pixels scored for `corrected` and `original`
    report: StrPath | None = None


@dataclass(frozen=True, kw_only=True)
class ReducedScores:
    """The scores of one method at reduced resolution (Wald's protocol)."""

    method: str  # a key of `METHODS`
    shift_corrected: bool
    ergas: float
    sam: float  # degrees
    windows_won: int  # among the methods with the same `shift_corrected`


@dataclass(frozen=True, kw_only=True)
class FullScores:
    """The scores of one method or file at full resolution, as in `Assessment.corrected`."""

    name: str  # a key of `METHODS`, or a file path
    detail: float | None
    colour: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The scores of all methods on one pair. They are empty unless `matched` is true."""

    verdict: str
    matched: bool
    best: str | None = None  # the method with the lowest ERGAS
    dx: float | None = None
    dy: float | None = None
    windows: int = 0  # number of windows scored at reduced resolution
    reduced: tuple[ReducedScores, ...] = ()  # sorted by ERGAS
    full: tuple[FullScores, ...] = ()
    report: StrPath | None = None


def format_score(value: float | None, format_spec: str = ".4f") -> str:
    return "n/a" if value is None else format(value, format_spec)
