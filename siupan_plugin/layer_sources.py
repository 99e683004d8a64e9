"""Convert QGIS layers to dataset names and files that the engine can open."""

from __future__ import annotations

import math
import re
from pathlib import Path, PurePosixPath
from typing import Any

from qgis.core import (
    Qgis,
    QgsContrastEnhancement,
    QgsCoordinateReferenceSystem,
    QgsFeature,
    QgsFeatureRequest,
    QgsFields,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeatureSource,
    QgsProcessingUtils,
    QgsProviderRegistry,
    QgsRasterLayer,
    QgsVectorFileWriter,
)

from ..siupan_core.errors import redact_urls
from .resources import tr

IMAGE_SUFFIXES = (".tif", ".tiff", ".jp2", ".ntf", ".img")
FLOAT_TYPES = (Qgis.DataType.Float32, Qgis.DataType.Float64)
# QGIS appends these GDAL options to a cloud layer's source.
LAYER_CREDENTIAL = re.compile(r"""\|credential:(\w+)=([^|?'"]*)""")


def redact_secrets(value: Any) -> Any:
    """Remove the signatures and credentials of URLs from a string, or from those in a container."""
    if isinstance(value, dict):
        return {key: redact_secrets(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(redact_secrets, value))
    if not isinstance(value, str):
        return value
    # QGIS joins the items of a Python list without a space, which is what ends a URL.
    return "','".join(map(redact_urls, LAYER_CREDENTIAL.sub("", value).split("','")))


def get_layer_name(layer: QgsRasterLayer) -> str:
    """Return the layer's name, unless QGIS took it from the query string of a signed URL."""
    path, _, query = layer.source().partition("?")
    is_from_query = "?" in layer.name() or layer.name() in query
    return PurePosixPath(path).stem if query and is_from_query else layer.name()


def build_dataset_name(layer: QgsRasterLayer) -> str:
    """Return the layer's GDAL dataset name, with its nodata, CRS and open option overrides."""
    if layer.providerType() != "gdal":
        raise _create_export_error(layer, tr("is not a raster file"))
    registry = QgsProviderRegistry.instance()
    uri_parts = registry.decodeUri("gdal", layer.source())
    if uri_parts.get("authcfg"):
        raise _create_export_error(layer, tr("uses a QGIS authentication configuration"))
    # A vrt:// connection string accepts gdal_translate's options.
    overrides = _build_nodata_overrides(layer)
    if layer.crs().isValid() and layer.crs() != layer.dataProvider().crs():
        overrides.append(f"a_srs={format_crs(layer.crs())}")
    if open_options := uri_parts.pop("openOptions", None):
        overrides.append(f"oo={','.join(open_options)}")
    name = str(registry.encodeUri("gdal", uri_parts))
    if overrides and "?" in name:
        reason = tr('has a "?" in its URI and overrides the nodata value, CRS or open options')
        raise _create_export_error(layer, reason)
    return f"vrt://{name}?{'&'.join(overrides)}" if overrides else name


def _build_nodata_overrides(layer: QgsRasterLayer) -> list[str]:
    provider = layer.dataProvider()
    bands = range(1, layer.bandCount() + 1)
    tagged_bands = [band for band in bands if provider.sourceHasNoDataValue(band)]
    enabled_bands = [band for band in tagged_bands if provider.useSourceNoDataValue(band)]
    user_ranges = {
        tuple((interval.min(), interval.max()) for interval in provider.userNoDataValues(band))
        for band in bands
    }
    user_values = {bound for ranges in user_ranges for bounds in ranges for bound in bounds}
    if len(user_ranges) > 1 or len(user_values) > 1 or enabled_bands not in (tagged_bands, []):
        raise _create_export_error(layer, tr("has nodata values that are ranges or differ by band"))
    if user_values and _is_representable(value := user_values.pop(), provider.sourceDataType(1)):
        # An identity scale makes GDAL remap the file's nodata value to the new one.
        return [f"a_nodata={value!r}", *(["scale=0,1,0,1"] if enabled_bands else [])]
    return [] if enabled_bands == tagged_bands else ["a_nodata=none"]


def _is_representable(value: float, data_type: Qgis.DataType) -> bool:
    """GDAL rounds a nodata value that is not representable, which would mask valid pixels."""
    return data_type in FLOAT_TYPES or (
        QgsContrastEnhancement.minimumValuePossible(data_type)
        <= value
        <= QgsContrastEnhancement.maximumValuePossible(data_type)
        and value == math.floor(value)
    )


def _create_export_error(layer: QgsRasterLayer, reason: str) -> QgsProcessingException:
    message = tr(
        'The layer "{}" {}, so the engine cannot read it. Right-click it, select '
        "Export > Save As, and use the exported GeoTIFF."
    )
    return QgsProcessingException(message.format(get_layer_name(layer), reason))


def format_crs(crs: QgsCoordinateReferenceSystem) -> str:
    """Return an EPSG code or WKT. "&" is replaced, because it separates vrt:// options."""
    if crs.authid().startswith("EPSG:"):
        return crs.authid()
    return crs.toWkt(QgsCoordinateReferenceSystem.WktVariant.WKT_PREFERRED).replace("&", "and")


def resolve_product(selected: str) -> tuple[str, str]:
    """Return the engine's name for a product's path or URL, and its last component.

    An image resolves to its directory, which QGIS's file dialog cannot select itself.
    """
    if re.match(r"\w{2,}://|/vsi", url := selected.strip()):
        return url, url.partition("?")[0].rstrip("/").rpartition("/")[2]
    path = Path(selected).absolute()
    path = path.parent if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file() else path
    return str(path), path.name


def export_polygons(source: QgsProcessingFeatureSource, context: QgsProcessingContext) -> str:
    """Write the geometries of `source` to a temporary GeoPackage, and return its path."""
    path = QgsProcessingUtils.generateTempFilename("polygons.gpkg", context)
    writer = QgsVectorFileWriter.create(
        path,
        QgsFields(),
        Qgis.WkbType.Unknown,
        source.sourceCrs(),
        context.transformContext(),
        QgsVectorFileWriter.SaveVectorOptions(),
    )
    flags = QgsProcessingFeatureSource.Flag.FlagSkipGeometryValidityChecks
    for feature in source.getFeatures(QgsFeatureRequest().setNoAttributes(), flags):
        geometry, output_feature = feature.geometry(), QgsFeature()
        geometry.convertToStraightSegment()
        output_feature.setGeometry(geometry)
        if not writer.addFeature(output_feature):
            raise QgsProcessingException(writer.errorMessage())
    del writer  # closes the file
    return path
