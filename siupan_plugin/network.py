"""Download sources and proxy configuration for setup, in the forms that uv and Qt require."""

from __future__ import annotations

import configparser
import contextlib
import locale
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment

from qgis.core import QgsNetworkAccessManager, QgsProcessingException, QgsProcessingFeedback
from qgis.PyQt.QtCore import QEventLoop, QUrl
from qgis.PyQt.QtNetwork import (
    QNetworkAccessManager,
    QNetworkProxy,
    QNetworkProxyFactory,
    QNetworkProxyQuery,
    QNetworkReply,
    QNetworkRequest,
)

from .child_process import raise_if_cancelled
from .resources import tr

ProxyType = QNetworkProxy.ProxyType

PYPI_INDEX_URL = "https://pypi.org/simple"
PYPI_FILES_URL = "https://files.pythonhosted.org"
TORCH_INDEX_URL = "https://download.pytorch.org/whl"
PYTHON_DOWNLOAD_URLS = ["https://releases.astral.sh", "https://github.com"]  # in uv's order
TRANSFER_TIMEOUT_MILLISECONDS = 60_000


@dataclass(frozen=True)
class DownloadSources:
    """The URLs of the package index, the PyTorch index and the optional Python mirror."""

    index: str
    torch_index: str
    python_mirror: str

    @classmethod
    def from_urls(
        cls, index: str = "", torch_index: str = "", python_mirror: str = ""
    ) -> DownloadSources:
        """Replace each empty URL with the one configured for uv or pip, or with the default."""
        mirror = python_mirror or os.environ.get("UV_PYTHON_INSTALL_MIRROR", "")
        return cls(index or find_package_index(), torch_index or TORCH_INDEX_URL, mirror)

    @property
    def python_urls(self) -> list[str]:
        return [self.python_mirror] if self.python_mirror else PYTHON_DOWNLOAD_URLS

    @property
    def all_urls(self) -> list[str]:
        file_urls = [PYPI_FILES_URL] if self.index == PYPI_INDEX_URL else []
        return [self.index, *file_urls, self.torch_index, *self.python_urls]

    def get_torch_links_url(self, build: str) -> str:
        """Return the URL of the page that lists the torch wheels of `build`."""
        return f"{self.torch_index.rstrip('/')}/{build}/torch/"


def get_hostname(url: str) -> str:
    """Return the hostname, which unlike `url` contains no password and is safe to log."""
    return urlsplit(url).hostname or url


def find_package_index() -> str:
    """Return the index URL configured for uv or pip, or else PyPI's."""
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        if os.environ.get(name):
            return os.environ[name]
    config = configparser.RawConfigParser(strict=False)
    # pip uses the locale's encoding. In Python's UTF-8 mode this returns UTF-8 instead, so bytes
    # that cannot be decoded, usually in a comment, are replaced.
    encoding = locale.getpreferredencoding(False)
    for path in _list_pip_config_paths():
        with contextlib.suppress(OSError):
            config.read_string(path.read_text(encoding, errors="replace"), str(path))
    global_url = config.get("global", "index-url", fallback=PYPI_INDEX_URL)
    return config.get("install", "index-url", fallback=global_url)


def _list_pip_config_paths() -> list[Path]:
    """Return pip's configuration files in order of increasing precedence."""
    if sys.platform == "win32":
        directories = [os.environ["PROGRAMDATA"], "~", os.environ["APPDATA"]]
        paths = [Path(directory, "pip", "pip.ini").expanduser() for directory in directories]
    else:
        xdg_config = os.environ.get("XDG_CONFIG_HOME", "~/.config")
        macos_config = "~/Library/Application Support"
        directories = ["/etc/xdg/pip", "/etc", "~/.pip", f"{xdg_config}/pip", f"{macos_config}/pip"]
        paths = [Path(directory, "pip.conf").expanduser() for directory in directories]
    return [*paths, Path(os.environ.get("PIP_CONFIG_FILE", os.devnull))]


def build_proxy_variables(urls: Iterable[str]) -> dict[str, str]:
    """Return environment variables that route `urls` through QGIS's proxy, or else the system's.

    The result is empty if QGIS has no proxy and the environment already defines one.
    """
    manager = QgsNetworkAccessManager.instance()
    direct_urls = list(manager.noProxyList())
    proxy = manager.fallbackProxy()
    if manager.useSystemProxy() or not proxy.hostName():
        if getproxies_environment().keys() - {"no"}:
            return {}
        # uv cannot evaluate a proxy auto-configuration (PAC) script, so Qt evaluates it per URL.
        url_proxies = {url: _query_system_proxy(url) for url in urls}
        direct_urls += [url for url, candidate in url_proxies.items() if not candidate.hostName()]
        proxies = [candidate for candidate in url_proxies.values() if candidate.hostName()]
        if not proxies:
            return {}
        proxy = proxies[0]
    scheme = "socks5h" if proxy.type() == ProxyType.Socks5Proxy else "http"
    userinfo = f"{quote(proxy.user(), '')}:{quote(proxy.password(), '')}@" if proxy.user() else ""
    proxy_url = f"{scheme}://{userinfo}{proxy.hostName()}:{proxy.port()}"
    no_proxy = ",".join(map(get_hostname, direct_urls))
    return {"HTTP_PROXY": proxy_url, "HTTPS_PROXY": proxy_url, "NO_PROXY": no_proxy}


def _query_system_proxy(url: str) -> QNetworkProxy:
    proxies = QNetworkProxyFactory.systemProxyForQuery(QNetworkProxyQuery(QUrl(url)))
    return next(iter(proxies), QNetworkProxy(ProxyType.NoProxy))


def download_url(url: str, feedback: QgsProcessingFeedback) -> bytes:
    """Return the response body. Raise QgsProcessingException on failure or cancellation."""
    # QgsNetworkAccessManager would ignore a proxy that only the environment defines.
    manager = QNetworkAccessManager()
    manager.setProxy(_select_proxy(QUrl(url)))
    manager.setRedirectPolicy(QNetworkRequest.RedirectPolicy.NoLessSafeRedirectPolicy)
    manager.setTransferTimeout(TRANSFER_TIMEOUT_MILLISECONDS)
    reply = manager.get(QNetworkRequest(QUrl(url)))
    event_loop = QEventLoop()
    reply.finished.connect(event_loop.quit)
    feedback.canceled.connect(event_loop.quit)
    event_loop.exec(QEventLoop.ProcessEventsFlag.ExcludeUserInputEvents)
    raise_if_cancelled(feedback)
    if reply.error() != QNetworkReply.NetworkError.NoError:
        message = tr(
            "The download from {} failed ({}). Check the proxy under Settings > Options > Network, "
            'set "Package index" to a mirror, or, when offline, select an existing interpreter.'
        )
        raise QgsProcessingException(message.format(get_hostname(url), reply.errorString()))
    return bytes(reply.readAll())


def _select_proxy(url: QUrl) -> QNetworkProxy:
    """Return the proxy that uv would use for `url`."""
    variables = build_proxy_variables([url.toString()])
    proxies = {name.split("_")[0].lower(): value for name, value in variables.items()}
    proxies = proxies or getproxies_environment()
    direct_hosts = [host.strip(" .") for host in proxies.get("no", "").split(",")]
    is_direct = any(host == "*" or f".{url.host()}".endswith(f".{host}") for host in direct_hosts)
    proxy_url = QUrl.fromUserInput(proxies.get(url.scheme()) or proxies.get("all", ""))
    if is_direct or not proxy_url.host():
        return QNetworkProxy(ProxyType.NoProxy)
    is_socks = proxy_url.scheme().startswith("socks")
    proxy_type = ProxyType.Socks5Proxy if is_socks else ProxyType.HttpProxy
    credentials = proxy_url.userName(), proxy_url.password()
    return QNetworkProxy(proxy_type, proxy_url.host(), proxy_url.port(80), *credentials)
