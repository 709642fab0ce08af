"""Makes a change whole, whatever interrupts it."""

from collections.abc import Callable, Sequence

# It cannot fail, and a second call leaves the same result as one.
Write = Callable[[], object]


def commit(writes: Sequence[Write]) -> None:
    """Make all the writes. Once the first has begun, an interrupt is raised only after the last."""
    try:
        for write in writes:
            write()
    except BaseException:
        _finish(writes)
        raise


def _finish(writes: Sequence[Write]) -> None:
    try:
        for write in writes:
            write()
    except KeyboardInterrupt:
        _finish(writes)
