"""Alignment of the MS and of other images with the PAN grid, and coordinate conversions."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import Resampling
from scenes import (
    UTM_CRS,
    compute_surface_error,
    evaluate_surface,
    get_valid_mask,
    make_noise,
    make_pixel_centers,
    make_rpcs,
    make_transform,
    open_without_warnings,
    read_in_tiles,
    write_noise_pair,
    write_raster,
)

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.image.box import Box
from siupan_core.image.pair import Placement
from siupan_core.raster.grid import Grid
from siupan_core.raster.inputs import open_pair
from siupan_core.raster.outputs import write_shift_vectors
from siupan_core.raster.stack import open_image

pytestmark = pytest.mark.filterwarnings("error::siupan_core.errors.SiupanWarning")
PAN_SIZE = 160


@pytest.fixture
def pan(tmp_path):
    return write_raster(tmp_path / "pan.tif", make_noise(1, PAN_SIZE), make_transform(1))


def simulate_ms(transform, size, crs=UTM_CRS):
    """Sample `evaluate_surface` at the pixel centers of an MS with `transform`."""
    x, y = transform @ make_pixel_centers(size, size)
    x, y = np.reshape(warp.transform(crs, UTM_CRS, x.ravel(), y.ravel()), (2, size, size))
    return evaluate_surface(x - 500_000, 5_000_000 - y)[None].astype("float32")


def make_rotated_transform(degrees, size):
    """Return a geotransform with 4 m pixels, rotated about the PAN's center."""
    cos, sin = 4 * np.cos(np.radians(degrees)), 4 * np.sin(np.radians(degrees))
    x, y = (
        500_000 + PAN_SIZE / 2 - (cos + sin) * size / 2,
        5_000_000 - PAN_SIZE / 2 - (sin - cos) * size / 2,
    )
    return Affine(cos, sin, x, sin, -cos, y)


def make_corner_gcps(size, extent_meters=PAN_SIZE):
    return [
        GroundControlPoint(
            v * size, u * size, 500_000 + u * extent_meters, 5_000_000 - v * extent_meters
        )
        for u in (0, 1)
        for v in (0, 1)
    ]


@settings(max_examples=25)
@given(
    ratios=st.tuples(*[st.integers(15, 160).map(lambda n: n / 10)] * 2),
    corner=st.tuples(*[st.integers(-100, 900).map(lambda n: n / 10)] * 2),
    flips=st.tuples(st.booleans(), st.booleans()),
)
def test_open_pair_applies_scale_offset_and_flips_without_resampling(
    tmp_path_factory, ratios, corner, flips
):
    directory, ms = tmp_path_factory.mktemp("pair"), make_noise(2, 20, 30)
    a, _, c, _, e, f = make_transform(ratios[0], *corner, pixel_y=ratios[1])[:6]
    stored = ms
    if flips[0]:
        stored, a, c = stored[..., ::-1], -a, c + 30 * a
    if flips[1]:
        stored, e, f = stored[:, ::-1], -e, f + 20 * e
    pan = write_raster(directory / "pan.tif", make_noise(1, PAN_SIZE), make_transform(1))
    with open_pair(
        pan, [write_raster(directory / "ms.tif", stored, Affine(a, 0, c, 0, e, f))]
    ) as pair:
        assert list(vars(pair.placement).values()) == pytest.approx([*ratios, *corner], abs=1e-3)
        assert np.array_equal(read_in_tiles(pair.ms, 7)[0], ms)
        assert not pair.footprint_assumed


@pytest.mark.parametrize("degrees", [0.5, 30, 90, 200])
def test_open_pair_warps_rotated_ms(pan, degrees):
    transform = make_rotated_transform(degrees, 64)
    ms = write_raster(pan.with_name("ms.tif"), simulate_ms(transform, 64), transform)
    with open_pair(pan, [ms]) as pair:
        assert pair.placement.ratio == 4
        assert compute_surface_error(pair) < 5  # an error of 0.25 PAN pixels gives 15


def test_open_pair_warps_ms_in_geographic_crs(tmp_path):
    # Far from the central meridian, so that grid north differs from true north.
    utm = CRS.from_proj4("+proj=tmerc +lon_0=15 +x_0=200000 +k=0.9996 +datum=WGS84")
    pan = write_raster(tmp_path / "pan.tif", make_noise(1, PAN_SIZE), make_transform(1), crs=utm)
    (west,), (north,) = warp.transform(utm, "EPSG:4326", [499_970], [5_000_030])
    transform = Affine(5e-5, 0, west, 0, -3.6e-5, north)
    column, row = make_pixel_centers(60, 60)
    x, y = warp.transform(
        "EPSG:4326", utm, (west + 5e-5 * column).ravel(), (north - 3.6e-5 * row).ravel()
    )
    values = evaluate_surface(np.array(x) - 500_000, 5_000_000 - np.array(y)).reshape(1, 60, 60)
    with open_pair(
        pan, [write_raster(tmp_path / "ms.tif", values, transform, crs="EPSG:4326")]
    ) as pair:
        assert compute_surface_error(pair) < 5


def test_warped_image_has_no_fringe_and_is_independent_of_tiling(pan):
    ms = np.stack([np.full((64, 64), 700), make_noise(1, 64)[0]]).astype("int16")
    ms[:, 20:30, 25:40] = -9999
    path = write_raster(pan.with_name("ms.tif"), ms, make_rotated_transform(20, 64), nodata=-9999)
    with open_without_warnings(path, "r+") as dataset:
        dataset.set_band_description(1, "red")  # an unnamed constant band is copied, not warped
    with open_pair(pan, [path]) as pair:
        block = pair.ms.read(pair.ms.box)
        values, valid = read_in_tiles(pair.ms, 13)
    assert valid.sum() == pytest.approx(64 * 64 - 150, abs=15)
    assert block.values[0][valid] == pytest.approx(700, abs=0.01)
    assert np.array_equal(valid, block.valid)
    assert np.array_equal(values, block.values)


@pytest.mark.parametrize("shear", [0, 0.08])
def test_open_pair_aligns_by_rpcs(tmp_path, shear):
    pan = write_raster(tmp_path / "pan.tif", make_noise(1, PAN_SIZE), rpcs=make_rpcs(PAN_SIZE))
    x, y = (4 * position for position in make_pixel_centers(40, 40))
    values = evaluate_surface(x + shear * (y - PAN_SIZE / 2), y)[None]
    with open_pair(
        pan, [write_raster(tmp_path / "ms.tif", values, rpcs=make_rpcs(40, shear))]
    ) as pair:
        assert compute_surface_error(pair) < (5 if shear else 0.01)
        assert not pair.footprint_assumed


def test_open_pair_aligns_by_gcps(tmp_path):
    pan = write_raster(
        tmp_path / "pan.tif", make_noise(1, PAN_SIZE), gcps=make_corner_gcps(PAN_SIZE), crs=UTM_CRS
    )
    ms = write_raster(
        tmp_path / "ms.tif",
        make_noise(3, 40),
        gcps=make_corner_gcps(40, extent_meters=120),
        crs=UTM_CRS,
    )
    with open_pair(pan, [ms]) as pair:
        assert pair.placement == Placement(3, 3)


@settings(max_examples=25)
@given(
    kind=st.sampled_from(["transform", "gcps", "rpcs", "none"]),
    placement=st.builds(Placement, *[st.floats(1, 8)] * 2, *[st.floats(-20, 50)] * 2),
)
def test_derive_grid_preserves_map_coordinates(kind, placement):
    georeferencing = {
        "transform": make_rotated_transform(30, 40),
        "gcps": make_corner_gcps(PAN_SIZE),
        "rpcs": make_rpcs(PAN_SIZE),
    }
    parent = Grid(
        Box(0, 0, PAN_SIZE, PAN_SIZE), **{k: v for k, v in georeferencing.items() if k == kind}
    )
    parent_pixels = parent.derive_grid(placement, (9, 9)).transform_pixels(
        parent, np.array([[2.0, 7.0]])
    )
    expected = placement.left + 2 * placement.ratio_x, placement.top + 7 * placement.ratio_y
    assert parent_pixels[0] == pytest.approx(expected, abs=0.01)


INVALID_GCPS = [*make_corner_gcps(40)[:3], GroundControlPoint(0, 0, 15, 45)]


@pytest.mark.parametrize(
    ("pan_profile", "ms_profile"),
    [
        ({}, {}),
        ({"transform": make_transform(1)}, {}),
        ({}, {"transform": make_transform(4)}),
        ({"transform": make_transform(1)}, {"transform": make_transform(1)}),
        ({"transform": make_transform(1)}, {"transform": Affine(4, 0, 0, 0, -4, 0), "crs": None}),
        ({"rpcs": make_rpcs(PAN_SIZE)}, {}),
        ({"rpcs": make_rpcs(PAN_SIZE)}, {"rpcs": make_rpcs(PAN_SIZE)}),
        ({"gcps": INVALID_GCPS, "crs": "EPSG:4326"},) * 2,
    ],
)
def test_open_pair_warns_and_assumes_equal_footprints_without_georeferencing(
    tmp_path, pan_profile, ms_profile
):
    pan = write_raster(tmp_path / "pan.tif", make_noise(1, PAN_SIZE), **pan_profile)
    ms = write_raster(tmp_path / "ms.tif", make_noise(3, 40), **ms_profile)
    with pytest.warns(SiupanWarning, match="same ground"), open_pair(pan, [ms]) as pair:
        assert (pair.placement, pair.footprint_assumed) == (Placement(4, 4), True)


def test_open_pair_aligns_centers_for_landsat_sizes(tmp_path):
    pan, ms = (
        write_raster(tmp_path / "pan.tif", make_noise(1, 79)),
        write_raster(tmp_path / "ms.tif", make_noise(3, 40)),
    )
    with pytest.warns(SiupanWarning, match="no georeferencing"), open_pair(pan, [ms]) as pair:
        assert pair.placement == Placement(2, 2, -0.5, -0.5)


def test_open_pair_aligns_by_geotransform_without_crs(tmp_path):
    pan = write_raster(
        tmp_path / "pan.tif", make_noise(1, PAN_SIZE), Affine(1, 0, 0.5, 0, -1, -0.5), crs=None
    )
    ms = write_raster(tmp_path / "ms.tif", make_noise(3, 40), Affine(4, 0, 1, 0, -4, -1), crs=None)
    with open_pair(pan, [ms]) as pair:
        assert pair.placement == Placement(4, 4, 0.5, 0.5)


def test_open_pair_treats_local_crs_as_missing(pan):
    ms = write_raster(
        pan.with_name("ms.tif"),
        make_noise(3, 40),
        make_transform(4, 2),
        crs='LOCAL_CS["Arbitrary"]',
    )
    with pytest.warns(SiupanWarning, match="no CRS"), open_pair(pan, [ms]) as pair:
        assert pair.placement == Placement(4, 4, 2, 0)


@pytest.mark.parametrize("kernel", ["nearest", "bilinear", "cubic"])
@pytest.mark.parametrize("ratio", [2, 3, 4, 6])
def test_open_pair_restores_native_resolution_of_upsampled_ms(tmp_path, ratio, kernel):
    ms = 20 * make_noise(3, 60)
    with open_without_warnings(write_raster(tmp_path / "small.tif", ms)) as native_dataset:
        upsampled = native_dataset.read(out_shape=(60 * ratio,) * 2, resampling=Resampling[kernel])
    crop_offset = ratio // 3  # so that the native grid does not start at the image origin
    upsampled = upsampled[:, crop_offset:, crop_offset:]
    pan = write_raster(tmp_path / "pan.tif", make_noise(1, upsampled.shape[1]), make_transform(1))
    with (
        pytest.warns(SiupanWarning, match="upsampled"),
        open_pair(pan, [write_raster(tmp_path / "ms.tif", upsampled, make_transform(1))]) as pair,
    ):
        assert pair.placement == Placement(ratio, ratio, -crop_offset, -crop_offset)
        error = (pair.ms.read(pair.ms.box).values - ms)[:, 2:-2, 2:-2].std() / ms.std()
    assert error <= {"nearest": 0, "bilinear": 0.35, "cubic": 0.1}[kernel]


@pytest.mark.parametrize(
    ("values", "profile", "message"),
    [
        (make_noise(3, 40), {"transform": make_transform(4, 100_000)}, "do not overlap"),
        (make_noise(3, 40), {"transform": make_transform(4, PAN_SIZE)}, "do not overlap"),
        (
            make_noise(3, 40),
            {"transform": make_transform(4), "crs": "EPSG:32756"},
            "do not overlap",
        ),
        (make_noise(3, 40), {"transform": make_transform(4), "crs": "EPSG:4326"}, "do not overlap"),
        (make_noise(3, 8), {"transform": make_transform(20)}, "outside the range"),
        (make_noise(1, 400), {"transform": make_transform(0.4)}, "swap"),
        (make_noise(3, PAN_SIZE, seed=1), {"transform": make_transform(1)}, "nothing to sharpen"),
        (make_noise(3, 40, 25), {}, "cannot cover the same ground"),
    ],
)
def test_open_pair_rejects_incompatible_ms(pan, values, profile, message):
    ms = write_raster(pan.with_name("ms.tif"), values, **profile)
    with pytest.raises(SiupanError, match=message) as error, open_pair(pan, [ms]):
        pass
    assert "ms.tif" in str(error.value)


def test_scene_converts_extent_and_shift_in_map_units(tmp_path):
    with open_pair(*write_noise_pair(tmp_path)) as pair:
        assert pair.get_extent_box(500_010.5, 4_999_970, 600_000, 4_999_995) == Box(5, 10, 30, 64)
        assert pair.to_map_shift(1.5, 2) == (1.5, -2)
        with pytest.raises(SiupanError, match=r"outside.*500000 to 500064"):
            pair.get_extent_box(0, 0, 10, 10)
        with pytest.raises(SiupanError, match="empty"):
            pair.get_extent_box(10, 0, 0, 10)


def test_get_extent_box_uses_qgis_coordinates_without_georeferencing(tmp_path):
    pan, ms = (
        write_raster(tmp_path / "pan.tif", make_noise(1, 64)),
        write_raster(tmp_path / "ms.tif", make_noise(3, 16)),
    )
    with pytest.warns(SiupanWarning, match="no georeferencing"), open_pair(pan, [ms]) as pair:
        assert pair.get_extent_box(10, -30, 20, -5) == Box(5, 10, 30, 20)
        assert pair.to_map_shift(1, 1) is None


def test_write_shift_vectors_ends_lines_at_points(tmp_path):
    with open_pair(*write_noise_pair(tmp_path)) as pair:
        write_shift_vectors(tmp_path / "shifts.geojson", pair, [[10, 20]], [[3, 4]])
    layer = json.loads((tmp_path / "shifts.geojson").read_text())
    (line,) = layer["features"]
    assert line["geometry"]["coordinates"] == [[500_007, 4_999_984], [500_010, 4_999_980]]
    assert line["properties"] == {"dx": 3, "dy": 4, "length": 5}
    assert CRS.from_user_input(layer["crs"]["properties"]["name"]) == CRS.from_user_input(UTM_CRS)


def test_align_to_pan_crops_image_on_same_grid(tmp_path):
    values = make_noise(4, 70, 30)
    other = write_raster(tmp_path / "other.tif", values, make_transform(1, 40, -2))
    with open_pair(*write_noise_pair(tmp_path)) as pair, open_image([other]) as image:
        aligned, box = pair.align_to_pan(image)
        assert box == Box(0, 40, 64, 64)
        assert np.array_equal(aligned.read(aligned.box).values, values[:, 2:66, :24])


def test_align_to_pan_warns_and_resamples_image_on_other_grid(tmp_path):
    transform = make_transform(0.99, -4.3, -4.6)
    other = write_raster(tmp_path / "other.tif", simulate_ms(transform, 80), transform)
    with open_pair(*write_noise_pair(tmp_path)) as pair, open_image([other]) as image:
        with pytest.warns(SiupanWarning, match="resampled"):
            aligned, box = pair.align_to_pan(image)
        block = aligned.read(aligned.box)
    assert box == Box(0, 0, 64, 64)
    assert get_valid_mask(block).all()
    assert block.values[0] == pytest.approx(evaluate_surface(*make_pixel_centers(64, 64)), abs=2)


def test_open_pair_aligns_global_ms_like_its_crop(tmp_path):
    pan = write_raster(tmp_path / "pan.tif", make_noise(1, 64), make_transform(200))
    step, window, values = 1 / 120, ((5370, 5410), (23380, 23440)), make_noise(2, 40, 60)
    profile = {"driver": "GTiff", "count": 2, "dtype": "uint16", "crs": "EPSG:4326", "nodata": 0}
    profile |= {"width": 43200, "height": 21600, "tiled": True, "sparse_ok": True}
    with open_without_warnings(
        tmp_path / "world.tif", "w", transform=Affine(step, 0, -180, 0, -step, 90), **profile
    ) as world:
        world.write(values, window=window)
        crop = write_raster(
            tmp_path / "crop.tif",
            values,
            Affine(step, 0, 23380 * step - 180, 0, -step, 90 - 5370 * step),
            crs=world.crs,
        )
    samples = []
    for ms in (tmp_path / "world.tif", crop):
        with open_pair(pan, [ms]) as pair:
            placement = pair.placement
            top = int((32 - placement.top) / placement.ratio_y)
            left = int((32 - placement.left) / placement.ratio_x)
            samples.append(pair.ms.read(Box(top, left, top + 1, left + 1).add_margin(5)).values)
    assert samples[0].min() > 0
    assert samples[0] == pytest.approx(samples[1], abs=0.5)


def test_scene_converts_extent_and_point_from_other_crs(tmp_path):
    (west, east), (south, north) = warp.transform(
        UTM_CRS, "EPSG:4326", [500_010.5, 500_019.5], [4_999_970.5, 4_999_994.5]
    )
    with open_pair(*write_noise_pair(tmp_path)) as pair:
        assert pair.get_extent_box(west, south, east, north, "EPSG:4326") == Box(5, 10, 30, 20)
        assert pair.get_pixel_index(west, south, "EPSG:4326") == (10, 29)
        with pytest.raises(SiupanError, match="outside"):
            pair.get_pixel_index(west, south)
        with pytest.raises(SiupanError, match="such as EPSG"):
            pair.get_pixel_index(west, south, "nonsense")


def test_open_pair_aligns_crops_by_pixel_offsets(tmp_path):
    pan = write_raster(
        tmp_path / "pan.tif", make_noise(1, 100), Affine.translation(5000, 4000), crs=None
    )
    ms = write_raster(
        tmp_path / "ms.tif", make_noise(3, 35), Affine.translation(1245, 994), crs=None
    )
    with pytest.warns(SiupanWarning, match="ratio of 4"), open_pair(pan, ms) as pair:
        assert pair.placement == Placement(4, 4, -20, -24) and pair.footprint_assumed


def test_open_pair_ignores_pixel_offsets_without_integer_ratio(tmp_path):
    pan = write_raster(tmp_path / "a.tif", make_noise(1, 100), Affine.translation(60, 60), crs=None)
    ms = write_raster(tmp_path / "b.tif", make_noise(3, 25), Affine.translation(20, 20), crs=None)
    with pytest.warns(SiupanWarning, match="same ground"), open_pair(pan, ms) as pair:
        assert pair.placement == Placement(4, 4)


def test_open_pair_does_not_mistake_crop_rows_for_upsampling(pan):
    rows, columns = np.indices((PAN_SIZE, PAN_SIZE))
    crops = make_noise(3, PAN_SIZE) + 200.0 * (rows % 5 == 0) + 200 * (columns % 5 == 0)
    write_raster(pan, crops.mean(0, keepdims=True), make_transform(1))
    ms = write_raster(pan.with_name("ms.tif"), crops, make_transform(1))
    with pytest.raises(SiupanError, match="nothing to sharpen"), open_pair(pan, ms):
        pass


def test_open_pair_uses_shorter_period_if_axes_disagree(pan):
    values = make_noise(3, 20, 40).repeat(8, 1).repeat(4, 2)
    ms = write_raster(pan.with_name("ms.tif"), values, make_transform(1))
    with pytest.warns(SiupanWarning, match="upsampled"), open_pair(pan, ms) as pair:
        assert pair.placement == Placement(4, 4)


def test_open_pair_finds_period_of_replication_at_fractional_ratio(pan):
    indices = (np.arange(PAN_SIZE) / 3.2).astype(int)
    values = make_noise(3, 50)[:, indices][..., indices]
    ms = write_raster(pan.with_name("ms.tif"), values, make_transform(1))
    with pytest.warns(SiupanWarning, match="upsampled"), open_pair(pan, ms) as pair:
        assert pair.placement.ratio == pytest.approx(3.2, abs=0.01)


@pytest.mark.parametrize("crs", ["+proj=eqc +R=3396190", "EPSG:4326"], ids=["Mars", "mislabeled"])
def test_get_pixel_size_meters_is_unknown_off_the_earth(crs):
    grid = Grid(Box(0, 0, 8, 8), make_transform(1), CRS.from_user_input(crs))
    assert grid.get_pixel_size_meters() is None
