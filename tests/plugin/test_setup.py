"""Setup: interpreter selection, process isolation, package indexes and proxies."""

import json
import locale
import os
import socket
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import processing
import pytest
from package_indexes import serve_directory
from plugin_helpers import MS_PATH, PAN_PATH, SAMPLE_PARAMETERS
from qgis.core import QgsNetworkAccessManager, QgsProcessingException, QgsProcessingFeedback
from qgis.PyQt.QtNetwork import QNetworkProxy
from qgis_profile import QgisProfile
from siupan.siupan_plugin import network
from siupan.siupan_plugin.child_process import build_child_environment
from siupan.siupan_plugin.network import DownloadSources, build_proxy_variables, find_package_index
from siupan.siupan_plugin.torch_build import detect_platform
from siupan.siupan_plugin.uv import DownloadProgress, read_pinned_wheel

ENGINE_PYTHON = os.environ["SIUPAN_PYTHON"]


@pytest.fixture
def new_profile(tmp_path, monkeypatch):
    monkeypatch.delenv("SIUPAN_PYTHON")
    return QgisProfile(tmp_path)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a local HTTP server for `tmp_path`, which acts as a package index or a proxy."""
    monkeypatch.delenv("SIUPAN_PYTHON")
    with serve_directory(tmp_path) as url:
        yield url


@pytest.fixture
def unreachable_index_url():
    """A URL whose port is bound but not listening, so that only a proxy can respond."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}/simple"


def assert_fuse_requires_setup(profile, output_path, **setup_parameters):
    """Return the path of the interpreter that setup reports."""
    run_fusion = partial(
        profile.run_algorithm, "siupan:fuse", PAN=PAN_PATH, MS=MS_PATH, OUTPUT=output_path
    )
    failed_run = run_fusion()
    assert failed_run.returncode != 0
    assert "qgis_process run siupan:setup" in failed_run.stderr
    setup_run = profile.run_algorithm("siupan:setup", **setup_parameters)
    assert setup_run.returncode == 0, setup_run.stderr
    successful_run = run_fusion()
    assert successful_run.returncode == 0, successful_run.stderr
    return json.loads(setup_run.stdout)["results"]["INTERPRETER"]


def test_setup_saves_selected_interpreter(new_profile, tmp_path):
    python = assert_fuse_requires_setup(new_profile, tmp_path / "fused.tif", PYTHON=ENGINE_PYTHON)
    assert python == ENGINE_PYTHON


@pytest.mark.download
def test_setup_installs_into_profile_by_default(new_profile, tmp_path):
    python = assert_fuse_requires_setup(new_profile, tmp_path / "fused.tif")
    assert python.startswith(str(new_profile.directory))


def write_interpreter_wrapper(directory, torch_source):
    """Return a wrapper of the engine's interpreter in which `import torch` runs `torch_source`."""
    (directory / "torch.py").write_text(torch_source)
    python = directory / "python"
    python.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{directory}" exec "{ENGINE_PYTHON}" "$@"\n'
    )
    python.chmod(0o700)
    return str(python)


def test_run_engine_reports_torch_import_error_with_hint(tmp_path, monkeypatch):
    python = write_interpreter_wrapper(
        tmp_path, "raise OSError('[WinError 1114] Error loading c10.dll')"
    )
    monkeypatch.setenv("SIUPAN_PYTHON", python)
    with pytest.raises(QgsProcessingException, match=r"c10\.dll.*Visual C\+\+"):
        processing.run("siupan:estimateshift", SAMPLE_PARAMETERS)


def test_setup_does_not_save_failing_interpreter(tmp_path, monkeypatch):
    monkeypatch.delenv("SIUPAN_PYTHON")
    python = write_interpreter_wrapper(tmp_path, "import os; os._exit(3)")
    with pytest.raises(QgsProcessingException, match=r"cannot run the engine \(exit code 3\)"):
        processing.run("siupan:setup", {"PYTHON": python})
    with pytest.raises(QgsProcessingException, match="not set up yet"):
        processing.run("siupan:estimateshift", SAMPLE_PARAMETERS)


def test_run_engine_names_missing_interpreter(monkeypatch):
    monkeypatch.setenv("SIUPAN_PYTHON", "/nonexistent/python")
    with pytest.raises(
        QgsProcessingException, match=r"/nonexistent/python cannot be started.*Set up"
    ):
        processing.run("siupan:estimateshift", SAMPLE_PARAMETERS)


def test_run_engine_ignores_pythonpath_and_working_directory(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('wrong numpy')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONHOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert processing.run("siupan:estimateshift", SAMPLE_PARAMETERS)["CONFIDENT"]


def test_build_child_environment_removes_osgeo4w_paths():
    inherited = {
        "OSGEO4W_ROOT": "/osgeo",
        "PATH": os.pathsep.join(["/osgeo/bin", "/osgeo-tools", "/system"]),
        "SSL_CERT_FILE": "/osgeo/bin/bundle.crt",
        "CURL_CA_BUNDLE": "/company/bundle.crt",
    }
    environment = build_child_environment(inherited)
    assert environment["PATH"].split(os.pathsep) == ["/osgeo-tools", "/system"]
    assert "SSL_CERT_FILE" not in environment
    assert environment["CURL_CA_BUNDLE"] == "/company/bundle.crt"


def test_setup_rejects_uv_wheel_with_wrong_checksum(server_url, tmp_path):
    (tmp_path / "uv").mkdir()
    (tmp_path / "uv" / read_pinned_wheel(detect_platform())[1]).write_text("wrong content")
    with pytest.raises(QgsProcessingException, match="does not match its pinned SHA-256"):
        processing.run("siupan:setup", {"INDEX": server_url})


def test_setup_names_index_host_when_download_fails(server_url, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", server_url)
    with pytest.raises(QgsProcessingException, match=r"from 127\.0\.0\.1 failed.*proxy"):
        processing.run("siupan:setup", {})


def test_download_url_uses_environment_proxy(server_url, unreachable_index_url, monkeypatch):
    monkeypatch.setenv("http_proxy", server_url)
    monkeypatch.setenv("no_proxy", "other.example")
    with pytest.raises(QgsProcessingException, match="File not found"):
        processing.run("siupan:setup", {"INDEX": unreachable_index_url})


@pytest.fixture
def pip_config_path(tmp_path, monkeypatch):
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return tmp_path / "pip.conf"


def test_find_package_index_reads_pip_config(pip_config_path):
    pip_config_path.write_text("[global]\nindex-url = https://a%40b@mirror.example/simple")
    assert find_package_index() == "https://a%40b@mirror.example/simple"


@pytest.mark.parametrize(
    ("locale_encoding", "index_url"),
    [("gbk", "file:///镜像/simple"), ("utf-8", "https://mirror.example/simple")],
)
def test_find_package_index_reads_gbk_pip_config(
    locale_encoding, index_url, pip_config_path, monkeypatch
):
    monkeypatch.setattr(locale, "getpreferredencoding", lambda *_: locale_encoding)
    pip_config_path.write_text(f"[global]\n# 国内镜像\nindex-url = {index_url}", encoding="gbk")
    assert find_package_index() == index_url


def test_build_proxy_variables_uses_qgis_proxy():
    manager = QgsNetworkAccessManager.instance()
    proxy = QNetworkProxy(QNetworkProxy.ProxyType.HttpProxy, "proxy.example", 3128, "me", "p@ss/")
    manager.setFallbackProxyAndExcludes(proxy, [], ["https://mirror.example/simple"])
    variables = build_proxy_variables([])
    manager.setFallbackProxyAndExcludes(QNetworkProxy(), [], [])
    assert variables["HTTPS_PROXY"] == "http://me:p%40ss%2F@proxy.example:3128"
    assert variables["NO_PROXY"] == "mirror.example"
    assert build_proxy_variables([]) == {}


@pytest.fixture
def mock_pac_script(monkeypatch):
    """A function that mocks a PAC script, which routes all hosts but `direct_hosts` to a proxy."""

    def apply_mock(proxy_url, direct_hosts=()):
        def query_proxy(query):
            proxy_types, address = QNetworkProxy.ProxyType, urlsplit(proxy_url)
            if query.url().host() in direct_hosts:
                return [QNetworkProxy(proxy_types.NoProxy)]
            return [QNetworkProxy(proxy_types.HttpProxy, address.hostname, address.port)]

        factory = SimpleNamespace(systemProxyForQuery=query_proxy)
        monkeypatch.setattr(network, "QNetworkProxyFactory", factory)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return apply_mock


def test_build_proxy_variables_evaluates_pac_script_per_host(mock_pac_script, monkeypatch):
    mock_pac_script("http://proxy.example:8080", direct_hosts=["mirror.example"])
    urls = DownloadSources.from_urls("https://me:secret@mirror.example/simple").all_urls
    variables = build_proxy_variables(urls)
    assert variables["HTTPS_PROXY"] == "http://proxy.example:8080"
    assert variables["NO_PROXY"] == "mirror.example"
    monkeypatch.setenv("HTTPS_PROXY", "http://own.example:3128")
    assert build_proxy_variables(urls) == {}


def test_download_url_uses_pac_script_proxy(mock_pac_script, server_url, unreachable_index_url):
    mock_pac_script(server_url)
    with pytest.raises(QgsProcessingException, match="File not found"):
        processing.run("siupan:setup", {"INDEX": unreachable_index_url})


def test_download_progress_weights_packages_by_size():
    feedback = QgsProcessingFeedback()
    progress = DownloadProgress(feedback)
    for line in ("Downloading torch (1.0GiB)", "Downloading numpy (256.0MiB)", " Downloaded numpy"):
        progress.handle_line(line)
    assert feedback.progress() == pytest.approx(0.2 * 90)
