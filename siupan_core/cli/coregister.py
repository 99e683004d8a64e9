"""`siupan coregister`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..options import CoregisterOptions
from .options import DATASET, FILE, add_options, build_options
from .reporting import Reporter, format_outputs, pass_reporter


@click.command()
@click.argument("reference", type=DATASET)
@click.argument("target", type=DATASET, nargs=-1, required=True)
@click.option("-o", "--output", type=FILE, required=True, help="The GeoTIFF to write.")
@click.option("--vectors", type=FILE, help="Write the local shifts as GeoJSON lines.")
@add_options(CoregisterOptions)
@pass_reporter
def coregister(
    reporter: Reporter,
    reference: str,
    target: tuple[str, ...],
    output: Path,
    vectors: Path | None,
    **values: Any,
) -> None:
    """Move an image onto a basemap or another date, without fusing.

    REFERENCE and TARGET may differ in CRS, pixel size and bands. TARGET is one multiband file, one
    file per band, or tiles.
    """
    options = build_options(CoregisterOptions, values)
    from ..api import coregister as api

    result = api.coregister(
        reference, target, output, options, vectors=vectors, progress=reporter.show_progress
    )
    fields = {"output": output, "vectors": vectors, **asdict(result)}
    reporter.show_result(fields, result.summary, *format_outputs(output, vectors))
