"""The tie between an asyncio event loop and the engines, whose threads never take its GIL."""

import asyncio
import itertools
import weakref
from collections.abc import Generator
from typing import Any

from . import _native


class Bridge:
    """One loop's mailbox. Only that loop keeps it, so it ends when the loop closes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.mailbox = _native.Mailbox()
        self._tokens = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        # A loop holds its tasks only weakly.
        self._handlers: set[asyncio.Task[None]] = set()
        loop.add_reader(self.mailbox.fileno(), self._deliver)

    def until_finished(self, pending: _native.Pending) -> Generator[Any, None, None]:
        """Suspends the running task until `pending` has its result."""
        token = next(self._tokens)
        try:
            while not pending.poll(self.mailbox, token):
                self._waiting[token] = woken = asyncio.get_running_loop().create_future()
                yield from woken
        finally:
            self._waiting.pop(token, None)

    def _deliver(self) -> None:
        for letter in self.mailbox.take():
            if isinstance(letter, int):
                woken = self._waiting.get(letter)
                if woken is not None and not woken.done():
                    woken.set_result(None)
            else:
                start, request = letter
                task = start(request)
                self._handlers.add(task)
                task.add_done_callback(self._handlers.discard)


_bridges: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[Bridge]]
_bridges = weakref.WeakKeyDictionary()


def bridge() -> Bridge:
    """The bridge of the loop that is running."""
    loop = asyncio.get_running_loop()
    known = _bridges.get(loop)
    if known is None or (found := known()) is None:
        found = Bridge(loop)
        _bridges[loop] = weakref.ref(found)
    return found


def is_running() -> bool:
    """Whether this thread runs an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
