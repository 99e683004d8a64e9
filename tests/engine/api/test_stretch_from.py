"""One stretch for several pictures: `stretch_from` and a batch's `common_stretch`."""

import json

import numpy as np
import pytest
import rasterio
from scenes import ALIGNED_SCENE, read_raster, write_scene_pair

from siupan_core import FuseOptions, OutputOptions, SiupanError, SiupanWarning, fuse, fuse_batch

pytestmark = pytest.mark.filterwarnings("ignore:.*no band colour metadata")

OPTIONS = FuseOptions(method="gsa", shift=(0, 0))
COMMON = np.s_[:, :, 16:112]  # of the left half, which all variants share


def write_variant(directory, right_gain=1.0, gain=1.0, scale=None):
    """Write the scene with a brighter right half, which changes its own stretch."""

    def apply_gains(image):
        half = image.shape[2] // 2
        return gain * image * np.repeat([1, right_gain], half)

    scene = ALIGNED_SCENE._replace(
        pan=apply_gains(ALIGNED_SCENE.pan), ms=apply_gains(ALIGNED_SCENE.ms)
    )
    pan, ms = write_scene_pair(directory, scene)
    if scale:
        with rasterio.open(ms, "r+") as dataset:
            dataset.scales = [scale] * 4
    return pan, ms


def fuse_picture(pair, **options):
    fuse(*pair, path := pair[0].with_name("picture.tif"), OPTIONS, OutputOptions(**options))
    return path


def get_level_difference(first, second):
    return abs((read_raster(first) - read_raster(second))[COMMON].mean())


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return fuse_picture(write_variant(tmp_path_factory.mktemp("a"), scale=1e-4), picture="natural")


@pytest.mark.parametrize("variant", [{"right_gain": 2}, {"gain": 4, "scale": 2.5e-5}])
def test_fuse_matches_levels_of_stretch_from(tmp_path, reference, variant):
    picture = fuse_picture(write_variant(tmp_path, **variant), stretch_from=reference)
    assert get_level_difference(picture, reference) < 1  # the gain of the detail differs a little


def test_fuse_reuses_bands_of_stretch_from_without_band_tag(tmp_path):
    stretch = {"bands": [4, 1, 2], "black": [0, 0, 0], "white": [1, 1, 1], "gamma": 1}
    path = tmp_path / "old.json"
    path.write_text(
        json.dumps({"SIUPAN_PICTURE": "natural", "SIUPAN_STRETCH": json.dumps(stretch)})
    )
    with pytest.warns(SiupanWarning, match="blank"):
        picture = fuse_picture(write_variant(tmp_path), stretch_from=path)
    with rasterio.open(picture) as dataset:
        assert json.loads(dataset.tags()["SIUPAN_STRETCH"]) == stretch


def test_fuse_rejects_unsuitable_stretch_from(tmp_path, reference):
    pair = write_variant(tmp_path)
    for path in (pair[1], tmp_path / "missing.json"):
        with pytest.raises(SiupanError, match="has no valid stretch"):
            fuse_picture(pair, stretch_from=path)
    with pytest.raises(SiupanError, match="is a natural picture, not a false-colour one"):
        fuse_picture(pair, picture="false-colour", stretch_from=reference)
    with pytest.raises(SiupanError, match="also an input"):
        fuse(*pair, reference, OPTIONS, OutputOptions(stretch_from=reference))


def test_fuse_batch_keeps_common_stretch_when_rows_are_added(tmp_path):
    def run_batch(names):
        rows = [f"{name}/pan.tif,{name}/ms.tif,out/{name}.tif" for name in names]
        (tmp_path / "list.csv").write_text("\n".join(["pan,ms,output", *rows]))
        return fuse_batch(tmp_path / "list.csv", OPTIONS, common_stretch=True)

    for name, right_gain in ("a", 1), ("b", 2), ("c", 0.5):
        write_variant(tmp_path / name, right_gain)
    run_batch("xab")
    statuses = [row.status for row in run_batch("xabc").rows]
    assert statuses == ["failed", "skipped", "skipped", "fused"]
    for name in "bc":
        assert get_level_difference(tmp_path / "out/a.tif", tmp_path / f"out/{name}.tif") < 1
