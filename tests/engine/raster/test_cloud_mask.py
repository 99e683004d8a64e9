"""The exclusion mask that `cloud_mask` decodes from a product's flags."""

import json

import numpy as np
import pytest
import vendor_products
from scenes import make_transform, write_raster

from siupan_core import FuseOptions, SiupanError
from siupan_core.api.opening import open_job_inputs
from siupan_core.raster.inputs import list_input_files

pytestmark = pytest.mark.filterwarnings("ignore:.*is selected as the PAN")


def read_excluded_columns(product, pixel_size, **options):
    """Return the columns of a raster with `pixel_size` that are excluded in the first PAN row."""
    with open_job_inputs(product, (), FuseOptions(cloud_mask=True, **options)) as inputs:
        excluded = inputs.pairs[0].excluded
        row = excluded.read(excluded.box).values[0, 0]
    return np.flatnonzero(row[::pixel_size]).tolist()


def make_codes(size, *codes, dtype="uint16"):
    """Return a band whose columns have `codes`, padded with the first one."""
    return np.tile(np.array([*codes, *codes[:1] * (size - len(codes))], dtype), (1, size, 1))


@pytest.mark.parametrize(
    ("fields", "clear", "cloudy"),
    [  # clear land, fill, water or medium confidence, and snow; then the kinds of cloud and shadow
        ("FILE_NAME_QUALITY_L1_PIXEL", (21824, 1, 21952, 30048), (21826, 22280, 23888, 54596)),
        (
            "COLLECTION_NUMBER=1\nFILE_NAME_BAND_QUALITY",
            (2720, 1, 2752, 3744),
            (2800, 2976, 6816),
        ),
        ("FILE_NAME_BAND_QUALITY", (20480, 1, 36864, 23552), (53248, 28672)),
    ],
)
def test_open_job_inputs_decodes_landsat_collection(tmp_path, fields, clear, cloudy):
    mtl = vendor_products.write_landsat_product(tmp_path)
    mtl.write_text(f'{fields} = "qa.tif"\n{mtl.read_text()}')
    write_raster(tmp_path / "qa.tif", make_codes(16, *clear, *cloudy), make_transform(2))
    assert read_excluded_columns(mtl, 2) == list(range(4, 4 + len(cloudy)))
    added = {*list_input_files(mtl, cloud_mask=True)} - {*list_input_files(mtl)}
    assert added == {tmp_path / "qa.tif"}


def test_open_job_inputs_decodes_sentinel2_classes(tmp_path):
    mtd, href = vendor_products.write_sentinel2_product(tmp_path), "GRANULE/G/IMG_DATA/T_SCL_20m"
    end = "</n1:Product>"
    mtd.write_text(mtd.read_text().replace(end, f"<IMAGE_FILE>{href}</IMAGE_FILE>{end}"))
    write_raster(tmp_path / f"{href}.jp2", make_codes(18, *range(12)), make_transform(20))
    assert read_excluded_columns(mtd, 2) == [3, 8, 9, 10]


def test_open_job_inputs_decodes_sentinel2_level_1_mask_without_snow(tmp_path):
    mtd = vendor_products.write_sentinel2_product(tmp_path, "1C")
    bands = np.concatenate([make_codes(6, *[0] * index, 1) for index in (1, 3, 4)])
    path = tmp_path / "GRANULE/G/QI_DATA/MSK_CLASSI_B00.jp2"
    vendor_products.write_image(path, bands, make_transform(60))
    assert read_excluded_columns(mtd, 6) == [1, 3]


def test_open_job_inputs_unites_stac_classes_with_mask(tmp_path):
    path = vendor_products.write_stac_item(tmp_path)
    item = json.loads(path.read_text())
    item["assets"]["scl"] = {"href": "d.tif", "roles": ["data"]}
    path.write_text(json.dumps(item))
    write_raster(tmp_path / "d.tif", make_codes(16, 4, 9), make_transform(4))
    mask = write_raster(tmp_path / "mask.tif", make_codes(16, 0, 0, 0, 1), make_transform(4))
    assert read_excluded_columns(path, 4, mask=mask) == [1, 3]


def test_open_job_inputs_rejects_product_without_flags(tmp_path):
    with pytest.raises(SiupanError, match="no cloud flags were found"):
        read_excluded_columns(vendor_products.write_landsat_product(tmp_path), 2)
