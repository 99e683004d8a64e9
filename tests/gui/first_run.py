"""End-to-end test of the QGIS desktop in a new profile. Run with `make test-gui`.

Each step is a generator that yields the condition to wait for, so QGIS's event loop keeps running.
"""

import gc
import os
import sys
import time
import traceback
from pathlib import Path

import pyplugin_installer
import qgis.utils
from qgis.core import (
    QgsApplication,
    QgsPointXY,
    QgsProcessingOutputLayerDefinition,
    QgsProject,
    QgsRasterLayer,
)
from qgis.gui import QgsProcessingAlgorithmDialogBase
from qgis.PyQt.QtCore import QTimer
from qgis.PyQt.QtWidgets import (
    QApplication,
    QDialog,
    QDialogButtonBox,
    QGroupBox,
    QLabel,
    QLineEdit,
    QPushButton,
    QTextBrowser,
    QTextEdit,
)
from qgis.utils import iface

ROOT = Path.cwd()
OUTPUT_DIRECTORY = ROOT / "build" / "gui"
DIALOG_SIZE = 880, 720
STEP_TIMEOUT_SECONDS = 120
OK_BUTTON = QDialogButtonBox.StandardButton.Ok
ENGINE_PYTHON = os.environ.pop("SIUPAN_PYTHON")
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tests" / "plugin")]

from plugin_helpers import (  # noqa: E402
    GSA_PARAMETERS,
    MS_PATH,
    PAN_PATH,
    PAN_PIXEL_SIZE,
    TEMPORARY_OUTPUT,
    get_rgb_bands,
    write_large_image,
    write_ms_with_square,
    write_shifted_ms,
)


def run_all_steps():
    iface.mainWindow().setGeometry(0, 0, 1280, 800)
    yield from install_plugin()
    yield from check_default_dialog_size()
    yield from run_setup()
    pair = {
        "PAN": iface.addRasterLayer(PAN_PATH, "pan"),
        "MS": [iface.addRasterLayer(write_shifted_ms(OUTPUT_DIRECTORY / "ms.tif"), "ms")],
    }
    yield from open_manual()
    yield from fuse_with_defaults()
    yield from overwrite_open_output()
    yield from estimate_shift()
    yield from compare_methods()
    yield from mask_by_layer_properties()
    yield from cancel_fusion()
    yield from run_batch(pair)
    yield from run_model(pair)


def install_plugin():
    for _ in ("install", "upgrade"):
        pyplugin_installer.instance().installFromZipFile(str(ROOT / "dist" / "siupan.zip"))
    assert [action.text() for action in iface.rasterMenu().actions()].count("SIUPan") == 1
    assert len(iface.messageBar().items()) == 1
    gc.collect()  # the menu and the button must survive garbage collection
    yield from save_screenshot("installed")


def run_setup():
    dialog = yield from open_window(
        find_button(iface.messageBar().currentItem(), "Set up SIUPan…").click
    )
    assert not iface.messageBar().items()
    yield from save_screenshot("setup", dialog)
    # `make test-setup` covers the download.
    yield from run_dialog(dialog, {"PYTHON": ENGINE_PYTHON})
    assert "SIUPan is ready" in get_log_text(dialog)
    yield from save_screenshot("setup-log", dialog)
    dialog.close()


def check_default_dialog_size():
    """Both outputs are visible without scrolling. Runs first, because QGIS saves a resized size."""
    dialog = yield from open_window(find_menu_action("SIUPan fuse…").trigger, size=None)
    yield from save_screenshot("fuse-default-size", dialog)
    fields = {field.placeholderText(): field for field in dialog.findChildren(QLineEdit)}
    for placeholder in ("[Save to temporary file]", "[Skip output]"):
        assert fields[placeholder].visibleRegion().boundingRect() == fields[placeholder].rect()
    dialog.close()


def open_manual():
    dialog = yield from open_window(find_menu_action("SIUPan fuse…").trigger)
    manual = yield from open_window(find_button(dialog, "Help").click, QTextBrowser, size=None)
    assert manual.toPlainText().startswith("SIUPan in QGIS")
    yield from save_screenshot("help", manual)
    manual.close()
    dialog.close()


def fuse_with_defaults():
    """Run with the preselected layers, and request the quality layer."""
    dialog = yield from open_window(find_menu_action("SIUPan fuse…").trigger)
    assert "Panchromatic layer (PAN)" in [label.text() for label in dialog.findChildren(QLabel)]
    yield from save_screenshot("fuse", dialog)
    advanced = dialog.findChild(QGroupBox, "grpAdvanced")
    advanced.setProperty("collapsed", False)
    dialog.resize(880, 1500)
    yield from save_screenshot("fuse-advanced", dialog)
    advanced.setProperty("collapsed", True)
    dialog.resize(*DIALOG_SIZE)
    yield from run_dialog(dialog, {"QUALITY": create_loaded_output(TEMPORARY_OUTPUT)})
    assert dialog.results()["TRUSTED"] and dialog.results()["VERDICT"] in get_log_text(dialog)
    yield from save_screenshot("fuse-log", dialog)
    dialog.close()
    assert get_rgb_bands(find_layer("ms fused")) == (3, 2, 1)
    yield from save_screenshot("quality")
    remove_layer("ms quality")
    yield from save_screenshot("fused")


def overwrite_open_output():
    output, canvas_colors = create_loaded_output(str(OUTPUT_DIRECTORY / "twice.tif")), []
    for bands in ("3,2,1", "4"):
        dialog = yield from open_window(find_menu_action("SIUPan fuse…").trigger)
        yield from run_dialog(dialog, {"BANDS": bands, "OUTPUT": output})
        dialog.close()
        yield from save_screenshot(f"twice-{bands}")
        layers = QgsProject.instance().mapLayers().values()
        (output_layer,) = [layer for layer in layers if layer.source().endswith("twice.tif")]
        canvas_colors.append(get_canvas_color(output_layer.extent().center()))
    assert [color.saturation() > 0 for color in canvas_colors] == [True, False]
    QgsProject.instance().removeMapLayer(output_layer)


def estimate_shift():
    dialog = yield from open_window(find_menu_action("Estimate PAN/MS shift…").trigger)
    yield from save_screenshot("shift", dialog)
    yield from run_dialog(dialog, {})
    dialog.close()
    assert find_layer("ms shifts").featureCount() > 0
    yield from save_screenshot("arrows")
    remove_layer("ms shifts")


def compare_methods():
    dialog = yield from open_window(find_menu_action("Compare fusion methods…").trigger)
    yield from save_screenshot("compare", dialog)
    yield from run_dialog(dialog, {})
    assert Path(dialog.results()["REPORT"]).exists()
    yield from save_screenshot("compare-log", dialog)
    dialog.close()


def mask_by_layer_properties():
    ms = iface.addRasterLayer(write_ms_with_square(9001, OUTPUT_DIRECTORY / "nodata.tif"), "nodata")
    window = yield from open_window(
        lambda: iface.showLayerProperties(ms, "mOptsPage_Transparency"), QDialog
    )
    window.findChild(QLineEdit, "leNoDataValue").setText("9001")
    yield from save_screenshot("properties", window)
    window.findChild(QDialogButtonBox, "buttonBox").button(OK_BUTTON).click()
    dialog = yield from open_window(find_menu_action("SIUPan fuse…").trigger)
    yield from run_dialog(dialog, {"MS": [ms], **GSA_PARAMETERS})
    dialog.close()
    fused = find_layer("nodata fused")
    for node in QgsProject.instance().layerTreeRoot().findLayers():
        node.setItemVisibilityChecked(node.layer() is fused)
    yield from save_screenshot("masked")
    extent, offset = fused.extent(), 120 * PAN_PIXEL_SIZE
    square_center = QgsPointXY(extent.xMinimum() + offset, extent.yMaximum() - offset)
    background = iface.mapCanvas().canvasColor()
    assert get_canvas_color(square_center) == background != get_canvas_color(extent.center())


def cancel_fusion():
    pan = write_large_image(PAN_PATH, OUTPUT_DIRECTORY / "large-pan.tif")
    ms = write_large_image(MS_PATH, OUTPUT_DIRECTORY / "large-ms.tif")
    directory = OUTPUT_DIRECTORY / "cancelled"
    directory.mkdir()
    dialog = yield from open_window(find_menu_action("SIUPan fuse…").trigger)
    dialog.setParameters({"PAN": pan, "MS": [ms], "OUTPUT": str(directory / "fused.tif")})
    dialog.runButton().click()
    yield lambda: any(directory.rglob("*.tif"))
    yield from save_screenshot("running", dialog)
    start_time = time.monotonic()
    dialog.cancelButton().click()
    yield dialog.runButton().isEnabled
    print_status(f"Cancelling took {time.monotonic() - start_time:.2f} s")
    yield lambda: not any(directory.iterdir())
    yield from save_screenshot("cancelled", dialog)
    dialog.close()


def run_batch(pair):
    from processing.gui.BatchAlgorithmDialog import BatchAlgorithmDialog

    algorithm = QgsApplication.processingRegistry().createAlgorithmById("siupan:fuse")
    dialog = yield from open_window(BatchAlgorithmDialog(algorithm, iface.mainWindow()).show)
    panel = dialog.mainWidget()
    outputs = [OUTPUT_DIRECTORY / "first.tif", OUTPUT_DIRECTORY / "second.tif"]
    inputs = {"PAN": PAN_PATH, "MS": [pair["MS"][0].source()]}
    rows = [{panel.PARAMETERS: inputs, panel.OUTPUTS: {"OUTPUT": str(path)}} for path in outputs]
    panel.load_batch_file_3_40_version({panel.ROWS: rows})
    yield from save_screenshot("batch", dialog)
    yield from run_dialog(dialog, {})
    assert [QgsRasterLayer(str(output)).bandCount() for output in outputs] == [4, 4]
    dialog.close()


def run_model(pair):
    from processing.modeler.ModelerDialog import ModelerDialog

    plugin_directory = Path(QgsApplication.qgisSettingsDirPath(), "python", "plugins", "siupan")
    designer = ModelerDialog.create()
    designer.loadModel(str(plugin_directory / "resources" / "shift-fuse-assess.model3"))
    designer.setGeometry(0, 0, 1200, 720)
    designer.show()
    yield from save_screenshot("model", designer)
    designer.close()
    toolbox = qgis.utils.plugins["processing"].toolbox
    toolbox.setUserVisible(True)
    toolbox.searchBox.setText("siupan")
    yield from save_screenshot("toolbox")
    dialog = yield from open_window(
        lambda: toolbox.executeWithGui.emit("siupan:Shift, fuse and assess", toolbox, False, False)
    )
    report_path = OUTPUT_DIRECTORY / "report.html"
    yield from run_dialog(
        dialog, {"pan": pair["PAN"], "ms": pair["MS"], "report": str(report_path)}
    )
    yield from save_screenshot("model-log", dialog)
    assert report_path.exists() and {"shift_x", "hqnr"} < set(dialog.results())
    fused_layers = QgsProject.instance().mapLayersByName("ms fused")
    assert [layer.renderer().redBand() for layer in fused_layers] == [3, 3]


def open_window(action, window_class=QgsProcessingAlgorithmDialogBase, size=DIALOG_SIZE):
    """Return the window that `action` opens. `action` may block, so the event loop calls it."""

    def list_windows():
        widgets = QApplication.topLevelWidgets()
        return [
            widget for widget in widgets if isinstance(widget, window_class) and widget.isVisible()
        ]

    QTimer.singleShot(0, action)
    yield list_windows
    if size:
        list_windows()[0].setGeometry(200, 40, *size)
    return list_windows()[0]


def create_loaded_output(destination):
    return QgsProcessingOutputLayerDefinition(destination, QgsProject.instance())


def run_dialog(dialog, parameters):
    if parameters:
        dialog.setParameters(parameters)
    dialog.runButton().click()
    yield dialog.runButton().isEnabled


def save_screenshot(name, window=None):
    ready_time = time.monotonic() + 1
    yield lambda: time.monotonic() > ready_time and not iface.mapCanvas().isDrawing()
    (window or iface.mainWindow()).grab().save(str(OUTPUT_DIRECTORY / f"{name}.png"))
    print_status(name)


def find_button(parent, text):
    return next(button for button in parent.findChildren(QPushButton) if button.text() == text)


def find_menu_action(text):
    actions = iface.rasterMenu().actions()
    menu = next(action for action in actions if action.text() == "SIUPan").menu()
    return next(action for action in menu.actions() if action.text() == text)


def find_layer(name):
    return QgsProject.instance().mapLayersByName(name)[0]


def remove_layer(name):
    QgsProject.instance().removeMapLayer(find_layer(name))


def get_canvas_color(point):
    canvas = iface.mapCanvas()
    pixel = canvas.getCoordinateTransform().transform(point)
    return canvas.viewport().grab().toImage().pixelColor(int(pixel.x()), int(pixel.y()))


def get_log_text(dialog):
    return dialog.findChild(QTextEdit, "txtLog").toPlainText()


def print_status(text):
    print(text, file=sys.__stdout__, flush=True)


def advance_steps(steps, condition, deadline):
    try:
        if condition():
            condition, deadline = next(steps), time.monotonic() + STEP_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            steps.throw(TimeoutError())
    except StopIteration:
        print_status(f"Passed. The screenshots are in {OUTPUT_DIRECTORY}")
        os._exit(0)
    except Exception:
        print_status(traceback.format_exc())
        QApplication.primaryScreen().grabWindow(0).save(str(OUTPUT_DIRECTORY / "failure.png"))
        os._exit(1)
    QTimer.singleShot(50, lambda: advance_steps(steps, condition, deadline))


QTimer.singleShot(0, lambda: advance_steps(run_all_steps(), lambda: True, 0))
