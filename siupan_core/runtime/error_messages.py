"""User-facing messages for exceptions that the environment or the inputs cause."""

import errno
import re

from ..errors import SiupanError

# PyTorch, GDAL and the dynamic loader each raise their own exception type, so match the text.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?i)(can't|cannot|failed to) allocate|not enough memory|out of memory|bad[_ ]alloc|"
    r"failed to map segment|paging file is too small"
)
THREAD_LIMIT_PATTERN = re.compile("can't start new thread|Resource temporarily unavailable")


def format_error_message(error: BaseException) -> str | None:
    """Return the cause of `error` and a hint, or None if it is a bug that needs a traceback."""
    root = error
    while root.__cause__:  # an allocation failure may be wrapped in a read or write error
        root = root.__cause__
    is_memory_error = isinstance(root, MemoryError) or getattr(root, "errno", None) == errno.ENOMEM
    if isinstance(error, SiupanError) and not is_memory_error:
        return str(error)
    if is_memory_error or OUT_OF_MEMORY_PATTERN.search(str(root)):
        return "There is not enough memory; close other programs, or use fewer threads."
    if THREAD_LIMIT_PATTERN.search(str(root)):
        return "The system allows no more threads; close other programs, or use fewer threads."
    if str(error).startswith("Symlink loop"):  # RuntimeError from Path.resolve before Python 3.13
        return f"{error}; check the path."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use '{error.filename}' ({error.strerror}); check the path."
    return None
