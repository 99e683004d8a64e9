"""Test inputs derived from the sample pair, and helpers that run algorithms and render layers."""

import numpy as np
import processing
from build_zip import ROOT
from osgeo import gdal
from qgis.core import QgsMapRendererSequentialJob, QgsMapSettings, QgsProcessingFeedback, QgsProject
from qgis.PyQt.QtCore import QSize

gdal.UseExceptions()

PAN_PATH = str(ROOT / "resources" / "sample" / "pan.tif")
MS_PATH = str(ROOT / "resources" / "sample" / "ms.tif")
PAN_PIXEL_SIZE = 15  # meters
EXPECTED_SHIFT = (-3.0, 2.0)  # corrects `write_shifted_ms`, in PAN pixels
LANDSAT_SCENE_ID = "LC08_L1TP_020039_20150804_20170226_01_T1"
TEMPORARY_OUTPUT = "TEMPORARY_OUTPUT"
SAMPLE_PARAMETERS = {"PAN": PAN_PATH, "MS": [MS_PATH]}
GSA_PARAMETERS = {"METHOD": "gsa", "NO_SHIFT": True}  # the fastest fusion


def read_pixels(path):
    return gdal.Open(str(path)).ReadAsArray()


def get_rgb_bands(layer):
    renderer = layer.renderer()
    return renderer.redBand(), renderer.greenBand(), renderer.blueBand()


def render_layer(layer, extent=None, size=200):
    """Render `layer` on a white background to a BGRA array of shape (size, size, 4)."""
    settings = QgsMapSettings()
    settings.setLayers([layer])
    settings.setDestinationCrs(layer.crs())
    settings.setOutputSize(QSize(size, size))
    settings.setExtent(extent or layer.extent().scaled(0.4))
    job = QgsMapRendererSequentialJob(settings)
    job.start()
    job.waitForFinished()
    image = job.renderedImage()
    return np.frombuffer(image.bits().asstring(4 * size**2), np.uint8).reshape(size, size, 4)


def parse_flags(arguments):
    """Map each flag between the command name and "--" to its values."""
    flags = {}
    for argument in arguments[1 : arguments.index("--")]:
        if argument == "-o" or argument.startswith("--"):
            values = flags.setdefault(argument, [])
        else:
            values.append(argument)
    return flags


def translate_raster(source, path, **options):
    gdal.Translate(str(path), source, **options)
    return str(path)


def extract_band(source, band, path):
    return translate_raster(source, path, options=f"-b {band} -colorinterp gray")


def write_shifted_ms(path):
    """Write the sample's MS with a georeferencing error of 45 m east and 30 m north."""
    ms = gdal.Open(MS_PATH)
    left, pixel_size, _, top, _, _ = ms.GetGeoTransform()
    left, top = left + 45, top + 30
    bounds = left, top, left + pixel_size * ms.RasterXSize, top - pixel_size * ms.RasterYSize
    return translate_raster(MS_PATH, path, outputBounds=bounds)


def write_large_image(source, path):
    """Tile `source`, the sample's PAN or MS, over 7680 x 6144 PAN pixels."""
    image = gdal.Open(source)
    row_count, column_count = (240, 512) if source == PAN_PATH else (120, 256)
    values = image.ReadAsArray().reshape(-1, image.RasterYSize, image.RasterXSize)
    values = np.tile(values[:, :row_count, :column_count], (1, 32, 12))
    band_count, height, width = values.shape
    driver = gdal.GetDriverByName("GTiff")
    output = driver.Create(str(path), width, height, band_count, gdal.GDT_UInt16)
    output.SetGeoTransform(image.GetGeoTransform())
    output.SetProjection(image.GetProjection())
    output.WriteArray(values)
    return str(path)


def write_ms_with_square(value, path, **options):
    """Write the sample's MS with PAN rows and columns 100 to 140 set to `value`."""
    image = gdal.Translate(str(path), MS_PATH, **options)
    image.WriteArray(np.full((image.RasterCount, 20, 20), value), 50, 50)
    return str(path)


def write_landsat_product(directory):
    """Write the sample as a Landsat 8 product, and return the path of its MTL file."""
    for band, sample_band in enumerate((1, 1, 2, 3, 4, 4, 3), start=1):
        extract_band(MS_PATH, sample_band, directory / f"{LANDSAT_SCENE_ID}_B{band}.TIF")
    translate_raster(PAN_PATH, directory / f"{LANDSAT_SCENE_ID}_B8.TIF")
    lines = ['SPACECRAFT_ID = "LANDSAT_8"', 'SENSOR_ID = "OLI_TIRS"']
    lines += [f'FILE_NAME_BAND_{band} = "{LANDSAT_SCENE_ID}_B{band}.TIF"' for band in range(1, 9)]
    metadata_path = directory / f"{LANDSAT_SCENE_ID}_MTL.txt"
    metadata_path.write_text("\n".join(["GROUP = L1_METADATA_FILE", *lines, "END"]))
    return str(metadata_path)


def run_and_load(algorithm_id, parameters, feedback=None):
    """Run an algorithm as the Toolbox does. Return its results, and the new layers by name."""
    project = QgsProject.instance()
    old_ids = set(project.mapLayers())
    feedback = feedback or QgsProcessingFeedback()
    results = processing.runAndLoadResults(algorithm_id, parameters, feedback)
    layers = project.mapLayers().values()
    return results, {layer.name(): layer for layer in layers if layer.id() not in old_ids}
