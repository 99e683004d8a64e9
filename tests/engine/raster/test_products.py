"""The readers of vendor metadata."""

import math
import re
import shutil
import warnings
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
import vendor_products
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import make_rpcs, make_transform
from vendor_products import MS, PAN, write_image

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.image.pair import Placement
from siupan_core.raster.inputs import open_inputs, open_pair
from siupan_core.raster.products.product import compute_sun_distance

pytestmark = pytest.mark.filterwarnings("error::siupan_core.errors.SiupanWarning")
# At aphelion with a sun elevation of 30°, as in all these products: π d² / sin(elevation).
SOLAR_FACTOR = math.pi * 1.0167**2 / 0.5


def read_pixels(image):
    return image.read(image.box).values


def get_band_names(scene):
    return [band.name for band in scene.band_info]


def get_error_message(*inputs):
    with pytest.raises(SiupanError) as exception_info, open_inputs(inputs[0], inputs[1:]):
        pass
    return str(exception_info.value)


def test_compute_sun_distance_matches_landsat_mtl():
    time = datetime(2022, 5, 6, 23, 40, tzinfo=UTC)
    assert compute_sun_distance(time) == pytest.approx(1.0089, abs=1e-4)


@pytest.mark.parametrize("file_name", ["L_MTL.txt", "L_MTL.json", "L_MTL.xml", "."])
def test_open_pair_reads_landsat_product(tmp_path, file_name):
    vendor_products.write_landsat_product(tmp_path, "LANDSAT_9")
    with open_pair(tmp_path / file_name) as pair:
        block = pair.ms.read(pair.ms.box)
    assert block.values[:, 0, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert np.argwhere(~block.valid).tolist() == [[5, 5]]
    assert pair.placement == Placement(2, 2, -0.5, -0.5)
    red = pair.band_info[3]
    assert (red.name, red.color.name, red.wavelength) == ("B4 red", "red", 0.655)
    assert red.reflectance == pytest.approx((4e-5, -0.2, False))
    time = datetime(2020, 7, 4, 10, 30, 0, 123456, UTC)
    assert pair.acquisition[:5] == ("L", "Landsat 9", time, 30, 140.5)
    assert tmp_path / (file_name.strip(".") or "L_MTL.txt") in pair.files


def test_open_pair_calibrates_landsat_7_from_radiance(tmp_path):
    with open_pair(
        vendor_products.write_landsat_product(tmp_path, "LANDSAT_7", rescaling="RADIANCE")
    ) as pair:
        assert read_pixels(pair.ms)[:, 0, 0].tolist() == [1, 2, 3, 4, 5, 7]
    expected = 2e-5 * SOLAR_FACTOR / 1533, -0.1 * SOLAR_FACTOR / 1533, False
    assert pair.band_info[2].reflectance == pytest.approx(expected, rel=1e-3)


def test_open_pair_finds_metadata_of_band_files(tmp_path):
    mtl = vendor_products.write_landsat_product(tmp_path)
    with open_pair(tmp_path / "l_b8.tif", [tmp_path / "l_b5.tif", tmp_path / "l_b4.tif"]) as pair:
        assert get_band_names(pair) == ["B5 NIR", "B4 red"]
        assert pair.band_info[0].reflectance.gain == pytest.approx(4e-5)
        assert mtl in pair.files


def test_open_pair_keeps_level_2_scaling_with_level_1_pan(tmp_path):
    vendor_products.write_landsat_product(tmp_path, scene="A")
    mtl = vendor_products.write_landsat_product(tmp_path, level="L2SP", scene="B")
    coefficients = vendor_products.format_xml(
        REFLECTANCE_MULT_BAND_4=2.75e-5, REFLECTANCE_ADD_BAND_4=-0.2
    )
    group = vendor_products.format_xml(LEVEL2_SURFACE_REFLECTANCE_PARAMETERS=coefficients)
    xml_mtl = mtl.with_suffix(".xml")
    xml_mtl.write_text(xml_mtl.read_text().replace("</FILE>", f"{group}</FILE>"))
    mtl.unlink()
    mtl.with_suffix(".json").unlink()
    with open_pair(tmp_path / "a_b8.tif", [tmp_path / "b_b4.tif"]) as pair:
        assert get_band_names(pair) == ["B4 red"]
        assert pair.band_info[0].reflectance == (2.75e-5, -0.2, True)


def test_open_pair_reports_missing_landsat_bands(tmp_path):
    assert "Level-1" in get_error_message(
        vendor_products.write_landsat_product(tmp_path, level="L2SP")
    )
    mtl = vendor_products.write_landsat_product(tmp_path)
    (tmp_path / "l_b1.tif").unlink()
    with pytest.warns(SiupanWarning, match="lacks B1"), open_pair(mtl) as pair:
        assert get_band_names(pair)[0] == "B2 blue"
    (tmp_path / "l_b8.tif").unlink()
    assert "(B8)" in get_error_message(mtl)
    assert "is not a product" in get_error_message(tmp_path / "l_b2.tif")


def test_open_pair_ignores_truncated_calibration(tmp_path):
    mtl = vendor_products.write_landsat_product(tmp_path)
    head, _, rest = mtl.read_text().partition('  REFLECTANCE_ADD_BAND_1 = "-0.100000"\n')
    mtl.write_text(head + rest + "REFLECTANCE_ADD_BAND_1 = -0.")
    with open_pair(mtl) as pair:
        assert [band.reflectance is None for band in pair.band_info[:2]] == [True, False]


def test_open_pair_reads_pleiades_from_any_entry_point(tmp_path):
    pan, ms = vendor_products.write_airbus_product(tmp_path)
    for paths in ([tmp_path], [tmp_path / "VOL_PHR.XML"], [pan], [ms], [pan, ms]):
        with open_pair(paths[0], paths[1:]) as pair:
            assert np.array_equal(read_pixels(pair.pan), PAN)
            assert np.array_equal(read_pixels(pair.ms), MS[:4])
        assert pair.grid.transform == make_transform(1)
        assert get_band_names(pair) == ["red", "green", "blue", "NIR"]
    assert [band.wavelength for band in pair.band_info] == [0.325, 0.225, 0.125, 0.425]
    gains = [band.reflectance.gain for band in pair.band_info]
    assert gains == pytest.approx([SOLAR_FACTOR / 1000 / gain for gain in (3, 2, 1, 4)], rel=1e-3)


@pytest.mark.parametrize(("processing", "gain"), [("REFLECTANCE", 1e-4), ("DISPLAY", None)])
def test_open_pair_reads_both_neo_tile_sets(tmp_path, processing, gain):
    vendor_products.write_airbus_product(tmp_path, neo=True, processing=processing)
    with open_pair(tmp_path) as pair:
        assert np.array_equal(read_pixels(pair.ms), MS)
    assert get_band_names(pair) == ["red", "green", "blue", "NIR", "red edge", "deep blue"]
    assert {band.reflectance and band.reflectance.gain for band in pair.band_info} == {gain}


def test_open_pair_matches_ms_to_its_stereo_view(tmp_path):
    pan, ms = vendor_products.write_airbus_product(tmp_path)
    _, other_ms = vendor_products.write_airbus_product(tmp_path, view="2", time="10:30:40Z")
    assert "contains 2 scenes" in get_error_message(tmp_path)
    with open_pair(pan) as pair:
        assert (ms in pair.files, other_ms in pair.files) == (True, False)
    shutil.rmtree(ms.parent)
    assert "No MS of the same scene" in get_error_message(pan)


def test_open_inputs_rejects_pansharpened_and_incomplete_products(tmp_path):
    vendor_products.write_dimap_image(tmp_path / "a", "PMS", {("B2", "B1", "B0"): MS[:3]}, 1)
    assert "already pansharpened" in get_error_message(tmp_path / "a")
    vendor_products.write_maxar_product(tmp_path / "b", panSharpenAlgorithm="UNB")
    assert "already pansharpened" in get_error_message(tmp_path / "b")
    vendor_products.write_airbus_product(tmp_path / "c")
    next(tmp_path.glob("c/IMG_MS_1/*R2C1.TIF")).unlink()
    assert "lacks 'IMG_MS_0_R2C1.TIF'" in get_error_message(tmp_path / "c")


def test_open_pair_reads_maxar_product(tmp_path):
    pan, ms = vendor_products.write_maxar_product(tmp_path)
    for paths in ([tmp_path], [ms], [pan, ms], [pan.with_suffix(".TIL"), ms]):
        with open_pair(paths[0], paths[1:]) as pair:
            assert np.array_equal(read_pixels(pair.pan), PAN)
            assert np.array_equal(read_pixels(pair.ms), MS[:4])
        assert get_band_names(pair) == ["blue", "green", "red", "NIR"]
    expected = 0.955 * 0.2 * SOLAR_FACTOR / 1538.85, -5.046 * SOLAR_FACTOR / 1538.85, False
    assert pair.band_info[2].reflectance == pytest.approx(expected, rel=1e-3)
    vendor_products.write_maxar_product(tmp_path, radiometricEnhancement="DRA/Color")
    with open_pair(tmp_path) as pair:
        assert (pair.band_info[2].reflectance, pair.band_info[2].wavelength) == (None, 0.66)


def test_open_pair_prefers_nitf_rpcs_to_corner_coordinates(tmp_path):
    for band_id, values, corner in (("P", PAN, 15), ("MS1", MS[:4], 15.001)):
        size = values.shape[1]
        transform = rasterio.Affine(0.002 / size, 0, corner, 0, -0.002 / size, 45.001)
        source = write_image(
            tmp_path / "a.tif", values, transform, crs="EPSG:4326", rpcs=make_rpcs(size)
        )
        rasterio.shutil.copy(source, tmp_path / f"{band_id}.NTF", driver="NITF")
        source.unlink()
        vendor_products.write_imd(tmp_path / f"{band_id}.IMD", band_id)
    with open_pair(tmp_path) as pair:
        assert (pair.grid.uses_rpcs, pair.grid.crs) == (True, None)
        assert list(vars(pair.placement).values()) == pytest.approx([4, 4, 0, 0], abs=2)


def test_open_pair_reads_nitf_rpcs_from_til_sidecar(tmp_path):
    for band_id, values in (("P", PAN), ("MS1", MS[:4])):
        size = values.shape[1]
        write_image(tmp_path / f"{band_id}.tif", values, rpcs=make_rpcs(size), rpb="YES").unlink()
        transform = rasterio.Affine(0.002 / size, 0, 15, 0, -0.002 / size, 45.001)
        write_image(
            tmp_path / f"{band_id}.NTF",
            values,
            transform,
            crs="EPSG:4326",
            driver="NITF",
            icords="G",
        )
        vendor_products.write_imd(
            tmp_path / f"{band_id}.IMD", band_id, numRows=size, numColumns=size, bitsPerPixel=16
        )
        vendor_products.write_til(tmp_path / f"{band_id}.TIL", {f"{band_id}.NTF": 0}, size, size)
    with open_pair(tmp_path) as pair:
        assert (pair.grid.uses_rpcs, pair.placement) == (True, Placement(4, 4))


@pytest.mark.parametrize("suffix", [".RPB", ".XML"])
def test_open_pair_reads_scene_rpcs_of_maxar_tiles(tmp_path, suffix):
    pan, ms = vendor_products.write_maxar_product(tmp_path)
    write_image(tmp_path / "a.tif", PAN, rpcs=make_rpcs(64), rpb="YES").unlink()
    text = (tmp_path / "a.RPB").read_text()
    if suffix == ".XML":
        fields = re.findall(r"(\w+) = \(?([^;)=]+)\)?;", text)
        elements = {key.upper(): value.replace(",", "") for key, value in fields}
        text = vendor_products.format_xml(isd=vendor_products.format_xml(**elements))
    pan.with_suffix(suffix).write_text(text)
    with open_pair(tmp_path) as pair:
        assert pair.grid.transform == make_transform(1)
        assert pair.grid.rpcs == make_rpcs(64)
    with open_pair(next(pan.parent.glob("*R1C2.TIF")), [ms]) as pair:
        assert (pair.grid.rpcs.line_off, pair.grid.rpcs.samp_off) == (31.5, -0.5)
    pan.with_suffix(suffix).write_text(text[: len(text) // 2])
    assert "its RPCs have" in get_error_message(tmp_path)


def test_open_pair_offsets_geom_rpcs_to_crop(tmp_path):
    for name, values, origin in (("a", PAN, 400), ("b", MS[:4], 100)):
        transform = rasterio.Affine.translation(origin, origin)
        write_image(tmp_path / f"files/{name}.tif", values, transform, crs=None)
        lines = ["adjustment_0.adj_param_2.description:  intrack_scale", "ref_point_line:  7"]
        lines.append('support_data.band_name_list:  """B2 B1 B0 B3 """')
        for key, value in make_rpcs(2 * origin).to_dict().items():
            if isinstance(value, list):
                lines += [f"{key}_{index:02}:  {term:e}" for index, term in enumerate(value)]
            elif value is not None:
                lines.append(f"{key}:  {value}")
        vendor_products.write_text(tmp_path / f"files/{name}.geom", "\n".join(lines))
    archive = shutil.make_archive(str(tmp_path / "order"), "zip", tmp_path / "files")
    for paths in ([archive], [tmp_path / "files/a.tif", tmp_path / "files/b.tif"]):
        with (
            warnings.catch_warnings(action="ignore", category=SiupanWarning),
            open_pair(paths[0], paths[1:]) as pair,
        ):
            assert (pair.grid.uses_rpcs, pair.placement) == (True, Placement(4, 4))
            assert (pair.grid.rpcs.line_off, pair.grid.rpcs.samp_off) == (-0.5, -0.5)
        assert paths == [archive] or tmp_path / "files/a.geom" in pair.files
        assert get_band_names(pair) == ["red", "green", "blue", "NIR"]


def test_open_pair_reads_gaofen_product_in_beijing_time(tmp_path):
    with open_pair(vendor_products.write_gaofen_product(tmp_path)) as pair:
        assert np.array_equal(read_pixels(pair.ms), MS[:4])
    assert get_band_names(pair) == ["blue", "green", "red", "NIR"]
    assert pair.band_info[0].reflectance is None
    assert pair.acquisition[2:4] == (datetime(2020, 7, 4, 17, tzinfo=UTC), 30)


@pytest.mark.parametrize(("level", "offset"), [("2A", -0.1), ("1C", 0)])
def test_open_inputs_reads_sentinel2_bands_at_native_resolution(tmp_path, level, offset):
    vendor_products.write_sentinel2_product(tmp_path, level)
    with open_inputs(tmp_path) as inputs:
        images = {None: inputs.guides} | dict(enumerate(pair.ms for pair in inputs.pairs))
        ids = [read_pixels(images[pair])[band, 0, 0] // 1000 for pair, band in inputs.band_sources]
    assert ids == [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12]
    pair_indices = [source.pair_index for source in inputs.band_sources]
    assert pair_indices == [1, None, None, None, 0, 0, 0, None, 0, 1, 0, 0]
    assert [pair.placement.ratio for pair in inputs.pairs] == [2, 6]
    assert (get_band_names(inputs)[8], inputs.band_info[8].wavelength) == ("B8A narrow NIR", 1.2)
    assert inputs.band_info[8].reflectance == (1e-4, offset, level == "2A")
    assert inputs.acquisition.sun_elevation == 30


def test_open_pair_reads_local_stac_assets(tmp_path):
    item = vendor_products.write_stac_item(tmp_path)
    for name in (item, tmp_path):
        with pytest.warns(SiupanWarning, match="'a.tif' is selected"), open_pair(name) as pair:
            assert get_band_names(pair) == ["red", "NIR"]
    assert pair.band_info[0].reflectance == (1e-4, -0.1, True)
    assert "download" in get_error_message(
        shutil.copy(item, vendor_products.write_text(tmp_path / "far/item.json", ""))
    )


def test_open_pair_finds_pan_next_to_ms_directory(tmp_path):
    vendor_products.write_airbus_product(tmp_path, view="2", time="10:30:03Z")
    pan, ms = vendor_products.write_airbus_product(tmp_path)
    pan = pan.parent.rename(tmp_path / "sharp") / pan.name  # only the time identifies it
    with open_pair(ms.parent) as pair:
        assert pan in pair.files


@pytest.mark.parametrize(("satellite", "irradiance"), [("LG01", 1551.612), ("LG05", 1551.8615)])
def test_open_pair_calibrates_legion(tmp_path, satellite, irradiance):
    for path in vendor_products.write_maxar_product(tmp_path):
        path.write_text(path.read_text().replace("WV02", satellite))
    with open_pair(tmp_path) as pair:
        expected = 0.2 * SOLAR_FACTOR / irradiance, 0, False
        assert pair.band_info[2].reflectance == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("top", [32, 0, 48])
def test_open_pair_joins_only_adjacent_maxar_parts(tmp_path, top):
    for band_id, values, size in (("P", PAN, 1), ("MS1", MS[:4], 4)):
        for row, part in enumerate(np.split(values, 2, axis=1)):
            path = vendor_products.write_imd(tmp_path / f"{band_id}/{row}.IMD", band_id)
            write_image(path.with_suffix(".TIF"), part, make_transform(size, 0, row * top))
    if top != 32:
        assert "contains 2 scenes" in get_error_message(tmp_path)
        return
    with open_pair(tmp_path) as pair:
        assert np.array_equal(read_pixels(pair.pan), PAN)
        assert np.array_equal(read_pixels(pair.ms), MS[:4])


def test_open_pair_reads_dimap_1(tmp_path):
    format_xml = vendor_products.format_xml
    for stem, values, names in (("a", PAN, ["PAN"]), ("b", MS[:4], ["NIR", "RED", "XS1", "B1"])):
        write_image(tmp_path / f"{stem}.tif", values, make_transform(64 / values.shape[1]))
        calibration = format_xml(PHYSICAL_GAIN=0.01, PHYSICAL_BIAS=-1, ESUN=1000)
        infos = [
            format_xml(BAND_INDEX=index, BAND_DESCRIPTION=name) + calibration
            for index, name in enumerate(names, 1)
        ]
        content = "".join(format_xml(Spectral_Band_Info=info) for info in reversed(infos))
        content += '<METADATA_FORMAT version="1.1"/>' + format_xml(
            Data_File=f'<DATA_FILE_PATH href="{stem}.tif"/>',
            Special_Value=format_xml(SPECIAL_VALUE_INDEX=0, SPECIAL_VALUE_TEXT="nodata"),
            START_TIME="2020-07-04T10:30:00",
            SUN_ELEVATION=30,
        )
        vendor_products.write_text(tmp_path / f"{stem}.dim", format_xml(Dimap_Document=content))
    for paths in ([tmp_path], [tmp_path / "a.tif", tmp_path / "b.tif"]):
        with open_pair(paths[0], paths[1:]) as pair:
            assert get_band_names(pair) == ["NIR", "red", "green", "B1"]
    expected = 1e-5 * SOLAR_FACTOR, -1e-3 * SOLAR_FACTOR, False
    assert pair.band_info[0].reflectance == pytest.approx(expected, rel=1e-3)
    assert pair.band_info[0].nodata == 0


def test_open_pair_reads_renamed_metadata_and_converted_images(tmp_path):
    paths = [
        path.rename(path.with_name("metadata.xml"))
        for path in vendor_products.write_airbus_product(tmp_path)
    ]
    for image in list(tmp_path.rglob("*.TIF")):
        image.rename(image.with_suffix(".tiff"))
    for path in (tmp_path, paths[0]):
        with open_pair(path) as pair:
            assert get_band_names(pair) == ["red", "green", "blue", "NIR"]


def test_open_pair_selects_images_that_metadata_does_not_describe(tmp_path):
    pan, ms = vendor_products.write_airbus_product(tmp_path)
    pan.unlink()
    with pytest.warns(SiupanWarning, match="No PAN .* is selected"), open_pair(tmp_path) as pair:
        assert get_band_names(pair) == ["red", "green", "blue", "NIR"]
    first, second = ms.parent.glob("*.TIF")
    first.rename(ms.with_name("x.tif"))
    assert "lacks" in get_error_message(tmp_path)  # one tile may be missing, so do not guess
    second.rename(ms.with_name("y.tif"))
    with pytest.warns(SiupanWarning, match="lacks .* is selected"), open_pair(tmp_path) as pair:
        assert np.array_equal(read_pixels(pair.ms), MS[:4])


def test_open_pair_reads_old_landsat_keys_and_ignores_other_mtl(tmp_path):
    mtl = vendor_products.write_landsat_product(tmp_path, "Landsat7")
    mtl.write_text(re.sub(r"FILE_NAME_BAND_(\d)", r"BAND\1_FILE_NAME", mtl.read_text()))
    with open_pair(mtl) as pair:
        assert read_pixels(pair.ms)[:, 0, 0].tolist() == [1, 2, 3, 4, 5, 7]
    vendor_products.write_landsat_product(tmp_path, "EO1")
    with pytest.warns(SiupanWarning, match="'l_b8.tif' is selected"), open_pair(tmp_path):
        pass


def test_open_pair_reports_raster_that_metadata_does_not_list(tmp_path):
    vendor_products.write_maxar_product(tmp_path)
    vendor_products.write_imd(tmp_path / "SWIR/a.IMD", "All-S")
    for name in ("SWIR/a.TIF", "M/a-BROWSE.JPG", "cloud_mask.tif"):
        vendor_products.write_text(tmp_path / name, "")
    with (
        pytest.warns(SiupanWarning, match=r"ignoring 'SWIR/a.TIF' \([^)]+\).$"),
        open_pair(tmp_path),
    ):
        pass


@pytest.fixture(scope="module")
def metadata_files(tmp_path_factory):
    """Return one metadata file of each format."""
    directory = tmp_path_factory.mktemp("vendors")
    mtl, imd_path = (
        vendor_products.write_landsat_product(directory / "landsat"),
        vendor_products.write_maxar_product(directory / "maxar")[1],
    )
    return [
        *(mtl.with_suffix(suffix) for suffix in (".txt", ".json", ".xml")),
        *(imd_path.with_suffix(suffix) for suffix in (".IMD", ".TIL")),
        vendor_products.write_airbus_product(directory / "airbus", neo=True)[1],
        vendor_products.write_gaofen_product(directory / "gaofen"),
        vendor_products.write_sentinel2_product(directory / "sentinel2"),
        vendor_products.write_stac_item(directory / "stac"),
    ]


INVALID_VALUES = st.sampled_from(
    ["", "0", "-1", "1e308", "1e-320", "nan", "9" * 30, "9" * 400, "1,5", "..", "é", "[]", "{}"]
) | st.text(max_size=6)
EXPECTED_ERRORS = "|".join(
    [
        "damaged or incomplete",
        "is not a product",
        "lacks .*; extract all its files",
        "lists no image",
        "has no panchromatic band",
        "already pansharpened",
        "No (PAN|MS) of the same scene",
    ]
)


@settings(max_examples=100)
@given(data=st.data())
def test_open_inputs_reads_or_rejects_corrupt_metadata(metadata_files, data):
    path = data.draw(st.sampled_from(metadata_files))
    original = path.read_text(encoding="utf-8")
    tokens = re.split(r'([<>"=;:,\n])', original)
    values = [index for index, piece in enumerate(tokens) if re.search(r"\w", piece)]
    for index in data.draw(st.lists(st.sampled_from(values), min_size=1, max_size=3)):
        tokens[index] = data.draw(INVALID_VALUES)
    path.write_text("".join(tokens), encoding="utf-8")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=SiupanWarning),
            open_inputs(path) as inputs,
        ):
            calibrations = [band.reflectance for band in inputs.band_info if band.reflectance]
        assert all(
            0 < gain < math.inf and math.isfinite(offset) for gain, offset, _ in calibrations
        )
    except SiupanError as error:
        assert re.search(EXPECTED_ERRORS, str(error))
        quoted_names = re.findall(r"'([^']+)'", str(error))
        product_directory = (
            path.parents[1] if path.parent.name in ("M", "IMG_MS_1") else path.parent
        )
        file_names = {file.name for file in product_directory.rglob("*")}
        assert any(Path(name).name in file_names for name in quoted_names)
    finally:
        path.write_text(original, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-16", "gbk"])
def test_open_pair_reads_metadata_in_other_encodings(tmp_path, encoding):
    mtl = vendor_products.write_landsat_product(tmp_path)
    headers = {".txt": "/* 高分 */\r\n", ".xml": '<?xml version="1.0" encoding="GB2312"?><!--高-->'}
    for suffix, header in headers.items():
        path = mtl.with_suffix(suffix)
        path.write_bytes((header + path.read_text()).encode(encoding))
        with open_pair(path) as pair:
            assert pair.band_info[3].reflectance == pytest.approx((4e-5, -0.2, False))


def test_open_pair_ignores_copy_of_metadata(tmp_path):
    shutil.copy(mtl := vendor_products.write_landsat_product(tmp_path), tmp_path / "L_MTL (1).txt")
    with open_pair(tmp_path) as pair:
        assert mtl in pair.files
