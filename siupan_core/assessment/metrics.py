"""Quality metrics per block or per window. Images are (1, bands, rows, columns)."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Q_BLOCK_SIZE = 32  # PAN pixels
MIN_VALID_FRACTION = 0.25  # of a block's pixels, exclusive
SCC_WINDOW_SIZE = 8
# Added to variances and covariances, relative to the squared mean, so that two flat blocks score 1
# instead of 0 / 0. It is above the rounding error and below any real texture.
VARIANCE_FLOOR = 1e-10
EPSILON = 1e-60


class BlockMoments(NamedTuple):
    """The band statistics of each block, in float64."""

    pixel_count: Tensor  # (blocks,)
    mean: Tensor  # (blocks, bands)
    covariance: Tensor  # (blocks, bands, bands)

    @property
    def variance(self) -> Tensor:
        return self.covariance.diagonal(dim1=1, dim2=2)

    def select_bands(self, start: int, stop: int | None = None) -> "BlockMoments":
        bands = slice(start, stop)
        return BlockMoments(self.pixel_count, self.mean[:, bands], self.covariance[:, bands, bands])


def _split_blocks(images: Sequence[Tensor], size: int) -> Tensor:
    """Return a copy of the bands of all `images`, as (blocks, bands, pixels)."""
    blocks = [x[0].unfold(1, size, size).unfold(2, size, size).movedim(0, 2) for x in images]
    return torch.cat(blocks, 2).flatten(3).flatten(0, 1)


def compute_block_moments(
    images: Sequence[Tensor], valid: Tensor | None, size: int = Q_BLOCK_SIZE
) -> BlockMoments:
    """Return the moments of the blocks with enough `valid` pixels; `size` must divide the shape."""
    values = _split_blocks(images, size)
    if valid is None:
        count = values.new_full((len(values), 1, 1), size**2)
        mean = values.mean(2, keepdim=True)
        values -= mean
    else:
        weight = _split_blocks([valid], size).to(values.dtype)
        count = weight.sum(2, keepdim=True)
        mean = values.mul_(weight).sum(2, keepdim=True) / count
        values.sub_(mean).mul_(weight)
    moments = count.flatten(), mean[..., 0], values @ values.mT / (count - 1)
    is_scored = count.flatten() > MIN_VALID_FRACTION * size**2
    return BlockMoments(*(moment[is_scored].double() for moment in moments))


def compute_q_matrix(moments: BlockMoments) -> Tensor:
    """Return Wang and Bovik's Q index for every pair of bands, as (blocks, bands, bands)."""
    mean, variance = moments.mean[:, None], moments.variance[:, None]
    power = mean.mT**2 + mean**2 + EPSILON
    floor = VARIANCE_FLOOR * power
    structure = (2 * moments.covariance + floor) / (variance.mT + variance + floor)
    return structure * (2 * mean.mT * mean + EPSILON) / power


@lru_cache
def _get_conjugate_signs(size: int) -> Tensor:
    """Return the signs s of the Cayley-Dickson units, e_i conj(e_j) = s[i, j] e_(i xor j)."""
    conjugation = torch.tensor([1.0] + [-1.0] * (size - 1), dtype=torch.float64)
    signs = torch.ones(1, 1, dtype=torch.float64)
    while len(signs) < size:  # (a, b)(c, d) = (ac - conj(d) b, da + b conj(c))
        lower = torch.cat([signs, -signs.T], 1) * conjugation[: len(signs)].repeat(2)
        signs = torch.cat([torch.cat([signs, signs.T], 1), lower])
    return signs * conjugation


def compute_q2n(moments: BlockMoments) -> Tensor:
    """Return Q2n per block: the Q index with pixels as hypercomplex numbers.

    The first half of the bands is the reference. Both images are standardized so that it has mean
    and variance 1, and padded with constant bands to a power of two. The hypercomplex product is
    bilinear, so its mean follows from the band covariances.
    """
    count = moments.mean.shape[1] // 2
    size, indices = 1 << (count - 1).bit_length(), torch.arange(count)
    reference, fused = moments.select_bands(0, count), moments.select_bands(count)
    floor = VARIANCE_FLOOR * reference.mean**2 + EPSILON
    scale = (reference.variance + floor).sqrt()

    cross = moments.covariance[:, :count, count:] + floor.diag_embed()
    cross = cross / (scale[..., None] * scale[:, None]) * _get_conjugate_signs(size)[:count, :count]
    covariance = cross.new_zeros(len(cross), size)
    covariance.index_add_(1, (indices[:, None] ^ indices).flatten(), cross.flatten(1))
    variances = count + ((fused.variance + floor) / scale**2).sum(1)
    power = (((fused.mean - reference.mean) / scale + 1) ** 2).sum(1) + size - count
    q2n: Tensor = 4 * covariance.norm(dim=1) * (size * power).sqrt() / variances / (size + power)
    return q2n


def compute_d_lambda(fused_q: Tensor, ms_q: Tensor) -> Tensor:
    """Return the spectral distortion D_λ from the mean Q matrices of both images."""
    return (fused_q - ms_q).abs().triu(1).sum() / max(len(ms_q) * (len(ms_q) - 1) // 2, 1)


def compute_detail_fraction(fused_slope: Tensor, ms_slope: Tensor, ms_variance: Tensor) -> Tensor:
    """Return the injected fraction of the PAN's detail; 1 is the amount that the MS predicts.

    The slopes regress each band on the PAN, above and below the MS's Nyquist frequency. The result
    is the least-squares factor from `ms_slope` to `fused_slope` for standardized bands, which
    weights each band by its correlation with the PAN.
    """
    weight = torch.where(ms_variance > 0, ms_slope / ms_variance, 0)
    return (weight @ fused_slope) / (weight @ ms_slope)


def _sum_windows(image: Tensor) -> Tensor:
    """Return the sum of every complete window; `SCC_WINDOW_SIZE` must be a power of two."""
    for width in (1 << level for level in range(SCC_WINDOW_SIZE.bit_length() - 1)):
        image = image[..., :-width, :] + image[..., width:, :]
        image = image[..., :-width] + image[..., width:]
    return image


def _apply_laplacian(image: Tensor) -> Tensor:
    row_sums = (image[..., :-2, :] + image[..., 1:-1, :]).add_(image[..., 2:, :])
    box_sums = (row_sums[..., :-2] + row_sums[..., 1:-1]).add_(row_sums[..., 2:])
    return box_sums.sub_(image[..., 1:-1, 1:-1], alpha=9)


def compute_scc_map(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the windowed correlation of the Laplacians, and a mask of the non-flat windows.

    Both are `SCC_WINDOW_SIZE + 1` pixels smaller than the images.
    """
    x, y = _apply_laplacian(x), _apply_laplacian(y)
    sum_x, sum_y = _sum_windows(x), _sum_windows(y)
    xx, yy, xy = (
        _sum_windows(a * b).addcmul_(sum_a, sum_b, value=-1 / SCC_WINDOW_SIZE**2)
        for a, b, sum_a, sum_b in ((x, x, sum_x, sum_x), (y, y, sum_y, sum_y), (x, y, sum_x, sum_y))
    )
    return xy.mul_((xx * yy).rsqrt_()).nan_to_num_(0, 0, 0).clamp_(-1, 1), xx + yy > 0
