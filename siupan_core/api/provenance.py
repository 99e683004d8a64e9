"""Metadata of a job on files: the provenance tags of its output and its shift in map units."""

import hashlib
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from .. import __version__
from ..model.weights import get_weights_path
from ..options import FuseOptions, OutputOptions, ShiftOptions
from ..raster.inputs import RasterScene
from ..raster.mapping import CoordinateMapping
from ..results import FusionResult, ShiftResult
from ..sensor.geometry import SensorGeometry

ResultT = TypeVar("ResultT", bound=ShiftResult)


def add_map_units(result: ResultT, scene: RasterScene) -> ResultT:
    """Return `result` with its shift in map units and meters, if `scene` is georeferenced."""
    shift, pixel = scene.to_map_shift(result.dx, result.dy), scene.to_map_shift(1, 0)
    if shift is None or pixel is None:
        return result
    uncertainty = result.uncertainty and result.uncertainty * math.hypot(*pixel)
    pixel_meters = scene.grid.get_pixel_size_meters()
    return replace(
        result,
        map_dx=shift[0],
        map_dy=shift[1],
        map_uncertainty=uncertainty,
        shift_meters=pixel_meters and pixel_meters * math.hypot(result.dx, result.dy),
    )


def add_terrain_status(
    result: FusionResult, scene: RasterScene, options: OutputOptions
) -> FusionResult:
    """Return `result` with `terrain_corrected` set, and with a verdict that says if it is not."""
    if not scene.grid.rpcs:
        return result
    if options.dem is not None or options.height is not None:
        return replace(result, terrain_corrected=options.dem is not None)
    note = "It is not terrain-corrected, so relief displaces it on the map; specify a DEM."
    return replace(result, terrain_corrected=False, verdict=f"{result.verdict} {note}")


def build_terrain_tags(mapping: CoordinateMapping | None) -> dict[str, str]:
    """Return the tag that records the heights, without the DEM's directory or a URL's query."""
    if not (terrain := mapping and mapping.terrain):
        return {}
    return {"SIUPAN_TERRAIN": f"{Path(terrain.name).name} above {terrain.datum}"}


def build_provenance_tags(geometry: SensorGeometry, options: ShiftOptions) -> dict[str, str]:
    """Return the tags that record the version, the weights, the shift and any fusion method."""
    weights = get_weights_path(options)
    digest = hashlib.sha256(weights.read_bytes()).hexdigest() if weights.is_file() else ""
    tags = {
        "SIUPAN_VERSION": __version__,
        "SIUPAN_WEIGHTS": f"{weights.name} sha256:{digest[:16]}",
        "SIUPAN_SHIFT": "{:.4f} {:.4f}".format(*geometry.mean_shift),
        "SIUPAN_SHIFT_PER_BAND": str(geometry.band_shifts is not None),
        "SIUPAN_SHIFT_LOCAL": str(geometry.field is not None),
    }
    if isinstance(options, FuseOptions):
        sampler = "" if options.method == "gsa" else f" steps={options.steps} seed={options.seed}"
        tags["SIUPAN_METHOD"] = options.method + sampler
    return tags


def build_result_tags(result: FusionResult) -> dict[str, str]:
    """Return the tags that record the consistency check and any alignment of a fusion."""
    return {
        **({"SIUPAN_ALIGNMENT": result.alignment.summary} if result.alignment else {}),
        "SIUPAN_BAND_CHANGES": json.dumps([asdict(change) for change in result.bands]),
        "SIUPAN_TRUSTED": str(result.trusted),
        "SIUPAN_VERDICT": result.verdict,
    }
