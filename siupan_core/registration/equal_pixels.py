"""Registration of a pair whose two images have about the same pixel size."""

import math
from dataclasses import replace

from ..image.box import Box
from ..image.masks import create_masked_block
from ..image.pair import Block, Pair
from ..image.tensors import read_padded
from ..image.wrappers import ImageWrapper
from ..options import PairOptions
from ..runtime.progress import Progress
from ..sensor.filters import compute_masked_mean
from ..sensor.kernels import GAUSSIAN_RADIUS_SIGMAS
from .global_shift import Registration
from .refinement import BLUR_LIMITS
from .register import register_scene

# The PAN is sampled through the MS's relative blur, and a Gaussian narrower than 0.6 pixels biases
# the position. With this much added, even an MS that is sharper than the PAN is blurrier than that.
ADDED_BLUR = 0.8


class _BlurredImage(ImageWrapper):
    def read(self, box: Box) -> Block:
        context = box.add_margin(math.ceil(GAUSSIAN_RADIUS_SIGMAS * ADDED_BLUR) + 1)
        values, valid = read_padded(self.source, context)
        slices = box.relative_to(context).slices
        blurred = compute_masked_mean(values, ADDED_BLUR, valid)[0, :, *slices].numpy()
        return create_masked_block(blurred, None if valid is None else valid[0, 0][slices].numpy())


def register_equal_pixels(pair: Pair, options: PairOptions, progress: Progress) -> Registration:
    """Like `register_scene`, for a pixel size ratio of about 1."""
    registration = register_scene(replace(pair, ms=_BlurredImage(pair.ms)), options, progress)
    geometry = registration.geometry
    x, y = (max(sigma**2 - ADDED_BLUR**2, BLUR_LIMITS[0] ** 2) ** 0.5 for sigma in geometry.blur)
    return replace(registration, geometry=replace(geometry, blur=(x, y)))
