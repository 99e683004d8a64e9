"""Synthetic scenes of any size for timing, generated from the sample's four bands."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from rasterio.rpc import RPC
from scipy import ndimage

Array = NDArray[Any]

SAMPLE_PATH = Path(__file__).resolve().parents[1] / "resources/sample/ms.tif"
SHIFT_PAN_PIXELS = 1.5
CRS, LEFT, TOP = "EPSG:32633", 5e5, 5e6  # PAN pixels are 1 m wide
RPC_PIXEL_METERS, METERS_PER_DEGREE = 0.5, 111_200
LONGITUDE, LATITUDE = 15.0, 45.0  # of the scene with RPCs, which is in the zone of `CRS`
ROTATION_DEGREES, OFF_NADIR_DEGREES = 2.0, 20.0


def _read_periodic_sample() -> Array:
    """Return the sample mirrored into a seamless tile whose size is a multiple of 12."""
    with rasterio.open(SAMPLE_PATH) as dataset:
        bands = dataset.read(out_dtype="float32")
    size = min(bands.shape[1:]) // 6 * 6
    return np.pad(bands[:, :size, :size], [(0, 0), (0, size), (0, size)], "symmetric")


def _interpolate_bands(bands: Array, band_count: int) -> Array:
    """Resample `bands` linearly along the spectral axis."""
    positions = np.linspace(0, len(bands) - 1, band_count)
    weights = np.maximum(1 - abs(positions[:, None] - np.arange(len(bands))), 0)
    return np.tensordot(weights, bands, 1)


def _write_image(path: Path, bands: Array, pan_size: int, ratio: int = 1, **options: Any) -> Path:
    """Blur, shift and decimate `bands` by `ratio`, and tile them over `pan_size` PAN pixels."""
    if ratio > 1:
        bands = ndimage.gaussian_filter(bands, (0, ratio / 2, ratio / 2), mode="wrap")
        center = (ratio - 1) / 2
        shift = 0, -center, -center - SHIFT_PAN_PIXELS
        bands = ndimage.shift(bands, shift, order=1, mode="grid-wrap")
    size, tile = pan_size // ratio, bands[:, ::ratio, ::ratio].astype("uint16")
    padding = 0, max(size - tile.shape[1], 0)
    values = np.pad(tile, [(0, 0), padding, padding], "wrap")[:, :size, :size]
    profile = {"width": size, "height": size, "count": len(values), "dtype": "uint16"}
    profile |= {"crs": CRS, "transform": rasterio.Affine(ratio, 0, LEFT, 0, -ratio, TOP)}
    with rasterio.open(path, "w", tiled=True, **profile, **options) as dataset:
        dataset.write(values)
    return path


def write_pair(directory: Path, size: int, band_count: int = 4, **options: Any) -> list[Path]:
    """Write a PAN and an MS GeoTIFF at ratio 4, with GDAL creation `options`."""
    bands = _read_periodic_sample()
    pan, ms = bands.mean(0, keepdims=True), _interpolate_bands(bands, band_count)
    return [
        _write_image(directory / "pan.tif", pan, size, **options),
        _write_image(directory / "ms.tif", ms, size, 4, **options),
    ]


def write_item(directory: Path) -> Path:
    """Write a STAC item that calibrates the four-band pair in `directory` to reflectance."""
    ms = {"href": "ms.tif", "roles": ["reflectance"], "raster:bands": 4 * [{"scale": 1e-4}]}
    item = {"stac_version": "1.0.0", "id": "L2A", "assets": {"pan": {"href": "pan.tif"}, "ms": ms}}
    (path := directory / "item.json").write_text(json.dumps(item))
    return path


def get_central_extent(size: int, extent_size: int) -> tuple[float, float, float, float]:
    start, stop = (size - extent_size) / 2, (size + extent_size) / 2
    return LEFT + start, TOP - stop, LEFT + stop, TOP - start


def write_cutline(directory: Path, size: int) -> Path:
    """Write a triangle that covers half of the scene."""
    ring = [[LEFT, TOP], [LEFT + size, TOP], [LEFT, TOP - size], [LEFT, TOP]]
    crs = {"type": "name", "properties": {"name": CRS}}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    features = [{"type": "Feature", "properties": {}, "geometry": geometry}]
    path = directory / "cutline.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return path


def write_jpeg2000_pair(directory: Path, size: int) -> list[Path]:
    """Write a pair as lossless JPEG 2000."""
    paths = {path: path.with_suffix(".jp2") for path in write_pair(directory, size)}
    for tiff_path, jp2_path in paths.items():
        rasterio.shutil.copy(tiff_path, jp2_path, "JP2OpenJPEG", REVERSIBLE="YES", QUALITY=100)
    return list(paths.values())


def write_zipped_pair(directory: Path, size: int) -> list[Path]:
    zip_path = directory / "product.zip"
    with zipfile.ZipFile(zip_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in write_pair(directory, size):
            archive.write(path, path.name)
    return [zip_path]


def warp_file(path: Path, output_path: Path) -> Path:
    """Apply a sinusoidal shift field whose amplitude is 0.75 of the file's pixels."""
    with rasterio.open(path) as dataset:
        profile, (y, x) = dataset.profile, np.indices(dataset.shape, "float32")
        points = [y + 0.75 * np.sin(x / 90), x + 0.75 * np.cos(y / 70)]
        bands = [ndimage.map_coordinates(band, points, mode="nearest") for band in dataset.read()]
    with rasterio.open(output_path, "w", **profile) as dataset:
        dataset.write(np.stack(bands))
    return output_path


def write_warped_pair(directory: Path, size: int, band_count: int = 4) -> list[Path]:
    """Write a pair with a sinusoidal shift field whose amplitude is 3 PAN pixels."""
    pan_path, ms_path = write_pair(directory, size, band_count)
    return [pan_path, warp_file(ms_path, ms_path)]


def write_multiresolution_scene(directory: Path, size: int) -> list[Path]:
    """Write four guide bands, six bands at ratio 2 and two at ratio 6, as Sentinel-2 has."""
    bands, size = _read_periodic_sample(), size // 6 * 6
    return [
        _write_image(directory / f"{ratio}0m.tif", _interpolate_bands(bands, count), size, ratio)
        for count, ratio in ((4, 1), (6, 2), (2, 6))
    ]


def _create_rpcs(size: int, ratio: int, rotation_degrees: float) -> RPC:
    """Return the RPCs of an oblique view of `size` PAN pixels, in pixels of `ratio` of them."""
    radius, height_scale = size * RPC_PIXEL_METERS / 2, 500
    cos, sin = np.cos(np.radians(rotation_degrees)), np.sin(np.radians(rotation_degrees))
    parallax = height_scale * np.tan(np.radians(OFF_NADIR_DEGREES)) / radius
    half, degrees, zeros = size / ratio / 2, radius / METERS_PER_DEGREE, [0.0] * 16
    return RPC(
        height_off=600, height_scale=height_scale, lat_off=LATITUDE, lat_scale=degrees,
        long_off=LONGITUDE, long_scale=degrees / np.cos(np.radians(LATITUDE)),
        line_off=half - 0.5, line_scale=half, samp_off=half - 0.5, samp_scale=half,
        line_num_coeff=[0, sin, -cos, 0.8 * parallax, *zeros], line_den_coeff=[1, 0, 0, 0, *zeros],
        samp_num_coeff=[0, cos, sin, 0.6 * parallax, *zeros], samp_den_coeff=[1, 0, 0, 0, *zeros],
    )  # fmt: skip


def write_rpc_scene(
    directory: Path, size: int, rotation_degrees: float = ROTATION_DEGREES
) -> list[Path]:
    """Write a PAN and an MS with RPCs, and a 30 m DEM of hills with 300 m of relief."""
    paths = write_pair(directory, size)
    for path, ratio in zip(paths, (1, 4), strict=True):
        with rasterio.open(path, "r+") as dataset:
            dataset.crs, dataset.transform = rasterio.CRS(), rasterio.Affine.identity()
            dataset.rpcs = _create_rpcs(size, ratio, rotation_degrees)
    count = int(size * RPC_PIXEL_METERS / 30) * 3 + 100
    y, x = np.indices((count, count))
    heights = 600 + 120 * np.sin(x / 15) * np.cos(y / 19) + 30 * np.sin(x / 4 + y / 5)
    step, profile = 1 / 3600, {"width": count, "height": count, "count": 1, "dtype": "float32"}
    west, north = LONGITUDE - step * count / 2, LATITUDE + step * count / 2
    profile |= {"crs": "EPSG:4326", "transform": rasterio.Affine(step, 0, west, 0, -step, north)}
    with rasterio.open(directory / "dem.tif", "w", tiled=True, **profile) as dataset:
        dataset.write(heights, 1)
    return [*paths, directory / "dem.tif"]


SCENE_WRITERS: dict[str, Callable[[Path, int], list[Path]]] = {
    "Deflate inputs": partial(write_pair, compress="deflate", predictor=2),
    "JPEG 2000 inputs": write_jpeg2000_pair,
    "A zip archive": write_zipped_pair,
    "A local field": write_warped_pair,
    "Like Sentinel-2": write_multiresolution_scene,
    "100 bands, half the size": lambda directory, size: write_pair(directory, size // 2, 100),
}
