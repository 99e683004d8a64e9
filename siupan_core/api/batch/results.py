"""Batch results and their CSV table. The field names are the keys of the command line's JSON."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...results import FusionResult
from ...runtime.files import translate_write_errors, write_atomically

WORKER_TIMEOUT_SECONDS = 300  # as long as Dask waits for an unresponsive worker
RESULTS_FILE_NAME = "siupan-results.csv"
CSV_HEADER = "input", "output", "status", "trusted", "dx", "dy", "unmatched", "message", "warnings"
FUSION_SUMMARY_FIELDS = "trusted", "verdict", "dx", "dy", "unmatched"  # copied into `RowResult`
# Positions where a spreadsheet would parse a formula, whichever delimiter it assumes.
_FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-+=@])""")

Status = Literal["fused", "skipped", "failed"]


@dataclass(frozen=True)
class RowResult:
    """The result for one pair. A skipped row repeats the values recorded when it was fused."""

    line: int  # one-based: the line in the list, or the position of the product in the directory
    output: Path | None
    status: Status
    error: str | None = None
    warnings: tuple[str, ...] = ()
    fusion: FusionResult | None = None  # only with the status "fused"
    input: str | None = None  # the path of the PAN or the product
    trusted: bool | None = None
    verdict: str = ""
    dx: float | None = None
    dy: float | None = None
    unmatched: float | None = None


@dataclass(frozen=True)
class BatchResult:
    """The number of rows with each status, and the result of each row."""

    fused: int
    skipped: int
    failed: int
    rows: tuple[RowResult, ...]  # ordered by `line`
    untrusted: int = 0  # among the fused and skipped rows
    table: Path | None = None


def write_results_csv(path: Path, rows: Sequence[RowResult]) -> None:
    with (
        write_atomically(path) as staged_path,
        translate_write_errors(path),
        # Excel needs the byte order mark to detect UTF-8.
        staged_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([CSV_HEADER, *map(_format_cells, rows)])


def _format_cells(row: RowResult) -> list[str | float | None]:
    trusted = {True: "yes", False: "no", None: ""}[row.trusted]
    numbers = (None if x is None else round(x, 3) for x in (row.dx, row.dy, row.unmatched))
    output = str(row.output) if row.status != "failed" else ""
    messages = row.error or row.verdict, " ".join(row.warnings)
    cells = row.input, output, row.status, trusted, *numbers, *messages
    return [_FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell for cell in cells]
