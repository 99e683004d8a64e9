"""The base class of the algorithms whose outputs are loaded as named and styled layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from qgis.core import (
    QgsFeatureSink,
    QgsProcessing,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingParameterFeatureSink,
    QgsProcessingUtils,
    QgsVectorLayer,
)

from ..siupan_plugin.reloading import find_layers_by_path
from ..siupan_plugin.resources import tr
from ..siupan_plugin.styling import Style, StylePostProcessor, apply_arrow_style, style_output_layer
from .base import Parameters, SiupanAlgorithm


class OutputLayerAlgorithm(SiupanAlgorithm):
    """A subclass sets `scene_name`, the prefix of its layers' names, in `prepareAlgorithm`."""

    def __init__(self) -> None:
        super().__init__()
        self.scene_name = ""
        self._output_layers: list[tuple[str, str, str, Style]] = []

    def register_output_layer(self, name: str, destination: str, suffix: str, style: Style) -> None:
        """Name the layer of output `name` "<scene> <suffix>" and apply `style` after the run.

        Layers that are registered later are placed higher in the layer tree.
        """
        self._output_layers.append((name, destination, suffix, style))

    def postProcessAlgorithm(
        self, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        """Style the output layers that are already in the project and those that QGIS will load."""
        for index, (name, destination, suffix, style) in enumerate(self._output_layers):
            for layer in find_layers_by_path(context.project(), destination):
                style_output_layer(layer, style)
            if context.willLoadLayerOnCompletion(destination):
                details = context.layerToLoadOnCompletionDetails(destination)
                # Replace only the default name, not one that a model or the user has set.
                if details.name == self.parameterDefinition(name).description():
                    details.name = f"{self.scene_name} {suffix}"
                details.layerSortKey = index
                StylePostProcessor(details, style)
        return {}

    def add_vectors_parameter(self, help_text: str) -> None:
        line_type = QgsProcessing.SourceType.TypeVectorLine
        sink = QgsProcessingParameterFeatureSink(
            "VECTORS", tr("Local shifts"), line_type, optional=True
        )
        self.add_parameter(sink, help_text)

    def create_vectors_path(self, parameters: Parameters, context: QgsProcessingContext) -> str:
        """Return a temporary path for the engine's GeoJSON, or "" if VECTORS is unset."""
        if not parameters.get("VECTORS"):
            return ""
        return QgsProcessingUtils.generateTempFilename("shifts.geojson", context)

    def copy_vectors(
        self, geojson_path: str, unit: str, parameters: Parameters, context: QgsProcessingContext
    ) -> str:
        """Copy the engine's GeoJSON to the sink, which supports any format, and return its id."""
        source = QgsVectorLayer(geojson_path, "shifts", "ogr")
        sink, sink_id = self.parameterAsSink(
            parameters, "VECTORS", context, source.fields(), source.wkbType(), source.crs()
        )
        if not sink.addFeatures(source.getFeatures(), QgsFeatureSink.Flag.FastInsert):
            raise QgsProcessingException(self.writeFeatureError(sink, parameters, "VECTORS"))
        style = partial(apply_arrow_style, unit=unit)
        self.register_output_layer("VECTORS", sink_id, tr("shifts"), style)
        return sink_id
