"""Each metric against an independent implementation or an analytic value."""

import subprocess
import sys
from dataclasses import asdict
from itertools import combinations

import numpy as np
import pytest
import torch
from scenes import make_scene
from scipy import ndimage
from skimage.metrics import structural_similarity
from torchmetrics.functional import image as torchmetrics

from siupan_core import FuseOptions, SiupanError, SiupanWarning, assess_arrays
from siupan_core.assessment import accumulators, metrics, scoring
from siupan_core.image.box import Box
from siupan_core.registration.global_shift import Registration
from siupan_core.sensor.geometry import SensorGeometry
from siupan_core.sensor.shift_field import ShiftField

SHIFT = 3, -2


@pytest.fixture(scope="module")
def scene():
    return make_scene(256, shift=SHIFT)


def add_fusion_errors(reference):
    """Return a simulated fusion with blur, noise and per-band gain errors."""
    noise = np.random.default_rng(1).normal(0, 15, reference.shape)
    gains = np.linspace(0.95, 1.08, len(reference))[:, None, None]
    return gains * ndimage.gaussian_filter(reference, (0, 0.8, 0.8)) + noise


@pytest.fixture
def run_assessment(monkeypatch):
    """Assess with a specified geometry, so that the scores do not depend on registration."""

    def assess_with_geometry(scene, fused, reference=None, tile_size=None, **geometry):
        def get_registration(pair, options):
            return Registration(SensorGeometry(pair.placement, **geometry), None, True, 1.0)

        monkeypatch.setattr(scoring, "resolve_registration", get_registration)
        options = FuseOptions(tile_size=tile_size)
        return assess_arrays(scene.pan, scene.ms, fused, reference, options=options)

    return assess_with_geometry


def to_batch(image):
    return torch.from_numpy(np.ascontiguousarray(image))[None]


def flatten_scores(result):
    groups = result.corrected, result.original, result.baseline, result.reference
    bands = [error for band in result.bands for error in (band.ms, band.reference)]
    return [value for group in (*groups, *bands) if group for value in asdict(group).values()]


def test_ergas_and_sam_match_torchmetrics(scene, run_assessment):
    fused = add_fusion_errors(scene.reference)
    scores = run_assessment(scene, fused, scene.reference).reference
    images = to_batch(fused), to_batch(scene.reference)
    ergas = torchmetrics.error_relative_global_dimensionless_synthesis(*images, ratio=4)
    assert scores.ergas == pytest.approx(float(ergas), rel=1e-5)
    angle = torchmetrics.spectral_angle_mapper(*images)
    assert scores.sam == pytest.approx(float(angle.rad2deg()), rel=1e-5)


def test_sam_skips_zero_pixels(scene, run_assessment):
    fused = add_fusion_errors(scene.reference)
    fused[:, :20] = 0
    angle = torchmetrics.spectral_angle_mapper(
        to_batch(fused[:, 20:]), to_batch(scene.reference[:, 20:])
    )
    sam = run_assessment(scene, fused, scene.reference).reference.sam
    assert sam == pytest.approx(float(angle.rad2deg()), rel=1e-5)


def test_ssim_matches_scikit_image(scene, run_assessment):
    fused = add_fusion_errors(scene.reference)
    _, ssim = structural_similarity(
        fused,
        scene.reference,
        channel_axis=0,
        data_range=scene.reference.max(),
        gaussian_weights=True,
        use_sample_covariance=False,
        full=True,
    )
    expected = ssim[:, 7:-7, 7:-7].mean()  # scikit-image truncates its Gaussian earlier
    assert run_assessment(scene, fused, scene.reference).reference.ssim == pytest.approx(
        expected, abs=3e-4
    )


def test_scc_matches_torchmetrics(scene, run_assessment):
    fused = add_fusion_errors(scene.reference)
    expected = torchmetrics.spatial_correlation_coefficient(
        to_batch(fused), to_batch(scene.reference)
    )
    assert run_assessment(scene, fused, scene.reference).reference.scc == pytest.approx(
        float(expected), abs=0.005
    )

    # A flat border removes the effect of torchmetrics' padding; flat windows count as zero.
    x, y = (
        to_batch(np.pad(image[0, :64, :64], 16)[None]).float() for image in (fused, scene.reference)
    )
    total = torchmetrics.spatial_correlation_coefficient(x, y) * x.numel()
    assert float(metrics.compute_scc_map(x, y)[0].sum()) == pytest.approx(float(total), rel=1e-4)


def get_conjugate(z):
    return np.concatenate([z[:1], -z[1:]])


def multiply_hypercomplex(x, y):
    """Multiply hypercomplex numbers on the first axis, by the Cayley-Dickson construction."""
    if len(x) == 1:
        return x * y
    (a, b), (c, d) = np.split(x, 2), np.split(y, 2)
    return np.concatenate(
        [
            multiply_hypercomplex(a, c) - multiply_hypercomplex(get_conjugate(d), b),
            multiply_hypercomplex(d, a) + multiply_hypercomplex(b, get_conjugate(c)),
        ]
    )


def compute_expected_q2n(reference, fused):
    """Garzelli and Nencini's definition on one block, with a product for every pixel."""
    reference, fused = reference.reshape(len(reference), -1), fused.reshape(len(reference), -1)
    mean, deviation = reference.mean(1, keepdims=True), reference.std(1, ddof=1, keepdims=True)
    padding = np.ones(
        (2 ** int(np.ceil(np.log2(len(reference)))) - len(reference), reference.shape[1])
    )
    z, v = (
        np.concatenate([(image - mean) / deviation + 1, padding]) for image in (reference, fused)
    )
    mean_z, mean_v = z.mean(1), v.mean(1)
    covariance = multiply_hypercomplex(z, get_conjugate(v)).mean(1) - multiply_hypercomplex(
        mean_z, get_conjugate(mean_v)
    )
    norm_z, norm_v = np.linalg.norm(mean_z), np.linalg.norm(mean_v)
    contrast = 2 * np.linalg.norm(covariance) / (z.var(1).sum() + v.var(1).sum())
    return contrast * 2 * norm_z * norm_v / (norm_z**2 + norm_v**2)


def split_blocks(image, block_size):
    rows, columns = (range(0, size, block_size) for size in image.shape[-2:])
    return [
        image[..., top : top + block_size, left : left + block_size]
        for top in rows
        for left in columns
    ]


@pytest.mark.filterwarnings("ignore::siupan_core.SiupanWarning")
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 7, 8])
def test_q2n_matches_hypercomplex_definition(bands, run_assessment):
    scene = make_scene(64, bands)
    # Mixed and shifted bands make the imaginary parts significant.
    fused = 0.6 * add_fusion_errors(scene.reference) + 0.4 * np.roll(
        scene.reference, (1, 2), (0, 1)
    )
    expected = np.mean(
        list(map(compute_expected_q2n, split_blocks(scene.reference, 32), split_blocks(fused, 32)))
    )
    assert run_assessment(scene, fused, scene.reference).reference.q2n == pytest.approx(
        expected, abs=1e-5
    )


def test_q2n_is_four_fifths_for_doubled_contrast(scene):
    reference = to_batch(scene.reference[:, :32, :32])
    doubled = 2 * reference - reference.mean((2, 3), keepdim=True)
    index = metrics.compute_q2n(metrics.compute_block_moments([reference, doubled], None))
    assert float(index) == pytest.approx(2 * 2 / (1 + 2**2))


def test_q_matrix_matches_torchmetrics(scene):
    x, y = (
        to_batch(image[:1, :33, :33])
        for image in (add_fusion_errors(scene.reference), scene.reference)
    )
    # A Gaussian this wide is a box filter, and the block is its only complete window.
    expected = torchmetrics.universal_image_quality_index(x, y, (33, 33), (1e5, 1e5))
    moments = metrics.compute_block_moments([x, y], None, 33)
    assert float(metrics.compute_q_matrix(moments)[0, 0, 1]) == pytest.approx(
        float(expected), abs=1e-6
    )


def test_no_reference_metrics_match_definitions(run_assessment):
    scene = make_scene(192)
    fused = add_fusion_errors(scene.reference)

    def degrade_image(image):
        sigma = 4 * np.sqrt(-2 * np.log(0.3)) / np.pi
        weights = np.exp(-0.5 * ((np.arange(192) - np.arange(1.5, 192, 4)[:, None]) / sigma) ** 2)
        weights /= weights.sum(1, keepdims=True)
        return weights @ image @ weights.T

    def compute_q(x, y, block_size):
        def compute_block_q(a, b):
            (var_a, cov), (_, var_b) = np.cov(a.ravel(), b.ravel())
            return 4 * cov * a.mean() * b.mean() / (var_a + var_b) / (a.mean() ** 2 + b.mean() ** 2)

        return np.mean(
            list(map(compute_block_q, split_blocks(x, block_size), split_blocks(y, block_size)))
        )

    # The MS is nodata outside the central 4 x 4 blocks, so exactly those are scored.
    ms, f, p = scene.ms[:, 8:-8, 8:-8], fused[:, 32:-32, 32:-32], scene.pan[0, 32:-32, 32:-32]
    f_low, p_low = degrade_image(fused)[:, 8:-8, 8:-8], degrade_image(scene.pan)[0, 8:-8, 8:-8]
    d_lambda = np.mean(
        [
            abs(compute_q(f[i], f[j], 32) - compute_q(ms[i], ms[j], 8))
            for i, j in combinations(range(4), 2)
        ]
    )
    d_s = np.mean([abs(compute_q(f[i], p, 32) - compute_q(ms[i], p_low, 8)) for i in range(4)])
    q2n = np.mean(list(map(compute_expected_q2n, split_blocks(ms, 8), split_blocks(f_low, 8))))

    padded_ms = np.pad(ms, ((0, 0), (8, 8), (8, 8)), constant_values=np.nan)
    result = run_assessment(scene._replace(ms=padded_ms), fused)
    assert result.pixels == 128**2
    assert asdict(result.corrected) == pytest.approx(
        {
            "detail": result.corrected.detail,  # tested separately
            "colour": q2n,
            "d_lambda": d_lambda,
            "d_s": d_s,
            "qnr": (1 - d_lambda) * (1 - d_s),
            "hqnr": q2n * (1 - d_s),
            "d_lambda_khan": 1 - q2n,
        },
        abs=2e-5,
    )
    errors = (f_low - ms) / ms.mean((1, 2), keepdims=True)
    assert [band.ms.bias for band in result.bands] == pytest.approx(errors.mean((1, 2)), abs=1e-5)
    rmse = np.sqrt((errors**2).mean((1, 2)))
    assert [band.ms.rmse for band in result.bands] == pytest.approx(rmse, abs=1e-5)


@pytest.mark.parametrize("ratio", [2, 3, 4, 8])
def test_assess_favors_reference_only_with_shifts_corrected(ratio, run_assessment):
    band_shifts = (0, 0), (1, 0), (0, -1), (0.5, 0.5)
    scene = make_scene(192, ratio=ratio, shift=SHIFT, band_shifts=band_shifts)
    result = run_assessment(scene, scene.reference, shift=SHIFT, band_shifts=band_shifts)
    assert result.corrected.d_lambda_khan < 0.002
    assert result.original.d_lambda_khan > 0.1
    assert result.original.d_s > result.corrected.d_s


@pytest.mark.parametrize("has_local_shifts", [False, True])
def test_assess_is_independent_of_tile_size(run_assessment, has_local_shifts):
    scene = make_scene((300, 200), shift=SHIFT)
    fused, reference = add_fusion_errors(scene.reference), scene.reference.copy()
    fused[:, 50:140, 60:75] = reference[:, 190:200, 100:] = scene.ms[:, 30:34, :20] = np.nan
    geometry = {"shift": (2, -2.3)}
    if has_local_shifts:
        field = torch.rand(2, 10, 7, generator=torch.Generator().manual_seed(0))
        geometry |= {"field": ShiftField(field, 8), "band_shifts": ((0, 0), (1, 0.3)) * 2}
    small, large = (
        run_assessment(scene, fused, reference, size, **geometry) for size in (64, 1024)
    )
    assert small.pixels == large.pixels
    assert flatten_scores(small) == pytest.approx(flatten_scores(large), abs=2e-6)


def test_assess_ignores_masked_values(scene, run_assessment):
    nodata = np.zeros(scene.reference.shape, bool)
    nodata[:, 40:90, 100:170] = True
    result = run_assessment(
        scene, np.ma.array(np.where(nodata, 6e4, scene.reference), mask=nodata), scene.reference
    )
    assert list(asdict(result.reference).values()) == pytest.approx([0, 0, 1, 1, 1], abs=1e-4)

    ms = scene.ms.copy()
    ms[:, 40:50, 5:30] = np.nan
    fused = np.where(nodata, np.nan, scene.reference)
    result = run_assessment(scene._replace(ms=ms), fused, shift=SHIFT)
    assert result.corrected.d_lambda_khan < 0.001  # no ringing next to nodata
    assert 0.7 < result.pixels / 256**2 < 1 - (50 * 70 + 40 * 100) / 256**2


@pytest.mark.parametrize("unit", [1e-7, 1e4])
def test_assess_is_invariant_to_units(scene, run_assessment, unit):
    fused = add_fusion_errors(scene.reference)
    scaled = scene._replace(pan=unit * scene.pan, ms=unit * scene.ms)
    expected = flatten_scores(run_assessment(scene, fused, scene.reference))
    assert flatten_scores(
        run_assessment(scaled, unit * fused, unit * scene.reference)
    ) == pytest.approx(expected, abs=1e-5)


def test_assess_excludes_constant_and_zero_ms_bands(run_assessment):
    scene = make_scene(128)
    for image in (scene.ms, scene.reference):
        image[0], image[1] = 2047, 0
    result = run_assessment(scene, scene.reference, scene.reference)
    assert [scores.band for scores in result.bands] == [3, 4]
    assert result.corrected.d_lambda_khan < 0.005
    assert result.reference.ergas == 0


def test_assess_handles_constant_and_zero_bands(run_assessment):
    scene = make_scene(128)
    scene.reference[0], scene.reference[1] = 2047, 0
    with pytest.warns(SiupanWarning, match="from the MS's"):
        result = run_assessment(scene, scene.reference, scene.reference)
    assert result.reference.ergas is None  # it divides by each band's mean
    assert (result.reference.q2n, result.reference.scc) == pytest.approx((1, 1))


def test_assess_warns_about_unit_mismatch(scene, run_assessment):
    with pytest.warns(SiupanWarning, match="-88% from the MS's"):
        run_assessment(scene, scene.reference * 0.12)


@pytest.mark.parametrize(
    ("corrupt_image", "message"),
    [
        (lambda image: image[:3], "has 3 band"),
        (lambda image: image[:, 1:], r"shape \(bands, 256, 256\)"),
        (lambda image: image * np.nan, "too few valid pixels"),
        (lambda image: image * 1e25, "too extreme"),
    ],
)
def test_assess_rejects_invalid_fused_array(scene, run_assessment, corrupt_image, message):
    with pytest.raises(SiupanError, match=message):
        run_assessment(scene, corrupt_image(scene.reference))


def test_assess_rejects_empty_reference(scene, run_assessment):
    with pytest.raises(SiupanError, match="no valid pixels in common"):
        run_assessment(scene, scene.reference, scene.reference * np.nan)


@pytest.mark.parametrize("ratio", [2, 4])
def test_detail_measures_injected_fraction(run_assessment, ratio):
    scene = make_scene(192, ratio=ratio)
    interpolated = ndimage.zoom(scene.ms, (1, ratio, ratio), mode="reflect", grid_mode=True)
    noise = np.random.default_rng(0).normal(0, 40, interpolated.shape)
    exact, half, upsampled, noisy = (
        run_assessment(scene, image)
        for image in (
            scene.reference,
            (scene.reference + interpolated) / 2,
            interpolated,
            interpolated + noise,
        )
    )
    assert exact.corrected.detail == pytest.approx(1, abs=0.05)
    assert upsampled.corrected.detail == pytest.approx(exact.baseline.detail, abs=0.03)
    assert noisy.corrected.detail == pytest.approx(upsampled.corrected.detail, abs=0.02)
    assert half.corrected.detail == pytest.approx((1 + upsampled.corrected.detail) / 2, abs=0.03)
    assert exact.baseline.detail < 0.3
    assert exact.corrected.colour > exact.baseline.colour
    assert "has the PAN's detail and keeps" in exact.verdict
    assert "lacks most of the PAN's detail" in upsampled.verdict


def test_assess_handles_hundreds_of_bands(run_assessment):
    scene = make_scene(32, bands=160)
    result = run_assessment(scene, scene.reference)
    assert len(result.bands) == 160
    assert result.corrected.colour > 0.99
    tiles = accumulators.plan_scoring_tiles(Box(0, 0, 512, 512), 512, 2, 56, FuseOptions()).tiles
    assert max(tile.area for tile in tiles) == 64**2


@pytest.mark.parametrize(("threads", "bands"), [(2, 8), (16, 8), (128, 8), (16, 32)])
def test_plan_scoring_tiles_bounds_memory_for_any_core_count(threads, bands, monkeypatch):
    monkeypatch.setattr("siupan_core.runtime.resources.get_core_count", lambda: threads)
    plan = accumulators.plan_scoring_tiles(
        Box(0, 0, 8192, 8192), bands, 1, 56, FuseOptions(threads=threads)
    )
    assert (
        plan.worker_count * max(tile.add_margin(56).area for tile in plan.tiles) * bands * 4 < 100e6
    )
    assert plan.worker_count >= min(threads, 16 if bands == 8 else 4)


def test_assess_arrays_runs_without_rasterio():
    script = """
import sys
sys.modules["rasterio"] = None
import numpy as np, siupan_core
image = np.random.default_rng(0).uniform(1, 2, (3, 64, 64))
print(siupan_core.assess_arrays(image[0], image[:, ::2, ::2], image, image).reference.ergas)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "0.0\n", process.stderr
