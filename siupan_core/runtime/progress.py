"""Progress callbacks."""

from collections.abc import Callable

# Receives the completed fraction and the stage name. Raising an exception cancels the job.
Progress = Callable[[float, str], None]


def ignore_progress(fraction: float, stage: str) -> None:
    pass


def scale_progress(progress: Progress, start: float, end: float) -> Progress:
    """Return a callback that maps fractions in [0, 1] to [start, end] and calls `progress`."""
    return lambda fraction, stage: progress(start + (end - start) * fraction, stage)


def split_progress(progress: Progress) -> tuple[Progress, Progress]:
    """Return the callbacks of two stages whose relative duration depends on the inputs."""
    return scale_progress(progress, 0, 1 / 2), scale_progress(progress, 1 / 2, 1)
