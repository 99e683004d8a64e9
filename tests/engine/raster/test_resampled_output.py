"""Resampling of tiles that arrive in any order, and the storage that it needs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scenes import ALIGNED_SCENE, evaluate_surface, make_pixel_centers
from scipy import ndimage

from siupan_core.image.box import Box
from siupan_core.image.pair import Block
from siupan_core.raster import tile_buffer
from siupan_core.raster.convolution import CUBIC_KERNEL
from siupan_core.raster.tile_buffer import TileBuffer
from siupan_core.raster.warp import Warp


class ArrayImage:
    def __init__(self, values, valid=None):
        self.values, self.valid = values, valid
        self.band_count, self.box = len(values), Box(0, 0, *values.shape[1:])

    def read(self, box):
        valid = None if self.valid is None else self.valid[..., *box.slices]
        return Block(self.values[:, *box.slices], valid)


def stream_tiles(image, tiles, directory):
    """Read each 512-pixel tile with a halo as soon as it is ready, and return the buffer."""
    boxes = {t: t.add_margin(4).intersection(image.box) for t in image.box.iterate_tiles(512)}
    buffer = TileBuffer(image.box, image.band_count, boxes, directory)
    for tile in tiles:
        buffer.add_block(tile, image.read(tile))
        while target := buffer.pop_ready_tile():
            actual, expected = buffer.read(boxes[target]), image.read(boxes[target])
            assert (actual.values == expected.values).all()
            assert np.array_equal(actual.valid, expected.valid)
            buffer.release_tile(target)
    buffer.store.close()
    assert not buffer.list_remaining_tiles()
    return buffer


@pytest.mark.parametrize("memory_bytes", [0, 300_000, 10**9])
def test_tile_buffer_returns_blocks_added_in_any_order(tmp_path, monkeypatch, memory_bytes):
    monkeypatch.setattr(tile_buffer, "MAX_MEMORY_BYTES", memory_bytes)
    random = np.random.default_rng(0)
    values = random.integers(0, 9999, (2, 700, 1100), "uint16")
    tiles = list((image := ArrayImage(values, values > 3)).box.iterate_tiles(96))
    random.shuffle(tiles)
    assert bool(stream_tiles(image, tiles, tmp_path).store.file_bytes) == (memory_bytes < 10**9)


def test_tile_buffer_storage_does_not_grow_with_height(tmp_path, monkeypatch):
    monkeypatch.setattr(tile_buffer, "MAX_MEMORY_BYTES", 0)
    images = (ArrayImage(np.zeros((1, rows, 1024), "uint8")) for rows in (2048, 8192))
    buffers = [stream_tiles(image, image.box.iterate_tiles(512), tmp_path) for image in images]
    assert buffers[0].store.file_bytes == buffers[1].store.file_bytes


@settings(max_examples=8)
@given(st.floats(0, 6.3), st.integers(1, 3), st.sampled_from([2, 16]), st.integers(21, 45))
def test_resample_box_matches_surface_for_any_tiling(angle, count, spacing, tile_size):
    rotation = count * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    warp = Warp(lambda pixels: (pixels - 30) @ rotation + 50, spacing, count)
    surface = evaluate_surface(*make_pixel_centers(100, 100))
    valid = np.ones((3, 100, 100), bool)
    valid[1, 40:50, 45:60] = False
    codes = np.indices((100, 100))[1] + 2**30 + 1.0  # float32 cannot hold them
    image = ArrayImage(np.stack([surface, np.where(valid[1], 700, np.nan), codes]), valid)
    values, mask = warp.resample_box(image, box := Box(0, 0, 60, 60), [2])
    x, y = np.moveaxis(warp.to_source(np.stack(make_pixel_centers(60, 60), -1)), -1, 0)
    distance = np.maximum(abs(x - 50), abs(y - 50))
    assert mask[0][distance < 49.99].all() and not mask[0][distance > 50.01].any()
    assert np.abs(values[0] - evaluate_surface(x, y))[distance < 44].max() < 2 + count**2 / 3
    assert values[1][mask[1]] == pytest.approx(700) and mask[1].sum() < mask[0].sum()
    assert np.abs(values[2] - 2**30 - 0.5 - x)[mask[2]].max() < 0.51
    for tile in box.iterate_tiles(tile_size):
        block, expected = warp.resample_box(image, tile, [2]), values[:, *tile.slices]
        tile_mask = np.broadcast_to(block.valid is None or block.valid, expected.shape)
        assert (tile_mask == mask[:, *tile.slices]).all()
        assert (block.values == expected)[tile_mask].all()


def test_resample_box_keeps_non_negative_image_non_negative():
    values = np.full((2, 20, 20), 0.01, "float32") - np.float32([0, 1])[:, None, None]
    values[:, 10, 10] += 1
    result = Warp(lambda pixels: pixels + 0.5).resample_box(ArrayImage(values), Box(4, 4, 16, 16))
    assert result.values[0].min() > 0 and result.values[1].min() < -1.05


def test_cubic_kernel_keeps_position_and_contrast():
    x = make_pixel_centers(12, 400)[0]
    warp = Warp(lambda pixels: pixels * (1.01, 1), kernel=CUBIC_KERNEL)
    image = ArrayImage(np.stack([x, np.sin(x * np.pi / 2)]))
    ramp, wave = warp.resample_box(image, Box(5, 10, 6, 310)).values[:, 0]
    assert ramp == pytest.approx(1.01 * x[0, 10:310], abs=0.002)
    assert wave.std() * 2**0.5 == pytest.approx(1, abs=0.03)  # 0.93 with plain Catmull-Rom


def test_cubic_kernel_is_closer_than_catmull_rom_to_exact_shift():
    image = np.pad(ALIGNED_SCENE.pan[0], (0, 256), "symmetric").astype("float32")  # periodic
    spectrum, box, errors = np.fft.fft2(image), Box(8, 8, 248, 248), []
    for dx, dy in ((0.125, 0.375), (0.5, 0.5), (0.75, 0.875)):
        exact = np.fft.ifft2(ndimage.fourier_shift(spectrum, (-dy, -dx))).real[box.slices]
        warp = Warp(lambda pixels, shift=(dx, dy): pixels + shift, kernel=CUBIC_KERNEL)
        actual = warp.resample_box(ArrayImage(image[None]), box).values[0]
        catmull_rom = Image.fromarray(image).resize(
            box.shape, Image.Resampling.BICUBIC, (8 + dx, 8 + dy, 248 + dx, 248 + dy)
        )
        errors.append([np.std(actual - exact), np.std(np.asarray(catmull_rom) - exact)])
    error, catmull_rom_error = np.mean(errors, 0)
    assert error < 0.9 * catmull_rom_error


def test_resample_box_averages_detail_finer_than_target():
    values = np.indices((1, 90, 90)).sum(0) % 3 * 100
    result = Warp(lambda pixels: 3 * pixels, supersampling=3).resample_box(
        ArrayImage(values), Box(0, 0, 30, 30)
    )
    assert result.values == pytest.approx(100)
