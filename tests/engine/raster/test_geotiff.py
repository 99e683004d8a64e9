"""GeoTIFF output: encoding, nodata, metadata, overviews and write failures."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.env import GDALVersion
from scenes import (
    make_noise,
    make_rpcs,
    make_transform,
    open_without_warnings,
    write_noise_pair,
    write_raster,
)

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.image.box import Box
from siupan_core.options import OUTPUT_TYPES, OutputOptions
from siupan_core.raster.inputs import open_inputs
from siupan_core.raster.metadata import Band
from siupan_core.raster.output_plan import plan_output
from siupan_core.raster.outputs import create_fused_output, create_ms_output
from siupan_core.raster.writer import encode_values, select_nodata


@pytest.fixture
def inputs(tmp_path):
    with open_inputs(*write_noise_pair(tmp_path, make_noise(2, 150, 280))) as opened:
        yield opened


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.tif"


def create_output(path, inputs, box=None, bands=None, tags=None, **options):
    plan = plan_output(inputs, OutputOptions(**options), bands)
    return create_fused_output(path, replace(plan, box=box or plan.box), tags=tags, threads=2)


def write_output(path, inputs, values=None, valid=None, **options):
    """Write like the engine: from several threads, skipping tiles without valid pixels."""
    values = (
        make_noise(len(options.get("bands", inputs.band_info)), *inputs.grid.box.shape)
        if values is None
        else values
    )
    valid = np.ones(inputs.grid.box.shape, bool) if valid is None else valid
    with create_output(path, inputs, **options) as writer, ThreadPoolExecutor(2) as pool:

        def write_tile(box):
            if valid[box.slices].any():
                writer.write(box, values[:, *box.slices].astype("float32"), valid[box.slices])

        list(pool.map(write_tile, options.get("box", inputs.grid.box).iterate_tiles(512)))
    return values


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


@contextmanager
def limit_file_size(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(OUTPUT_TYPES[:-2]),
    nodata=st.sampled_from(["min", "max", 0, 100]),
    numbers=st.lists(st.floats(width=32, allow_nan=False) | st.floats(-300, 300, width=32)),
)
def test_encode_values_rounds_clips_and_avoids_nodata(dtype, nodata, numbers):
    limits = np.iinfo(dtype)
    nodata = getattr(limits, nodata) if isinstance(nodata, str) else nodata
    numbers = [*numbers, float(np.float32(nodata))]
    encoded = encode_values(np.array([[numbers]], "float32"), None, np.dtype(dtype), nodata)
    for number, result in zip(numbers, encoded.ravel().tolist(), strict=True):
        nearest = round(min(max(number, limits.min), limits.max))
        assert result != nodata
        assert abs(result - nearest) <= (nearest == nodata) + abs(nearest) * 2e-7


def test_output_is_tiled_and_has_no_nodata_if_all_pixels_are_valid(inputs, output_path):
    values = make_noise(2, 600, 1120)
    values[1] = 0
    write_output(output_path, inputs, values)
    with open_without_warnings(output_path) as result:
        assert (result.transform, result.crs) == (make_transform(1), inputs.grid.crs)
        assert (result.nodata, result.compression) == (None, None)
        assert result.block_shapes[0] == (512, 512)
        assert np.array_equal(result.read(), values)


@pytest.mark.parametrize("options", [{}, {"creation_options": {"compress": "zstd"}}, {"cog": True}])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float32"])
@pytest.mark.parametrize("missing", [np.s_[512:, 1024:], np.s_[590:, 1100:]])
def test_output_masks_exactly_the_invalid_pixels(inputs, output_path, dtype, missing, options):
    valid = np.ones((600, 1120), bool)
    valid[missing] = False
    write_output(output_path, inputs, np.full((2, 600, 1120), -1e20), valid, dtype=dtype, **options)
    with open_without_warnings(output_path) as result:
        assert ((result.read_masks() > 0) == valid).all()


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("float32", 0), ("float64", -99)])
def test_output_inherits_and_avoids_ms_nodata(tmp_path, output_path, dtype, nodata):
    with open_inputs(
        *write_noise_pair(tmp_path, make_noise(2, 16, dtype=dtype), nodata=nodata)
    ) as inputs:
        write_output(output_path, inputs, np.full((2, 64, 64), nodata))
    with open_without_warnings(output_path) as result:
        assert (result.nodata, result.dtypes[0]) == (nodata, dtype)
        assert result.read_masks().all()
        assert result.read() == pytest.approx(nodata, abs=1)


@pytest.mark.parametrize("cog", [False, True])
def test_output_copies_metadata_of_selected_bands(tmp_path, output_path, cog):
    pan, ms = write_noise_pair(tmp_path, make_noise(4, 16, dtype="uint8"), photometric="minisblack")
    with open_without_warnings(ms[0], "r+") as source:
        source.colorinterp = [ColorInterp[c] for c in ("blue", "green", "red", "undefined")]
        source.descriptions, source.units = list("BGRN"), ["a", "b", "c", "d"]
        source.scales, source.offsets = [1, 2, 3, 4], [5, 6, 7, 8]
        source.update_tags(3, wavelength="660", STATISTICS_MEAN="1")
        source.update_tags(3, ns="IMAGERY", CENTRAL_WAVELENGTH_UM="0.66")
    options = {"bands": [2, 1, 0, 3], "tags": {"A": "1"}, "cog": cog}
    with open_inputs(pan, ms) as inputs, create_output(output_path, inputs, **options) as writer:
        writer.write(inputs.grid.box, make_noise(4, 64, dtype="float32"))
        writer.add_tags({"B": "2"})
    with open_without_warnings(output_path) as result:
        assert [c.name for c in result.colorinterp] == ["red", "green", "blue", "undefined"]
        assert (result.descriptions, result.units) == (tuple("RGBN"), tuple("cbad"))
        assert (result.scales, result.offsets) == ((3, 2, 1, 4), (7, 6, 5, 8))
        assert result.tags(1) == {"wavelength": "660"}
        if not cog or GDALVersion.runtime().at_least("3.10"):  # earlier COGs drop this domain
            assert result.tags(1, ns="IMAGERY") == {"CENTRAL_WAVELENGTH_UM": "0.66"}
        assert result.tags().items() >= {"A": "1", "B": "2"}.items()
    assert sorted(read_directory(tmp_path)) == ["ms.tif", "out.tif", "pan.tif"]


@pytest.mark.parametrize("cog", [False, True])
def test_output_never_tags_fourth_byte_band_as_alpha(tmp_path, output_path, cog):
    paths = write_noise_pair(tmp_path, make_noise(4, 16, dtype="uint8"), photometric="minisblack")
    with open_inputs(*paths) as inputs:
        write_output(output_path, inputs, cog=cog)
    with open_without_warnings(output_path) as result:
        assert ColorInterp.alpha not in result.colorinterp


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_output_masks_nan_only_in_its_band(inputs, output_path, dtype):
    values = make_noise(2, 600, 1120, "float32")
    values[1, 550:, 7] = np.nan
    write_output(output_path, inputs, values, dtype=dtype)
    with open_without_warnings(output_path) as result:
        assert np.array_equal(result.read_masks() == 0, np.isnan(values))


def test_output_covers_requested_box(inputs, output_path):
    box = Box(70, 300, 590, 1100)
    values = write_output(
        output_path, inputs, box=box, creation_options={"COMPRESS": "DEFLATE", "TFW": "YES"}
    )
    with open_without_warnings(output_path) as result:
        assert result.transform == make_transform(1, 300, 70)
        assert np.array_equal(result.read(), values[:, *box.slices])
    assert output_path.with_suffix(".tfw").exists()


@pytest.mark.parametrize("options", [{}, {"picture": "natural", "bands": [0, 1, 1]}])
@pytest.mark.parametrize("model", ["rpcs", "gcps"])
def test_output_inherits_sensor_model(tmp_path, output_path, model, options):
    def make_profile(size):
        corners = (0, 0), (0, 1), (1, 0), (1, 1)
        gcps = [GroundControlPoint(v * size, u * size, 15 + u, 45 - v) for u, v in corners]
        return {"crs": "EPSG:4326", model: make_rpcs(size) if model == "rpcs" else gcps}

    pan = write_raster(tmp_path / "pan.tif", make_noise(1, 64), **make_profile(64))
    with open_inputs(
        pan, [write_raster(tmp_path / "ms.tif", make_noise(2, 16), **make_profile(16))]
    ) as inputs:
        write_output(output_path, inputs, box=Box(10, 20, 64, 64), **options)
    with open_without_warnings(output_path) as result:
        if model == "rpcs":
            assert (result.rpcs.line_off, result.rpcs.samp_off) == (21.5, 11.5)
            assert result.crs is None
        else:
            (first, *_), crs = result.gcps
            assert (first.row, first.col, first.x, crs.to_epsg()) == (-10, -20, 15, 4326)


def test_output_keeps_crs_unsupported_by_geotiff_keys(tmp_path, output_path):
    crs = "+proj=eqearth +lon_0=20 +datum=WGS84"
    pan = write_raster(tmp_path / "pan.tif", make_noise(1, 64), make_transform(1), crs=crs)
    with open_inputs(
        pan, [write_raster(tmp_path / "ms.tif", make_noise(2, 16), make_transform(4), crs=crs)]
    ) as inputs:
        write_output(output_path, inputs)
    with open_without_warnings(output_path) as result:
        assert result.crs.to_dict()["proj"] == "eqearth"


def test_create_ms_output_uses_ms_grid(inputs, output_path):
    with create_ms_output(output_path, inputs.pairs[0]) as writer:
        writer.write(inputs.pairs[0].ms.box, make_noise(2, 150, 280, "float32"))
    with open_without_warnings(output_path) as result:
        assert result.transform == make_transform(4)
        assert np.array_equal(result.read(), make_noise(2, 150, 280))


@pytest.mark.parametrize("option", ["cog", "overviews"])
def test_output_has_requested_overviews(inputs, output_path, option):
    values = write_output(output_path, inputs, **{option: True})
    with open_without_warnings(output_path) as result:
        assert result.overviews(1) == [2, 4]
        assert (result.tags(ns="IMAGE_STRUCTURE").get("LAYOUT") == "COG") == (option == "cog")
        assert np.array_equal(result.read(), values)


def test_large_compressed_output_is_bigtiff(tmp_path, output_path):
    def write_empty_vrt(name, size):
        band = '<VRTRasterBand dataType="UInt16"/>'
        text = f'<VRTDataset rasterXSize="{size}" rasterYSize="{size}">{band}</VRTDataset>'
        (tmp_path / name).write_text(text)
        return tmp_path / name

    with (
        pytest.warns(SiupanWarning),
        open_inputs(
            write_empty_vrt("pan.vrt", 48000), [write_empty_vrt("ms.vrt", 12000)]
        ) as inputs,
        create_output(output_path, inputs, creation_options={"COMPRESS": "DEFLATE"}),
    ):
        pass
    assert output_path.read_bytes()[:4] == b"II+\0"


def test_output_replaces_old_file_and_sidecars_only_on_success(inputs, output_path):
    for suffix in ("", ".aux.xml", ".ovr"):
        output_path.with_name(output_path.name + suffix).write_text("old")
    before = read_directory(output_path.parent)
    with pytest.raises(KeyboardInterrupt), create_output(output_path, inputs):
        raise KeyboardInterrupt
    assert read_directory(output_path.parent) == before
    write_output(output_path, inputs)
    assert sorted(read_directory(output_path.parent)) == ["ms.tif", "out.tif", "pan.tif"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"creation_options": {"COMPRESS": "LZW"}},
        {"cog": True},
        {"overviews": True},
        {"picture": "natural", "bands": [0, 1, 1]},
    ],
)
def test_output_reports_full_disk_at_any_stage(inputs, output_path, options):
    write_output(output_path, inputs, **options)
    before, size = read_directory(output_path.parent), output_path.stat().st_size
    for limit in (size // 3, size - 70_000, size - 300, size - 1):
        with pytest.raises(SiupanError, match=r"out\.tif.*disk space"), limit_file_size(limit):
            write_output(output_path, inputs, **options)
        assert read_directory(output_path.parent) == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ms.tif", {}, "also an input"),
        ("missing/out.tif", {}, "does not exist"),
        (".", {}, "is a directory"),
        ("out.png", {}, "end it in .tif"),
        ("out.tif", {"creation_options": {"COMPRES": "LZW"}}, "COMPRES"),
        ("out.tif", {"creation_options": {"COMPRESS": "ZIP"}}, "ZIP"),
        ("out.tif", {"creation_options": {"COMPRESS": "JPEG"}}, "creation options"),
        ("out.tif", {"creation_options": {"BLOCKXSIZE": "100"}}, "creation options"),
        ("out.tif", {"creation_options": {"TILED": "YES"}, "cog": True}, "COG driver"),
    ],
)
def test_output_rejects_invalid_path_or_options_before_writing(
    inputs, tmp_path, name, options, message
):
    before = read_directory(tmp_path)
    with (
        pytest.raises(SiupanError, match=message),
        create_output(tmp_path / name, inputs, **options),
    ):
        pytest.fail("the writer was created")
    assert read_directory(tmp_path) == before


def test_output_rejects_size_above_free_disk_space(inputs, output_path, monkeypatch):
    usage = shutil.disk_usage(output_path.parent)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SiupanError, match="needs 3 MB"), create_output(output_path, inputs):
        pytest.fail("the writer was created")


@pytest.mark.parametrize(("dtype", "nodata"), [("int64", -(2.0**63)), ("uint64", 2**64 - 1)])
def test_select_nodata_replaces_value_that_rasterio_would_corrupt(tmp_path, dtype, nodata):
    value, _ = select_nodata(np.dtype(dtype), [Band(nodata=nodata)])
    path = write_raster(tmp_path / "a.tif", np.full((1, 2, 2), value, dtype), nodata=value)
    with open_without_warnings(path) as dataset:
        assert not dataset.read_masks().any()
