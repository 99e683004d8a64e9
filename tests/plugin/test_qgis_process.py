"""The plugin, installed from its zip in a new profile and run through qgis_process."""

import json
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from plugin_helpers import EXPECTED_SHIFT, PAN_PATH, read_pixels

TIMEOUT_SECONDS = 120


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_engine_running(output_path):
    commands = subprocess.run(["ps", "-Aww", "-o", "args"], capture_output=True, text=True).stdout
    return any("siupan_core" in line and str(output_path) in line for line in commands.splitlines())


def test_fuse_writes_only_json_to_stdout(fuse_results):
    assert (fuse_results["SHIFT_X"], fuse_results["SHIFT_Y"]) == pytest.approx(
        EXPECTED_SHIFT, abs=0.3
    )
    assert fuse_results["TRUSTED"] is True
    assert read_pixels(fuse_results["OUTPUT"]).shape == (4, *read_pixels(PAN_PATH).shape)


def run_model(model, profile, ms, directory):
    output_path, report_path = directory / "fused.tif", directory / "report.html"
    process = profile.run_algorithm(
        model, pan=PAN_PATH, ms=ms, fused=output_path, report=report_path
    )
    assert process.returncode == 0, process.stderr
    assert "HQNR" in report_path.read_text("utf-8")
    return json.loads(process.stdout)["results"]


def test_example_model_returns_shift_and_scores(profile, shifted_ms_path, tmp_path):
    results = run_model("siupan:Shift, fuse and assess", profile, shifted_ms_path, tmp_path)
    assert (results["shift_x"], results["shift_y"]) == pytest.approx(EXPECTED_SHIFT, abs=0.3)
    assert 0.5 < results["hqnr"] <= 1 and results["detail"] > 0.5


@pytest.mark.parametrize("name", ["model-0.1.model3", "model-0.2.model3"])
def test_stored_model_matches_direct_fusion(name, profile, shifted_ms_path, fuse_results, tmp_path):
    results = run_model(str(Path(__file__).parent / name), profile, shifted_ms_path, tmp_path)
    assert np.array_equal(read_pixels(results["fused"]), read_pixels(fuse_results["OUTPUT"]))


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_fuse_stops_engine_and_deletes_partial_output_on_signal(
    signal_name, profile, large_pair, tmp_path
):
    output_path = tmp_path / "fused.tif"
    parameters = {**large_pair, "NO_SHIFT": "true", "OUTPUT": output_path}
    with profile.start_algorithm("siupan:fuse", **parameters) as process:
        wait_until(lambda: any(tmp_path.rglob("*.tif")) or process.poll() is not None)
        assert is_engine_running(output_path)
        process.send_signal(signal.Signals[signal_name])
        process.communicate()
    assert process.returncode != 0
    wait_until(lambda: not is_engine_running(output_path))
    assert list(tmp_path.iterdir()) == []
