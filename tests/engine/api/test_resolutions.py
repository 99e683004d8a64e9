"""MS bands of several pixel sizes are each fused from their own grid, into one file."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio
from scenes import (
    compute_relative_rmse,
    make_scene,
    make_transform,
    read_raster,
    write_scene_raster,
)

from siupan_core import FuseOptions, OutputOptions, QualityFlag, SiupanWarning, fuse
from siupan_core.fusion.scene import fuse_stack, plan_stack
from siupan_core.fusion.sink import TileSink
from siupan_core.image.copying import BandSource, StoredBand, StoredImage
from siupan_core.image.pair import BandKind
from siupan_core.raster.inputs import open_inputs
from siupan_core.runtime.progress import ignore_progress

SIZE = 240
GSA_OPTIONS = FuseOptions(method="gsa")
RATIO_2 = make_scene(SIZE, bands=6, ratio=2, shift=(0.5, -0.5))
REFERENCE = RATIO_2.reference[[0, 2, 3, 5]]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Two guides with an alpha band; a band at ratio 6, two at ratio 2, and another at ratio 6."""
    directory = tmp_path_factory.mktemp("resolutions")
    ratio_6 = make_scene(SIZE, bands=6, ratio=6, shift=(-2, 1))
    alpha = np.full((1, SIZE, SIZE), 65535)
    alpha[:, :20, :30] = 0
    guides = np.concatenate([RATIO_2.reference[[1, 4]], alpha])
    guide_path = write_scene_raster(directory / "guides.tif", guides, make_transform(1))
    with rasterio.open(guide_path, "r+") as dataset:
        dataset.colorinterp = [*dataset.colorinterp[:2], rasterio.enums.ColorInterp.alpha]
    return guide_path, [
        write_scene_raster(directory / "first.tif", ratio_6.ms[:1], make_transform(6)),
        write_scene_raster(directory / "middle.tif", RATIO_2.ms[2:4], make_transform(2)),
        write_scene_raster(directory / "last.tif", ratio_6.ms[5:], make_transform(6)),
    ]


@pytest.fixture(scope="module")
def full_fusion(paths):
    output, quality = paths[0].with_name("fused.tif"), paths[0].with_name("quality.tif")
    result = fuse(*paths, output, output_options=OutputOptions(quality=quality))
    return read_raster(output), read_raster(quality), result


def test_fuse_keeps_band_order_and_registers_each_grid(full_fusion):
    fused, _, result = full_fusion
    assert compute_relative_rmse(fused[1:3], REFERENCE[1:3]) < 0.03
    assert compute_relative_rmse(fused, REFERENCE) < 0.07
    expected = [(-2, 1), (0.5, -0.5), (0.5, -0.5), (-2, 1)]
    assert np.array(result.band_shifts) == pytest.approx(np.array(expected), abs=0.3)
    assert [change.band for change in result.bands] == [1, 2, 3, 4]
    assert result.trusted


def test_fuse_merges_quality_layers_of_all_grids(full_fusion):
    fused, (expected_error, flags), _ = full_fusion
    nodata = np.isnan(fused[0])
    assert nodata[:20, :30].all() and nodata.sum() == 20 * 30
    assert (np.isnan(expected_error) == nodata).all()
    assert ((flags.astype(int) & QualityFlag.MASKED > 0) == nodata).all()
    expected_rmse = np.nanmean(expected_error**2) ** 0.5
    assert 1 / 3 < expected_rmse / compute_relative_rmse(fused, REFERENCE) < 3


@pytest.mark.parametrize("bands", [[4, 2], [1]])
def test_fuse_matches_full_scene_for_band_subset_and_extent(paths, full_fusion, bands, tmp_path):
    extent = 500_100, 5_000_000 - 200, 500_180, 5_000_000 - 60
    fuse(*paths, tmp_path / "subset.tif", FuseOptions(bands=bands), OutputOptions(extent=extent))
    expected = full_fusion[0][np.subtract(bands, 1), 60:200, 100:180]
    assert np.abs(read_raster(tmp_path / "subset.tif") - expected).max() <= 1


@pytest.mark.parametrize("bands", [[4, 0, 3], [4]])
def test_fuse_stack_copies_guide_bands_and_skips_unused_grids(paths, bands):
    write_tile = Mock()
    with open_inputs(*paths) as inputs:
        inputs.pairs[0].ms.read = read_unused_grid = Mock()
        guides = StoredImage(inputs.grid.box, inputs.dtype, inputs.guides.source.read_stored)
        inputs = replace(
            inputs,
            band_sources=(*inputs.band_sources, BandSource(None, 1)),
            stored_bands=(*inputs.stored_bands, StoredBand(guides, 1, BandKind.SPECTRAL)),
        )
        stack = plan_stack(inputs, bands, GSA_OPTIONS, inputs.grid.box, ignore_progress)
        result = fuse_stack(stack, TileSink(write_tile), ignore_progress)
    read_unused_grid.assert_not_called()
    write_tile.assert_called_once()
    _, values, valid = write_tile.call_args.args
    assert (values[0][valid[0]] == read_raster(paths[0])[1][valid[0]]).all()
    assert (result.bands[0].band, result.bands[0].treatment) == (5, "unchanged")
    assert ("and are unchanged" if bands == [4] else "can be trusted") in result.verdict
    assert result.band_shifts[1:3] == (None, None)


def test_fuse_confines_band_defects_to_their_own_grid(tmp_path):
    scene = make_scene(SIZE, bands=4, ratio=2)
    guides, ms = scene.reference[:2].round(), scene.ms[2:3]
    guides[0, 100, 100], guides[1, :, :10], ms[0, 80:90, 80:90] = 65535, 0, 0
    for name, values, size in ("B02", guides[:1], 1), ("B03", guides[1:], 1), ("B05", ms, 2):
        write_scene_raster(tmp_path / f"{name}.tif", values, make_transform(size), nodata=0)
    with pytest.warns(SiupanWarning):
        fuse(tmp_path, output=tmp_path / "fused.tif", options=GSA_OPTIONS)
    fused = read_raster(tmp_path / "fused.tif")
    assert np.array_equal(fused[:2], np.where(guides > 0, guides, np.nan), equal_nan=True)
    nodata = np.isnan(fused[2])
    assert nodata[:, :10].all() and nodata.sum() == 10 * SIZE + 20 * 20
    assert fused[2, 100, 100] == pytest.approx(scene.reference[2, 100, 100], rel=0.1)
