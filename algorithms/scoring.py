"""The base class of the algorithms that score fused images and write an HTML report."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingOutputBoolean,
    QgsProcessingParameterFileDestination,
    QgsProcessingParameterString,
)

from ..siupan_plugin.engine import run_engine
from ..siupan_plugin.resources import tr
from .base import Parameters
from .pair import PairAlgorithm


class ScoringAlgorithm(PairAlgorithm):
    """A subclass's `ID` must equal the name of its engine command."""

    def add_report_parameters(self, report_help: str) -> None:
        self.add_parameter(
            QgsProcessingParameterString(
                "FUSED_BANDS", tr("MS bands in the fused image (default: all)"), optional=True
            ),
            "If the fused image contains a subset of the MS bands: their numbers, such as 3,2,1.",
            advanced=True,
        )
        self.add_parameter(
            QgsProcessingParameterFileDestination(
                "REPORT", tr("Report"), tr("HTML files (*.html)"), optional=True
            ),
            report_help,
        )
        self.addOutput(QgsProcessingOutputBoolean("MATCHED", tr("The images show the same area")))
        self.add_verdict_output()

    def report_scores(
        self, result: dict[str, Any], feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        """Return the score outputs from the engine's `result`, and optionally log them."""
        raise NotImplementedError

    def processAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        report_path = self.parameterAsFileOutput(parameters, "REPORT", context)
        bands = self.parameterAsString(parameters, "FUSED_BANDS", context).strip()
        options = {**self.engine_options, "--fused-bands": bands, "--report": report_path}
        result = run_engine(self.ID, self.input_names, options, feedback)
        outputs = self.report_scores(result, feedback)
        (feedback.pushInfo if result["matched"] else feedback.pushWarning)(result["verdict"])
        outputs |= {"MATCHED": result["matched"], "VERDICT": result["verdict"]}
        return {**outputs, "REPORT": report_path} if report_path else outputs
