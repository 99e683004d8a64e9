"""The brightness detail of a picture, which is tuned for the eye and not for accuracy.

Foliage really has less contrast in the visible bands than in the PAN, and the MS's noise really is
part of its values. A picture looks sharper and cleaner with exactly the PAN's fine detail.
"""

from torch import Tensor

from ..image.box import Box
from ..model.basis import mix_bands
from ..sensor.filters import apply_highpass
from ..sensor.geometry import DEFAULT_BLUR
from ..sensor.resampler import crop_resampler
from .methods import Tile


def match_pan_detail(
    fused: Tensor, box: Box, tile: Tile, ms_weight: Tensor, bands: list[int]
) -> None:
    """Give the brightness of `bands` the PAN's detail beyond the MS's resolution, in place.

    `fused` covers `box` of the tile's context. `ms_weight` excludes the interpolated pixels.
    """
    basis, resampler = tile.inputs.basis, crop_resampler(tile.inputs.resampler, box)
    gains, scales = basis.injection_gain[:, bands], basis.ms_scale[:, bands]
    correlations, values = gains / scales, fused[:, bands]
    # The least-squares PAN, given the bands. The floor covers bands that are not sharpened.
    weights = correlations / scales / correlations.square().sum(1, True).clamp_min(0.1)
    difference = tile.inputs.pan[..., *box.slices] - mix_bands(weights.flatten(1)[:, None], values)
    detail = apply_highpass(difference, DEFAULT_BLUR * max(resampler.ratio))
    detail *= 1 - resampler.upsample_gaussian(ms_weight.amax(1, True), 1)
    fused[:, bands] = values.addcmul_(gains, detail)
