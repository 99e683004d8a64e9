"""Fusion on a real CUDA device, compared with the CPU."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from scenes import make_scene, read_raster, write_scene_pair

from siupan_core import FuseOptions, OutputOptions, SiupanWarning, fuse, fuse_arrays

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@cache
def make_warped_scene(ratio=4):
    return make_scene(1200, ratio=ratio, field=lambda x, y: (2 * np.sin(y / 60), np.cos(x / 80)))


def fuse_scene(**options):
    return fuse_arrays(*make_warped_scene()[:2], options=FuseOptions(**options))


@pytest.fixture(scope="module")
def cpu_pixels():
    return fuse_scene(device="cpu")[0]


@pytest.fixture
def limit_gpu_memory():
    """A function that caps the bytes of PyTorch's allocator until the end of the test."""

    def set_limit(byte_count):
        torch.cuda.empty_cache()
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(byte_count / total_bytes)

    yield set_limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
@pytest.mark.parametrize(
    ("method", "ratio", "guide_count"), [("siupan", 4, 1), ("siupan", 2, 3), ("gsa", 3.3, 1)]
)
def test_fuse_matches_cpu_with_nodata_and_quality_layer(tmp_path, method, ratio, guide_count):
    scene = make_warped_scene(ratio)
    pan, ms = (scene.pan if guide_count == 1 else scene.reference[:3]).copy(), scene.ms.copy()
    pan[:, :140, :250] = ms[:, 200:, :30] = 0
    paths, outputs = write_scene_pair(tmp_path, scene._replace(pan=pan, ms=ms), nodata=0), []
    for device in "cpu", "cuda":
        fused, quality = tmp_path / f"{device}.tif", tmp_path / f"{device}-quality.tif"
        options = FuseOptions(method=method, device=device)
        assert fuse(*paths, fused, options, OutputOptions(quality=quality)).device == device
        outputs.append((read_raster(fused), read_raster(quality)[0]))
    for actual, expected, tolerance in zip(*outputs, (1, 0.01), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_fuse_arrays_matches_cpu_in_concurrent_jobs(cpu_pixels):
    with ThreadPoolExecutor(3) as pool:
        for fused, _ in pool.map(lambda size: fuse_scene(tile_size=size), (256, 512, 1024)):
            np.testing.assert_allclose(fused, cpu_pixels, atol=0.5)


@pytest.mark.parametrize(("shift", "max_count"), [(None, 5), ((0, 0), 8)])
def test_fuse_arrays_limits_synchronizations_per_tile(shift, max_count):
    """A misaligned tile also takes the branches for outliers and for classifying land."""
    fuse_scene(shift=shift)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            fuse_scene(shift=shift, device="cuda")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    sites = [(w.filename, w.lineno) for w in caught if "synchronizing CUDA" in str(w.message)]
    assert 1 < len(sites) <= max_count + 1, sites  # one more checks that the device works


def test_fuse_arrays_splits_tiles_under_memory_limit(cpu_pixels, limit_gpu_memory):
    torch.cuda.empty_cache()  # partly used segments remain, and count against the limit
    limit_gpu_memory(torch.cuda.memory_reserved() + 100e6)
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    fused, result = fuse_scene(tile_size=2048)
    assert result.device == "cuda" and torch.cuda.memory_stats()["num_ooms"] > failure_count
    np.testing.assert_allclose(fused, cpu_pixels, atol=0.5)


def test_fuse_arrays_finishes_on_cpu_without_gpu_memory(cpu_pixels, limit_gpu_memory):
    limit_gpu_memory(1e6)
    with pytest.warns(SiupanWarning, match="CPU"):
        fused, result = fuse_scene()
    assert result.device == "cpu"
    np.testing.assert_allclose(fused, cpu_pixels, atol=0.5)
