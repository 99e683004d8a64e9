"""The registration file: a pair's geometry as JSON.

Format 2 includes a fingerprint, a sparse grid of standardized pixels that identifies the pair in
any file format and radiometric unit.
"""

import base64
import json
import math
import zlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import SiupanError
from ..image.box import Box
from ..image.pair import Image, Pair
from ..image.tensors import read_padded
from ..image.wrappers import SpectralImage
from ..runtime.files import StrPath
from ..sensor.geometry import MAX_OFFSET_MS_PIXELS, SensorGeometry
from ..sensor.shift_field import NODE_SPACING, ShiftField
from .global_shift import MAX_AFFINE_SLOPE, Registration
from .land_mask import WINDOW_SIZE_MS_PIXELS, select_land_windows, subsample_bands
from .local_shifts import STEPS_PER_PIXEL
from .refinement import BLUR_LIMITS, ResidualEvaluator
from .samples import read_land_windows

FORMAT_VERSION = 2
MAX_FILE_BYTES = 200_000_000  # an incompressible field over a billion MS pixels takes 170 MB
FINGERPRINT_WINDOW_COUNT, FINGERPRINT_GRID_SIZE = 4, 6
MIN_FINGERPRINT_CORRELATION = 0.97  # lossy compression passes, and a one-pixel shift fails
MIN_CORRELATION_FRACTION = 0.8  # of the stored correlation; replaces the fingerprint in format 1
PARSE_ERRORS = ArithmeticError, LookupError, RecursionError, TypeError, ValueError, zlib.error
HINT = "estimate the shift again"


def _read_grid(image: Image, box: Box) -> Tensor:
    values, valid = read_padded(image, box)
    rows, columns = (torch.linspace(0, n - 1, FINGERPRINT_GRID_SIZE).long() for n in box.shape)
    values = subsample_bands(values if valid is None else values.masked_fill(~valid, torch.nan))
    return values[0][:, rows][..., columns].flatten(1).double()


def _read_fingerprint(pair: Pair, boxes: list[Box]) -> Tensor:
    """Return the PAN and the sampled bands as (images, boxes, pixels), with NaN for nodata."""
    to_pan_box = SensorGeometry(pair.placement).to_pan_box
    pan = torch.stack([_read_grid(pair.pan, to_pan_box(box)) for box in boxes], 1)
    return torch.cat([pan, torch.stack([_read_grid(pair.ms, box) for box in boxes], 1)])


def _standardize_pixels(pixels: Tensor) -> Tensor:
    centered = pixels - pixels.nanmean(2, True)
    return centered / (centered.square().nansum((1, 2), True).sqrt() + 1e-300)


def compute_fingerprint(pair: Pair, geometry: SensorGeometry) -> dict[str, Any]:
    boxes = select_land_windows(pair, geometry).boxes[:FINGERPRINT_WINDOW_COUNT]
    pixels = _standardize_pixels(_read_fingerprint(pair, boxes)).flatten().tolist()
    return {"boxes": boxes, "pixels": [None if math.isnan(value) else value for value in pixels]}


def has_fingerprint(pair: Pair, fingerprint: dict[str, Any]) -> bool:
    """Return whether `pair` matches `fingerprint`. Raise one of `PARSE_ERRORS` if malformed."""
    boxes = [Box(*map(int, box)) for box in fingerprint["boxes"][:FINGERPRINT_WINDOW_COUNT]]
    sizes_valid = all(0 < size <= WINDOW_SIZE_MS_PIXELS for box in boxes for size in box.shape)
    if not (boxes and sizes_valid and all(box.intersection(pair.ms.box) == box for box in boxes)):
        raise ValueError("fingerprint boxes are empty, too large or outside the MS")
    actual = _read_fingerprint(pair, boxes)
    values = [torch.nan if value is None else float(value) for value in fingerprint["pixels"]]
    stored = torch.from_numpy(np.reshape(values, actual.shape))
    if (actual + stored)[1:].isfinite().sum() < stored[1:].isfinite().sum() / 4:
        return False
    # Adding 0 * x propagates NaN, so both are standardized over the same pixels.
    difference = _standardize_pixels(actual + 0 * stored) - _standardize_pixels(stored + 0 * actual)
    return bool((difference.square().nansum((1, 2)) < 2 * (1 - MIN_FINGERPRINT_CORRELATION)).all())


def _describe_pair(pair: Pair) -> dict[str, Any]:
    return {
        "pan_size": list(pair.pan.box.shape),
        "ms_size": list(pair.ms.box.shape),
        "bands": pair.ms.band_count,
        "placement": {name: round(value, 4) for name, value in asdict(pair.placement).items()},
    }


def _encode_field(field: ShiftField) -> dict[str, Any]:
    steps = (field.shifts * STEPS_PER_PIXEL).round().numpy().astype("<i4")
    shifts = base64.b64encode(zlib.compress(steps.tobytes())).decode()
    return {"affine": field.affine.tolist(), "box": field.box, "shifts": shifts}


def serialize_registration(registration: Registration, pair: Pair) -> str:
    """Return the JSON text of a registration whose local shifts have been estimated."""
    geometry = registration.geometry
    content = {
        "siupan_registration": FORMAT_VERSION,
        "pair": _describe_pair(pair),
        "shift": geometry.shift,
        "uncertainty": registration.uncertainty,
        "confident": registration.confident,
        "correlation": registration.correlation,
        "blur": geometry.blur,
        "band_shifts": geometry.band_shifts,
        "fingerprint": compute_fingerprint(pair, geometry),
        "field": geometry.field and _encode_field(geometry.field),
    }
    return json.dumps(content) + "\n"


def _parse_array(
    content: dict[str, Any], key: str, shape: tuple[int, ...], high: float, low: float | None = None
) -> Any:
    """Return `content[key]` as an array of `shape`, within `low` (default `-high`) and `high`."""
    array, low = np.array(content[key], np.float64), -high if low is None else low
    if array.shape != shape or not ((low <= array) & (array <= high)).all():
        raise ValueError(f"{key} must have shape {shape} and values from {low:g} to {high:g}")
    return array


def _parse_field(stored: dict[str, Any], pair: Pair, max_shift: float) -> ShiftField:
    box, scene = Box(*map(int, stored["box"])), pair.ms.box.align_to_grid(NODE_SPACING)
    if not box.area or box.align_to_grid(NODE_SPACING).intersection(scene) != box:
        raise ValueError(f"box must be within the MS and aligned to {NODE_SPACING} pixels")
    shape = 2, *(size // NODE_SPACING for size in box.shape)
    compressed = base64.b64decode(stored["shifts"], validate=True)
    steps = np.frombuffer(zlib.decompressobj().decompress(compressed, 4 * math.prod(shape)), "<i4")
    decoded = {"shifts": steps.reshape(shape) / STEPS_PER_PIXEL}
    shifts = torch.tensor(_parse_array(decoded, "shifts", shape, max_shift)).float()
    max_slope = MAX_AFFINE_SLOPE * max(pair.placement.ratio_x, pair.placement.ratio_y)
    affine = torch.tensor(_parse_array(stored, "affine", (2, 3), max_slope * sum(scene.shape)))
    if affine[:, :2].abs().max() > max_slope:
        raise ValueError(f"affine has a slope above {max_slope:g}")
    return ShiftField(shifts, NODE_SPACING, (box.top, box.left), affine)


def _parse_field_v1(stored: dict[str, Any], pair: Pair, max_shift: float) -> ShiftField:
    spacing = int(_parse_array(stored, "spacing", (), max(pair.ms.box.shape) + 8, NODE_SPACING))
    shape = 2, *(math.ceil(size / spacing) for size in pair.ms.box.shape)
    shifts = _parse_array(stored, "shifts", shape, max_shift)
    return ShiftField(torch.tensor(shifts).float(), spacing)


def _parse_registration(content: dict[str, Any], pair: Pair, version: int) -> Registration:
    max_offset = MAX_OFFSET_MS_PIXELS * min(pair.placement.ratio_x, pair.placement.ratio_y)
    shift = _parse_array(content, "shift", (2,), 2 * max(pair.pan.box.shape))
    blur = _parse_array(content, "blur", (2,), BLUR_LIMITS[1], BLUR_LIMITS[0] - 1e-6)
    geometry = SensorGeometry(pair.placement, tuple(shift.tolist()), tuple(blur.tolist()))
    if content["band_shifts"] is not None:
        shifts = _parse_array(content, "band_shifts", (pair.ms.band_count, 2), 0.4 * max_offset)
        geometry = replace(geometry, band_shifts=tuple(map(tuple, shifts.tolist())))
    if content["field"] is not None:
        parse_field = _parse_field_v1 if version == 1 else _parse_field
        geometry = replace(geometry, field=parse_field(content["field"], pair, 0.6 * max_offset))
    if (uncertainty := content["uncertainty"]) is not None:
        uncertainty = float(_parse_array(content, "uncertainty", (), max_offset, 0))
    correlation = float(_parse_array(content, "correlation", (), 2))
    return Registration(geometry, uncertainty, bool(content["confident"]), correlation)


def _upgrade_v1(stored: Registration, pair: Pair) -> Registration | None:
    """Return None unless `stored` aligns `pair`. A coarse field is marked for re-estimation."""
    geometry = stored.geometry
    if not stored.confident:
        return stored
    windows, land, model = read_land_windows(pair, geometry)
    evaluators = (ResidualEvaluator(windows, geometry, mask) for mask in (land, True))
    correlation = max(evaluator.compute_residual(geometry).correlation for evaluator in evaluators)
    if correlation < MIN_CORRELATION_FRACTION * stored.correlation:
        return None
    is_coarse = geometry.field is not None and geometry.field.spacing > NODE_SPACING
    return replace(stored, intensity_model=model) if is_coarse else stored


def load_registration(path: StrPath, pair: Pair) -> Registration:
    """Read a registration file, and raise `SiupanError` unless it is valid and matches `pair`."""
    subject, registration = f"The registration '{path}'", None
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"the file exceeds {MAX_FILE_BYTES} bytes")
        content = json.loads(Path(path).read_bytes())
        if (version := content["siupan_registration"]) > FORMAT_VERSION:
            raise SiupanError(f"{subject} comes from a newer SIUPan (format {version}); {HINT}.")
        stored, bands = pair, list(range(pair.ms.band_count))
        # Releases up to 0.2.0 registered the categorical and empty bands too.
        if isinstance(pair.ms, SpectralImage) and content["pair"]["bands"] > len(bands):
            stored, bands = replace(pair, ms=pair.ms.source), pair.ms.bands
        if content["pair"] == _describe_pair(stored) and (
            version == 1 or has_fingerprint(stored, content["fingerprint"])
        ):
            registration = _parse_registration(content, stored, version)
    except OSError as error:
        raise SiupanError(f"{subject} cannot be opened ({error.strerror}); {HINT}.") from error
    except PARSE_ERRORS as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else str(error)[:100]
        message = f"'{path}' is damaged or not a registration file ({cause}); {HINT}."
        raise SiupanError(message) from error
    if registration is not None and (shifts := registration.geometry.band_shifts):
        geometry = replace(registration.geometry, band_shifts=tuple(shifts[i] for i in bands))
        registration = replace(registration, geometry=geometry)
    if registration is not None and version == 1:
        registration = _upgrade_v1(registration, pair)
    if registration is None:
        names = f"'{pair.pan.name}' and '{pair.ms.name}'"
        raise SiupanError(f"{subject} belongs to another pair, not to {names}; {HINT}.")
    return registration
