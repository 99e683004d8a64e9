"""Resources bundled with the plugin: icons, translations and the offline manual."""

from __future__ import annotations

from pathlib import Path

from qgis.PyQt.QtCore import QCoreApplication, Qt, QUrl, pyqtSlot
from qgis.PyQt.QtGui import QIcon
from qgis.PyQt.QtWidgets import QTextBrowser, QWidget

PLUGIN_DIRECTORY = Path(__file__).resolve().parents[1]
RESOURCE_DIRECTORY = PLUGIN_DIRECTORY / "resources"
MANUAL_URL_SCHEME = "siupan-manual"
MANUAL_WINDOW_SIZE = 960, 720  # wide enough for the screenshots
MANUAL_MARGIN = 16


def tr(text: str) -> str:
    """Translate `text` in the plugin's Qt context. Qt's tools extract strings by this name."""
    return QCoreApplication.translate("SIUPan", text)


def get_icon_path(name: str) -> str:
    return str(RESOURCE_DIRECTORY / "icons" / f"{name}.svg")


def load_icon(name: str) -> QIcon:
    return QIcon(get_icon_path(name))


def get_help_url(page: str) -> str:
    """Return the URL that opens `page`, a file name in docs/, in the `ManualViewer`."""
    return f"{MANUAL_URL_SCHEME}:{page}"


class ManualViewer(QTextBrowser):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowFlag(Qt.WindowType.Window)
        self.setWindowTitle(tr("SIUPan manual"))
        self.setOpenExternalLinks(True)
        self.document().setDocumentMargin(MANUAL_MARGIN)
        self.resize(*MANUAL_WINDOW_SIZE)

    @pyqtSlot(QUrl)  # type: ignore[untyped-decorator]
    def open_page(self, url: QUrl) -> None:
        self.setSource(QUrl.fromLocalFile(str(PLUGIN_DIRECTORY / "docs" / url.path())))
        self.show()
        self.raise_()
