"""A GPU simulated on the CPU: its tensors carry a flag, and the operations on them are counted."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps")  # unlike CUDA, it needs no pinned memory
PROPERTIES = {"device": DEVICE, "is_cpu": False, "is_mps": True}
HOST_READS = {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__"}
MIXED_DEVICE_FUNCTIONS = {
    "__getitem__",
    "__setitem__",
    "copy_",
    "_has_compatible_shallow_copy_type",
}


def is_on_gpu(value):
    return value == DEVICE if isinstance(value, torch.device) else hasattr(value, "is_simulated")


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that would launch a kernel, which views do not."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += not operator.is_view
        return result


class SimulatedGpu(TorchFunctionMode):
    """Rejects mixed devices, and raises `error` for a tensor of more than `max_values` values."""

    max_values, error = float("inf"), torch.cuda.OutOfMemoryError
    host_read_count = failure_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        leaves = tree_leaves((args, kwargs))
        if name == "_parse_to" or not any(map(is_on_gpu, leaves)):
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__.__name__ in PROPERTIES:
            return PROPERTIES[function.__self__.__name__]
        self.host_read_count += name in HOST_READS
        assert name != "numpy"
        if name == "cpu":
            return args[0].clone()
        if name == "__set__":  # Module.to assigns to `data`
            args[0].is_simulated = True
        elif name not in {"to", *MIXED_DEVICE_FUNCTIONS}:
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim]
            assert all(map(is_on_gpu, tensors)), f"{name} mixes devices"
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if name == "to" and not is_on_gpu(args[0]):
            args = (
                args[0].clone(),
                *("cpu" if x is not None and x == DEVICE else x for x in args[1:]),
            )
        elif name == "to" and DEVICE in args[1:2]:
            return args[0]
        result = function(*args, **kwargs)
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            tensor.is_simulated = True
            if tensor.numel() > self.max_values:
                self.failure_count += 1
                raise self.error
        return result
