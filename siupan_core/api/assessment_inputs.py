"""Open a pair with fused images from any tool, and match their bands to those of the MS."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..assessment.images import BandSubsetImage, OffsetImage
from ..assessment.report import ReportContext
from ..errors import SiupanError, require
from ..image.bands import select_bands
from ..image.pair import Image
from ..model.weights import get_weights_path
from ..options import PairOptions
from ..raster.adapters import (
    Raster,
    Rasters,
    list_source_files,
    resolve_dataset_paths,
    to_raster_list,
)
from ..raster.inputs import RasterInputs, RasterPair, get_finest_pair
from ..raster.output_plan import get_band_labels
from ..raster.stack import RasterImage, open_image
from ..runtime.files import HTML, StrPath, check_outputs
from ..runtime.progress import Progress, ignore_progress
from ..runtime.urls import to_dataset_name
from ..runtime.warning_capture import capture_warnings
from .opening import open_job_inputs

BandSelection = str | Sequence[int | str]  # see `select_bands`


class OpenedImages(NamedTuple):
    """A pair and the images to score, reduced to their common bands and in the MS's units."""

    pair: RasterPair
    guides: Image
    images: list[OffsetImage]
    bands: list[int]  # zero-based indices into `pair.ms`
    context: ReportContext  # collects warnings until the files are closed


class _BandOrigin(NamedTuple):
    """A fused band's value is `gain` times the value of the input band, plus `offset`."""

    band_index: int  # zero-based, among all input bands
    gain: float = 1.0
    offset: float = 0.0


@contextmanager
def open_assessment_inputs(
    pan: Rasters,
    ms: Rasters,
    images_by_role: Mapping[str, Sequence[Raster]],
    fused_bands: BandSelection | None,
    options: PairOptions,
    report: StrPath | None,
    progress: Progress = ignore_progress,
) -> Iterator[OpenedImages]:
    """Open the pair and the images to score, and check that `report` would not overwrite them."""
    pan, ms = to_raster_list(pan), to_raster_list(ms)
    sources = [source for role_sources in images_by_role.values() for source in role_sources]
    with capture_warnings(reissue=True) as messages, ExitStack() as stack:
        inputs = stack.enter_context(open_job_inputs(pan, ms, options, progress))
        images = []
        for source in sources:
            paths = stack.enter_context(resolve_dataset_paths([source]))
            images.append(stack.enter_context(open_image(paths)))
        pair = get_finest_pair(inputs)
        files = [*inputs.files, *list_source_files(sources)]
        files += [file for image in images for file in image.files]
        check_outputs([*files, get_weights_path(options), options.registration], (report, HTML))
        roles = {"PAN" if ms else "Product": pan, "MS": ms, **images_by_role}
        context = ReportContext(
            _list_input_names(roles, options, files), get_band_labels(pair.band_info), messages
        )
        subsets, bands = _select_common_bands(images, inputs, pair, fused_bands)
        yield OpenedImages(pair, inputs.guides, subsets, bands, context)


def _list_input_names(
    roles: Mapping[str, Sequence[Raster]], options: PairOptions, files: Sequence[Path]
) -> dict[str, list[str]]:
    """Return the report's input names by role, followed by the remaining `files`."""
    names = {
        role: [
            to_dataset_name(item) if isinstance(item, str | os.PathLike) else type(item).__name__
            for item in sources
        ]
        for role, sources in roles.items()
    }
    paths = {"Mask": options.mask, "Registration": options.registration, "Weights": options.weights}
    names |= {role: [] if path is None else [to_dataset_name(path)] for role, path in paths.items()}
    listed = {os.path.realpath(name) for role_names in names.values() for name in role_names}
    return names | {"Also read": sorted(set(map(os.path.realpath, files)) - listed)}


def _select_common_bands(
    images: list[RasterImage], inputs: RasterInputs, pair: RasterPair, bands: BandSelection | None
) -> tuple[list[OffsetImage], list[int]]:
    """Return `images` reduced to their common bands, and those bands' indices in `pair.ms`."""
    input_names = [band.name for band in inputs.band_info]
    requested = None if bands is None else select_bands(bands, input_names, pair.ms.name)
    band_maps: list[Sequence[int | None]] = []
    for image in images:
        fallback = band_maps[0] if band_maps else ()
        band_maps.append(_match_bands(image, input_names, requested, fallback))
    require(
        requested is None or requested in band_maps,
        f"fused_bands lists {len(requested or ())} band(s), but no fused image has that many.",
    )
    common = {
        index: source.band_index
        for index, source in enumerate(inputs.band_sources)
        if source.pair_index is not None
        and source.band_index is not None
        and inputs.pairs[source.pair_index].ms is pair.ms
        and all(index in band_map for band_map in band_maps)
    }
    require(bool(common), f"The fused images and '{pair.ms.name}' have no band in common.")
    subsets = []
    for image, band_map in zip(images, band_maps, strict=True):
        indices, (aligned, box) = list(map(band_map.index, common)), pair.align_to_pan(image)
        origins = _read_band_origins(image) or [_BandOrigin(0)] * image.band_count
        _, gains, offsets = zip(*(origins[index] for index in indices), strict=True)
        subsets.append(OffsetImage(BandSubsetImage(aligned, indices, gains, offsets), box))
    return subsets, list(common.values())


def _match_bands(
    image: RasterImage,
    input_names: list[str],
    requested: Sequence[int] | None,
    fallback: Sequence[int | None],
) -> Sequence[int | None]:
    """Return the input band index of each band of `image`, or None for an unknown band."""
    names, input_indices = [band.name for band in image.band_info], range(len(input_names))
    shared = {name for name in names if name and names.count(name) == input_names.count(name) == 1}
    by_name = [input_names.index(name) if name in shared else None for name in names]
    by_tag = [origin.band_index for origin in _read_band_origins(image)]
    for band_map in (  # in order of reliability
        requested,
        by_name if len(shared) == min(len(input_names), len(names)) else None,
        by_tag if set(by_tag) <= set(input_indices) else None,
        input_indices,
        fallback,
    ):
        if band_map is not None and len(band_map) == image.band_count:
            return band_map
    raise SiupanError(
        f"'{image.name}' has {image.band_count} band(s) and the MS has {len(input_names)}; list "
        "the MS band of each in fused_bands, such as 3,2,1."
    )


def _read_band_origins(image: RasterImage) -> list[_BandOrigin]:
    """Parse SIUPan's tags. Return an empty list if they are missing or do not match the bands."""
    text = image.tags.get("SIUPAN_SOURCE") or image.tags.get("SIUPAN_BAND_CHANGES", "")
    with suppress(ValueError, TypeError, KeyError):
        origins = [
            _BandOrigin(int(b["band"]) - 1, float(b.get("gain", 1)), float(b.get("offset", 0)))
            for b in json.loads(text)
        ]
        if len(origins) == image.band_count and all(origin.gain for origin in origins):
            return origins
    return []
