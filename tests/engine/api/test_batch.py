"""`siupan batch` without a cluster."""

import csv
import json
import os
import shutil
import sys
import tarfile
import threading
import zipfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from http_server import SIGNATURE, serve_directory
from scenes import (
    UTM_CRS,
    make_scene,
    make_transform,
    read_raster,
    write_scene_pair,
    write_scene_raster,
)

from siupan_core import FuseOptions, OutputOptions, SiupanError, fuse, fuse_batch
from siupan_core.api.batch.job_records import JobRecordStore
from siupan_core.api.batch.results import RowResult, write_results_csv
from siupan_core.cli import siupan
from siupan_core.model import weights

PAIRS = {name: make_scene(96, shift=(1, 1), seed=seed) for seed, name in enumerate("ab")}
ROW_A, ROW_B = "a/pan.tif,a/ms.tif,a.tif", "b/pan.tif,b/ms.tif,b.tif"
PREVIEW_OPTIONS = FuseOptions(method="gsa")


@pytest.fixture
def directory(tmp_path):
    for name, pair in PAIRS.items():
        write_scene_pair(tmp_path / "work" / name, pair)
    return tmp_path / "work"


def write_pair_list(directory, *rows):
    (directory / "pairs.csv").write_text("\n".join(["pan,ms,output", *rows]))
    return directory / "pairs.csv"


def run_and_get_statuses(pairs, *options):
    return [row.status for row in fuse_batch(pairs, *options).rows]


def invoke_batch(*arguments):
    return CliRunner().invoke(siupan, ["batch", *map(str, arguments)])


def test_batch_fails_only_invalid_rows(directory):
    (directory / "damaged.tif").write_bytes((directory / "a/ms.tif").read_bytes()[:900])
    result = invoke_batch(
        write_pair_list(directory, ROW_A, "a/pan.tif,damaged.tif,c.tif", "a/pan.tif,,", ROW_B)
    )
    assert result.exit_code == 1
    assert result.stdout.endswith("2 fused, 0 skipped as finished, 2 failed.\n")
    assert "Line 3: failed: Cannot" in result.stdout
    assert not (directory / "c.tif").exists()
    assert sorted(path.name for path in (directory / ".siupan-batch").glob("*.json")) == [
        "a.tif.json",
        "b.tif.json",
    ]


def test_batch_matches_fuse_output(directory):
    for band in range(4):
        write_scene_raster(
            directory / f"{band}.tif", PAIRS["a"].ms[band : band + 1], make_transform(4)
        )
    pairs = write_pair_list(directory, "a/pan.tif,0.tif;1.tif;2.tif;3.tif,out.tif")
    result = invoke_batch(pairs, "--steps", 1, "--bands", "3,1", "--co", "TFW=YES", "--json")
    result_event = json.loads(result.stdout.splitlines()[-1])
    assert (
        result.exit_code,
        result_event["fused"],
        result_event["rows"][0]["fusion"]["steps"],
    ) == (0, 1, 1)
    options = FuseOptions(steps=1, bands=[3, 1])
    fuse(directory / "a/pan.tif", directory / "a/ms.tif", directory / "expected.tif", options)
    assert np.array_equal(
        read_raster(directory / "out.tif"), read_raster(directory / "expected.tif")
    )
    assert (directory / "out.tfw").exists()


def test_fuse_batch_reads_landsat_product_and_protects_its_bands(directory):
    pair = make_scene(96, bands=2, ratio=2)
    write_scene_raster(directory / "B8.TIF", pair.pan, make_transform(1))
    for band in (1, 2):
        write_scene_raster(directory / f"B{band}.TIF", pair.ms[band - 1 : band], make_transform(2))
    names = [f'FILE_NAME_BAND_{band} = "B{band}.TIF"' for band in (1, 2, 8)]
    (directory / "MTL.txt").write_text("\n".join(['SPACECRAFT_ID = "LANDSAT_8"', *names, "END"]))
    before = (directory / "B2.TIF").read_bytes()
    rejected, fused = fuse_batch(
        write_pair_list(directory, "a/pan.tif,a/ms.tif,B2.TIF", "MTL.txt,,l.tif")
    ).rows
    assert (rejected.status, fused.status) == ("failed", "fused")
    assert sum("lacks B3" in warning for warning in fused.warnings) == 1
    assert (directory / "B2.TIF").read_bytes() == before


def test_fuse_batch_reruns_row_after_band_is_added(directory):
    pair = make_scene(96, bands=2, ratio=2)
    write_scene_raster(directory / "B8.TIF", pair.pan, make_transform(1))
    names = [f'FILE_NAME_BAND_{band} = "B{band}.TIF"' for band in (1, 2, 8)]
    (directory / "MTL.txt").write_text("\n".join(['SPACECRAFT_ID = "LANDSAT_8"', *names, "END"]))
    for band in (1, 2):
        write_scene_raster(directory / f"B{band}.TIF", pair.ms[band - 1 : band], make_transform(2))
        assert run_and_get_statuses(write_pair_list(directory, "MTL.txt,,l.tif")) == ["fused"]
        assert len(read_raster(directory / "l.tif")) == band


def test_fuse_batch_loads_weights_once(directory, monkeypatch):
    # A copy is not in the cache yet.
    path = shutil.copy(weights.get_bundled_weights_path(), directory / "copy.safetensors")
    monkeypatch.setattr(weights, "load_weights", load_weights := Mock(wraps=weights.load_weights))
    assert run_and_get_statuses(
        write_pair_list(directory, ROW_A, ROW_B), FuseOptions(weights=path)
    ) == ["fused", "fused"]
    assert load_weights.call_count == 1


def test_fuse_batch_resumes_in_copied_directory(directory):
    fuse_batch(write_pair_list(directory, ROW_A, ROW_B))
    (directory / "b.tif").unlink()
    with rasterio.open(directory / "a/ms.tif") as dataset:  # as QGIS does
        dataset.stats()
    assert (directory / "a/ms.tif.aux.xml").exists()
    copy = shutil.copytree(directory, directory.with_name("copy"))
    modification_time = (copy / "a.tif").stat().st_mtime_ns
    assert run_and_get_statuses(copy / "pairs.csv", FuseOptions(threads=1)) == ["skipped", "fused"]
    assert (copy / "a.tif").stat().st_mtime_ns == modification_time


def test_fuse_batch_reruns_row_after_input_or_option_change(directory):
    fuse_batch(pairs := write_pair_list(directory, ROW_A))
    (directory / "a.tif.ovr").touch()
    write_scene_raster(directory / "a/ms.tif", 2 * PAIRS["a"].ms, make_transform(4))
    assert run_and_get_statuses(pairs) == ["fused"]
    assert np.nanmean(read_raster(directory / "a.tif")) > 1.9 * PAIRS["a"].ms.mean()
    assert not (directory / "a.tif.ovr").exists()
    assert run_and_get_statuses(pairs, None, OutputOptions(dtype="float32")) == ["fused"]


@pytest.mark.parametrize("case", ["no record", "replaced", "another pair", "damaged record"])
def test_fuse_batch_keeps_unrecorded_file_at_output_path(directory, case):
    fuse_batch(
        write_pair_list(directory, "b/pan.tif,b/ms.tif,a.tif" if case == "another pair" else ROW_A)
    )
    if case == "no record":
        shutil.rmtree(directory / ".siupan-batch")
    elif case == "replaced":
        fuse(directory / "b/pan.tif", directory / "b/ms.tif", directory / "a.tif")
    elif case == "damaged record":
        (directory / ".siupan-batch/a.tif.json").write_text("[1]")
    before = (directory / "a.tif").read_bytes()
    (row,) = fuse_batch(write_pair_list(directory, ROW_A)).rows
    assert "is not a batch's output for this pair" in row.error
    assert (directory / "a.tif").read_bytes() == before


def test_fuse_batch_keeps_file_created_during_fusion(directory):
    def create_conflicting_output(fraction, stage):
        if fraction > 0.5:
            (directory / "a.tif").write_text("user file")

    assert (
        fuse_batch(write_pair_list(directory, ROW_A), progress=create_conflicting_output).failed
        == 1
    )
    assert (directory / "a.tif").read_text() == "user file"


def test_fuse_batch_resumes_after_interrupt_between_record_and_rename(directory, monkeypatch):
    def interrupt(*arguments, record=JobRecordStore.write_record):
        record(*arguments)
        raise KeyboardInterrupt

    fuse_batch(pairs := write_pair_list(directory, ROW_A))
    with monkeypatch.context() as patch:
        patch.setattr(JobRecordStore, "write_record", interrupt)
        assert invoke_batch(pairs, "--steps", 1).exit_code == 130
    assert run_and_get_statuses(pairs, FuseOptions(steps=1)) == ["fused"]


def test_fuse_batch_keeps_finished_rows_when_progress_raises(directory):
    def cancel(fraction, stage):
        if fraction > 0.9:
            raise RuntimeError("canceled")

    with pytest.raises(RuntimeError, match="canceled"):
        fuse_batch(write_pair_list(directory, ROW_A, ROW_B), progress=cancel)
    assert (directory / "a.tif").exists()
    assert not list(directory.rglob("b.tif"))


def test_fuse_batch_fails_only_row_with_unexpected_error(directory, monkeypatch):
    def fail_on_a(pan, *arguments):
        return 1 / 0 if Path(pan).parent.name == "a" else fuse(pan, *arguments)

    monkeypatch.setattr("siupan_core.api.fuse.fuse", fail_on_a)
    assert run_and_get_statuses(write_pair_list(directory, ROW_A, ROW_B)) == ["failed", "fused"]


def test_fuse_batch_names_output_path_in_errors(directory):
    (row,) = fuse_batch(write_pair_list(directory, "a/pan.tif,a/ms.tif,a.png")).rows
    assert f"'{directory / 'a.png'}' would mislead" in row.error


def test_fuse_batch_reports_missing_dask(directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "siupan_core.api.batch.cluster", raising=False)
    with pytest.raises(SiupanError, match="dask extra"):
        fuse_batch(write_pair_list(directory, ROW_A), scheduler="unused")


def test_fuse_batch_reruns_row_after_sidecar_or_archive_change(directory):
    def write_archive(name):
        with zipfile.ZipFile(directory / "in.zip", "w") as archive:
            for image in ("pan.tif", "ms.tif"):
                archive.write(directory / name / image, image)

    write_archive("a")
    archive_path = f"/vsizip/{directory}/in.zip"
    pairs = write_pair_list(
        directory, ROW_A, f"{archive_path}/pan.tif,{archive_path}/ms.tif,zipped.tif"
    )
    assert run_and_get_statuses(pairs) == ["fused"] * 2
    assert run_and_get_statuses(pairs) == ["skipped"] * 2
    write_archive("b")
    nodata = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    (directory / "a/ms.tif.aux.xml").write_text(f"<PAMDataset>{nodata}</PAMDataset>")
    assert run_and_get_statuses(pairs) == ["fused"] * 2


def test_batch_reports_untrusted_row_when_skipped(directory):
    pairs = write_pair_list(directory, "a/pan.tif,b/ms.tif,c.tif", ROW_B)
    for status in ("fused", "skipped"):
        result = invoke_batch(pairs, "--no-shift")
        assert f"Line 2: {status} {directory / 'c.tif'} (NOT TRUSTED)" in result.stdout
        assert "Warning: Line 2:" in result.stderr
        assert result.stdout.endswith("Do not trust 1 of the outputs.\n")


def test_fuse_batch_accepts_records_of_version_0_1_0(tmp_path):
    with tarfile.open(Path(__file__).parent / "data/batch-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for record_path in tmp_path.glob(
        ".siupan-batch/*.json"
    ):  # the archive keeps only whole seconds
        for name, (_, time) in json.loads(record_path.read_text())["inputs"].items():
            os.utime(tmp_path / name, ns=(time, time))
    rows = fuse_batch(tmp_path / "plain.csv").rows
    assert [(row.status, row.trusted) for row in rows] == [("skipped", True), ("skipped", False)]
    options = "--bands 2 --seed 5 --no-shift --dtype int16 --co COMPRESS=DEFLATE"
    assert "1 skipped" in invoke_batch(tmp_path / "options.csv", *options.split()).stdout
    assert run_and_get_statuses(tmp_path / "options.csv") == ["fused"]
    (tmp_path / "ms.tif.aux.xml").touch()
    assert run_and_get_statuses(tmp_path / "plain.csv") == ["fused", "skipped"]


def test_fuse_batch_accepts_records_of_version_0_2_0(tmp_path):
    with tarfile.open(Path(__file__).parent / "data/batch-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    geom = next(tmp_path.glob("in/plain/pan.*")).with_suffix(".geom")  # 0.2.0 did not record it
    geom.write_text("type: ossimImageGeometry")
    os.utime(geom, (0, 0))
    rows = fuse_batch(tmp_path / "in", outputs=tmp_path / "out", quality=True).rows
    assert [(row.output.name, row.status, row.trusted, round(row.dx)) for row in rows] == [
        ("landsat.tif", "skipped", True, 0),
        ("plain.tif", "skipped", True, 1),
    ]
    options = (
        FuseOptions(bands=[2], shift=(1, 1), seed=5),
        OutputOptions(dtype="int16", creation_options={"COMPRESS": "DEFLATE"}),
    )
    assert run_and_get_statuses(tmp_path / "options.csv", *options) == ["skipped"]
    assert run_and_get_statuses(tmp_path / "options.csv") == ["fused"]


def test_fuse_batch_waits_for_concurrent_batch(directory):
    pairs, waiting, second_statuses = write_pair_list(directory, ROW_A), threading.Event(), []

    def signal_waiting(fraction, stage):
        if "Waiting" in stage:
            waiting.set()

    second_batch = threading.Thread(
        target=lambda: second_statuses.extend(
            run_and_get_statuses(pairs, None, None, signal_waiting)
        )
    )

    def start_second_batch(fraction, stage):
        if "Fusing" in stage and not waiting.is_set():
            second_batch.start()
            assert waiting.wait(timeout=60)

    assert run_and_get_statuses(pairs, None, None, start_second_batch) == ["fused"]
    second_batch.join()
    assert second_statuses == ["skipped"]


def test_batch_writes_outputs_and_table_for_directory(directory):
    (directory / "c").mkdir()
    for name in ("pan.tif", "ms.tif"):
        (directory / "c" / name).write_text("damaged")
    output_directory = directory / "new/results"
    for status in ("fused", "skipped"):
        result = invoke_batch(directory, "-o", output_directory, "--picture", "natural")
        assert (result.exit_code, f"b: {status}" in result.stdout) == (1, True)
        with (output_directory / "siupan-results.csv").open(encoding="utf-8-sig") as file:
            a, b, c = csv.DictReader(file)
        assert (a["status"], a["trusted"], b["output"]) == (
            status,
            "yes",
            str(output_directory / "b.tif"),
        )
        assert float(a["dx"]) == pytest.approx(1, abs=0.2)
        assert (c["status"], c["output"], bool(c["message"])) == ("failed", "", True)
    assert read_raster(output_directory / "a.tif").shape == (3, 96, 96)


@pytest.mark.parametrize("text", ["=1+1", " @A1", "a;-1", "a\n+1"])
def test_write_results_csv_escapes_formulas(tmp_path, text):
    write_results_csv(tmp_path / "t.csv", [RowResult(1, None, "failed", text, dx=-1)])
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["message"].count("'"), row["message"].replace("'", "")) == (1, text)
    assert row["dx"] == "-1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (".", "with -o"),
        (". -o .", "both the input and the output"),
        ("empty -o out", "contains no product"),
        ("pairs.csv -o out", "names its own outputs"),
    ],
)
def test_batch_rejects_invalid_output_directory(directory, monkeypatch, arguments, message):
    monkeypatch.chdir(write_pair_list(directory, ROW_A).parent)
    Path("empty").mkdir()
    result = invoke_batch(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert not Path("out").exists()


def test_batch_keeps_quality_layer_consistent_with_output(directory):
    pairs, quality_path = write_pair_list(directory, ROW_A), directory / "a_quality.tif"
    assert "1 fused" in invoke_batch(pairs, "--quality").stdout
    assert read_raster(quality_path).shape == (2, 96, 96)
    quality_path.unlink()
    assert "1 fused" in invoke_batch(pairs, "--quality").stdout
    assert (run_and_get_statuses(pairs), quality_path.exists()) == (["skipped"], True)
    assert (run_and_get_statuses(pairs, FuseOptions(seed=1)), quality_path.exists()) == (
        ["fused"],
        False,
    )
    quality_path.write_text("user file")
    assert "is not a batch's output" in invoke_batch(pairs, "--quality").stdout
    assert quality_path.read_text() == "user file"


def test_fuse_batch_reruns_row_after_cutline_change(directory, monkeypatch):
    monkeypatch.chdir(directory)
    for size in (40, 8):
        corners = [make_transform(1) @ xy for xy in [(0, 0), (size, 0), (0, size), (0, 0)]]
        crs = {"type": "name", "properties": {"name": UTM_CRS}}
        polygon = {"type": "Polygon", "coordinates": [corners], "crs": crs}
        Path("area.geojson").write_text(json.dumps(polygon))
        output_options = OutputOptions(cutline="area.geojson")
        assert run_and_get_statuses(write_pair_list(directory, ROW_A), None, output_options) == [
            "fused"
        ]
        assert read_raster("a.tif").shape == (4, size, size)


def test_fuse_batch_lists_input_directory_once(directory, monkeypatch):
    rows = [f"a/pan.tif,a/ms.tif,a/{index}.tif" for index in range(2)]
    monkeypatch.setattr(os, "walk", walk := Mock(wraps=os.walk))
    for expected_count, status in enumerate(["fused", "skipped"], 1):
        statuses = run_and_get_statuses(write_pair_list(directory, *rows), PREVIEW_OPTIONS)
        assert (statuses, walk.call_count) == ([status] * 2, expected_count)


def test_fuse_batch_tracks_url_without_storing_its_signature(directory, monkeypatch):
    with serve_directory(directory) as server:

        def run_batch(query):
            server.required_query = query
            pairs = write_pair_list(directory, f"a/pan.tif,{server.url}/a/ms.tif?{query},a.tif")
            return run_and_get_statuses(pairs, PREVIEW_OPTIONS)

        assert run_batch(SIGNATURE) == ["fused"]
        assert "SECRET" not in (directory / ".siupan-batch/a.tif.json").read_text()
        monkeypatch.chdir(directory)
        assert run_batch("sig=renewed") == ["skipped"]
        write_scene_raster(directory / "a/ms.tif", 2 * PAIRS["a"].ms, make_transform(4))
        assert run_batch("sig=renewed") == ["fused"]
