"""The `siupan` command. Subcommands import the API only when they run, so --help is fast."""

import atexit
import gc
import os
import sys

import click

from .. import __version__
from ..runtime.process import install_stop_handlers
from ..runtime.resources import configure_allocator
from .batch import batch
from .coregister import coregister
from .doctor import doctor
from .evaluate import assess, compare
from .fuse import fuse, shift
from .train import train


@click.group(
    commands=[shift, fuse, coregister, compare, assess, batch, train, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="siupan")
def siupan() -> None:
    """Pansharpen satellite imagery, correcting the shift between its PAN and MS images."""


def main() -> None:
    """Apply process-wide settings and run the command."""
    exit_code = None

    @atexit.register  # registered first, so that it runs after the libraries' exit handlers
    def skip_torch_teardown() -> None:
        if exit_code is not None:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(exit_code)

    install_stop_handlers()
    configure_allocator()
    gc.set_threshold(400_000)  # importing torch creates nearly this many long-lived objects
    try:
        siupan(prog_name="siupan", windows_expand_args=False)  # a path may contain [, * or %
    except SystemExit as error:
        exit_code = int(error.code or 0)
        raise
