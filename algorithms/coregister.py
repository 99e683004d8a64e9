"""The "Co-register images" algorithm."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingParameterRasterDestination,
    QgsProcessingParameterRasterLayer,
)

from ..siupan_core.options import CoregisterOptions
from ..siupan_plugin.engine import run_engine
from ..siupan_plugin.layer_sources import build_dataset_name, get_layer_name
from ..siupan_plugin.reloading import close_layers_temporarily
from ..siupan_plugin.resources import tr
from ..siupan_plugin.styling import copy_layer_style, create_display_style
from .base import Parameters
from .output_layers import OutputLayerAlgorithm

# Output name -> (key in the engine's result, label).
NUMBER_OUTPUTS = {
    "SHIFT_X": ("dx", "Shift to the right (pixels)"),
    "SHIFT_Y": ("dy", "Shift down (pixels)"),
    "MAP_DX": ("map_dx", "Shift along the map's x axis (map units)"),
    "MAP_DY": ("map_dy", "Shift along the map's y axis (map units)"),
    "SHIFT_METERS": ("shift_meters", "Length of the shift (metres)"),
    "LOCAL_RANGE": ("local_range", "Local shift range (pixels)"),
    "RESIDUAL": ("residual", "Residual (pixels)"),
    "RESIDUAL_METERS": ("residual_meters", "Residual (metres)"),
    "MATCHED": ("matched", "Fraction of the overlap that matches (0 to 1)"),
}


class Coregister(OutputLayerAlgorithm):
    ID = "coregister"
    TITLE = "Co-register images"
    SUMMARY = "Moves an image onto a basemap or another date, to a fraction of a pixel."
    TAGS = ("coregistration", "registration", "align", "georeference", "time series", "change")
    HELP = """Measures the global and local shifts of a <b>target</b> against a <b>reference</b>,
    and resamples the target once to correct them. The two may differ in date, sensor, CRS, pixel
    size and bands. Cloud and changed ground are ignored.

    The output keeps the target's bands, data type and pixel size. If the reference has the same
    CRS and pixel size, their pixels coincide.

    <b>Local shifts</b> are exaggerated arrows from the target's georeferenced position to its
    corrected position. To preserve real movement, as of a glacier, select <b>No local shifts</b>
    or set a <b>mask</b> under Advanced."""

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_parameter(
            QgsProcessingParameterRasterLayer("REFERENCE", tr("Reference layer")),
            "The image whose position is correct, such as a basemap or an earlier date.",
        )
        self.add_parameter(
            QgsProcessingParameterRasterLayer("TARGET", tr("Target layer")), "The image to move."
        )
        self.add_options(CoregisterOptions, exclude=("overviews",))
        self.add_parameter(
            QgsProcessingParameterRasterDestination("OUTPUT", tr("Co-registered")), "A GeoTIFF."
        )
        self.add_vectors_parameter(
            "Lines from the target's georeferenced position to its corrected position. The fields "
            "dx, dy and length are in the output's pixels."
        )
        self.add_number_outputs({name: label for name, (_, label) in NUMBER_OUTPUTS.items()})

    def prepareAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> bool:
        """Read the layers here, on the main thread; `processAlgorithm` runs on a worker thread."""
        layers = [self.read_layer(parameters, name, context) for name in ("REFERENCE", "TARGET")]
        self._input_names = [build_dataset_name(layer) for layer in layers]
        self.scene_name, self._target_style = get_layer_name(layers[1]), copy_layer_style(layers[1])
        self._engine_options = self.read_options(parameters, context)
        return True

    def processAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        output_path = self.read_geotiff_path(parameters, "OUTPUT", context)
        geojson_path = self.create_vectors_path(parameters, context)
        options = {
            "-o": output_path,
            "--vectors": geojson_path,
            "--overviews": context.willLoadLayerOnCompletion(output_path),
            **self._engine_options,
        }
        with close_layers_temporarily(context.project(), output_path):
            result = run_engine("coregister", self._input_names, options, feedback)
        feedback.pushInfo(result["summary"])
        style = self._target_style or create_display_style(result["display"])
        self.register_output_layer("OUTPUT", output_path, tr("co-registered"), style)
        outputs = {name: result[key] for name, (key, _) in NUMBER_OUTPUTS.items()}
        if geojson_path:
            outputs["VECTORS"] = self.copy_vectors(geojson_path, tr("pixels"), parameters, context)
        return {"OUTPUT": output_path, **outputs}
