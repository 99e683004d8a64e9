"""The example Processing model in the Toolbox."""

from __future__ import annotations

from typing import Any

from qgis.core import QgsProcessingContext, QgsProcessingFeedback, QgsProcessingModelAlgorithm

from .resources import RESOURCE_DIRECTORY, tr


class ExampleModel(QgsProcessingModelAlgorithm):
    """Also returns the model's scalar outputs; QGIS itself returns only files and layers."""

    def __init__(self) -> None:
        super().__init__()
        self.fromFile(str(RESOURCE_DIRECTORY / "shift-fuse-assess.model3"))
        self.setGroup(tr("Examples"))
        # Model output name -> (child algorithm id, child output name).
        self._scalar_outputs: dict[str, tuple[str, str]] = {}
        for child_id, child in self.childAlgorithms().items():
            for label, output in child.modelOutputs().items():
                name = self.safeName(label)
                # child.algorithm() is None while the provider is still loading.
                if child.algorithm() and not self.outputDefinition(name):
                    definition = child.algorithm().outputDefinition(output.childOutputName())
                    self.addOutput(type(definition)(name, label))
                    self._scalar_outputs[name] = child_id, output.childOutputName()

    def createInstance(self) -> ExampleModel:
        return ExampleModel()

    def processAlgorithm(
        self,
        parameters: dict[str, Any],
        context: QgsProcessingContext,
        feedback: QgsProcessingFeedback,
    ) -> dict[str, Any]:
        results = super().processAlgorithm(parameters, context, feedback)
        child_results = results.get("CHILD_RESULTS", {})  # incomplete after cancellation
        return results | {
            name: child_results.get(child_id, {}).get(output_name)
            for name, (child_id, output_name) in self._scalar_outputs.items()
        }
