"""Processing parameters, derived from the engine's option declarations, and number outputs."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessing,
    QgsProcessingContext,
    QgsProcessingOutputNumber,
    QgsProcessingOutputVariant,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterCrs,
    QgsProcessingParameterDefinition,
    QgsProcessingParameterEnum,
    QgsProcessingParameterFeatureSource,
    QgsProcessingParameterFile,
    QgsProcessingParameterMapLayer,
    QgsProcessingParameterNumber,
    QgsProcessingParameterRasterDestination,
    QgsProcessingParameterRasterLayer,
    QgsProcessingParameterString,
)

from ..siupan_core.options import Kind, Option
from ..siupan_plugin.resources import tr

INTEGER_TYPE = QgsProcessingParameterNumber.Type.Integer
DOUBLE_TYPE = QgsProcessingParameterNumber.Type.Double
RASTER_TYPE = QgsProcessing.SourceType.TypeRaster
POLYGON_TYPE = QgsProcessing.SourceType.TypeVectorPolygon
SIGNIFICANT_DIGITS = 4  # not decimal places: a shift in degrees is about 1e-6


class NumberOutput(QgsProcessingOutputNumber):
    """Rounded in the log. Models and scripts receive the exact value."""

    def valueAsString(self, value: Any, context: QgsProcessingContext) -> tuple[str, bool]:
        return super().valueAsString(_round_float(value), context)


class NumberListOutput(QgsProcessingOutputVariant):
    def valueAsString(self, value: Any, context: QgsProcessingContext) -> tuple[str, bool]:
        if isinstance(value, list):
            value = [_round_float(item) for item in value]
        return super().valueAsString(value, context)


def _round_float(value: Any) -> Any:
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value


def create_parameter(option: Option, default: Any) -> QgsProcessingParameterDefinition:
    """Return an optional parameter that has the engine's default as its value or in its label."""
    name, label, kind = option.parameter, tr(option.label), option.kind
    if option.unset:
        label = tr("{} (default: {})").format(label, tr(option.unset))
    if kind is Kind.FLAG:
        return QgsProcessingParameterBoolean(name, label, default)
    if kind is Kind.FILE:
        return QgsProcessingParameterFile(name, label, optional=True, fileFilter=option.file_filter)
    if kind is Kind.OUTPUT_FILE:
        return QgsProcessingParameterRasterDestination(
            name, label, optional=True, createByDefault=False
        )
    if kind is Kind.CRS:
        return QgsProcessingParameterCrs(name, label, optional=True)
    if kind is Kind.RASTER and not option.accepts_polygons:
        return QgsProcessingParameterRasterLayer(name, label, optional=True)
    if kind is Kind.RASTER:
        layer_types = [RASTER_TYPE, POLYGON_TYPE]
        return QgsProcessingParameterMapLayer(name, label, optional=True, types=layer_types)
    if kind is Kind.VECTOR:
        return QgsProcessingParameterFeatureSource(name, label, [POLYGON_TYPE], optional=True)
    if kind is Kind.NUMBER:
        return QgsProcessingParameterNumber(name, label, DOUBLE_TYPE, default, optional=True)
    if kind is Kind.INTEGER:
        minimum = option.limits[0] if option.limits else 0
        return QgsProcessingParameterNumber(
            name, label, INTEGER_TYPE, default, optional=True, minValue=minimum
        )
    if choices := list(option.choices or option.suggestions):
        return QgsProcessingParameterEnum(
            name, label, choices, defaultValue=default, optional=True, usesStaticStrings=True
        )
    return QgsProcessingParameterString(name, label, optional=True)


def format_option_help(option: Option) -> str:
    suffix = " " + tr("Separate multiple options with |.") if option.kind is Kind.KEY_VALUES else ""
    return tr(option.help) + suffix
