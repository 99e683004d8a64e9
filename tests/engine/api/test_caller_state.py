"""The API neither depends on nor changes the process-wide state of its caller."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scenes import make_scene

from siupan_core import FuseOptions, fuse_arrays
from siupan_core.model import weights

SCENE = make_scene(96, shift=(1, -2))
TIMEOUT_SECONDS = 60


def get_matmul_precision():
    scope = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return scope.fp32_precision
    return "tf32" if scope.allow_tf32 else "ieee"


def get_new_thread_count():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_fuse_arrays_ignores_and_restores_torch_modes():
    expected, _ = fuse_arrays(SCENE.pan, SCENE.ms)
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        for mode in (torch.autocast("cpu"), torch.device("meta"), torch.inference_mode()):
            stack.enter_context(mode)
        fused, _ = fuse_arrays(SCENE.pan, SCENE.ms)
        tensor = torch.empty(0)
        assert (tensor.dtype, tensor.is_meta, tensor.is_inference()) == (torch.float64, True, True)
        assert torch.is_autocast_enabled("cpu")
    assert np.array_equal(fused, expected)


@pytest.mark.parametrize("precisions", [("tf32", "float32"), ("float32", "tf32")])
def test_fuse_arrays_restores_settings_when_calls_overlap(precisions, request):
    """The first job starts, the second starts, the first ends, and the second ends."""
    original_count, original_precision = torch.get_num_threads(), get_matmul_precision()
    request.addfinalizer(lambda: torch.set_num_threads(original_count))
    torch.set_num_threads(3)
    is_fusing, first_done = [threading.Event(), threading.Event()], threading.Event()
    observed = [set(), set()]

    def run_job(index):
        def report_progress(fraction, stage):
            if stage == "Fusing":
                is_fusing[index].set()
                assert (is_fusing[1], first_done)[index].wait(TIMEOUT_SECONDS)
                observed[index].add(get_matmul_precision())

        assert index == 0 or is_fusing[0].wait(TIMEOUT_SECONDS)
        options = FuseOptions(precision=precisions[index], method="gsa", device="cpu")
        fuse_arrays(SCENE.pan, SCENE.ms, None, options, report_progress)
        first_done.set()
        return torch.get_num_threads()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_job, (0, 1))) == [3, 3]
    assert observed == [{"ieee"}, {"tf32" if precisions[1] == "tf32" else "ieee"}]
    assert (get_new_thread_count(), get_matmul_precision()) == (3, original_precision)


def test_fuse_arrays_loads_weights_once_without_advancing_generator(tmp_path, monkeypatch):
    path = shutil.copy(weights.get_bundled_weights_path(), tmp_path)  # a copy is not cached yet
    monkeypatch.setattr(weights, "load_weights", load_weights := Mock(wraps=weights.load_weights))
    generator_state = torch.get_rng_state()
    fuse_arrays(SCENE.pan, SCENE.ms, None, FuseOptions(weights=path, precision="float16"))
    assert load_weights.call_count == 1
    assert torch.equal(torch.get_rng_state(), generator_state)
