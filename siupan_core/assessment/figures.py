"""The images in the reports: crops, error maps and the shift map."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..image.bands import BandLabel, select_display_bands
from ..image.box import Box
from ..image.pair import Pair
from ..image.stretch import apply_stretch, compute_display, sample_pixels
from ..image.tiling import DEFAULT_TILE_SIZE
from ..registration.register import sample_shift_vectors
from ..results import Display
from ..runtime.progress import Progress
from ..sensor.geometry import SensorGeometry
from ..sensor.nearest import read_nearest
from .images import OffsetImage, PixelArray, read_nan_array, to_nan_array

NODATA_GRAY = 225
CROP_ZOOM = 2  # applied here with nearest neighbor, because a browser would interpolate
# The luminance increases with the error, so that the ramp is also legible in grayscale.
ERROR_RAMP = np.array([(0, 0, 20), (90, 20, 110), (200, 60, 70), (250, 150, 20), (255, 255, 190)])
MAP_SIZE, ARROW_SPACING = 640, 40  # pixels
ARROW_COLOR = "#ffd400"


def _to_rgb_image(levels: NDArray[np.uint8], pixels: PixelArray) -> Image.Image:
    """Convert one or three bands of `levels`, with `NODATA_GRAY` where `pixels` is NaN."""
    rgb = np.where(np.isnan(pixels[0]), NODATA_GRAY, levels).repeat(3 // len(levels), 0)
    return Image.fromarray(rgb.astype(np.uint8).transpose(1, 2, 0))


def _render_image(pixels: PixelArray, display: Display | None = None) -> Image.Image:
    """Apply the bands and stretch of `display`, by default one computed from `pixels`."""
    display = display or compute_display(pixels[:, ~np.isnan(pixels[0])])
    return _to_rgb_image(apply_stretch(pixels[[b - 1 for b in display.bands]], display), pixels)


def render_error_map(error: PixelArray, max_error: float) -> Image.Image:
    stops = np.linspace(0, max_error, len(ERROR_RAMP))
    levels = np.stack([np.interp(np.nan_to_num(error[0]), stops, ramp) for ramp in ERROR_RAMP.T])
    return _to_rgb_image(levels.astype(np.uint8), error)


class CropRenderer:
    """Renders the MS and the images that contain its `bands`, all with one band combination."""

    def __init__(self, pair: Pair, bands: Sequence[int], labels: Sequence[BandLabel]) -> None:
        self._pair, self._bands = pair, list(bands)
        self._labels = [labels[band] for band in bands]
        display_bands = select_display_bands(sample_pixels(pair.ms), labels, bands)
        self._display_indices = [self._bands.index(band) for band in display_bands]
        self.display_bands = [pair.get_band_number(band) for band in display_bands]

    def _compute_display(self, ms: PixelArray) -> Display:
        return compute_display(ms[:, ~np.isnan(ms[0])], self._labels, self._display_indices)

    def render_ms(self, ms: PixelArray) -> Image.Image:
        """Render an image that has every MS band, with its own stretch."""
        return _render_image(ms[self._bands], self._compute_display(ms[self._bands]))

    def render_crop(
        self, box: Box, images: Sequence[tuple[str, OffsetImage]]
    ) -> list[tuple[str, Image.Image]]:
        """Return captioned crops of the PAN, and of the input MS and `images` in one stretch."""
        y, x = np.arange(box.top + 0.5, box.bottom), np.arange(box.left + 0.5, box.right)
        values, valid = read_nearest(self._pair.ms, self._pair.placement, y, x, mask_outside=True)
        ms = np.where(True if valid is None else valid, values[self._bands], np.float32("nan"))
        display = self._compute_display(ms)
        crops = [("PAN", _render_image(read_nan_array(self._pair.pan, box)))]
        crops.append(("Input MS", _render_image(ms, display)))
        crops += [(name, _render_image(to_nan_array(*i.read(box)), display)) for name, i in images]
        size = CROP_ZOOM * box.shape[1], CROP_ZOOM * box.shape[0]
        return [(name, crop.resize(size, Image.Resampling.NEAREST)) for name, crop in crops]


def _render_overview(pair: Pair, progress: Progress) -> Image.Image:
    """Return the PAN with `MAP_SIZE` pixels on its longer axis."""
    box, length = pair.pan.box, max(pair.pan.box.shape)
    stride = max(length // (2 * MAP_SIZE), 1)
    pixels = np.empty((1, *(math.ceil(size / stride) for size in box.shape)), np.float32)
    for tile in box.iterate_tiles(stride * math.ceil(DEFAULT_TILE_SIZE / stride)):
        slices = Box(*(math.ceil(edge / stride) for edge in tile)).slices
        pixels[:, *slices] = read_nan_array(pair.pan, tile)[:, ::stride, ::stride]
        progress(tile.top / box.bottom, "Writing the report")
    rows, columns = (math.ceil(size * MAP_SIZE / length) for size in box.shape)
    return _render_image(pixels).resize((columns, rows))


def render_shift_map(
    pair: Pair, geometry: SensorGeometry, progress: Progress
) -> tuple[Image.Image, float, float]:
    """Return shift arrows over the dimmed PAN, and the minimum and maximum shift in PAN pixels."""
    overview = _render_overview(pair, progress).point(lambda level: 50 + level // 2)
    canvas = overview.resize((2 * overview.width, 2 * overview.height))  # for antialiasing
    centers, shifts = (xy[:, 0] + 1j * xy[:, 1] for xy in sample_shift_vectors(pair, geometry))
    lengths, draw, spacing = np.abs(shifts), ImageDraw.Draw(canvas), 2 * ARROW_SPACING
    drawn: list[complex] = []
    for center, shift in zip(centers * canvas.width / pair.pan.box.right, shifts, strict=True):
        if any(max(abs(d.real), abs(d.imag)) < spacing for d in center - np.array(drawn)):
            continue
        drawn.append(center)
        # Subpixel shifts are not magnified to full length, so that noise does not resemble a shift.
        vector = 0.8 * spacing * shift / max(lengths.max(), 1)
        tip, barb = center + vector / 2, vector * 0.35
        path = [center - vector / 2, tip, tip - barb * (1 + 0.55j), tip, tip - barb * (1 - 0.55j)]
        for color, width in (("black", 9), (ARROW_COLOR, 4)):
            draw.line([(point.real, point.imag) for point in path], color, width)
    return canvas.reduce(2), float(lengths.min()), float(lengths.max())
