"""Progress, warnings, errors and results, as text or as JSON lines."""

import json
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Any

import click
from tqdm import tqdm

from ..errors import SiupanWarning, redact_urls
from ..runtime.error_messages import format_error_message

CANCELLED_EXIT_CODE = 130  # 128 + SIGINT
BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"

logger = logging.getLogger(__name__)


class Reporter:
    """Writes JSON events to standard output, or else everything but the result to stderr."""

    def __init__(self, as_json: bool) -> None:
        self._as_json, self._last_progress = as_json, (-1.0, "")
        self._bar: tqdm | None = None

    def _emit_event(self, event: str, **fields: Any) -> None:
        click.echo(json.dumps({"event": event, **fields}, default=str))

    def show_progress(self, fraction: float, stage: str) -> None:
        if (progress := (round(fraction, 3), stage)) == self._last_progress:
            return
        self._last_progress = progress
        if self._as_json:
            self._emit_event("progress", fraction=progress[0], stage=stage)
            return
        if self._bar is None:
            self._bar = tqdm(total=1, bar_format=BAR_FORMAT, leave=False, disable=None)
        self._bar.set_description(stage, refresh=False)
        self._bar.update(fraction - self._bar.n)

    def show_message(self, event: str, message: str) -> None:
        """Show `message`; `event` is "warning" or "error"."""
        if self._as_json:
            self._emit_event(event, message=message)
        else:
            tqdm.write(f"{event.capitalize()}: {message}", sys.stderr)

    def show_result(self, fields: dict[str, Any], *lines: str) -> None:
        """Show `fields` in JSON mode, and `lines` otherwise."""
        self.close()
        if self._as_json:
            self._emit_event("result", **fields)
        else:
            click.echo("\n".join(lines))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _RedactingFormatter(logging.Formatter):
    """A traceback may quote a signed URL, such as that of a VRT's source."""

    def format(self, record: logging.LogRecord) -> str:
        return redact_urls(super().format(record))


def _enable_logging(context: click.Context) -> None:
    handler, engine_logger = logging.StreamHandler(), logging.getLogger("siupan_core")
    handler.setFormatter(_RedactingFormatter("%(relativeCreated)6d ms %(module)s: %(message)s"))
    engine_logger.addHandler(handler)
    engine_logger.setLevel(logging.DEBUG)
    context.call_on_close(lambda: engine_logger.removeHandler(handler))


def pass_reporter(command: Callable[..., None]) -> Callable[..., None]:
    """Add --json and --verbose to `command`, and pass it a `Reporter` as its first argument.

    The command's warnings and expected errors become messages and an exit code.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print JSON lines, the result last.")
    @click.option("-v", "--verbose", is_flag=True, help="Log each step and its time to stderr.")
    @wraps(command)
    def run_command(as_json: bool, verbose: bool, **values: Any) -> None:
        if verbose:
            _enable_logging(click.get_current_context())
        with closing(Reporter(as_json)) as reporter, warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("always", SiupanWarning)
            warnings.showwarning = lambda text, *_: reporter.show_message("warning", str(text))
            try:
                command(reporter, **values)
            except Exception as error:
                if not (message := format_error_message(error)):
                    raise
                logger.debug("The job failed", exc_info=True)
                reporter.show_message("error", message)
                sys.exit(1)
            except KeyboardInterrupt:
                reporter.show_message("error", "Cancelled.")
                sys.exit(CANCELLED_EXIT_CODE)

    return run_command


def format_outputs(*paths: object) -> list[str]:
    return [f"Wrote {path}" for path in paths if path]
