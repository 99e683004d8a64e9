"""Score SIUPan and other tools on the PATH by Wald's protocol, as Markdown tables."""

import statistics
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import rasterio
from scipy import ndimage
from speed import iterate_external_jobs

from siupan_core import FuseOptions, SiupanError, SiupanWarning
from siupan_core.api.assessment_inputs import open_assessment_inputs
from siupan_core.assessment.comparison import ComparisonInputs, compare_methods
from siupan_core.assessment.images import PixelArray, to_nan_array
from siupan_core.assessment.results import METHODS, ReducedScores
from siupan_core.assessment.wald import ReducedPair, WaldTrial, rank_trials, score_trial
from siupan_core.image.arrays import ArrayImage
from siupan_core.image.tensors import read_padded
from siupan_core.runtime.progress import ignore_progress

# The other tools' uint16 inputs are scaled to this maximum: rounding is then negligible, and their
# outputs do not clip.
MAX_INPUT_VALUE = 20_000


def write_external_input(path: Path, values: PixelArray, pixel_size: tuple[float, float]) -> None:
    """Write uint16, filling NaN by nearest neighbor, because some tools would spread nodata."""
    nearest_indices = ndimage.distance_transform_edt(
        np.isnan(values[0]), return_distances=False, return_indices=True
    )
    band_count, height, width = values.shape
    transform = rasterio.Affine(pixel_size[0], 0, 500_000, 0, -pixel_size[1], 5_000_000)
    profile = {"count": band_count, "height": height, "width": width, "transform": transform}
    with rasterio.open(path, "w", crs="EPSG:32633", dtype="uint16", **profile) as dataset:
        dataset.write(values[:, *nearest_indices].round().clip(1).astype("uint16"))


def run_external_trials(reduced: ReducedPair, directory: Path) -> Iterator[WaldTrial]:
    """Yield each other tool's fusion of the reduced pair. None of them corrects the shift."""
    pair, box = reduced.pair, reduced.reference.box
    pan, ms = (to_nan_array(*read_padded(image, image.box)) for image in (pair.pan, pair.ms))
    scale = MAX_INPUT_VALUE / max(np.nanmax(pan), np.nanmax(ms))
    pan_path, ms_path, output_path = (directory / f"{name}.tif" for name in ("pan", "ms", "out"))
    write_external_input(pan_path, scale * pan, (1, 1))
    write_external_input(ms_path, scale * ms, (pair.placement.ratio_x, pair.placement.ratio_y))
    for name, job in iterate_external_jobs(pan_path, ms_path, output_path):
        output_path.unlink(missing_ok=True)
        try:
            job()
        except subprocess.CalledProcessError:
            click.echo(f"{name} failed on {pair.pan.name}.", err=True)
            continue
        fused = {"Fused": [output_path]}
        with open_assessment_inputs(pan_path, ms_path, fused, None, FuseOptions(), None) as inputs:
            values = to_nan_array(*inputs.images[0].read(box)) / scale
        yield score_trial(reduced, name, False, ArrayImage(name, values))


def score_scene(scene: Path) -> dict[str, ReducedScores]:
    """Return the scores of the built-in methods and of the other tools, on the same pixels."""
    is_pair = (scene / "pan.tif").exists()
    pan, ms = (scene / "pan.tif", [scene / "ms.tif"]) if is_pair else (scene, [])
    with open_assessment_inputs(pan, ms, {}, None, FuseOptions(), None) as opened:
        inputs = ComparisonInputs(opened.pair, opened.guides, [], opened.bands)
        comparison, details = compare_methods(inputs, [], FuseOptions(), ignore_progress)
    if details is None:
        raise SiupanError(comparison.verdict)
    with tempfile.TemporaryDirectory() as directory:
        trials = [trial for trial in details.trials if trial.shift_corrected]
        trials += run_external_trials(details.reduced, Path(directory))
    rows = rank_trials(details.reduced, trials)[0]
    return {METHODS.get(row.method, row.method): row for row in rows}


@click.command()
@click.argument("scenes", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(scenes: tuple[Path, ...]) -> None:
    """Print ERGAS and SAM for SCENES: products, or directories with pan.tif and ms.tif."""
    warnings.simplefilter("ignore", SiupanWarning)
    scores_by_scene = {}
    for scene in scenes:
        try:
            scores_by_scene[scene] = score_scene(scene)
        except SiupanError as error:
            click.echo(f"Skipped {scene}: {error}", err=True)
    if not scores_by_scene:
        raise click.ClickException("No scene could be scored.")
    rows = list(scores_by_scene.values())
    tools = [tool for tool in rows[0] if all(tool in row for row in rows)]
    row_names = [*(scene.name for scene in scores_by_scene), "Geometric mean"]
    for metric in ("ergas", "sam"):
        click.echo(f"\n| {metric.upper()} | {' | '.join(tools)} |\n|---|{'--:|' * len(tools)}")
        table = [[getattr(row[tool], metric) for tool in tools] for row in rows]
        columns = zip(*table, strict=True)
        means = [statistics.geometric_mean(value or 1e-9 for value in column) for column in columns]
        for name, values in zip(row_names, [*table, means], strict=True):
            click.echo(f"| {name} | {' | '.join(f'{value:.2f}' for value in values)} |")


if __name__ == "__main__":
    main()
