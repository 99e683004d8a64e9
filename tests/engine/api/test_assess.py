"""`siupan assess` on rasters, and its report."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from click.testing import CliRunner
from pages import ReportPage
from rasterio.enums import ColorInterp
from scenes import make_scene, make_transform, write_scene_pair, write_scene_raster
from scipy import ndimage
from vendor_products import write_landsat_product

from siupan_core import (
    FuseOptions,
    OutputOptions,
    SiupanError,
    SiupanWarning,
    assess,
    estimate_shift,
    fuse,
)
from siupan_core.assessment.figures import render_shift_map
from siupan_core.assessment.report import ReportContext
from siupan_core.cli import siupan
from siupan_core.image.arrays import create_array_pair
from siupan_core.runtime.progress import ignore_progress
from siupan_core.sensor.geometry import SensorGeometry

SCENE = make_scene(256, shift=(3, -2))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Return the paths of the PAN, the MS and the reference."""
    directory = tmp_path_factory.mktemp("pair")
    return *write_scene_pair(directory, SCENE), write_scene_raster(
        directory / "reference.tif", SCENE.reference, make_transform(1)
    )


@pytest.fixture(scope="module")
def options(paths):
    estimate_shift(*paths[:2], registration=(path := paths[0].with_name("shift.json")))
    return FuseOptions(registration=path)


def run_assess(*arguments):
    return CliRunner().invoke(siupan, ["assess", *map(str, arguments)])


def test_assess_json_scores_corrected_and_original_pair(paths):
    pan, ms, reference = paths
    result = json.loads(run_assess(pan, ms, "--fused", reference, "--json").stdout.splitlines()[-1])
    assert (result["dx"], result["dy"]) == pytest.approx((3, -2), abs=0.2)
    assert result["corrected"]["hqnr"] > 0.9 > 0.7 > result["original"]["hqnr"]
    assert result["corrected"].keys() >= {"d_lambda", "d_s", "qnr", "hqnr"}
    assert (result["reference"], result["report"]) == (None, None)


def test_assess_text_lists_metrics(paths, options):
    pan, ms, reference = paths
    flags = "--fused", reference, "--reference", reference, "--registration", options.registration
    rows = {
        line.split()[0]: line.split()[1:]
        for line in run_assess(pan, ms, *flags).stdout.splitlines()
    }
    assert rows["hqnr"][0] == f"{assess(*paths, options=options).corrected.hqnr:.4f}"
    assert (rows["ergas"], rows["q2n"]) == (["0.0000"], ["1.0000"])


def test_assess_treats_crop_nodata_and_alpha_equally(paths, options, tmp_path):
    pan, ms, reference = paths
    fused = (SCENE.reference + np.random.default_rng(0).normal(0, 20, SCENE.reference.shape)).clip(
        1
    )
    slices = np.s_[:, 37:201, 50:]
    valid = np.zeros((1, 256, 256), bool)
    valid[slices] = True
    cropped = write_scene_raster(tmp_path / "cropped.tif", fused[slices], make_transform(1, 50, 37))
    padded = np.pad(np.where(valid, fused, 9999), ((0, 0), (5, 9), (7, 3)), constant_values=9999)
    larger = write_scene_raster(
        tmp_path / "larger.tif", padded, make_transform(1, -7, -5), nodata=9999
    )
    alpha = write_scene_raster(
        tmp_path / "alpha.tif", np.concatenate([fused, 65535 * valid]), make_transform(1)
    )
    with rasterio.open(alpha, "r+") as file:
        file.colorinterp = [*file.colorinterp[:4], ColorInterp.alpha]

    first, *others = (
        assess(pan, ms, path, reference, options=options) for path in (cropped, larger, alpha)
    )
    expected = SCENE.reference.round()[slices]
    relative = ((fused.round()[slices] - expected) ** 2).mean((1, 2)) / expected.mean((1, 2)) ** 2
    assert first.reference.ergas == pytest.approx(25 * np.sqrt(relative.mean()), rel=1e-5)
    for other in others:
        assert vars(other.corrected) == pytest.approx(vars(first.corrected), abs=1e-6)
        assert vars(other.reference) == pytest.approx(vars(first.reference), abs=1e-6)


def test_assess_resamples_fused_image_on_other_grid(paths, options, tmp_path):
    pan, ms, reference = paths
    finer = write_scene_raster(
        tmp_path / "finer.tif", SCENE.reference.repeat(2, 1).repeat(2, 2), make_transform(0.5)
    )
    with pytest.warns(SiupanWarning, match="is resampled"):
        result = assess(pan, ms, finer, reference, options=options)
    assert result.reference.q2n > 0.98


@pytest.mark.parametrize(
    ("image", "left", "message"),
    [(SCENE.reference[:3], 0, "has 3 band(s)"), (SCENE.reference, 9000, "does not lie on")],
)
def test_assess_rejects_incompatible_fused_image(paths, tmp_path, image, left, message):
    fused = write_scene_raster(tmp_path / "fused.tif", image, make_transform(1, left))
    result = run_assess(*paths[:2], "--fused", fused, "--report", tmp_path / "report.html")
    assert result.exit_code == 1
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [fused]


@pytest.mark.parametrize("index", range(4))
def test_assess_refuses_to_overwrite_input_with_report(paths, options, index):
    target = (*paths, options.registration)[index]
    original_bytes = target.read_bytes()
    with pytest.raises(SiupanError, match="also an input"):
        assess(*paths, report=target, options=options)
    assert target.read_bytes() == original_bytes


def test_report_is_self_contained_and_escapes_names(paths, options, tmp_path):
    pan, _, reference = paths
    name = "São {{ 1 + 1 }} &amp; x" + ("" if sys.platform == "win32" else ' <script a="b">')
    fused = write_scene_raster(tmp_path / f"{name}.tif", SCENE.reference * 1.02, make_transform(1))
    ms = write_scene_raster(tmp_path / "ms.tif", SCENE.ms, make_transform(4))
    with rasterio.open(ms, "r+") as file:
        file.set_band_description(2, "<i>green</i>")
    result = assess(pan, ms, fused, reference, report=tmp_path / "report.html", options=options)

    page = ReportPage(result.report)
    assert not page.tags & {"script", "link", "i"}
    scores = result.corrected.d_s, result.original.hqnr, result.reference.ergas
    for text in (name, "<i>green</i>", "+2.00%", *(f"{score:.4f}" for score in scores)):
        assert text in page.text
    *crops, _ = (np.asarray(image, float) for image in page.decode_images())
    _, ms_crop, fused_crop, expected = crops[:4]
    assert np.abs(fused_crop - expected).mean() < 0.3 * np.abs(ms_crop - expected).mean()


def test_report_handles_single_band_with_nodata(tmp_path):
    scene = make_scene((96, 200), bands=1)
    scene.reference[:, :, :120] = 0
    fused = write_scene_raster(tmp_path / "fused.tif", scene.reference, make_transform(1), nodata=0)
    result = assess(*write_scene_pair(tmp_path, scene), fused, report=tmp_path / "report.html")
    assert result.corrected.d_lambda == 0
    assert ReportPage(result.report).decode_images()[-1].size == (640, 308)


@pytest.mark.parametrize("shift", [(1, 0), (0, -1)])
def test_render_shift_map_points_arrows_along_shift(shift):
    pair = create_array_pair(np.ones((256, 256)), np.ones((1, 64, 64)))
    image = render_shift_map(pair, SensorGeometry(pair.placement, shift), ignore_progress)[0]
    red, _, blue = np.asarray(image, int).transpose(2, 0, 1)
    arrows, _ = ndimage.label(red - blue > 50, np.ones((3, 3)))
    points = np.argwhere(arrows == arrows.max() // 2)[:, ::-1]
    head_direction = points.mean(0) - (points.min(0) + points.max(0)) / 2
    assert head_direction @ shift > 2


def test_help_imports_no_heavy_modules():
    script = """
import sys
from siupan_core.cli import siupan
for command in ([], ["assess"], ["compare"], ["batch"]):
    siupan([*command, "--help"], standalone_mode=False)
sys.exit(bool({"torch", "rasterio", "distributed"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_assess_identifies_band_subset_by_tag_name_or_option(paths, options, tmp_path):
    pan, ms, reference = paths
    subset = SCENE.reference[[2, 0]] * np.array([1.1, 1])[:, None, None]
    unlabeled, named, tagged = (
        tmp_path / f"{name}.tif" for name in ("unlabeled", "named", "tagged")
    )
    write_scene_raster(unlabeled, subset, make_transform(1))
    with rasterio.open(write_scene_raster(named, subset, make_transform(1)), "r+") as file:
        file.descriptions = "red", "blue"
    with rasterio.open(
        write_scene_raster(tmp_path / "ms.tif", SCENE.ms, make_transform(4)), "r+"
    ) as file:
        file.descriptions = "blue", "green", "red", "nir"
    with rasterio.open(
        write_scene_raster(tagged, subset / 2000 - 0.1, make_transform(1), "float32"), "r+"
    ) as file:
        source = [{"band": band, "gain": 1 / 2000, "offset": -0.1} for band in (3, 1)]
        file.update_tags(SIUPAN_SOURCE=json.dumps(source))

    for result in (
        assess(pan, ms, unlabeled, reference, fused_bands="3,1", options=options),
        assess(pan, tmp_path / "ms.tif", named, reference, options=options),
        assess(pan, ms, tagged, reference, options=options, report=tmp_path / "report.html"),
    ):
        biases = {band.band: band.reference.bias for band in result.bands}
        assert biases == pytest.approx({1: 0, 3: 0.1}, abs=1e-3)


def test_assess_detects_band_subset_of_own_fusion(paths, options, tmp_path):
    gsa_options = replace(options, method="gsa", bands=[4, 2])
    fuse(*paths[:2], tmp_path / "fused.tif", gsa_options)
    result = assess(*paths[:2], tmp_path / "fused.tif", options=options)
    assert [band.band for band in result.bands] == [2, 4]
    assert result.corrected.colour > result.baseline.colour


@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_assess_scores_reflectance_like_stored_values(tmp_path, dtype):
    product = write_landsat_product(tmp_path / "product")
    for number in range(1, 10):
        band, pixel = (SCENE.pan, 1) if number == 8 else (SCENE.ms[[number % 4]], 4)
        (path := product.with_name(f"l_b{number}.tif")).unlink()  # GDAL would delete the MTL too
        write_scene_raster(path, 6000 + 8 * band, make_transform(pixel))
    gsa_options = FuseOptions(method="gsa", shift=(3, -2), bands=[4, 2])
    scores = []
    for output_options in (OutputOptions(), OutputOptions(units="reflectance", dtype=dtype)):
        fuse(product, (), tmp_path / "fused.tif", gsa_options, output_options)
        scores.append(
            vars(assess(product, (), tmp_path / "fused.tif", options=gsa_options).corrected)
        )
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_assess_ignores_masked_pixels(paths, options, tmp_path):
    pan, ms, reference = paths
    excluded = np.zeros((1, 256, 256))
    excluded[:, 64:128, 32:200] = 1
    fused = write_scene_raster(
        tmp_path / "fused.tif", SCENE.reference * (1 + excluded), make_transform(1)
    )
    mask = write_scene_raster(tmp_path / "mask.tif", excluded, make_transform(1), "uint8")
    result = assess(pan, ms, fused, reference, options=replace(options, mask=str(mask)))
    assert result.reference.ergas == 0
    assert result.corrected.colour > 0.99


def test_report_shows_mismatch_and_every_warning(paths, tmp_path):
    unrelated = make_scene(256, seed=1)
    bands = [
        write_scene_raster(tmp_path / f"b{n}.tif", band[None], make_transform(4))
        for n, band in enumerate(unrelated.ms)
    ]
    fused = write_scene_raster(
        tmp_path / "fused.tif",
        2 * unrelated.reference.repeat(2, 1).repeat(2, 2),
        make_transform(0.5),
    )
    with pytest.warns(SiupanWarning) as captured_warnings:
        result = assess(paths[0], bands, fused, report=tmp_path / "report.html")
    page = ReportPage(result.report)
    assert not result.matched
    assert "same place" in page.first_line
    inputs = f"{paths[0].parent}{os.sep}"
    assert len(captured_warnings) >= 3  # the grid, the match and the units
    for text in (*(warning.message for warning in captured_warnings), *bands):
        assert str(text).replace(f"{tmp_path}{os.sep}", "").replace(inputs, "") in page.text
    assert tmp_path.name not in page.text
    assert inputs not in page.text


@pytest.mark.parametrize("directory", ["/home/o'neill", "client", "https://host/client"])
def test_report_context_removes_directories(directory):
    message = "'{}pan.tif' and '{}ms.tif' overlap by 1/2; 'subclient/a.tif' is skipped."
    warning = message.format(f"{directory}/", "/vsizip//tmp/user/a.zip/")
    context = ReportContext({"PAN": [f"{directory}/pan.tif"]}, [], [warning]).remove_directories()
    assert (context.files, context.warnings) == ({"PAN": ["pan.tif"]}, [message.format("", "")])
