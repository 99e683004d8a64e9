"""Decoding of small windows of a tiled JPEG 2000 file, with the OpenJPEG library that GDAL uses.

GDAL decodes whole tiles, up to 20 times the work for a sample window. OpenJPEG can decode only the
code blocks under a window, but no Python package exposes that. Every failure here returns None, so
that the caller reads through GDAL, which also reports the errors.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import POINTER, byref, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..image.box import Box
from ..runtime.resources import get_core_count
from . import gdal

# The constants and structures of openjpeg.h, which are the same in all versions from 2.1.
OPJ_CODEC_JP2 = 2
IGNORE_PCLR_CMAP_CDEF_FLAG = 1  # GDAL's bands are the components as stored


class _DecoderParameters(ctypes.Structure):
    _fields_ = (("defaults", c_uint32 * 2062), ("flags", c_uint32))


class _Component(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("dx", "dy", "w", "h", "x0", "y0", "prec", "bpp", "sgnd")),
        ("unused", c_uint32 * 2),
        ("data", POINTER(c_int32)),
        ("alpha", ctypes.c_uint16),
    )


class _Image(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("x0", "y0", "x1", "y1", "numcomps", "color_space")),
        ("comps", POINTER(_Component)),
    )


class _CodestreamInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("tx0", "ty0", "tdx", "tdy", "tw", "th", "nbcomps")),
        ("padding", c_uint32 * (ctypes.sizeof(c_void_p) // 8)),
        ("unused", c_uint32 * 5),
        ("tccp_info", POINTER(c_uint32)),  # compno, csty, numresolutions, log2 of cblkw and cblkh
    )


@cache
def _load_library() -> ctypes.CDLL | None:
    """Return OpenJPEG 2.4 or a later 2.x, unless GDAL is linked statically or with another."""
    with suppress(OSError, AttributeError):
        library = gdal.load_library("openjp2")
        library.opj_version.restype = ctypes.c_char_p
        library.opj_create_decompress.restype = c_void_p
        library.opj_stream_create_file_stream.restype = c_void_p
        library.opj_get_cstr_info.restype = POINTER(_CodestreamInfo)
        major, minor, *_ = library.opj_version().split(b".")
        if int(major) == 2 and int(minor) >= 4:
            return library
    return None


@contextmanager
def _read_header(library: ctypes.CDLL, path: str) -> Iterator[tuple[c_void_p, c_void_p, Any]]:
    """Yield the codec, the stream and a pointer to the image, which is null after an error."""
    parameters, image = _DecoderParameters(), POINTER(_Image)()
    library.opj_set_default_decoder_parameters(byref(parameters))
    parameters.flags |= IGNORE_PCLR_CMAP_CDEF_FLAG
    codec = c_void_p(library.opj_create_decompress(OPJ_CODEC_JP2))
    # The buffer is small, because finding a tile reads the header of each tile before it.
    stream = c_void_p(library.opj_stream_create_file_stream(os.fsencode(path), c_size_t(1024), 1))
    with ExitStack() as stack:  # these functions accept null pointers
        stack.callback(library.opj_stream_destroy, stream)
        stack.callback(library.opj_destroy_codec, codec)
        stack.callback(library.opj_image_destroy, image)
        library.opj_setup_decoder(codec, byref(parameters))
        library.opj_codec_set_threads(codec, get_core_count())
        has_header = stream and library.opj_read_header(stream, codec, byref(image))
        yield codec, stream, image if has_header else None


class WindowDecoder(NamedTuple):
    """Decodes windows of one file. Create it with `create_window_decoder`."""

    library: ctypes.CDLL
    path: str
    dtype: np.dtype[Any]
    margin: int  # the cost of a window is that of its area with this many more pixels per side

    def decode(self, box: Box) -> NDArray[Any] | None:
        """Return the (bands, rows, columns) of `box`."""
        with _read_header(self.library, self.path) as (codec, stream, image):
            area = box.left, box.top, box.right, box.bottom
            if not (
                image
                and self.library.opj_set_decode_area(codec, image, *area)
                and self.library.opj_decode(codec, stream, image)
            ):
                return None
            components = image[0].comps[: image[0].numcomps]
            if not all(c.data and (c.h, c.w) == box.shape for c in components):
                return None
            bands = [np.ctypeslib.as_array(component.data, box.shape) for component in components]
            return np.array(bands).astype(self.dtype)


def create_window_decoder(path: str, dtype: np.dtype[Any]) -> WindowDecoder | None:
    """Return a decoder if `path` is a local, tiled JP2 file that GDAL reads without conversion."""
    if not (library := _load_library()):
        return None
    with _read_header(library, path) as (codec, _, image):
        if not image or image[0].x0 or image[0].y0:
            return None
        components = image[0].comps[: image[0].numcomps]
        if {(c.dx, c.dy, c.prec, c.sgnd) for c in components} != {
            (1, 1, components[0].prec, dtype.kind == "i")
        }:
            return None
        if not (info := library.opj_get_cstr_info(codec)):
            return None
        tile_count, code_block_size = info[0].tw * info[0].th, 2 ** max(info[0].tccp_info[3:5])
        library.opj_destroy_cstr_info(byref(info))
    # OpenJPEG reads all of a tile's compressed data for each window, which rules out a single tile.
    # A code block of the finest level covers twice its size; that margin matches measured times.
    return WindowDecoder(library, path, dtype, 2 * code_block_size) if tile_count > 1 else None
