"""`siupan doctor`."""

from dataclasses import asdict

import click

from ..api.doctor import inspect_installation
from .reporting import Reporter, pass_reporter


@click.command()
@pass_reporter
def doctor(reporter: Reporter) -> None:
    """Report versions and the device, and explain how to repair a broken installation."""
    fields = asdict(inspect_installation())
    reporter.show_result(fields, *(f"{name:<12}{value}" for name, value in fields.items()))
