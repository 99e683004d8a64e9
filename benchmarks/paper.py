"""Reproduce the paper's comparisons and ablations, and print them as Markdown tables.

The ablations train temporary weights on the evaluation scenes, as the paper does.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import rasterio
import torch
from numpy.typing import NDArray
from torch import nn

from siupan_core import FuseOptions, assess_arrays, estimate_shift_arrays, fuse_arrays
from siupan_core.image.arrays import create_array_pair
from siupan_core.model.losses import FUSION_LOSS_WEIGHTS
from siupan_core.model.unet import FusionConfig
from siupan_core.model.weights import (
    SIUPan,
    get_bundled_weights_path,
    load_weights,
    serialize_weights,
)
from siupan_core.runtime.resources import configure_allocator
from siupan_core.sensor.kernels import mtf_gain_to_sigma
from siupan_core.sensor.resampler import create_resampler
from siupan_core.training.batches import PairDataset
from siupan_core.training.datasets import extract_training_windows
from siupan_core.training.loop import Trainer, TrainingStage
from siupan_core.training.objectives import Objective

Array = NDArray[Any]
RATIO, TYPICAL_MTF_GAIN = 4, (0.3, 0.3)
PAPER_SHIFTS = {"GaoFen-2": (1.8, 1.9), "WorldView-2": (0.4, 0.3)}  # the paper's table 2
METRIC_NAMES = "D_λ", "D_s", "QNR", "ERGAS", "SSIM", "SCC", "SAM (°)"
PAPER_OBJECTIVE = Objective(native_fraction=1)


@dataclass(frozen=True)
class Scene:
    """A native pair, and its reduction by Wald's protocol, for which `ms` is the reference."""

    pan: Array
    ms: Array
    reduced_pan: Array
    reduced_ms: Array


def degrade_image(image: Array, shift: tuple[float, float], mtf_gain: Iterable[float]) -> Array:
    blur = torch.tensor([[list(map(mtf_gain_to_sigma, mtf_gain))]])
    resampler = create_resampler(image.shape[1:], RATIO, torch.tensor([[shift]]), blur)
    return resampler.degrade(torch.from_numpy(image)[None])[0].numpy()


def read_raster(path: Path) -> Array:
    with rasterio.open(path) as dataset:
        values: Array = dataset.read(out_dtype="float32")
    return values


def load_scene(directory: Path, shift: tuple[float, float]) -> Scene:
    pan, ms = read_raster(directory / "pan.tif"), read_raster(directory / "ms.tif")
    measured = estimate_shift_arrays(pan, ms)
    # The measured blur makes the reduced PAN as sharp as the reference, so smoothing gains nothing.
    reduced_pan = degrade_image(pan, (measured.dx, measured.dy), measured.mtf_gain)
    return Scene(pan, ms, reduced_pan, degrade_image(ms, shift, TYPICAL_MTF_GAIN))


def compute_metrics(scene: Scene, options: FuseOptions) -> list[float]:
    """Return the values of `METRIC_NAMES` for the shift-corrected pair."""
    fused, _ = fuse_arrays(scene.pan, scene.ms, options=options)
    full = assess_arrays(scene.pan, scene.ms, fused).corrected
    fused, _ = fuse_arrays(scene.reduced_pan, scene.reduced_ms, options=options)
    reduced = assess_arrays(scene.reduced_pan, scene.reduced_ms, fused, scene.ms).reference
    values = [getattr(full, name) for name in ("d_lambda", "d_s", "qnr")]
    return values + [getattr(reduced, name) for name in ("ergas", "ssim", "scc", "sam")]


def print_table(title: str, variants: dict[str, FuseOptions], *scenes: Scene) -> None:
    """Print the metrics of each variant, averaged over `scenes`."""
    click.echo(f"\n| {title} | {' | '.join(METRIC_NAMES)} |\n|---|{'--:|' * len(METRIC_NAMES)}")
    for name, options in variants.items():
        values = np.mean([compute_metrics(scene, options) for scene in scenes], axis=0)
        click.echo(f"| {name} | {' | '.join(f'{value:.4f}' for value in values)} |")


def disable_parameters(module: nn.Module, name_fragment: str) -> None:
    """Freeze at zero the parameters with `name_fragment` in their name."""
    for name, parameter in module.named_parameters():
        if name_fragment in name:
            nn.init.zeros_(parameter)
            parameter.register_hook(torch.zeros_like)


def remove_loss_term(name: str) -> Objective:
    weights = {term: weight for term, weight in FUSION_LOSS_WEIGHTS.items() if term != name}
    return replace(PAPER_OBJECTIVE, loss_weights=weights)


ABLATIONS: dict[str, tuple[Objective, str | None]] = {
    "The paper's objective": (PAPER_OBJECTIVE, None),
    "No cross-attention": (PAPER_OBJECTIVE, ".value."),
    "No MSDI features": (PAPER_OBJECTIVE, ".norm."),
    "Stacked PAN as x̂0": (replace(PAPER_OBJECTIVE, stacked_pan_proxy=True), None),
    "No L_spa": (remove_loss_term("spa"), None),
    "No L_spe1": (remove_loss_term("spe1"), None),
    "No L_spe2": (remove_loss_term("spe2"), None),
}


def make_train_function(
    scenes: Iterable[Scene], steps: int, directory: Path
) -> Callable[[str], FuseOptions]:
    tem = load_weights(get_bundled_weights_path()).tem
    pairs = (create_array_pair(scene.pan, scene.ms) for scene in scenes)
    native_pairs = [native for pair in pairs for _, native in extract_training_windows(pair, tem)]
    dataset = PairDataset([], native_pairs, torch.device("cpu"))

    def train_ablation(name: str) -> FuseOptions:
        objective, name_fragment = ABLATIONS[name]
        torch.manual_seed(0)
        model = SIUPan(FusionConfig())
        path = directory / f"{list(ABLATIONS).index(name)}.safetensors"
        model.tem = tem
        if name_fragment:
            disable_parameters(model.fusion.msdi, name_fragment)
        stages = [TrainingStage("fusion", 0.005, steps)]
        trainer = Trainer(model, stages, path.with_suffix(".pt"), name)
        trainer.run_stages(dataset, objective, 0, lambda *_: None)
        path.write_bytes(serialize_weights(model))
        return FuseOptions(weights=path)

    return train_ablation


@click.command()
@click.argument("gaofen", type=Path)
@click.argument("worldview", type=Path)
@click.option("--steps", default=300, show_default=True, help="Per ablation; 0 skips them.")
def main(gaofen: Path, worldview: Path, steps: int) -> None:
    """GAOFEN and WORLDVIEW are directories with a native pan.tif and ms.tif at ratio 4."""
    warnings.simplefilter("ignore")
    configure_allocator()
    torch.set_num_threads(1)
    directories = zip(PAPER_SHIFTS.items(), (gaofen, worldview), strict=True)
    scenes = {name: load_scene(directory, shift) for (name, shift), directory in directories}
    methods = {
        "SIUPan": FuseOptions(),
        "SIUPan, shift ignored": FuseOptions(shift=(0, 0)),
        "GSA": FuseOptions(method="gsa"),
        "GSA, shift ignored": FuseOptions(method="gsa", shift=(0, 0)),
    }
    for sensor, scene in scenes.items():
        print_table(sensor, methods, scene)
    step_variants = {str(count): FuseOptions(steps=count) for count in (1, 2, 4, 8, 20)}
    print_table("DDIM steps", step_variants, *scenes.values())
    if steps:
        with tempfile.TemporaryDirectory() as directory:
            train_ablation = make_train_function(scenes.values(), steps, Path(directory))
            trained = {name: train_ablation(name) for name in ABLATIONS}
            trained["No shift correction"] = replace(next(iter(trained.values())), shift=(0, 0))
            print_table("Ablation", trained, *scenes.values())


if __name__ == "__main__":
    main()
