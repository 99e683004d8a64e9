import warnings
from operator import attrgetter

import pytest
import torch

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.runtime import devices
from siupan_core.runtime.devices import select_device, set_tf32_mode
from siupan_core.runtime.torch_state import isolate_torch_state

NO_KERNEL_ERROR = (
    "CUDA error: no kernel image is available for execution on the device\nFor debugging…"
)
HAS_SCOPES = hasattr(torch.backends, "fp32_precision")
OPERATIONS = ("cudnn.conv", "cuda.matmul", "mkldnn.conv", "mkldnn.matmul")
needs_scopes = pytest.mark.skipif(not HAS_SCOPES, reason="fp32_precision was added in torch 2.9")


@pytest.fixture
def add_gpu(monkeypatch):
    """A function that mocks a GPU, whose kernels raise `error_message` if it is specified."""

    def mock_gpu(error_message=None):
        def create_ones(*shape, device):
            if error_message:
                raise RuntimeError(error_message)
            return torch.full(shape, 1.0)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch, "ones", create_ones)

    devices._detect_device.cache_clear()
    yield mock_gpu
    devices._detect_device.cache_clear()


def test_select_device_prefers_working_gpu(add_gpu):
    add_gpu()
    assert select_device() == select_device("cuda") == torch.device("cuda")


@pytest.mark.parametrize(
    ("error_message", "message"),
    [
        (NO_KERNEL_ERROR, r"on the device\), so the CPU is used.*Set up SIUPan"),
        ("CUDA error: out of memory", "so the CPU is used. Close other programs"),
    ],
)
def test_select_device_falls_back_to_cpu_and_warns_once(error_message, message, add_gpu):
    add_gpu(error_message)
    with pytest.warns(SiupanWarning, match=message):
        assert select_device().type == "cpu"
    with warnings.catch_warnings(action="error"):
        assert select_device().type == "cpu"


def test_select_device_probes_gpu_again_in_next_job(add_gpu):
    add_gpu("CUDA error: out of memory")
    with isolate_torch_state(), pytest.warns(SiupanWarning, match="the CPU is used"):
        select_device()
        add_gpu()
        assert select_device().type == "cpu"
    assert select_device().type == "cuda"


def test_select_device_rejects_gpu_without_kernels(add_gpu):
    add_gpu(NO_KERNEL_ERROR)
    with pytest.raises(SiupanError, match="no kernel image"):
        select_device("cuda:0")


def get_scope(name):
    return attrgetter(name)(torch.backends) if name else torch.backends


def get_precisions():
    return [get_scope(name).fp32_precision for name in OPERATIONS]


@needs_scopes
@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("", "ieee"),
        ("", "tf32"),
        ("cudnn", "tf32"),
        ("cuda.matmul", "tf32"),
        ("mkldnn.conv", "bf16"),
    ],
)
def test_set_tf32_mode_restores_fp32_precision(name, value, enabled):
    defaults = get_precisions()
    get_scope(name).fp32_precision = value
    try:
        caller_precisions = get_precisions()
        with set_tf32_mode(enabled):
            assert get_precisions() == ["tf32" if enabled else "ieee"] * 4
        assert get_precisions() == caller_precisions
    finally:
        get_scope(name).fp32_precision = "none"
    assert get_precisions() == defaults  # scopes that inherited still inherit


def test_set_tf32_mode_restores_legacy_flags():
    left, right = torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0))
    expected = left @ right
    torch.set_float32_matmul_precision("medium")
    try:
        with set_tf32_mode(False):
            assert torch.equal(left @ right, expected)
            if HAS_SCOPES:
                assert get_precisions() == ["ieee"] * 4
            else:
                assert not torch.backends.cudnn.allow_tf32
                assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
        if HAS_SCOPES:  # set_float32_matmul_precision also sets these
            get_scope("cuda.matmul").fp32_precision = get_scope("mkldnn.matmul").fp32_precision = (
                "none"
            )
