"""The brightness detail of pictures."""

import json

import numpy as np
import pytest
import rasterio
from scenes import make_scene, read_raster, write_scene_pair
from scipy import ndimage

from siupan_core import FuseOptions, OutputOptions, fuse


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    scene = make_scene(256, shift=(0, 0))
    noise = np.random.default_rng(0).normal(0, 0.3 * np.diff(scene.ms).std(), scene.ms.shape[1:])
    return write_scene_pair(tmp_path_factory.mktemp("pair"), scene._replace(ms=scene.ms + noise))


def fuse_bands(pair, path, picture=None, **options):
    fuse(*pair, path, FuseOptions(bands="3,2,1", **options), OutputOptions(picture=picture))
    return read_raster(path)


def test_fuse_gives_picture_the_fine_detail_of_pan(pair, tmp_path):
    values = fuse_bands(pair, tmp_path / "values.tif")
    levels = fuse_bands(pair, tmp_path / "picture.tif", "natural") / 255
    with rasterio.open(tmp_path / "picture.tif") as dataset:
        stretch = json.loads(dataset.tags()["SIUPAN_STRETCH"])
    ranges = np.subtract(stretch["white"], stretch["black"])[:, None, None]
    is_linear = ndimage.binary_erosion(((levels > 0) & (levels < 0.8)).all(0))
    pan_detail = ndimage.laplace(read_raster(pair[0])[0])[is_linear]

    def measure_unexplained_variance(bands):
        return 1 - np.corrcoef(ndimage.laplace(bands.sum(0))[is_linear], pan_detail)[0, 1] ** 2

    picture = levels ** stretch["gamma"] * ranges
    assert measure_unexplained_variance(picture) < 0.3 * measure_unexplained_variance(values)


def test_fuse_picture_does_not_depend_on_tile_size(pair, tmp_path):
    whole, tiled = (
        fuse_bands(pair, tmp_path / f"{size}.tif", "natural", tile_size=size) for size in (256, 128)
    )
    assert np.abs(whole - tiled).max() <= 1
