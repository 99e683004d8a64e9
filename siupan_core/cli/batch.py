"""`siupan batch`."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..api.batch.results import WORKER_TIMEOUT_SECONDS, BatchResult, RowResult
from ..options import FuseOptions, OutputOptions
from .options import FILE, add_options, build_options, no_shift_option
from .reporting import Reporter, format_outputs, pass_reporter

SINGLE_SCENE_OPTIONS = "shift", "registration", "extent", "extent_crs", "quality"


def _get_row_name(row: RowResult, output_directory: Path | None) -> str:
    return row.output.stem if output_directory and row.output else f"Line {row.line}"


def _format_batch(result: BatchResult, output_directory: Path | None) -> Iterator[str]:
    for row in result.rows:
        status = f"{row.status} {row.output}" + ("" if row.trusted else " (NOT TRUSTED)")
        status = f"failed: {row.error}" if row.error else status
        yield f"{_get_row_name(row, output_directory)}: {status}"
    counts = f"{result.fused} fused, {result.skipped} skipped as finished, {result.failed} failed."
    yield counts + (f" Do not trust {result.untrusted} of the outputs." if result.untrusted else "")
    yield from format_outputs(result.table)


@click.command()
@click.argument("pairs", type=FILE, metavar="FOLDER|LIST")
@click.option("-o", "--output", "outputs", type=FILE, help="The output directory, for a FOLDER.")
@click.option("--quality", "with_quality", is_flag=True, help="Also write each NAME_quality.tif.")
@click.option("--common-stretch", is_flag=True, help="Write pictures that all share one stretch.")
@click.option("--scheduler", metavar="ADDRESS", help="Distribute the pairs over a Dask cluster.")
@click.option(
    "--worker-timeout",
    type=float,
    default=WORKER_TIMEOUT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="Stop if the cluster has no usable worker for this long.",
)
@no_shift_option
@add_options(FuseOptions, OutputOptions, exclude=SINGLE_SCENE_OPTIONS)
@pass_reporter
def batch(reporter: Reporter, pairs: Path, outputs: Path | None, **values: Any) -> None:
    """Fuse every vendor product in FOLDER or every pair in LIST, skipping finished ones.

    LIST is a CSV file with the columns pan, ms and output. Separate several MS files with
    semicolons, or leave ms empty when pan is a product. Paths are relative to the list's directory.
    """
    options = build_options(FuseOptions, values), build_options(OutputOptions, values)
    from ..api.batch.run import fuse_batch

    def show_row_messages(row: RowResult) -> None:
        for warning in row.warnings:
            reporter.show_message("warning", f"{_get_row_name(row, outputs)}: {warning}")
        if row.error:
            reporter.show_message("error", f"{_get_row_name(row, outputs)}: {row.error}")

    result = fuse_batch(
        pairs,
        *options,
        reporter.show_progress,
        outputs=outputs,
        quality=values["with_quality"],
        common_stretch=values["common_stretch"],
        scheduler=values["scheduler"],
        worker_timeout=values["worker_timeout"],
        on_row=show_row_messages,
    )
    reporter.show_result(asdict(result), *_format_batch(result, outputs))
    if result.failed:
        sys.exit(1)
