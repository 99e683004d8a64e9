"""The GPU path on a simulated device: the same pixels, few host reads, and a lack of memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scenes import make_scene, make_transform, read_raster, write_scene_pair, write_scene_raster
from simulated_gpu import DEVICE, OperatorCounter, SimulatedGpu

from siupan_core import FuseOptions, OutputOptions, SiupanError, SiupanWarning, fuse, fuse_arrays
from siupan_core.fusion import plan, scheduler
from siupan_core.runtime import thread_pool

SCENE = make_scene((128, 1100))
# The largest tensor of `fuse_scene` for a tile of 256 and of 512 columns.
SMALL_TILE_VALUES, MEDIUM_TILE_VALUES = 4 * 128 * 400, 4 * 128 * 700


@pytest.fixture
def gpu(monkeypatch):
    """The simulated GPU, which every device name but "cpu" selects."""
    gpu = SimulatedGpu()
    gpu.operators, gpu.free_bytes = OperatorCounter(), 2**34

    def enter_modes():
        gpu.operators.__enter__()
        gpu.__enter__()

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(
        plan, "select_device", lambda name: torch.device(name.replace("auto", "mps"))
    )
    monkeypatch.setattr(scheduler, "get_free_gpu_memory", lambda device: gpu.free_bytes)
    with ThreadPoolExecutor(1, initializer=enter_modes) as device_thread:
        monkeypatch.setitem(thread_pool._device_threads, (os.getpid(), DEVICE), device_thread)
        yield gpu
        device_thread.submit(gpu.operators.__exit__, None, None, None)


def fuse_scene(**options):
    options = FuseOptions(method="gsa", shift=(0, 0), **options)
    return fuse_arrays(SCENE.pan, SCENE.ms, options=options)


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
@pytest.mark.parametrize("guide_count", [1, 2])
def test_fuse_matches_cpu_on_simulated_gpu(gpu, tmp_path, guide_count):
    scene = make_scene((160, 320), field=lambda x, y: (2 * np.sin(y / 60), np.cos(x / 80)))
    pan = scene.pan if guide_count == 1 else scene.reference[:guide_count]
    scene.ms[:, :, 52:] = scene.ms[:, ::-1, :28]  # unmatched
    pan[:, :40, :50] = scene.ms[:, 30:, :8] = 0
    paths, outputs = write_scene_pair(tmp_path, scene._replace(pan=pan), nodata=0), []
    for device in "cpu", "auto":
        fused, quality = tmp_path / f"{device}.tif", tmp_path / f"{device}-quality.tif"
        result = fuse(*paths, fused, FuseOptions(device=device), OutputOptions(quality=quality))
        outputs.append((read_raster(fused), read_raster(quality), result.unmatched))
    assert result.device == "mps" and result.unmatched > 0
    for actual, expected, tolerance in zip(*outputs, (1, 0.01, 0), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_fuse_arrays_limits_operators_and_host_reads_per_tile(gpu):
    for _ in range(2):  # the first run fills the caches
        gpu.operators.count = gpu.host_read_count = 0
        fuse_arrays(SCENE.pan, SCENE.ms, options=FuseOptions(shift=(0, 0)))
    assert 0 < gpu.host_read_count <= 5
    assert 0 < gpu.operators.count <= 800


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
    ],
)
def test_fuse_arrays_keeps_smaller_tiles_after_out_of_memory(gpu, error):
    gpu.max_values, gpu.error = SMALL_TILE_VALUES, error
    fused, result = fuse_scene(tile_size=512, threads=1)
    assert (gpu.failure_count, result.device) == (1, "mps")
    np.testing.assert_allclose(fused, fuse_scene(device="cpu")[0], atol=0.1)


def test_fuse_arrays_plans_tiles_within_free_gpu_memory(gpu):
    gpu.max_values, gpu.free_bytes = MEDIUM_TILE_VALUES, 10**8
    assert (fuse_scene()[1].device, gpu.failure_count) == ("mps", 0)


def test_fuse_arrays_finishes_on_cpu_when_no_tile_fits(gpu):
    gpu.max_values = 0
    with pytest.warns(SiupanWarning, match="out of memory.*the CPU finishes") as caught:
        fused, result = fuse_scene(tile_size=512)
    assert (len(caught), result.device) == (1, "cpu")
    np.testing.assert_allclose(fused, fuse_scene(device="cpu")[0], atol=0.1)


def test_fuse_arrays_raises_when_no_tile_fits_named_device(gpu):
    gpu.max_values = 0
    with pytest.raises(SiupanError, match=r'out of memory even with tile_size=\d+.*device="cpu"'):
        fuse_scene(device="mps")


def test_fuse_arrays_propagates_other_gpu_errors(gpu):
    gpu.max_values, gpu.error = 0, RuntimeError("illegal memory access")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        fuse_scene()
    assert gpu.failure_count == 1


def test_fuse_writes_quality_layer_once_after_out_of_memory(gpu, tmp_path):
    scenes = {ratio: make_scene((128, 512), ratio=ratio) for ratio in (2, 4)}
    pan, _ = write_scene_pair(tmp_path, scenes[4])
    ms = [
        write_scene_raster(tmp_path / f"{ratio}.tif", scene.ms[:ratio], make_transform(ratio))
        for ratio, scene in scenes.items()
    ]
    options, layers = FuseOptions(method="gsa", shift=(0, 0), tile_size=512, threads=1), []
    for max_values in (float("inf"), SMALL_TILE_VALUES):
        gpu.max_values = max_values
        fuse(pan, ms, tmp_path / "fused.tif", options, OutputOptions(quality=tmp_path / "q.tif"))
        layers.append(read_raster(tmp_path / "q.tif")[0])
    assert gpu.failure_count
    np.testing.assert_allclose(*layers, rtol=0.02)
