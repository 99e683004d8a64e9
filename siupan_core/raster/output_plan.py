"""The region, bands, units and display stretch of a fused output, validated before fusing."""

import json
import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp

from ..errors import SiupanError, SiupanWarning, require
from ..image.bands import (
    COMPOSITES,
    BandLabel,
    find_composite_bands,
    find_declared_colors,
    find_labeled_colors,
    select_display_bands,
)
from ..image.box import Box
from ..image.masks import intersect_masks
from ..image.pair import Block, Placement
from ..image.stretch import apply_stretch, compute_display, sample_pixels
from ..options import OutputOptions
from ..results import Display
from ..runtime.progress import Progress, ignore_progress
from ..sensor.nearest import read_nearest
from .class_codes import protect_class_codes
from .geotiff import GeoTiffProfile
from .grid import Grid
from .inputs import RasterInputs, RasterScene
from .mapping import CoordinateMapping
from .metadata import RGB, Band
from .resampled_output import ResamplingPlan
from .saved_stretch import SavedStretch, read_stretch

if TYPE_CHECKING:
    from .polygons import Polygons

Floats = NDArray[np.float32]

FLOAT32 = np.dtype("float32")
INTEGER_REFLECTANCE_SCALE = 10_000  # the value of a reflectance of 1, as in Sentinel-2 products
CALIBRATION_TAGS = re.compile("gain|bias|offset|scale|mult|add_|calib|abscal", re.IGNORECASE)
MAX_CLIPPED_FRACTION = 0.01  # of the MS values that may be outside the range of the output dtype
MIN_LEVEL_COUNT = 8  # that must remain after rounding fractional values
PICTURE_COMPRESSION = {"COMPRESS": "DEFLATE", "PREDICTOR": "YES", "LEVEL": "1"}
PAN_PLACEMENT = Placement(1, 1)
IDENTITY_DISPLAY = Display((1, 2, 3), (0, 0, 0), (255, 255, 255), 1)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputPlan:
    scene: RasterScene
    box: Box  # in PAN pixels
    band_indices: list[int]  # the bands to fuse and write, from 0
    dtype: np.dtype[Any]  # its range limits the fused values before `convert`
    profile: GeoTiffProfile
    display: Display
    tags: Mapping[str, str]
    zero_levels: Sequence[float] = ()  # of all input bands, if the output is reflectance
    convert: Callable[[Floats], Floats] = lambda values: values  # to the output's units
    encode: Callable[[Floats], NDArray[Any]] = lambda values: values  # after any resampling
    cutline: "Polygons | None" = None  # in pixels of the output grid
    resampling: ResamplingPlan | None = None  # None if the output has the PAN's grid

    def intersects_box(self, box: Box) -> bool:
        """Return whether the output needs any of the PAN pixels in `box`."""
        if self.resampling:
            return self.resampling.intersects_box(box)
        return self.cutline is None or self.cutline.intersects_box(box)


def plan_output(
    inputs: RasterInputs,
    options: OutputOptions,
    bands: Sequence[int] | None = None,
    mapping: CoordinateMapping | None = None,
    progress: Progress = ignore_progress,
) -> OutputPlan:
    """Validate `options` and plan the output of `bands` (from 0), on the grid of `mapping`."""
    if mapping and mapping.correction:
        mapping = mapping.crop_to_footprint()
    box, cutline = _select_region(inputs, mapping.grid if mapping else inputs.grid, options)
    resampling = ResamplingPlan(mapping, box, cutline, progress) if mapping else None
    pan_box = resampling.source_box if resampling else box
    plan = (_plan_picture if options.picture else _plan_values)(inputs, pan_box, options, bands)
    return replace(plan, cutline=cutline, resampling=resampling)


def _select_region(
    inputs: RasterInputs, grid: Grid, options: OutputOptions
) -> tuple[Box, "Polygons | None"]:
    """Return the box and the cutline that `options` select, in pixels of the output `grid`."""
    box, cutline, crs = grid.box, None, options.extent_crs
    if options.extent is not None:
        scene = replace(inputs, grid=grid)
        if not crs and inputs.grid.map_crs and inputs.grid.map_crs != grid.map_crs:
            with suppress(SiupanError):  # if it misses in the PAN's CRS, it is in the output's
                scene.get_extent_box(*options.extent, crs=(pan_crs := inputs.grid.map_crs.wkt))
                crs = pan_crs
        box = scene.get_extent_box(*options.extent, crs=crs)
    if options.cutline is not None:
        from .polygons import read_polygons

        cutline = read_polygons(options.cutline, grid)
        box = box.intersection(cutline.box)
        crs_note = f" (read as {cutline.crs.to_string()[:40]})" if cutline.crs else ""
        require(
            box.area > 0 and cutline.intersects_box(box),
            f"The polygons of '{options.cutline}'{crs_note} lie outside "
            f"{'the extent' if options.extent else repr(inputs.name)}; check them and their CRS.",
        )
    return box, cutline


def _get_creation_options(options: OutputOptions) -> dict[str, str]:
    return {key.upper(): str(value) for key, value in options.creation_options.items()}


def get_band_labels(bands: Sequence[Band]) -> list[BandLabel]:
    return [band.label for band in bands]


def _plan_values(
    inputs: RasterInputs, box: Box, options: OutputOptions, bands: Sequence[int] | None
) -> OutputPlan:
    """Plan an output in stored units or in reflectance."""
    indices, calibrate = list(bands or range(len(inputs.band_info))), options.units != "stored"
    dtype = np.dtype(options.dtype or (FLOAT32 if calibrate else inputs.dtype))
    band_info, coefficients = [inputs.band_info[i] for i in indices], [(1.0, 0.0)] * len(indices)
    units = "stored"
    if calibrate:
        calibrations = [band.reflectance for band in band_info if band.reflectance]
        units = "surface" if all(c.surface for c in calibrations) else "top-of-atmosphere"
        units += " reflectance"
        converted = [_calibrate_band(inputs, index, dtype) for index in indices]
        band_info, coefficients = [row[0] for row in converted], [row[1:] for row in converted]
    gains, offsets = np.array(coefficients).T
    sample, labels = sample_pixels(UnfusedBands(inputs, indices)), get_band_labels(inputs.band_info)
    spectral = [i for i, index in enumerate(indices) if not inputs.band_info[index].is_categorical]
    if dtype.kind != "f" and (calibrate or dtype != inputs.dtype) and sample.size and spectral:
        values = sample[indices].T * gains + offsets
        _check_integer_dtype(inputs.pairs[0].ms.name, values[:, spectral], dtype)

    # `rgb` indexes the output's bands.
    if bands and len(bands) == 3:  # in the user's order, unless they are labeled red, green, blue
        colors = find_declared_colors(labels)
        labeled = [colors.get(color.name, -1) for color in RGB]
        is_labeled = sorted(labeled) == sorted(set(indices))
        rgb = [indices.index(band) for band in labeled] if is_labeled else [0, 1, 2]
        # Without color tags, viewers show the bands in order too, and nothing is mislabeled.
        color_tags = RGB if is_labeled or not colors else [ColorInterp.undefined] * 3
        band_info = [replace(b, color=color_tags[rgb.index(i)]) for i, b in enumerate(band_info)]
    else:
        rgb = [indices.index(band) for band in select_display_bands(sample, labels, indices)]
    stretch = compute_display(sample, labels, [indices[i] for i in rgb])
    black, white = (gains[rgb] * [stretch.black, stretch.white] + offsets[rgb]).tolist()
    display = Display(tuple(i + 1 for i in rgb), tuple(black), tuple(white), stretch.gamma)

    sources = [
        {"band": index + 1, "gain": gain, "offset": offset}
        for index, gain, offset in zip(indices, gains, offsets, strict=True)
    ]
    tags = {"SIUPAN_SOURCE": json.dumps(sources), "SIUPAN_UNITS": units}
    gdal_options = _get_creation_options(options)
    profile = GeoTiffProfile(dtype, band_info, gdal_options, options.cog, options.overviews)
    stored_bands = [inputs.stored_bands[index] for index in indices]
    profile = protect_class_codes(profile, stored_bands, box, FLOAT32 if calibrate else dtype)
    plan = OutputPlan(inputs, box, indices, dtype, profile, display, tags)
    if not calibrate:
        return plan
    levels = np.zeros(len(inputs.band_info), np.float32)
    levels[indices] = -offsets / gains

    def convert(values: Floats) -> Floats:
        values -= levels[indices, None, None]  # unlike adding the offset, this gives an exact zero
        values *= gains.astype(np.float32)[:, None, None]
        return values

    return replace(plan, dtype=FLOAT32, zero_levels=levels.tolist(), convert=convert)


def _calibrate_band(
    inputs: RasterInputs, index: int, dtype: np.dtype[Any]
) -> tuple[Band, float, float]:
    """Return band `index` as reflectance in `dtype`, and the gain and offset that convert it."""
    require(dtype.itemsize > 1, f"Reflectance does not fit in {dtype}; choose a wider type.")
    require(
        any(band.reflectance for band in inputs.band_info),
        f"The calibration of '{inputs.pairs[0].ms.name}' is unknown; specify the product's "
        "directory, archive or metadata file, or keep the stored units.",
    )
    if (band := inputs.band_info[index]).is_categorical:
        return replace(band, reflectance=None), 1.0, 0.0
    if not band.reflectance:
        problem = f"Band {band.name or index + 1} has no calibration to reflectance"
        raise SiupanError(f"{problem}; choose the other bands, or keep the stored units.")
    scale = 1 if dtype.kind == "f" else INTEGER_REFLECTANCE_SCALE
    # Drop the metadata that applies only to stored values, such as a nodata value of 0.
    tags = {key: tag for key, tag in band.tags.items() if not CALIBRATION_TAGS.search(key)}
    output = replace(band, nodata=None, tags=tags, reflectance=None)
    output = replace(output, scale=1 / scale, offset=0, unit="reflectance")
    return output, scale * band.reflectance.gain, scale * band.reflectance.offset


def _check_integer_dtype(name: str, sample: NDArray[np.float64], dtype: np.dtype[Any]) -> None:
    """Reject a `dtype` that would clip the values in `sample` or round away their variation."""
    limits, rounded = np.iinfo(dtype), sample.round()
    if np.mean((rounded < limits.min) | (rounded > limits.max)) > MAX_CLIPPED_FRACTION:
        problem = f"holds only {limits.min} to {limits.max}"
    elif np.ptp(rounded) < MIN_LEVEL_COUNT and (rounded != sample).any():
        problem = "holds no fractions"
    else:
        return
    raise SiupanError(
        f"'{name}' has values from {sample.min():.6g} to {sample.max():.6g}, and {dtype} "
        f"{problem}; choose another data type, or a picture for a stretched 8-bit image."
    )


def sample_picture_bands(
    inputs: RasterInputs, picture: str, bands: Sequence[int] | None
) -> tuple[Floats, list[int]]:
    """Return sample pixels of all bands, and the indices of the picture's red, green and blue."""
    name, labels = inputs.pairs[0].ms.name, get_band_labels(inputs.band_info)
    labeled = find_composite_bands(np.empty((len(labels), 0), np.float32), labels, picture)
    sample = sample_pixels(UnfusedBands(inputs, bands or labeled))
    # Unnamed bands from several grids are not in any sensor's standard order.
    can_infer = len(inputs.pairs) == 1 or any(label.name or label.wavelength for label in labels)
    indices = list(bands or (can_infer and find_composite_bands(sample, labels, picture)) or ())
    colors, hint = ", ".join(COMPOSITES[picture]), "choose three bands"
    if bands is not None and len(indices) != 3:
        raise SiupanError(f"A picture has three bands, not {len(indices)}; {hint}, or none.")
    if not indices:
        problem = f"'{name}' is not known to have the bands of a {picture} picture ({colors})"
        raise SiupanError(f"{problem}; {hint} for it.")
    if bands is None and not find_declared_colors(labels):
        numbers = ", ".join(str(index + 1) for index in indices)
        message = f"'{name}' has no band colour metadata, so {numbers} are taken to be {colors}"
        warnings.warn(f"{message}; if they are not, {hint}.", SiupanWarning, stacklevel=2)
    return sample, indices


def _plan_picture(
    inputs: RasterInputs, box: Box, options: OutputOptions, bands: Sequence[int] | None
) -> OutputPlan:
    """Plan a stretched 8-bit RGB COG of `bands` or, by default, of `options.picture`."""
    picture, gdal_options = str(options.picture), _get_creation_options(options)
    if options.stretch_from is None:
        sample, indices = sample_picture_bands(inputs, picture, bands)
        stretch = compute_display(sample, get_band_labels(inputs.band_info), indices)
    else:
        saved = read_stretch(options.stretch_from, picture)
        bands = bands or saved.find_bands(inputs.band_info)
        sample, indices = sample_picture_bands(inputs, picture, bands)
        stretch = saved.to_display(inputs.band_info, indices)
        levels = apply_stretch(sample[indices], stretch)
        if levels.size and (levels.max() == 0 or levels.min() == 255):
            problem = f"The stretch of '{options.stretch_from}' leaves '{inputs.name}' blank"
            warnings.warn(f"{problem}; check that their units agree.", SiupanWarning, stacklevel=2)
    logger.debug("Picture stretch: %s", stretch)
    if "COMPRESS" not in gdal_options:
        gdal_options = PICTURE_COMPRESSION | gdal_options
    band_info = [Band(inputs.band_info[i].name, c) for i, c in zip(indices, RGB, strict=True)]
    profile = GeoTiffProfile(np.dtype("uint8"), band_info, gdal_options, cog=True, mask=True)
    tags = SavedStretch.from_display(picture, stretch, inputs.band_info).to_tags()
    plan = OutputPlan(inputs, box, indices, FLOAT32, profile, IDENTITY_DISPLAY, tags)
    return replace(plan, encode=lambda values: apply_stretch(values, stretch))


class UnfusedBands:
    """An `Image` of all input bands on the finest MS grid, without the excluded pixels.

    If the band colors are labeled, only the grids of `indices` and of the NIR band, which the
    stretch uses, are read. The other bands, and those that are not spectral, are zero.
    """

    def __init__(self, inputs: RasterInputs, indices: Sequence[int] | None) -> None:
        self._inputs, sources = inputs, inputs.band_sources
        self.name, self.box = inputs.pairs[0].ms.name, inputs.pairs[0].ms.box
        self.band_count = len(sources)
        colors = find_labeled_colors(get_band_labels(inputs.band_info))
        needed = [*indices, colors.get("nir", indices[0])] if indices and colors else None
        self._pair_indices = {sources[i].pair_index for i in needed or range(len(sources))}

    def read(self, box: Box) -> Block:
        pairs, placement = self._inputs.pairs, self._inputs.pairs[0].placement
        y = placement.top + placement.ratio_y * (np.arange(box.top, box.bottom) + 0.5)
        x = placement.left + placement.ratio_x * (np.arange(box.left, box.right) + 0.5)
        blocks = {
            index: read_nearest(self._inputs.guides, PAN_PLACEMENT, y, x)
            if index is None
            else read_nearest(pairs[index].ms, pairs[index].placement, y, x)
            for index in self._pair_indices
        }
        zeros, sources = np.zeros(box.shape, np.float32), self._inputs.band_sources
        bands = [
            blocks[pair].values[band] if pair in blocks and band is not None else zeros
            for pair, band in sources
        ]
        masks = [block.valid for block in blocks.values()]
        if pairs[0].excluded:
            masks.append(read_nearest(pairs[0].excluded, PAN_PLACEMENT, y, x).values[0] == 0)
        return Block(np.stack(bands), intersect_masks(*masks))
