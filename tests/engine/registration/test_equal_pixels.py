"""`estimate_shift` on two images that have the same pixel size."""

import numpy as np
import pytest
from scenes import make_reference_image, make_transform, read_raster, write_scene_raster
from scipy import ndimage

from siupan_core import estimate_shift


@pytest.mark.parametrize("shift", [(-1.5, 0.75), (0.25, 3.3)])
def test_estimate_shift_aligns_images_with_equal_pixel_size(shift, tmp_path):
    first = make_reference_image(128, 128)
    second = ndimage.shift(first, (0, -shift[1], -shift[0]), order=5, mode="nearest")
    paths = [
        write_scene_raster(tmp_path / f"{name}.tif", image, make_transform(3))
        for name, image in (("first", first), ("second", second))
    ]
    result = estimate_shift(*paths, aligned=tmp_path / "aligned.tif")

    assert (result.dx, result.dy) == pytest.approx(shift, abs=0.02)
    assert min(result.mtf_gain) > 0.8
    difference = (read_raster(tmp_path / "aligned.tif") - first)[:, 12:-12, 12:-12]
    assert np.sqrt(np.mean(difference**2)) < 0.08 * first.std()  # interpolation alone gives 0.06
