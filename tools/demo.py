"""Fuse a pair through qgis_process, and render the MS beside the output. Runs in QGIS's Python.

Usage: demo.py DIRECTORY PAN MS. If PAN and MS are empty strings, the bundled sample is used.
"""

import json
import sys
import tempfile
from pathlib import Path

from build_zip import ROOT
from qgis.core import (
    QgsApplication,
    QgsMapRendererSequentialJob,
    QgsMapSettings,
    QgsRasterLayer,
    QgsRectangle,
)
from qgis.PyQt.QtCore import QRect, QSize, Qt
from qgis.PyQt.QtGui import QImage, QPainter
from qgis_profile import QgisProfile

from siupan_plugin.styling import Style, create_display_style

SAMPLE_DIRECTORY = ROOT / "resources" / "sample"
CROP_SIZE = 200  # PAN pixels
PANEL_SIZE, PANEL_SPACING, CAPTION_HEIGHT = 3 * CROP_SIZE, 8, 30  # screen pixels


def run_fusion(pan_path: str, ms_path: str, output_path: Path) -> Style:
    """Fuse the pair, print the log, and return the style that the plugin would apply."""
    with tempfile.TemporaryDirectory() as directory:
        profile = QgisProfile(Path(directory))
        process = profile.run_algorithm("siupan:fuse", PAN=pan_path, MS=ms_path, OUTPUT=output_path)
    if process.returncode:
        sys.exit(process.stderr)
    response = json.loads(process.stdout)
    print(*response["log"].get("warning", []), *response["log"]["info"], sep="\n")
    return create_display_style(response["results"]["DISPLAY"])


def render_comparison(ms_path: str, fused_path: Path, style: Style, image_path: Path) -> None:
    ms, fused = QgsRasterLayer(ms_path), QgsRasterLayer(str(fused_path))
    map_size = min(CROP_SIZE, fused.width(), fused.height()) * fused.rasterUnitsPerPixelX()
    extent = QgsRectangle.fromCenterAndSize(fused.extent().center(), map_size, map_size)
    style(ms)
    style(fused)

    image_size = QSize(2 * PANEL_SIZE + PANEL_SPACING, PANEL_SIZE + CAPTION_HEIGHT)
    image = QImage(image_size, QImage.Format.Format_RGB32)
    image.fill(Qt.GlobalColor.white)
    panels = (0, ms, "Before: MS"), (PANEL_SIZE + PANEL_SPACING, fused, "After: SIUPan")
    with QPainter(image) as painter:
        for left, layer, caption in panels:
            settings = QgsMapSettings()
            settings.setLayers([layer])
            settings.setOutputSize(QSize(PANEL_SIZE, PANEL_SIZE))
            if ms.crs().isValid() and fused.crs().isValid():
                settings.setDestinationCrs(fused.crs())
                settings.setExtent(extent)
            else:  # without georeferencing, assume equal footprints
                settings.setExtent(layer.extent().scaled(map_size / fused.extent().width()))
            job = QgsMapRendererSequentialJob(settings)
            job.start()
            job.waitForFinished()
            painter.drawImage(left, CAPTION_HEIGHT, job.renderedImage())
            caption_bounds = QRect(left, 0, PANEL_SIZE, CAPTION_HEIGHT)
            painter.drawText(caption_bounds, Qt.AlignmentFlag.AlignCenter, caption)
    image.save(str(image_path))


def main(output_directory: Path, pan_path: str, ms_path: str) -> None:
    if not pan_path and not ms_path:
        pan_path, ms_path = str(SAMPLE_DIRECTORY / "pan.tif"), str(SAMPLE_DIRECTORY / "ms.tif")
    output_directory.mkdir(exist_ok=True)
    fused_path, image_path = output_directory / "fused.tif", output_directory / "before-after.png"
    style = run_fusion(pan_path, ms_path, fused_path.resolve())
    application = QgsApplication([], False)
    application.initQgis()
    render_comparison(ms_path, fused_path, style, image_path)
    application.exitQgis()
    print(f"Wrote {fused_path} and {image_path}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
