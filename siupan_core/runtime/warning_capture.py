"""Collect or ignore warnings without `warnings.catch_warnings`, which is not thread-safe."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, Literal

from ..errors import SiupanWarning

_lock = threading.Lock()
_filter_ids = count()
_capture_count = 0
_after_last_capture = ExitStack()
_messages: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


@contextmanager
def add_warning_filter(
    action: Literal["always", "ignore"], category: type[Warning]
) -> Iterator[None]:
    """Add a process-wide filter, and on exit remove only that filter."""
    with _lock:
        # The pattern, a comment, matches every message and differs from other threads' patterns.
        warnings.filterwarnings(action, f"(?#{next(_filter_ids)})", category)
        entry = warnings.filters[0]
    try:
        yield
    finally:
        with _lock, suppress(ValueError):  # the caller may have reset the filters
            warnings.filters.remove(entry)  # type: ignore[attr-defined]


@contextmanager
def capture_warnings(*, reissue: bool = False) -> Iterator[list[str]]:
    """Yield a list that receives each distinct `SiupanWarning` message of the current job.

    With `reissue`, the messages are also issued as warnings when the context exits.
    """
    messages: list[str] = []
    token = _messages.set(messages)
    try:
        with _redirect_warnings():
            yield messages
    finally:
        _messages.reset(token)
        for message in messages if reissue else ():
            warnings.warn(message, SiupanWarning, stacklevel=4)


@contextmanager
def _redirect_warnings() -> Iterator[None]:
    """Replace `warnings.showwarning` from the start of the first capture to the end of the last."""
    global _capture_count

    def record_warning(message: Warning | str, category: type[Warning], *args: Any) -> None:
        if (messages := _messages.get()) is None or not issubclass(category, SiupanWarning):
            show_warning(message, category, *args)
        elif str(message) not in messages:
            messages.append(str(message))

    with _lock:
        if not _capture_count:
            show_warning = warnings.showwarning
            _after_last_capture.callback(setattr, warnings, "showwarning", show_warning)
            warnings.showwarning = record_warning  # type: ignore[assignment]
        _capture_count += 1
    try:
        with add_warning_filter("always", SiupanWarning):
            yield
    finally:
        with _lock:
            _capture_count -= 1
            if not _capture_count:
                _after_last_capture.close()
