"""The Processing provider, which is the SIUPan group in the Toolbox."""

from __future__ import annotations

from collections.abc import Sequence

from processing.core.ProcessingConfig import ProcessingConfig, Setting
from qgis.core import QgsProcessingProvider
from qgis.PyQt.QtGui import QIcon

from .example_model import ExampleModel
from .interpreter import INTERPRETER_SETTING
from .resources import load_icon, tr

GEOTIFF_EXTENSIONS = ("tif", "tiff")


class SiupanProvider(QgsProcessingProvider):
    def __init__(self, algorithm_classes: Sequence[type]) -> None:
        super().__init__()
        self._algorithm_classes = algorithm_classes

    def id(self) -> str:
        return "siupan"

    def name(self) -> str:
        return "SIUPan"

    def icon(self) -> QIcon:
        return load_icon("fuse")

    def load(self) -> bool:
        ProcessingConfig.settingIcons[self.name()] = self.icon()
        label = tr('Python interpreter (default: the one that "Set up SIUPan" installs)')
        ProcessingConfig.addSetting(
            Setting(self.name(), INTERPRETER_SETTING, label, "", valuetype=Setting.FILE)
        )
        ProcessingConfig.readSettings()
        self.refreshAlgorithms()
        return True

    def unload(self) -> None:
        ProcessingConfig.removeSetting(INTERPRETER_SETTING)

    def loadAlgorithms(self) -> None:
        for algorithm_class in self._algorithm_classes:
            self.addAlgorithm(algorithm_class())
        self.addAlgorithm(ExampleModel())

    def supportedOutputRasterLayerExtensions(self) -> list[str]:
        return list(GEOTIFF_EXTENSIONS)

    def supportedOutputRasterLayerFormatAndExtensions(self) -> list[tuple[str, str]]:
        """Return (driver, extension) pairs. QGIS 4 calls this instead of the method above."""
        return [("GTiff", extension) for extension in GEOTIFF_EXTENSIONS]
