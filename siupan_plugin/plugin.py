"""The plugin's lifecycle in QGIS: provider registration, the menu and the setup prompt."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import processing
from qgis.core import Qgis, QgsApplication
from qgis.PyQt.QtGui import QDesktopServices
from qgis.PyQt.QtWidgets import QPushButton

from .interpreter import find_interpreter, is_environment_outdated
from .provider import SiupanProvider
from .resources import MANUAL_URL_SCHEME, ManualViewer, load_icon, tr


class SiupanPlugin:
    def __init__(self, iface: Any, algorithm_classes: Sequence[Any]) -> None:
        self._iface = iface
        self._algorithm_classes = algorithm_classes
        self._provider: SiupanProvider | None = None
        self._menu: Any = None
        self._setup_prompt: Any = None
        self._manual_viewer: Any = None

    def initProcessing(self) -> None:
        """Register the provider. qgis_process calls this method but not `initGui`."""
        if self._provider is None:
            self._provider = SiupanProvider(self._algorithm_classes)
            QgsApplication.processingRegistry().addProvider(self._provider)
            # The example model resolves its child algorithms only in a registered provider.
            self._provider.refreshAlgorithms()

    def initGui(self) -> None:
        self.initProcessing()
        self._menu = self._iface.rasterMenu().addMenu(load_icon("fuse"), "SIUPan")
        for algorithm in self._algorithm_classes:
            action = self._menu.addAction(load_icon(algorithm.ID), f"{tr(algorithm.TITLE)}…")
            action.triggered.connect(partial(_open_dialog, algorithm.ID))
        self._manual_viewer = ManualViewer(self._iface.mainWindow())
        QDesktopServices.setUrlHandler(MANUAL_URL_SCHEME, self._manual_viewer, "open_page")
        if find_interpreter() is None:
            self._show_setup_prompt()

    def unload(self) -> None:
        if self._menu is not None:
            self._iface.rasterMenu().removeAction(self._menu.menuAction())
            self._menu.deleteLater()
            self._dismiss_setup_prompt()
            QDesktopServices.unsetUrlHandler(MANUAL_URL_SCHEME)
            self._manual_viewer.deleteLater()
        QgsApplication.processingRegistry().removeProvider(self._provider)
        self._provider = self._menu = None

    def _show_setup_prompt(self) -> None:
        message_bar = self._iface.messageBar()
        if is_environment_outdated():
            text = tr("has been upgraded and must be set up again.")
        else:
            text = tr("requires a one-time download before its first use.")
        # Keep a reference: if the wrapper is garbage-collected, clicking the button crashes QGIS.
        self._setup_prompt = message_bar.createMessage("SIUPan", text)
        button = QPushButton(tr("Set up SIUPan…"))
        button.clicked.connect(self._dismiss_setup_prompt)
        button.clicked.connect(partial(_open_dialog, "setup"))
        self._setup_prompt.layout().addWidget(button)
        message_bar.pushWidget(self._setup_prompt, Qgis.MessageLevel.Info, 0)

    def _dismiss_setup_prompt(self) -> None:
        if self._setup_prompt in self._iface.messageBar().items():
            self._iface.messageBar().popWidget(self._setup_prompt)


def _open_dialog(algorithm_id: str, checked: bool = False) -> None:
    processing.execAlgorithmDialog(f"siupan:{algorithm_id}")
