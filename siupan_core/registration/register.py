"""The package's entry points: resolving a job's registration, and deriving outputs from it."""

import cmath
import math
import warnings
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import MismatchError, SiupanWarning
from ..image.box import Box
from ..image.pair import Mask, Pair, Placement
from ..image.tensors import read_padded
from ..image.wrappers import apply_exclusion_mask
from ..model.conditioning import MS_FILL_SIGMAS
from ..model.weights import load_model
from ..options import PairOptions
from ..results import ShiftResult
from ..runtime.devices import check_device
from ..runtime.progress import Progress, scale_progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import limit_torch_threads
from ..sensor.filters import fill_holes
from ..sensor.geometry import SensorGeometry, compute_halo
from ..sensor.kernels import POLYNOMIAL_TAPS, sigma_to_mtf_gain
from ..sensor.shift_field import ShiftField
from .global_shift import Registration, estimate_registration
from .land_mask import select_land_windows
from .local_shifts import ChunkCache, estimate_shift_field
from .serialization import load_registration
from .tie_points import get_search_radii
from .windows import find_overlap

MAX_USER_SHIFT_ERROR_MS_PIXELS = 1.5  # from the estimate; more visibly displaces the colors
MAX_NETWORK_RADIUS = 160  # PAN pixels: the largest receptive radius, and the alignment of a tile
MAX_VECTORS_PER_AXIS = 24


def resolve_registration(pair: Pair, options: PairOptions) -> Registration:
    """Load or estimate the global registration. `options.shift` overrides all but the blur."""
    check_device(options.device)
    initial = SensorGeometry(pair.placement, options.shift or (0.0, 0.0))
    with limit_torch_threads(1):
        if options.registration is not None:
            registration = load_registration(options.registration, pair)
            registration = replace(registration, selection=select_land_windows(pair, initial))
        else:
            registration = estimate_registration(pair, load_model(options).tem, initial.shift)
    geometry, names = registration.geometry, f"'{pair.pan.name}' and '{pair.ms.name}'"
    if registration.mismatched and options.shift is None:
        radius = get_search_radii(find_overlap(pair, geometry))[-1] * pair.placement.ratio
        raise MismatchError(
            f"{names} both have texture but match nowhere, so they show different places or dates, "
            f"are offset by over {radius:.0f} PAN pixels, or differ by over 3 degrees in rotation "
            "or 3% in scale; correct the files or their georeferencing, or specify a shift."
        )
    if not registration.confident:
        problem = (
            f"match nowhere, including at shift={options.shift}"
            if registration.mismatched
            else "have too little texture in common to measure a shift, so none was estimated"
        )
        message = f"{names} {problem}; check that they cover the same area."
        warnings.warn(message, SiupanWarning, stacklevel=2)
    if options.shift is None:
        return registration
    dx, dy = options.shift
    error = math.dist(geometry.shift, (dx, dy)) / pair.placement.ratio
    return replace(
        registration,
        geometry=SensorGeometry(geometry.placement, (dx, dy), geometry.blur),
        uncertainty=None,
        overridden_shift=geometry.shift if error > MAX_USER_SHIFT_ERROR_MS_PIXELS else None,
        intensity_model=None,
    )


def add_local_shifts(
    pair: Pair,
    registration: Registration,
    pan_box: Box,
    worker_count: int,
    progress: Progress,
    cache: ChunkCache | None = None,
) -> Registration:
    """Estimate the local shifts over `pan_box` and its halo, unless `registration` is final."""
    if (model := registration.intensity_model) is None:
        return registration
    box = pan_box.add_margin(compute_halo(registration.geometry, MAX_NETWORK_RADIUS))
    cache = {} if cache is None else cache
    geometry = estimate_shift_field(
        pair, registration.geometry, model, box, worker_count, progress, cache
    )
    return replace(registration, geometry=geometry, intensity_model=None)


def register_scene(pair: Pair, options: PairOptions, progress: Progress) -> Registration:
    """Return the registration with local shifts for the whole scene, ignoring excluded pixels."""
    pair, worker_count = apply_exclusion_mask(pair), get_worker_count(options.threads)
    progress(0, "Measuring the shift")
    registration, progress = resolve_registration(pair, options), scale_progress(progress, 0.1, 1)
    return add_local_shifts(pair, registration, pair.pan.box, worker_count, progress)


def to_similarity(slopes: torch.Tensor) -> complex:
    """Return the rotation and scale of a shift field with these 2 x 2 `slopes`, as one factor."""
    (xx, xy), (yx, yy) = slopes.tolist()
    return complex(1 + (xx + yy) / 2, (yx - xy) / 2)


def build_shift_result(registration: Registration, band_count: int) -> ShiftResult:
    """Return the public result. `local_range` covers only the extent that has been measured."""
    geometry = registration.geometry
    (dx, dy), field = geometry.mean_shift, geometry.field or ShiftField()
    shifts = field.node_shifts.flatten(0, 1)
    similarity = to_similarity(field.affine[:, :2] / torch.tensor(geometry.ratio))
    offsets = np.array(geometry.band_shifts or [(0.0, 0.0)] * band_count)
    return ShiftResult(
        dx=dx,
        dy=dy,
        uncertainty=registration.uncertainty,
        confident=registration.confident,
        correlation=registration.correlation,
        mtf_gain=(sigma_to_mtf_gain(geometry.blur[0]), sigma_to_mtf_gain(geometry.blur[1])),
        band_shifts=tuple((dx + x, dy + y) for x, y in (offsets - offsets.mean(0)).tolist()),
        local_range=float((shifts.amax(0) - shifts.amin(0)).norm()),
        rotation=math.degrees(cmath.phase(similarity)),
        scale=abs(similarity),
    )


def read_aligned_tile(
    pair: Pair, geometry: SensorGeometry, box: Box
) -> tuple[NDArray[np.float32], Mask | None]:
    """Return `box` of the MS with all shifts corrected, on the MS's own grid."""
    # With the subpixel part of the shift moved into `band_shifts`, the regular grid is the MS's.
    ratio, shift = np.array(geometry.ratio), np.array(geometry.shift)
    grid_shift, placement = (shift / ratio).round() * ratio, Placement(*geometry.ratio)
    offsets = np.add(geometry.band_shifts or [(0, 0)], shift - grid_shift).tolist()
    local = SensorGeometry(placement, tuple(grid_shift), band_shifts=offsets, field=geometry.field)
    local = local.crop_to_box(SensorGeometry(placement).to_pan_box(box))
    dx, dy = map(round, local.shift / ratio)
    margin = POLYNOMIAL_TAPS + math.ceil(local.max_offset / min(local.ratio))
    source = box.relative_to(Box(dy, dx, dy, dx)).add_margin(margin)
    window = replace(local.get_batch_geometry([local.to_pan_box(source)], [source]), margin=margin)
    ms, valid = read_padded(pair.ms, source)
    if valid is None:
        return window.resample_to_grid(ms)[0].numpy(), None
    mean = (ms * valid).sum((2, 3), keepdim=True) / valid.sum().clamp_min(1)
    aligned = window.resample_to_grid(fill_holes(ms - mean, valid, MS_FILL_SIGMAS)) + mean
    return aligned[0].numpy(), window.resample_mask(valid)[0, 0].numpy()


def sample_shift_vectors(
    pair: Pair, geometry: SensorGeometry
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return a grid of points on the overlap and the total shift at each: (n, 2), in PAN pixels."""
    region = find_overlap(pair, geometry)
    step = max(math.ceil(max(region.shape) / MAX_VECTORS_PER_AXIS), 2)
    x, y = (
        torch.arange(start + min(step, stop - start) // 2, stop, step).double() + 0.5
        for start, stop in ((region.left, region.right), (region.top, region.bottom))
    )
    points = torch.cartesian_prod(y, x).flip(1)
    local = (geometry.field or ShiftField()).sample_points(points).numpy()
    return points.numpy() * geometry.ratio + geometry.corner + local, local + geometry.shift
