"""The "Estimate PAN/MS shift" algorithm."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingParameterFileDestination,
    QgsProcessingParameterRasterDestination,
)

from ..siupan_core.options import REGISTRATION_FILES, ShiftOptions
from ..siupan_plugin.engine import run_engine
from ..siupan_plugin.reloading import close_layers_temporarily
from ..siupan_plugin.resources import tr
from ..siupan_plugin.styling import create_display_style
from .base import Parameters
from .pair import INPUTS_HELP, SHIFT_HELP, PairAlgorithm, report_shift

# Output name -> label. The key in the engine's result is the lowercase name.
MAP_SHIFT_OUTPUTS = {
    "MAP_DX": "Shift along the map's x axis (map units)",
    "MAP_DY": "Shift along the map's y axis (map units)",
    "MAP_UNCERTAINTY": "Uncertainty (map units, 95%)",
}


class EstimateShift(PairAlgorithm):
    ID = "estimateshift"
    TITLE = "Estimate PAN/MS shift"
    SUMMARY = "Measures the misregistration between a multispectral and a panchromatic image."
    TAGS = ("co-register", "coregistration", "registration", "align", "offset")
    HELP = f"""Measures the residual shift between two images after georeferencing. "SIUPan fuse"
    does this automatically; run it separately to inspect the shift, or to reuse one registration.

    {INPUTS_HELP}

    {SHIFT_HELP} The <b>uncertainty</b> is the radius of its 95% confidence region.

    The <b>registration file</b> stores the estimate for "SIUPan fuse" and "Assess fusion quality".
    The <b>aligned MS</b> is the MS registered to the PAN, without sharpening. <b>Local shifts</b>
    are exaggerated arrows from the MS's georeferenced position to its corrected position."""

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_pair_parameters()
        self.add_options(ShiftOptions)
        self.add_parameter(
            QgsProcessingParameterFileDestination(
                "REGISTRATION", tr("Registration file"), REGISTRATION_FILES, optional=True
            ),
            'Stores the estimate for "SIUPan fuse" and "Assess fusion quality".',
        )
        self.add_parameter(
            QgsProcessingParameterRasterDestination(
                "ALIGNED", tr("Aligned MS"), optional=True, createByDefault=False
            ),
            "The MS registered to the PAN, without sharpening.",
        )
        self.add_vectors_parameter(
            "Lines from the MS's georeferenced position to its corrected position. The fields dx, "
            "dy and length are in PAN pixels."
        )
        self.add_shift_outputs()
        self.add_number_outputs(MAP_SHIFT_OUTPUTS)

    def processAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        registration_path = self.parameterAsFileOutput(parameters, "REGISTRATION", context)
        aligned_path = self.read_geotiff_path(parameters, "ALIGNED", context)
        geojson_path = self.create_vectors_path(parameters, context)
        options = {
            "-o": registration_path,
            "--aligned": aligned_path,
            "--vectors": geojson_path,
            **self.engine_options,
        }
        with close_layers_temporarily(context.project(), aligned_path):
            result = run_engine("shift", self.input_names, options, feedback)
        outputs = report_shift(result, feedback)
        outputs |= {name: result[name.lower()] for name in MAP_SHIFT_OUTPUTS}
        if registration_path:
            outputs["REGISTRATION"] = registration_path
        if aligned_path:
            outputs["ALIGNED"] = aligned_path
            style = self.ms_style or create_display_style(result["display"])
            self.register_output_layer("ALIGNED", aligned_path, tr("aligned"), style)
        if geojson_path:
            outputs["VECTORS"] = self.copy_vectors(
                geojson_path, tr("PAN pixels"), parameters, context
            )
        return outputs
