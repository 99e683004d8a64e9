"""Product directories without vendor metadata, and archives."""

import io
import os
import re
import shutil
import tarfile
import tempfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import vendor_products
from rasterio import Affine
from scenes import make_noise, make_rpcs, make_transform, open_without_warnings
from vendor_products import MS, PAN, write_image, write_images, write_text

from siupan_core.errors import SiupanError, SiupanWarning
from siupan_core.raster.inputs import list_input_files, open_inputs, open_pair
from siupan_core.raster.products import listing
from siupan_core.raster.stack import open_image

KOMPSAT_2_FILES = {"PP05": "pan", "M1P05G": 1, "M2P05B": 0, "M3P05N": 3, "M4P05R": 2}


@pytest.mark.parametrize(
    ("files", "band_count"),
    [
        (
            {
                "1": "ms",
                "2": "pan",
                "3": "browse",
                "4": "flags",
                "5": "unreferenced",
                "6": "sharpened",
            },
            4,
        ),
        ({"K3_P": "pan", "K3_R": 2, "K3_N": 3, "K3_G": 1, "K3_B": 0, "K3_PB": "pan"}, 4),
        ({"po_pan_0": "left", "po_pan_1": "right", "po_nir_0": 2, "po_blu_0": 0, "po_grn_0": 1}, 3),
        ({"BAND0": "pan", "BAND10": 2, "BAND9": 1, "BAND1": 0, "z": "dem", "CMASK": 3}, 3),
        ({"x": "pan", "a": 0, "b": 1, "c": 2, "elsewhere": "distant ms"}, 3),
        ({"s_pan": "pan", "s_ms": "ms", "s_v": "visual", "s_udm2": "two bands"}, 4),
        ({"PAN/i": "pan", "VNIR/i": "ms", "SWIR/i": "two bands", "masks/i": "ms"}, 6),
        ({"a_th": "pan", "b_th": "two bands", "x/a": "pan", "x/b": "ms"}, 4),
        ({"TH_pan": "pan", "TH_ms": "ms", "dem": "dem"}, 4),
        ({"GF2_PMS1-PAN1": "pan", "GF2_PMS1-MSS1": "ms", "dem": "dem"}, 4),
        ({"pan": "pan", "red_edge": 2, "red": 1, "near_infrared": 3, "deep_blue": 0}, 4),
        ({"pan": "pan", "nir": 1, "nir08": 2, "swir16": 3, "rededge1": 0}, 4),
        ({"z_NAD": "pan", "z_MUX": "ms", "z_FWD": "oblique"}, 4),
        ({"hr/band1": "pan", "lr/band1": 0, "lr/band2": 1}, 2),
        ({"pan": "pan", "ms": "ms", "later/pan": "pan", "later/ms": "two bands"}, 4),
        ({f"K2_04591264{k}_1G": v for k, v in KOMPSAT_2_FILES.items()}, 4),
    ],
)
def test_open_pair_selects_pan_and_ms_by_pixel_size(tmp_path, files, band_count):
    with (
        pytest.warns(SiupanWarning, match="is selected as"),
        open_pair(write_images(tmp_path, files)) as pair,
    ):
        assert np.array_equal(pair.pan.read(pair.pan.box).values, PAN)
        assert np.array_equal(pair.ms.read(pair.ms.box).values, MS[:band_count])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "pan", "c": "pan", "d": "ms"}, "PAN could be any of 'a.tif', 'c.tif'"),
        (
            {"a": "pan", "c": "distant pan", "d": "ms", "e": "distant ms"},
            "PAN could be any of 'a.tif', 'c.tif'",
        ),
        (
            {"a/pan": "pan", "a/ms": "ms", "b/pan": "pan", "b/ms": "ms"},
            "PAN could be any of 'a/pan.tif', 'b/pan.tif'",
        ),
        ({"a": "pan", "c": "browse"}, r"ignoring 'c.tif' \(unlabeled and 8-bit"),
        ({"a": "pan", "c": "ms", "d": "ms"}, "MS could be any of 'c.tif', 'd.tif'"),
        ({"a": "sharpened", "c": "browse"}, "already pansharpened"),
        ({"a": "sharpened", "c": "ms"}, "already pansharpened"),
        ({"a_pan": "pan", "a_psh": "sharpened"}, "already pansharpened"),
        ({"a": "pan", "c": "distant ms"}, "no PAN with a coarser MS"),
        ({}, "no image"),
    ],
)
def test_open_pair_rejects_ambiguous_directory(tmp_path, files, message):
    with pytest.raises(SiupanError, match=message), open_pair(write_images(tmp_path, files)):
        pass


def test_open_inputs_outputs_high_resolution_bands_as_guides(tmp_path):
    for name, size in (("B02", 64), ("B08", 64), ("B8A", 32), ("B05", 32), ("B11", 32)):
        write_image(tmp_path / f"T_{name}.tif", make_noise(1, size), make_transform(64 / size))
    with pytest.warns(SiupanWarning), open_inputs(tmp_path) as inputs:
        assert [band.name[2:] for band in inputs.band_info] == ["B02", "B05", "B08", "B8A", "B11"]
        assert inputs.band_sources == ((None, 0), (0, 0), (None, 1), (0, 1), (0, 2))


@pytest.mark.parametrize("names", [("VNIR", "SWIR", "TIR"), ("x", "y", "z")])
def test_open_inputs_keeps_cameras_with_different_dtypes(tmp_path, names):
    layouts = (3, 96, "uint8"), (6, 48, "uint8"), (5, 16, "uint16")
    for name, (count, size, dtype) in zip(names, layouts, strict=True):
        values = make_noise(count, size, dtype=dtype)
        write_image(tmp_path / f"{name}.tif", values, make_transform(96 / size))
    with pytest.warns(SiupanWarning, match=r"as the MS\.$"), open_inputs(tmp_path) as inputs:
        assert [pair.ms.band_count for pair in inputs.pairs] == [6, 5]


def test_open_pair_accepts_labeled_ranges_with_equal_band_counts(tmp_path):
    write_images(tmp_path, {"VNIR": "sharpened", "SWIR": "ms"})
    with pytest.warns(SiupanWarning, match="'SWIR.tif' as the MS"), open_pair(tmp_path):
        pass


def test_open_inputs_keeps_labeled_bands_and_reports_each_other_raster(tmp_path):
    write_images(tmp_path, {"pan": "pan", "B1": 0, "B2": 1, "B3N": "flags", "band_4": "dem"})
    write_images(tmp_path, {"x": "flags", "y": "dem", "qa": 3, "z": "distant ms", "v": "browse"})
    write_text(tmp_path / "cube.he5", "")
    with pytest.warns(SiupanWarning) as records, open_inputs(tmp_path) as inputs:
        assert [band.name for band in inputs.band_info] == ["B1", "B2", "B3N", "band_4"]
    reasons = dict(re.findall(r"'(\w+)\.\w+' \((.+?)\)", str(records[0].message)))
    expected = {"x": "flags", "y": "data type", "qa": "auxiliary", "z": "outside", "v": "preview"}
    assert all(word in reasons[name] for name, word in (expected | {"cube": "format"}).items())


def test_open_inputs_skips_resampled_copies_of_bands(tmp_path):
    sizes = {"B02": (10, 20, 60), "B03": (10, 20), "B05": (20, 60), "B09": (60,)}
    for name, size in ((band, size) for band in sizes for size in sizes[band]):
        path = tmp_path / f"R{size}m/T_{name}_{size}m.tif"
        write_image(path, make_noise(1, 720 // size), make_transform(size))
    with pytest.warns(SiupanWarning, match="a coarser copy"), open_inputs(tmp_path) as inputs:
        names = [band.name[2:] for band in inputs.band_info]
    assert names == ["B02_10m", "B03_10m", "B05_20m", "B09_60m"]


def test_open_pair_selects_8_bit_ms_for_8_bit_pan(tmp_path):
    write_image(tmp_path / "a.tif", PAN.astype("uint8"), make_transform(1))
    with (
        pytest.warns(SiupanWarning, match="'c.tif' as the MS"),
        open_pair(write_images(tmp_path, {"c": "browse"})),
    ):
        pass


def test_open_pair_selects_ms_with_about_the_pixel_size_of_the_pan(tmp_path):
    write_image(tmp_path / "c.tif", MS.repeat(4, 1).repeat(4, 2), make_transform(0.99))
    with pytest.warns(SiupanWarning), open_pair(write_images(tmp_path, {"a": "pan"})) as pair:
        assert pair.placement.ratio == pytest.approx(3.96)


def test_open_pair_finds_envi_files_without_suffix(tmp_path):
    write_image(tmp_path / "a", PAN, make_transform(1), driver="ENVI")
    write_image(tmp_path / "b.bin", MS, make_transform(4), driver="ENVI")
    with pytest.warns(SiupanWarning, match="'a' is .* 'b.bin' as the MS"), open_pair(tmp_path):
        pass


def test_open_pair_compares_pixel_sizes_across_units(tmp_path):
    write_images(tmp_path, {"a": "pan"})
    transform = Affine(5.1e-5, 0, 15, 0, -3.6e-5, 45.15348)  # 4 m
    write_image(tmp_path / "b.tif", MS, transform, crs="EPSG:4326")
    with pytest.warns(SiupanWarning, match="'b.tif' as the MS"), open_pair(tmp_path):
        pass


def test_open_pair_lists_directory_once_for_all_sidecar_lookups(tmp_path, monkeypatch):
    write_images(tmp_path, {"pan": "pan", "ms": "ms"})
    for index in range(20):
        write_text(tmp_path / f"{index}.dat", "a")
    paths, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: paths.append(path) or scandir(path))
    with pytest.warns(SiupanWarning), open_pair(tmp_path):
        assert len(paths) == 2  # the recursive listing, and the index of names


def test_open_pair_compares_rpc_images_and_ignores_previous_output(tmp_path):
    write_image(tmp_path / "a.tif", MS, rpcs=make_rpcs(16))
    write_image(tmp_path / "b.tif", PAN, rpcs=make_rpcs(64))
    with open_without_warnings(
        write_image(tmp_path / "c.tif", PAN, rpcs=make_rpcs(64)), "r+"
    ) as output:
        output.update_tags(SIUPAN_VERSION="1")
    with pytest.warns(SiupanWarning, match="ignoring 'c.tif'"), open_pair(tmp_path) as pair:
        assert pair.files == (tmp_path / "a.tif", tmp_path / "b.tif")


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


@pytest.mark.parametrize(
    ("archive_format", "directory", "max_deflated_bytes", "is_extracted"),
    [
        ("zip", "é", 10**6, False),
        ("zip", "a", 100, True),
        ("tar", "a", 100, False),
        ("tar", "long" * 30, 100, True),
        ("gztar", "a" if os.name == "nt" else "10:30", 100, True),
    ],
)
def test_open_inputs_reads_archive_in_place_or_extracted(
    tmp_path,
    temporary_directory,
    monkeypatch,
    archive_format,
    directory,
    max_deflated_bytes,
    is_extracted,
):
    monkeypatch.setattr(listing, "MAX_IN_PLACE_DEFLATED_BYTES", max_deflated_bytes)
    vendor_products.write_airbus_product(tmp_path / "files" / directory)
    write_text(tmp_path / "files/__MACOSX/DIM_a.XML", "")
    archive = tmp_path / shutil.make_archive(
        str(tmp_path / "order"), archive_format, tmp_path / "files"
    )
    progress_calls = []
    with open_inputs(archive, (), lambda *report: progress_calls.append(report)) as inputs:
        (pair,) = inputs.pairs
        assert np.array_equal(pair.ms.read(pair.ms.box).values, MS[:4])
        assert any(temporary_directory.iterdir()) == bool(progress_calls) == is_extracted
    assert progress_calls == sorted(progress_calls) and all(
        0 < fraction <= 1 for fraction, _ in progress_calls
    )
    assert pair.files == list_input_files(archive) == (archive,)
    assert not any(temporary_directory.iterdir())
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 3])
    with pytest.raises(SiupanError, match=r"incomplete|lacks|No \w+ of the"), open_pair(archive):
        pass


def test_open_pair_extracts_to_short_paths(tmp_path, temporary_directory, monkeypatch):
    monkeypatch.setattr(listing, "MAX_IN_PLACE_DEFLATED_BYTES", 100)
    name = "long" * 25
    product = write_images(tmp_path / "files" / name, {"a": "pan", "b": "ms"})
    archive = shutil.make_archive(str(tmp_path / name), "zip", tmp_path / "files")
    with pytest.warns(SiupanWarning), open_pair(archive) as pair:
        assert len(pair.name) < len(str(temporary_directory)) + 50
    write_text(product / "b.tif", "damaged")
    shutil.make_archive(str(tmp_path / name), "zip", tmp_path / "files")
    with pytest.raises(SiupanError, match=f"{name}.zip/{name}/b.tif"), open_pair(archive):
        pass


def test_open_pair_reads_deflate64_zip_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_IN_PLACE_DEFLATED_BYTES", 100)
    vendor_products.write_landsat_product(tmp_path / "files")
    path = tmp_path / "order.zip"
    # Stored blocks are identical in Deflate and Deflate64, so only the method id must change.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        for file in (tmp_path / "files").iterdir():
            archive.write(file, file.name)
        pan = archive.getinfo("l_b8.tif")
        pan.compress_type = listing.DEFLATE_64
    with path.open("r+b") as file:
        file.seek(pan.header_offset + 8)
        file.write(bytes([listing.DEFLATE_64]))
    with open_pair(path) as pair:
        assert pair.pan.read(pair.pan.box).values.max() == 8


def test_open_pair_extracts_only_into_temporary_directory(tmp_path, temporary_directory):
    files = write_images(tmp_path / "files", {"a": "pan", "b": "ms"})
    with tarfile.open(tmp_path / "order.tgz", "w:gz") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("../../../../../escaped", f"{tmp_path}/escaped", "link/escaped"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        archive.add(files, "files")
    with pytest.warns(SiupanWarning), open_pair(tmp_path / "order.tgz"):
        extracted = list(tmp_path.rglob("escaped"))
        assert [file.is_relative_to(temporary_directory) for file in extracted] == [True, True]


def test_open_pair_rejects_nested_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "order.zip", "w") as archive:
        archive.writestr("scene.tar.gz", "")
    with pytest.raises(SiupanError, match="only archives"), open_pair(tmp_path / "order.zip"):
        pass


@pytest.fixture
def server():
    """Yield the address of a local server, and the list of requested paths."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


@pytest.mark.parametrize("scheme", ["/vsicurl/", ""])
def test_open_pair_makes_no_network_request_for_product_files(
    tmp_path, server, scheme, monkeypatch
):
    address, requests = server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("NO_PROXY", raising=False)
    url = f"{scheme}{address}/a.tif"
    source = f"<SimpleSource><SourceFilename>{url}</SourceFilename></SimpleSource>"
    flags = '<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
    band = vendor_products.format_xml(VRTRasterBand=source)
    vrt = f'<VRTDataset rasterXSize="16" rasterYSize="16">{band}{flags}</VRTDataset>'
    mtl = vendor_products.write_landsat_product(tmp_path)
    mtl.write_text(mtl.read_text().replace("L_B1.TIF", "../" * 20 + url))
    with pytest.warns(SiupanWarning, match="lacks B1"), open_pair(mtl):
        pass
    overview = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{url}</MDI></Metadata>'
    for suffix, content in (
        *((suffix, vrt) for suffix in (".ovr", ".OvR", ".msk", ".MSK", ".ovr.ovr", ".aux")),
        (".aux.xml", vendor_products.format_xml(PAMDataset=overview)),
        ("", vrt),
    ):
        if suffix == ".ovr.ovr":
            write_image(tmp_path / "l_b4.tif.ovr", make_noise(1, 8), None)
        vrt_path = write_text(tmp_path / f"l_b4.tif{suffix}", content)
        with pytest.warns(SiupanWarning), suppress(SiupanError), open_pair(mtl) as pair:
            pair.ms.read(pair.ms.box)
        for sidecar in tmp_path.glob("l_b4.tif.*"):
            sidecar.unlink()
        assert not requests, suffix
    # Control: GDAL does request the URL when the user opens the same VRT explicitly.
    with pytest.raises(SiupanError), open_image([vrt_path]) as vrt_image:
        vrt_image.read(vrt_image.box)
    assert requests
