"""The recipe for the bundled weights: `make weights DATA="directory directory"`.

Only `archive` needs the imagery and GDAL. The training commands resume from their checkpoints.
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch

from siupan_core.errors import SiupanWarning
from siupan_core.model.motion import MotionHead
from siupan_core.model.weights import SIUPan, load_weights, serialize_weights
from siupan_core.runtime.devices import select_device
from siupan_core.runtime.files import write_atomically
from siupan_core.runtime.resources import configure_allocator
from siupan_core.training.batches import TrainingDataset
from siupan_core.training.validation import evaluate_network

from .archive import read_archive, serialize_archive
from .fusion_stage import NETWORKS, FusionPools, create_fusion_trainer, initialize_model
from .mixture import build_training_set, build_validation_sets
from .motion_stage import MOTION_PATCH_SIZE, create_motion_trainer, simulate_traffic_samples
from .pool import SamplePool
from .trainer import run_trainers

SEED = 2027
START_PATH = Path(__file__).with_name("start.safetensors")  # the weights of version 0.2.0
ARCHIVE_NAME = "imagery.pt"
VALIDATION_SENSOR_COUNT = 8


@click.group()
@click.option("--run-directory", type=Path, required=True, help="Archive, checkpoints, weights.")
@click.pass_context
def main(context: click.Context, run_directory: Path) -> None:
    warnings.simplefilter("ignore", SiupanWarning)
    torch.set_num_threads(1)  # the forked scene generators would deadlock in OpenMP
    torch.manual_seed(SEED)
    run_directory.mkdir(parents=True, exist_ok=True)
    context.obj = run_directory


def add_training_options(**defaults: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """`sensor_count` sensors are simulated in each round, and the pool keeps `pool_size` rounds."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, default in (defaults | {"device": "auto"}).items():
            flag = "--" + name.replace("_", "-")
            command = click.option(flag, default=default, show_default=True)(command)
        return click.pass_obj(command)

    return decorate


@main.command("archive")
@click.argument("data", type=click.Path(True, file_okay=False, path_type=Path), nargs=-1)
@click.pass_obj
def write_archive(run_directory: Path, data: tuple[Path, ...]) -> None:
    """Register and archive the scenes in the directories of DATA."""
    from .imagery import read_scenes

    with write_atomically(run_directory / ARCHIVE_NAME) as path:
        path.write_bytes(serialize_archive(read_scenes(data, load_weights(START_PATH).tem)))


@main.command("fusion")
@click.argument("names", type=click.Choice(list(NETWORKS)), nargs=-1, required=True)
@click.option("--start-fraction", default=0.0, help="Of the start's weights in the result.")
@add_training_options(
    round_count=2000,
    batch_size=64,
    sensor_count=128,
    pool_size=24,
    generated_count=3000,
    copy_count=6,
)
def train_fusion(
    run_directory: Path, names: tuple[str, ...], round_count: int, **options: Any
) -> None:
    """Train the fusion networks NAMES on the same samples, and write NAME.safetensors for each."""
    start = load_weights(START_PATH)
    if options["start_fraction"] and any(NETWORKS[n].config != start.fusion.config for n in names):
        raise click.UsageError("--start-fraction needs networks with the start's architecture.")
    scenes, device = read_archive(run_directory / ARCHIVE_NAME), select_device(options["device"])
    dataset = build_training_set(
        scenes, options["generated_count"], options["copy_count"], SEED, device
    )
    pools = FusionPools(dataset, options["sensor_count"], options["pool_size"])
    models = {name: initialize_model(start, NETWORKS[name].config).to(device) for name in names}
    trainers = [
        create_fusion_trainer(model.fusion, NETWORKS[name], pools, options["batch_size"])
        for name, model in models.items()
    ]
    checkpoint_path = run_directory / f"{'-'.join(names)}-{round_count}.checkpoint"
    run_trainers(trainers, pools.simulate_samples, round_count, checkpoint_path, SEED)
    validation_sets = build_validation_sets(scenes, device)
    for name, model in models.items():
        model.fusion.precision = torch.float32
        if options["start_fraction"]:
            average_weights(model, start, options["start_fraction"])
        click.echo(f"{name}: validation ERGAS {calibrate_error_head(model, validation_sets)}")
        write_weights(model, run_directory / f"{name}.safetensors")


@main.command("motion")
@click.argument("source", type=click.Path(True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", type=Path, required=True)
@add_training_options(
    round_count=450,
    batch_size=12,
    sensor_count=6,
    pool_size=150,
    generated_count=300,
    copy_count=1,
    width=16,
)
def train_motion(
    run_directory: Path, source: Path, output: Path, round_count: int, width: int, **options: Any
) -> None:
    """Train a motion head, and add it to the weights SOURCE."""
    scenes, device = read_archive(run_directory / ARCHIVE_NAME), select_device(options["device"])
    sampler = build_training_set(
        scenes, options["generated_count"], options["copy_count"], SEED, device, MOTION_PATCH_SIZE
    ).sampler
    simulate_batch = partial(simulate_traffic_samples, sampler, options["sensor_count"])
    pool = SamplePool(simulate_batch, options["pool_size"])
    head = MotionHead(width).to(device)
    trainer = create_motion_trainer(head, pool, options["batch_size"])
    checkpoint_path = run_directory / f"motion{width}-{round_count}.checkpoint"
    simulate_samples = lambda: partial(pool.insert_batch, simulate_batch())  # noqa: E731
    run_trainers([trainer], simulate_samples, round_count, checkpoint_path, SEED)
    trained = load_weights(source)
    trained.copy_motion_head(head)
    write_weights(trained, output)


@torch.no_grad()
def average_weights(model: SIUPan, start: SIUPan, fraction: float) -> None:
    """After a short run from `start`, the average has a lower validation error than the result."""
    for weight, initial in zip(model.fusion.parameters(), start.fusion.parameters(), strict=True):
        weight.lerp_(initial.to(weight.device), fraction)


@torch.no_grad()
def calibrate_error_head(model: SIUPan, datasets: tuple[TrainingDataset, ...]) -> list[float]:
    """Scale the predicted error to the actual one at the median; return the ERGAS per dataset."""
    scores = [
        evaluate_network(model.fusion, dataset, sensor_count=VALIDATION_SENSOR_COUNT)
        for dataset in datasets
    ]
    log_ratio = sum(score.log_error_ratio for score in scores) / len(scores)
    model.get_parameter("fusion.error.head.bias").sub_(log_ratio)
    return [round(score.ergas, 4) for score in scores]


def write_weights(model: SIUPan, output: Path) -> None:
    with write_atomically(output) as path:
        path.write_bytes(serialize_weights(model))


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    configure_allocator()
    main()
