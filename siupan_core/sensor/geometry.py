"""The geometry of the MS relative to the PAN: ratio, blur, and global, band and local shifts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ..image.box import Box
from ..image.pair import Placement
from ..image.tensors import upload_tensor
from .filters import shift_bands
from .kernels import POLYNOMIAL_TAPS, mtf_gain_to_sigma
from .nearest import find_nearest_indices
from .resampler import GridResampler
from .shift_field import NODE_SPACING, ShiftField

Vector = tuple[float, float]  # x, y
DEFAULT_BLUR = mtf_gain_to_sigma(0.3)
FILTER_RADIUS_MS_PIXELS = 14  # beyond it, the resampling filters contribute less than one DN
MAX_OFFSET_MS_PIXELS = 64  # of a band shift plus the non-affine part of the field
CUBIC_OVERSHOOT = 0.049
SINC_RADIUS = 5  # gives the passband of the Lagrange interpolator


@dataclass(frozen=True, eq=False)
class SensorGeometry:
    """A scene's geometry. Shifts move the MS onto the PAN, in PAN pixels, x right and y down."""

    placement: Placement
    shift: Vector = (0.0, 0.0)
    blur: Vector = (DEFAULT_BLUR, DEFAULT_BLUR)  # Gaussian sigma relative to the PAN, in MS pixels
    band_shifts: tuple[Vector, ...] | None = None  # added to `shift`
    field: ShiftField | None = None  # added to `shift`

    @property
    def ratio(self) -> Vector:
        return self.placement.ratio_x, self.placement.ratio_y

    @property
    def corner(self) -> Vector:
        """The top left corner of the shifted MS, in PAN pixels."""
        return self.placement.left + self.shift[0], self.placement.top + self.shift[1]

    @property
    def mean_shift(self) -> Vector:
        """The mean shift of the bands. `shift` is already the median over the scene's land."""
        dx, dy = (np.mean(self.band_shifts or [(0, 0)], 0) + self.shift).tolist()
        return dx, dy

    @cached_property
    def max_offset(self) -> float:
        """An upper bound on `band_shifts` plus `field` per axis, in PAN pixels."""
        band_offset = max((abs(x) for shift in self.band_shifts or () for x in shift), default=0)
        return band_offset + (float(self.field.node_shifts.abs().max()) if self.field else 0)

    def to_ms_box(self, pan_box: Box) -> Box:
        """Return the MS pixels whose shifted centers are in `pan_box`, not clipped to the MS."""
        edges = zip(pan_box, self.corner[::-1] * 2, self.ratio[::-1] * 2, strict=True)
        return Box(*(math.ceil((edge - origin) / ratio - 0.5) for edge, origin, ratio in edges))

    def to_pan_box(self, ms_box: Box, margin: int = 0) -> Box:
        """Return a PAN box that covers `ms_box`. Its shape depends only on that of `ms_box`."""
        (left, top), (ratio_x, ratio_y) = self.corner, self.ratio
        top, left = math.floor(top + ratio_y * ms_box.top), math.floor(left + ratio_x * ms_box.left)
        rows, columns = math.ceil(ratio_y * ms_box.shape[0]), math.ceil(ratio_x * ms_box.shape[1])
        return Box(top, left, top + rows + 1, left + columns + 1).add_margin(margin)

    def to_nominal(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Undo `shift` and `field`: return where `placement` puts the content of PAN `points`."""
        if self.field is None:
            return points - self.shift
        pixels = torch.from_numpy((points - self.corner) / self.ratio)
        sources = self.field.invert_points(pixels, torch.tensor(self.ratio).double()).numpy()
        return sources * self.ratio + (self.placement.left, self.placement.top)

    def add_shift(self, shift: Vector) -> "SensorGeometry":
        return replace(self, shift=(self.shift[0] + shift[0], self.shift[1] + shift[1]))

    def crop_to_box(self, pan_box: Box) -> "SensorGeometry":
        """Return the equivalent geometry for `pan_box`, with the field's mean moved into `shift`.

        Only whole cells are moved, so that the MS grids of all boxes coincide.
        """
        if self.field is None:
            return self
        box, ratio = self.to_ms_box(pan_box), torch.tensor(self.ratio, dtype=torch.float64)
        corners = torch.cartesian_prod(*torch.tensor(box).double().view(2, 2).T.flip(0))
        sources = self.field.invert_points(corners, ratio, iterations=0)
        (left, top), (right, bottom) = (end.long().tolist() for end in sources.aminmax(dim=0))
        source_box = Box(top, left, bottom, right).add_margin(MAX_OFFSET_MS_PIXELS)
        field = self.field.crop_to_box(source_box)
        if not (field.shifts.any() or field.affine.any()):
            return replace(self, field=None)
        shift = ((corners - sources).mean(0) / NODE_SPACING).round() * NODE_SPACING * ratio
        dx, dy = shift.tolist()
        return replace(self, field=field.subtract_shift(shift)).add_shift((dx, dy))

    def locate_window(
        self, pan_box: Box, covered_box: Box | None = None
    ) -> tuple[Box, "WindowGeometry"]:
        """Return the MS box that covers `covered_box` (default `pan_box`), and its geometry."""
        local = self.crop_to_box(covered_box or pan_box)
        offset = local.max_offset / min(self.ratio)
        margin = math.ceil(offset + POLYNOMIAL_TAPS / 2) if offset else 0
        ms_box = local.to_ms_box(covered_box or pan_box).add_margin(margin)
        return ms_box, replace(local.get_batch_geometry([pan_box], [ms_box]), margin=margin)

    def get_batch_geometry(
        self, pan_boxes: Sequence[Box], ms_boxes: Sequence[Box]
    ) -> "WindowGeometry":
        """Return the geometry of a batch of windows of equal shape."""
        (left, top), (ratio_x, ratio_y) = self.corner, self.ratio
        corners = [
            [[left + ratio_x * ms.left - pan.left, top + ratio_y * ms.top - pan.top]]
            for pan, ms in zip(pan_boxes, ms_boxes, strict=True)
        ]
        corner, blur = torch.tensor(corners, dtype=torch.float64), torch.tensor([[self.blur]])
        resampler = GridResampler(pan_boxes[0].shape, ms_boxes[0].shape, self.ratio, corner, blur)
        ratio, band_offsets = torch.tensor(self.ratio, dtype=torch.float64), None
        if self.band_shifts is not None:
            band_offsets = (torch.tensor(self.band_shifts) / ratio).float()
        if self.field is None:
            return WindowGeometry(resampler, band_offsets=band_offsets)
        offsets = torch.stack([self.field.sample_offsets(box, ratio) for box in ms_boxes])
        return WindowGeometry(resampler, offsets[:, :1], offsets[:, 1:], band_offsets)


def sample_grid(images: Tensor, grid: Tensor, mode: str) -> Tensor:
    """Call `grid_sample` with border padding, which MPS lacks in older PyTorch versions."""
    if images.is_mps:
        return sample_grid(images.cpu(), grid.cpu(), mode).to(images.device)
    return F.grid_sample(images, grid, mode, "border", align_corners=False)


def sample_doubled(doubled: Tensor, offsets: Tensor) -> Tensor:
    """Interpolate a twice oversampled image at each MS grid point plus `offsets`, in MS pixels."""
    rows, columns = doubled.shape[-2:]
    offsets = upload_tensor(offsets, doubled.device)
    # At the fractional position t, torch's bicubic kernel (a = -0.75) has a position error of
    # t (1 - t) (1 - 2t) / 2. Subtracting a sine reduces it to 0.003 samples of `doubled`.
    offsets = offsets.sub((2 * math.tau * offsets).sin_(), alpha=CUBIC_OVERSHOOT / 2)
    x = torch.arange(0.5, columns, 2, device=offsets.device) * (2 / columns) - 1
    y = torch.arange(0.5, rows, 2, device=offsets.device)[:, None] * (2 / rows) - 1
    x, y = x.add(offsets[:, :, 0], alpha=4 / columns), y.add(offsets[:, :, 1], alpha=4 / rows)
    grid = torch.view_as_real(torch.complex(x, y)).flatten(0, 1)  # faster than torch.stack
    if offsets.shape[1] > 1:  # one grid per band
        doubled = doubled.expand(-1, offsets.shape[1], -1, -1).flatten(0, 1)[:, None]
    sampled = sample_grid(doubled, grid, "bicubic")
    return sampled.reshape(len(offsets), -1, rows // 2, columns // 2)


def sample_along_axis(image: Tensor, offsets: Tensor, axis: int) -> Tensor:
    """Interpolate `image` at each pixel plus `offsets` along `axis`, which is -2 or -1.

    A weighted sum of shifted views is several times faster on a CPU than `grid_sample`, which
    gathers. The kernel is a windowed sinc, in barycentric form: normalization replaces the sine.
    """
    low, high = map(float, offsets.aminmax())  # before the upload, which avoids a synchronization
    taps = range(math.floor(low) + 1 - SINC_RADIUS, math.ceil(high) + SINC_RADIUS)
    offsets = upload_tensor(offsets, image.device)
    nearest = offsets.round()
    fraction = offsets - nearest
    offsets = nearest.add_(fraction.abs().clamp_min_(1e-4).copysign_(fraction))  # avoids 1 / 0
    indices = torch.arange(taps.start, taps.stop, dtype=offsets.dtype, device=image.device)
    distances = offsets - indices.view(-1, 1, 1, 1, 1)
    window = torch.addcmul(offsets.new_ones(()), distances, distances, value=-(SINC_RADIUS**-2))
    weights = window.relu_().pow_(3).div_(distances)  # without the sinc's alternating sign
    padding = (-taps[0], taps[-1], 0, 0) if axis == -1 else (0, 0, -taps[0], taps[-1])
    padded, size = F.pad(image, padding, mode="replicate"), image.shape[axis]
    result = padded.narrow(axis, 0, size) * weights[0]
    for index in range(1, len(taps)):
        result.addcmul_(padded.narrow(axis, index, size), weights[index], value=(-1) ** index)
    return result.div_(weights[::2].sum(0).sub_(weights[1::2].sum(0)))


def _select_indices(image: Tensor, axis: int, indices: NDArray[np.intp]) -> Tensor:
    return image.index_select(axis, upload_tensor(torch.from_numpy(indices), image.device))


@dataclass(frozen=True, eq=False)
class WindowGeometry:
    """The geometry of an MS window relative to a PAN window.

    The true position of an MS sample is its point on the `nominal` grid plus `offsets` plus
    `band_offsets`, all in MS pixels.
    """

    nominal: GridResampler
    offsets: Tensor | None = None  # (batch, bands or 1, 2, rows or 1, columns or 1)
    inverse_offsets: Tensor | None = None  # with `offsets`; see `ShiftField.sample_offsets`
    band_offsets: Tensor | None = None  # (bands or 1, 2)
    margin: int = 0  # extra MS pixels per side, which `offsets` may move into the window

    @cached_property
    def resampler(self) -> GridResampler:
        """The regular grid onto which the samples are interpolated: `nominal` without `margin`."""
        if not self.margin:
            return self.nominal
        rows, columns = (size - 2 * self.margin for size in self.nominal.ms_shape)
        shift = self.margin * torch.tensor(self.nominal.ratio, dtype=torch.float64)
        return replace(self.nominal, ms_shape=(rows, columns)).shift_origin(shift)

    @property
    def _is_regular(self) -> bool:
        return self.offsets is None and self.band_offsets is None

    def _get_band_offsets(self) -> Tensor:
        return torch.zeros(1, 2) if self.band_offsets is None else self.band_offsets

    def degrade(self, image: Tensor) -> Tensor:
        """Simulate the MS from the PAN-resolution `image`, at the true sample positions."""
        return self.degrade_to_both_grids(image)[1]

    def degrade_to_both_grids(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return `image` degraded onto the regular grid, and onto the true sample positions."""
        if self._is_regular:
            regular = self.nominal.degrade(image)
            return regular, regular
        doubled, offsets = self.nominal.double_density().degrade(image), self.offsets
        regular = self._crop_margin(doubled[..., ::2, ::2]).contiguous()
        if offsets is None:
            return regular, shift_bands(doubled, 2 * self._get_band_offsets(), stride=2)
        if self.band_offsets is None:
            return regular, sample_doubled(doubled, offsets)
        shifts, indices = self.band_offsets, None
        if image.shape[1] == 1:  # a sensor's bands share a few shifts, and sampling is slow
            shifts, indices = shifts.unique(return_inverse=True, dim=0)
        sampled = sample_doubled(doubled, offsets + shifts[..., None, None])
        return regular, sampled if indices is None else sampled[:, indices.tolist()]

    def resample_to_grid(self, ms: Tensor) -> Tensor:
        """Interpolate `ms` from the true sample positions onto the regular grid."""
        if self.inverse_offsets is not None:
            x, y = self.inverse_offsets.neg().unbind(2)
            ms = sample_along_axis(sample_along_axis(ms, x, -1), y, -2)
        if self.band_offsets is not None:
            ms = shift_bands(ms, -self.band_offsets)
        return self._crop_margin(ms)

    def resample_mask(self, valid: Tensor) -> Tensor:
        """Return the regular grid points whose nearest sample is `valid` in every band."""
        return valid if self._is_regular else self.sample_nearest(valid)

    def sample_nearest(
        self,
        ms: Tensor,
        pan_box: Box | None = None,
        image_box: Box | None = None,
        bands: Sequence[int] | None = None,
    ) -> Tensor:
        """Resample `bands` of `ms` by nearest neighbor onto the regular grid, or onto `pan_box`.

        Without `bands`, `ms` is a mask, and the result is its conjunction over all bands' offsets.
        The edge of `image_box`, the image's extent within `ms`, is replicated by one pixel, so that
        a subpixel shift does not crop the scene.
        """
        shifts = self._get_band_offsets()
        if bands is None:
            result, shifts = ms, shifts.unique(dim=0)
        else:
            result = _select_indices(ms, 1, np.array(bands))
            shifts = shifts[bands] if len(shifts) > 1 else shifts
        offsets = shifts[None, :, :, None, None]
        offsets = offsets if self.inverse_offsets is None else offsets + self.inverse_offsets
        for axis in (1, 0):
            size = ms.shape[axis + 2]
            if image_box is not None and (image_box[axis] > 0 or image_box[axis + 2] < size):
                clamped = np.arange(size).clip(image_box[axis], image_box[axis + 2] - 1)
                edges = np.where(abs(clamped - np.arange(size)) <= 1, clamped, np.arange(size))
                result = _select_indices(result, axis + 2, edges.clip(0, size - 1))
            if not self._is_regular:
                # 0.501 rounds an offset of exactly half a pixel the same way in every window.
                steps = (0.501 - upload_tensor(offsets[:, :, 1 - axis], ms.device)).floor_()
                positions = torch.arange(size, dtype=steps.dtype, device=ms.device)
                indices = (steps + positions.view((-1,) if axis else (-1, 1))).clamp_(0, size - 1)
                result, indices = torch.broadcast_tensors(result, indices.long())
                result = result.gather(axis + 2, indices)
        result = result.amin(1, True) if bands is None else result  # faster than `all`
        if pan_box is None:
            return self._crop_margin(result)
        for axis in (1, 0):
            centers = np.arange(pan_box[axis], pan_box[axis + 2], dtype=np.float64) + 0.5 + 1e-6
            origin, ratio = float(self.nominal.corner[0, 0, 1 - axis]), self.nominal.ratio[1 - axis]
            nearest, _ = find_nearest_indices(centers, origin, ratio, ms.shape[axis + 2])
            result = _select_indices(result, axis + 2, nearest)
        return result

    def _crop_margin(self, image: Tensor) -> Tensor:
        return image[..., *Box(0, 0, *image.shape[-2:]).add_margin(-self.margin).slices]


def compute_halo(geometry: SensorGeometry, network_radius: int) -> int:
    """Return the width of the context that affects a tile, in PAN pixels."""
    return math.ceil(max(network_radius, FILTER_RADIUS_MS_PIXELS * max(geometry.ratio)))
