"""Synthetic scenes and rasters with a known reference, generated without the engine's code."""

import warnings
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import rasterio
from rasterio.rpc import RPC
from scipy import ndimage

UTM_CRS = "EPSG:32633"
MARGIN = 32  # PAN pixels simulated outside the scene, so that a shifted MS has data at its edges
MAX_RELATIVE_RMSE = 0.1  # plain upsampling, or a shift error of one or two pixels, exceeds this


class Scene(NamedTuple):
    pan: np.ndarray  # (1, rows, columns)
    ms: np.ndarray
    reference: np.ndarray  # the true bands on the PAN grid
    ratio: float


def make_reference_image(rows, columns, bands=4, seed=0):
    """Return overlapping textured rectangles of 12 materials, with values of about 150 to 1500."""
    random = np.random.default_rng(seed)
    log_spectra = np.cumsum(random.normal(0, 0.5 / bands**0.5, (12, bands)), axis=1)
    materials = np.exp(log_spectra - log_spectra.mean(1, keepdims=True))
    spectra, labels = [np.full(bands, 400.0)], np.zeros((rows, columns), np.int32)
    for label in range(1, rows * columns // 90 + 1):
        top, left = int(random.integers(-8, rows)), int(random.integers(-8, columns))
        bottom, right = (start + 2 + int(random.exponential(8)) for start in (top, left))
        spectra.append(materials[random.integers(12)] * random.uniform(100, 800))
        labels[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)] = label
    image = np.transpose(spectra).take(labels, axis=1)
    image *= 1 + 0.25 * ndimage.gaussian_filter(random.normal(size=(rows, columns)), 1)
    return 100 + ndimage.gaussian_filter(image, (0, 0.5, 0.5))


@lru_cache(8)
def _make_blurred_pair(sigma, *arguments):
    """Return a reference image and its blurred copy, which many scenes share."""
    image = make_reference_image(*arguments)
    return image, ndimage.gaussian_filter(image, (0, sigma, sigma))


def make_scene(
    size=256, bands=4, ratio=4, shift=(0, 0), gain=0.3, seed=0, band_shifts=None, field=None
):
    """Simulate a PAN/MS pair whose MS has the MTF `gain` at its Nyquist frequency.

    The correction that registers a band is `shift` (dx, dy), plus its entry in `band_shifts`,
    plus `field(x, y)`, all in PAN pixels.
    """
    rows, columns = np.broadcast_to(size, 2)
    sigma = ratio * np.sqrt(-2 * np.log(gain)) / np.pi
    padded, blurred = _make_blurred_pair(
        sigma, rows + 2 * MARGIN, columns + 2 * MARGIN, bands, seed
    )
    y, x = np.meshgrid(
        *((np.arange(int(length / ratio)) + 0.5) * ratio - 0.5 for length in (rows, columns)),
        indexing="ij",
    )
    local_x, local_y = field(x, y) if field else (0, 0)
    ms = [
        ndimage.map_coordinates(
            band,
            [y + MARGIN + shift[1] + dy + local_y, x + MARGIN + shift[0] + dx + local_x],
            mode="reflect",
        )
        for band, (dx, dy) in zip(blurred, band_shifts or [(0, 0)] * bands, strict=True)
    ]
    reference = padded[:, MARGIN:-MARGIN, MARGIN:-MARGIN].copy()
    return Scene(reference.mean(0, keepdims=True), np.stack(ms), reference, ratio)


ALIGNED_SCENE = make_scene()


def simulate_ms(image, shift):
    """Degrade one band at ratio 4, such that `shift` registers the result."""
    blurred = ndimage.gaussian_filter(image, 1.98)
    shifted = ndimage.shift(blurred, np.subtract(0.5, shift[::-1]), order=1, mode="reflect")
    return shifted[2::4, 2::4]


def make_noise(bands, rows, columns=None, dtype="uint16", seed=0):
    shape = bands, rows, columns or rows
    return np.random.default_rng(seed).integers(50, 120, shape).astype(dtype)


def make_transform(pixel, left=0, top=0, pixel_y=None):
    """Return a north-up geotransform; every argument is in PAN pixels of 1 m."""
    return rasterio.Affine(pixel, 0, 500_000 + left, 0, -(pixel_y or pixel), 5_000_000 - top)


def make_rpcs(size, shear=0.0):
    """Return RPCs for a square image of `size` pixels, with a fixed footprint and some parallax."""

    def pad_terms(*terms):
        return [*terms, *[0.0] * (20 - len(terms))]

    return RPC(
        height_off=300, height_scale=500, lat_off=45, lat_scale=0.001, long_off=15,
        long_scale=0.001, line_off=size / 2 - 0.5, line_scale=size / 2, samp_off=size / 2 - 0.5,
        samp_scale=size / 2, line_num_coeff=pad_terms(0, 0, -1, 0.1), line_den_coeff=pad_terms(1),
        samp_num_coeff=pad_terms(0, 1, shear), samp_den_coeff=pad_terms(1),
    )  # fmt: skip


def make_pixel_centers(rows, columns):
    return np.meshgrid(np.arange(columns) + 0.5, np.arange(rows) + 0.5)


def evaluate_surface(x, y):
    """Return the values of a smooth analytic scene at positions in PAN pixels."""
    return 1000 + 300 * np.sin(x / 9 + y / 23) + 200 * np.cos(y / 7)


def open_without_warnings(path, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return rasterio.open(path, *args, **kwargs)


def write_raster(path, values, transform=None, **profile):
    """Write `values` in their own dtype and return `path`."""
    count, height, width = values.shape
    profile = {"driver": "GTiff", "crs": UTM_CRS if transform else None} | profile
    layout = {"count": count, "height": height, "width": width, "dtype": values.dtype}
    with open_without_warnings(path, "w", transform=transform, **layout, **profile) as dataset:
        dataset.write(values)
    return path


def write_scene_raster(path, image, transform, dtype="uint16", **profile):
    """Write a float image as `dtype`, rounded and clipped if that is an integer type."""
    if np.issubdtype(dtype, np.integer):
        image = image.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return write_raster(path, image.astype(dtype), transform, **profile)


def write_scene_pair(directory, scene, **profile):
    """Write pan.tif and ms.tif and return their paths. The geotransforms omit the scene's shift."""
    directory.mkdir(parents=True, exist_ok=True)
    pan = write_scene_raster(directory / "pan.tif", scene.pan, make_transform(1), **profile)
    ms = write_scene_raster(directory / "ms.tif", scene.ms, make_transform(scene.ratio), **profile)
    return pan, ms


def write_noise_pair(directory, ms=None, size=64, **ms_profile):
    """Write a pair at ratio 4 and return the arguments for `open_pair`."""
    ms = make_noise(4, size // 4) if ms is None else ms
    pan_values = make_noise(1, 4 * ms.shape[1], 4 * ms.shape[2])
    pan = write_raster(directory / "pan.tif", pan_values, make_transform(1))
    return pan, [write_raster(directory / "ms.tif", ms, make_transform(4), **ms_profile)]


def read_raster(path):
    """Return the bands as floats, with NaN at masked pixels."""
    with rasterio.open(path) as dataset:
        return dataset.read(masked=True).astype(float).filled(np.nan)


def get_valid_mask(block):
    return np.ones(block.values.shape[1:], bool) if block.valid is None else block.valid


def read_in_tiles(image, tile_size):
    """Return the values and the valid mask of an engine image, read in reverse tile order."""
    values, valid = np.zeros((image.band_count, *image.box.shape)), np.zeros(image.box.shape, bool)
    for box in reversed(list(image.box.iterate_tiles(tile_size))):
        block = image.read(box)
        values[:, *box.slices], valid[box.slices] = block.values, get_valid_mask(block)
    return values, valid


def compute_relative_rmse(fused, reference, border=8):
    """Return the RMSE of the valid pixels inside `border`, in units of each band's mean."""
    relative = (fused - reference) / np.abs(reference).mean((1, 2), keepdims=True)
    return float(np.sqrt(np.nanmean(relative[:, border:-border, border:-border] ** 2)))


def compute_surface_error(pair, margin=5):
    """Return the largest difference of the MS from `evaluate_surface` under `pair.placement`."""
    values, valid = pair.ms.read(pair.ms.box)
    x, y = make_pixel_centers(*pair.ms.box.shape)
    placement = pair.placement
    x, y = placement.left + placement.ratio_x * x, placement.top + placement.ratio_y * y
    height, width = pair.pan.box.shape
    interior = (np.minimum(x, width - x) > margin * placement.ratio_x) & (
        np.minimum(y, height - y) > margin * placement.ratio_y
    )
    assert interior.sum() > 50
    assert valid is None or valid[interior].all()
    return np.abs(values[0] - evaluate_surface(x, y))[interior].max()
