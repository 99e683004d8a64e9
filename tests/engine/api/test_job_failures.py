"""A job that fails or is cancelled reports the cause and leaves every file unchanged."""

import json
import re
import signal
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import torch
from click.testing import CliRunner
from scenes import make_scene, make_transform, write_scene_pair, write_scene_raster

from siupan_core import FuseOptions, OutputOptions, SiupanError, estimate_shift, fuse, fuse_arrays
from siupan_core.cli import siupan
from siupan_core.model.weights import get_bundled_weights_path
from siupan_core.raster import geotiff

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

SCENE = make_scene(160, shift=(1, -2))
FUSE_COMMAND = "fuse pan.tif ms.tif -o old.tif"
PATH_REMEDIES = "(check the path|choose another name|use the bundled weights)"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """The working directory, with a valid pair, an earlier output and several invalid files."""
    monkeypatch.chdir(tmp_path)
    _, ms_path = write_scene_pair(tmp_path, SCENE)
    write_scene_raster("distant.tif", SCENE.ms, make_transform(4, left=5000))
    write_scene_raster("empty.tif", 0 * SCENE.ms, make_transform(4), nodata=0)
    write_scene_raster("tiny.tif", SCENE.ms[:, :2, :2], make_transform(4))
    huge_vrt = '<VRTDataset rasterXSize="2000000000" rasterYSize="9"><VRTRasterBand/></VRTDataset>'
    for name, content in {
        "truncated.tif": ms_path.read_bytes()[:5000],
        "truncated.safetensors": get_bundled_weights_path().read_bytes()[:50_000],
        "truncated.json": b'{"siupan_registration": 1, "pa',
        "huge.vrt": huge_vrt.encode(),
        "old.tif": b"an earlier output",
    }.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


def assert_command_fails(directory, command, pattern):
    """Assert exit code 1, no changed file, and a one-line message with the cause and remedy."""
    files_before = read_directory(directory)
    result = CliRunner().invoke(siupan, [*command.split(), "--json"], catch_exceptions=False)
    last_event = json.loads(result.stdout.splitlines()[-1])
    assert (result.exit_code, last_event["event"]) == (1, "error")
    assert re.search(pattern, last_event["message"])
    assert "\n" not in last_event["message"]
    assert read_directory(directory) == files_before


def make_cancelling_callback(cancel_stage, call_count=1):
    """Return a progress callback that cancels at the `call_count`-th report of `cancel_stage`."""
    stages = []

    def report_progress(fraction, stage):
        stages.append(stage)
        if stages.count(cancel_stage) >= call_count:
            raise KeyboardInterrupt

    return report_progress


@pytest.mark.parametrize("command", ["fuse -o old.tif", "shift -o truncated.json"])
@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("ms.tif pan.tif", "ms.tif.*larger pixels.*pan.tif.*swap"),
        ("pan.tif distant.tif", "distant.tif.*do not overlap.*correct their georeferencing"),
        ("pan.tif empty.tif", "empty.tif.*no valid pixels.*check their nodata"),
        ("pan.tif tiny.tif", r"tiny.tif.*fewer than 4 MS pixels.*\(2 x 2\).*check the shift"),
        ("pan.tif truncated.tif", "truncated.tif.*damaged.*get a new copy"),
        ("pan.tif absent.tif", "absent.tif.*does not exist.*check the path"),
        ("pan.tif pan.tif", "pan.tif.*both PAN and MS.*use the single-band image"),
        ("huge.vrt ms.tif", "huge.vrt.*2000000000 x 9.*over the limit.*crop it"),
        ("pan.tif ms.tif -o ms.tif", "ms.tif.*also an input.*another name"),
        (
            "pan.tif ms.tif --weights truncated.safetensors",
            "truncated.safetensors.*damaged.*bundled",
        ),
        ("pan.tif ms.tif --device cuda:99", "no cuda:99 device.*siupan doctor"),
    ],
)
def test_cli_rejects_invalid_input(directory, command, arguments, pattern):
    assert_command_fails(directory, f"{command} {arguments}", pattern)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ("--registration truncated.json", "truncated.json.*damaged.*estimate the shift again"),
        ("--shift 1e12 0", "fewer than 4 MS pixels.*check the shift"),
        ("--extent 0 0 10 10", "outside 'pan.tif'.*x 500000 to 500160 and y 4999840 to 5000000"),
        ("--bands 5", "ms.tif.*bands 1 to 4, not '5'.*choose"),
    ],
)
def test_fuse_rejects_invalid_option(directory, option, pattern):
    assert_command_fails(directory, f"{FUSE_COMMAND} {option}", pattern)


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("shift pan.tif ms.tif -o old.tif", "is JSON.*old.tif.*end it in .json"),
        ("shift pan.tif ms.tif --vectors distant.tif", "is JSON.*distant.tif.*end it in .json"),
        ("assess pan.tif ms.tif --fused pan.tif --report old.tif", "old.tif.*end it in .html"),
        ("fuse /vsizip/a.zip/pan.tif ms.tif -o a.zip", "a.zip.*also an input.*another name"),
        ("fuse pan.tif outer.vrt -o ms.tif", "ms.tif.*also an input.*another name"),
        ("fuse pan.tif ms.tif -o pan.tif.ovr", "pan.tif.ovr.*change the input.*another name"),
        (f"{FUSE_COMMAND} --quality OLD.tif", "the same name.*OLD.tif.*rename"),
        ("fuse pan.tif ms.tif -o truncated.json", "truncated.json.*not a GeoTIFF.*another name"),
    ],
)
def test_cli_rejects_output_that_overwrites_other_data(directory, command, pattern):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("pan.tif")
    rasterio.shutil.copy("ms.tif", "inner.vrt", driver="VRT")
    inner_vrt = (directory / "inner.vrt").read_text()
    (directory / "outer.vrt").write_text(inner_vrt.replace("ms.tif", "inner.vrt"))
    assert_command_fails(directory, command, pattern)


@pytest.mark.parametrize("path", [pytest.param("n" * 300, id="too-long"), "loop", "loop/a"])
@pytest.mark.parametrize(
    "command",
    [
        "fuse {} ms.tif -o old.tif",
        "fuse {} -o old.tif",
        "fuse pan.tif ms.tif -o {}",
        *(f"{FUSE_COMMAND} --{option} {{}}" for option in ("weights", "cutline", "mask")),
        "shift pan.tif ms.tif -o {}",
        "batch {}",
    ],
)
def test_cli_rejects_unresolvable_path(directory, command, path):
    (directory / "loop").symlink_to("loop")
    assert_command_fails(directory, command.format(path), f"{path}.*{PATH_REMEDIES}")


def test_fuse_rejects_registration_of_another_pair(directory):
    other_paths = write_scene_pair(directory / "other", make_scene(128))
    estimate_shift(*other_paths, registration="other.json")
    command = f"{FUSE_COMMAND} --registration other.json"
    assert_command_fails(directory, command, "other.json.*another pair.*estimate the shift again")


def test_fuse_rejects_extent_without_valid_pixels(directory):
    write_scene_raster("half.tif", SCENE.ms[..., :20], make_transform(4))
    command = "fuse pan.tif half.tif -o old.tif --extent 500120 4999900 500150 4999950"
    assert_command_fails(directory, command, "half.tif.*no valid pixels.*choose an extent")


@pytest.mark.parametrize(
    ("input_dtype", "scale", "output_dtype", "pattern"),
    [
        ("uint16", 1, "uint8", "197 to 1216.*only 0 to 255.*a picture"),
        ("float32", -1, "uint16", "only 0 to 65535.*another data type"),
        ("float32", 1 / 2048, "uint16", "no fractions.*another data type"),
    ],
)
def test_fuse_rejects_lossy_output_dtype(directory, input_dtype, scale, output_dtype, pattern):
    write_scene_raster("ms.tif", SCENE.ms * scale, make_transform(4), input_dtype)
    assert_command_fails(directory, f"{FUSE_COMMAND} --dtype {output_dtype}", pattern)


@pytest.mark.parametrize(
    ("pan", "ms", "pattern"),
    [
        (SCENE.ms, SCENE.pan, "PAN first"),
        (SCENE.pan, SCENE.ms.transpose(1, 2, 0), "bands on the first axis"),
        (SCENE.pan, SCENE.ms * 1j, "real numbers"),
        (SCENE.pan * np.nan, SCENE.ms, "no valid pixels"),
    ],
)
def test_fuse_arrays_rejects_invalid_arrays(pan, ms, pattern):
    with pytest.raises(SiupanError, match=pattern):
        fuse_arrays(pan, ms)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty], ids=["numpy", "torch"])
def test_fuse_reports_out_of_memory(directory, monkeypatch, allocate):
    monkeypatch.setattr("siupan_core.raster.writer.GeoTiffWriter.write", lambda *_: allocate(2**58))
    assert_command_fails(directory, FUSE_COMMAND, "not enough memory.*fewer threads")


def test_fuse_reports_thread_creation_failure(directory):
    original_stack_size = threading.stack_size(2**50)
    try:
        assert_command_fails(directory, FUSE_COMMAND, "no more threads.*fewer threads")
    finally:
        threading.stack_size(original_stack_size)


@pytest.mark.parametrize(
    "command", [FUSE_COMMAND, "shift pan.tif ms.tif -o a.json --aligned old.tif"]
)
def test_cli_removes_temporary_files_when_disk_is_full(directory, command):
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, original_limits[1]))
    try:
        assert_command_fails(directory, command, "Cannot write 'old.tif'.*free disk space")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)


@pytest.mark.parametrize("stage", ["Measuring the shift", "Fusing", "Finishing the file"])
def test_fuse_changes_no_file_when_cancelled(directory, stage):
    files_before = read_directory(directory)
    progress = make_cancelling_callback(stage)
    with pytest.raises(KeyboardInterrupt):
        fuse("pan.tif", "ms.tif", "old.tif", FuseOptions(tile_size=64), progress=progress)
    assert read_directory(directory) == files_before


@pytest.mark.parametrize("output_options", [OutputOptions(cog=True), OutputOptions(overviews=True)])
def test_fuse_cancels_postprocessing_subprocess(tmp_path, output_path, monkeypatch, output_options):
    def read_first_overview():
        with rasterio.open(output_path, overview_level=0) as dataset:
            return dataset.read()

    paths = *write_scene_pair(tmp_path, make_scene((64, 600))), output_path
    fuse(*paths, None, output_options)
    files_before, expected_overview = read_directory(tmp_path), read_first_overview()

    monkeypatch.setattr(geotiff, "MAX_IN_PROCESS_VALUES", 0)  # forces the subprocess
    # The second report of this stage comes from the loop that waits for the subprocess.
    progress = make_cancelling_callback("Finishing the file", call_count=2)
    with pytest.raises(KeyboardInterrupt):
        fuse(*paths, FuseOptions(seed=1), output_options, progress)
    assert read_directory(tmp_path) == files_before

    fuse(*paths, None, output_options)
    assert np.array_equal(read_first_overview(), expected_overview)
    assert read_directory(tmp_path).keys() == files_before.keys()


def test_estimate_shift_changes_no_file_when_cancelled(directory):
    files_before = read_directory(directory)
    outputs = {"registration": "a.json", "aligned": "old.tif", "vectors": "a.geojson"}
    progress = make_cancelling_callback("Aligning")
    with pytest.raises(KeyboardInterrupt):
        estimate_shift("pan.tif", "ms.tif", progress=progress, **outputs)
    assert read_directory(directory) == files_before


def test_fuse_changes_no_file_when_quality_layer_fails(directory, monkeypatch):
    def fail_for_quality_layer(path, tiff):
        if tiff.name == "quality.tif":
            raise SiupanError("The disk is full.")

    monkeypatch.setattr(geotiff, "_check_not_truncated", fail_for_quality_layer)
    assert_command_fails(directory, f"{FUSE_COMMAND} --quality quality.tif", "disk is full")


@pytest.mark.parametrize(
    ("command", "locked_name"),
    [
        (f"{FUSE_COMMAND} --quality empty.tif", "old.tif"),
        (f"{FUSE_COMMAND} --quality empty.tif", "empty.tif"),
        ("shift pan.tif ms.tif -o a.json --aligned old.tif --vectors truncated.json", "old.tif"),
    ],
)
def test_cli_changes_no_file_when_one_rename_fails(directory, monkeypatch, command, locked_name):
    def replace_unless_locked(source, target):  # Windows locks the files that QGIS displays
        if locked_name in (source.name, target.name):
            raise PermissionError("the file is in use")
        return replace_path(source, target)

    replace_path = Path.replace
    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    assert_command_fails(directory, command, f"Cannot write '{locked_name}'.*in use")
