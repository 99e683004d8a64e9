import pytest
from plugin_helpers import (
    EXPECTED_SHIFT,
    PAN_PATH,
    PAN_PIXEL_SIZE,
    TEMPORARY_OUTPUT,
    get_rgb_bands,
    render_layer,
    run_and_load,
)


def test_estimate_shift_returns_shift_aligned_ms_and_vectors(project, shifted_ms_path):
    outputs = dict.fromkeys(("REGISTRATION", "ALIGNED", "VECTORS"), TEMPORARY_OUTPUT)
    results, layers = run_and_load(
        "siupan:estimateshift", {"PAN": PAN_PATH, "MS": [shifted_ms_path], **outputs}
    )

    assert (results["SHIFT_X"], results["SHIFT_Y"]) == pytest.approx(EXPECTED_SHIFT, abs=0.3)
    assert (results["MAP_DX"], results["MAP_DY"]) == pytest.approx((-45, -30), abs=4.5)
    assert results["MAP_UNCERTAINTY"] == pytest.approx(PAN_PIXEL_SIZE * results["UNCERTAINTY"])
    assert results["CONFIDENT"] is True
    assert results["BAND_SHIFTS_X"] == pytest.approx([EXPECTED_SHIFT[0]] * 4, abs=0.5)
    assert results["BAND_SHIFTS_Y"] == pytest.approx([EXPECTED_SHIFT[1]] * 4, abs=0.5)
    assert get_rgb_bands(layers["-shifted ms aligned"]) == (3, 2, 1)

    arrows = layers["-shifted ms shifts"]
    assert arrows.crs().authid() == "EPSG:32616"
    start, end = next(arrows.getFeatures()).geometry().asPolyline()
    assert (end.x() - start.x(), end.y() - start.y()) == pytest.approx((-45, -30), abs=7.5)
    # At this scale an unscaled arrow would be 0.25 screen pixels long.
    assert (render_layer(arrows, arrows.extent().buffered(20_000)) < 255).any(-1).sum() > 100
