"""Build the rows of a batch from a CSV list or a directory, and detect path conflicts."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import SiupanError, require
from ...options import Kind, Options, declarations
from ...raster.products.discovery import find_products
from ...raster.products.listing import MAX_FILE_COUNT, MAX_METADATA_BYTES
from ...runtime.files import StrPath, find_local_files, is_same_file
from ...runtime.urls import to_dataset_name
from .results import RowResult

DELIMITERS = ",;\t|"
INPUT_KINDS = Kind.FILE, Kind.RASTER, Kind.VECTOR


@dataclass(frozen=True)
class Row:
    """One fusion job. Paths are absolute, because a worker has another working directory."""

    line: int
    pan: str  # a Path would collapse the double slash of /vsizip//a.zip
    ms: tuple[str, ...]
    output: Path
    with_quality: bool = False
    batch_id: str = ""  # unique to one run

    @property
    def quality_path(self) -> Path:
        return self.output.parent / f"{self.output.stem}_quality.tif"

    @property
    def outputs(self) -> list[Path]:
        return [self.output, self.quality_path] if self.with_quality else [self.output]

    def create_failed_result(self, error: str, warnings: tuple[str, ...] = ()) -> RowResult:
        return RowResult(self.line, self.output, "failed", error, warnings, input=self.pan)


def read_pair_list(path: StrPath) -> list[Row | RowResult]:
    """Return a `Row`, or a failed `RowResult`, for each record of the CSV file at `path`."""
    (_, header), *records = _read_records(Path(path))
    require(bool(records), f"'{path}' lists no pairs; add a row for each below the header.")
    require(
        len(records) <= MAX_FILE_COUNT,
        f"'{path}' has {len(records):,} rows; split it into lists of at most {MAX_FILE_COUNT:,}.",
    )
    columns, directory = list(map(_normalize_heading, header)), Path(path).absolute().parent
    return [_parse_row(line, columns, cells, directory) for line, cells in records]


def build_directory_rows(directory: Path, output_directory: Path) -> list[Row]:
    """Return a row for each product under `directory`, with an output named after the product."""
    require(
        not is_same_file(directory, output_directory),
        f"'{directory}' is both the input and the output directory; choose another for outputs.",
    )
    products = find_products(directory, output_directory)
    require(
        bool(products),
        f"'{directory}' contains no product; specify the directory that contains the archives or "
        "product directories, or a CSV list of pairs.",
    )
    return [
        Row(line, str(path), (), output_directory / f"{stem}.tif")
        for line, (stem, path) in enumerate(products.items(), 1)
    ]


def reject_path_conflicts(rows: Sequence[Row | RowResult]) -> Iterator[Row | RowResult]:
    """Yield `rows`, failing each that would overwrite any input or an earlier row's output."""
    uses = {
        _normalize_path(file): f"an input on line {row.line}"
        for row in rows
        if isinstance(row, Row)
        for path in (row.pan, *row.ms)
        for file in find_local_files(path) or [Path(path)]
    }
    for row in rows:
        outputs = {_normalize_path(p): p for p in row.outputs} if isinstance(row, Row) else {}
        if isinstance(row, Row) and (key := next(filter(uses.get, outputs), None)):
            yield row.create_failed_result(f"'{outputs[key]}' is {uses[key]}; rename this output.")
        else:
            uses |= dict.fromkeys(outputs, f"the output of line {row.line}")
            yield row


def get_option_paths(options: Options) -> dict[str, str]:
    """Return the input paths that are set in `options`, by option name."""
    return {
        name: to_dataset_name(value)
        for name, option, _ in declarations(type(options))
        if option.kind in INPUT_KINDS and (value := getattr(options, name))
    }


def resolve_input_path(path: str, directory: Path) -> str:
    """Resolve `path` against `directory`, unless it is a GDAL virtual path or connection string."""
    is_gdal_name = path.startswith("/vsi") or has_scheme(path)
    return to_dataset_name(path) if is_gdal_name else str(directory / path)


def has_scheme(name: str) -> bool:
    """Return whether `name` starts like https: or NETCDF:, as opposed to a Windows drive."""
    return re.match(r"\w{2,}:", name) is not None


def _read_records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of the header and of each non-empty record after it."""
    lines = list(io.StringIO(_read_text(path), newline=None))
    start = next((index for index, line in enumerate(lines) if _is_header(line)), None)
    if start is None:
        raise SiupanError(f"'{path}' has no header with the columns pan, ms and output; add one.")
    delimiter = max(DELIMITERS, key=lines[start].count)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start + 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line_number, cells
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        message = f"Line {line_number} of '{path}' is not valid CSV ({error}); check its quotes."
        raise SiupanError(message) from error


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_METADATA_BYTES + 1)
        message = f"'{path}' is over {MAX_METADATA_BYTES >> 20} MB; specify a smaller CSV list."
        require(len(content) <= MAX_METADATA_BYTES, message)
        return content.decode(json.detect_encoding(content))  # Excel and PowerShell write UTF-16
    except OSError as error:
        raise SiupanError(f"Cannot read '{path}' ({error.strerror}); check the path.") from error
    except UnicodeError as error:
        raise SiupanError(f"'{path}' is not UTF-8 text; save it as CSV UTF-8.") from error


def _parse_row(line: int, columns: list[str], cells: list[str], directory: Path) -> Row | RowResult:
    def get_cells(column: str) -> list[str]:
        return [cell for name, cell in zip(columns, cells, strict=False) if name == column and cell]

    pan, output = get_cells("pan"), get_cells("output")
    ms = [path.strip() for cell in get_cells("ms") for path in re.split(r"[;\n]", cell)]
    if any(cells[len(columns) :]) or get_cells(""):
        problem = "has a cell under no heading; put several MS files in one quoted cell"
    elif len(pan) != 1 or len(output) != 1:
        problem = "needs one pan and one output; fill them in, or remove the row"
    elif not all(map(_is_encodable_path, pan + ms + output)):
        problem = "has a character that is invalid in a file name; check the row and the locale"
    else:
        ms_paths = tuple(resolve_input_path(path, directory) for path in ms if path)
        return Row(line, resolve_input_path(pan[0], directory), ms_paths, directory / output[0])
    return RowResult(line, None, "failed", f"The row {problem}.")


def _is_header(line: str) -> bool:
    headings = (cell.strip().strip('"') for cell in re.split(f"[{DELIMITERS}]", line))
    return {"pan", "ms", "output"} <= set(map(_normalize_heading, headings))


def _normalize_heading(heading: str) -> str:
    """Return `heading` in lower case, with numbered columns such as "MS 2" mapped to "ms"."""
    return re.sub(r"^ms[ _]?\d+$", "ms", heading.lower())


def _normalize_path(path: StrPath) -> str:
    """Resolve symbolic links and fold case, because the file system may be case-insensitive."""
    return os.path.realpath(path).casefold()


def _is_encodable_path(path: str) -> bool:
    try:
        return b"\0" not in os.fsencode(path)
    except UnicodeError:
        return False
