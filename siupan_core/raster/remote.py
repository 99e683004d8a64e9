"""Remote files, read through GDAL's network layer with its credentials and proxy settings."""

import ctypes
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from urllib.request import getproxies_environment

from rasterio.env import get_gdal_config

from ..errors import SiupanError, redact_urls
from ..runtime.urls import Url
from . import gdal

# By default, GDAL waits forever for a stalled server, does not retry, and caches failed requests
# and stale content for the life of the process. The user's own settings take precedence.
DEFAULT_OPTIONS = {
    "GDAL_HTTP_CONNECTTIMEOUT": "15",
    "GDAL_HTTP_LOW_SPEED_TIME": "30",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_MAX_RETRY": "2",
    "GDAL_HTTP_RETRY_DELAY": "1",
    "CPL_VSIL_CURL_NON_CACHED": "/vsi",
}
_SHORT_READ = re.compile(r"got \d+ bytes")  # all that GDAL reports of a failed range request
# A pattern in GDAL's messages, then the cause and the remedy. The first match applies.
_FAILURES = (
    (
        r"range downloading not supported",
        "the server does not support range requests; download the file, and specify that copy",
    ),
    (
        r"\b40[13]$|code: 40[13]|access ?denied|access ?key ?id|request signature|has expired",
        "access is denied (HTTP 401 or 403); check the credentials, or sign the URL again",
    ),
    (
        r"SECRET_ACCESS_KEY|credentials",
        "no credentials were found; set them, or AWS_NO_SIGN_REQUEST=YES for a public bucket",
    ),
    (
        r"timed? ?out|too slow",
        "the request timed out; check the connection, or increase GDAL_HTTP_LOW_SPEED_TIME",
    ),
    (r"\b404$|code: 404|does not exist|no such", "it does not exist (HTTP 404); check the URL"),
    (
        _SHORT_READ.pattern,
        "a request timed out, or the file is truncated; try again, or replace it",
    ),
    (r"file size exceeded|too large", "it is too large for a STAC item; specify a PAN and an MS"),
    (r"cannot open file", "it does not exist or the request failed; check the URL"),
    (r"supported file format", "it is not a GeoTIFF or a similar image; check the URL"),
)


class _HttpResult(ctypes.Structure):
    """The leading fields of GDAL's `CPLHTTPResult`."""

    _fields_ = (
        ("status", ctypes.c_int),
        ("content_type", ctypes.c_char_p),
        ("error", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("capacity", ctypes.c_int),
        ("data", ctypes.c_void_p),
    )


def _redact_record(record: logging.LogRecord) -> bool:
    if "?" in (message := record.getMessage()):
        record.msg, record.args = redact_urls(message), ()
    return True


for _module in ("_base", "_io"):  # these log the names of datasets
    logging.getLogger(f"rasterio.{_module}").addFilter(_redact_record)


def _build_options(url: Url) -> dict[str, str]:
    options = {key: _get_user_option(key) or value for key, value in DEFAULT_OPTIONS.items()}
    # A URL with a query has no sidecars, but GDAL would list its directory while holding the GIL.
    if url.unredacted.startswith("/vsicurl/") and "?" in url.unredacted:
        return options | {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
    if url.is_gdal_name:  # may have sidecars, or be a VRT
        return options
    # The main thread's options are global, so each of `OFFLINE_OPTIONS` must be overridden.
    proxies = getproxies_environment()
    proxy = _get_user_option("GDAL_HTTP_PROXY")
    return options | {
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
        "CPL_VSIL_CURL_ALLOWED_FILENAME": url.gdal_path,
        "GDAL_HTTP_PROXY": proxy or proxies.get("http", proxies.get("all", "")),
        "GDAL_HTTPS_PROXY": _get_user_option("GDAL_HTTPS_PROXY")
        or proxy
        or proxies.get("https", proxies.get("all", "")),
    }


def _get_user_option(key: str) -> str | None:
    value = get_gdal_config(key, normalize=False)
    return os.environ.get(key) if value == gdal.OFFLINE_OPTIONS.get(key) else value


@contextmanager
def access_url(url: Url) -> Iterator[None]:
    """Let GDAL request `url` in this thread, and raise `SiupanError` if that fails."""
    with gdal.capture_errors(_build_options(url)) as log:
        yield
    if any(_SHORT_READ.search(error) for error in log.errors):
        with gdal.capture_errors(_build_options(url)):  # request the status, such as 403
            _load_gdal().VSIErrorReset()
            _request_version(url)
        log.warnings.append(_load_gdal().VSIGetLastErrorMsg().decode(errors="replace"))
    if log.errors:  # not chained, since GDAL's exception may quote the signature
        raise _create_access_error(url, log.errors + log.warnings) from None


def _create_access_error(url: Url, messages: list[str]) -> SiupanError:
    # GDAL also quotes the last component of the path, which may be a part of the query.
    query = url.unredacted.partition("?")[2]
    for secret in filter(None, (query, query.rpartition("/")[2])):
        messages = [message.replace(secret, "") for message in messages]
    text = "\n".join(messages).replace(url.gdal_path.partition("?")[0], "").replace(url, "")
    problems = (problem for pattern, problem in _FAILURES if re.search(f"(?im){pattern}", text))
    problem = next(problems, f"{messages[0][:200]}; check the URL and the connection")
    return SiupanError(f"Cannot read '{url}': {problem}.")


@cache
def _load_gdal() -> ctypes.CDLL:
    """Return the GDAL library that rasterio has loaded; rasterio can read only rasters with it."""
    library, pointer, text = gdal.load_library("gdal"), ctypes.c_void_p, ctypes.c_char_p
    for name, result, arguments in (
        ("CPLHTTPFetch", ctypes.POINTER(_HttpResult), (text, pointer)),
        ("CPLHTTPDestroyResult", None, (pointer,)),
        ("VSIIngestFile", ctypes.c_int, (pointer, text, pointer, pointer, ctypes.c_int64)),
        ("VSIGetFileMetadata", pointer, (text, text, pointer)),
        ("VSIGetLastErrorMsg", text, ()),
        ("VSIErrorReset", None, ()),
        ("VSIFree", None, (pointer,)),
        ("CSLFetchNameValue", text, (pointer, text)),
        ("CSLDestroy", None, (pointer,)),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def read_bytes(url: Url, max_bytes: int) -> bytes:
    """Return the content of a remote file of at most `max_bytes`."""
    library, path = _load_gdal(), url.gdal_path
    with access_url(url):
        if path.startswith("/vsicurl/"):  # one request: an API has no sizes or range requests
            options = (ctypes.c_char_p * 2)(f"MAX_FILE_SIZE={max_bytes}".encode(), None)
            result = library.CPLHTTPFetch(path.removeprefix("/vsicurl/").encode(), options)
            content = ctypes.string_at(result.contents.data, result.contents.size)
            library.CPLHTTPDestroyResult(result)
        else:
            data, size = ctypes.c_void_p(), ctypes.c_uint64()
            outputs = ctypes.byref(data), ctypes.byref(size)
            is_read = library.VSIIngestFile(None, path.encode(), *outputs, max_bytes)
            content = ctypes.string_at(data, size.value) if is_read else b""
            library.VSIFree(data)
    return content


def get_version(url: Url) -> str:
    """Return the response headers that change with the content of `url`."""
    with access_url(url):
        return _request_version(url)


def _request_version(url: Url) -> str:
    library = _load_gdal()
    headers = library.VSIGetFileMetadata(url.gdal_path.encode(), b"HEADERS", None)
    keys = b"ETag", b"Last-Modified", b"Content-Length"
    version = b" ".join(library.CSLFetchNameValue(headers, key) or b"" for key in keys)
    library.CSLDestroy(headers)
    return version.decode(errors="replace")
