"""A cache of directory searches, shared by the tiles of a product and the rows of a batch."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

Value = TypeVar("Value")
_active_cache: ContextVar[dict[Hashable, Any]] = ContextVar("directories")


@lru_cache(maxsize=1)  # a Dask worker is not told when a batch ends
def _get_batch_cache(batch_id: str) -> dict[Hashable, Any]:
    return {}


@contextmanager
def cache_directories(batch_id: str = "") -> Iterator[None]:
    """Reuse the results of `get_or_compute` in this block, and in others with `batch_id`.

    Searching a directory for each of its tiles or products would take quadratic time.
    """
    cache = _get_batch_cache(batch_id) if batch_id else _active_cache.get({})
    token = _active_cache.set(cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def get_or_compute(key: Hashable, compute: Callable[[], Value]) -> Value:
    if key not in (cache := _active_cache.get({})):
        cache[key] = compute()
    return cache[key]
