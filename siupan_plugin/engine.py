"""Run one `siupan` command and relay its progress, warnings and result to Processing."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qgis.core import QgsProcessingException, QgsProcessingFeedback

from .child_process import build_child_environment, run_child
from .interpreter import find_interpreter, is_environment_outdated
from .layer_sources import LAYER_CREDENTIAL, redact_secrets
from .resources import PLUGIN_DIRECTORY, tr

USAGE_ERROR_EXIT_CODE = 2  # click's exit code for an invalid option
MAX_STDERR_LINES = 40
NOT_SET_UP_MESSAGE = (
    'SIUPan is not set up yet. Run "Set up SIUPan" once: it is under Raster > SIUPan and in the '
    "Processing Toolbox (in a terminal: qgis_process run siupan:setup)."
)
OUTDATED_MESSAGE = (
    'SIUPan has been upgraded and its dependencies have changed. Run "Set up SIUPan" again, under '
    "Raster > SIUPan (in a terminal: qgis_process run siupan:setup)."
)


def run_engine(
    command: str,
    inputs: Sequence[str],
    options: Mapping[str, object],
    feedback: QgsProcessingFeedback,
    python: Path | None = None,
) -> dict[str, Any]:
    """Run `siupan command` and return its JSON result. Raise QgsProcessingException on failure."""
    python = python or find_interpreter()
    if python is None:
        message = OUTDATED_MESSAGE if is_environment_outdated() else NOT_SET_UP_MESSAGE
        raise QgsProcessingException(tr(message))
    environment = {
        **build_child_environment(),
        # Import the engine from the plugin directory only, so that their versions always match.
        "PYTHONPATH": str(PLUGIN_DIRECTORY),
        "PYTHONSAFEPATH": "1",
        "SIUPAN_PARENT_WATCHDOG": "1",
    }
    arguments = [command, "--json", *build_arguments(options), "--", *inputs]
    for argument in arguments:  # a command line would expose the credentials
        environment.update(LAYER_CREDENTIAL.findall(argument))
    arguments = [LAYER_CREDENTIAL.sub("", argument) for argument in arguments]
    relay = _EventRelay(feedback)
    stderr_lines: deque[str] = deque(maxlen=MAX_STDERR_LINES)
    exit_code = run_child(
        [str(python), "-m", "siupan_core", *arguments],
        environment,
        feedback,
        relay.handle_line,
        lambda line: stderr_lines.append(redact_secrets(line)),
        exits_on_stdin_eof=True,
    )
    if exit_code == 0 and relay.result is not None:
        return relay.result
    if relay.error_message:
        raise QgsProcessingException(relay.error_message)
    feedback.pushConsoleInfo("\n".join(stderr_lines))
    cause = next((line for line in reversed(stderr_lines) if line), f"exit code {exit_code}")
    if exit_code == USAGE_ERROR_EXIT_CODE:
        raise QgsProcessingException(cause)
    if command == "doctor":
        message = tr(
            '{} cannot run the engine ({}). Run "Set up SIUPan" with "Reinstall" checked, or '
            "select an interpreter that has the dependencies."
        )
        raise QgsProcessingException(message.format(python, cause))
    # Most crashes come from a broken installation, for which `doctor` raises a specific error.
    run_engine("doctor", [], {}, feedback, python)
    message = tr(
        "The engine stopped unexpectedly ({}). Unless the system ran out of memory, please report "
        "this with the log."
    )
    raise QgsProcessingException(message.format(cause))


def build_arguments(options: Mapping[str, object]) -> list[str]:
    """Convert a mapping from flag to value into command-line arguments.

    None, False and "" omit the flag. A tuple is the values of one flag; a list repeats the flag.
    """
    arguments: list[str] = []
    for flag, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            if item is True:
                arguments.append(flag)
            elif item is not None and item is not False and item != "":
                arguments += [flag, *map(str, item if isinstance(item, tuple) else [item])]
    return arguments


class _EventRelay:
    """Forwards the engine's JSON Lines events to `feedback`, and stores the result or error."""

    def __init__(self, feedback: QgsProcessingFeedback) -> None:
        self.result: dict[str, Any] | None = None
        self.error_message = ""
        self._feedback = feedback
        self._stage = ""

    def handle_line(self, line: str) -> None:
        if not line.startswith('{"event"'):  # native libraries also write to stdout
            self._feedback.pushConsoleInfo(redact_secrets(line))
            return
        fields = json.loads(line)
        event = fields.pop("event")
        if event == "progress":
            self._feedback.setProgress(100 * fields["fraction"])
            if fields["stage"] != self._stage:
                self._stage = fields["stage"]
                self._feedback.setProgressText(self._stage)
        elif event == "warning":
            self._feedback.pushWarning(fields["message"])
        elif event == "error":
            self.error_message = fields["message"]
        elif event == "result":
            self.result = fields
