"""Images and STAC items by URL, from a loopback server."""

import json
import logging
import traceback

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from http_server import SIGNATURE, serve_directory
from scenes import (
    ALIGNED_SCENE,
    make_noise,
    make_transform,
    read_raster,
    write_raster,
    write_scene_pair,
)

import siupan_core
from siupan_core import SiupanError, SiupanWarning
from siupan_core.api.opening import open_job_inputs
from siupan_core.cli import siupan
from siupan_core.image.box import Box
from siupan_core.image.tiling import distribute_windows
from siupan_core.raster.inputs import open_inputs
from siupan_core.raster.stack import open_image

pytestmark = pytest.mark.filterwarnings("ignore:.*is selected as the PAN")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve a pair and its item at /bucket, which is also an S3 bucket without credentials."""
    write_scene_pair(tmp_path / "root/bucket", ALIGNED_SCENE, tiled=True, compress="deflate")
    write_item(tmp_path / "root/bucket/item.json", pan="pan.tif", ms="./ms.tif")
    with serve_directory(tmp_path / "root") as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("AWS_S3_ENDPOINT", server.url.removeprefix("http://"))
        monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
        monkeypatch.setenv("AWS_HTTPS", "NO")
        monkeypatch.setenv("AWS_VIRTUAL_HOSTING", "FALSE")
        yield server


def write_item(path, **assets):
    assets = {k: {"href": v} if isinstance(v, str) else v for k, v in assets.items()}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"stac_version": "1.0.0", "assets": assets}))
    return path


def sign_url(server, name):
    return f"{server.url}/bucket/{name}?{SIGNATURE}"


@pytest.mark.parametrize("kind", ["images", "item", "local item", "gdal names", "s3 item"])
def test_fuse_matches_local_files_and_hides_signature(
    server, tmp_path, output_path, baseline_fusion, caplog, kind
):
    server.required_query = "" if kind == "s3 item" else SIGNATURE
    pan, ms = sign_url(server, "pan.tif"), sign_url(server, "ms.tif")
    names = {
        "images": [pan, ms],
        "item": [sign_url(server, "item.json")],
        "local item": [str(write_item(tmp_path / "item.json", pan=pan, ms=ms))],
        "gdal names": [f"/vsicurl/{pan}", f"/vsicurl/{ms}"],
        "s3 item": ["s3://bucket/item.json"],
    }[kind]
    with caplog.at_level(logging.DEBUG):
        result = CliRunner().invoke(siupan, ["fuse", *names, "-o", str(output_path), "-v"])
    assert result.exit_code == 0, result.output
    assert np.array_equal(read_raster(output_path), baseline_fusion)
    assert not [path for _, path, _ in server.requests if path.startswith("/bucket?")]  # listings
    assert "ms.tif" in result.output
    assert "SECRET" not in result.output + caplog.text + output_path.read_text("latin-1")


def test_assess_hides_signature_in_report(server, tmp_path):
    pan, ms = sign_url(server, "pan.tif"), sign_url(server, "ms.tif")
    siupan_core.fuse(pan, ms, server.directory / "bucket/fused.tif")
    report = tmp_path / "report.html"
    arguments = [
        "assess",
        pan,
        ms,
        "--fused",
        sign_url(server, "fused.tif"),
        "--report",
        str(report),
    ]
    result = CliRunner().invoke(siupan, [*arguments, "--json"])
    assert result.exit_code == 0, result.output
    assert ">ms.tif<" in report.read_text()
    assert "SECRET" not in result.output + report.read_text()


def test_open_job_inputs_reopens_remote_dataset_instead_of_copying_it(server):
    with (
        rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"),  # probing sidecars holds the GIL
        rasterio.open(sign_url(server, "pan.tif")) as pan,
        open_job_inputs(pan, sign_url(server, "ms.tif"), siupan_core.FuseOptions()) as inputs,
    ):
        assert (inputs.name, inputs.files) == (f"{server.url}/bucket/pan.tif", ())


def test_fuse_hides_signature_of_option_that_must_be_local(server, tmp_path):
    arguments = ["fuse", sign_url(server, "item.json"), "-o", str(tmp_path / "a.tif"), "-v"]
    for flag in ("--stretch-from", "--cutline"):
        result = CliRunner().invoke(siupan, [*arguments, flag, sign_url(server, "other.tif")])
        assert "bucket/other.tif" in result.output
        assert "SECRET" not in result.output


def test_open_inputs_signs_s3_requests_with_credentials(server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.delenv("AWS_NO_SIGN_REQUEST")
    with open_inputs("s3://bucket/item.json"):
        assert all("Credential=dummy" in r[2]["Authorization"] for r in server.requests)


@pytest.mark.parametrize(
    ("fault", "value", "expected", "when"),
    [
        ("required_query", "other", "access is denied", "item"),
        ("required_query", "other", "access is denied", "open"),
        ("required_query", "other", "access is denied", "read"),
        ("supports_ranges", False, "does not support range requests", "open"),
        ("is_stalled", True, "timed out", "item"),
    ],
)
def test_open_image_explains_failed_request(server, monkeypatch, fault, value, expected, when):
    monkeypatch.setenv("GDAL_HTTP_LOW_SPEED_TIME", "1")
    profile = {"tiled": True, "compress": "packbits"}
    write_raster(server.directory / "bucket/a.tif", make_noise(1, 8192, 256), **profile)
    url, original = sign_url(server, "a.tif"), getattr(server, fault)

    def read_image():
        with open_inputs(url) if when == "item" else open_image([url]) as image:
            setattr(server, fault, value)
            image.read(image.box)

    setattr(server, fault, original if when == "read" else value)
    with pytest.raises(SiupanError, match=rf"bucket/a\.tif': .*{expected}") as caught:
        read_image()
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    setattr(server, fault, original)
    with open_image([url]):  # the failure is not cached
        pass


def test_open_inputs_ignores_urls_of_item_that_is_not_specified(server, tmp_path):
    urls = {name: sign_url(server, f"{name}.tif") for name in ("pan", "ms")}
    write_item(tmp_path / "orders/a.json", **urls)
    write_raster(tmp_path / "orders/local.tif", make_noise(1, 256), make_transform(1))
    write_item(tmp_path / "orders/b.json", pan="local.tif", ms=urls["ms"])
    with pytest.raises(SiupanError), open_inputs(tmp_path / "orders"):
        pass
    with pytest.raises(SiupanError), pytest.warns(SiupanWarning):
        siupan_core.fuse_batch(tmp_path / "orders", outputs=tmp_path / "out")
    assert not server.requests


def test_open_inputs_reads_no_local_file_or_vrt_for_remote_item(server):
    bucket = server.directory / "bucket"
    source = f"<SimpleSource><SourceFilename>{bucket}/ms.tif</SourceFilename></SimpleSource>"
    band = f"<VRTRasterBand>{source}</VRTRasterBand>"
    size = 'rasterXSize="64" rasterYSize="64"'
    (bucket / "vrt.tif").write_text(f"<VRTDataset {size}>{band}</VRTDataset>")
    for href in (f"{bucket}/ms.tif", f"file://{bucket}/ms.tif", "vrt.tif"):
        write_item(bucket / "other.json", pan="pan.tif", ms=href)
        with pytest.raises(SiupanError), open_inputs(sign_url(server, "other.json")):
            pass


def test_open_inputs_requests_one_copy_of_each_band(server):
    write_raster(server.directory / "bucket/red.tif", make_noise(1, 64), make_transform(4))
    copies = {"red.jp2": 20, "red.tif": 20, "red_60m.tif": 60}
    assets = {k: {"href": k, "gsd": v, "eo:bands": [{"name": "red"}]} for k, v in copies.items()}
    write_item(server.directory / "bucket/other.json", pan="pan.tif", **assets)
    with open_inputs(sign_url(server, "other.json")) as inputs:
        assert inputs.pairs[0].ms.name == f"{server.url}/bucket/red.tif"


def test_distribute_windows_shares_nine_blocks_across_sentinel2_grids():
    tiles = set()
    for ratio, count, size in (1, 4, 64), (1, 4, 384), (2, 6, 128), (2, 5, 64), (6, 5, 64):
        image_box = Box(0, 0, 10980 // ratio, 10980 // ratio)
        for box in distribute_windows(image_box, count, size, ratio):
            searched = Box(*(ratio * edge for edge in box.add_margin(16)))
            tiles |= set(searched.align_to_grid(1024).iterate_tiles(1024))
    assert len(tiles) == 9


def test_distribute_windows_samples_few_blocks_of_large_pan():
    pan_windows = distribute_windows(Box(0, 0, 10_000, 10_000), 6, 128)
    ms_windows = distribute_windows(Box(0, 0, 2500, 2500), 5, 64, 4)
    footprints = [Box(*(4 * edge for edge in box.add_margin(16))) for box in ms_windows]
    for boxes, block_count in (pan_windows, 9), (footprints, 25):
        blocks = {block for box in boxes for block in box.align_to_grid(512).iterate_tiles(512)}
        assert len(blocks) == block_count


def test_distribute_windows_shares_few_blocks_of_large_image():
    grids = (4, 64), (5, 64), (4, 128), (6, 128)
    windows = [distribute_windows(Box(1, 0, 2499, 2500), *grid) for grid in grids]
    assert [len(set(boxes)) for boxes in windows] == [16, 25, 16, 36]
    assert len({box.align_to_grid(512) for boxes in windows for box in boxes}) == 9
