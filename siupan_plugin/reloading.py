"""Close and reload project layers so that the engine can overwrite their files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qgis.core import QgsProject, QgsRasterLayer
from qgis.PyQt.QtCore import QObject, pyqtSignal, pyqtSlot


class _MainThreadDispatcher(QObject):
    """Calls each function emitted on `call_requested`, in order, on the layers' thread."""

    call_requested = pyqtSignal(object)

    def __init__(self) -> None:
        super().__init__()
        self.call_requested.connect(self._call_function)

    @pyqtSlot(object)  # type: ignore[untyped-decorator]
    def _call_function(self, function: Callable[[], None]) -> None:
        function()


_dispatcher = _MainThreadDispatcher()


def find_layers_by_path(project: QgsProject | None, path: str) -> list[QgsRasterLayer]:
    return [
        layer
        for layer in (project.mapLayers().values() if project and path else [])
        if isinstance(layer, QgsRasterLayer)
        and layer.providerType() == "gdal"
        and Path(layer.source().partition("|")[0]).resolve() == Path(path).resolve()
    ]


@contextmanager
def close_layers_temporarily(project: QgsProject | None, *paths: str) -> Iterator[None]:
    """Close the layers that read `paths` on entry, and reload them on exit.

    Windows cannot replace an open file, and on other systems the layer would keep rendering the old
    one. If the block raises, the layers keep their style and nodata settings.
    """

    def dispatch_to_layers(action: Callable[[QgsRasterLayer], None]) -> None:
        def apply_action() -> None:
            for path in paths:
                for layer in find_layers_by_path(project, path):
                    action(layer)
                    layer.triggerRepaint()

        _dispatcher.call_requested.emit(apply_action)

    dispatch_to_layers(_close_dataset)
    try:
        yield
    except BaseException:
        dispatch_to_layers(lambda layer: _set_provider_uri(layer, layer.source()))
        raise
    dispatch_to_layers(_reload_layer)


def _close_dataset(layer: QgsRasterLayer) -> None:
    # Substitute an empty VRT: a provider without a dataset renders uninitialized memory.
    body = "<GeoTransform>0,1,0,0,0,-1</GeoTransform>" + "<VRTRasterBand/>" * layer.bandCount()
    _set_provider_uri(layer, f'<VRTDataset rasterXSize="1" rasterYSize="1">{body}</VRTDataset>')


def _reload_layer(layer: QgsRasterLayer) -> None:
    layer.setDataSource(layer.source(), layer.name(), "gdal", True)


def _set_provider_uri(layer: QgsRasterLayer, uri: str) -> None:
    """Open `uri` in the provider without changing `layer.source()`, which the project saves."""
    if layer.isValid():
        layer.dataProvider().setDataSourceUri(uri)
        layer.dataProvider().reloadData()
