"""Finding the products of a batch under a directory."""

import shutil
import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import vendor_products
from vendor_products import write_images, write_text

from siupan_core.raster.inputs import open_pair
from siupan_core.raster.products import bundles, generic
from siupan_core.raster.products.discovery import find_products

PAIR = {"pan": "pan", "ms": "ms"}


def find_with_warnings(root, excluded_directory=None):
    """Return the relative path of each product by its output stem, and the warnings' text."""
    with warnings.catch_warnings(record=True, action="always") as records:
        products = find_products(root, excluded_directory)
    paths = {stem: path.relative_to(root.resolve()).as_posix() for stem, path in products.items()}
    return paths, " ".join(str(record.message) for record in records)


def test_find_products_names_each_product(tmp_path):
    vendor_products.write_airbus_product(tmp_path / "order 1")
    vendor_products.write_landsat_product(tmp_path, scene="A")
    vendor_products.write_landsat_product(tmp_path, scene="B")
    vendor_products.write_landsat_product(tmp_path / "level2", "LANDSAT_9", level="L2SP")
    write_images(tmp_path, {"split/PAN/a": "left", "split/PAN/b": "right", "split/MS/a": "ms"})
    write_images(tmp_path / "out", PAIR)
    shutil.make_archive(str(tmp_path / "plain"), "zip", write_images(tmp_path / "plain", PAIR))
    for name in ("packed.tar.gz", "packed.zip", ".hidden/a.zip", "notes/a.txt"):
        write_text(tmp_path / name, "")
    products, messages = find_with_warnings(tmp_path / "notes/..", tmp_path / "out")
    assert products == {
        **{"A": "A_MTL.json", "B": "B_MTL.json", "level2": "level2", "order_1": "order 1"},
        **{"packed": "packed.tar.gz", "packed-2": "packed.zip", "plain": "plain", "split": "split"},
    }
    assert (
        messages
        == f"In '{tmp_path.as_posix()}', the batch ignores 'plain.zip' (already extracted)."
    )
    assert find_products(tmp_path / "order 1") == {"order_1": tmp_path / "order 1"}


@pytest.mark.parametrize(
    ("files", "expected", "skipped"),
    [
        ({"pan/a": "left", "pan/b": "right", "bands/b1": 0, "bands/b2": 1}, ["."], ""),
        ({"x/a": "left", "x/b": "right", "y/b1": 0, "y/b2": 1}, ["."], ""),
        ({"pan/a": "pan", "pan/b": "ms", "other/a": "pan", "other/b": "ms"}, ["other", "pan"], ""),
        ({"z/c": "pan", "x/a": "pan", "x/b": "ms", "y/a": "pan", "y/b": "ms"}, ["x", "y"], "c"),
        ({"a": "pan", "b": "ms", "browse/a": "pan", "browse/b": "ms"}, ["."], ""),
        ({"a_th": "pan", "b_th": "ms", "x/a": "pan", "x/b": "ms"}, ["x"], ""),
        ({"site_p/a": "pan", "site_p/b": "ms"}, ["site_p"], ""),
        ({"a": "pan", "b": "ms", "later/a": "pan", "later/b": "ms"}, [".", "later"], ""),
        ({"pan": "pan", "ms/vnir": "ms", "ms/swir": "coarse"}, ["."], ""),
        ({"cloud/a": "pan", "cloud/b": "ms", "masks/c": 0, "masks/d": 1}, ["cloud"], "cd"),
        ({"x/a": "pan", "x/b": "ms", "y/a": "distant pan", "y/b": "browse"}, ["x", "y"], ""),
    ],
)
def test_find_products_groups_images_by_content(tmp_path, files, expected, skipped):
    products, messages = find_with_warnings(write_images(tmp_path, files))
    assert list(products.values()) == expected
    assert [name for name in "abcd" if f"'{name}.tif'" in messages] == list(skipped)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_find_products_skips_archive_only_if_its_images_are_extracted(tmp_path, archive_format):
    root, source = tmp_path / "root", write_images(tmp_path / "source", PAIR)
    for name in ("copy", "site", "TH/order"):
        shutil.make_archive(str(root / name), archive_format, source)
    shutil.copytree(source, root / "copy")
    write_images(root / "site", {"pan": "distant pan", "ms": "distant ms"})
    suffix = ".zip" if archive_format == "zip" else ".tar.gz"
    products, messages = find_with_warnings(root)
    assert set(products.values()) == {"copy", "site", f"site{suffix}", f"TH/order{suffix}"}
    assert f"'copy{suffix}' (already extracted)" in messages


def test_find_products_follows_each_directory_link_once(tmp_path):
    root = write_images(tmp_path / "root/real", PAIR).parent
    targets = {"linked": write_images(tmp_path / "source", PAIR), "alias": root / "real"}
    for name, target in (targets | {"loop": tmp_path, "offline": tmp_path / "absent"}).items():
        (root / name).symlink_to(target)
    products, messages = find_with_warnings(root)
    assert list(products.values()) == ["linked", "real"]
    assert "'alias', 'loop' (a link to" in messages and "'offline' (a broken link)" in messages


def test_find_products_accounts_for_everything_around_vendor_products(tmp_path):
    vendor_products.write_landsat_product(tmp_path, scene="A")
    vendor_products.write_landsat_product(tmp_path, scene="B", level="L2SP")
    vendor_products.write_landsat_product(tmp_path, "LANDSAT_9", scene="C")
    (tmp_path / "c_b8.tif").unlink()
    pan, _ = vendor_products.write_airbus_product(tmp_path / "order")
    for path in (pan.with_name("more.zip"), tmp_path / "extra.tif", tmp_path / "x.7z"):
        write_text(path, "")
    products, messages = find_with_warnings(tmp_path)
    assert {Path(path).name for path in products.values()} == {
        *("A_MTL.json", "C_MTL.xml", pan.name, "more.zip")
    }
    assert all(f"'{name}' (" in messages for name in ("B_MTL.xml", "extra.tif", "x.7z"))


def test_find_products_compares_and_opens_few_of_many_products(tmp_path, monkeypatch):
    comparisons, openings = Mock(wraps=bundles._is_complement), Mock(wraps=generic.open_file)
    monkeypatch.setattr(bundles, "_is_complement", comparisons)
    monkeypatch.setattr(generic, "open_file", openings)
    write_images(tmp_path / "plain/0", PAIR)
    for index in range(40):
        shutil.copytree(tmp_path / "plain/0", tmp_path / f"plain/{index + 1}")
        for band_id, image in (("P", "pan"), ("MS1", "ms")):
            path = vendor_products.write_imd(tmp_path / f"flat/{band_id}-{index}.IMD", band_id)
            shutil.copy(tmp_path / f"plain/0/{image}.tif", path.with_suffix(".TIF"))
    products = find_products(tmp_path)
    assert len(products) == 81
    assert (comparisons.call_count, openings.call_count) == (80, 4)
    with open_pair(products["flat_P-7"]) as pair:
        assert pair.ms.name.endswith("MS1-7.TIF")
    assert comparisons.call_count <= 80 + bundles.CANDIDATE_COUNT
