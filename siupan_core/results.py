"""Result types. Their field names are the keys of the command line's JSON output."""

from dataclasses import dataclass
from enum import IntFlag


class QualityFlag(IntFlag):
    """The bits of the quality layer's second band."""

    UNMATCHED = 1  # PAN and MS are uncorrelated, so the output is the upsampled MS
    SATURATED = 2  # in the PAN or in a band of the MS
    MASKED = 4  # nodata in either image, or excluded by the user's mask
    CLIPPED = 8  # to the range of the output dtype
    MOVING = 16  # an object was moved from its position in the MS to that in the PAN


@dataclass(frozen=True)
class Display:
    """A display stretch: level = ((value - black) / (white - black)) ** (1 / gamma)."""

    bands: tuple[int, ...]  # 1-based numbers of the red, green and blue bands, or of one grey band
    black: tuple[float, ...]  # per band, in stored units
    white: tuple[float, ...]
    gamma: float


@dataclass(frozen=True, kw_only=True)
class ShiftResult:
    """The mean shift that aligns the MS with the PAN, in PAN pixels, x to the right and y down."""

    dx: float
    dy: float
    uncertainty: float | None  # radius of the 95% confidence region
    confident: bool
    correlation: float  # between the high-pass PAN and the best-fitting mix of high-pass MS bands
    mtf_gain: tuple[float, float]  # (x, y) of the MS relative to the PAN, at the MS Nyquist limit
    # The total shift per band; None if no selected band is on that band's grid.
    band_shifts: tuple[tuple[float, float] | None, ...]
    local_range: float  # range of the local shifts across the scene
    rotation: float = 0.0  # to apply to the MS, in degrees clockwise
    scale: float = 1.0  # to apply to the MS
    map_dx: float | None = None
    map_dy: float | None = None
    map_uncertainty: float | None = None
    shift_meters: float | None = None  # the length on the ground; None without a CRS
    display: Display | None = None  # of the output raster


@dataclass(frozen=True, kw_only=True)
class CoregistrationResult:
    """The mean shift that moves an image onto a reference, in output pixels, x right and y down."""

    dx: float
    dy: float
    residual: float  # the median shift that remains in small windows, including their noise
    local_range: float  # range of the local shifts across the scene
    rotation: float  # applied to the image, in degrees clockwise
    scale: float
    matched: float  # fraction of the overlap whose detail correlates in the two images
    map_dx: float | None = None
    map_dy: float | None = None
    shift_meters: float | None = None  # the length on the ground; None without a CRS
    residual_meters: float | None = None
    summary: str = ""
    display: Display | None = None  # of the output of `coregister`


@dataclass(frozen=True)
class BandChange:
    """A fused band, degraded to MS resolution, minus the MS band; None without valid pixels."""

    band: int
    mean_change: float | None  # relative to the band's mean magnitude
    detail_change: float | None  # high-pass RMS difference, relative to the high-pass MS
    # Or "interpolated"; "nearest" for class codes and blank bands; "unchanged" for a guide band.
    treatment: str = "sharpened"


@dataclass(frozen=True, kw_only=True)
class FusionResult(ShiftResult):
    method: str
    steps: int | None
    device: str
    bands: tuple[BandChange, ...]
    trusted: bool
    unmatched: float = 0.0  # fraction of the scene that has QualityFlag.UNMATCHED
    verdict: str = ""  # one-sentence summary of the quality checks
    terrain_corrected: bool | None = None  # with a DEM; None if the PAN has no RPCs
    alignment: CoregistrationResult | None = None  # with `align_to`


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """Scores are ERGAS on held-out windows at reduced resolution (Wald's protocol)."""

    steps: int
    score: float
    bundled_score: float
    start_score: float | None  # of the `start` weights, if specified
    better: str  # "trained" or "bundled"
