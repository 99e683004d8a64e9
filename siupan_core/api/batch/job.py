"""Run one row of a batch: skip it if its output is current, else fuse it under a lock."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import SiupanError, require
from ...options import FuseOptions, OutputOptions
from ...raster.dem import list_dem_files
from ...raster.inputs import list_input_files
from ...raster.products.directory_cache import cache_directories
from ...runtime import files
from ...runtime.error_messages import format_error_message
from ...runtime.process import POLL_INTERVAL_SECONDS
from ...runtime.progress import Progress
from ...runtime.urls import Url
from ...runtime.warning_capture import capture_warnings
from .job_records import JobRecordStore, compute_signatures
from .manifest import Row, get_option_paths
from .results import FUSION_SUMMARY_FIELDS, RowResult, Status

BatchOptions = tuple[FuseOptions, OutputOptions]

logger = logging.getLogger(__name__)


def run_row(
    row: Row, options: BatchOptions, progress: Progress, lock_timeout: float = math.inf
) -> RowResult:
    """Return the row's result. Only an interrupt or an exception from `progress` propagates."""
    is_canceled = False

    def report_progress(fraction: float, stage: str) -> None:
        nonlocal is_canceled
        try:
            progress(fraction, stage)
        except Exception:
            is_canceled = True
            raise

    with capture_warnings() as warnings, cache_directories(row.batch_id):
        try:
            return _fuse_or_skip(row, options, report_progress, warnings, lock_timeout)
        except Exception as error:
            if is_canceled:
                raise
            logger.debug("Line %d failed", row.line, exc_info=True)
            return row.create_failed_result(format_row_error(error), tuple(warnings))


def format_row_error(error: BaseException) -> str:
    fallback = f"The pair could not be fused ({error!r}); try it alone with `siupan fuse`."
    return format_error_message(error) or fallback


def _fuse_or_skip(
    row: Row, options: BatchOptions, progress: Progress, warnings: list[str], lock_timeout: float
) -> RowResult:
    option_paths = [path for group in options for path in get_option_paths(group).values()]
    paths: list[files.StrPath] = [*list_input_files(row.pan, row.ms, options[0].cloud_mask)]
    paths += option_paths
    paths += list_dem_files(dem) if (dem := options[1].dem) else ()
    inputs = [file for path in paths for file in files.find_local_files(path)]
    urls = [name for name in (row.pan, *row.ms, *option_paths) if isinstance(name, Url)]
    with files.translate_write_errors(row.output):
        signatures = compute_signatures([*inputs, *urls])
        row.output.parent.mkdir(parents=True, exist_ok=True)
        outputs = row.output, row.quality_path
        stores = {path: JobRecordStore(path, row, signatures, *options) for path in outputs}
        if skipped := _get_skipped_result(row, stores):
            return skipped
    files.check_outputs(inputs, *((path, files.GEOTIFF) for path in row.outputs))
    with files.translate_write_errors(row.output):
        for path in row.outputs:
            stores[path].path.parent.mkdir(exist_ok=True)
    from ..fuse import fuse  # imports torch, which skipped rows do not need

    lock_path = stores[row.output].path.with_suffix(".lock")
    with (
        _acquire_lock(lock_path, progress, lock_timeout),
        files.commit_together(),
        ExitStack() as stack,
    ):
        if skipped := _get_skipped_result(row, stores):  # another batch may have fused it meanwhile
            return skipped
        staged = {p: stack.enter_context(files.write_atomically(p, inputs)) for p in row.outputs}

        def replace_staged_paths(message: str) -> str:
            for output, staged_path in staged.items():
                message = message.replace(str(staged_path), str(output))
            return message

        staged_options = options[0], replace(options[1], quality=staged.get(row.quality_path))
        try:
            fusion = fuse(row.pan, row.ms, staged[row.output], *staged_options, progress)
        except SiupanError as error:
            raise SiupanError(replace_staged_paths(format_row_error(error))) from error
        summary = {name: getattr(fusion, name) for name in FUSION_SUMMARY_FIELDS}
        messages = list(map(replace_staged_paths, warnings))
        with files.commit_together():  # before the outputs, so that none lacks a record
            for path in row.outputs:
                stores[path].write_record(staged[path], summary, messages)
        if not row.with_quality:
            stores[row.quality_path].discard_if_stale()
    return replace(_create_result(row, "fused", summary, messages), fusion=fusion)


def _get_skipped_result(row: Row, stores: Mapping[Path, JobRecordStore]) -> RowResult | None:
    """Return the recorded result if every output of `row` is current."""
    record, *others = [stores[path].get_current_record() for path in row.outputs]
    if record and all(others):
        return _create_result(row, "skipped", record.findings, record.warnings)
    return None


def _create_result(
    row: Row, status: Status, summary: dict[str, Any], warnings: list[str]
) -> RowResult:
    fields = {name: summary[name] for name in FUSION_SUMMARY_FIELDS if name in summary}
    return RowResult(row.line, row.output, status, None, tuple(warnings), input=row.pan, **fields)


@contextmanager
def _acquire_lock(path: Path, progress: Progress, timeout: float) -> Iterator[None]:
    deadline = time.monotonic() + timeout
    while True:
        with files.try_lock(path) as is_acquired:
            if is_acquired:
                yield
                return
        require(
            time.monotonic() < deadline,
            f"Another batch or an unresponsive worker has held '{path}' for over {timeout:g} s; "
            "run the list again after it has finished or been stopped.",
        )
        progress(0, "Waiting for another batch")
        time.sleep(POLL_INTERVAL_SECONDS)
