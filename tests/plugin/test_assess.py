import processing
import pytest
from plugin_helpers import PAN_PATH
from qgis.core import QgsApplication


def test_assess_returns_ideal_scores_when_reference_equals_fused(shifted_ms_path, fuse_results):
    images = {"FUSED": fuse_results["OUTPUT"], "REFERENCE": fuse_results["OUTPUT"]}
    results = processing.run("siupan:assess", {"PAN": PAN_PATH, "MS": [shifted_ms_path], **images})
    scores = [results[name] for name in ("ERGAS", "SAM", "SSIM", "SCC", "Q2N")]
    assert scores == pytest.approx([0, 0, 1, 1, 1], abs=0.02)
    assert results["HQNR"] > results["ORIGINAL_HQNR"]
    assert results["DETAIL"] > 0.5 > results["BASELINE_DETAIL"]


@pytest.mark.parametrize("name", ["assess", "compare"])
def test_report_output_has_html_type_for_results_viewer(name):
    algorithm = QgsApplication.processingRegistry().algorithmById(f"siupan:{name}")
    assert algorithm.outputDefinition("REPORT").type() == "outputHtml"
