"""An engine: its handlers, its peers, its memory and its end."""

import asyncio
import atexit
import contextlib
import json
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self

from . import _handlers, _loop, _native
from ._call import Call
from ._context import terms
from ._errors import InvalidInput, WrongContext
from ._memory import B, Exposed, Pool
from ._native import RemoteRead, RemoteReadWrite, RemoteWrite
from ._peer import Peer
from ._pending import Pending
from ._rpc import A, R, Rpc, native_of


class Engine:
    """It makes calls, serves them, or both. Any thread may use it.

    Leaving its `with` or `async with` block closes it, and so does the interpreter's exit. One
    without handlers also closes when nothing refers to it. After `fork`, the child may close an
    inherited engine; any other use raises `WrongContext`.

    Args:
        listen: One address or several. Port 0, or no name, picks a free one, and a bare scheme such as
            `tcp://` listens on loopback. A client needs none.
        listen_facing: Servers, so that it listens where their neighbours can connect. A client needs
            this only if its handles are passed on.
        config: Settings, with the keys and values of the configuration file:
            `{"workers": 32, "limits": {"timeout": "5s"}}`.
    """

    __slots__ = ("__weakref__", "_is_shutting_down", "_native")

    def __init__(
        self,
        listen: str | Iterable[str] = (),
        *,
        listen_facing: str | Iterable[str] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            settings = json.dumps(dict(config or {}), default=os.fspath, allow_nan=False)
        except (TypeError, ValueError) as error:
            text = f"config: it holds only numbers, text, paths, lists and dicts ({error})"
            raise InvalidInput(text) from None
        self._native = _native.Engine(_several(listen), _several(listen_facing), settings)
        self._is_shutting_down = False
        _engines.add(self)

    @property
    def addr(self) -> str:
        """Where it listens: give this to clients. It is empty if it does not listen."""
        return self._native.addr()

    def write_addr_file(self, path: str | os.PathLike[str]) -> None:
        """Writes its address to `path`, atomically. Do that last, once its handlers are there."""
        self._native.write_addr_file(path)

    def read_addr_file(
        self, path: str | os.PathLike[str], *, timeout: float | None = None
    ) -> Pending[str]:
        """Waits for the file at `path` to hold an address, and yields that."""
        return Pending(self._native.read_addr_file(path, terms(timeout)), self)

    def peer(self, addr: str) -> Peer:
        """The peer at `addr`. This may block to look up a host name or to open a fabric."""
        return Peer(self._native.peer(addr), self)

    def peer_from_file(self, path: str | os.PathLike[str]) -> Peer:
        """The peer whose address is in the file at `path`, which is read whenever no link is up."""
        return Peer(self._native.peer_from_file(path), self)

    def local_peer(self) -> Peer:
        """This engine as its own peer, whether or not it listens."""
        return Peer(self._native.local_peer(), self)

    def register(self, rpc: Rpc[A, R], handler: Callable[[Call, A], R | Awaitable[R]]) -> None:
        """Serves `rpc` with `handler(call, args)`, which returns the reply.

        A plain function runs on one of the engine's workers, and may block. An `async` one runs as a
        task of the event loop that is running now. A `petasos.Error` that it raises goes to the
        caller. Any other exception is logged, and fails that call with `HandlerFailed`.
        """
        native = native_of(rpc)
        if not callable(handler):
            raise TypeError(f"a handler is a function, and not {type(handler).__name__}")
        if not _handlers.is_async(handler):
            self._native.register_blocking(native, _handlers.for_workers(self, rpc.name, handler))
        elif _loop.is_running():
            start = _handlers.for_loop(self, rpc.name, handler)
            self._native.register_deferred(native, _loop.bridge().mailbox, start)
        else:
            raise WrongContext(
                "an async handler needs an event loop; register it inside a coroutine of that loop"
            )

    def unregister(self, rpc: Rpc[Any, Any]) -> None:
        """Stops serving `rpc`. Calls that the engine has already taken up still run."""
        self._native.unregister(native_of(rpc))

    def expose_read(self, buffer: B) -> Exposed[B, RemoteRead]:
        """Lets whoever gets the handle pull from `buffer`. Do not change it meanwhile.

        It is any object with the buffer protocol, strided or not. Its items travel in C's order.
        """
        return Exposed(self._native.expose(buffer, read=True, write=False), self)

    def expose_write(self, buffer: B) -> Exposed[B, RemoteWrite]:
        """Lets whoever gets the handle push into `buffer`. Leave it alone meanwhile."""
        return Exposed(self._native.expose(buffer, read=False, write=True), self)

    def expose_read_write(self, buffer: B) -> Exposed[B, RemoteReadWrite]:
        """Lets whoever gets the handle pull from `buffer` and push into it. Leave it alone meanwhile."""
        return Exposed(self._native.expose(buffer, read=True, write=True), self)

    def pool(self, count: int, size: int) -> Pool:
        """Makes a pool of `count` buffers of `size` bytes."""
        if count < 0 or size < 0:
            raise InvalidInput(f"cannot make a pool of {count} buffers of {size} bytes")
        return Pool(self._native.pool(count, size), self, count, size)

    def stats(self) -> dict[str, Any]:
        """A snapshot: its `counters`, and in `rpcs` each handler's calls, errors and seconds."""
        stats: dict[str, Any] = json.loads(self._native.stats(), object_hook=_in_seconds)
        return stats

    def shutdown(self, grace: float = 0) -> None:
        """Begins to shut down, and returns at once, so a handler or a signal handler may call it.

        New calls are refused. Those already accepted have `grace` seconds to finish; then they are
        cancelled, and the engine closes.
        """
        self._native.shutdown(grace)
        self._is_shutting_down = True

    def closed(self, *, timeout: float | None = None) -> Pending[None]:
        """Ends when the engine has closed, and has no timeout unless given one."""
        return Pending(self._native.closed(terms(timeout, detach=True)), self)

    def close(self) -> None:
        """Shuts it down, with no grace period unless one has begun, and joins its threads.

        Replies and one-way calls that are on their way are sent first. Ctrl-C ends the grace period.
        """
        try:
            if self._is_shutting_down:
                with contextlib.suppress(WrongContext):
                    self.closed()._block()
        except BaseException:
            self.shutdown()
            raise
        finally:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            await asyncio.to_thread(self.close)
        except BaseException:
            self.shutdown()
            raise

    def __repr__(self) -> str:
        return f"<petasos.Engine at {self.addr}>" if self.addr else "<petasos.Engine>"


def _several(addresses: str | Iterable[str]) -> list[str]:
    return [addresses] if isinstance(addresses, str) else list(addresses)


def _in_seconds(fields: dict[str, Any]) -> Any:
    return fields["secs"] + fields["nanos"] / 1e9 if fields.keys() == {"secs", "nanos"} else fields


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Ends the workers while they can still take the GIL."""
    for engine in list(_engines):
        engine.close()
