import os
import signal
import socket
import subprocess
import sys

import pytest

JOB_SCRIPT = """
import threading, time
from siupan_core.runtime.process import install_stop_handlers
install_stop_handlers()
try:
    print("working", flush=True)
    threading.Event().wait(60)
except KeyboardInterrupt:
    print("cleaning", flush=True)
    time.sleep(0.3)
    print("clean")
"""
# The subprocess holds the GIL, as GDAL does while building overviews, and a socket until it exits.
CALLER_SCRIPT = """
import sys
from siupan_core.runtime.process import call_in_subprocess
code = f"import socket; s = socket.create_connection(('127.0.0.1', {sys.argv[1]})); 9 ** 9 ** 9"
call_in_subprocess(exec, [code], lambda: None)
"""


def start_script(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env={**os.environ, **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("signal_first", [True, False])
def test_stop_handlers_ignore_second_request_during_cleanup(signal_first):
    with start_script(JOB_SCRIPT, SIUPAN_PARENT_WATCHDOG="1") as job:
        stop_actions = [job.terminate, job.stdin.close]
        assert job.stdout.readline() == "working\n"
        stop_actions.pop(0 if signal_first else 1)()
        assert job.stdout.readline() == "cleaning\n"
        stop_actions.pop()()
        assert job.stdout.read() == "clean\n"


def test_stop_handlers_ignore_stdin_eof_without_watchdog():
    with start_script(JOB_SCRIPT.replace("wait(60)", "wait(0.3)")) as job:
        assert job.communicate()[0] == "working\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")
@pytest.mark.parametrize(
    ("disposition", "expected"), [("SIG_DFL", "cleaning\nclean\n"), ("SIG_IGN", "")]
)
def test_stop_handlers_interrupt_on_sighup_unless_ignored(disposition, expected):
    script = f"import signal; signal.signal(signal.SIGHUP, signal.{disposition})"
    with start_script(
        script + JOB_SCRIPT.replace("wait(60)", "wait(60)" if expected else "wait(0.5)")
    ) as job:
        assert job.stdout.readline() == "working\n"
        job.send_signal(signal.SIGHUP)
        assert (job.stdout.read(), job.wait()) == (expected, 0)


def test_call_in_subprocess_exits_when_parent_is_killed():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        command = [sys.executable, "-c", CALLER_SCRIPT, str(server.getsockname()[1])]
        with subprocess.Popen(command) as parent, server.accept()[0] as connection:
            parent.kill()
            connection.settimeout(60)
            assert connection.recv(1) == b""
