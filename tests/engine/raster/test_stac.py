"""The band metadata of STAC items."""

import json

import pytest
from scenes import make_noise, make_transform, write_raster

from siupan_core import SiupanError, SiupanWarning
from siupan_core.raster.inputs import open_inputs

SCALING = {"raster:scale": 1e-4, "raster:offset": -0.1}
V10_ASSET = {
    "eo:bands": [{"common_name": "red"}],
    "raster:bands": [{"scale": 1e-4, "offset": -0.1, "nodata": 0}],
}


def read_ms_band(directory, asset, properties, level=2000, count=1):
    """Return the MS band of an item whose values are just above `level`, and the warnings."""
    write_raster(directory / "a.tif", make_noise(1, 64), make_transform(1))
    write_raster(directory / "b.tif", make_noise(count, 16) + level, make_transform(4))
    ms = {"href": "b.tif", "roles": ["reflectance"], **asset}
    assets = {"pan": {"href": "a.tif", "raster:offset": 0, "eo:common_name": "pan"}, "ms": ms}
    item = {"stac_version": "1.1.0", "id": "X_L2A", "properties": properties, "assets": assets}
    (directory / "item.json").write_text(json.dumps(item))
    with pytest.warns(SiupanWarning) as caught, open_inputs(directory / "item.json") as inputs:
        return inputs.band_info[-1], " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("asset", "properties"),
    [
        (V10_ASSET, {}),
        (SCALING | {"eo:common_name": "red", "nodata": 0}, {}),
        ({"bands": [{"eo:common_name": "red"}]}, SCALING | {"nodata": 0}),
        (
            {"raster:scale": 1, "nodata": 0, "bands": [{"eo:common_name": "red", **SCALING}]},
            {"nodata": 5, "view:offset": 7},
        ),
        (
            {"bands": [{"name": "B4"}], "nodata": 0},
            {"bands": [{"name": "B3"}, {"name": "B4", "eo:common_name": "red", **SCALING}]},
        ),
    ],
)
def test_open_inputs_inherits_band_fields_from_asset_and_item(tmp_path, asset, properties):
    band, _ = read_ms_band(tmp_path, asset, properties)
    assert (band.name, band.scale, band.offset, band.nodata) == ("red", 1e-4, -0.1, 0)
    assert band.reflectance == (1e-4, -0.1, True)


@pytest.mark.parametrize(
    ("is_flagged", "level", "offset", "has_warning"),
    [(True, 2000, 0, False), (False, 400, 0, True), (False, 850, -0.1, False)],
)
def test_open_inputs_removes_offset_only_if_already_applied(
    tmp_path, is_flagged, level, offset, has_warning
):
    properties = {"earthsearch:boa_offset_applied": is_flagged}
    band, warnings = read_ms_band(tmp_path, V10_ASSET, properties, level)
    assert (band.scale, band.offset, band.reflectance) == (1e-4, offset, (1e-4, offset, True))
    assert ("already applied" in warnings) == has_warning


def test_open_inputs_rejects_unknown_offset_that_makes_scene_negative(tmp_path):
    with pytest.raises(SiupanError, match=r"offset of -0\.2 makes 100% of .*b\.tif"):
        read_ms_band(tmp_path, {"raster:scale": 2.75e-5, "raster:offset": -0.2}, {})


def test_open_inputs_applies_asset_fields_to_every_band(tmp_path):
    band, _ = read_ms_band(tmp_path, SCALING | {"nodata": 0}, {}, count=3)
    assert (band.scale, band.offset, band.nodata) == (1e-4, -0.1, 0)
