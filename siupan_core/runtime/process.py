"""Cancellation of this process, and of uninterruptible calls run in a subprocess.

Both use a pipe as standard input: it reaches EOF when the parent closes it or dies, on every
platform. A program that starts the engine opts in by setting SIUPAN_PARENT_WATCHDOG.
"""

import _thread
import json
import os
import signal
import subprocess  # nosec B404
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

CLEANUP_TIMEOUT_SECONDS = 60
POLL_INTERVAL_SECONDS = 0.2
# Closing the terminal sends SIGHUP; Ctrl+Break on Windows sends SIGBREAK.
STOP_SIGNALS = [code for code in signal.Signals if code.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]


def _call_on_stdin_eof(callback: Callable[[], None]) -> None:
    """Start a daemon thread that calls `callback` when standard input reaches EOF."""

    def wait_and_call() -> None:
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            # On Windows a blocking read of standard input deadlocks NumPy's import, so poll.
            with suppress(OSError):
                while True:
                    _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
                    time.sleep(0.1)
        else:
            while os.read(0, 1):
                pass
        callback()

    threading.Thread(target=wait_and_call, daemon=True).start()


def install_stop_handlers() -> None:
    """Raise KeyboardInterrupt in the main thread on a stop signal, so that cleanup code runs."""
    for code in STOP_SIGNALS:
        if code == signal.SIGTERM or signal.getsignal(code) != signal.SIG_IGN:  # respect nohup
            signal.signal(code, _raise_interrupt)
    # Unset the variable, because the engine's own subprocesses do not inherit the pipe.
    if os.environ.pop("SIUPAN_PARENT_WATCHDOG", None):
        _call_on_stdin_eof(_interrupt_main_thread)


def _raise_interrupt(*_: object) -> None:
    for code in STOP_SIGNALS:  # a second signal must not interrupt the cleanup
        signal.signal(code, lambda *_: None)
    raise KeyboardInterrupt


def _interrupt_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(signal.SIGTERM)
    else:  # unlike interrupt_main, a real signal also wakes a thread that is blocked on a lock
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(CLEANUP_TIMEOUT_SECONDS)
    os._exit(1)


def call_in_subprocess(
    function: Callable[..., Any], arguments: Sequence[Any], on_poll: Callable[[], None]
) -> Any:
    """Return `function(*arguments)` from a subprocess. Arguments and result are passed as JSON.

    The subprocess is killed if the periodic `on_poll` raises, or if this process dies.
    """
    call = json.dumps([function.__module__, function.__name__, *arguments], default=os.fspath)
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    # __exit__ closes the pipe and waits, because Windows cannot delete the child's open files.
    with _start_python(supervise_call, call, stdin=pipe, stdout=pipe, stderr=null) as child:
        while child.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(POLL_INTERVAL_SECONDS)
            on_poll()
        if child.returncode or child.stdout is None:
            raise ChildProcessError(f"a subprocess exited with status {child.returncode}")
        return json.loads(child.stdout.readlines()[-1])


def _start_python(entry: Callable[..., None], call: str, **streams: Any) -> subprocess.Popen[bytes]:
    """Start a Python subprocess that runs `entry(call)` with this process's `sys.path`."""
    script = (
        "import sys; sys.path[:] = sys.argv[2:]; "
        f"from {__name__} import {entry.__name__} as entry; entry(sys.argv[1])"
    )
    # The command is this interpreter and a fixed script, with no shell.
    return subprocess.Popen([sys.executable, "-c", script, call, *sys.path], **streams)  # nosec B603


def supervise_call(call: str) -> None:
    """Run `call` in a second subprocess: it may hold the GIL, which would block the EOF thread."""
    worker = _start_python(execute_call, call, stdin=subprocess.DEVNULL, stdout=sys.stdout)
    _call_on_stdin_eof(worker.kill)
    os._exit(worker.wait())


def execute_call(call: str) -> None:
    """Execute the JSON list [module, function, *arguments], and print the result as JSON."""
    module, name, *arguments = json.loads(call)
    print(json.dumps(getattr(import_module(module), name)(*arguments)))
