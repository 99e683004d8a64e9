import json
import shutil

import numpy as np
import processing
from build_zip import ROOT
from plugin_helpers import MS_PATH, PAN_PATH, TEMPORARY_OUTPUT, read_pixels


def write_degraded_weights(path):
    """Write the bundled weights with 20 times their output patterns."""
    content = bytearray((ROOT / "weights" / "siupan.safetensors").read_bytes())
    data_start = 8 + int.from_bytes(content[:8], "little")
    start, end = json.loads(content[8:data_start])["fusion.readout.pattern_head"]["data_offsets"]
    np.frombuffer(content, "<f4", (end - start) // 4, data_start + start)[:] *= 20
    path.write_bytes(content)
    return str(path)


def test_train_writes_weights_that_fuse_loads(shifted_ms_path, fuse_results, tmp_path):
    for image_path in (PAN_PATH, MS_PATH):
        shutil.copy(image_path, tmp_path)
    weights_path = str(tmp_path / "trained.safetensors")
    start_path = write_degraded_weights(tmp_path / "start.safetensors")
    options = {"MINUTES": 0.02, "START": start_path, "OBJECTIVE": "paper", "SEED": 1}

    results = processing.run(
        "siupan:train", {"FOLDER": str(tmp_path), "OUTPUT": weights_path, **options}
    )

    assert results["STEPS"] >= 1
    # One second of training cannot repair the degraded weights.
    assert results["SCORE"] > 1.5 * results["BUNDLED_SCORE"] > 0
    assert results["BETTER"] == "bundled"
    parameters = {
        "PAN": PAN_PATH,
        "MS": [shifted_ms_path],
        "WEIGHTS": weights_path,
        "OUTPUT": TEMPORARY_OUTPUT,
    }
    output_path = processing.run("siupan:fuse", parameters)["OUTPUT"]
    assert not np.array_equal(read_pixels(output_path), read_pixels(fuse_results["OUTPUT"]))
