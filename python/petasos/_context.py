"""The call that an async handler serves, from which its operations inherit.

For a plain handler the engine knows that itself, by the thread.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeAlias

from . import _native

Terms: TypeAlias = tuple[float | None, bool, _native.Request | None]

# The tasks that a handler starts share its list, which is emptied when the handler ends.
_served = contextvars.ContextVar[list[_native.Request] | None]("petasos.served", default=None)


@contextlib.contextmanager
def serving(request: _native.Request) -> Iterator[None]:
    """Makes what this task starts a part of `request`."""
    served = [request]
    _served.set(served)
    try:
        yield
    finally:
        served.clear()


def parent() -> _native.Request | None:
    """The call whose async handler is running."""
    return next(iter(_served.get() or ()), None)


def terms(timeout: float | None, detach: bool = False) -> Terms:
    """How long an operation may take, and what it is part of."""
    return timeout, detach, parent()
