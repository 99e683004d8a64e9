"""Reading and registration of the real training imagery.

Each scene directory contains either pan.tif and ms.tif, or multiband images named hrms*.tif.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from siupan_core.image.tensors import read_padded
from siupan_core.model.tem import TEM
from siupan_core.raster.inputs import open_pair
from siupan_core.raster.stack import open_image
from siupan_core.training.datasets import NativePair, SourceImage, extract_training_windows

from .archive import Scene

MAX_BAND_COUNT = 8
NATIVE_SIZE_MS_PIXELS = 104  # native pairs are cropped to this, to limit the archive's size
UPSAMPLED_MS_PREFIX = "spacenet6"  # its MS is resampled to a finer grid than the sensor's
OVERSAMPLED_PREFIXES = "naip", UPSAMPLED_MS_PREFIX


def _read_source_image(path: Path) -> SourceImage:
    with open_image([path]) as image:
        bands, valid = read_padded(image, image.box)
    valid = torch.ones(bands.shape[2:], dtype=torch.bool) if valid is None else valid[0, 0]
    return SourceImage(bands[0, :MAX_BAND_COUNT], valid)


def _crop_native_pair(native: NativePair) -> NativePair:
    size = NATIVE_SIZE_MS_PIXELS
    pan_size = int(size * max(native.ratio)) + 2 * int(native.corner.max() + 1)
    pan, ms = native.pan[:, :pan_size, :pan_size], native.ms[:, :size, :size]
    return replace(native, pan=pan, ms=ms, valid=native.valid[:size, :size])


def read_scenes(collections: Sequence[Path], tem: TEM) -> Iterator[Scene]:
    """Yield every image of every scene. A collection named *-crisp is not oversampled."""
    for directory in sorted(d for parent in collections for d in parent.iterdir() if d.is_dir()):
        name, image_paths = directory.name, sorted(directory.glob("hrms*.tif"))
        if name.startswith(UPSAMPLED_MS_PREFIX):
            image_paths = [directory / "ms.tif"]
        elif (directory / "pan.tif").exists():
            with open_pair(directory / "pan.tif", [directory / "ms.tif"]) as pair:
                kind = "pairs" if pair.placement.ratio > 3 else "coarse"
                for source, native in extract_training_windows(pair, tem):
                    yield Scene(name, kind, source, _crop_native_pair(native))
        kind = "aerial" if name.startswith(OVERSAMPLED_PREFIXES) else "coarse"
        if directory.parent.name.endswith("-crisp"):
            kind = "crisp"
        for path in image_paths:
            yield Scene(name, kind, _read_source_image(path))
