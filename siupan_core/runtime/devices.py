"""Device selection and floating-point precision."""

import copy
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ..errors import SiupanError, SiupanWarning
from .resources import get_available_memory
from .thread_pool import run_on_device

Module = TypeVar("Module", bound=nn.Module)

logger = logging.getLogger(__name__)

CPU_HINT = "set device to cpu, or run `siupan doctor` for a diagnosis"
TORCH_BUILD_HINT = 'Install the PyTorch build for this GPU: in QGIS, run "Set up SIUPan".'
# Only PyTorch's own CUDA allocator raises OutOfMemoryError; MPS, cuBLAS and cuDNN do not.
OUT_OF_MEMORY_PATTERN = r"out of memory|ALLOC(ATION)?_FAILED|unable to find an engine"

_tf32_lock = threading.Lock()
_tf32_requests: dict[int, list[bool]] = {}  # by thread, innermost last
_caller_precision = ExitStack()  # restores the settings from before the first request


def check_device(name: str) -> None:
    """Raise `SiupanError` unless the device `name` exists. This does not start a GPU."""
    if name == "auto":
        return
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise SiupanError(f"device={name!r} is unknown; use auto, cpu, cuda, cuda:N or mps.")
    device = torch.device(name)
    missing_cuda = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
    if missing_cuda or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise SiupanError(f"PyTorch finds no {name} device; {CPU_HINT}.")


def select_device(name: str = "auto") -> torch.device:
    """Return the device called `name`; "auto" is the first CUDA GPU if it works, else the CPU."""
    check_device(name)
    if name == "auto":
        return _detect_device()
    if (device := torch.device(name)).type != "cpu" and (failure := _probe_device(device)):
        raise SiupanError(f"PyTorch cannot run on {name} ({failure}); {CPU_HINT}.")
    return device


def clear_device_cache() -> None:
    """Make the next job probe the GPU again, because a lack of memory can be temporary."""
    _detect_device.cache_clear()


@cache  # all steps of a job must select the same device
def _detect_device() -> torch.device:
    if torch.cuda.is_available():
        gpu = torch.device("cuda")
        if not (failure := _probe_device(gpu)):
            return gpu
        hint = "Close other programs that use it." if "memory" in failure else TORCH_BUILD_HINT
        message = f"PyTorch cannot run on the GPU ({failure}), so the CPU is used. {hint}"
        warnings.warn(message, SiupanWarning, stacklevel=3)
    return torch.device("cpu")


def _probe_device(device: torch.device) -> str | None:
    """Run a convolution on `device`, and return the error message if it fails.

    `torch.cuda.is_available()` is True even if the build has no kernels for the GPU.
    """

    def run_kernels() -> None:  # these also load cuDNN and cuBLAS
        ones = torch.ones(1, 1, 3, 3, device=device)
        torch.conv2d(ones, ones @ ones).item()

    try:
        run_on_device(device, run_kernels)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        logger.debug("A convolution failed on %s", device, exc_info=True)
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def is_out_of_memory(error: RuntimeError) -> bool:
    is_allocator_error = isinstance(error, torch.cuda.OutOfMemoryError)
    return is_allocator_error or bool(re.search(OUT_OF_MEMORY_PATTERN, str(error)))


def get_free_gpu_memory(device: torch.device) -> int:
    """Return the bytes that PyTorch can still use. Past them, Windows pages and is slow."""
    if device.type == "mps":
        return get_available_memory() // 2  # shared with the CPU
    index = device.index or 0
    free_bytes, total_bytes = run_on_device(device, partial(torch.cuda.mem_get_info, index))
    get_fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)
    limit = min(free_bytes + torch.cuda.memory_reserved(index), get_fraction(index) * total_bytes)
    return int(limit - torch.cuda.memory_allocated(index))


def get_module_on_device(module: Module, device: torch.device) -> Module:
    """Return the CPU `module`, or a cached copy of it on the GPU `device`."""
    return module if device.type == "cpu" else cast(Module, _copy_module(module, device))


@lru_cache(maxsize=4)
def _copy_module(module: nn.Module, device: torch.device) -> nn.Module:
    with torch.inference_mode(False):
        return copy.deepcopy(module).to(device)


@contextmanager
def set_tf32_mode(enabled: bool) -> Iterator[None]:
    """Select TF32 or full float32 precision, and restore the caller's settings on exit.

    The settings are process-wide, so TF32 is used only while all concurrent jobs request it.
    """
    thread = threading.get_ident()
    try:
        with _tf32_lock:
            _tf32_requests.setdefault(thread, []).append(enabled)
            _apply_tf32_requests()
        yield
    finally:
        with _tf32_lock:
            _tf32_requests[thread].pop()
            if not _tf32_requests[thread]:
                del _tf32_requests[thread]
            _apply_tf32_requests()


def _apply_tf32_requests() -> None:
    """cuDNN defaults to TF32, and the caller may have enabled bfloat16 on the CPU."""
    restore = _caller_precision
    if not _tf32_requests:
        restore.close()
        return
    enabled = all(requests[-1] for requests in _tf32_requests.values())
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    if hasattr(backends, "fp32_precision"):  # from PyTorch 2.9, where `allow_tf32` can raise
        precision = "tf32" if enabled else "ieee"
        operations = cudnn.conv, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul
        # Set parents first, so that scopes that inherit stay unset and continue to inherit.
        for scope in (backends, cudnn, mkldnn, *operations):
            if scope.fp32_precision != precision:
                restore.callback(setattr, scope, "fp32_precision", scope.fp32_precision)
                scope.fp32_precision = precision
    else:
        restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = enabled
        torch.set_float32_matmul_precision("high" if enabled else "highest")
