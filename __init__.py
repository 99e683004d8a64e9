"""The QGIS plugin entry point."""

from __future__ import annotations

from typing import Any


def classFactory(iface: Any) -> object:
    # Imported lazily, so that tools can import this package without QGIS.
    from .algorithms.assess import Assess
    from .algorithms.compare import Compare
    from .algorithms.coregister import Coregister
    from .algorithms.estimate_shift import EstimateShift
    from .algorithms.fuse import Fuse
    from .algorithms.setup import SetUp
    from .algorithms.train import Train
    from .siupan_plugin.plugin import SiupanPlugin

    return SiupanPlugin(iface, (Fuse, EstimateShift, Coregister, Compare, Assess, Train, SetUp))
