"""Robust scene-wide statistics, computed from sample windows of a registered pair."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..image.pair import Pair
from ..image.wrappers import apply_exclusion_mask
from ..registration.global_shift import Registration
from ..registration.land_mask import DownsampledBands, LandClassifier
from ..registration.samples import AlignedSamples, read_aligned_samples
from ..registration.validation import find_misaligned_bands
from ..sensor.filters import compute_glint_thresholds
from .band_classification import (
    INTERPOLATED,
    SHARPENED,
    BandResamplingMode,
    classify_bands,
    subsample_windows,
)
from .confidence import (
    FLAT_TEXTURE,
    MIN_SAMPLE_COUNT,
    ConfidenceEstimator,
    compute_quantile,
    fit_confidence_estimator,
)


class SceneStatistics(NamedTuple):
    samples: AlignedSamples  # matched pixels without glints; unsharpened bands are constant
    confidence_estimator: ConfidenceEstimator
    land_classifier: LandClassifier
    classifier_bands: list[int]  # the input of `land_classifier`: the sharpened bands, or else [0]
    modes: list[BandResamplingMode]
    misaligned_bands: list[int]
    glint_thresholds: Tensor  # (1 + bands, 1, 1): of the degraded PAN, then of each band
    band_means: Tensor  # (bands, 1, 1): the winsorized mean magnitude
    pan_maximum: float  # the 99.9th percentile
    ms_maximum: float  # the highest 99.9th percentile of the sharpened bands

    def get_bands(self, *modes: BandResamplingMode) -> list[int]:
        return [band for band, mode in enumerate(self.modes) if mode in modes]


def _exclude_pixels(samples: AlignedSamples, mask: Tensor) -> AlignedSamples:
    """Invalidate the pixels in `mask`, unless fewer than `MIN_SAMPLE_COUNT` would remain."""
    valid = samples.valid & ~mask
    return samples._replace(valid=valid) if valid.sum() >= MIN_SAMPLE_COUNT else samples


def _exclude_unmatched(samples: AlignedSamples, estimator: ConfidenceEstimator) -> AlignedSamples:
    """Exclude unmatched pixels, and also flat ones such as calm water if they are the majority."""
    maps = estimator.compute_maps(*samples)
    samples, flat = _exclude_pixels(samples, maps.unmatched), maps.texture < FLAT_TEXTURE
    is_mostly_flat = 2 * (flat & samples.valid).sum() > samples.valid.sum()
    return _exclude_pixels(samples, flat) if is_mostly_flat else samples


def compute_scene_statistics(pair: Pair, registration: Registration) -> SceneStatistics:
    pair, geometry = apply_exclusion_mask(pair), registration.geometry
    pan_low, ms, valid = samples = read_aligned_samples(pair, geometry, registration.selection)
    estimator = fit_confidence_estimator(samples)
    matched = _exclude_unmatched(samples, estimator)
    modes = classify_bands(matched)
    has_edges = [mode in (SHARPENED, INTERPOLATED) for mode in modes]
    misaligned_bands = [
        b for b in find_misaligned_bands(*subsample_windows(matched)) if has_edges[b]
    ]
    magnitudes = ms.abs().minimum(compute_quantile(ms.abs(), valid, 0.99)) * valid

    is_sharpened = torch.tensor([mode is SHARPENED for mode in modes]).view(-1, 1, 1)
    if not is_sharpened.all():  # a constant band has no effect on the other bands' statistics
        ms = torch.where(is_sharpened, ms, compute_quantile(ms, valid, 0.5))
        estimator = fit_confidence_estimator(samples._replace(ms=ms))
    bands = [band for band, mode in enumerate(modes) if mode is SHARPENED] or [0]
    return SceneStatistics(
        samples=matched._replace(ms=ms),
        confidence_estimator=estimator,
        land_classifier=LandClassifier.from_bands(DownsampledBands.from_bands(ms[:, bands], valid)),
        classifier_bands=bands,
        modes=modes,
        misaligned_bands=misaligned_bands,
        glint_thresholds=compute_glint_thresholds(torch.cat([pan_low, samples.ms], 1), valid),
        band_means=magnitudes.sum((0, 2, 3)).view(-1, 1, 1) / valid.sum(),
        pan_maximum=float(compute_quantile(pan_low, valid, 0.999)),
        ms_maximum=float((compute_quantile(ms, valid, 0.999) * is_sharpened).max()),
    )
