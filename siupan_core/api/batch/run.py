"""The `fuse_batch` function: fuse a CSV list of pairs or a directory of products."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ...errors import SiupanError, require
from ...options import FuseOptions, Options, OutputOptions
from ...runtime.files import StrPath, check_output_path, translate_write_errors
from ...runtime.progress import Progress, ignore_progress
from . import manifest
from .common_stretch import create_common_stretch
from .job import run_row
from .manifest import Row
from .results import (
    RESULTS_FILE_NAME,
    WORKER_TIMEOUT_SECONDS,
    BatchResult,
    RowResult,
    write_results_csv,
)

OptionsT = TypeVar("OptionsT", bound=Options)


def fuse_batch(
    pairs: StrPath,
    options: FuseOptions | None = None,
    output_options: OutputOptions | None = None,
    progress: Progress = ignore_progress,
    *,
    outputs: StrPath | None = None,
    quality: bool = False,
    common_stretch: bool = False,
    scheduler: str | None = None,
    worker_timeout: float = WORKER_TIMEOUT_SECONDS,
    on_row: Callable[[RowResult], None] | None = None,
) -> BatchResult:
    """Fuse each row of the CSV file or each product in the directory `pairs`, unless it is current.

    For a directory, the images and a results table are written to the directory `outputs`.
    `quality` adds a quality layer to each output, and `common_stretch` writes pictures that share
    one stretch. `on_row` receives each result as it completes.
    An invalid pair fails only its row; an invalid list raises, as does a Dask `scheduler` that is
    lost or has no usable worker for `worker_timeout` seconds.
    """
    options = _resolve_paths(options or FuseOptions())
    output_options = _resolve_paths(output_options or OutputOptions())
    require(
        output_options.quality is None,
        f"output_options.quality is '{output_options.quality}'; for a batch, pass quality=True.",
    )
    require(
        not (common_stretch and output_options.stretch_from),
        f"Got common_stretch and stretch_from='{output_options.stretch_from}'; pass one, not both.",
    )
    require(worker_timeout > 0, f"worker_timeout={worker_timeout} must be positive.")
    output_directory = None if outputs is None else Path(outputs).absolute()
    batch_id = uuid.uuid4().hex
    rows = [
        replace(row, with_quality=quality, batch_id=batch_id) if isinstance(row, Row) else row
        for row in _load_rows(Path(pairs), output_directory)
    ]
    results: list[RowResult] = []

    def add_result(result: RowResult) -> None:
        results.append(result)
        if on_row:
            on_row(result)

    def report_status(stage: str, row_fraction: float = 0) -> None:
        progress((len(results) + row_fraction) / len(rows), stage)

    def report_row_progress(fraction: float, stage: str) -> None:
        report_status(f"Pair {len(results) + 1} of {len(rows)}: {stage}", fraction)

    valid_rows = []
    for row in manifest.reject_path_conflicts(rows):
        if isinstance(row, Row):
            valid_rows.append(row)
        else:
            add_result(row)
    if common_stretch and valid_rows:
        picture = output_options.picture or "natural"
        stretch_path = create_common_stretch(valid_rows, options, picture, report_status)
        output_options = replace(output_options, picture=picture, stretch_from=stretch_path)
    batch_options = options, output_options
    if scheduler is None:
        for row in valid_rows:
            report_row_progress(0, "Opening")
            add_result(run_row(row, batch_options, report_row_progress))
    else:
        from .cluster import run_on_cluster  # Dask is optional

        run_on_cluster(
            scheduler, valid_rows, batch_options, add_result, report_status, worker_timeout
        )
    results.sort(key=lambda result: result.line)
    if table := output_directory and output_directory / RESULTS_FILE_NAME:
        write_results_csv(table, results)
    counts = Counter(result.status for result in results)
    fused, skipped, failed = counts["fused"], counts["skipped"], counts["failed"]
    untrusted = sum(result.trusted is False for result in results)
    return BatchResult(fused, skipped, failed, tuple(results), untrusted, table)


def _load_rows(pairs: Path, output_directory: Path | None) -> Sequence[Row | RowResult]:
    """Return the rows of a CSV list, or of a directory after creating `output_directory`."""
    if not os.path.isdir(pairs):  # noqa: PTH112  # Path.is_dir raises for a name that is too long
        rows = manifest.read_pair_list(pairs)
        require(output_directory is None, f"'{pairs}' names its own outputs; omit outputs (-o).")
        return rows
    if output_directory is None:
        raise SiupanError(f"'{pairs}' is a directory; specify an output directory with -o.")
    product_rows = manifest.build_directory_rows(pairs.absolute(), output_directory)
    with translate_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    check_output_path(output_directory / RESULTS_FILE_NAME)
    return product_rows


def _resolve_paths(options: OptionsT) -> OptionsT:
    paths = manifest.get_option_paths(options).items()
    absolute: dict[str, Any] = {k: manifest.resolve_input_path(v, Path.cwd()) for k, v in paths}
    return replace(options, **absolute)
