"""Guess the input layers from the project, as the default values of a dialog."""

from __future__ import annotations

import math
import re
from pathlib import Path

from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsCoordinateTransform,
    QgsCsException,
    QgsProject,
    QgsRasterLayer,
    QgsRectangle,
)

from .styling import OUTPUT_LAYER_PROPERTY

# MS pixel size over PAN pixel size. Sensors have 2 to 6; far more suggests an unrelated layer.
MIN_RATIO, MAX_RATIO = 1.4, 10
MIN_OVERLAP_FRACTION = 0.5  # of the smaller footprint


def guess_input_layers(project: QgsProject) -> tuple[QgsRasterLayer, list[QgsRasterLayer]] | None:
    """Return a PAN layer and the lower-resolution MS layers that overlap it, or None.

    Candidates are ranked by: single-band PAN, then PAN and MS in one directory, then position in
    the layer tree, whose top layers were added last.
    """
    layers = _list_raster_layers(project)
    layers = [layer for layer in layers if not layer.customProperty(OUTPUT_LAYER_PROPERTY)]
    pairs = []
    for pan in layers:
        ratios = {ms: _compute_ratio(pan, ms) for ms in layers}
        candidates = [ms for ms in layers if MIN_RATIO < ratios[ms] < MAX_RATIO]
        candidates.sort(key=lambda ms: round(ratios[ms]))  # Sentinel-2's 20 m before its 60 m
        pairs += [(pan, [ms]) for ms in candidates if ms.bandCount() > 1]
        prefix = _split_band_number(pan)[0]
        siblings = [ms for ms in candidates if _split_band_number(ms)[0] == prefix]
        if band_layers := [ms for ms in siblings if ms.bandCount() == 1]:
            pairs.append((pan, sorted(band_layers, key=_split_band_number)))
    return min(pairs, key=lambda pair: _rank_pair(*pair), default=None)


def guess_fused_layer(project: QgsProject) -> QgsRasterLayer | None:
    """Return the top layer with three or more bands at the guessed PAN's resolution, or None."""
    if (pair := guess_input_layers(project)) is None:
        return None
    pan = pair[0]
    for layer in _list_raster_layers(project):
        is_candidate = layer.bandCount() >= 3 and layer is not pan
        if is_candidate and math.isclose(_compute_ratio(pan, layer), 1, rel_tol=0.1):
            return layer
    return None


def _list_raster_layers(project: QgsProject) -> list[QgsRasterLayer]:
    return [
        layer
        for layer in project.layerTreeRoot().layerOrder()
        if isinstance(layer, QgsRasterLayer) and layer.isValid() and layer.providerType() == "gdal"
    ]


def _rank_pair(pan: QgsRasterLayer, ms_layers: list[QgsRasterLayer]) -> tuple[bool, bool]:
    return pan.bandCount() > 1, Path(pan.source()).parent != Path(ms_layers[0].source()).parent


def _compute_ratio(pan: QgsRasterLayer, other: QgsRasterLayer) -> float:
    """Return the pixel size of `other` in PAN pixels, or 0 if the footprints overlap too little."""
    size_ratio = math.sqrt(pan.width() * pan.height() / (other.width() * other.height()))
    if not pan.crs().isValid() and not other.crs().isValid():
        return size_ratio
    pan_bounds, bounds = _compute_wgs84_bounds(pan), _compute_wgs84_bounds(other)
    overlap_area = pan_bounds.intersect(bounds).area() if pan_bounds.intersects(bounds) else 0
    if overlap_area > MIN_OVERLAP_FRACTION * min(pan_bounds.area(), bounds.area()):
        return size_ratio * math.sqrt(bounds.area() / pan_bounds.area())
    return 0


def _compute_wgs84_bounds(layer: QgsRasterLayer) -> QgsRectangle:
    # QgsRasterLayer.wgs84Extent() can return map units instead of degrees.
    wgs84 = QgsCoordinateReferenceSystem("EPSG:4326")
    try:
        transform = QgsCoordinateTransform(layer.crs(), wgs84, layer.transformContext())
        return transform.transformBoundingBox(layer.extent())
    except QgsCsException:
        return QgsRectangle()


def _split_band_number(layer: QgsRasterLayer) -> tuple[str, int]:
    """Split a source such as scene_B4.TIF into ("scene_B", 4). The number defaults to 0."""
    match = re.fullmatch(r"(.*?)(\d+)\.\w+", layer.source())
    return (match[1], int(match[2])) if match else (layer.source(), 0)
