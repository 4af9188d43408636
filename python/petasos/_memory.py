"""Exposed memory, pools, and the transfers that peers and calls have in common."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from . import _native
from ._context import terms
from ._native import RemoteRead, RemoteReadWrite, RemoteWrite
from ._pending import Pending

if TYPE_CHECKING:
    from ._engine import Engine

B = TypeVar("B")
H = TypeVar("H", RemoteRead, RemoteWrite, RemoteReadWrite)


class Exposed(Generic[B, H]):
    """A buffer that peers can reach by its handle. Meanwhile it is kept alive, and cannot be resized.

    Leaving its `with` or `async with` block reclaims it. Dropping it also shuts peers out, so keep it
    until its call has ended.
    """

    __slots__ = ("_engine", "_native")

    def __init__(self, native: _native.Exposed, engine: Engine) -> None:
        self._native = native
        self._engine = engine

    @property
    def handle(self) -> H:
        """The handle to all of it. After `reclaim`, its use raises `Revoked` at the peer."""
        handle: H = self._native.handle
        return handle

    def reclaim(self, *, timeout: float | None = None) -> Pending[B]:
        """Shuts peers out, and yields the buffer once none can touch it.

        If a transport cannot stop a read that has begun, this may fail with `Quarantined`. The engine
        then keeps the buffer until it has proof.
        """
        return Pending(self._native.reclaim(terms(timeout)), self._engine)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._native.is_reclaimed():
            self.reclaim()._block()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._native.is_reclaimed():
            await self.reclaim()


class Pool:
    """A fixed number of equal buffers, which are the fastest memory for transfers.

    Over `shm://`, a peer that is lent one buffer can read all of them.
    """

    __slots__ = ("_buffer_size", "_count", "_engine", "_native")

    def __init__(self, native: _native.Pool, engine: Engine, count: int, size: int) -> None:
        self._native = native
        self._engine = engine
        self._count, self._buffer_size = count, size

    def get(self, *, timeout: float | None = None) -> Pending[memoryview]:
        """Takes a buffer, waiting in turn if there is none. It holds what its last user left.

        It goes back when the view, and each slice or array made from it, is released or dropped.
        """
        return Pending(self._native.get(terms(timeout)), self._engine)

    @property
    def count(self) -> int:
        """The number of buffers."""
        return self._count

    @property
    def buffer_size(self) -> int:
        """The size of each, in bytes."""
        return self._buffer_size

    @property
    def available(self) -> int:
        """How many of them are free now."""
        return self._native.available()


class PullChunks:
    """A handle's bytes in order, a pool's buffer at a time, for one `for` or `async for` loop.

    Each step releases the chunk before it, so copy what you want to keep.
    """

    __slots__ = ("_engine", "_native")

    def __init__(self, native: _native.PullChunks, engine: Engine) -> None:
        self._native = native
        self._engine = engine

    def __iter__(self) -> Iterator[memoryview]:
        chunk, rest = self._step(self._native).wait()
        while chunk is not None:
            yield chunk
            _release(chunk)
            chunk, rest = self._step(rest).wait()

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        chunk, rest = await self._step(self._native)
        while chunk is not None:
            yield chunk
            _release(chunk)
            chunk, rest = await self._step(rest)

    def _step(
        self, stream: _native.PullChunks
    ) -> Pending[tuple[memoryview | None, _native.PullChunks]]:
        return Pending(stream.next(), self._engine)


def _release(chunk: memoryview) -> None:
    # One that is still lent out goes back when that ends.
    with contextlib.suppress(BufferError):
        chunk.release()


class Transfers:
    """The methods by which a `Peer` or a `Call` reaches the memory behind a handle."""

    __slots__ = ()

    _engine: Engine
    _native: _native.Peer | _native.Request

    def pull(
        self, source: RemoteRead, into: B, *, timeout: float | None = None, detach: bool = False
    ) -> Pending[B]:
        """Copies all of `source` into the buffer `into`, and yields that buffer.

        A contiguous buffer may be longer; a strided view must be filled exactly. Leave it alone until
        the pull has ended. After one that failed, late bytes may still land in it.
        """
        native = self._native.remote().pull(source, into, terms(timeout, detach))
        return Pending(native, self._engine)

    def push(
        self, source: B, into: RemoteWrite, *, timeout: float | None = None, detach: bool = False
    ) -> Pending[B]:
        """Copies all of the buffer `source` to the start of `into`, and yields that buffer."""
        native = self._native.remote().push(source, into, terms(timeout, detach))
        return Pending(native, self._engine)

    def pull_chunks(self, source: RemoteRead, pool: Pool) -> PullChunks:
        """Streams `source` through the buffers of `pool`, whatever its size."""
        return PullChunks(self._native.remote().pull_chunks(source, pool._native), self._engine)
