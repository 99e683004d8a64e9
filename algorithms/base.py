"""The base class of every SIUPan algorithm."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from qgis.core import (
    NULL,
    QgsMapLayer,
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeatureSource,
    QgsProcessingParameterDefinition,
    QgsProject,
    QgsRasterLayer,
    QgsVectorLayer,
)
from qgis.PyQt.QtGui import QIcon

from ..siupan_core.options import Kind, Option, Options, declarations
from ..siupan_plugin.layer_sources import (
    build_dataset_name,
    export_polygons,
    format_crs,
    redact_secrets,
)
from ..siupan_plugin.resources import get_help_url, get_icon_path, load_icon, tr
from .parameters import INTEGER_TYPE, NumberOutput, create_parameter, format_option_help

Parameters = dict[str, Any]
Flag = QgsProcessingParameterDefinition.Flag

COMMON_TAGS = ("pansharpen", "pan-sharpen", "pansharpening", "panchromatic", "fusion")
# Listed last in the dialog.
RARELY_USED_OPTIONS = (
    "weights",
    "steps",
    "seed",
    "precision",
    "device",
    "threads",
    "tile_size",
    "creation_options",
)


def _format_redacted_value(
    parameter: QgsProcessingParameterDefinition, value: Any, context: QgsProcessingContext
) -> str:
    """Replaces `valueAsPythonString`, with which QGIS writes a value to its log and history."""
    return redact_secrets(type(parameter).valueAsPythonString(parameter, value, context))


class SiupanAlgorithm(QgsProcessingAlgorithm):
    """An algorithm that converts its parameters into one `siupan` command."""

    ID: ClassVar[str]
    TITLE: ClassVar[str]
    SUMMARY: ClassVar[str]
    HELP: ClassVar[str]
    TAGS: ClassVar[tuple[str, ...]] = ()
    MANUAL_PAGE: ClassVar[str] = "qgis.md"  # opened by the Help button
    BASIC_OPTIONS: ClassVar[tuple[str, ...]] = ()  # engine options shown outside Advanced

    def __init__(self) -> None:
        super().__init__()
        self._input_options: list[Option] = []

    def name(self) -> str:
        return self.ID

    def displayName(self) -> str:
        return tr(self.TITLE)

    def shortDescription(self) -> str:
        return tr(self.SUMMARY)

    def shortHelpString(self) -> str:
        # QGIS starts a paragraph at each newline.
        return "\n".join(tr(" ".join(paragraph.split())) for paragraph in self.HELP.split("\n\n"))

    def helpUrl(self) -> str:
        return get_help_url(self.MANUAL_PAGE)

    def tags(self) -> list[str]:
        return [tr(tag) for tag in (*COMMON_TAGS, *self.TAGS)]

    def icon(self) -> QIcon:
        return load_icon(self.ID)

    def svgIconPath(self) -> str:
        return get_icon_path(self.ID)

    def createInstance(self) -> SiupanAlgorithm:
        return type(self)()

    def asMap(self, parameters: Parameters, context: QgsProcessingContext) -> Parameters:
        """QGIS stores this and the command below in its history."""
        return redact_secrets(super().asMap(parameters, context))

    def asQgisProcessCommand(
        self, parameters: Parameters, context: QgsProcessingContext
    ) -> tuple[str, bool]:
        return redact_secrets(super().asQgisProcessCommand(parameters, context))

    def createCustomParametersWidget(self, parent: Any = None) -> None:
        """Set the GUI defaults, and return None so that QGIS builds its standard dialog.

        QGIS calls this only on a dialog's own instance, so scripts and models are unaffected.
        """
        self.preselect_layers(QgsProject.instance())
        for parameter in self.parameterDefinitions():
            # "[optional]" beside a default value would suggest that the value can be removed.
            if parameter.defaultValueForGui() not in (None, NULL):
                parameter.setFlags(parameter.flags() & ~Flag.FlagOptional)

    def preselect_layers(self, project: QgsProject) -> None:
        """Set the GUI defaults of the layer parameters. Subclasses override this."""

    def add_parameter(
        self, parameter: QgsProcessingParameterDefinition, help_text: str, *, advanced: bool = False
    ) -> None:
        if advanced:
            parameter.setFlags(parameter.flags() | Flag.FlagAdvanced)
        parameter.setHelp(tr(help_text))
        parameter.valueAsPythonString = partial(_format_redacted_value, parameter)
        self.addParameter(parameter)

    def add_options(self, *option_classes: type[Options], exclude: Container[str] = ()) -> None:
        """Add a parameter for each engine option. `read_options` returns their values."""
        fields = (field for option_class in option_classes for field in declarations(option_class))
        for name, option, default in sorted(fields, key=lambda f: f[0] in RARELY_USED_OPTIONS):
            if name not in exclude and option.kind is not Kind.NUMBERS:
                parameter, help_text = create_parameter(option, default), format_option_help(option)
                self.add_parameter(parameter, help_text, advanced=name not in self.BASIC_OPTIONS)
                if option.kind is not Kind.OUTPUT_FILE:
                    self._input_options.append(option)

    def add_number_outputs(self, labels: dict[str, str]) -> None:
        for name, label in labels.items():
            self.addOutput(NumberOutput(name, tr(label)))

    def read_options(self, parameters: Parameters, context: QgsProcessingContext) -> dict[str, Any]:
        """Return the values of the input parameters from `add_options`, by command-line flag."""

        def read_value(name: str, kind: Kind) -> Any:
            if kind is Kind.FLAG:
                return self.parameterAsBoolean(parameters, name, context)
            if kind in (Kind.INTEGER, Kind.NUMBER):
                return self.read_number(parameters, name, context)
            if kind is Kind.CRS:
                return self.read_crs(parameters, name, context)
            if kind in (Kind.RASTER, Kind.VECTOR):
                return self.read_dataset_name(parameters, name, context)
            text = self.parameterAsString(parameters, name, context).strip()
            return [item.strip() for item in text.split("|")] if kind is Kind.KEY_VALUES else text

        options = self._input_options
        return {option.flag: read_value(option.parameter, option.kind) for option in options}

    def read_number(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> float | None:
        """Return None if the parameter is unset, where QGIS's own accessors return 0."""
        if not self.parameterAsString(parameters, name, context):
            return None
        is_integer = self.parameterDefinition(name).dataType() == INTEGER_TYPE
        accessor = self.parameterAsInt if is_integer else self.parameterAsDouble
        return accessor(parameters, name, context)

    def read_crs(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> str | None:
        """Return None if the parameter is unset, and raise if QGIS does not know the CRS."""
        crs, value = self.parameterAsCrs(parameters, name, context), parameters.get(name)
        if value and isinstance(value, str) and not crs.isValid():
            message = tr("{} must be a CRS such as EPSG:32631, got {}.")
            raise QgsProcessingException(message.format(name, value))
        return format_crs(crs) if crs.isValid() else None

    def read_dataset_name(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> str | None:
        """Return the dataset name of a raster or polygon parameter, or None if it is unset."""
        if not parameters.get(name):
            return None
        if self.parameterDefinition(name).type() == "source":
            return export_polygons(self.read_feature_source(parameters, name, context), context)
        layer = self.read_layer(parameters, name, context)
        if isinstance(layer, QgsVectorLayer):
            return export_polygons(QgsProcessingFeatureSource(layer, context), context)
        return build_dataset_name(layer)

    def read_layer(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> QgsMapLayer:
        is_raster = self.parameterDefinition(name).type() == "raster"
        accessor = self.parameterAsRasterLayer if is_raster else self.parameterAsLayer
        if (layer := accessor(parameters, name, context)) is None:
            raise QgsProcessingException(redact_secrets(self.invalidRasterError(parameters, name)))
        return layer

    def read_layer_list(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> list[QgsRasterLayer]:
        """Raise if a layer fails to load, which `parameterAsLayerList` would silently omit."""
        value, layers = parameters.get(name), self.parameterAsLayerList(parameters, name, context)
        if len(layers) < (len(value) if isinstance(value, list) else bool(value)):
            message = tr("Could not load every {} layer in {}. Check that each is a raster.")
            raise QgsProcessingException(message.format(name, redact_secrets(value)))
        return layers

    def read_feature_source(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> QgsProcessingFeatureSource:
        if (source := self.parameterAsSource(parameters, name, context)) is None:
            raise QgsProcessingException(self.invalidSourceError(parameters, name))
        return source

    def read_geotiff_path(
        self, parameters: Parameters, name: str, context: QgsProcessingContext
    ) -> str:
        """Return an output path. If called before `processAlgorithm`, QGIS does not load it."""
        path = self.parameterAsOutputLayer(parameters, name, context)
        if path and Path(path).suffix.lower() not in (".tif", ".tiff"):
            message = tr("SIUPan writes GeoTIFF, so {} must end in .tif or .tiff, got {}.")
            raise QgsProcessingException(message.format(name, path))
        return path
