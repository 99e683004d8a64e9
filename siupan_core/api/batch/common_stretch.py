"""One stretch for all the pictures of a batch, computed from a sample of its scenes."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...errors import SiupanError
from ...image.bands import PixelSample, select_bands
from ...image.stretch import compute_display
from ...options import FuseOptions
from ...raster.metadata import Band
from ...raster.output_plan import get_band_labels, sample_picture_bands
from ...raster.saved_stretch import SavedStretch, get_conversion, get_scaling
from ...runtime.files import translate_write_errors, write_text
from ...runtime.warning_capture import capture_warnings
from ..opening import open_job_inputs
from .manifest import Row

MAX_SAMPLED_ROWS = 16  # each is opened once more, which may extract an archive


def create_common_stretch(
    rows: Sequence[Row], options: FuseOptions, picture: str, report_status: Callable[[str], None]
) -> Path | None:
    """Return a stretch file for all `rows`, next to the first output; None if none can be read.

    An existing file is reused, so that rows that are added later match the finished pictures.
    """
    name = "-".join(["siupan-stretch", picture, *re.findall(r"\w+", str(options.bands or ""))])
    if (path := rows[0].output.with_name(f"{name}.json")).exists():
        return path
    samples: list[PixelSample] = []
    bands: Sequence[Band] = ()
    indices: list[int] = []
    step = math.ceil(len(rows) / MAX_SAMPLED_ROWS)
    # Evenly spaced rows come first; the others replace those that cannot be read.
    for row in (row for start in range(step) for row in rows[start::step]):
        if len(samples) == MAX_SAMPLED_ROWS:
            break
        report_status("Measuring the common stretch")
        # The row reports its own errors and warnings when it is fused.
        with (
            capture_warnings(),
            suppress(SiupanError),
            open_job_inputs(row.pan, row.ms, options) as inputs,
        ):
            names = [band.name for band in inputs.band_info]
            selected = select_bands(options.bands, names, inputs.name) if options.bands else None
            sample, row_indices = sample_picture_bands(inputs, picture, selected)
            if not samples:
                bands, indices = inputs.band_info, row_indices
            samples.append(np.empty((len(bands), 0), np.float32))
            if len(names) == len(bands) and row_indices == indices:  # not another sensor
                scalings = map(get_scaling, inputs.band_info), map(get_scaling, bands)
                gains, offsets = np.array(list(map(get_conversion, *scalings)), np.float32).T
                samples[-1] = sample * gains[:, None] + offsets[:, None]
    if not samples:
        return None
    display = compute_display(np.hstack(samples), get_band_labels(bands), indices)
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, json.dumps(SavedStretch.from_display(picture, display, bands).to_tags()))
    return path
