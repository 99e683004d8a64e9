"""The base class of the algorithms that take a PAN/MS pair, and the pair's shift outputs."""

from __future__ import annotations

import re
from typing import Any

from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingOutputBoolean,
    QgsProcessingOutputString,
    QgsProcessingParameterFile,
    QgsProcessingParameterMultipleLayers,
    QgsProcessingParameterRasterLayer,
    QgsProject,
    QgsRasterLayer,
)

from ..siupan_plugin.layer_sources import build_dataset_name, get_layer_name, resolve_product
from ..siupan_plugin.preselection import guess_input_layers
from ..siupan_plugin.resources import tr
from ..siupan_plugin.styling import Style, copy_layer_style
from .base import Parameters
from .output_layers import OutputLayerAlgorithm
from .parameters import RASTER_TYPE, NumberListOutput, NumberOutput

INPUTS_HELP = """<b>PAN</b> is the high-resolution image. <b>MS</b> is the lower-resolution
multispectral image: one multiband layer, or one layer per band, in order. Alternatively, select a
<b>product</b> as downloaded: its archive, its metadata file, or any image in its directory."""
SHIFT_HELP = """<b>The shift</b> is the translation that aligns the MS with the PAN, in PAN pixels,
x to the right and y down. (2, -1) means 2 pixels right and 1 up."""
MAX_LAYER_NAME_LENGTH = 32  # a longer name in a label widens the dialog
# Removing this from a product's file name leaves the scene name.
PRODUCT_SUFFIX_PATTERN = re.compile(r"(_MTL)?(\.tar)?\.[A-Za-z]{2,4}$")
# Output name -> (output class, key in the engine's result, label).
SHIFT_OUTPUTS = {
    "SHIFT_X": (NumberOutput, "dx", "Shift to the right (PAN pixels)"),
    "SHIFT_Y": (NumberOutput, "dy", "Shift down (PAN pixels)"),
    "UNCERTAINTY": (NumberOutput, "uncertainty", "Uncertainty (PAN pixels, 95%)"),
    "CONFIDENT": (QgsProcessingOutputBoolean, "confident", "The shift is reliable"),
    "LOCAL_RANGE": (NumberOutput, "local_range", "Local shift range (PAN pixels)"),
    "BAND_SHIFTS_X": (NumberListOutput, "band_dx", "Per-band shift to the right"),
    "BAND_SHIFTS_Y": (NumberListOutput, "band_dy", "Per-band shift down"),
}


class PairAlgorithm(OutputLayerAlgorithm):
    """`prepareAlgorithm` sets `input_names` and `engine_options`, the arguments of `run_engine`."""

    def add_pair_parameters(self) -> None:
        self.add_parameter(
            QgsProcessingParameterRasterLayer("PAN", tr("Panchromatic layer (PAN)"), optional=True),
            "The panchromatic band, or a high-resolution multiband image, such as a drone's.",
        )
        self.add_parameter(
            QgsProcessingParameterMultipleLayers(
                "MS", tr("Multispectral layer or bands (MS)"), RASTER_TYPE, optional=True
            ),
            "One multiband layer, or one layer per band, in order.",
        )
        self.add_parameter(
            QgsProcessingParameterFile(
                "PRODUCT",
                tr("Or a product, instead of both layers"),
                optional=True,
                fileFilter=tr("All files (*)"),  # the default filter rejects a directory
            ),
            "An archive, a metadata file or a directory, from Airbus, Maxar, Landsat, Sentinel-2, "
            "Gaofen or another source. To select a directory, select any image in it. "
            "For a STAC item, paste its https:// or s3:// URL.",
        )

    def add_shift_outputs(self) -> None:
        """Declare the outputs that `report_shift` returns."""
        for name, (output_class, _, label) in SHIFT_OUTPUTS.items():
            self.addOutput(output_class(name, tr(label)))

    def add_verdict_output(self) -> None:
        self.addOutput(QgsProcessingOutputString("VERDICT", tr("Verdict")))

    def preselect_layers(self, project: QgsProject) -> None:
        if pair := guess_input_layers(project):
            pan, ms_layers = pair
            self.parameterDefinition("PAN").setGuiDefaultValueOverride(pan.id())
            parameter = self.parameterDefinition("MS")
            parameter.setGuiDefaultValueOverride([layer.id() for layer in ms_layers])
            # The widget shows only the number of selected layers, so the label names them.
            names = ms_layers[0].name()[-MAX_LAYER_NAME_LENGTH:]
            names += ", …" if len(ms_layers) > 1 else ""
            parameter.setDescription(tr("{}; suggested: {}").format(parameter.description(), names))

    def checkParameterValues(
        self, parameters: Parameters, context: QgsProcessingContext
    ) -> tuple[bool, str]:
        try:
            for layer in self._read_input_layers(parameters, context):
                build_dataset_name(layer)
        except QgsProcessingException as error:
            return False, str(error)
        return super().checkParameterValues(parameters, context)

    def prepareAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> bool:
        """Read the layers here, on the main thread; `processAlgorithm` runs on a worker thread."""
        self.pan_crs: QgsCoordinateReferenceSystem | None = None  # None for a product
        self.ms_style: Style | None = None
        if layers := self._read_input_layers(parameters, context):
            pan, *ms_layers = layers
            self.input_names = [build_dataset_name(layer) for layer in layers]
            self.pan_crs, self.scene_name = pan.crs(), get_layer_name(ms_layers[0])
            if len(ms_layers) == 1:
                self.ms_style = copy_layer_style(ms_layers[0])
        else:
            product, name = resolve_product(self.parameterAsFile(parameters, "PRODUCT", context))
            self.input_names = [product]
            self.scene_name = PRODUCT_SUFFIX_PATTERN.sub("", name)
            if parameters.get("PAN") or parameters.get("MS"):
                feedback.pushInfo(tr("The product is used instead of the PAN and MS layers."))
        self.engine_options = self.read_options(parameters, context)
        return True

    def _read_input_layers(
        self, parameters: Parameters, context: QgsProcessingContext
    ) -> list[QgsRasterLayer]:
        """Return the PAN layer followed by the MS layers, or an empty list if PRODUCT is set."""
        if self.parameterAsFile(parameters, "PRODUCT", context):
            return []
        if not (parameters.get("PAN") and parameters.get("MS")):
            raise QgsProcessingException(tr("Select a PAN and an MS layer, or a product."))
        pan = self.read_layer(parameters, "PAN", context)
        return [pan, *self.read_layer_list(parameters, "MS", context)]


def report_shift(result: dict[str, Any], feedback: QgsProcessingFeedback) -> dict[str, Any]:
    """Log the shift in the engine's `result`, and return the values of SHIFT_OUTPUTS."""
    dx, dy, band_shifts = result["dx"], result["dy"], result["band_shifts"]
    direction_x = tr("left") if dx < 0 else tr("right")
    direction_y = tr("up") if dy < 0 else tr("down")
    message = tr("Shift ({:.2f}, {:.2f}): the MS moves {:.2f} PAN pixels {} and {:.2f} {}.")
    feedback.pushInfo(message.format(dx, dy, abs(dx), direction_x, abs(dy), direction_y))
    shifts_by_band = {band: tuple(shift) for band, shift in enumerate(band_shifts, 1) if shift}
    if len(set(shifts_by_band.values())) > 1:
        items = (f"{band} ({x:.2f}, {y:.2f})" for band, (x, y) in shifts_by_band.items())
        feedback.pushInfo(tr("Per-band shifts: {}.").format(", ".join(items)))
    if result["local_range"]:
        message = tr("The shift varies by {:.1f} PAN pixels across the scene.")
        feedback.pushInfo(message.format(result["local_range"]))
    # Flat lists, because QGIS's log omits nested ones.
    band_dx, band_dy = map(list, zip(*(shift or (None, None) for shift in band_shifts)))
    values = {**result, "band_dx": band_dx, "band_dy": band_dy}
    return {name: values[key] for name, (_, key, _) in SHIFT_OUTPUTS.items()}
