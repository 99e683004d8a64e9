"""xarray objects are aligned by their coordinates, and the result has the PAN's coordinates."""

import numpy as np
import pytest
import rioxarray
import xarray
from rasterio import Affine
from scenes import make_scene, make_transform, write_scene_raster

from siupan_core import (
    FuseOptions,
    Placement,
    SiupanError,
    assess_arrays,
    estimate_shift_arrays,
    fuse_arrays,
)

BAND_NAMES = ["blue", "green", "red", "nir"]
GSA_OPTIONS = FuseOptions(method="gsa")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A PAN, and an MS that covers part of it, so that their shapes alone would misalign them."""
    directory, scene = tmp_path_factory.mktemp("xarray"), make_scene(192, shift=(1, -0.5))
    pan = write_scene_raster(directory / "pan.tif", scene.pan, make_transform(1))
    ms = write_scene_raster(directory / "ms.tif", scene.ms[:, 2:, 5:], make_transform(4, 20, 8))
    pan, ms = (rioxarray.open_rasterio(path).load() for path in (pan, ms))
    return pan, ms.assign_coords(band=BAND_NAMES)


@pytest.fixture(scope="module")
def expected(images):
    pan, ms = images
    return fuse_arrays(pan.values, ms.values, Placement(4, 4, 20, 8), GSA_OPTIONS)[0]


def test_estimate_shift_arrays_aligns_by_coordinates(images):
    shift = estimate_shift_arrays(*images)
    assert (shift.dx, shift.dy) == pytest.approx((1, -0.5), abs=0.1)


LAYOUTS = {
    "as opened": lambda ms: ms,
    "bands last": lambda ms: ms.transpose("x", "y", "band"),
    "south up": lambda ms: ms.sortby("y"),
    "one date": lambda ms: ms.expand_dims(time=[np.datetime64("2020-01-01", "ns")]),
    "other names": lambda ms: ms.rename(x="longitude", y="latitude"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fuse_arrays_returns_pan_grid_and_ms_bands(images, expected, layout):
    pan, ms = images
    fused, _ = fuse_arrays(pan, LAYOUTS[layout](ms), options=GSA_OPTIONS)
    np.testing.assert_allclose(fused, expected, rtol=1e-5)
    assert fused.dims == ("band", "y", "x") and list(fused.band) == BAND_NAMES
    assert (fused.rio.crs, fused.rio.transform()) == (pan.rio.crs, pan.rio.transform())


def test_fuse_arrays_returns_dataset_of_selected_variables(images, expected):
    pan, ms = images
    options = FuseOptions(method="gsa", bands="nir,blue")
    fused, _ = fuse_arrays(pan, ms.to_dataset("band"), options=options)
    assert set(fused.data_vars) == {"nir", "blue"} and fused.rio.crs == pan.rio.crs
    np.testing.assert_allclose(fused.nir, expected[3], rtol=1e-5)


def test_fuse_arrays_masks_declared_fill_value(images):
    pan, ms = images
    ms = ms.copy().assign_attrs(_FillValue=700)
    ms[:, 10:14, 10:14] = 700
    fused, _ = fuse_arrays(pan, ms, options=GSA_OPTIONS)
    assert fused[:, 50:60, 64:74].isnull().all() and "_FillValue" not in fused.attrs


def test_fuse_arrays_detects_pixel_corner_coordinates(images, expected):
    def convert_to_stackstac(image):
        transform = image.rio.transform()
        image = image.assign_coords(x=image.x - transform.a / 2, y=image.y - transform.e / 2)
        return image.assign_attrs(transform=transform, spec="RasterSpec")

    fused, _ = fuse_arrays(*map(convert_to_stackstac, images), options=GSA_OPTIONS)
    np.testing.assert_allclose(fused, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("modify_ms", "message"),
    [
        (lambda ms: ms.rio.write_crs("EPSG:32634"), "CRS or the rotation of the MS differs"),
        (lambda ms: ms.drop_isel(x=7), "'x' is not evenly spaced"),
        (lambda ms: xarray.concat([ms, ms], "time"), "take one image"),
        (lambda ms: "ms.tif", "A str is not an array"),
    ],
)
def test_fuse_arrays_rejects_unalignable_input(images, modify_ms, message):
    with pytest.raises(SiupanError, match=message):
        fuse_arrays(images[0], modify_ms(images[1]))


def test_assess_arrays_requires_pan_coordinates(images, expected):
    pan, ms = images
    fused = xarray.DataArray(expected, {"y": pan.y, "x": pan.x}, ("band", "y", "x"))
    assert assess_arrays(pan, ms, fused).corrected.hqnr > 0.8
    with pytest.raises(SiupanError, match="coordinates of the fused array are not the PAN's"):
        assess_arrays(pan, ms, fused.assign_coords(x=pan.x + 3))


def test_fuse_arrays_aligns_rotated_grids_by_2d_coordinates(images, expected, tmp_path):
    rotation = Affine.rotation(30, (500_000, 5_000_000))
    transforms = {
        "pan.tif": rotation @ make_transform(1),
        "ms.tif": rotation @ make_transform(4, 20, 8),
    }
    pan, ms = (
        rioxarray.open_rasterio(write_scene_raster(tmp_path / name, image.values, transform)).load()
        for (name, transform), image in zip(transforms.items(), images, strict=True)
    )
    fused, _ = fuse_arrays(pan, ms, options=GSA_OPTIONS)
    np.testing.assert_allclose(fused, expected, rtol=1e-4)
    assert fused.rio.transform().almost_equals(transforms["pan.tif"]) and (fused.xc == pan.xc).all()
