"""Thread-safe writing of tiles to an open GeoTIFF, with dtype conversion and nodata handling."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import SiupanError
from ..image.box import Box
from ..image.masks import can_represent_value, intersect_masks
from ..image.pair import Mask
from ..runtime.files import StrPath, create_write_error
from . import gdal
from .metadata import Band, write_tags
from .reader import to_window


@contextmanager
def translate_gdal_errors(path: StrPath) -> Iterator[None]:
    """Raise `SiupanError` for any GDAL error, including those that rasterio only logs on close."""
    try:
        with gdal.capture_errors() as log:
            yield
    except UnicodeError as error:
        raise SiupanError(f"The path {str(path)!a} is not UTF-8; choose another.") from error
    if log.errors:
        raise create_write_error(path, log.errors[0])


class GeoTiffWriter:
    """Writes each pixel of `box` at most once. A `dataset` without a nodata value gets a mask.

    Missing pixels can first appear in any tile, for example in an untagged collar. Unless
    `has_nodata`, tiles therefore use the full range of the dtype until one does. `finalize` then
    moves earlier pixels off the nodata value, or unsets that value if no pixel was missing.
    """

    def __init__(self, path: StrPath, dataset: gdal.Dataset, box: Box, has_nodata: bool) -> None:
        self._path, self._dataset, self._box, self._has_nodata = path, dataset, box, has_nodata
        self._dtype, self._nodata = np.dtype(dataset.dtypes[0]), dataset.nodata
        self._lock = threading.Lock()
        self._written_area = 0
        self._nodata_collisions: list[Box] = []  # tiles in which valid pixels equal `_nodata`
        self.get_cutline_mask: Callable[[Box], Mask | None] = lambda box: None
        self.convert: Callable[[Box, NDArray[np.float32]], NDArray[Any]] = lambda _, values: values

    def write(self, box: Box, values: NDArray[Any], valid: Mask | None = None) -> None:
        """Write `values` (bands, rows, columns), as floats or in the file's dtype, at `box`.

        `values` is overwritten. `valid` has one mask or one per band. A NaN is nodata too.
        """
        valid = intersect_masks(valid, self.get_cutline_mask(box))
        if values.dtype.kind == "f" and np.isnan(values.min()):
            valid = intersect_masks(valid, ~np.isnan(values))
        write_tile = self._write_with_mask if self._nodata is None else self._write_with_nodata
        write_tile(box.relative_to(self._box), self.convert(box, values), valid)

    def add_tags(self, tags: Mapping[str, str]) -> None:
        with translate_gdal_errors(self._path), self._lock:
            write_tags(self._dataset, 0, tags)

    def finalize(self) -> bool:
        """Close the file, and return whether it has a nodata value."""
        dataset, has_nodata = self._dataset, self._has_nodata or self._written_area < self._box.area
        with translate_gdal_errors(self._path), self._lock:
            if has_nodata:
                for window in map(to_window, self._nodata_collisions):
                    values = encode_values(
                        dataset.read(window=window), None, self._dtype, self._nodata
                    )
                    dataset.write(values, window=window)
            else:
                dataset.nodata = None
            dataset.close()
        return has_nodata and self._nodata is not None

    def abort(self) -> None:
        with self._lock, suppress(SiupanError), translate_gdal_errors(self._path):
            self._dataset.close()

    def _write_with_nodata(self, box: Box, values: NDArray[Any], valid: Mask | None) -> None:
        if valid is not None:
            self._has_nodata = True
        nodata = self._nodata if self._has_nodata else None
        encoded = encode_values(values, valid, self._dtype, nodata)
        has_collision = nodata is None and _contains_value(encoded, self._nodata)
        with translate_gdal_errors(self._path), self._lock:
            self._dataset.write(encoded, window=to_window(box))
            self._written_area += box.area
            if has_collision:
                self._nodata_collisions.append(box)

    def _write_with_mask(self, box: Box, values: NDArray[Any], valid: Mask | None) -> None:
        mask = np.full(box.shape, 255, np.uint8)
        if valid is not None:
            mask *= valid.reshape(-1, *box.shape).all(0)
            values &= mask  # black, for programs that ignore the mask
        with translate_gdal_errors(self._path), self._lock:
            self._dataset.write(values, window=to_window(box))
            self._dataset.write_mask(mask, window=to_window(box))


def _contains_value(values: NDArray[Any], value: float) -> bool:
    """The usual `value` is NaN or the type's minimum, for which this is one fast pass at most."""
    if np.isnan(value) or (minimum := values.min()) > value:
        return False
    return bool(minimum == value or (values == value).any())


def select_nodata(dtype: np.dtype[Any], bands: Sequence[Band]) -> tuple[float, bool]:
    """Return the output's nodata value, and whether one of `bands` declares it."""
    limit = np.inf if dtype.kind == "f" else 2.0**53  # rasterio passes the value as a double
    for value in (band.nodata for band in bands if band.nodata is not None):
        if can_represent_value(dtype, value) and not abs(value) > limit:
            return value, True
    return np.nan if dtype.kind == "f" else max(float(np.iinfo(dtype).min), -limit), False


def encode_values(
    values: NDArray[Any], valid: Mask | None, dtype: np.dtype[Any], nodata: float | None
) -> NDArray[Any]:
    """Round and clip `values` to `dtype`, so that exactly the invalid pixels equal `nodata`.

    `values` is overwritten. `valid` is one mask for all bands or one per band.
    """
    encoded = values if values.dtype == dtype else np.empty(values.shape, dtype)
    invalid = None if valid is None else np.broadcast_to(~valid, values.shape)
    encode_band = _encode_float if dtype.kind == "f" else _encode_integer
    for index, (band, out) in enumerate(zip(values, encoded, strict=True)):  # fits the CPU cache
        if invalid is not None:
            np.copyto(band, 0, where=invalid[index])  # NaN cannot be cast to an integer
        encode_band(band, out, nodata)
        if invalid is not None:
            np.copyto(out, dtype.type(nodata), where=invalid[index])
    return encoded


def _encode_integer(values: NDArray[Any], out: NDArray[Any], nodata: float | None) -> None:
    low, high = int(np.iinfo(out.dtype).min), int(np.iinfo(out.dtype).max)
    low, high = low + (nodata == low), high - (nodata == high)
    if values.dtype != out.dtype:
        values.clip(_to_float32_limit(low), _to_float32_limit(high), out=values)
        np.rint(values, out=out, casting="unsafe")
    elif nodata is not None:
        out.clip(out.dtype.type(low), out.dtype.type(high), out=out)
    if nodata is not None and low < nodata < high:
        collides = out == int(nodata)
        out[collides] = int(nodata) + np.where(values[collides] < nodata, -1, 1)


def _to_float32_limit(limit: int) -> np.float32:
    """Round `limit` towards zero, since the nearest float32 can overflow a wide integer type."""
    nearest = np.float32(limit)
    return np.nextafter(nearest, np.float32(0)) if abs(int(nearest)) > abs(limit) else nearest


def _encode_float(values: NDArray[np.float32], out: NDArray[Any], nodata: float | None) -> None:
    out[...] = values
    if nodata is not None and abs(nodata) < 1e38:
        margin = max(abs(nodata) * 2e-6, 1e-12)  # GDAL and QGIS compare nodata with a tolerance
        collides = (out > nodata - margin) & (out < nodata + margin)
        out[collides] = np.where(out[collides] < nodata, nodata - margin, nodata + margin)
