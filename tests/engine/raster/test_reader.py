"""Reading of single files: masks, formats, paths and invalid input."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from rasterio.env import get_gdal_config
from scenes import (
    get_valid_mask,
    make_noise,
    make_transform,
    open_without_warnings,
    read_in_tiles,
    write_noise_pair,
    write_raster,
)

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.options import OUTPUT_TYPES
from siupan_core.raster.inputs import open_inputs, open_pair
from siupan_core.raster.stack import open_image

pytestmark = pytest.mark.filterwarnings("error::siupan_core.errors.SiupanWarning")
NODATA_MASK = np.zeros((32, 32), bool)
NODATA_MASK[5:9, 10:20] = True


def read_image(*paths):
    with open_image(paths) as image:
        return image.read(image.box)


def get_error_message(*paths):
    with pytest.raises(SiupanError) as error:
        read_image(*paths)
    assert Path(paths[-1]).name in str(error.value)
    return str(error.value)


def expect_collar_warning():
    return pytest.warns(SiupanWarning, match="collar of 0")


def write_vrt(path, body, width=32, height=32):
    path.write_text(f'<VRTDataset rasterXSize="{width}" rasterYSize="{height}">{body}</VRTDataset>')
    return path


def make_vrt_band(source, dtype="UInt16"):
    name = f"<SourceFilename>{source}</SourceFilename>"
    return f'<VRTRasterBand dataType="{dtype}"><SimpleSource>{name}</SimpleSource></VRTRasterBand>'


@pytest.mark.parametrize("dtype", OUTPUT_TYPES)
def test_read_masks_pixel_with_nodata_in_one_band(tmp_path, dtype):
    values = make_noise(3, 32, dtype=dtype)
    clean = read_image(write_raster(tmp_path / "clean.tif", values, nodata=7))
    assert (clean.valid, clean.values.dtype) == (None, dtype)
    values[1, NODATA_MASK] = 7
    assert np.array_equal(
        read_image(write_raster(tmp_path / "a.tif", values, nodata=7)).valid, ~NODATA_MASK
    )


@pytest.mark.parametrize("fill", [np.nan, np.inf, -3.4e38])
def test_read_masks_untagged_float_fill_and_returns_finite_values(tmp_path, fill):
    values = make_noise(2, 32, dtype="float32")
    values[0, NODATA_MASK] = fill
    block = read_image(write_raster(tmp_path / "a.tif", values))
    assert np.array_equal(block.valid, ~NODATA_MASK)
    assert np.abs(block.values).max() < 200


def test_read_combines_mask_band_and_nodata(tmp_path):
    values = make_noise(3, 32)
    values[:, NODATA_MASK.T] = 7
    with open_without_warnings(write_raster(tmp_path / "a.tif", values, nodata=7), "r+") as dataset:
        dataset.write_mask(~NODATA_MASK)
    assert np.array_equal(read_image(tmp_path / "a.tif").valid, ~(NODATA_MASK | NODATA_MASK.T))


def test_read_uses_alpha_band_as_mask(tmp_path):
    values = make_noise(4, 32, dtype="uint8")
    values[3] = np.where(NODATA_MASK, 0, 255)
    block = read_image(write_raster(tmp_path / "a.tif", values))
    assert len(block.values) == 3
    assert np.array_equal(block.valid, ~NODATA_MASK)


def test_read_keeps_image_band_tagged_as_alpha(tmp_path):
    values = make_noise(4, 32, dtype="uint8")
    values[3, NODATA_MASK] = 0
    with pytest.warns(SiupanWarning, match="tagged as alpha"):
        block = read_image(write_raster(tmp_path / "a.tif", values))
    assert block.valid is None
    assert np.array_equal(block.values, values)


def test_read_keeps_named_mask_tagged_as_alpha(tmp_path):
    values = np.concatenate([make_noise(3, 32, dtype="uint8"), NODATA_MASK[None]])
    with open_without_warnings(write_raster(tmp_path / "a.tif", values), "r+") as dataset:
        dataset.set_band_description(4, "cloud mask")
    assert np.array_equal(read_image(tmp_path / "a.tif").values, values)


def test_read_masks_per_band_collars_in_one_or_several_files(tmp_path):
    values = make_noise(3, 32)
    for band in range(3):
        values[band, :, : 4 + band] = 0
    values[:, 20, 20] = 0
    files = [write_raster(tmp_path / f"B{i}.tif", band[None]) for i, band in enumerate(values)]
    for paths in ([write_raster(tmp_path / "a.tif", values)], files):
        with expect_collar_warning():
            block = read_image(*paths)
        assert np.array_equal(block.valid, np.indices((32, 32))[1] >= 6)


def test_read_keeps_zero_shadows_and_constant_zero_band(tmp_path):
    values = np.random.default_rng(0).integers(0, 30, (3, 100, 100)).astype("uint8")
    values[:, :5, 50:60] = values[2] = 0
    assert read_image(write_raster(tmp_path / "a.tif", values)).valid is None
    values[:, 90:] = 0
    with expect_collar_warning():
        valid = read_image(write_raster(tmp_path / "a.tif", values)).valid
    assert valid[:88].all()
    assert not valid[90:].any()


def test_read_returns_same_pixels_from_threads(tmp_path):
    values = make_noise(3, 600)
    values[:, np.add(*np.indices((600, 600))) < 400] = 0
    with open_image([write_raster(tmp_path / "a.tif", values, compress="deflate")]) as image:
        boxes = list(image.box.iterate_tiles(70))
        with expect_collar_warning(), ThreadPoolExecutor(6) as pool:
            for box, block in zip(boxes, pool.map(image.read, boxes), strict=True):
                assert np.array_equal(block.values, values[:, *box.slices])
                assert np.array_equal(get_valid_mask(block), values[0][box.slices] > 0)


def test_read_supports_jpeg2000_mixed_dtype_vrt_and_zip(tmp_path):
    values = make_noise(2, 32)
    lossless = {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}
    first = write_raster(tmp_path / "1.tif", values[:1])
    second = write_raster(tmp_path / "2.tif", values[1:].astype("uint8"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_raster(tmp_path / "a.tif", values), "a.tif")
    for path in (
        write_raster(tmp_path / "a.jp2", values, **lossless),
        write_vrt(tmp_path / "a.vrt", make_vrt_band(first) + make_vrt_band(second, "Byte")),
        f"/vsizip/{tmp_path}/a.zip/a.tif",
    ):
        assert np.array_equal(read_image(path).values, values)


@pytest.mark.parametrize("name", ["R&D scène (影像).tif", "zip:a!b#1?.tif", "GTIFF_DIR:1:a.tif"])
def test_open_image_treats_special_characters_as_plain_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "plain.tif", make_noise(1, 8)).rename(name)
    assert np.array_equal(read_image(name).values, make_noise(1, 8))


@pytest.mark.parametrize(
    ("suffix", "driver"),
    [("tif", "GTiff"), ("jp2", "JP2OpenJPEG"), ("img", "ENVI"), ("jpg", "JPEG")],
)
def test_open_image_rejects_truncated_file_without_stderr_output(tmp_path, capfd, suffix, driver):
    path = write_raster(tmp_path / f"a.{suffix}", make_noise(1, 300, dtype="uint8"), driver=driver)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "new copy" in get_error_message(path)
    assert not capfd.readouterr().err


def test_open_image_rejects_truncated_tiled_file(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise(3, 600), tiled=True)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "new copy" in get_error_message(path)


def test_read_reports_corrupt_block_from_worker_thread(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise(1, 300), compress="deflate")
    data = bytearray(path.read_bytes())
    data[20_000:40_000] = bytes(20_000)
    path.write_bytes(data)
    with open_image([path]) as image, ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(read_in_tiles, image, 100).exception(), SiupanError)


def test_open_image_names_cause_for_invalid_file(tmp_path):
    (tmp_path / "notes.ecw").write_text("not a raster")
    band = '<VRTRasterBand dataType="Byte"/>'
    valid_path = write_raster(tmp_path / "good.tif", make_noise(1, 32), make_transform(4))
    with open_without_warnings(
        write_raster(tmp_path / "map.tif", make_noise(1, 8, dtype="uint8")), "r+"
    ) as dataset:
        dataset.write_colormap(1, {0: (255, 0, 0, 255)})
    assert "does not exist" in get_error_message(tmp_path / "missing.tif")
    assert "not a file on this computer" in get_error_message("GPKG:missing.gpkg:layer")
    assert "save it as a GeoTIFF" in get_error_message(tmp_path / "notes.ecw")
    assert "over the limit" in get_error_message(
        write_vrt(tmp_path / "wide.vrt", band, width=2_000_000)
    )
    assert "over the limit" in get_error_message(write_vrt(tmp_path / "deep.vrt", band * 600))
    assert "gone.tif" in get_error_message(
        write_vrt(tmp_path / "orphan.vrt", make_vrt_band(tmp_path / "gone.tif"))
    )
    assert "complex" in get_error_message(
        write_raster(tmp_path / "radar.tif", make_noise(1, 8, dtype="complex64"))
    )
    assert "colour table" in get_error_message(tmp_path / "map.tif")
    assert "twice" in get_error_message(valid_path, valid_path)
    assert "not on the grid" in get_error_message(
        valid_path, write_raster(tmp_path / "c.tif", make_noise(1, 16), make_transform(8))
    )


def test_open_pair_rejects_swapped_and_repeated_inputs(tmp_path):
    pan, (ms,) = write_noise_pair(tmp_path)
    with pytest.raises(SiupanError, match="swap"), open_pair(ms, [pan]):
        pass
    with pytest.raises(SiupanError, match="both PAN and MS"), open_pair(pan, [pan]):
        pass


def test_open_pair_reduces_grayscale_rgb_pan_to_one_band(tmp_path):
    pan, ms = write_noise_pair(tmp_path)
    with open_pair(
        write_raster(pan, make_noise(1, 64).repeat(3, axis=0), make_transform(1)), ms
    ) as pair:
        assert np.array_equal(pair.pan.read(pair.pan.box).values, make_noise(1, 64))
    with open_inputs(pan, ms) as inputs:
        assert inputs.guides.band_count == 1


def test_open_image_lists_sources_of_nested_vrts(tmp_path):
    pan, (ms,) = write_noise_pair(tmp_path)
    inner = tmp_path / "inner.vrt"
    rasterio.shutil.copy(ms, inner, driver="VRT")
    with open_image([write_vrt(tmp_path / "outer.vrt", make_vrt_band(inner), 16, 16)]) as image:
        assert ms.resolve() in image.files
        assert pan.resolve() not in image.files


def test_open_image_limits_and_restores_gdal_cache(tmp_path):
    before = get_gdal_config("GDAL_CACHEMAX")
    wide = write_vrt(tmp_path / "wide.vrt", '<VRTRasterBand dataType="Float64"/>', 900_000, 9000)
    with open_image([wide]):
        assert get_gdal_config("GDAL_CACHEMAX") == 320 << 20
    assert get_gdal_config("GDAL_CACHEMAX") == before


@pytest.mark.parametrize("nodata", [2**64 - 1, 2**63 - 1, -(2**63)])
def test_read_masks_nodata_at_limit_of_64_bit_type(tmp_path, nodata):
    values = make_noise(1, 32, dtype="uint64" if nodata > 2**63 else "int64")
    values[:, NODATA_MASK] = nodata
    band = make_vrt_band(write_raster(tmp_path / "a.tif", values), str(values.dtype))
    band = band.replace("<SimpleSource>", f"<NoDataValue>{nodata}</NoDataValue><SimpleSource>")
    assert np.array_equal(read_image(write_vrt(tmp_path / "a.vrt", band)).valid, ~NODATA_MASK)


def test_open_image_reads_envi_wavelength_tags_and_alpha_name(tmp_path):
    values = make_noise(3, 32)
    values[2] = ~NODATA_MASK
    with open_without_warnings(write_raster(tmp_path / "a.tif", values), "r+") as dataset:
        dataset.update_tags(1, wavelength="830", wavelength_units="Nanometers")
        dataset.update_tags(2, wavelength="2", wavelength_units="Index")
        dataset.set_band_description(3, "Alpha")
    with open_image([tmp_path / "a.tif"]) as image:
        assert [band.wavelength for band in image.band_info] == [pytest.approx(0.83), None]
        assert np.array_equal(image.read(image.box).valid, ~NODATA_MASK)
