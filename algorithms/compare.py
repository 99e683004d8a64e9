"""The "Compare fusion methods" algorithm."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsFeatureRequest,
    QgsProcessing,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingOutputString,
    QgsProcessingParameterFeatureSource,
    QgsProcessingParameterMultipleLayers,
)

from ..siupan_core.options import FuseOptions
from ..siupan_plugin.layer_sources import build_dataset_name, format_crs
from ..siupan_plugin.resources import tr
from .base import Parameters
from .pair import INPUTS_HELP
from .parameters import RASTER_TYPE
from .scoring import ScoringAlgorithm

METHOD_LABELS = {
    "siupan": "SIUPan",
    "gsa": "GSA",
    "brovey": "Brovey",
    "interpolation": "Interpolation",
}


class Compare(ScoringAlgorithm):
    ID = "compare"
    TITLE = "Compare fusion methods"
    SUMMARY = "Tests SIUPan and classical methods on your own pair, and writes a report."
    TAGS = ("benchmark", "validate", "wald", "brovey", "gram-schmidt", "report")
    HELP = f"""Shows which method is the most accurate on your own imagery, by Wald's protocol:
    regions of the pair are downsampled, so that the original MS is the reference, and fused by
    SIUPan, GSA, Brovey and interpolation. The <b>report</b> opens in the Results Viewer with a
    verdict, side-by-side crops and an error map.

    {INPUTS_HELP}

    <b>Fused layers from other tools</b> are scored with them at full resolution. The crops show
    varied, cloud-free regions, unless you specify <b>crop centres</b>."""

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_pair_parameters()
        self.add_parameter(
            QgsProcessingParameterMultipleLayers(
                "FUSED", tr("Fused layers from other tools"), RASTER_TYPE, optional=True
            ),
            "Pansharpened images of the same pair, to score with the built-in methods.",
        )
        point_type = QgsProcessing.SourceType.TypeVectorPoint
        self.add_parameter(
            QgsProcessingParameterFeatureSource(
                "PLACES", tr("Crop centres"), [point_type], optional=True
            ),
            "The report shows a crop around each point.",
        )
        self.add_options(FuseOptions, exclude=("method", "bands"))
        self.add_report_parameters("A self-contained page with the verdict, scores and crops.")
        self.addOutput(QgsProcessingOutputString("BEST", tr("The most accurate method")))
        self.add_number_outputs(
            {f"{key.upper()}_ERGAS": f"ERGAS of {label}" for key, label in METHOD_LABELS.items()}
        )

    def prepareAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> bool:
        super().prepareAlgorithm(parameters, context, feedback)
        fused_layers = self.read_layer_list(parameters, "FUSED", context)
        self.engine_options["--fused"] = [build_dataset_name(layer) for layer in fused_layers]
        if parameters.get("PLACES"):
            self.engine_options |= self._read_point_options(parameters, context)
        return True

    def _read_point_options(
        self, parameters: Parameters, context: QgsProcessingContext
    ) -> dict[str, Any]:
        """Return the points in the PAN layer's CRS or, for a product, in their own CRS."""
        source = self.read_feature_source(parameters, "PLACES", context)
        crs = source.sourceCrs() if self.pan_crs is None else self.pan_crs
        request = QgsFeatureRequest().setDestinationCrs(crs, context.transformContext())
        geometries = [feature.geometry() for feature in source.getFeatures(request)]
        points = [point for geometry in geometries for point in geometry.vertices()]
        return {
            "--at": [(point.x(), point.y()) for point in points],
            "--at-crs": format_crs(crs) if self.pan_crs is None else None,
        }

    def report_scores(
        self, result: dict[str, Any], feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        outputs = {"BEST": result["best"]}
        for row in result["reduced"]:
            if row["shift_corrected"]:
                outputs[f"{row['method'].upper()}_ERGAS"] = row["ergas"]
                message, label = tr("{}: ERGAS {:.2f}, SAM {:.2f}°"), METHOD_LABELS[row["method"]]
                feedback.pushInfo(message.format(tr(label), row["ergas"], row["sam"]))
        return outputs
