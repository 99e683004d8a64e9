"""The "SIUPan fuse" algorithm."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingOutputBoolean,
    QgsProcessingOutputVariant,
    QgsProcessingParameterBoolean,
    QgsProcessingParameterEnum,
    QgsProcessingParameterExtent,
    QgsProcessingParameterNumber,
    QgsProcessingParameterRasterDestination,
)

from ..siupan_core.options import FuseOptions, OutputOptions
from ..siupan_plugin.engine import run_engine
from ..siupan_plugin.layer_sources import format_crs
from ..siupan_plugin.reloading import close_layers_temporarily
from ..siupan_plugin.resources import tr
from ..siupan_plugin.styling import apply_quality_style, create_display_style
from .base import Parameters
from .pair import INPUTS_HELP, SHIFT_HELP, PairAlgorithm, report_shift
from .parameters import DOUBLE_TYPE

LAYOUT_LABELS = (
    "Overviews if the output is loaded",
    "No overviews",
    "Overviews",
    "Cloud Optimized GeoTIFF",
)
AUTOMATIC, NO_OVERVIEWS, OVERVIEWS, CLOUD_OPTIMIZED = range(len(LAYOUT_LABELS))
RESAMPLING_FLAGS = "--dem", "--height", "--crs", "--resolution", "--align-to"
# Output name -> label. The key in the result's `alignment` is the lowercase name.
ALIGNMENT_OUTPUTS = {
    "SHIFT_METERS": "Shift onto the reference (metres)",
    "RESIDUAL_METERS": "Residual against the reference (metres)",
}


class Fuse(PairAlgorithm):
    ID = "fuse"
    TITLE = "SIUPan fuse"
    SUMMARY = "Sharpens a multispectral image with a panchromatic one, correcting their shift."
    TAGS = (
        "merge",
        "sharpen",
        "resolution",
        "co-register",
        "reflectance",
        "landsat",
        "sentinel",
        "orthorectify",
    )
    BASIC_OPTIONS = ("quality",)  # any more would push the outputs out of the default dialog size
    HELP = f"""Creates an image with the PAN's spatial resolution and the MS's bands. The shift
    between them is estimated and corrected, and the log ends with a verdict on the result.

    {INPUTS_HELP}

    Set an <b>extent</b>, such as the map canvas, to preview a large scene in seconds. Under
    Advanced, set the <b>units</b> to reflectance for a spectral index such as NDVI, select a
    <b>picture</b> for a stretched 8-bit RGB image, or <b>clip</b> the output to polygons.

    To orthorectify a raw or ortho-ready product, select an <b>elevation model</b> under Advanced.
    The <b>output CRS</b> and <b>pixel size</b> apply to any georeferenced input, and
    <b>Align to</b> moves the result onto a basemap or another date.

    The <b>quality layer</b> contains the expected error, and flags pixels that are unmatched,
    saturated, masked or clipped.

    {SHIFT_HELP}"""

    def initAlgorithm(self, configuration: Parameters | None = None) -> None:
        self.add_pair_parameters()
        self.add_parameter(
            QgsProcessingParameterExtent("EXTENT", tr("Extent"), optional=True),
            "Fuse only this region, such as the map canvas. Its pixels equal those of a full run.",
        )
        output = QgsProcessingParameterRasterDestination("OUTPUT", tr("Fused"))
        self.add_parameter(output, "A GeoTIFF.")
        self.add_options(OutputOptions, FuseOptions, exclude=("cog", "overviews", "extent_crs"))
        self._add_shift_parameters()
        self.add_parameter(
            QgsProcessingParameterEnum(
                "LAYOUT", tr("File layout"), list(map(tr, LAYOUT_LABELS)), defaultValue=AUTOMATIC
            ),
            "Overviews speed up the rendering of a large output.",
            advanced=True,
        )
        self.add_shift_outputs()
        self.add_number_outputs({"UNMATCHED": "Fraction of the scene not sharpened (0 to 1)"})
        self.add_number_outputs(ALIGNMENT_OUTPUTS)
        self.addOutput(QgsProcessingOutputBoolean("TRUSTED", tr("The result passed its checks")))
        self.addOutput(QgsProcessingOutputVariant("DISPLAY", tr("Display bands and stretch")))
        self.add_verdict_output()

    def _add_shift_parameters(self) -> None:
        for name, label in (
            ("SHIFT_X", tr("Manual shift to the right, in PAN pixels (default: estimated)")),
            ("SHIFT_Y", tr("Manual shift down, in PAN pixels (default: estimated)")),
        ):
            self.add_parameter(
                QgsProcessingParameterNumber(name, label, DOUBLE_TYPE, optional=True),
                "Applied to the MS instead of the estimated shift. Set both components.",
                advanced=True,
            )
        self.add_parameter(
            QgsProcessingParameterBoolean("NO_SHIFT", tr("Do not correct the shift"), False),
            "Align the images by their georeferencing only.",
            advanced=True,
        )

    def processAlgorithm(
        self, parameters: Parameters, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> dict[str, Any]:
        output_path = self.read_geotiff_path(parameters, "OUTPUT", context)
        quality_path = self.read_geotiff_path(parameters, "QUALITY", context)
        layout = self.parameterAsEnum(parameters, "LAYOUT", context)
        if layout == AUTOMATIC and context.willLoadLayerOnCompletion(output_path):
            layout = OVERVIEWS
        options = {
            "-o": output_path,
            "--quality": quality_path,
            **self._read_extent_options(parameters, context),
            "--shift": self._read_manual_shift(parameters, context),
            "--no-shift": self.parameterAsBoolean(parameters, "NO_SHIFT", context),
            "--overviews": layout == OVERVIEWS,
            "--cog": layout == CLOUD_OPTIMIZED,
            **self.engine_options,
        }
        with close_layers_temporarily(context.project(), output_path, quality_path):
            result = run_engine("fuse", self.input_names, options, feedback)

        # The MS layer's style applies only to an output with the same bands and units.
        style = self.ms_style
        is_picture = options["--picture"] or options["--stretch-from"]
        if options["--bands"] or is_picture or options["--units"] == "reflectance":
            style = None
        style = style or create_display_style(result["display"])
        self.register_output_layer("OUTPUT", output_path, tr("fused"), style)
        outputs = {"OUTPUT": output_path, **report_shift(result, feedback)}
        if quality_path:
            outputs["QUALITY"] = quality_path
            self.register_output_layer("QUALITY", quality_path, tr("quality"), apply_quality_style)
        if alignment := result["alignment"]:
            feedback.pushInfo(alignment["summary"])
            outputs |= {name: alignment[name.lower()] for name in ALIGNMENT_OUTPUTS}
        _log_consistency(result, feedback)
        keys = "unmatched", "trusted", "display", "verdict"
        return outputs | {key.upper(): result[key] for key in keys}

    def _read_manual_shift(
        self, parameters: Parameters, context: QgsProcessingContext
    ) -> tuple[float, float] | None:
        dx, dy = (self.read_number(parameters, name, context) for name in ("SHIFT_X", "SHIFT_Y"))
        if dx is None and dy is None:
            return None
        if dx is None or dy is None:
            message = tr("Set both manual shifts or neither, got SHIFT_X={} and SHIFT_Y={}.")
            raise QgsProcessingException(message.format(dx, dy))
        return dx, dy

    def _read_extent_options(
        self, parameters: Parameters, context: QgsProcessingContext
    ) -> dict[str, Any]:
        """Return the extent in the PAN layer's CRS or, for a product or a new grid, in its own."""
        if not parameters.get("EXTENT"):
            return {}

        def read_bounds(crs: QgsCoordinateReferenceSystem) -> tuple[float, ...]:
            extent = self.parameterAsExtent(parameters, "EXTENT", context, crs)
            return extent.xMinimum(), extent.yMinimum(), extent.xMaximum(), extent.yMaximum()

        is_resampled = any(self.engine_options[flag] is not None for flag in RESAMPLING_FLAGS)
        if self.pan_crs is not None and not is_resampled:
            return {"--extent": read_bounds(self.pan_crs)}
        # An extent without a CRS is in the product's CRS, but parameterAsExtentCrs returns the
        # project's. QGIS does not transform such an extent, so it is the same in any two CRSs.
        wgs84, mercator = map(QgsCoordinateReferenceSystem, ("EPSG:4326", "EPSG:3857"))
        has_crs = read_bounds(wgs84) != read_bounds(mercator)
        crs = self.parameterAsExtentCrs(parameters, "EXTENT", context)
        return {"--extent": read_bounds(crs), "--extent-crs": format_crs(crs) if has_crs else None}


def _log_consistency(result: dict[str, Any], feedback: QgsProcessingFeedback) -> None:
    mean_changes = [band["mean_change"] for band in result["bands"]]
    if magnitudes := [abs(change) for change in mean_changes if change is not None]:
        message = tr("Every band's mean is within {:.2%} of the MS's.")
        feedback.pushInfo(message.format(max(*magnitudes, 0.0001)))  # never "within 0.00%"
    message = tr("Unmatched, and therefore not sharpened: {:.1%} of the scene.")
    feedback.pushInfo(message.format(result["unmatched"]))
    (feedback.pushInfo if result["trusted"] else feedback.pushWarning)(result["verdict"])
