"""`coregister`, `siupan coregister`, and `fuse` with `align_to`."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from rasterio.warp import Resampling, calculate_default_transform, reproject
from scenes import (
    UTM_CRS,
    make_reference_image,
    make_rpcs,
    make_scene,
    make_transform,
    read_raster,
    write_raster,
    write_scene_raster,
)
from scipy import ndimage

from siupan_core import (
    CoregisterOptions,
    FuseOptions,
    MismatchError,
    OutputOptions,
    SiupanError,
    coregister,
    fuse,
)
from siupan_core.cli import siupan
from siupan_core.registration import coregistration

SIZE = 192
GROUND = make_reference_image(SIZE, SIZE)
OTHER_GROUND = make_reference_image(SIZE, SIZE, seed=1)


def get_wave_shift(x, y):
    return 4.3 - 0.004 * y, -2.6 + 0.004 * x + 0.6 * np.sin((x + y / 2) / 60)


def displace_image(image, get_shift):
    """Return the image whose pixel (x, y) must move by `get_shift(x, y)` to lie on `image`."""
    y, x = np.indices(image.shape[1:], float)
    dx, dy = get_shift(x, y)
    return np.stack([ndimage.map_coordinates(b, (y + dy, x + dx), mode="reflect") for b in image])


def read_vector_errors(path, get_shift):
    """Return each vector's distance from `get_shift` at its start, in meters."""
    features = json.loads(path.read_text())["features"]
    lines = np.array([feature["geometry"]["coordinates"] for feature in features])
    starts, ends = (np.array(~make_transform(1) @ lines[:, i].T) for i in (0, 1))
    return np.hypot(*(ends - starts - np.reshape(get_shift(*starts - 0.5), (2, -1))))


@pytest.fixture
def run_coregister(tmp_path):
    """A function that writes two arrays on one grid, unless they are paths, and registers them."""

    def run(reference, target, **options):
        paths = [
            write_scene_raster(tmp_path / f"{name}.tif", image, make_transform(1))
            if isinstance(image, np.ndarray)
            else image
            for name, image in (("reference", reference), ("target", target))
        ]
        options = CoregisterOptions(**options)
        return coregister(*paths, tmp_path / "out.tif", options, vectors=tmp_path / "shifts.json")

    return run


def test_coregister_corrects_shift_rotation_and_wave(run_coregister, tmp_path):
    result = run_coregister(
        GROUND[:3].mean(0, keepdims=True), displace_image(GROUND, get_wave_shift)
    )

    assert np.median(read_vector_errors(tmp_path / "shifts.json", get_wave_shift)) < 0.04
    assert (result.dx, result.map_dx) == pytest.approx((3.92, 3.92), abs=0.05)
    assert result.map_dy == pytest.approx(-result.dy)
    assert result.shift_meters == pytest.approx(np.hypot(result.dx, result.dy), rel=1e-3)
    assert 0 < result.residual_meters < 0.05 and result.matched > 0.95
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert (dataset.transform, dataset.dtypes[0]) == (make_transform(1), "uint16")
    corrected = read_raster(tmp_path / "out.tif")
    assert np.isnan(corrected[:, :, :3]).all()  # the target does not reach these columns
    assert np.sqrt(np.mean((corrected - GROUND)[:, 8:-8, 8:-8] ** 2)) < 0.08 * GROUND.std()


def test_coregister_ignores_cloud_and_changed_ground(run_coregister, tmp_path):
    changed = GROUND.copy()
    changed[:, :, 120:] = OTHER_GROUND[:, :, 120:]
    changed[:, 40:64, 30:54] = GROUND[:, 42:66, 31:55]  # a roof, displaced by parallax
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(SIZE, SIZE)), 10)
    opacity = (noise / noise.std() - 0.7).clip(0, 1)
    changed += opacity * (4000 - changed)
    result = run_coregister(GROUND, displace_image(changed, lambda x, y: (3.4, -1.7)))

    assert (result.dx, result.dy) == pytest.approx((3.4, -1.7), abs=0.05)
    assert read_vector_errors(tmp_path / "shifts.json", lambda x, y: (3.4, -1.7)).max() < 0.25
    assert 0.4 < result.matched < 0.7


def test_coregister_measures_large_scene_once_for_uniform_shift(run_coregister, monkeypatch):
    spy = Mock(wraps=coregistration._measure_chunk)
    monkeypatch.setattr(coregistration, "_measure_chunk", spy)
    monkeypatch.setattr(coregistration, "CHUNK_SIZE", 64)
    monkeypatch.setattr(coregistration, "MAX_WINDOW_COUNT", 3)
    result = run_coregister(GROUND[:1], displace_image(GROUND, lambda x, y: (3.2, -1.9)))
    assert (result.dx, result.dy) == pytest.approx((3.2, -1.9), abs=0.03)
    assert spy.call_count < 2 * 9


def test_coregister_does_not_fit_local_shifts_to_noise(run_coregister):
    result = run_coregister(GROUND + OTHER_GROUND[::-1, ::-1], GROUND + OTHER_GROUND)
    assert result.local_range < 0.3


@pytest.mark.parametrize("no_local_shifts", [False, True])
def test_coregister_follows_hill_unless_no_local_shifts(no_local_shifts, run_coregister, tmp_path):
    def get_hill_shift(x, y):
        return 5 * np.exp(-((x - 96) ** 2 + (y - 96) ** 2) / 3200), 0 * y

    target = displace_image(GROUND, get_hill_shift)
    result = run_coregister(GROUND, target, no_local_shifts=no_local_shifts)
    error = np.quantile(read_vector_errors(tmp_path / "shifts.json", get_hill_shift), 0.9)
    assert error > 0.5 if no_local_shifts else error < 0.15
    assert (result.matched < 0.9) == no_local_shifts


def test_coregister_finds_rotation_from_few_tie_points(run_coregister):
    def get_rotation_shift(x, y):
        shift = (1.03 * np.exp(1j * np.radians(3)) - 1) * (x - 95.5 + 1j * (y - 95.5))
        return shift.real + 20, shift.imag

    change = np.kron([[0, 2, 0], [2, 2, 2], [2, 0, 2]], np.ones((64, 64)))
    changed = GROUND[:1] + change * (OTHER_GROUND[:1] - 500)
    result = run_coregister(GROUND[:1], displace_image(changed, get_rotation_shift))
    assert (result.rotation, result.scale) == pytest.approx((3, 1.03), rel=0.03)


def test_coregister_retries_with_larger_pixels_for_blurry_reference(run_coregister):
    blurred = ndimage.gaussian_filter(GROUND[:1], (0, 4, 4))
    blurred += np.random.default_rng(0).normal(0, 10, blurred.shape)
    result = run_coregister(blurred, np.roll(GROUND[:1], 5, 2))
    assert (result.dx, result.dy) == pytest.approx((-5, 0), abs=0.5)


def test_coregister_maps_target_that_has_only_rpcs(run_coregister, tmp_path):
    rpcs, image = make_rpcs(SIZE, shear=0.02), GROUND[:1].astype("float32")
    target = write_raster(tmp_path / "raw.tif", image, rpcs=rpcs)
    (east,), (north,) = rasterio.warp.transform("EPSG:4326", UTM_CRS, [15], [45])
    grid = rasterio.Affine(1, 0, round(east) - 64, 0, -1, round(north) + 64)
    expected, profile = np.zeros((1, 128, 128), "float32"), {"rpcs": rpcs, "src_crs": "EPSG:4326"}
    profile |= {"dst_transform": grid, "dst_crs": UTM_CRS, "RPC_HEIGHT": rpcs.height_off}
    reproject(image, expected, resampling=Resampling.lanczos, tolerance=0, **profile)
    moved = grid @ rasterio.Affine.translation(4, -3)
    result = run_coregister(write_raster(tmp_path / "map.tif", expected, moved), target)

    assert (result.map_dx, result.map_dy) == pytest.approx((4, 3), abs=0.05)
    with rasterio.open(tmp_path / "out.tif") as dataset:
        assert (dataset.crs, dataset.rpcs) == (UTM_CRS, None)
        actual = np.zeros_like(expected)
        reproject(
            rasterio.band(dataset, 1),
            actual,
            dst_transform=moved,
            dst_crs=UTM_CRS,
            resampling=Resampling.lanczos,
        )
    assert (actual - expected).std() < 0.1 * expected.std()


def test_coregister_ignores_masked_ground(run_coregister, tmp_path):
    target = GROUND.copy()
    target[:, :, :128] = np.roll(GROUND, 3, 1)[:, :, :128]
    mask = np.zeros((1, SIZE, SIZE), np.uint8)
    mask[:, :, :128] = 1
    mask_path = write_raster(tmp_path / "mask.tif", mask, make_transform(1))
    result = run_coregister(GROUND, target, mask=mask_path)
    assert (result.dx, result.dy, result.local_range) == pytest.approx((0, 0, 0), abs=0.02)


def write_basemap(path, image, pixel_size):
    """Write `image` in Web Mercator, with another tone curve."""
    size, profile = image.shape[:0:-1], {"src_transform": make_transform(1), "src_crs": UTM_CRS}
    bounds = rasterio.transform.array_bounds(*image.shape[1:], make_transform(1))
    transform, width, height = calculate_default_transform(
        UTM_CRS, "EPSG:3857", *size, *bounds, resolution=pixel_size
    )
    values = np.zeros((len(image), height, width), np.float32)
    profile |= {"dst_transform": transform, "dst_crs": "EPSG:3857"}
    reproject(np.sqrt(image), values, resampling=Resampling.lanczos, tolerance=0, **profile)
    return write_raster(path, values, transform, crs="EPSG:3857", nodata=0)


@pytest.mark.parametrize("pixel_size", [0.6, 4])
def test_coregister_keeps_whole_target_for_other_crs_and_pixel_size(
    pixel_size, run_coregister, tmp_path
):
    reference = write_basemap(tmp_path / "basemap.tif", GROUND[:3], pixel_size)
    target = write_scene_raster(tmp_path / "target.tif", GROUND, make_transform(1, 30.4, -21.7))
    result = run_coregister(reference, target)

    assert (result.dx, result.dy) == pytest.approx((-30.4, 21.7), abs=0.1)
    assert np.isfinite(read_raster(tmp_path / "out.tif")[0]).sum() == pytest.approx(
        SIZE**2, rel=0.01
    )


def test_coregister_copies_class_codes_and_band_nodata_onto_reference_pixels(
    run_coregister, tmp_path
):
    codes = np.array([0, 7, 2**31 + 1])[np.indices((SIZE, SIZE)).sum(0) // 24 % 3]
    values = np.concatenate([GROUND.round(), codes[None]]).astype(np.uint32)
    values[0, 50:60, 50:60] = 1
    target = write_raster(tmp_path / "target.tif", values, make_transform(1, 5.3, 2.6), nodata=1)
    run_coregister(GROUND, target)

    with rasterio.open(tmp_path / "out.tif") as dataset:
        window = rasterio.windows.from_bounds(
            *rasterio.transform.array_bounds(SIZE, SIZE, make_transform(1)), dataset.transform
        )
        assert (window.col_off, window.row_off) == pytest.approx(
            window.round_offsets(pixel_precision=3).flatten()[:2]
        )
        corrected = dataset.read(window=window, masked=True)
    assert (corrected[4].filled(1) == codes).all()
    assert (corrected.mask == (values == 1)).all()
    assert np.abs(corrected[:4] - GROUND).max() < 0.2 * GROUND.std()


def test_coregister_does_not_depend_on_thread_count(run_coregister, tmp_path):
    ground = np.concatenate([GROUND, OTHER_GROUND], 2)[:1, :96]
    target, outputs = displace_image(ground, get_wave_shift), []
    for threads in (1, 3):
        run_coregister(ground, target, threads=threads)
        outputs.append(read_raster(tmp_path / "out.tif"))
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize(
    ("image", "transform", "error_class", "message"),
    [
        (OTHER_GROUND, make_transform(1), MismatchError, "match nowhere"),
        (0 * GROUND + 500, make_transform(1), MismatchError, "match nowhere"),
        (OTHER_GROUND[:, :12], make_transform(1), MismatchError, "match nowhere"),
        (GROUND, make_transform(1, 1000), SiupanError, "do not overlap"),
        (GROUND, None, SiupanError, "is georeferenced"),
    ],
)
def test_coregister_raises_and_writes_nothing_for_unusable_reference(
    image, transform, error_class, message, run_coregister, tmp_path
):
    reference = write_scene_raster(tmp_path / "reference.tif", image, transform)
    with pytest.raises(error_class, match=message):
        run_coregister(reference, GROUND)
    assert {path.name for path in tmp_path.iterdir()} == {"reference.tif", "target.tif"}


def test_command_registers_images_without_georeferencing(tmp_path):
    images = {"first": GROUND[:1, :96, :96], "second": GROUND[:1, 3:99, 5:101]}
    paths = [str(write_scene_raster(tmp_path / f"{k}.tif", v, None)) for k, v in images.items()]
    arguments = ["coregister", *paths, "-o", str(tmp_path / "out.tif"), "--json"]
    result = json.loads(CliRunner().invoke(siupan, arguments).output.splitlines()[-1])
    assert (result["dx"], result["dy"]) == pytest.approx((5, 3), abs=0.02)
    assert result["shift_meters"] is None

    refused = CliRunner().invoke(siupan, ["coregister", *paths, "-o", paths[0]])
    assert refused.exit_code == 1 and "input" in refused.output


def test_fuse_aligns_to_basemap_independently_of_extent(tmp_path):
    scene = make_scene(SIZE)
    pair = [
        write_scene_raster(tmp_path / f"{size}.tif", image, make_transform(size, 9.3, -6.6))
        for image, size in ((scene.pan, 1), (scene.ms, 4))
    ]
    basemap = write_basemap(tmp_path / "basemap.tif", scene.reference[:3], 2.5)
    extent = rasterio.transform.array_bounds(64, 64, make_transform(1, 32, 32))
    for name, options in (("full", {}), ("part", {"extent": extent})):
        options = FuseOptions(method="gsa"), OutputOptions(align_to=basemap, **options)
        result = fuse(*pair, tmp_path / f"{name}.tif", *options)

    alignment = result.alignment
    assert (alignment.map_dx, alignment.map_dy) == pytest.approx((-9.3, -6.6), abs=0.1)
    part = read_raster(tmp_path / "part.tif")
    with rasterio.open(tmp_path / "full.tif") as dataset:
        assert (dataset.read(window=dataset.window(*extent)) == part).all()
    error = part.mean(0) - scene.pan[0, 32:96, 32:96]
    assert error.std() < 0.2 * scene.pan.std()
    with pytest.raises(SiupanError, match="input"):
        fuse(*pair, basemap, *options)
