"""The "Assess fusion quality" algorithm."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingParameterRasterLayer,
    QgsProject,
)

from ..siupan_core.options import PairOptions
from ..siupan_plugin.preselection import guess_fused_layer
from ..siupan_plugin.resources import tr
from .base import Parameters
from .pair import INPUTS_HELP
from .scoring import ScoringAlgorithm

NO_REFERENCE_METRICS = {
    "detail": "Detail",
    "colour": "Colour",
    "d_lambda": "D_λ",
    "d_s": "D_s",
    "qnr": "QNR",
    "hqnr": "HQNR",
}
REFERENCE_METRICS = {"ergas": "ERGAS", "sam": "SAM", "ssim": "SSIM", "scc": "SCC", "q2n": "Q2n"}
# Output name -> (group in the engine's result, key in that group, label).
METRIC_OUTPUTS = {
    f"{prefix}{key.upper()}": (group, key, f"{label}, {group_label}")
    for group, prefix, group_label, metrics in (
        ("corrected", "", "shift corrected", NO_REFERENCE_METRICS),
        ("original", "ORIGINAL_", "original pair", NO_REFERENCE_METRICS),
        ("baseline", "BASELINE_", "interpolation baseline", NO_REFERENCE_METRICS),
        ("reference", "", "against the reference", REFERENCE_METRICS),
    )
    for key, label in metrics.items()
}


class Assess(ScoringAlgorithm):
    ID = "assess"
    TITLE = "Assess fusion quality"
    SUMMARY = "Scores any tool's pansharpened image and writes a report."
    TAGS = ("quality", "score", "validate", "ergas", "qnr", "report")
    HELP = f"""Scores a <b>fused layer</b> from any tool against its PAN/MS pair, and writes a
    <b>report</b> that opens in the Results Viewer.

    {INPUTS_HELP}

    <b>Detail</b> measures how much of the PAN's spatial detail is present, and <b>colour</b> the
    spectral fidelity to the MS. Their ideal value is 1, as for QNR and HQNR; that of D_λ and D_s is
    0. Each is reported with the shift corrected, for the original pair, and for an interpolation
    baseline.

    A <b>reference</b>, under Advanced, is a ground-truth MS at the PAN's resolution. It adds ERGAS
    and SAM (ideal value 0) and SSIM, SCC and Q2n (ideal value 1)."""

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_pair_parameters()
        self.add_parameter(
            QgsProcessingParameterRasterLayer("FUSED", tr("Fused layer")),
            "The pansharpened image to score.",
        )
        self.add_parameter(
            QgsProcessingParameterRasterLayer("REFERENCE", tr("Reference layer"), optional=True),
            "The ground-truth MS at the PAN's resolution, as in a reduced-resolution test.",
            advanced=True,
        )
        self.add_options(PairOptions)
        self.add_report_parameters("A self-contained page with the scores, crops and shift map.")
        self.add_number_outputs({name: label for name, (_, _, label) in METRIC_OUTPUTS.items()})

    def preselect_layers(self, project: QgsProject) -> None:
        super().preselect_layers(project)
        if layer := guess_fused_layer(project):
            self.parameterDefinition("FUSED").setGuiDefaultValueOverride(layer.id())

    def prepareAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> bool:
        super().prepareAlgorithm(parameters, context, feedback)
        for flag, name in (("--fused", "FUSED"), ("--reference", "REFERENCE")):
            self.engine_options[flag] = self.read_dataset_name(parameters, name, context)
        return True

    def report_scores(
        self, result: dict[str, Any], feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        outputs = METRIC_OUTPUTS.items()
        return {name: result[group][key] for name, (group, key, _) in outputs if result[group]}
