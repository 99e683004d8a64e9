"""Inputs of several files: tiles, bands of different grids, and GDAL's virtual paths."""

import os
import shutil
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio.shutil
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import Affine
from rasterio.rpc import RPC
from scenes import (
    get_valid_mask,
    make_noise,
    make_rpcs,
    make_transform,
    read_in_tiles,
    write_raster,
)

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.image.box import Box
from siupan_core.image.pair import Placement
from siupan_core.raster import mosaic
from siupan_core.raster.inputs import open_inputs, open_pair
from siupan_core.raster.metadata import RGB
from siupan_core.raster.stack import open_image

pytestmark = pytest.mark.filterwarnings("error::siupan_core.errors.SiupanWarning")
PAN, MS = make_noise(1, 64), make_noise(6, 16)


@pytest.fixture
def pan(tmp_path):
    return write_raster(tmp_path / "pan.tif", PAN, make_transform(1))


def translate_rpcs(model, left, top):
    offsets = {"samp_off": model.samp_off - left, "line_off": model.line_off - top}
    return RPC(**model.to_dict() | offsets)


@settings(max_examples=12)
@given(
    located_by=st.sampled_from(["transform", "rpcs", "names"]),
    tile_size=st.integers(8, 13),
    overlap=st.integers(0, 1),
    order=st.permutations(range(8)),
)
def test_open_image_joins_tiles_in_any_order(
    tmp_path_factory, located_by, tile_size, overlap, order
):
    directory, files = tmp_path_factory.mktemp("tiles"), []
    for band in range(2):
        for box in Box(0, 0, 16, 16).iterate_tiles(tile_size):
            name = f"band{band}_R{1 + box.top // tile_size}C{1 + box.left // tile_size}.tif"
            box = box.add_margin(overlap * (located_by != "names")).intersection(Box(0, 0, 16, 16))
            profile = {
                "transform": {"transform": make_transform(4, 4 * box.left, 4 * box.top)},
                "rpcs": {"rpcs": translate_rpcs(make_rpcs(16), box.left, box.top)},
                "names": {"rpcs": make_rpcs(16)},
            }[located_by]
            files.append(
                write_raster(directory / name, MS[band : band + 1, *box.slices], **profile)
            )
    with open_image([files[index] for index in order]) as image:
        values, valid = read_in_tiles(image, 5)
    assert np.array_equal(values, MS[[1, 0] if order[0] > 3 else [0, 1]])
    assert valid.all()
    assert (
        image.grid.transform == make_transform(4)
        or image.grid.rpcs.samp_off == make_rpcs(16).samp_off
    )


def test_open_pair_joins_pan_tiles_listed_as_ms_and_masks_gaps(tmp_path):
    left = write_raster(tmp_path / "a.tif", PAN[..., :30], make_transform(1))
    right = write_raster(tmp_path / "b.tif", PAN[:, :50, 30:], make_transform(1, 30))
    with open_pair(right, [write_raster(tmp_path / "ms.tif", MS, make_transform(4)), left]) as pair:
        block = pair.pan.read(pair.pan.box)
    assert (pair.grid.transform, pair.ms.band_count) == (make_transform(1), 6)
    assert np.array_equal(~block.valid, np.pad(np.ones((14, 34), bool), ((50, 0), (30, 0))))
    assert np.array_equal(block.values, PAN * block.valid)


@pytest.mark.parametrize("fill", [7, 0])
def test_mosaic_prefers_data_to_fill_in_overlaps(tmp_path, fill):
    first = MS[..., :10].copy()
    first[..., 7:] = fill
    files = [
        write_raster(tmp_path / "a.tif", first, make_transform(4), nodata=7),
        write_raster(tmp_path / "b.tif", MS[..., 6:], make_transform(4, 24), nodata=7),
    ]
    with open_image(files) as image:
        assert np.array_equal(image.read(image.box).values, MS)


def write_tiles(directory, west, east, west_values=MS[:3, :, :8], east_values=MS[:3, :, 8:]):
    """Write two adjacent tiles with the dataset attributes `west` and `east`."""
    paths = [directory / "west.tif", directory / "east.tif"]
    for path, values, left, attributes in zip(
        paths, (west_values, east_values), (0, 32), (west, east), strict=True
    ):
        write_raster(path, values, make_transform(4, left))
        with rasterio.open(path, "r+") as dataset:
            for name, value in attributes.items():
                setattr(dataset, name, value)
    return paths


def test_mosaic_converts_scale_offset_and_nodata(tmp_path):
    stored = 2 * (MS[:3, :, 8:] + 1000)
    stored[:, :4] = MS[0, 0, 0]  # nodata in this tile, but data in the other
    east = {"scales": [5e-5] * 3, "offsets": [-0.1] * 3, "nodata": int(MS[0, 0, 0])}
    paths = write_tiles(tmp_path, {"scales": [1e-4] * 3, "nodata": 0}, east, east_values=stored)
    with open_image(paths[::-1]) as image:
        values, valid = read_in_tiles(image, 5)
        assert (image.band_info[0].scale, image.band_info[0].offset) == (1e-4, 0)
    assert np.array_equal(~valid, np.pad(np.ones((4, 8), bool), ((0, 12), (8, 0))))
    assert np.allclose(values, MS[:3] * valid)


@pytest.mark.parametrize(
    ("attribute", "west", "east"),
    [
        ("descriptions", ("green", "red", "nir"), ("NIR", "Green", "Red")),
        ("descriptions", ("a_B5", "a_B6", "a_B7"), ("b_B07", "b_B05", "b_B06")),
        ("descriptions", ("x", "y", "z"), ("z", "x", "y")),
        ("colorinterp", RGB, (RGB[2], RGB[0], RGB[1])),
    ],
)
def test_mosaic_reorders_bands(tmp_path, attribute, west, east):
    stored = MS[[2, 0, 1], :, 8:]
    paths = write_tiles(tmp_path, {attribute: west}, {attribute: east}, east_values=stored)
    with open_image(paths) as image:
        assert image.dtype == MS.dtype
        assert np.array_equal(read_in_tiles(image, 5)[0], MS[:3])


@pytest.mark.parametrize(
    ("attribute", "west", "east", "message"),
    [
        ("descriptions", ("blue", "green", "red"), ("green", "red", "nir"), "different bands"),
        ("descriptions", ("red", "nir", "swir1"), ("red", "nir", "swir2"), "different bands"),
        ("units", ["reflectance"] * 3, ["W/m2/sr/um"] * 3, "have the units"),
        ("scales", [1e-4] * 3, [1] * 3, "evidently missing"),
    ],
)
def test_mosaic_rejects_conflicting_tiles(tmp_path, attribute, west, east, message):
    paths = write_tiles(tmp_path, {attribute: west}, {attribute: east})
    with pytest.raises(SiupanError, match=message), open_image(paths):
        pass


def test_open_image_groups_single_band_tiles_by_name(tmp_path):
    paths = []
    for band, (name, other) in enumerate((("red", "nir"), ("nir", "red"))):
        (directory := tmp_path / str(band)).mkdir()
        west, east = MS[band : band + 1, :, :8], MS[1 - band : 2 - band, :, 8:]
        paths += write_tiles(
            directory, {"descriptions": [name]}, {"descriptions": [other]}, west, east
        )
    with open_image(paths) as image:
        assert np.array_equal(image.read(image.box).values, MS[:2])


def test_open_pair_rejects_adjacent_scene_on_another_grid(pan):
    paths = [
        write_raster(pan.with_name("ms.tif"), MS, make_transform(4)),
        write_raster(pan.with_name("pan2.tif"), PAN, make_transform(1, 50.4)),
        write_raster(pan.with_name("ms2.tif"), MS, make_transform(4, 50.4)),
    ]
    with pytest.raises(SiupanError, match="not on one grid"), open_pair(pan, paths):
        pass


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_open_image_rejects_truncated_envi_in_archive(tmp_path, archive_format):
    (directory := tmp_path / "product").mkdir()
    path = write_raster(directory / "ms.dat", MS, make_transform(4), driver="ENVI")
    os.truncate(path, MS.nbytes - 100)
    archive = shutil.make_archive(tmp_path / "order", archive_format, directory)
    name = f"/vsi{archive_format}/{archive}/ms.dat"
    with pytest.raises(SiupanError, match="incomplete"), open_image([name]):
        pass


def test_open_pair_masks_pixels_outside_common_band_extent(pan):
    files = [
        write_raster(pan.with_name(f"{i}.tif"), MS[i : i + 1, i:], make_transform(4, 0, 4 * i))
        for i in (0, 2)
    ]
    with pytest.warns(SiupanWarning, match="common part"), open_pair(pan, files) as pair:
        values, valid = pair.ms.read(pair.ms.box)
    assert np.array_equal(values[:, 2:], MS[[0, 2], 2:])
    assert np.array_equal(valid, np.indices((16, 16))[0] >= 2)
    assert pair.placement == Placement(4, 4)


def test_open_inputs_groups_bands_by_pixel_size_in_order(pan):
    files = [
        write_raster(pan.with_name(f"{i}.tif"), make_noise(i + 1, 64 // n), make_transform(n))
        for i, n in enumerate((8, 2, 8))
    ]
    with open_inputs(pan, files) as inputs:
        assert [pair.placement.ratio for pair in inputs.pairs] == [2, 8]
        assert inputs.band_sources == ((1, 0), (0, 0), (0, 1), (1, 1), (1, 2), (1, 3))
    with pytest.warns(SiupanWarning, match="finest"), open_pair(pan, files) as pair:
        assert pair.ms.band_count == 2


def test_open_pair_rejects_adjacent_files_on_different_grids(pan):
    left = write_raster(pan.with_name("a.tif"), MS[..., :9], make_transform(4))
    right = write_raster(pan.with_name("b.tif"), MS[..., 8:], make_transform(4, 33.5))
    with pytest.raises(SiupanError, match="neither tiles"), open_pair(pan, [left, right]):
        pass


@pytest.mark.parametrize("is_adjusted", [False, True])
def test_open_image_adjusts_rpcs_to_crop_offset(tmp_path, is_adjusted):
    adjusted_rpcs = translate_rpcs(make_rpcs(1000), 300, 200)
    model = adjusted_rpcs if is_adjusted else make_rpcs(1000)
    crop = write_raster(tmp_path / "a.tif", PAN, Affine.translation(300, 200), crs=None, rpcs=model)
    with open_image([crop]) as image:
        assert (image.grid.rpcs.samp_off, image.grid.rpcs.line_off) == (199.5, 299.5)


@pytest.mark.parametrize("transform", [None, Affine(4, 0, 1, 0, -4, -1)])
def test_open_image_drops_placeholder_crs_with_rpcs(tmp_path, transform):
    path = write_raster(tmp_path / "a.tif", PAN, transform, crs="EPSG:4326", rpcs=make_rpcs(64))
    with open_image([path]) as image:
        profile = image.grid.to_profile()
    assert [key for key in ("crs", "transform", "rpcs") if profile[key]] == ["rpcs"]


def test_open_pair_lists_files_behind_virtual_paths(pan):
    ms, zip_path = (
        write_raster(pan.with_name("ms.tif"), MS, make_transform(4), crs=None),
        pan.with_name("a.zip"),
    )
    with zipfile.ZipFile(zip_path, "w") as archive:
        archive.write(ms, "ms.tif")
    overrides = f"?a_srs=EPSG:32633&a_nodata={MS[0, 0, 0]}"
    for name, file in (
        (ms, ms),
        (f"/vsizip/{zip_path}/ms.tif", zip_path),
        (f"GTIFF_DIR:1:{ms}", ms),
    ):
        with open_pair(pan, f"vrt://{name}{overrides}") as pair:
            assert not get_valid_mask(pair.ms.read(pair.ms.box))[0, 0]
            assert set(pair.files) == {pan, file}
        with open_image([name]) as image:
            assert image.files == (file,)
    with pytest.raises(SiupanError, match="not a file on this computer"):
        open_image(["vrt://WMS:layer?a_nodata=0"]).__enter__()


@pytest.mark.parametrize(
    ("west", "east"),
    [
        (("B3_green", "B4_red", "B5_nir"), ("green", "red", "nir")),
        (("z_B1", "y_B2", "x_B3"), ("B01", "B02", "B03")),
    ],
)
def test_open_image_matches_single_band_tiles_by_file_name(tmp_path, west, east):
    paths = [
        write_raster(
            tmp_path / f"{name}.tif", MS[[band], :, left : left + 8], make_transform(4, 4 * left)
        )
        for left, names in ((0, west), (8, east))
        for band, name in enumerate(names)
    ]
    with open_image(paths) as image:
        assert np.array_equal(image.read(image.box).values, MS[:3])


def test_open_image_joins_map_sheets_with_linear_band_comparisons(tmp_path, monkeypatch):
    monkeypatch.setattr(mosaic, "_can_join_bands", compare := Mock(wraps=mosaic._can_join_bands))
    paths = [
        write_raster(tmp_path / f"B{x + 1}.tif", MS[:1, :, x : x + 1], make_transform(4, 4 * x))
        for x in range(16)
    ]
    with open_image(paths) as image:
        assert np.array_equal(image.read(image.box).values, MS[:1])
    assert compare.call_count == 15


def test_open_pair_names_bands_after_subdatasets(pan):
    with rasterio.open(write_raster(pan.with_name("a.tif"), MS[:1], make_transform(4)), "r+") as a:
        a.update_tags(1, NETCDF_VARNAME="red")
    rasterio.shutil.copy(a.name, pan.with_name("a.nc"), driver="netCDF", format="NC4")
    names = f'NETCDF:"{pan.with_name("a.nc")}":red', f"vrt://{a.name}?a_scale=0.5"
    with open_pair(pan, names) as pair:
        assert [band.name for band in pair.band_info] == ["red", "a"]
        assert np.array_equal(pair.ms.read(pair.ms.box).values, MS[[0, 0]])


@pytest.mark.parametrize(("band_count", "left"), [(1, 5), (2, 1)])
def test_open_image_stacks_files_with_large_overlap(tmp_path, band_count, left):
    paths = [
        write_raster(tmp_path / f"{x}.tif", MS[:band_count], make_transform(4, 4 * x))
        for x in (0, left)
    ]
    with pytest.warns(SiupanWarning, match="differ in extent"), open_image(paths) as image:
        assert image.band_count == 2 * band_count


def test_mosaic_rejects_tiles_with_different_wavelengths(tmp_path):
    for path, wavelength in zip(paths := write_tiles(tmp_path, {}, {}), (1.6, 2.2), strict=True):
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(1, wavelength=wavelength, wavelength_units="um")
    with pytest.raises(SiupanError, match="different bands"), open_image(paths):
        pass
