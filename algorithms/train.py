"""The "Train SIUPan" algorithm."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingOutputString,
    QgsProcessingParameterFile,
    QgsProcessingParameterFileDestination,
)

from ..siupan_core.options import WEIGHTS_FILES, TrainOptions
from ..siupan_plugin.engine import run_engine
from ..siupan_plugin.resources import tr
from .base import Parameters, SiupanAlgorithm

# Output name -> label. The key in the engine's result is the lowercase name.
NUMBER_OUTPUTS = {
    "STEPS": "Training steps",
    "SCORE": "Validation error of the trained weights",
    "BUNDLED_SCORE": "Validation error of the bundled weights",
}


class Train(SiupanAlgorithm):
    ID = "train"
    TITLE = "Train SIUPan"
    SUMMARY = "Fine-tunes the model on your own PAN/MS pairs, without ground truth."
    TAGS = ("training", "weights", "fine-tune")
    MANUAL_PAGE = "training.md"
    BASIC_OPTIONS = ("minutes",)
    HELP = """Fine-tunes the model on your own imagery. It requires no ground truth, and is
    optional: "SIUPan fuse" includes trained weights.

    The <b>training directory</b> contains a pair named pan and ms (such as pan.tif and ms.tif), or
    subdirectories that each contain one. Training stops after the specified <b>time</b>.

    The log reports whether the new <b>weights</b> or the bundled ones score better on held-out
    windows of your images. To use the new ones, select them under Advanced in "SIUPan fuse".

    Save the weights to a permanent file: running again with the same file resumes a cancelled
    run."""

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_parameter(
            QgsProcessingParameterFile(
                "FOLDER", tr("Training directory"), QgsProcessingParameterFile.Behavior.Folder
            ),
            "Contains pan.* and ms.*, or subdirectories that do.",
        )
        self.add_options(TrainOptions)
        self.add_parameter(
            QgsProcessingParameterFileDestination("OUTPUT", tr("Weights"), WEIGHTS_FILES),
            "Checkpoints are written to the same directory.",
        )
        self.add_number_outputs(NUMBER_OUTPUTS)
        self.addOutput(
            QgsProcessingOutputString("BETTER", tr("Better weights (trained or bundled)"))
        )

    def processAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        output_path = self.parameterAsFileOutput(parameters, "OUTPUT", context)
        options = {"-o": output_path, **self.read_options(parameters, context)}
        directory = self.parameterAsFile(parameters, "FOLDER", context)
        result = run_engine("train", [directory], options, feedback)
        message = tr("The {} weights are better on the held-out windows.")
        feedback.pushInfo(message.format(tr(result["better"])))
        outputs = {name: result[name.lower()] for name in (*NUMBER_OUTPUTS, "BETTER")}
        return {"OUTPUT": output_path, **outputs}
