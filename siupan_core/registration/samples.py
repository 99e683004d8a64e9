"""Registered windows of a scene's land, from which the scene statistics are computed."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..image.pair import Pair
from ..model.basis import SpectralBasis, estimate_basis
from ..sensor.geometry import SensorGeometry
from ..sensor.shift_field import NODE_SPACING, ShiftField
from .land_mask import SelectedWindows, select_land_windows, upsample_mask
from .local_shifts import IntensityModel, estimate_local_shifts
from .windows import PARTIAL_COVERAGE, WindowBatch, align_bands

MIN_SAMPLE_COUNT = 64  # MS pixels; with fewer, those that the PAN covers partially are used too


class AlignedSamples(NamedTuple):
    """Windows of the degraded PAN and the MS, registered to each other."""

    pan_low: Tensor
    ms: Tensor
    valid: Tensor


def read_land_windows(
    pair: Pair, geometry: SensorGeometry, selection: SelectedWindows | None = None
) -> tuple[WindowBatch, Tensor, IntensityModel]:
    """Return the windows with the most land, their land mask, and a model fitted to it."""
    boxes, classifier, ms = selection or select_land_windows(pair, geometry)
    windows = WindowBatch.from_pair(pair, geometry, boxes, ms=ms)
    land = classifier.compute_land_mask(*align_bands(windows, geometry))
    return windows, land, IntensityModel.from_windows(classifier, windows, geometry, land)


def read_aligned_samples(
    pair: Pair, geometry: SensorGeometry, selection: SelectedWindows | None = None
) -> AlignedSamples:
    """Read the samples. Their local shifts are re-estimated, so the output extent has no effect."""
    if geometry.field is not None:
        affine = geometry.field.affine
        geometry = replace(geometry, field=ShiftField(affine=affine) if affine.any() else None)
    windows, _, model = read_land_windows(pair, geometry, selection)
    if (local := estimate_local_shifts(windows, geometry, model)).is_significant():
        windows = windows.add_offsets(local.to_pixels(windows.ms))
    ms, ms_valid = align_bands(windows, geometry)
    pan_low, valid = windows.degrade_pan(geometry)
    # Exclude cloud that moved between the exposures, which would bias the PAN/MS covariance to 0.
    _, cloud_free = model.classifier.compute_masks(ms, ms_valid)
    valid = valid & ms_valid & (cloud_free | upsample_mask(local.matched, NODE_SPACING, valid))
    if valid.sum() < MIN_SAMPLE_COUNT:
        pan_low, valid = windows.degrade_pan(geometry, PARTIAL_COVERAGE)
    return AlignedSamples(pan_low, ms, valid)


def measure_scene_basis(pair: Pair, geometry: SensorGeometry) -> SpectralBasis:
    return estimate_basis(*read_aligned_samples(pair, geometry))
