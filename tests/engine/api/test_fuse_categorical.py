"""Class codes reach every output exactly, and have no effect on the spectral bands."""

import json
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import rioxarray
from rasterio.vrt import WarpedVRT
from scenes import make_scene, make_transform, read_raster, write_raster, write_scene_pair
from scipy import ndimage

from siupan_core import (
    FuseOptions,
    OutputOptions,
    SiupanError,
    SiupanWarning,
    assess,
    estimate_shift,
    fuse,
    fuse_arrays,
)
from siupan_core.raster.inputs import open_pair
from siupan_core.registration.serialization import load_registration, serialize_registration

SCENE = make_scene(160, shift=(4, -4))
MS = SCENE.ms.round().astype("uint16")
SMOOTH = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 40)), 3)
CLASSES = np.digitize(SMOOTH, np.quantile(SMOOTH, [0.5, 0.7, 0.9]))[None]
OPTIONS = FuseOptions(method="gsa", shift=(4, -4))


def upsample_codes(codes, ratio=4):
    """Return `codes` on the PAN grid, moved by the scene's shift and with replicated edges."""
    rows, columns = (
        ((np.arange(160) - shift) // ratio).clip(0, 160 // ratio - 1) for shift in (-4, 4)
    )
    return codes[:, rows][..., columns]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_scene_pair(tmp_path_factory.mktemp("pair"), SCENE)


@pytest.fixture(scope="module")
def spectral_fusion(pair):
    fuse(*pair, path := pair[0].with_name("fused.tif"), OPTIONS)
    return read_raster(path)


def write_stack(directory, codes, **profile):
    """Write the MS with `codes` as its first band."""
    values = np.concatenate([codes, MS.astype(codes.dtype)])
    return write_raster(directory / "stack.tif", values, make_transform(4), **profile)


@pytest.mark.parametrize(
    ("dtype", "first_code"), [("uint16", 0), ("uint32", 2**32 - 4), ("int64", -(2**60) - 1)]
)
def test_fuse_copies_codes_without_changing_spectral_bands(
    tmp_path, output_path, pair, spectral_fusion, dtype, first_code
):
    codes = (CLASSES + first_code).astype(dtype)
    result = fuse(pair[0], write_stack(tmp_path, codes), output_path, OPTIONS)
    with rasterio.open(output_path) as dataset:
        assert np.array_equal(dataset.read([1]), upsample_codes(codes))
        assert dataset.tags(1)["LAYER_TYPE"] == "thematic"
    assert np.array_equal(read_raster(output_path)[1:], spectral_fusion, equal_nan=True)
    assert [band.treatment for band in result.bands] == ["nearest"] + ["sharpened"] * 4
    assert len(result.band_shifts) == 5


def test_fuse_confines_nodata_class_to_its_band(tmp_path, output_path, pair, spectral_fusion):
    codes = (CLASSES > 1).astype("uint16")
    fuse(pair[0], write_stack(tmp_path, codes, nodata=0), output_path, OPTIONS)
    fused = read_raster(output_path)
    assert np.array_equal(fused[:1] == 1, upsample_codes(codes))
    assert np.array_equal(np.isnan(fused[1:]), np.isnan(spectral_fusion))


@pytest.mark.parametrize("ratio", [4, 8])
def test_fuse_keeps_code_that_is_nodata_in_other_files(tmp_path, output_path, pair, ratio):
    codes = np.uint16([0, 1, 65534, 65535])[CLASSES[:, :: ratio // 4, :: ratio // 4]]
    ms_values = np.where(np.arange(40) < 5, 0, MS)
    paths = [
        write_raster(tmp_path / "ms.tif", ms_values, make_transform(4), nodata=0),
        write_raster(tmp_path / "extra.tif", codes, make_transform(ratio)),
    ]
    fuse(pair[0], paths, output_path, OPTIONS)
    fused = read_raster(output_path)
    assert np.array_equal(fused[4:], upsample_codes(codes, ratio))
    assert np.isnan(fused[:4, :, :24]).all() and np.isfinite(fused[:4, :, 24:]).all()


def test_fuse_copies_only_selected_declared_band(tmp_path, output_path, pair):
    codes = np.random.default_rng(0).integers(999, size=(1, 40, 40), dtype="uint16")
    with rasterio.open(path := write_stack(tmp_path, codes), "r+") as dataset:
        dataset.set_band_description(1, "QA_RADSAT")
    result = fuse(pair[0], path, output_path, replace(OPTIONS, bands=[1]))
    assert np.array_equal(read_raster(output_path), upsample_codes(codes))
    assert [(band.band, band.treatment) for band in result.bands] == [(1, "nearest")]


@pytest.mark.parametrize("layout", ["reprojected", "flipped"])
def test_fuse_samples_codes_once_from_other_grid(tmp_path, output_path, pair, layout):
    path = write_stack(tmp_path, np.uint16(10 + 70 * CLASSES), nodata=0)
    with rasterio.open(path) as source:
        flipped = {"transform": make_transform(4, 0, 160, -4), "width": 40, "height": 40}
        with WarpedVRT(source, **flipped if layout == "flipped" else {"crs": "EPSG:32634"}) as vrt:
            profile = {"crs": vrt.crs, "nodata": 0}
            path = write_raster(tmp_path / "warped.tif", vrt.read(), vrt.transform, **profile)
    fuse(pair[0], path, output_path, OPTIONS)
    grid = {"crs": source.crs, "transform": make_transform(1, -4, 4), "width": 160, "height": 160}
    with rasterio.open(path) as warped, WarpedVRT(warped, **grid, tolerance=1e-6) as vrt:
        expected = vrt.read(1)
    assert np.mean((read_raster(output_path)[0] != expected)[expected > 0]) < 0.001


def test_fuse_masks_codes_only_in_untagged_collar(tmp_path, output_path, pair):
    values = np.concatenate([CLASSES, MS]).astype("uint16") * (np.arange(40) >= 5)
    with pytest.warns(SiupanWarning, match="collar of 0"):
        fuse(
            pair[0],
            write_raster(tmp_path / "ms.tif", values, make_transform(4)),
            output_path,
            OPTIONS,
        )
    expected = upsample_codes(np.where(np.arange(40) >= 5, CLASSES, np.nan))
    assert np.array_equal(read_raster(output_path)[:1], expected, equal_nan=True)


def test_fuse_copies_class_map_with_color_table(tmp_path, output_path, pair):
    codes = np.random.default_rng(0).integers(200, size=(1, 40, 40), dtype="uint8")
    path = write_raster(tmp_path / "map.tif", codes, make_transform(4))
    with rasterio.open(path, "r+") as dataset:
        dataset.write_colormap(1, {code: (code, 0, 0, 255) for code in range(200)})
    fuse(pair[0], [pair[1], path], output_path, OPTIONS)
    assert np.array_equal(read_raster(output_path)[4:], upsample_codes(codes))


def test_fuse_ignores_fill_value_of_categorical_variable(pair, output_path, spectral_fusion):
    ms = (
        rioxarray.open_rasterio(pair[1]).to_dataset("band").rename({1: "a", 2: "b", 3: "c", 4: "d"})
    )
    ms["SCL"] = ms["a"].copy(data=np.uint16(CLASSES[0])).assign_attrs(nodata=0)
    fuse(pair[0], ms, output_path, OPTIONS)
    fused = read_raster(output_path)
    assert np.array_equal(fused[:4], spectral_fusion, equal_nan=True)
    assert np.array_equal(fused[4:], upsample_codes(CLASSES))


def test_fuse_arrays_masks_dark_band_alone():
    dark = (SCENE.ms[3:] - np.quantile(SCENE.ms[3], 0.03)).round().clip(0)
    ms = np.concatenate([SCENE.ms[:3], np.where(dark > 0, dark, np.nan)])
    fused, result = fuse_arrays(SCENE.pan, ms, options=OPTIONS)
    assert np.isfinite(fused[:3]).all() and result.bands[3].treatment == "sharpened"
    assert np.array_equal(np.isnan(fused[3:]), upsample_codes(dark == 0))


def test_fuse_arrays_moves_codes_by_local_shifts():
    def compute_shift(x, y):
        return (y - 160) / 25, (160 - x) / 25

    scene = make_scene(320, field=compute_shift)
    y, x = (np.indices((80, 80)) + 0.5) * 4
    dx, dy = compute_shift(x, y)
    codes = ((x + dx) // 40 + (y + dy) // 40) % 2
    options = FuseOptions(method="gsa", tile_size=256)
    fused, _ = fuse_arrays(scene.pan, np.concatenate([scene.ms, codes[None]]), options=options)
    expected = (np.indices((320, 320)) // 40).sum(0) % 2
    assert np.mean((fused[4] != expected)[12:-12, 12:-12]) < 0.07  # 0.12 without the local shifts


def test_fuse_reports_mask_that_covers_scene(tmp_path, output_path, pair):
    mask = write_raster(tmp_path / "qa.tif", np.uint16(21824 + CLASSES), make_transform(4))
    with pytest.raises(SiupanError, match=r"qa.tif' covers 100% of the scene"):
        fuse(*pair, output_path, FuseOptions(mask=mask))


def test_fuse_keeps_codes_in_overviews(tmp_path, output_path, pair):
    path = write_stack(tmp_path, np.uint16(100 * CLASSES))
    output_options = OutputOptions(cog=True, creation_options={"BLOCKSIZE": 128})
    fuse(pair[0], path, output_path, replace(OPTIONS, shift=(3, -3)), output_options)
    with rasterio.open(output_path, overview_level=0) as overview:
        assert set(np.unique(overview.read(1))) == {0, 100, 200, 300}


@pytest.mark.parametrize(
    ("output_options", "message"),
    [
        (OutputOptions(dtype="float32"), "cannot hold"),
        (OutputOptions(dtype="uint16"), "cannot hold"),
        (OutputOptions(creation_options={"COMPRESS": "JPEG"}), "would be changed"),
    ],
)
def test_fuse_rejects_format_that_changes_codes(
    tmp_path, output_path, pair, output_options, message
):
    path = write_stack(tmp_path, np.int32(2**24 + CLASSES))
    with pytest.raises(SiupanError, match=message):
        fuse(pair[0], path, output_path, OPTIONS, output_options)
    assert not output_path.exists()


@pytest.mark.parametrize(("first_code", "dtype"), [(0, "float32"), (2**24, "float64")])
def test_fuse_arrays_widens_result_only_for_wide_codes(first_code, dtype):
    codes = first_code + CLASSES
    fused, _ = fuse_arrays(SCENE.pan, np.concatenate([MS, codes]), options=OPTIONS)
    assert fused.dtype == dtype
    assert np.array_equal(fused[4:], upsample_codes(codes))


def test_estimate_shift_aligns_codes_by_nearest_neighbor(tmp_path, output_path, pair):
    codes = np.uint32(2**31 + 7 * CLASSES)
    result = estimate_shift(pair[0], write_stack(tmp_path, codes), aligned=output_path)
    aligned = read_raster(output_path)
    assert np.array_equal(aligned[0, :-1, 1:], codes[0, 1:, :-1])
    assert np.abs(aligned[1:, 2:-3, 3:-2] / MS[:, 3:-2, 2:-3] - 1).mean() < 0.02
    assert result.band_shifts[0] == (result.dx, result.dy) and 1 not in result.display.bands


def test_load_registration_accepts_file_that_includes_categorical_band(tmp_path, pair):
    estimate_shift(*pair, registration=(path := tmp_path / "shift.json"))
    with open_pair(*pair) as spectral:
        registration = load_registration(path, spectral)
    with open_pair(pair[0], write_stack(tmp_path, np.uint16(CLASSES))) as stack:
        content = json.loads(
            serialize_registration(registration, replace(stack, ms=stack.ms.source))
        )
        path.write_text(json.dumps(content | {"band_shifts": [[i, 0] for i in range(5)]}))
        shifts = load_registration(path, stack).geometry.band_shifts
    assert shifts == ((1, 0), (2, 0), (3, 0), (4, 0))


def test_assess_scores_only_spectral_bands(tmp_path, output_path, pair):
    path = write_stack(tmp_path, np.uint16(CLASSES))
    fuse(pair[0], path, output_path, OPTIONS)
    assert [band.band for band in assess(pair[0], path, output_path).bands] == [2, 3, 4, 5]


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("int16", 10_000)])
def test_fuse_converts_only_spectral_bands_to_reflectance(
    tmp_path, output_path, pair, spectral_fusion, dtype, scale
):
    zeros = np.array([300, 350, 250, 400])[:, None, None]  # stored values of zero reflectance
    bands = [{"name": "classes"}] + [
        {"name": f"B{zero}", "raster:scale": 1e-3, "raster:offset": -1e-3 * zero}
        for zero in zeros.ravel().tolist()
    ]
    ms = {"href": write_stack(tmp_path, CLASSES.astype("uint16")).name, "bands": bands}
    assets = {"pan": {"href": pair[0].as_posix()}, "ms": ms | {"roles": ["reflectance"]}}
    item = tmp_path / "item.json"
    item.write_text(json.dumps({"stac_version": "1.1.0", "id": "L2A", "assets": assets}))
    with pytest.warns(SiupanWarning, match="is selected"):
        fuse(item, (), output_path, OPTIONS, OutputOptions(units="reflectance", dtype=dtype))
    codes, fused = np.split(read_raster(output_path), [1])
    assert np.array_equal(codes, upsample_codes(CLASSES))
    # A value stays negative only on an MS pixel that is negative, after the shift.
    is_clamped = (spectral_fusion < zeros) & upsample_codes(zeros <= MS)
    expected = np.where(is_clamped, 0, 1e-3 * (spectral_fusion - zeros))
    assert (expected < 0).any() and is_clamped.any() and not fused[is_clamped].any()
    assert np.allclose(fused / scale, expected, atol=6e-4, equal_nan=True)
