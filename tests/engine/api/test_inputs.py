"""`fuse` accepts paths, open rasterio datasets and xarray objects."""

import shutil

import numpy as np
import pytest
import rasterio
import rioxarray
from click.testing import CliRunner
from rasterio.vrt import WarpedVRT
from scenes import make_scene, make_transform, read_raster, write_scene_pair, write_scene_raster

from siupan_core import FuseOptions, SiupanError, fuse
from siupan_core.cli import siupan

GSA_OPTIONS = FuseOptions(method="gsa")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory, scene = tmp_path_factory.mktemp("inputs"), make_scene(128, shift=(1, -0.5))
    scene.ms[:, 8:12, 8:12] = 9
    pan = write_scene_raster(directory / "pan.tif", scene.pan, make_transform(1))
    transform = make_transform(4, 12, 8)
    return pan, write_scene_raster(directory / "ms.tif", scene.ms[:, 2:, 3:], transform, nodata=9)


@pytest.fixture(scope="module")
def expected(paths):
    fuse(*paths, paths[0].with_name("expected.tif"), GSA_OPTIONS)
    return read_raster(paths[0].with_name("expected.tif"))


def open_in_memory(path):
    with rasterio.open(path) as source:
        dataset = rasterio.MemoryFile().open(**source.profile)
        dataset.write(source.read())
    return dataset


OPENERS = {
    "dataset": rasterio.open,
    "warped": lambda path: WarpedVRT(rasterio.open(path)),
    "in memory": open_in_memory,
    "xarray": rioxarray.open_rasterio,
}


@pytest.mark.parametrize("opener", OPENERS)
def test_fuse_gives_same_output_for_object_and_path(paths, expected, opener, tmp_path):
    with OPENERS[opener](paths[0]) as pan, OPENERS[opener](paths[1]) as ms:
        result = fuse(pan, ms, tmp_path / "fused.tif", GSA_OPTIONS)
    np.testing.assert_array_equal(read_raster(tmp_path / "fused.tif"), expected)
    assert result.map_dx == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("opener", ["dataset", "warped", "xarray"])
def test_fuse_rejects_output_that_backs_input_object(paths, opener):
    with OPENERS[opener](paths[1]) as ms, pytest.raises(SiupanError, match="also an input"):
        fuse(paths[0], ms, paths[1], GSA_OPTIONS)


def test_fuse_reads_opened_overview_level(tmp_path):
    pan, ms = write_scene_pair(tmp_path, make_scene(256))
    with rasterio.open(pan, "r+") as source:
        source.build_overviews([2], rasterio.enums.Resampling.average)
    with rasterio.open(pan, overview_level=0) as overview:
        fuse(overview, ms, tmp_path / "fused.tif", GSA_OPTIONS)
    assert read_raster(tmp_path / "fused.tif").shape == (4, 128, 128)


def test_fuse_writes_xarray_band_names_and_scale(paths, tmp_path):
    with rioxarray.open_rasterio(paths[1]) as ms:
        ms = ms.assign_coords(band=list("bgrn")).assign_attrs(scale_factor=0.5, add_offset=-3)
        fuse(paths[0], ms, tmp_path / "fused.tif", FuseOptions(method="gsa", bands="n"))
    with rasterio.open(tmp_path / "fused.tif") as source:
        assert (source.descriptions, source.scales, source.offsets) == (("n",), (0.5,), (-3,))


def test_fuse_rejects_invalid_arguments(paths, tmp_path):
    with rasterio.open(paths[1]) as closed:
        array = closed.read()
    for ms, message in (closed, "is closed"), (array, "function that ends in _arrays"):
        with pytest.raises(SiupanError, match=message):
            fuse(paths[0], ms, tmp_path / "fused.tif")
    with pytest.raises(SiupanError, match="output="):
        fuse(tmp_path, tmp_path / "fused.tif")


def test_fuse_command_accepts_vsi_paths_and_prints_verdict(paths, expected, tmp_path):
    archive = shutil.make_archive(tmp_path / "pair", "zip", paths[0].parent)
    vsi_paths = [f"/vsizip/{archive}/{path.name}" for path in paths]
    options = ["-o", str(tmp_path / "fused.tif"), "--method", "gsa", "--bands", "4,1-2"]
    result = CliRunner().invoke(siupan, ["fuse", *vsi_paths, *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    np.testing.assert_array_equal(read_raster(tmp_path / "fused.tif"), expected[[3, 0, 1]])
    with rasterio.open(tmp_path / "fused.tif") as source:
        assert result.stdout.splitlines()[-1] == source.tags()["SIUPAN_VERDICT"]
