"""Output path checks, atomic writes and the removal of stale staging directories."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest

from siupan_core.errors import SiupanError
from siupan_core.runtime import files
from siupan_core.runtime.files import (
    GEOTIFF,
    JSON,
    check_outputs,
    find_local_files,
    write_atomically,
    write_text,
)

SLOW_WRITER_SCRIPT = """
import time
from siupan_core.runtime.files import write_atomically
with write_atomically("out.tif") as temporary_path:
    temporary_path.write_text("partial")
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(files.__file__).parents[2]))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "/vsizip/{relative}/in/pan.tif",
        "/vsizip/{absolute}/pan.tif",
        "/vsizip{absolute}/pan.tif",
        "/vsizip/{{{absolute}}}/pan.tif",
        "/vsitar//vsigzip/{absolute}/pan.tif",
        "/vsisubfile/0_99,{relative}",
        'NETCDF:"{absolute}":pan',
        "GTIFF_DIR:2:{relative}",
        "vrt://{absolute}?bands=1",
        "{relative}|layername=fields",
    ],
)
def test_find_local_files_resolves_gdal_names(tmp_path, name):
    container = Path("May, June/a.bin")
    container.parent.mkdir()
    container.touch()
    name = name.format(relative=container, absolute=tmp_path / container)
    assert [file.absolute() for file in find_local_files(name)] == [tmp_path / container]
    with pytest.raises(SiupanError, match="also an input"):
        check_outputs([name, None], (None, JSON), (container, GEOTIFF))


@pytest.mark.parametrize(
    ("content", "file_format", "expectation"),
    [
        (b"II*\0..", GEOTIFF, nullcontext()),
        (b"II*\0..", JSON, pytest.raises(SiupanError, match="'old' exists and is not JSON")),
        (b" {", JSON, nullcontext()),
        (b"", JSON, nullcontext()),
    ],
)
def test_check_outputs_uses_signature_without_suffix(content, file_format, expectation):
    Path("old").write_bytes(content)
    with expectation:
        check_outputs([], ("old", file_format))


def test_write_text_follows_symlink_and_preserves_inputs():
    Path("link.json").symlink_to("a.json")
    write_text("link.json", "é")
    with pytest.raises(SiupanError, match="also an input"):
        write_text("link.json", "other", inputs=["a.json"])
    assert Path("a.json").read_text(encoding="utf-8") == "é"
    Path("raster.json").symlink_to("a.tif")
    with pytest.raises(SiupanError, match="would mislead"):
        check_outputs([], ("raster.json", JSON))


@pytest.mark.parametrize("name", ["out.tif.msk", "out.tfw"])
def test_write_atomically_rejects_sidecar_that_is_input(name):
    Path(name).write_text("input")
    expectation = pytest.raises(SiupanError, match="would change the input")
    with expectation, write_atomically("out.tif", [name]) as temporary_path:
        temporary_path.touch()
        temporary_path.with_suffix(".tfw").touch()
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [(name, "input")]


def test_write_text_accepts_maximum_name_length():
    write_text("n" * 255, "text")
    assert Path("n" * 255).read_text() == "text"


def test_write_text_removes_staging_of_killed_process_only():
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_WRITER_SCRIPT], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        write_text("other.json", "")
        process.kill()
    assert [file.read_text() for file in Path().rglob("out.tif")] == ["partial"]
    write_text("other.json", "")
    assert list(Path().iterdir()) == [Path("other.json")]


def test_write_text_removes_staging_of_other_host_when_idle():
    staging = Path(".siupan-zzzz-00000000/draft")
    staging.mkdir(parents=True)
    write_text("other.json", "")
    assert staging.exists()
    os.utime(staging, (0, 0))
    write_text("other.json", "")
    assert not staging.parent.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_write_text_keeps_mode_of_replaced_file(mode):
    Path("a.json").touch()
    Path("a.json").chmod(mode)
    write_text("a.json", "text")
    assert Path("a.json").stat().st_mode & 0o777 == mode


def test_write_text_scans_large_directory_periodically(monkeypatch):
    for index in range(3 * files.SCANNED_ENTRIES_PER_WRITE):
        Path(f"{index}.tif").touch()
    monkeypatch.setattr(
        files, "remove_stale_staging", scan := Mock(wraps=files.remove_stale_staging)
    )
    for _ in range(8):
        write_text("a.json", "")
    assert scan.call_count == 2
