"""The mapping between MS and PAN pixels, compared with simulated and analytic positions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_scene

from siupan_core.image.arrays import create_array_pair
from siupan_core.image.box import Box
from siupan_core.image.pair import Placement
from siupan_core.sensor.geometry import SensorGeometry, sample_along_axis
from siupan_core.sensor.nearest import read_nearest
from siupan_core.sensor.shift_field import ShiftField, get_cell_centers


@pytest.mark.parametrize("ratio", [2, 3.7, 8])
@pytest.mark.parametrize("shift_type", ["global", "bands", "field"])
def test_degrade_reproduces_simulated_ms(ratio, shift_type):
    band_shifts = ((1, -0.5), (0, 0), (-1.5, 0.7)) if shift_type == "bands" else None
    shift, slope = (1.3, -2.1), 0.01 if shift_type == "field" else 0
    scene = make_scene(
        240, 3, ratio, shift, band_shifts=band_shifts, field=lambda x, y: (slope * y, -slope * x)
    )
    centers = (torch.arange(scene.ms.shape[1]) + 0.5) * ratio - 0.5
    y, x = torch.meshgrid(centers, centers, indexing="ij")
    field = ShiftField(slope * torch.stack([y, -x]), 1) if slope else None
    geometry = SensorGeometry(Placement(ratio, ratio), shift, band_shifts=band_shifts, field=field)
    window = geometry.get_batch_geometry([Box(0, 0, 240, 240)], [Box(0, 0, *scene.ms.shape[1:])])
    degraded = window.degrade(torch.tensor(scene.reference, dtype=torch.float32)[None]).numpy()
    assert (degraded - scene.ms)[..., 5:-5, 5:-5].std() < 0.03 * scene.ms.std()


@settings(max_examples=25)
@given(st.floats(1.5, 16), st.floats(-50, 50), st.integers(-99, 99), st.integers(20, 200))
def test_to_ms_box_partitions_adjacent_tiles(ratio, shift, left, width):
    geometry = SensorGeometry(Placement(ratio, ratio, 0.5, -3), (shift, 0))
    first, second = (geometry.to_ms_box(Box(0, x, 64, x + width)) for x in (left, left + width))
    assert first.right == second.left
    center = 0.5 + shift + ratio * (first.left + 0.5)
    assert left - 1e-6 <= center < left + ratio + 1e-6
    assert geometry.to_pan_box(first).left <= center


@settings(max_examples=25)
@given(st.floats(-0.05, 0.05), st.floats(-0.03, 0.03), st.integers(0, 9000), st.floats(-16, 16))
def test_locate_window_follows_rotation_and_scale(angle, scale_error, left, band_shift):
    affine = 4 * torch.tensor([[scale_error, -angle, 0], [angle, scale_error, 0]], dtype=float)
    field, band_shifts = ShiftField(affine=affine), ((0, 0), (band_shift, 0))
    geometry = SensorGeometry(Placement(4, 4), band_shifts=band_shifts, field=field)
    ms_box, window = geometry.locate_window(Box(6000, left, 6128, left + 128))
    points = get_cell_centers(ms_box, 1)
    true_x = (4 * points + field.sample_points(points))[..., 0] - left
    resampled = window.resample_to_grid(torch.stack([true_x, true_x + band_shift]).float()[None])
    expected = window.resampler.corner[0, 0, 0] + 4 * (torch.arange(resampled.shape[-1]) + 0.5)
    assert max(ms_box.shape) < 100
    assert (resampled - expected).abs().max() < 0.05


@pytest.mark.parametrize("max_offset", [0, 0.4, 9])
def test_sample_along_axis_reproduces_shifted_sine(max_offset):
    x = torch.arange(60.0).expand(1, 1, 3, -1)
    offsets = max_offset * (x / 7 + torch.arange(3)[:, None]).cos()
    sampled = sample_along_axis(x.sin(), offsets, -1)
    assert (sampled - (x + offsets).sin())[..., 15:-15].abs().max() < 0.005
    assert torch.allclose(sample_along_axis(x.sin().mT, offsets.mT, -2), sampled.mT, atol=1e-6)


def test_read_nearest_replicates_or_masks_outside_image():
    scene = make_scene(32)
    image, placement = create_array_pair(*scene[:2]).ms, Placement(4, 4, left=2)
    y, x = np.array([3.5, 4.5]), np.array([1.5, 5.5, 6.5, 34.5])
    values, valid = read_nearest(image, placement, y, x)
    assert values == pytest.approx(scene.ms[:, :2, [0, 0, 1, 7]])
    assert valid is None
    _, valid = read_nearest(image, placement, y, x, mask_outside=True)
    assert valid.tolist() == [[False, True, True, False]] * 2
