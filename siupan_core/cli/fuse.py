"""`siupan shift` and `siupan fuse`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..options import FuseOptions, OutputOptions, ShiftOptions
from ..results import FusionResult, ShiftResult
from .options import FILE, add_options, build_options, ms_argument, no_shift_option, pan_argument
from .reporting import Reporter, format_outputs, pass_reporter


def _format_shift(result: ShiftResult) -> Iterator[str]:
    margin = "" if result.uncertainty is None else f" +/- {result.uncertainty:.2f}"
    yield f"Shift: dx {result.dx:+.2f}, dy {result.dy:+.2f}{margin} PAN pixels"
    if result.shift_meters is not None:
        yield f"On the ground: {result.shift_meters:.2f} m"
    if len(set(filter(None, result.band_shifts))) > 1:
        for number, band_shift in enumerate(result.band_shifts, 1):
            if band_shift:
                yield f"  band {number}: dx {band_shift[0]:+.2f}, dy {band_shift[1]:+.2f}"
    if (result.rotation, result.scale) != (0, 1):
        yield f"Rotation: {result.rotation:+.2f} degrees clockwise, scale {result.scale:.4f}"
    if result.local_range:
        yield f"It varies by {result.local_range:.1f} pixels across the scene."


def _format_band_changes(result: FusionResult) -> list[str]:
    lines = [
        f"  band {band.band}: mean {band.mean_change:+.2%}, detail error {band.detail_change:.0%}"
        + ("" if band.treatment == "sharpened" else f" ({band.treatment})")
        for band in result.bands
        if band.mean_change is not None
    ]
    return ["Change from the MS, at its resolution:", *lines] if lines else []


@click.command()
@pan_argument
@ms_argument
@click.option("-o", "--output", "registration", type=FILE, help="Write a registration file.")
@click.option("--aligned", type=FILE, help="Write the MS, resampled to align with the PAN.")
@click.option("--vectors", type=FILE, help="Write the local shifts as GeoJSON lines.")
@add_options(ShiftOptions)
@pass_reporter
def shift(reporter: Reporter, **values: Any) -> None:
    """Estimate the shift that aligns the MS with the PAN.

    The shift is in PAN pixels, x to the right and y down. MS is one multiband file or one file per
    band; a vendor product replaces both PAN and MS.
    """
    from ..api.shift import estimate_shift

    result = estimate_shift(progress=reporter.show_progress, **values)
    outputs = {name: values[name] for name in ("registration", "aligned", "vectors")}
    reporter.show_result(asdict(result) | outputs, *_format_shift(result))


@click.command()
@pan_argument
@ms_argument
@click.option("-o", "--output", type=FILE, required=True, help="The GeoTIFF to write.")
@no_shift_option
@add_options(FuseOptions, OutputOptions)
@pass_reporter
def fuse(reporter: Reporter, pan: str, ms: tuple[str, ...], output: Path, **values: Any) -> None:
    """Estimate the shift, and fuse the PAN and the MS on the PAN's grid.

    PAN is the high-resolution image, with one or more bands. MS is one multiband file, one file per
    band, or tiles. A vendor product's directory, archive or metadata file replaces both.
    """
    options = build_options(FuseOptions, values), build_options(OutputOptions, values)
    from ..api import fuse as api

    result = api.fuse(pan, ms, output, *options, reporter.show_progress)
    outputs = {"output": output, "quality": values["quality"]}
    lines = (
        *_format_shift(result),
        *([result.alignment.summary] if result.alignment else []),
        *_format_band_changes(result),
        *format_outputs(*outputs.values()),
    )
    reporter.show_result(outputs | asdict(result), *lines, result.verdict)
