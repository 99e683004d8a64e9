"""Remote layers and STAC items, from a loopback server in another process."""

import json
import shutil
import subprocess
import sys

import numpy as np
import processing
import pytest
from build_zip import ROOT
from plugin_helpers import (
    GSA_PARAMETERS,
    MS_PATH,
    PAN_PATH,
    SAMPLE_PARAMETERS,
    TEMPORARY_OUTPUT,
    read_pixels,
)
from qgis.core import (
    Qgis,
    QgsApplication,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsRasterLayer,
)
from siupan.siupan_plugin.layer_sources import get_layer_name

SIGNATURE = "sig=hidden/SECRET%3D"
# In this process, QGIS would hold the GIL while it waits for the server's thread.
SERVER_SCRIPT = """
import pathlib, sys, http_server
with http_server.serve_directory(pathlib.Path(sys.argv[1])) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (bucket := tmp_path / "bucket").mkdir()
    shutil.copy(PAN_PATH, bucket), shutil.copy(MS_PATH, bucket)
    assets = {name: {"href": f"{name}.tif"} for name in ("pan", "ms")}
    (bucket / "item.json").write_text(json.dumps({"stac_version": "1.0.0", "assets": assets}))
    command, pipe = [sys.executable, "-c", SERVER_SCRIPT, str(tmp_path)], subprocess.PIPE
    directory = ROOT / "tests" / "engine"
    with subprocess.Popen(command, cwd=directory, stdin=pipe, stdout=pipe, text=True) as server:
        yield server.stdout.readline().strip()


def run_fusion(**parameters):
    feedback = QgsProcessingFeedback()
    parameters |= {"OUTPUT": TEMPORARY_OUTPUT, **GSA_PARAMETERS}
    output = processing.run("siupan:fuse", parameters, feedback=feedback)["OUTPUT"]
    assert "SECRET" not in feedback.textLog()
    return output


def test_fuse_reads_item_url_with_stretch_of_local_picture(server_url):
    picture = run_fusion(**SAMPLE_PARAMETERS, PICTURE="natural")
    output = run_fusion(PRODUCT=f"{server_url}/bucket/item.json?{SIGNATURE}", STRETCH_FROM=picture)
    assert np.array_equal(read_pixels(output), read_pixels(picture))


def test_algorithm_hides_secrets_from_qgis_log_and_history(server_url, project):
    pan, ms = (f"/vsicurl/{server_url}/bucket/{name}.tif?{SIGNATURE}" for name in ("pan", "ms"))
    parameters = {"PAN": pan, "MS": [ms, ms], "PRODUCT": f"{server_url}/item.json?{SIGNATURE}"}
    parameters["STRETCH_FROM"] = "/vsis3/bucket/a.tif|credential:AWS_SECRET_ACCESS_KEY=SECRET"
    algorithm = QgsApplication.processingRegistry().createAlgorithmById("siupan:fuse")
    context = QgsProcessingContext()
    context.setProject(project)

    for format_call in (algorithm.asPythonCommand, algorithm.asQgisProcessCommand, algorithm.asMap):
        text = str(format_call(parameters, context))
        assert "SECRET" not in text and text.count("bucket/ms.tif") == 2
    assert get_layer_name(algorithm.parameterAsRasterLayer(parameters, "PAN", context)) == "pan"
    for name in ("PAN", "MS"):
        missing = {**SAMPLE_PARAMETERS, name: pan.replace("pan.tif", "missing.tif")}
        with pytest.raises(QgsProcessingException, match=r"missing\.tif") as caught:
            processing.run("siupan:fuse", missing | {"OUTPUT": TEMPORARY_OUTPUT})
        assert "SECRET" not in str(caught.value)


@pytest.mark.skipif(Qgis.versionInt() < 34000, reason="layer credentials need QGIS 3.40")
def test_fuse_reads_signed_layer_and_layer_with_credentials(server_url, monkeypatch):
    monkeypatch.setenv("AWS_S3_ENDPOINT", server_url.removeprefix("http://"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_VIRTUAL_HOSTING", "FALSE")
    pan = QgsRasterLayer(f"/vsicurl/{server_url}/bucket/pan.tif?{SIGNATURE}", "pan")
    options = "|credential:AWS_HTTPS=NO|credential:AWS_SECRET_ACCESS_KEY=SECRET"
    ms = QgsRasterLayer(f"/vsis3/bucket/ms.tif{options}", "ms")
    assert read_pixels(run_fusion(PAN=pan, MS=[ms])).shape[1:] == (pan.height(), pan.width())
