"""The output files: fused image, quality layer, aligned MS and shift vectors."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..image.box import Box
from ..image.copying import StoredBand
from ..image.masks import cast_values
from ..image.pair import Mask, Placement
from ..image.tiling import TIFF_BLOCK_SIZE
from ..results import QualityFlag
from ..runtime.files import StrPath, write_text
from .class_codes import protect_class_codes
from .geotiff import GeoTiffProfile, create_geotiff
from .inputs import RasterPair
from .metadata import Band
from .output_plan import FLOAT32, Floats, OutputPlan
from .resampled_output import WriteTile, resample_tiles
from .writer import GeoTiffWriter

FLAG_TAGS = {  # from the CF conventions
    "flag_meanings": " ".join(str(flag.name).lower() for flag in QualityFlag),
    "flag_masks": " ".join(str(flag.value) for flag in QualityFlag),
}
QUALITY_BANDS = (
    Band("expected error", tags={"long_name": "RMS error as a share of the bands' means"}),
    Band("flags", tags=FLAG_TAGS),
)
QUALITY_PROFILE = GeoTiffProfile(FLOAT32, QUALITY_BANDS, {"COMPRESS": "DEFLATE", "ZLEVEL": "1"})
MISSING_QUALITY = np.array([np.nan, QualityFlag.MASKED], np.float32)[:, None, None]
UNKNOWN_CRS = 'LOCAL_CS["Unknown",UNIT["unknown",1]]'  # GeoJSON without a CRS is read as WGS 84


class FusedWriter(NamedTuple):
    write: WriteTile  # takes boxes in PAN pixels and values in MS units
    add_tags: Callable[[Mapping[str, str]], None]


@contextmanager
def create_fused_output(
    path: StrPath,
    plan: OutputPlan,
    *,
    tags: Mapping[str, str] | None = None,
    threads: int = 1,
    check_canceled: Callable[[], None] = lambda: None,
) -> Iterator[FusedWriter]:
    """Yield the writer of `plan`, which resamples to the output grid; see `create_geotiff`."""
    resampling, tags = plan.resampling, {**plan.tags, **(tags or {})}
    grid, box = (
        (resampling.mapping.grid, resampling.box) if resampling else (plan.scene.grid, plan.box)
    )
    grid = grid.derive_grid(Placement(1, 1, box.left, box.top), box.shape)
    profile = plan.profile._replace(
        threads=threads,
        sparse=plan.cutline is not None,
        unordered=resampling is not None and resampling.mapping.warp.tile_size < TIFF_BLOCK_SIZE,
    )
    with create_geotiff(path, plan.scene, grid, box, profile, tags, check_canceled) as writer:
        if plan.cutline:
            writer.get_cutline_mask = plan.cutline.rasterize_mask
        if resampling is None:
            writer.convert = lambda tile, values: plan.encode(plan.convert(values))
            yield FusedWriter(writer.write, writer.add_tags)
            return
        writer.convert = lambda tile, values: plan.encode(values)
        is_quality = profile.bands is QUALITY_BANDS

        def write_output(tile: Box, values: NDArray[Any], valid: Mask | None = None) -> None:
            if is_quality and valid is not None:
                values, valid = np.where(valid, values, MISSING_QUALITY), None
            if values.dtype == np.float64:  # the class codes of a wide type
                values = cast_values(values, profile.dtype)
            if valid is None or valid.any():
                writer.write(tile, values, valid)

        nearest = [i for i, band in enumerate(profile.bands) if is_quality or band.is_categorical]
        arguments = write_output, len(profile.bands), nearest, threads, check_canceled
        with resample_tiles(path, resampling, *arguments) as write_source:

            def write_tile(tile: Box, values: NDArray[Any], valid: Mask | None = None) -> None:
                write_source(tile, plan.convert(values), valid)

            yield FusedWriter(write_tile, writer.add_tags)


@contextmanager
def create_quality_output(
    path: StrPath | None,
    plan: OutputPlan,
    threads: int = 1,
    check_canceled: Callable[[], None] = lambda: None,
) -> Iterator[Callable[[Box, Floats], None] | None]:
    """Yield a function that writes tiles of the quality layer, or None if `path` is None."""
    if path is None:
        yield None
        return
    plan = replace(
        plan,
        profile=QUALITY_PROFILE,
        tags={},
        convert=OutputPlan.convert,
        encode=_round_to_bfloat16,
    )
    with create_fused_output(path, plan, threads=threads, check_canceled=check_canceled) as writer:
        yield writer.write


def _round_to_bfloat16(values: Floats) -> Floats:
    """Keep eight significant bits. The others are noise, which does not compress."""
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def create_ms_output(
    path: StrPath,
    pair: RasterPair,
    stored_bands: Sequence[StoredBand] = (),
    *,
    tags: Mapping[str, str] | None = None,
) -> AbstractContextManager[GeoTiffWriter]:
    """Create a file with the grid of `pair.ms` and `pair.band_info`, written in MS pixels."""
    grid = pair.grid.derive_grid(pair.placement, pair.ms.box.shape)
    profile = GeoTiffProfile(pair.dtype, pair.band_info, {})
    profile = protect_class_codes(profile, stored_bands, pair.grid.box, pair.dtype)
    return create_geotiff(path, pair, grid, pair.ms.box, profile, tags or {})


def write_shift_vectors(
    path: StrPath, pair: RasterPair, points: ArrayLike, shifts: ArrayLike
) -> None:
    """Write GeoJSON lines from `points - shifts` to `points`; both are (n, 2) in PAN pixels.

    The lines stay in the PAN's CRS, because a datum shift to WGS 84 and back can exceed them.
    """
    ends, deltas = (np.asarray(array, np.float64).reshape(-1, 2) for array in (points, shifts))
    vertices = np.stack([ends - deltas, ends], axis=1).reshape(-1, 2)
    lines = (pair.grid.to_map(vertices) if len(vertices) else vertices).reshape(-1, 2, 2)
    features = [
        {
            "type": "Feature",
            "properties": {"dx": dx, "dy": dy, "length": float(np.hypot(dx, dy))},
            "geometry": {"type": "LineString", "coordinates": line},
        }
        for (dx, dy), line in zip(deltas.tolist(), lines.tolist(), strict=True)
    ]
    crs_name = UNKNOWN_CRS
    if crs := pair.grid.map_crs:
        authority = crs.to_authority(confidence_threshold=100)
        crs_name = "urn:ogc:def:crs:{}::{}".format(*authority) if authority else crs.to_wkt()
    crs_member = {"type": "name", "properties": {"name": crs_name}}
    collection = {"type": "FeatureCollection", "crs": crs_member, "features": features}
    write_text(path, json.dumps(collection), pair.files)
