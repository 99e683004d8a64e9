"""The SIUPan engine: measure the shift between a PAN and an MS image, and fuse them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import MismatchError, SiupanError, SiupanWarning
from .options import CoregisterOptions, FuseOptions, OutputOptions, PairOptions, TrainOptions

if TYPE_CHECKING:
    from .api.arrays import assess_arrays, estimate_shift_arrays, fuse_arrays
    from .api.assess import assess, compare
    from .api.batch.results import BatchResult
    from .api.batch.run import fuse_batch
    from .api.coregister import coregister
    from .api.fuse import fuse
    from .api.shift import estimate_shift
    from .api.train import train
    from .assessment.results import Assessment, Comparison
    from .image.pair import Placement
    from .results import (
        CoregistrationResult,
        FusionResult,
        QualityFlag,
        ShiftResult,
        TrainingResult,
    )

__version__ = "0.3.0"
__all__ = [
    "Assessment",
    "BatchResult",
    "Comparison",
    "CoregisterOptions",
    "CoregistrationResult",
    "FuseOptions",
    "FusionResult",
    "MismatchError",
    "OutputOptions",
    "PairOptions",
    "Placement",
    "QualityFlag",
    "ShiftResult",
    "SiupanError",
    "SiupanWarning",
    "TrainOptions",
    "TrainingResult",
    "assess",
    "assess_arrays",
    "compare",
    "coregister",
    "estimate_shift",
    "estimate_shift_arrays",
    "fuse",
    "fuse_arrays",
    "fuse_batch",
    "train",
]

# Imported on first use, so that `siupan --help` needs no torch and arrays need no rasterio.
_LAZY_EXPORTS = {
    "api.arrays": ("assess_arrays", "estimate_shift_arrays", "fuse_arrays"),
    "api.assess": ("assess", "compare"),
    "api.batch.results": ("BatchResult",),
    "api.batch.run": ("fuse_batch",),
    "api.coregister": ("coregister",),
    "api.fuse": ("fuse",),
    "api.shift": ("estimate_shift",),
    "api.train": ("train",),
    "assessment.results": ("Assessment", "Comparison"),
    "image.pair": ("Placement",),
    "results": (
        "CoregistrationResult",
        "FusionResult",
        "QualityFlag",
        "ShiftResult",
        "TrainingResult",
    ),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
