"""`siupan train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..options import TrainOptions
from .options import FILE, add_options
from .reporting import Reporter, pass_reporter


@click.command()
@click.argument("folders", type=FILE, nargs=-1, required=True)
@click.option("-o", "--output", type=FILE, required=True, help="The .safetensors file to write.")
@add_options(TrainOptions)
@pass_reporter
def train(reporter: Reporter, folders: tuple[Path, ...], output: Path, **values: Any) -> None:
    """Train on your own pairs, with no reference images.

    Each of FOLDERS contains pan.tif and ms.tif, or subdirectories that do. Repeat the command to
    resume an interrupted run.
    """
    options = TrainOptions(**values)
    from ..api import train as api

    result = api.train(folders, output, options, reporter.show_progress)
    start = "" if result.start_score is None else f", start {result.start_score:.4f}"
    scores = f"trained {result.score:.4f}, bundled {result.bundled_score:.4f}{start}"
    reporter.show_result(
        {"weights": output, **asdict(result)},
        f"Validation error: {scores}. The {result.better} weights are better.",
        "It is the ERGAS of simulated held-out patches, which differs from that of `compare`.",
        f"Weights: {output}",
    )
