import processing
import pytest
from plugin_helpers import (
    MS_PATH,
    PAN_PATH,
    TEMPORARY_OUTPUT,
    get_rgb_bands,
    render_layer,
    run_and_load,
)
from qgis.core import QgsProcessingException, QgsProcessingFeedback


def test_coregister_returns_shift_and_styled_layers(project, shifted_ms_path):
    feedback, percentages = QgsProcessingFeedback(), []
    feedback.progressChanged.connect(percentages.append)
    parameters = {"REFERENCE": PAN_PATH, "TARGET": shifted_ms_path}
    parameters |= dict.fromkeys(("OUTPUT", "VECTORS"), TEMPORARY_OUTPUT)
    results, layers = run_and_load("siupan:coregister", parameters, feedback)

    assert (results["MAP_DX"], results["MAP_DY"]) == pytest.approx((-45, -30), abs=4.5)
    assert 0 < results["RESIDUAL_METERS"] < 5
    assert "residual" in feedback.textLog()
    assert percentages == sorted(percentages) and percentages[-1] == 100
    assert get_rgb_bands(layers["-shifted ms co-registered"]) == (3, 2, 1)
    arrows = layers["-shifted ms shifts"]
    assert (render_layer(arrows, arrows.extent().buffered(20_000)) < 255).any(-1).sum() > 100


def test_coregister_writes_nothing_when_canceled(large_pair, tmp_path):
    feedback = QgsProcessingFeedback()
    feedback.progressChanged.connect(feedback.cancel)
    parameters = {"REFERENCE": large_pair["PAN"], "TARGET": large_pair["MS"]}
    parameters["OUTPUT"] = str(tmp_path / "out.tif")
    with pytest.raises(QgsProcessingException, match="ancel"):
        processing.run("siupan:coregister", parameters, feedback=feedback)
    assert list(tmp_path.iterdir()) == []


def test_fuse_passes_align_to(capture_arguments):
    parameters = {"PAN": PAN_PATH, "MS": [MS_PATH], "ALIGN_TO": MS_PATH, "OUTPUT": TEMPORARY_OUTPUT}
    arguments = capture_arguments("siupan:fuse", parameters)
    assert arguments[arguments.index("--align-to") + 1] == MS_PATH
