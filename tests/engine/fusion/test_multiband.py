"""Fusion with several guide bands in place of one PAN."""

import numpy as np
import pytest
from scenes import compute_relative_rmse, make_scene

from siupan_core import FuseOptions, fuse_arrays


@pytest.fixture(scope="module")
def scene():
    """Six MS bands; the guides are the first three at full resolution, with noise."""
    scene = make_scene(256, bands=6, shift=(1.5, -1))
    noise = np.random.default_rng(0).normal(0, 2, (3, 256, 256))
    return scene._replace(pan=scene.reference[:3] + noise)


@pytest.fixture(scope="module")
def fused(scene):
    return fuse_arrays(scene.pan, scene.ms)[0]


def compute_error_ratio(fused, baseline, reference):
    return compute_relative_rmse(fused, reference) / compute_relative_rmse(baseline, reference)


def test_fuse_arrays_reduces_error_with_guides_against_their_mean(scene, fused):
    baseline, _ = fuse_arrays(scene.pan.mean(0), scene.ms)
    assert compute_error_ratio(fused, baseline, scene.reference) < 0.8
    assert compute_error_ratio(fused[:3], baseline[:3], scene.reference[:3]) < 0.5


def test_fuse_arrays_reduces_gsa_error_with_guides(scene):
    guided, baseline = (
        fuse_arrays(pan, scene.ms, options=FuseOptions(method="gsa"))[0]
        for pan in (scene.pan, scene.pan.mean(0))
    )
    assert compute_error_ratio(guided, baseline, scene.reference) < 0.8


def test_fuse_arrays_ignores_tile_size_with_guides(scene, fused):
    tiled, _ = fuse_arrays(scene.pan, scene.ms, options=FuseOptions(tile_size=128))
    assert np.abs(tiled - fused).max() < 0.5


def test_fuse_arrays_ignores_tile_size_with_guides_at_ratio_6():
    """The nodes of the local regression are then not aligned with the MS pixels."""
    scene = make_scene(192, bands=6, ratio=6)
    whole, tiled = (
        fuse_arrays(
            scene.reference[:3], scene.ms, options=FuseOptions(method="gsa", tile_size=size)
        )[0]
        for size in (256, 64)
    )
    assert np.abs(tiled - whole).max() < 0.1


def test_fuse_arrays_tolerates_constant_and_duplicate_guides(scene, fused):
    guides = np.concatenate([scene.pan, scene.pan[:1], np.full_like(scene.pan[:1], 255)])
    assert compute_error_ratio(fuse_arrays(guides, scene.ms)[0], fused, scene.reference) < 1.15


def test_fuse_arrays_matches_single_pan_error_around_nodata(scene):
    guides, ms = scene.pan.copy(), scene.ms.copy()
    guides[1, 40:90, 40:90], ms[:, 35:45, 35:45] = np.nan, np.nan
    guided, baseline = (fuse_arrays(pan, ms)[0] for pan in (guides, guides.mean(0)))
    assert np.isnan(guided[:, 40:90, 40:90]).all()
    assert np.isnan(guided[:, 142:178, 143:180]).all()
    for crop in np.s_[:, 28:102, 28:102], np.s_[:, 128:192, 128:192]:
        assert compute_error_ratio(guided[crop], baseline[crop], scene.reference[crop]) < 1.1
