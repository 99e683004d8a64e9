"""Classify each MS band by how it is resampled to the PAN grid."""

import logging
from enum import Enum, auto

import torch

from ..registration.samples import AlignedSamples
from ..sensor.filters import apply_highpass
from .confidence import (
    NARROW_RADIUS,
    compute_local_correlation,
    compute_robust_scale,
)

# A threshold on r², the mean squared local correlation with the PAN's detail. Unrelated images
# score 0.01, and Landsat's infrared bands 0.15.
MIN_RELATED_R2 = 0.03
# The ratio of a band's finest detail to its detail, relative to the PAN's. It is 0.6 to 0.8 for a
# band upsampled 2x, and 0.3 to 0.5 for one upsampled 3x, such as Landsat's thermal bands.
MIN_RELATIVE_SHARPNESS = 0.52
MAX_SAMPLE_PIXELS = 40_000

logger = logging.getLogger(__name__)


class BandResamplingMode(Enum):
    SHARPENED = auto()
    RESTORED = auto()  # too smooth for the PAN's detail: interpolated and deconvolved
    INTERPOLATED = auto()  # uncorrelated with the PAN

    @property
    def label(self) -> str:
        """The public value of `BandChange.treatment`."""
        return "interpolated" if self is RESTORED else self.name.lower()


SHARPENED, RESTORED, INTERPOLATED = BandResamplingMode


def subsample_windows(samples: AlignedSamples) -> AlignedSamples:
    """Return the windows with the most valid pixels, up to about `MAX_SAMPLE_PIXELS` in total."""
    counts, order = samples.valid.sum((1, 2, 3)).sort(descending=True, stable=True)
    selected = order[: int((counts.cumsum(0) < MAX_SAMPLE_PIXELS).sum()) + 1]
    return AlignedSamples(*(tensor[selected] for tensor in samples))


def classify_bands(samples: AlignedSamples) -> list[BandResamplingMode]:
    """Return the mode of each band, given matched `samples`."""
    pan_low, ms, valid = subsample_windows(samples)
    details = apply_highpass(torch.cat([pan_low, ms], 1), 1.0, valid)
    details /= compute_robust_scale(details, valid)
    sharpness = compute_robust_scale(apply_highpass(details, 0.7, valid), valid).flatten()
    correlation = compute_local_correlation(details[:, :1], details[:, 1:], 1.0, NARROW_RADIUS)
    r2 = (correlation**2 * valid).sum((0, 2, 3)) / valid.sum()
    sharpness = sharpness[1:] / sharpness[0].minimum(sharpness[1 + r2.argmax()])
    logger.debug("Relative sharpness per band: %s; r² with the PAN: %s", sharpness, r2)

    def select_mode(band: int) -> BandResamplingMode:
        if r2.max() < 2 * MIN_RELATED_R2:  # no band correlates, so r² cannot tell them apart
            return SHARPENED
        if r2[band] < min(MIN_RELATED_R2, float(r2.max()) / 4):
            return INTERPOLATED
        return RESTORED if sharpness[band] < MIN_RELATIVE_SHARPNESS else SHARPENED

    return [select_mode(band) for band in range(len(r2))]
