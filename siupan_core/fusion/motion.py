"""Apply the motion head to a tile, and to the samples that give the scene's statistics."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..model.basis import SpectralBasis, estimate_basis
from ..model.motion import (
    BACKGROUND_SIGMA,
    COLOR_RADIUS,
    MOTION_STRIDE,
    Motion,
    MotionHead,
    compensate_motion,
)
from ..registration.samples import AlignedSamples
from ..runtime.devices import get_module_on_device
from ..sensor.kernels import GAUSSIAN_RADIUS_SIGMAS
from ..sensor.resampler import iterate_patches
from .confidence import ConfidenceEstimator
from .methods import Tile
from .outliers import find_dense_mismatch


def _detect_motion(
    head: MotionHead, pan_low: Tensor, residual: Tensor, basis: SpectralBasis, box: Box
) -> Motion:
    """Run `head` with its strides fixed to the scene's MS grid, on which the images cover `box`."""
    padded = box.align_to_grid(MOTION_STRIDE)
    inner = box.relative_to(padded)
    padding = inner.left, padded.right - box.right, inner.top, padded.bottom - box.bottom
    pan_low, residual = (F.pad(image, padding, mode="replicate") for image in (pan_low, residual))
    return Motion.from_logits(head(pan_low, residual, basis)[..., *inner.slices])


def correct_sample_motion(samples: AlignedSamples, head: MotionHead) -> AlignedSamples:
    """Return `samples` without motion, which would lower the injection gains."""
    basis, (pan_low, ms, valid) = estimate_basis(*samples), samples
    pan_low = basis.normalize_pan(pan_low) * valid
    residual, box = basis.compute_residual(ms, pan_low) * valid, Box(0, 0, *valid.shape[2:])
    motion = _detect_motion(head, pan_low, residual, basis, box)
    return samples._replace(ms=ms + compensate_motion(pan_low, residual, basis, motion)[0])


def correct_tile_motion(tile: Tile, head: MotionHead, estimator: ConfidenceEstimator) -> Tile:
    """Move the objects in the tile's MS, in place, to where the PAN shows them."""
    _, pan_low, residual, ms, _, basis = tile.inputs
    full_box, head = Box(0, 0, *ms.shape[2:]), get_module_on_device(head, ms.device)
    scene_box = full_box.relative_to(tile.host.ms_bounds.add_margin(tile.host.geometry.margin))
    motion = _detect_motion(head, pan_low, residual, basis, scene_box)
    if (mismatch := find_dense_mismatch(motion.gate, tile, estimator)) is not None:
        motion = motion._replace(gate=motion.gate.minimum(1 - mismatch))
    radius = COLOR_RADIUS + math.ceil(GAUSSIAN_RADIUS_SIGMAS * BACKGROUND_SIGMA)
    gate, changes = torch.zeros_like(motion.gate), []
    for patch in iterate_patches(motion.gate > 0):  # traffic is sparse
        context = tile.expand_ms_box(patch, radius)
        pan_crop, residual_crop, *weights = (
            image[..., *context.slices] for image in (pan_low, residual, *motion)
        )
        change, weight = compensate_motion(pan_crop, residual_crop, basis, Motion(*weights))
        inner = ..., *patch.relative_to(context).slices
        gate[..., *patch.slices] = weight[inner]
        changes.append((patch, change[inner]))
    for patch, change in changes:  # after the loop, because the contexts overlap
        residual[..., *patch.slices].add_(change)
        ms[..., *patch.slices].add_(change)
    return tile._replace(motion_gate=gate)
