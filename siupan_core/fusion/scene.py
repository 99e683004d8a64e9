"""Fuse a scene tile by tile into one stack of bands, which may come from several MS grids."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import SiupanWarning, require
from ..image.box import Box
from ..image.copying import BandSource, BandStack, StoredBand, copy_stored_bands
from ..image.masks import cast_values, expand_mask
from ..image.pair import BandKind, Mask, Placement
from ..options import FuseOptions
from ..registration.register import build_shift_result
from ..results import BandChange, FusionResult, QualityFlag, ShiftResult
from ..runtime.devices import set_tf32_mode
from ..runtime.progress import Progress, scale_progress
from ..runtime.resources import get_worker_count
from ..runtime.thread_pool import limit_torch_threads, map_tiles
from ..sensor.geometry import SensorGeometry
from .consistency import PixelCounts
from .multiband import add_guides
from .plan import FusionPlan, plan_fusion
from .scheduler import TileScheduler
from .sink import TileSink
from .tile import OutputTile, TileReport, compute_tile
from .verdict import build_verdict, compute_band_change

ZERO_SHIFT = ShiftResult(
    dx=0.0, dy=0.0, uncertainty=None, confident=True, correlation=1.0, mtf_gain=(1.0, 1.0),
    band_shifts=(), local_range=0.0,
)  # fmt: skip

# Whether a tile has valid pixels, and the report of each pair that has any, by pair index.
TileResult = tuple[bool, dict[int, TileReport]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StackPlan:
    """A fusion plan for each MS grid that has an output band, and the order of the bands."""

    plans: Mapping[int, FusionPlan]  # by pair index, finest grid first
    band_sources: Sequence[BandSource]
    bands: Sequence[int]  # to write, as indices into `band_sources`
    options: FuseOptions
    box: Box
    # By position in `bands`: the bands that are copied, and the fused ones with their own mask.
    stored_bands: Mapping[int, StoredBand] = field(default_factory=dict)

    @property
    def geometry(self) -> SensorGeometry:
        """The geometry of the finest grid that is fused."""
        geometries = (plan.geometry for plan in self.plans.values())
        return next(geometries, SensorGeometry(Placement(1, 1)))

    def to(self, device: torch.device) -> "StackPlan":
        return replace(self, plans={i: replace(p, device=device) for i, p in self.plans.items()})


def plan_stack(
    inputs: BandStack,
    bands: Sequence[int],
    options: FuseOptions,
    box: Box,
    progress: Progress,
    zero_levels: Sequence[float] = (),
) -> StackPlan:
    """Plan the fusion of `bands` over `box`. `options.registration` applies to the finest grid."""
    sources, plans = inputs.band_sources, {}
    indices = sorted({index for band in bands if (index := sources[band].pair_index) is not None})
    for step, index in enumerate(indices):
        pair, registration = inputs.pairs[index], None if index else options.registration
        pair_options = replace(options, bands=None, registration=registration)
        pair_progress = scale_progress(progress, step / len(indices), (step + 1) / len(indices))
        selected = (sources[band] for band in bands if sources[band].pair_index == index)
        fused = [source.band_index for source in selected if source.band_index is not None]
        numbers = [sources.index((index, band)) + 1 for band in range(pair.ms.band_count)]
        plan = replace(
            plan_fusion(pair, pair_options, box, pair_progress),
            bands=fused or [0],  # the verdict on copied bands needs a fused one
            band_numbers=numbers,
            zero_levels=[zero_levels[number - 1] for number in numbers] if zero_levels else (),
        )
        plans[index] = add_guides(plan, inputs.guides)
    stored_bands = {
        position: inputs.stored_bands[band]
        for position, band in enumerate(bands)
        if sources[band].pair_index is None
        or inputs.stored_bands[band].kind is not BandKind.SPECTRAL
    }
    return StackPlan(plans, sources, bands, options, box, stored_bands)


def _compute_stack_tile(
    box: Box, stack: StackPlan, sink: TileSink
) -> tuple[OutputTile, dict[int, TileReport]]:
    """Merge the pairs' tiles and the copied bands in `sink.dtype`, with one mask per band."""
    if len(stack.plans) == 1 and not stack.stored_bands:
        ((only_index, plan),) = stack.plans.items()
        tile, report = compute_tile(box, plan, sink)
        return tile, {only_index: report} if report else {}
    if not sink.includes_tile(box):
        return OutputTile(), {}
    sources, reports = [stack.band_sources[band] for band in stack.bands], {}
    shape = len(sources), *box.shape
    values, valid = np.zeros(shape, sink.dtype), np.zeros(shape, bool)
    variance_sum, flags = np.zeros(box.shape, np.float32), np.zeros(box.shape, np.int32)
    spectral = [i for i, source in enumerate(sources) if source.band_index is not None]
    for index, plan in stack.plans.items():
        tile, report = compute_tile(box, plan, sink)
        if report is None or tile.values is None:
            continue
        reports[index] = report
        positions = [i for i in spectral if sources[i].pair_index == index]
        values[positions] = cast_values(tile.values, sink.dtype)
        valid[positions] = expand_mask(tile.valid, box.shape)
        if tile.quality is not None:
            variance_sum += len(positions) * np.nan_to_num(tile.quality[0]) ** 2
            flags |= tile.quality[1].astype(np.int32)
    for pair_index in {sources[position].pair_index for position in stack.stored_bands}:
        bands = {i: b for i, b in stack.stored_bands.items() if sources[i].pair_index == pair_index}
        to_pan = np.asarray if pair_index is None else stack.plans[pair_index].geometry.to_nominal
        copy_stored_bands(bands, box, to_pan, values, valid)
    quality = None
    if sink.write_quality:
        counts = valid[spectral].sum(0)
        flags |= QualityFlag.MASKED.value * (counts < len(spectral))
        error = np.sqrt(variance_sum / np.where(counts > 0, counts, np.nan))
        quality = np.stack([error, flags], dtype=np.float32)
    tile = OutputTile(values if valid.any() else None, None if valid.all() else valid, quality)
    return tile, reports


def _fuse_tile(box: Box, stack: StackPlan, sink: TileSink) -> TileResult:
    """Compute `box` and then write it, so that a retry after an error writes nothing twice."""
    tile, reports = _compute_stack_tile(box, stack, sink)
    if sink.write_quality and tile.quality is not None:
        sink.write_quality(box, tile.quality)
    if tile.values is not None:
        sink.write(box, tile.values, tile.valid)
    return tile.values is not None, reports


def _build_pair_result(
    stack: StackPlan, index: int, sink: TileSink, reports: list[TileReport]
) -> FusionResult:
    """Sum the tile reports of pair `index`, and warn about clipping and failed checks."""
    plan = stack.plans[index]
    require(
        bool(reports),
        f"'{plan.pair.pan.name}' and '{plan.pair.ms.name}' have no valid pixels in common "
        "within the extent; choose an extent that both cover.",
    )
    sums, counts, pixel_count, clipped_count = (
        np.sum(column, 0).tolist() for column in zip(*reports, strict=True)
    )
    counts = PixelCounts(*counts)
    logger.debug("Fused %d PAN pixels; MS pixels: %s", pixel_count, counts)
    if clipped_count:
        (low, high), fraction = sink.output_range, clipped_count / (pixel_count * len(plan.bands))
        message = (
            f"The output type {sink.dtype} holds only {low:.0f} to {high:.0f}, so "
            f"{clipped_count:,} values ({fraction:.1%}) were clipped; choose a wider type."
        )
        warnings.warn(message, SiupanWarning, stacklevel=2)
    changes = tuple(compute_band_change(sums, plan, band) for band in plan.bands)
    copied = (band for band in stack.bands if stack.band_sources[band] == (index, None))
    changes += tuple(BandChange(band + 1, None, None, "nearest") for band in copied)
    trusted, verdict = build_verdict(plan, changes, counts)
    return FusionResult(
        **vars(build_shift_result(plan.local_registration, plan.pair.ms.band_count)),
        method=plan.options.method,
        steps=plan.options.steps if plan.uses_network else None,
        device=str(plan.device),
        bands=changes,
        trusted=trusted,
        unmatched=counts.unmatched_fraction,
        verdict=verdict,
    )


def get_band_shift(result: ShiftResult, band_index: int | None) -> tuple[float, float] | None:
    """Return the shift of a band of the pair's MS, or that of the whole MS for a copied band."""
    return (result.dx, result.dy) if band_index is None else result.band_shifts[band_index]


def _merge_results(stack: StackPlan, results: Mapping[int, FusionResult]) -> FusionResult:
    """Return the finest grid's result, with every band's change and the worst of each check."""
    unchanged = FusionResult(
        **vars(ZERO_SHIFT), method=stack.options.method, steps=None, device="cpu", bands=(),
        trusted=True, verdict="These bands have the full resolution and are unchanged.",
    )  # fmt: skip
    pair_results = list(results.values()) or [unchanged]
    verdict = pair_results[0].verdict
    if any(result.verdict != verdict for result in pair_results):
        verdict = " ".join(
            f"Bands {', '.join(str(change.band) for change in result.bands)}: {result.verdict}"
            for result in sorted(pair_results, key=lambda result: result.trusted)
        )
    changes = {change.band: change for result in pair_results for change in result.bands}
    numbers = [band + 1 for band in stack.bands]
    return replace(
        pair_results[0],
        band_shifts=tuple(
            (0.0, 0.0) if i is None else get_band_shift(results[i], band) if i in results else None
            for i, band in stack.band_sources
        ),
        bands=tuple(changes.get(n, BandChange(n, 0.0, 0.0, "unchanged")) for n in numbers),
        trusted=all(result.trusted for result in pair_results),
        unmatched=max(result.unmatched for result in pair_results),
        verdict=verdict,
    )


def fuse_stack(stack: StackPlan, sink: TileSink, progress: Progress) -> FusionResult:
    """Write every tile of `stack.box` to `sink`, and return the checks of the result."""
    finest, message = next(iter(stack.plans.values()), None), "Fusing" if stack.plans else "Copying"
    scheduler = TileScheduler(stack.box, len(stack.band_sources), stack.options, finest)
    tiles: list[TileResult] = []

    def fuse_tile(box: Box) -> list[TileResult]:
        return scheduler.run_tile(
            box, lambda part, device: _fuse_tile(part, stack.to(device), sink)
        )

    with set_tf32_mode(stack.options.precision == "tf32"):
        map_tiles(
            fuse_tile, scheduler.tile_plan, tiles.extend, lambda done: progress(done, message)
        )
    stack = stack.to(scheduler.device)
    require(
        bool(stack.plans) or any(has_data for has_data, _ in tiles),
        "The high-resolution image has no valid pixels within the extent; choose another extent.",
    )
    results = {
        i: _build_pair_result(stack, i, sink, [reports[i] for _, reports in tiles if i in reports])
        for i in stack.plans
    }
    return _merge_results(stack, results)


def fuse_in_memory(
    stack: StackPlan | FusionPlan, progress: Progress, dtype: type[np.floating[Any]] = np.float32
) -> tuple[NDArray[Any], FusionResult]:
    """Return the fused bands over `stack.box`, with NaN for nodata, and the result."""
    if isinstance(stack, FusionPlan):
        sources = [BandSource(0, band) for band in range(stack.pair.ms.band_count)]
        stack = StackPlan({0: stack}, sources, stack.bands, stack.options, stack.box)
    fused = np.empty((len(stack.bands), *stack.box.shape), dtype)
    with limit_torch_threads(get_worker_count(stack.options.threads)):  # page faults, in parallel
        torch.from_numpy(fused).fill_(torch.nan)

    def write_tile(box: Box, values: NDArray[Any], valid: Mask | None) -> None:
        destination = fused[:, *box.relative_to(stack.box).slices]
        np.copyto(destination, values, where=True if valid is None else valid)

    return fused, fuse_stack(stack, TileSink(write_tile, fused.dtype), progress)
