"""The per-scene state of a fusion: registration, statistics, spectral basis and method."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from ..errors import require
from ..image.bands import select_bands
from ..image.box import Box
from ..image.pair import Image, Pair
from ..image.stretch import sample_pixels
from ..image.wrappers import apply_exclusion_mask
from ..model.basis import SpectralBasis, estimate_basis
from ..model.motion import MotionHead
from ..model.weights import load_model
from ..options import FuseOptions
from ..registration.global_shift import Registration
from ..registration.register import add_local_shifts, resolve_registration
from ..registration.samples import AlignedSamples
from ..runtime.devices import select_device
from ..runtime.progress import Progress, scale_progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import run_in_background
from ..sensor.geometry import SensorGeometry
from .methods import DiffusionMethod, FusionMethod, GramSchmidtMethod
from .motion import correct_sample_motion
from .sink import DtypeRange, has_clipping_bias
from .statistics import SceneStatistics, compute_scene_statistics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FusionPlan:
    """Everything needed to fuse any tile in `box`."""

    pair: Pair
    options: FuseOptions
    box: Box  # the PAN pixels to fuse
    bands: list[int]  # zero-based indices of the MS bands to write
    band_numbers: Sequence[int]  # the one-based number of each MS band in results and warnings
    device: torch.device  # of the tiles; the plan's own tensors are on the CPU
    registration: Registration  # independent of `box`
    local_registration: Registration  # `registration` plus the local shifts over `box`
    statistics: SceneStatistics
    basis: SpectralBasis
    method: FusionMethod
    motion_head: MotionHead | None
    has_clipping_bias: Callable[[DtypeRange], bool]
    guides: Image | None = None  # the bands whose mean is the PAN, if there are several
    zero_levels: Sequence[float] = ()  # each MS band's value at a reflectance of 0, for that output

    @property
    def geometry(self) -> SensorGeometry:
        return self.local_registration.geometry

    @property
    def uses_network(self) -> bool:
        return self.options.method != "gsa"

    @property
    def sharpens_pictures(self) -> bool:
        """Whether pictures need `match_pan_detail`. GSA and guides inject all of their detail."""
        return self.uses_network and self.guides is None


def _create_method(
    options: FuseOptions, samples: AlignedSamples, basis: SpectralBasis
) -> FusionMethod:
    if options.method == "gsa":
        return GramSchmidtMethod(samples, basis)
    network = load_model(options).fusion
    if options.precision == "float16":
        network = copy.copy(network)  # other jobs share the cached model
        network.precision = torch.float16
    return DiffusionMethod(network, options.steps, options.seed)


def _get_motion_head(options: FuseOptions) -> MotionHead | None:
    return None if options.method == "gsa" else load_model(options).motion


def plan_fusion(pair: Pair, options: FuseOptions, box: Box, progress: Progress) -> FusionPlan:
    """Register `pair`, compute its statistics and spectral basis, and return the plan for `box`."""
    workers = get_worker_count(options.threads)
    with run_in_background(partial(select_device, options.device), workers) as device:
        plan = _plan_on_cpu(pair, options, box, progress)  # while a GPU starts
    return replace(plan, device=device.result())


def _plan_on_cpu(pair: Pair, options: FuseOptions, box: Box, progress: Progress) -> FusionPlan:
    bands = select_bands(options.bands, [""] * pair.ms.band_count, pair.ms.name)
    workers = get_worker_count(options.threads)
    progress(0, "Measuring the shift")
    masked_pair = apply_exclusion_mask(pair)
    registration = resolve_registration(masked_pair, options)
    require(
        registration.confident or options.shift is not None or not pair.footprint_assumed,
        f"Neither georeferencing nor content shows that '{pair.pan.name}' and '{pair.ms.name}' "
        "cover the same ground; if they do, set shift=(0, 0) (--no-shift).",
    )
    logger.debug("Registered with shift %s", registration.geometry.shift)
    motion_head = _get_motion_head(options)

    def analyze_scene() -> tuple[SceneStatistics, SpectralBasis]:
        statistics = compute_scene_statistics(pair, registration)
        if motion_head is not None:
            samples = correct_sample_motion(statistics.samples, motion_head)
            statistics = statistics._replace(samples=samples)
        return statistics, estimate_basis(*statistics.samples)

    with run_in_background(analyze_scene, workers) as future:
        progress = scale_progress(progress, 0.3, 1)
        progress(0, "Measuring the shift")
        local_registration = add_local_shifts(masked_pair, registration, box, workers, progress)
        statistics, basis = future.result()
    samples, pixels = statistics.samples, sample_pixels(pair.ms)
    logger.debug("Planned %s with band modes %s", options.method, statistics.modes)
    return FusionPlan(
        pair=pair,
        options=options,
        box=box,
        bands=bands,
        band_numbers=range(1, pair.ms.band_count + 1),
        device=torch.device("cpu"),
        registration=registration,
        local_registration=local_registration,
        statistics=statistics,
        basis=basis,
        method=_create_method(options, samples, basis),
        motion_head=motion_head,
        has_clipping_bias=cache(partial(has_clipping_bias, pixels=pixels, basis=basis)),
    )


def update_plan(plan: FusionPlan, options: FuseOptions, box: Box, progress: Progress) -> FusionPlan:
    """Return a plan for another method, bands or box that reuses the scene-wide measurements."""
    pair, workers = apply_exclusion_mask(plan.pair), get_worker_count(options.threads)
    return replace(
        plan,
        options=options,
        box=box,
        bands=select_bands(options.bands, [""] * pair.ms.band_count, pair.ms.name),
        local_registration=add_local_shifts(pair, plan.registration, box, workers, progress),
        method=_create_method(options, plan.statistics.samples, plan.basis),
        motion_head=_get_motion_head(options),
    )
