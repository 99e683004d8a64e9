"""Record how each batch output was produced, so that a later run can skip or replace it.

A record is a JSON file in a hidden directory next to its output.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...errors import require
from ...options import Options, declarations
from ...raster import gdal, remote
from ...runtime.files import StrPath, compute_fingerprint, write_text
from ...runtime.urls import Url, to_dataset_name
from .manifest import Row, get_option_paths, has_scheme

RECORD_DIRECTORY, RECORD_FORMAT = ".siupan-batch", 3
IGNORED_OPTIONS = "device", "threads", "tile_size"  # these affect pixels only through rounding
# Format 1 stores every option. These were the defaults other than null, false and empty.
FORMAT_1_DEFAULTS = {"method": "siupan", "steps": 2, "precision": "float32"}
# The elements that QGIS adds to an .aux.xml file when it displays the raster.
_STATISTICS_ELEMENT = re.compile(
    rb'<Histograms>.*?</Histograms>|<MDI key="STATISTICS_.*?</MDI>|'
    rb'<Metadata domain="IMAGE_STRUCTURE">.*?</Metadata>',
    re.DOTALL,
)
_EMPTY_ELEMENT = re.compile(rb"<(PAM\w+|Metadata)\b[^>]*(/>|>\s*</\1>)")

FileSignature = list[int] | str  # size and modification time, a content hash, or HTTP headers
Signatures = Mapping[StrPath, FileSignature]


@dataclass(frozen=True)
class JobRecord:
    """The stored fields. Paths are relative to the output, so that a project can be moved."""

    pair: list[str]
    settings: str  # JSON of the non-default options
    inputs: Mapping[str, FileSignature]
    output: str  # the fingerprint of the output
    replaces: str | None  # that of the previous output, which remains after an interrupted run
    findings: dict[str, Any] = field(default_factory=dict)  # the `FUSION_SUMMARY_FIELDS`
    warnings: list[str] = field(default_factory=list)
    format: int = 1


class JobRecordStore:
    """The record of one `output` of `row`, compared with the current inputs and options."""

    def __init__(self, output: Path, row: Row, signatures: Signatures, *options: Options) -> None:
        self._output, self._output_name = Path(os.path.realpath(output)), str(output)
        self.path = self._output.parent / RECORD_DIRECTORY / f"{self._output.name}.json"
        self._pair = [self._to_relative(path) for path in (row.pan, *row.ms)]
        self._inputs = {self._to_relative(name): value for name, value in signatures.items()}
        settings = {
            name: self._to_relative(value) if name in get_option_paths(group) else value
            for group in options
            for name, _, default in declarations(type(group))
            if (value := getattr(group, name)) != default and name not in IGNORED_OPTIONS
        }
        self._settings = json.dumps(settings, sort_keys=True, default=list)

    def get_current_record(self) -> JobRecord | None:
        """Return the record if the output was produced from the current inputs and options."""
        if not (record := self._require_own_output()):
            return None
        # The settings are compared as values, so that 1 equals 1.0.
        current = compute_fingerprint(self._output), json.loads(self._settings), self._inputs
        recorded = record.output, json.loads(record.settings), record.inputs
        return record if recorded == current else None

    def write_record(self, staged_path: Path, summary: dict[str, Any], warnings: list[str]) -> None:
        """Record `staged_path`. Call this before renaming it, so that no output lacks a record."""
        replaces = compute_fingerprint(self._output) if self._require_own_output() else None
        job = self._pair, self._settings, self._inputs, compute_fingerprint(staged_path)
        record = JobRecord(*job, replaces, summary, warnings, RECORD_FORMAT)
        write_text(self.path, json.dumps(asdict(record)))

    def discard_if_stale(self) -> None:
        """Delete the output if this row produced it from other inputs or options."""
        if self._read_record() and not self.get_current_record():
            self._output.unlink()
            self.path.unlink()

    def _read_record(self) -> JobRecord | None:
        """Return the record if it is valid and matches both the pair and the output file."""
        with suppress(OSError, AttributeError, TypeError, ValueError):
            record = JobRecord(**json.loads(self.path.read_bytes()))
            fingerprints = record.output, record.replaces
            if self._is_own_pair(record.pair) and compute_fingerprint(self._output) in fingerprints:
                return self._upgrade_record(record) if record.format < RECORD_FORMAT else record
        return None

    def _is_own_pair(self, stored_pair: list[str]) -> bool:
        # Before 0.3.0, a name with a scheme was resolved against the working directory.
        return all(
            stored == name or (has_scheme(name) and stored.endswith(os.path.normpath(name)))
            for stored, name in zip(stored_pair, self._pair, strict=True)
        )

    def _require_own_output(self) -> JobRecord | None:
        """Return the record, or None if there is no output; raise for an unrecorded file."""
        record = self._read_record()
        require(
            record is not None or not self._output.exists(),
            f"'{self._output_name}' exists and is not a batch's output for this pair; move it, or "
            "choose another output name.",
        )
        return record

    def _upgrade_record(self, record: JobRecord) -> JobRecord:
        """Add what format 2 omits, RPC sidecars, and format 1: other sidecars and `findings`."""
        pattern = r"(?<!\.tif)$" if record.format == 1 else r"\.(geom|rpb)$"
        output_time = self._output.stat().st_mtime
        omitted_inputs = {
            path: signature
            for path, signature in self._inputs.items()
            if re.search(pattern, path.lower())
            and (self._output.parent / path).exists()
            and (self._output.parent / path).stat().st_mtime <= output_time
        }
        inputs = omitted_inputs | {path: value for path, value in record.inputs.items() if value}
        if record.format > 1:
            return replace(record, inputs=inputs)
        stored = json.loads(record.settings).items()
        settings = {k: v for k, v in stored if v and v != FORMAT_1_DEFAULTS.get(k)}
        with gdal.open_dataset(str(self._output)) as dataset:
            findings = {"trusted": dataset.tags().get("SIUPAN_TRUSTED") == "True"}
        return replace(record, settings=json.dumps(settings), inputs=inputs, findings=findings)

    def _to_relative(self, path: StrPath) -> str:
        if has_scheme(name := to_dataset_name(path)):
            return str(name)
        path = str(name)  # without a URL's credentials
        with suppress(ValueError):  # raised for a path on another Windows drive
            return os.path.relpath(os.path.realpath(path), self._output.parent)
        return os.path.realpath(path)


def compute_signatures(inputs: Iterable[Path | Url]) -> Signatures:
    """Return a value that changes with each of `inputs` that can affect the output."""
    return {name: signature for name in inputs if (signature := _compute_signature(name))}


def _compute_signature(path: Path | Url) -> FileSignature | None:
    if isinstance(path, Url):
        return remote.get_version(path)
    if path.name.endswith(".ovr"):
        return None
    if not path.name.endswith(".aux.xml"):
        return [path.stat().st_size, path.stat().st_mtime_ns]
    content = _STATISTICS_ELEMENT.sub(b"", path.read_bytes())
    for _ in ("Metadata", "PAMRasterBand", "PAMDataset"):  # one pass per nesting level
        content = _EMPTY_ELEMENT.sub(b"", content)
    content = b"".join(content.split())
    return hashlib.sha256(content).hexdigest() if content else None
