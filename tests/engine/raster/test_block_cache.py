"""The decoded-block cache and the pool of dataset handles."""

import shutil
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio.shutil
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.io import DatasetReader
from scenes import (
    get_valid_mask,
    make_noise,
    make_transform,
    open_without_warnings,
    read_in_tiles,
    write_raster,
)

from siupan_core.errors import SiupanError
from siupan_core.image.box import Box
from siupan_core.raster import block_cache, gdal
from siupan_core.raster.block_cache import DecodedBlockCache, DiskRingBuffer
from siupan_core.raster.jpeg2000 import create_window_decoder
from siupan_core.raster.reader import DatasetPool, RasterFile, is_deflated, open_file
from siupan_core.raster.stack import RasterAsset, open_assets, open_image

PIXELS = np.arange(2 * 90 * 700, dtype="int32").reshape(2, 90, 700)
IMAGE_BOX = Box(0, 0, 90, 700)


def generate_ranges(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=60)
@given(
    boxes=st.lists(st.tuples(generate_ranges(90), generate_ranges(700)), min_size=1, max_size=8),
    shape=st.sampled_from([(16, 700), (64, 300), (32, 64), (128, 1024)]),
    capacity=st.sampled_from([10**9, 200_000, 70_001, 100]),
    sequential=st.booleans(),
)
def test_cache_decodes_each_pixel_once_given_enough_capacity(boxes, shape, capacity, sequential):
    decode_counts = np.zeros(IMAGE_BOX.shape, int)

    def decode(box):
        decode_counts[box.slices] += 1
        return PIXELS[:, *box.slices].copy()

    def check_box(ranges):
        (top, bottom), (left, right) = ranges
        out = np.zeros_like(PIXELS[:, top:bottom, left:right])
        cache.read(Box(top, left, bottom, right), out)
        assert np.array_equal(out, PIXELS[:, top:bottom, left:right])

    with closing(DiskRingBuffer()) as ring_buffer, pytest.MonkeyPatch.context() as patch:
        free = shutil.disk_usage(tempfile.gettempdir()).free
        patch.setattr(block_cache, "MAX_FREE_DISK_FRACTION", capacity / free)
        cache = DecodedBlockCache(decode, IMAGE_BOX, shape, ring_buffer, sequential)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check_box, 2 * boxes))
    assert capacity < 2 * PIXELS.nbytes or decode_counts.max() == 1


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("a.jp2", {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100}),
        ("a.tif", {"compress": "deflate"}),
        ("a.png", {"driver": "PNG"}),
        ("narrow.tif", {}),  # its strips are as narrow as tiles, but have no direct I/O
    ],
)
def test_open_image_decodes_compressed_files_and_masks_once(tmp_path, decoded_areas, name, profile):
    values = make_noise(3, 600, 300 if name == "narrow.tif" else 560)
    path, mask = write_raster(tmp_path / name, values, make_transform(1), **profile), values[0] > 55
    with open_without_warnings(
        write_raster(tmp_path / f"{name}.msk", mask[None].astype("uint8")), "r+"
    ) as file:
        file.update_tags(**{f"INTERNAL_MASK_FLAGS_{band}": 2 for band in (1, 2, 3)})
    with open_image([path]) as image:
        decoded_areas.clear()  # opening reads the last pixel to detect truncation
        actual, valid = read_in_tiles(image, 200)
        assert np.array_equal(get_valid_mask(image.read(image.box)), mask)
    assert np.array_equal(valid, mask) and np.array_equal(actual, values * mask)
    assert sum(decoded_areas) == mask.size


@pytest.fixture
def decoded_areas(monkeypatch):
    """The area of each box that GDAL decodes."""
    areas = []

    class CountingReader(DatasetReader):
        def read(self, *args, window, **kwargs):
            areas.append(window.width * window.height)
            return super().read(*args, window=window, **kwargs)

    monkeypatch.setattr(gdal, "DatasetReader", CountingReader)
    return areas


def write_tiled_jp2(path, values, **profile):
    options = {"blockxsize": 256, "blockysize": 256, "codeblock_width": 8, "codeblock_height": 8}
    tiff_path = write_raster(path.with_suffix(".tif"), values, make_transform(1))
    rasterio.shutil.copy(tiff_path, path, "JP2OpenJPEG", **options, **profile)
    with open_without_warnings(path) as dataset:
        return dataset.read()


@pytest.mark.parametrize(
    ("band_count", "dtype", "profile"),
    [
        (1, "uint16", {"reversible": True, "quality": 100}),
        (1, "uint16", {"quality": 25, "nbits": 12}),
        (1, "int16", {"quality": 20}),
        (3, "uint8", {"quality": 30}),  # with a color transform
    ],
)
def test_open_file_decodes_only_small_windows_of_tiled_jp2(
    tmp_path, decoded_areas, band_count, dtype, profile
):
    random, path = np.random.default_rng(0), tmp_path / "a.jp2"
    values = random.integers(0, 200, (band_count, 280, 540)).astype(dtype)
    values -= 100 * (dtype == "int16")
    expected = write_tiled_jp2(path, values, **profile)
    boxes = [Box(0, 0, 1, 1), Box(270, 530, 280, 540), Box(241, 497, 270, 530)]
    boxes += [Box(y, x, y + 37, x + 50) for y, x in random.integers(0, (243, 490), (9, 2)).tolist()]
    with closing(DiskRingBuffer()) as buffer, open_file(str(path), ring_buffer=buffer) as file:
        for box in 2 * boxes:
            assert np.array_equal(file.read(box).values, expected[:, *box.slices])
        assert not decoded_areas
        assert np.array_equal(file.read(file.grid.box).values, expected)


def test_open_image_decodes_jp2_band_files_concurrently(tmp_path, monkeypatch):
    paths, barrier = [tmp_path / "a.jp2", tmp_path / "b.jp2"], threading.Barrier(2)
    expected = np.vstack(
        [write_tiled_jp2(p, make_noise(1, 20, 600) + i) for i, p in enumerate(paths)]
    )
    read_file = RasterFile.read

    def read_concurrently(file, box):
        barrier.wait(timeout=10)
        return read_file(file, box)

    monkeypatch.setattr(RasterFile, "read", read_concurrently)
    with open_image(paths) as image:
        assert np.array_equal(image.read(image.box).values, expected)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("siupan-read")]


def test_open_assets_decodes_whole_tiles_if_scanned(tmp_path, decoded_areas):
    write_tiled_jp2(path := tmp_path / "a.jp2", make_noise(1, 20, 600))
    with open_assets([RasterAsset("ms", [str(path)])], is_scanned=True) as (file,):
        file.read(Box(0, 0, 4, 4))
    assert decoded_areas == 2 * [20 * 256]


def test_window_decoder_returns_indices_for_a_palette(tmp_path):
    codes, path = make_noise(1, 300).astype("uint8") % 3, tmp_path / "a.jp2"
    with open_without_warnings(
        write_raster(tmp_path / "a.tif", codes, make_transform(1)), "r+"
    ) as tiff:
        tiff.write_colormap(1, {0: (9, 9, 9, 255), 1: (8, 7, 6, 255), 2: (0, 99, 0, 255)})
    rasterio.shutil.copy(tmp_path / "a.tif", path, "JP2OpenJPEG", blockxsize=128, blockysize=128)
    decoder = create_window_decoder(str(path), codes.dtype)
    assert np.array_equal(decoder.decode(Box(5, 7, 30, 40)), codes[:, 5:30, 7:40])


def test_open_file_reads_subsampled_jp2_through_gdal(tmp_path):
    values, path = make_noise(3, 300).astype("uint8"), tmp_path / "a.jp2"
    expected = write_tiled_jp2(path, values, ycbcr420=True)
    with closing(DiskRingBuffer()) as buffer, open_file(str(path), ring_buffer=buffer) as file:
        for box in Box(8, 8, 9, 9), Box(40, 40, 60, 60):
            assert np.array_equal(file.read(box).values, expected[:, *box.slices])


def test_open_file_reports_truncated_jp2_on_reading_a_window(tmp_path):
    write_tiled_jp2(path := tmp_path / "a.jp2", make_noise(1, 300), quality=100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with closing(DiskRingBuffer()) as buffer, open_file(str(path), ring_buffer=buffer) as file:
        for box in Box(0, 0, 4, 4), Box(296, 296, 300, 300):
            with pytest.raises(SiupanError, match=r"a\.jp2"):
                file.read(box)


@pytest.mark.parametrize("name", ["a.jp2", "a.vrt"])
def test_open_file_reports_truncated_jp2_on_reading_several_tiles(tmp_path, name):
    write_tiled_jp2(path := tmp_path / "a.jp2", make_noise(1, 300), quality=100)
    rasterio.shutil.copy(path, tmp_path / "a.vrt", "VRT")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with open_file(str(tmp_path / name)) as file, pytest.raises(SiupanError, match=name):
        file.read(Box(0, 0, 300, 300))


def test_cache_stops_decoding_windows_during_a_scan():
    window_areas = []

    def decode_window(box):
        window_areas.append(box.area)
        return PIXELS[:, *box.slices]

    decoder = SimpleNamespace(decode=decode_window, margin=0)
    with closing(DiskRingBuffer()) as buffer:
        cache = DecodedBlockCache(
            lambda box: PIXELS[:, *box.slices], IMAGE_BOX, (90, 90), buffer, False, decoder
        )
        for left in range(0, 680, 10):
            cache.read(box := Box(0, left, 60, left + 20), out := np.empty((2, 60, 20), "int32"))
            assert np.array_equal(out, PIXELS[:, *box.slices])
    assert 0 < sum(window_areas) <= 90 * 90


def test_open_image_reads_without_temporary_directory(tmp_path, monkeypatch):
    path = write_raster(
        tmp_path / "a.tif", make_noise(1, 80), make_transform(1), compress="deflate"
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with open_image([path]) as image:
        assert np.array_equal(read_in_tiles(image, 50)[0], make_noise(1, 80))


def test_is_deflated_detects_compressed_zip_members(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/stored", "")
        archive.writestr("a/deflated", "", zipfile.ZIP_DEFLATED)
    names = (f"/vsizip/{tmp_path}/a.zip/a/{member}" for member in ("stored", "deflated"))
    assert [*map(is_deflated, names), is_deflated(str(tmp_path))] == [False, True, False]


def test_dataset_pool_provides_one_handle_per_thread(tmp_path):
    path, barrier = write_raster(tmp_path / "a.tif", make_noise(1, 16)), threading.Barrier(2)
    dataset_pool = DatasetPool(open_without_warnings(path), lambda: open_without_warnings(path), 2)

    def acquire_dataset_concurrently(_):
        with dataset_pool.acquire_dataset() as dataset:
            barrier.wait(timeout=10)
            return dataset

    with ThreadPoolExecutor(2) as pool:
        datasets = set(pool.map(acquire_dataset_concurrently, range(4)))
    dataset_pool.close()
    assert len(datasets) == 2 and all(dataset.closed for dataset in datasets)
