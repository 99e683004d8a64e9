"""Hypothesis defaults and fixtures for all engine tests."""

import pytest
from hypothesis import settings
from scenes import ALIGNED_SCENE, make_transform, read_raster, write_scene_pair, write_scene_raster

import siupan_core

# Fixed examples make failures reproducible. PyTorch's first call would exceed any deadline.
settings.register_profile("engine", deadline=None, derandomize=True, database=None)
settings.load_profile("engine")


@pytest.fixture
def pan_path(tmp_path):
    return write_scene_raster(tmp_path / "pan.tif", ALIGNED_SCENE.pan, make_transform(1))


@pytest.fixture
def ms_path(tmp_path):
    return write_scene_raster(tmp_path / "ms.tif", ALIGNED_SCENE.ms, make_transform(4))


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "fused.tif"


@pytest.fixture(scope="session")
def baseline_fusion(tmp_path_factory):
    """The pixels of `ALIGNED_SCENE` fused with the default options."""
    directory = tmp_path_factory.mktemp("baseline")
    siupan_core.fuse(*write_scene_pair(directory, ALIGNED_SCENE), directory / "fused.tif")
    return read_raster(directory / "fused.tif")
