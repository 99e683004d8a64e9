"""`siupan compare`, on synthetic pairs with a known reference."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from click.testing import CliRunner
from pages import ReportPage
from scenes import make_scene, make_transform, write_scene_pair, write_scene_raster
from scipy import ndimage

from siupan_core import FuseOptions, SiupanError, compare, fuse_arrays
from siupan_core.assessment import wald
from siupan_core.assessment.comparison import ComparisonInputs, compare_methods
from siupan_core.assessment.regions import select_diverse_regions
from siupan_core.assessment.results import METHODS, ReducedScores
from siupan_core.assessment.verdicts import format_comparison_verdict
from siupan_core.cli import siupan
from siupan_core.image.arrays import create_array_pair
from siupan_core.image.box import Box
from siupan_core.registration import local_shifts
from siupan_core.runtime.progress import ignore_progress
from siupan_core.sensor.geometry import SensorGeometry

SHIFT = 3, -2
SCENE = make_scene(512, shift=SHIFT)


@pytest.fixture(scope="module")
def pair_paths(tmp_path_factory):
    return write_scene_pair(tmp_path_factory.mktemp("pair"), SCENE)


def run_compare(*arguments):
    result = CliRunner().invoke(siupan, ["compare", *map(str, arguments), "--json"])
    return json.loads(result.stdout.splitlines()[-1])


def test_compare_ranks_methods_and_scores_fused_files(pair_paths, tmp_path):
    exact = write_scene_raster(
        tmp_path / "exact &amp; {{ 1 + 1 }}.tif", SCENE.reference, make_transform(1)
    )
    blurred = ndimage.gaussian_filter(SCENE.reference, (0, 2, 2))[[2, 1, 0], 100:400, 200:]
    blurred = write_scene_raster(tmp_path / "blurred.tif", 2 * blurred, make_transform(1, 200, 100))
    flags = "--fused", exact, "--fused", blurred, "--fused-bands", "3,2,1"
    result = run_compare(*pair_paths, *flags, "--report", tmp_path / "report.html")

    errors = {(row["method"], row["shift_corrected"]): row["ergas"] for row in result["reduced"]}
    assert list(errors.values()) == sorted(errors.values())
    assert errors["gsa", True] < errors["interpolation", True]
    assert all(errors[method, True] < errors[method, False] for method in METHODS)
    assert (result["best"], True) == next(iter(errors))
    full = {row["name"]: row for row in result["full"]}
    assert full[str(exact)]["detail"] == pytest.approx(1, abs=0.05)
    assert full[str(exact)]["colour"] > 0.99
    assert full["interpolation"]["detail"] < 0.2

    page = ReportPage(tmp_path / "report.html")
    assert page.first_line == result["verdict"].splitlines()[0]
    for text in (
        exact.name,
        "+100% from the MS's",
        f"{errors['brovey', False]:.2f}",
        pair_paths[1].name,
    ):
        assert text in page.text
    assert str(pair_paths[1].parent) not in page.text


def test_compare_excludes_categorical_and_empty_bands(tmp_path):
    pair = make_scene(256, shift=SHIFT)
    classes = np.where(np.indices((1, 64, 64)).sum(0) % 40 < 25, 8, 2800)
    extended = pair._replace(ms=np.concatenate([pair.ms, classes, np.nan * classes]))
    original, result = (
        compare(*write_scene_pair(tmp_path / name, scene, dtype="float32"))
        for name, scene in (("original", pair), ("extended", extended))
    )
    assert result.best == original.best
    assert result.reduced[0].ergas == pytest.approx(original.reduced[0].ergas, 0.1)
    assert result.full[0].detail == pytest.approx(original.full[0].detail, 0.1)


@pytest.mark.parametrize("ratio", [2, 3.3])
def test_reduce_pair_matches_reference_blur_and_position(ratio):
    scene = make_scene(330, ratio=ratio, shift=SHIFT)
    scene.ms[:, 30:36, 40:44] = np.nan
    pair = create_array_pair(scene.pan, scene.ms)
    geometry = SensorGeometry(pair.placement, SHIFT)
    windows = dict.fromkeys([Box(20, 30, 180, 190), Box(170, 150, 330, 310)], geometry)
    reduced = wald.reduce_pair(pair, pair.pan, geometry, windows)

    # The generated PAN is the mean of the bands, so any difference is due to blur or position.
    pan, reference = reduced.pair.pan.values[0], reduced.reference.values.mean(0)
    assert np.nanstd(pan - reference) < 0.02 * np.nanstd(reference)
    assert 24 <= np.isnan(reference).sum() < 0.05 * reference.size
    assert reduced.shift == SHIFT


def test_compare_methods_fuses_region_like_whole_scene(monkeypatch):
    pair = create_array_pair(SCENE.pan, SCENE.ms)
    monkeypatch.setattr(
        local_shifts, "_measure_chunk", spy := Mock(wraps=local_shifts._measure_chunk)
    )
    inputs = ComparisonInputs(pair, pair.pan, [], range(4))
    _, details = compare_methods(inputs, [(500, 200)], FuseOptions(), ignore_progress)
    # The scene is one chunk, which the plan measures once, and then once for all windows.
    assert sum(call.args[0].ms is pair.ms for call in spy.call_args_list) == 2
    ((box, _, fusions),) = details.regions
    assert box == Box(72, 256, 328, 512)
    expected, _ = fuse_arrays(SCENE.pan, SCENE.ms)
    np.testing.assert_allclose(fusions[0].image.values, expected[:, *box.slices], atol=1)


def test_compare_accepts_region_in_map_coordinates(pair_paths, tmp_path):
    run_compare(*pair_paths, "--at", 500_300, 4_999_800, "--report", tmp_path / "report.html")
    text = ReportPage(tmp_path / "report.html").text
    assert "from column 220, row 120" in text
    assert "Region 1" in text
    assert "Region 2" not in text
    assert "outside" in run_compare(*pair_paths, "--at", 0, 0)["message"]


def test_select_diverse_regions_skips_flat_cloudy_and_nodata_windows():
    pan = np.random.default_rng(0).normal(1000, 50, (1, 256, 8 * 256))
    ms = np.full((2, 64, 8 * 64), 500.0)
    pan[..., :256] = 1000  # flat
    pan[:, 100:, 256:512] = np.nan
    pan[..., 512:768] = 20 * ndimage.gaussian_filter(pan[..., 512:768], 2)  # cloud
    ms[:, :, 128:192] = 9000
    pan[:, 128, -256:] += 200  # a road
    ms[0, :, -64:] = 2000  # the only other land cover
    pair = create_array_pair(pan, ms)
    windows = list(pair.pan.box.iterate_tiles(256))
    selected = select_diverse_regions(
        pair, SensorGeometry(pair.placement), windows, [], pair.pan.box
    )
    assert len(selected) == 4
    assert windows[-1] in selected[:2]
    assert not set(windows[:3]) & set(selected)


def test_compare_reports_mismatch_in_first_line(pair_paths, tmp_path):
    unrelated = write_scene_raster(
        tmp_path / "other.tif", make_scene(512, seed=1).ms, make_transform(4)
    )
    result = run_compare(pair_paths[0], unrelated, "--report", tmp_path / "report.html")
    assert (result["matched"], result["best"], result["reduced"]) == (False, None, [])
    page = ReportPage(tmp_path / "report.html")
    assert "same place" in page.first_line
    assert "ERGAS" not in page.text


def test_compare_rejects_pair_too_small_to_reduce(tmp_path):
    pair = write_scene_pair(tmp_path, make_scene(160))
    with pytest.raises(SiupanError, match="too few pixels in common to be reduced"):
        compare(*pair, report=tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("errors", "conclusion"),
    [
        ({"gsa": 1, "siupan": 2}, "GSA is the most accurate"),
        ({"siupan": 1, "gsa": 1.01}, "SIUPan and GSA are about equally accurate"),
    ],
)
def test_comparison_verdict_reflects_scores(errors, conclusion):
    rows = [
        ReducedScores(method=method, shift_corrected=corrected, ergas=error, sam=1, windows_won=2)
        for corrected in (True, False)
        for method, error in (errors | {"brovey": 3, "interpolation": 4}).items()
    ]
    verdict = format_comparison_verdict(rows, 4, 0.1, [])
    assert verdict.startswith(conclusion)
    assert "75% below interpolation's" in verdict
    assert "makes little difference" in verdict
