"""`siupan assess` and `siupan compare`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

from ..assessment import results
from ..assessment.results import METHODS, Assessment, Comparison, format_score
from ..options import FuseOptions, PairOptions
from .options import DATASET, FILE, add_options, ms_argument, pan_argument, parse_band_list
from .reporting import Reporter, format_outputs, pass_reporter

fused_bands_option = click.option(
    "--fused-bands",
    type=parse_band_list,
    metavar="3,2,1",
    help="The MS bands in the fused image, if it has a subset and its metadata does not list them.",
)
report_option = click.option("--report", type=FILE, help="Write a self-contained HTML report.")


def _format_assessment(result: Assessment) -> Iterator[str]:
    def format_row(key: str, *columns: object) -> str:
        # Keys instead of display names: a redirected Windows console cannot encode Greek letters.
        return f"{key:<10}" + "".join(f"{format_score(getattr(c, key)):>10}" for c in columns)

    yield f"Shift: dx {result.dx:+.2f}, dy {result.dy:+.2f} PAN pixels"
    yield f"{'corrected':>20}{'original':>10}{'baseline':>10}"
    for key in results.MAIN_INDICES | results.PAIR_INDICES:
        yield format_row(key, result.corrected, result.original, result.baseline)
    if result.reference:
        yield "Against the reference (sam in degrees):"
        yield from (format_row(key, result.reference) for key in results.REFERENCE_INDICES)


def _format_comparison(result: Comparison) -> Iterator[str]:
    yield f"At reduced resolution (Wald's protocol), in {result.windows} windows:"
    yield f"{'ERGAS':>8}{'SAM':>8}"
    for reduced in result.reduced:
        suffix = "" if reduced.shift_corrected else ", shift ignored"
        yield f"{reduced.ergas:8.3f}{reduced.sam:8.3f}  {METHODS[reduced.method]}{suffix}"
    yield "At full resolution:"
    yield f"{'PAN detail':>12}{'MS colours':>12}"
    for full in result.full:
        name = METHODS.get(full.name, full.name)
        yield f"{format_score(full.detail, 'z.0%'):>12}{full.colour:12.3f}  {name}"


@click.command()
@pan_argument
@ms_argument
@click.option("--fused", type=DATASET, required=True, help="The image to score, from any tool.")
@fused_bands_option
@click.option("--reference", type=DATASET, help="A high-resolution ground truth image.")
@report_option
@add_options(PairOptions)
@pass_reporter
def assess(reporter: Reporter, **values: Any) -> None:
    """Score a fused image against its PAN and MS, and against a reference.

    MS is one multiband file or one file per band; a vendor product replaces both PAN and MS.
    """
    names = "pan", "ms", "fused", "reference", "fused_bands", "report"
    arguments = {name: values.pop(name) for name in names}
    options = PairOptions(**values)
    from ..api import assess as api

    result = api.assess(**arguments, options=options, progress=reporter.show_progress)
    lines = *_format_assessment(result), *format_outputs(result.report), result.verdict
    reporter.show_result(asdict(result), *lines)


@click.command()
@pan_argument
@ms_argument
@click.option("--fused", type=DATASET, multiple=True, help="Another tool's result. Repeatable.")
@fused_bands_option
@click.option(
    "--at",
    "places",
    type=(float, float),
    multiple=True,
    metavar="X Y",
    help="A location to show in the report. Repeatable.  [default: automatic]",
)
@click.option("--at-crs", "places_crs", metavar="CRS", help="CRS of --at.  [default: the PAN's]")
@report_option
@add_options(FuseOptions, exclude={"method", "bands"})
@pass_reporter
def compare(reporter: Reporter, **values: Any) -> None:
    """Compare SIUPan, GSA, Brovey and interpolation on your own pair, by Wald's protocol.

    MS is one multiband file or one file per band; a vendor product replaces both PAN and MS.
    """
    names = "pan", "ms", "fused", "fused_bands", "places", "places_crs", "report"
    arguments = {name: values.pop(name) for name in names}
    options = FuseOptions(**values)
    from ..api import assess as api

    result = api.compare(**arguments, options=options, progress=reporter.show_progress)
    tables = _format_comparison(result) if result.matched else ()
    reporter.show_result(asdict(result), *tables, *format_outputs(result.report), result.verdict)
