"""Isolate a job from the caller's PyTorch modes, and restore them afterwards."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from .devices import clear_device_cache, set_tf32_mode

_lock = threading.Lock()
_job_count = 0
_after_last_job = ExitStack()


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Run a public function under PyTorch's defaults, in full float32 precision."""
    with ExitStack() as stack:
        stack.enter_context(_set_process_defaults())
        stack.enter_context(set_tf32_mode(False))
        stack.enter_context(torch.inference_mode(False))  # also enables gradients
        if torch.empty(0).device.type != "cpu":  # a device context slows every operation
            stack.enter_context(torch.device("cpu"))
        for device_type in filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps")):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def _set_process_defaults() -> Iterator[None]:
    """Hold the process-wide settings from the start of the first job to the end of the last."""
    global _job_count
    with _lock:
        if not _job_count:
            _after_last_job.callback(torch.set_default_dtype, torch.get_default_dtype())
            _after_last_job.callback(clear_device_cache)
            torch.set_default_dtype(torch.float32)
        _job_count += 1
    try:
        yield
    finally:
        with _lock:
            _job_count -= 1
            if not _job_count:
                _after_last_job.close()


def fork_generators(device: torch.device) -> AbstractContextManager[None]:
    """Restore the random generators of the CPU and of `device` on exit."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` would also reseed the caller's other GPUs."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
