"""Vehicles that move between the exposures of the PAN and the MS."""

import numpy as np
import pytest
from scenes import (
    Scene,
    make_reference_image,
    make_scene,
    read_raster,
    simulate_ms,
    write_scene_pair,
)
from scipy import ndimage

from siupan_core import FuseOptions, OutputOptions, QualityFlag, fuse, fuse_arrays

SURFACE = np.array([230, 220, 210, 200])[:, None, None]
RED, WHITE = (np.array(paint)[:, None, None] for paint in ([400, 450, 1300, 900], [1000] * 4))
VEHICLE, GHOST = np.s_[:, 126:131, 118:130], np.s_[:, 126:131, 131:143]


def make_traffic_scene(paint, displacement, half_width=20):
    """Return a town with a road or a river, on which the MS shows a vehicle `displacement` on."""
    ground = make_reference_image(256, 256)
    ground[:, 128 - half_width : 128 + half_width] = SURFACE
    body = np.zeros((256, 256))
    body[VEHICLE[1:]] = 1
    body = ndimage.gaussian_filter(body, 0.5)
    reference, moved = (
        ground + np.roll(body, dx, 1) * (paint - ground) for dx in (0, displacement)
    )
    ms = np.stack([simulate_ms(band, (0, 0)) for band in moved])
    return Scene(reference.mean(0, keepdims=True), ms, reference, 4)


@pytest.mark.parametrize(("paint", "half_width"), [(WHITE, 20), (RED, 20), (WHITE, 90)])
def test_fuse_arrays_shows_moving_vehicle_once_in_own_color(paint, half_width):
    scene = make_traffic_scene(paint, 13, half_width)
    fused = fuse_arrays(scene.pan, scene.ms)[0]
    contrast = np.abs(paint - SURFACE).max()
    for window in (VEHICLE, GHOST):
        error = (fused - scene.reference)[window].mean((1, 2))
        assert np.abs(error).max() < 0.15 * contrast


def test_fuse_arrays_corrects_motion_despite_interpolated_band():
    scene = make_traffic_scene(RED, 13)
    noise = np.random.default_rng(0).normal(1000, 100, scene.ms[:1].shape)
    fused, result = fuse_arrays(scene.pan, np.concatenate([scene.ms, noise]))
    assert result.bands[4].treatment == "interpolated"
    assert np.abs((fused[:4] - SURFACE)[GHOST].mean((1, 2))).max() < 0.15 * (RED - SURFACE).max()


@pytest.mark.parametrize("displacement", [0, 13])
def test_fuse_flags_vehicle_only_if_it_moves(tmp_path, displacement):
    pan, ms = write_scene_pair(tmp_path, make_traffic_scene(RED, displacement))
    fuse(pan, ms, tmp_path / "out.tif", None, OutputOptions(quality=tmp_path / "quality.tif"))
    is_flagged = read_raster(tmp_path / "quality.tif")[1:].astype(int) & QualityFlag.MOVING > 0
    assert is_flagged[VEHICLE].all() == is_flagged[GHOST].all() == (displacement > 0)
    is_flagged[:, 112:144, 104:160] &= displacement == 0
    assert not is_flagged.any()


def test_fuse_arrays_ignores_tile_boundary_through_vehicle():
    scene = make_traffic_scene(RED, 13)
    whole, tiled = (
        fuse_arrays(scene.pan, scene.ms, options=FuseOptions(tile_size=size))[0]
        for size in (256, 128)
    )
    np.testing.assert_allclose(tiled, whole, atol=0.5)


def test_fuse_arrays_does_not_take_other_ground_for_motion():
    scene = make_scene((160, 320))
    scene.ms[:, :, 52:] = scene.ms[:, ::-1, :28]
    result = fuse_arrays(scene.pan, scene.ms)[1]
    assert result.unmatched == pytest.approx(28 / 80, abs=0.05)
    assert not result.trusted
