"""Renderers for the output layers."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from qgis.core import (
    Qgis,
    QgsArrowSymbolLayer,
    QgsColorRampShader,
    QgsContrastEnhancement,
    QgsFillSymbol,
    QgsGeometryGeneratorSymbolLayer,
    QgsLineSymbol,
    QgsMapLayer,
    QgsMapLayerLegendUtils,
    QgsMultiBandColorRenderer,
    QgsPalettedRasterRenderer,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingLayerPostProcessorInterface,
    QgsRasterLayer,
    QgsRasterShader,
    QgsRuleBasedRenderer,
    QgsSingleBandGrayRenderer,
    QgsSingleBandPseudoColorRenderer,
    QgsVectorLayer,
)
from qgis.PyQt.QtGui import QColor

from .resources import tr

Style = Callable[[QgsMapLayer], None]

OUTPUT_LAYER_PROPERTY = "siupan/result"  # excludes a layer from the dialog's input preselection
MAX_ARROW_LENGTH_MM = 7
RGB_INTERPRETATIONS = (
    Qgis.RasterColorInterpretation.RedBand,
    Qgis.RasterColorInterpretation.GreenBand,
    Qgis.RasterColorInterpretation.BlueBand,
)
# The expected error of a good fusion depends on the scene's texture: its 90th percentile is about
# 4% for Landsat and 20% for a city in WorldView-2. The upper bound of each class is therefore a
# quantile of the layer, clamped so that a small error is never highlighted and a large one always
# is. Each row is (quantile, minimum percent, maximum percent).
ERROR_CLASS_BOUNDS = ((0.9, 5, 25), (0.97, 10, 35), (0.995, 20, 50))
ERROR_CLASS_COLORS = ("#00ffffb2", "#90fecc5c", "#c0fd8d3c", "#e0e31a1c")  # #AARRGGBB
ERROR_SAMPLE_SIZE = 256  # rows and columns from which the quantiles are computed
# The quality flags, least significant bit first. A pixel has the color of its lowest set bit.
FLAG_COLORS = {
    "unmatched": "#e31a1c",
    "saturated": "#ffd92f",
    "masked": "#1f78b4",
    "clipped": "#b15bd6",
    "moving": "#00d7c0",
}


def style_output_layer(layer: QgsMapLayer, style: Style) -> None:
    """Apply `style` to `layer`, and mark the layer as an output."""
    style(layer)
    layer.setCustomProperty(OUTPUT_LAYER_PROPERTY, True)
    layer.emitStyleChanged()
    layer.triggerRepaint()
    if isinstance(layer.renderer(), QgsMultiBandColorRenderer):
        _relabel_rgb_legend(layer)


def _relabel_rgb_legend(layer: QgsRasterLayer) -> None:
    """Omit the bands' color interpretations from the legend unless they match the swatches.

    The output inherits the MS's tags, which often describe a blue, green, red file as RGB.
    """
    renderer, provider = layer.renderer(), layer.dataProvider()
    bands = renderer.redBand(), renderer.greenBand(), renderer.blueBand()
    if tuple(map(provider.colorInterpretation, bands)) == RGB_INTERPRETATIONS:
        return

    def reset_labels() -> None:
        layer.rendererChanged.disconnect(reset_labels)
        _set_legend_labels(layer, [""] * len(bands))

    _set_legend_labels(layer, [provider.generateBandName(band) for band in bands])
    layer.rendererChanged.connect(reset_labels)


def _set_legend_labels(layer: QgsMapLayer, labels: list[str]) -> None:
    """Override the labels of the legend items. An empty label restores the default."""
    project = layer.project()
    node = project.layerTreeRoot().findLayer(layer) if project else None
    if node is not None:
        for index, label in enumerate(labels):
            QgsMapLayerLegendUtils.setLegendNodeUserLabel(node, index, label)
        layer.legend().itemsChanged.emit()


class StylePostProcessor(QgsProcessingLayerPostProcessorInterface):
    """Applies `style` to the layer that `details` describes, after QGIS has loaded it."""

    # QGIS owns only the C++ object, and silently skips one whose wrapper was garbage-collected.
    _pending_instances: ClassVar[set[StylePostProcessor]] = set()

    def __init__(self, details: QgsProcessingContext.LayerDetails, style: Style) -> None:
        super().__init__()
        self._style = style
        self._pending_instances.add(self)
        details.setPostProcessor(self)

    def postProcessLayer(
        self, layer: QgsMapLayer, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> None:
        style_output_layer(layer, self._style)
        self._pending_instances.discard(self)


def copy_layer_style(ms: QgsRasterLayer) -> Style | None:
    """Return a snapshot of the style of `ms`, or None if it has QGIS's default band selection."""
    if ms.renderer() is None:
        return None
    renderer = ms.renderer().clone()
    renderer.setAlphaBand(-1)
    if renderer.usesBands() in ([1], [1, 2], [1, 2, 3]):
        return None
    raster_filters = [ms.brightnessFilter().clone(), ms.hueSaturationFilter().clone()]

    def apply_style(layer: QgsRasterLayer) -> None:
        if max(renderer.usesBands(), default=0) <= layer.bandCount():
            _set_renderer(layer, renderer.clone())
            for raster_filter in raster_filters:
                layer.pipe().set(raster_filter.clone())

    return apply_style


def create_display_style(display: Mapping[str, Any]) -> Style:
    """Return a style with the bands, stretch and gamma in `display`, from the engine's result."""

    def apply_style(layer: QgsRasterLayer) -> None:
        provider, bands = layer.dataProvider(), display["bands"]
        stretches = []
        for band, black, white in zip(bands, display["black"], display["white"]):
            # `display` has stored values, but QGIS renders them with the scale and offset applied.
            scale, offset = provider.bandScale(band), provider.bandOffset(band)
            stretch = QgsContrastEnhancement(provider.dataType(band))
            stretch.setContrastEnhancementAlgorithm(
                QgsContrastEnhancement.ContrastEnhancementAlgorithm.StretchToMinimumMaximum
            )
            stretch.setMinimumValue(black * scale + offset)
            stretch.setMaximumValue(white * scale + offset)
            stretches.append(stretch)
        if len(bands) == 1:
            renderer = QgsSingleBandGrayRenderer(provider, *bands)
            renderer.setContrastEnhancement(*stretches)
        else:
            renderer = QgsMultiBandColorRenderer(provider, *bands, *stretches)
        _set_renderer(layer, renderer)
        layer.brightnessFilter().setGamma(display["gamma"])

    return apply_style


def _set_renderer(layer: QgsRasterLayer, renderer: Any) -> None:
    # Use the output's own alpha band: an MS's near-infrared band is often mistagged as alpha.
    renderer.setAlphaBand(layer.renderer().alphaBand())
    layer.setRenderer(renderer)


def apply_quality_style(layer: QgsRasterLayer) -> None:
    """Render the expected error, and add a second named style that renders the flags."""
    style_manager = layer.styleManager()
    style_manager.reset()
    style_manager.renameStyle(style_manager.currentStyle(), tr("Expected error"))
    layer.setCustomProperty(OUTPUT_LAYER_PROPERTY, True)  # custom properties are per style
    layer.setRenderer(_create_flags_renderer(layer))
    style_manager.addStyleFromLayer(tr("Flags"))
    layer.setRenderer(_create_error_renderer(layer))


def _create_error_renderer(layer: QgsRasterLayer) -> QgsSingleBandPseudoColorRenderer:
    bounds = _compute_error_bounds(layer)
    labels = [tr("up to {:.0%}").format(bound) for bound in bounds]
    labels.append(tr("over {:.0%}").format(bounds[-1]))
    ramp = QgsColorRampShader(0, bounds[-1], None, QgsColorRampShader.Type.Discrete)
    ramp.setColorRampItemList(
        [
            QgsColorRampShader.ColorRampItem(bound, QColor(color), label)
            for bound, color, label in zip([*bounds, math.inf], ERROR_CLASS_COLORS, labels)
        ]
    )
    shader = QgsRasterShader()
    shader.setRasterShaderFunction(ramp)
    return QgsSingleBandPseudoColorRenderer(layer.dataProvider(), 1, shader)


def _compute_error_bounds(layer: QgsRasterLayer) -> list[float]:
    """Return the upper bound of each class but the last, as increasing multiples of 0.01."""
    width, height = min(layer.width(), ERROR_SAMPLE_SIZE), min(layer.height(), ERROR_SAMPLE_SIZE)
    block = layer.dataProvider().block(1, layer.extent(), width, height)
    errors = sorted(filter(math.isfinite, array("f", bytes(block.data())))) or [0.0]
    bounds, percent = [], 0
    for quantile, min_percent, max_percent in ERROR_CLASS_BOUNDS:
        quantile_percent = round(100 * errors[int(quantile * len(errors))])
        percent = min(max(quantile_percent, min_percent, percent + 1), max_percent)
        bounds.append(percent / 100)
    return bounds


def _create_flags_renderer(layer: QgsRasterLayer) -> QgsPalettedRasterRenderer:
    classes = []
    for value in range(1, 2 ** len(FLAG_COLORS)):
        names = [name for bit, name in enumerate(FLAG_COLORS) if value >> bit & 1]
        color, label = QColor(FLAG_COLORS[names[0]]), ", ".join(map(tr, names))
        classes.append(QgsPalettedRasterRenderer.Class(value, color, label))
    return QgsPalettedRasterRenderer(layer.dataProvider(), 2, classes)


def apply_arrow_style(layer: QgsVectorLayer, unit: str) -> None:
    """Draw the shift vectors at a fixed screen scale; at map scale they would be invisible."""
    max_length = max((feature["length"] for feature in layer.getFeatures()), default=0) or 1
    arrow = QgsArrowSymbolLayer()
    arrow.setArrowStartWidth(0.6)
    arrow.setArrowWidth(0.6)
    arrow.setHeadLength(2)
    arrow.setHeadThickness(1.2)
    fill_properties = {"color": "gold", "outline_color": "black", "outline_width": "0.15"}
    arrow.setSubSymbol(QgsFillSymbol.createSimple(fill_properties))
    screen_length = f'{MAX_ARROW_LENGTH_MM / max_length} * "length"'
    generator = QgsGeometryGeneratorSymbolLayer.create(
        {"geometryModifier": f"extend($geometry, 0, {screen_length} - length($geometry))"}
    )
    generator.setUnits(Qgis.RenderUnit.Millimeters)
    generator.setSymbolType(Qgis.SymbolType.Line)
    generator.setSubSymbol(QgsLineSymbol([arrow]))
    renderer = QgsRuleBasedRenderer(QgsLineSymbol([generator]))
    label = tr("Longest arrow: {:.2f} {}").format(max_length, unit)
    renderer.rootRule().children()[0].setLabel(label)
    layer.setRenderer(renderer)
