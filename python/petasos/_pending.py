"""An operation that has started."""

import threading
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from . import _context, _loop, _native
from ._errors import InvalidInput, WrongContext

T = TypeVar("T", covariant=True)


class Pending(Generic[T]):
    """A call, a transfer or a wait that has started. Take its result once: `wait()`, or `await` it.

    It ends with its result, or with an error by its deadline. Dropping it cancels it, unless it is a
    one-way call.
    """

    __slots__ = ("_engine", "_is_claimed", "_is_over", "_native")

    def __init__(self, native: _native.Pending, engine: object) -> None:
        self._native = native
        self._engine = engine
        self._is_claimed = self._is_over = False

    def wait(self) -> T:
        """Blocks without the GIL until it ends, and returns its result. Ctrl-C cancels it.

        In an async handler this raises `WrongContext`, and cancels the operation.
        """
        if _context.parent() is not None and _loop.is_running():
            self.cancel()
            raise WrongContext(
                "a blocking wait inside an async handler would stop its event loop; use await"
            )
        return self._block()

    def __await__(self) -> Generator[Any, None, T]:
        """Waits under asyncio. Cancelling the task cancels the operation."""
        self._claim()
        try:
            yield from _loop.bridge().until_finished(self._native)
            result: T = self._native.result()
            return result
        except BaseException:
            self._native.cancel()
            raise
        finally:
            self._is_over = True

    def is_finished(self) -> bool:
        """Whether it has ended, so that waiting would not block."""
        # Polling it would take the place of whoever waits for it.
        return self._is_over if self._is_claimed else self._native.poll()

    def cancel(self) -> None:
        """Gives it up, from any thread. Whoever waits for it gets `Cancelled`."""
        self._native.cancel()

    def _claim(self) -> None:
        if self._is_claimed:
            raise InvalidInput("the result of this operation was already taken")
        self._is_claimed = True

    def _block(self) -> T:
        self._claim()
        try:
            result: T = self._native.wait(threading.get_ident() == threading.main_thread().ident)
            return result
        finally:
            self._is_over = True
