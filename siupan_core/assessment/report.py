"""Self-contained HTML reports of an assessment and of a comparison."""

import base64
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from PIL import Image

from .. import __version__
from ..image.bands import BandLabel
from ..image.box import Box
from ..image.pair import Pair
from ..image.wrappers import apply_exclusion_mask
from ..runtime.progress import Progress
from ..sensor.geometry import SensorGeometry
from ..sensor.kernels import sigma_to_mtf_gain
from . import results
from .comparison import ComparisonDetails, ComparisonInputs
from .figures import CropRenderer, render_error_map, render_shift_map
from .images import AssessmentInputs, OffsetImage, read_nan_array, to_nan_array
from .regions import CROP_SIZE, find_land_boxes, get_center_square, select_diverse_regions
from .results import METHODS, Assessment, Comparison, format_score

ERROR_QUANTILE = 0.95  # the error maps saturate at this quantile of the interpolation error


class ReportContext(NamedTuple):
    files: Mapping[str, Sequence[str]]  # input paths by role
    labels: Sequence[BandLabel]  # of the MS bands
    warnings: Sequence[str]

    def remove_directories(self) -> "ReportContext":
        """Keep only base names: a report is shared, and its paths may name users or clients."""
        paths = [path for role_paths in self.files.values() for path in role_paths]
        parents = {os.path.dirname(f(path)) for path in paths for f in (str, os.path.realpath)}  # noqa: PTH120
        known = sorted(map(re.escape, filter(None, parents)), key=len, reverse=True)
        # Besides the inputs' directories, match that of any quoted absolute path.
        pattern = "|".join([*known, r"(?<=')(?:[A-Za-z]:)?[/\\][^']*"])
        directory = re.compile(rf"(?<![\w.-])(?:{pattern})[/\\](?=[^'])")
        files = {role: [Path(path).name for path in names] for role, names in self.files.items()}
        return self._replace(files=files, warnings=[directory.sub("", w) for w in self.warnings])


def render_assessment_page(
    assessment: Assessment,
    inputs: AssessmentInputs,
    geometry: SensorGeometry,
    context: ReportContext,
    progress: Progress,
) -> str:
    renderer = CropRenderer(inputs.pair, inputs.bands, context.labels)
    images = [("Fused", inputs.fused)]
    images += [("Reference", inputs.reference)] if inputs.reference else []
    boxes = _select_crops(inputs.pair, geometry, [inputs.fused])
    return _render_template(
        "assess.html",
        result=assessment,
        context=context.remove_directories(),
        band_shifts=geometry.band_shifts,
        mtf_gains=[sigma_to_mtf_gain(sigma) for sigma in geometry.blur],
        display_bands=renderer.display_bands,
        crops=[(box, renderer.render_crop(box, images)) for box in boxes],
        shift_map=render_shift_map(inputs.pair, geometry, progress) if assessment.matched else None,
    )


def render_comparison_page(
    comparison: Comparison,
    inputs: ComparisonInputs,
    details: ComparisonDetails | None,
    context: ReportContext,
) -> str:
    """Without `details`, the page shows only crops of the mismatched inputs."""
    pair, crops = inputs.pair, []
    renderer = CropRenderer(pair, inputs.bands, context.labels)
    files = [(Path(file.image.name).name, file) for file in inputs.fused_files]
    if details is None:
        boxes = _select_crops(pair, SensorGeometry(pair.placement), [])
        crops = [(box, renderer.render_crop(box, files)) for box in boxes]
    for region in details.regions if details else ():
        box = get_center_square(region.box, CROP_SIZE)
        images = [(fusion.image.name, fusion) for fusion in region.fusions]
        crops.append((box, renderer.render_crop(box, images + files)))
    return _render_template(
        "compare.html",
        result=comparison,
        context=context.remove_directories(),
        ratio=pair.placement.ratio,
        display_bands=renderer.display_bands,
        crops=crops,
        **(_describe_wald_trials(details, renderer) if details else {}),
    )


def _select_crops(pair: Pair, geometry: SensorGeometry, images: list[OffsetImage]) -> list[Box]:
    pair, bounds = apply_exclusion_mask(pair), images[0].box if images else pair.pan.box
    boxes = select_diverse_regions(pair, geometry, find_land_boxes(pair, geometry), images, bounds)
    return [get_center_square(box, CROP_SIZE) for box in boxes]


def _describe_wald_trials(details: ComparisonDetails, renderer: CropRenderer) -> dict[str, Any]:
    """Return the template variables for the error maps and the reduced pair."""
    valid = torch.stack([trial.error for trial in details.trials]).isfinite().all(0)
    trials = (trial for trial in details.trials if trial.shift_corrected)
    errors = {trial.method: to_nan_array(trial.error[None, None], valid) for trial in trials}
    max_error = float(np.nanquantile(errors["interpolation"], ERROR_QUANTILE)) or 1.0
    maps = [(METHODS[name], render_error_map(error, max_error)) for name, error in errors.items()]
    reference = renderer.render_ms(read_nan_array(details.reduced.reference))
    ramp = np.linspace(0, max_error, 256, dtype=np.float32).reshape(1, 1, -1)
    return {
        "error_maps": [("Reference", reference), *maps],
        "error_ramp": render_error_map(ramp, max_error),
        "max_error": max_error,
        "shift_estimated": details.shift_estimated,
        "reduced_shift": math.hypot(*details.reduced.shift),
    }


def _to_data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _render_template(name: str, **variables: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_score=format_score, data_uri=_to_data_uri)
    environment.filters["base_name"] = lambda path: Path(path).name
    return environment.get_template(name).render(variables, version=__version__, results=results)
