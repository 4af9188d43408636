"""Another engine, and calls to it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._context import terms
from ._memory import Transfers
from ._native import Peer as NativePeer
from ._pending import Pending
from ._rpc import A, R, Rpc, native_of

if TYPE_CHECKING:
    from ._engine import Engine


class Peer(Transfers):
    """Another engine. It connects on its first call, and again after its link has ended.

    Any thread may use it. A `timeout` is in seconds; without one, the engine's applies. What a handler
    starts inherits the deadline and the cancellation of its call, unless it has `detach` set.
    """

    __slots__ = ("_engine", "_native")

    _native: NativePeer

    def __init__(self, native: NativePeer, engine: Engine) -> None:
        self._native = native
        self._engine = engine

    def call(
        self,
        rpc: Rpc[A, R],
        args: A | None = None,
        *,
        timeout: float | None = None,
        detach: bool = False,
    ) -> Pending[R]:
        """Starts a call of `rpc`, which runs at most once. Several arguments go in a tuple."""
        native = self._native.call(native_of(rpc), args, terms(timeout, detach))
        return Pending(native, self._engine)

    def notify(
        self, rpc: Rpc[A, Any], args: A | None = None, *, timeout: float | None = None
    ) -> Pending[None]:
        """Calls `rpc` one way: this ends once the request has left, and is sent even if dropped."""
        return Pending(self._native.notify(native_of(rpc), args, terms(timeout)), self._engine)

    def ping(self, *, timeout: float | None = None) -> Pending[None]:
        """Makes a round trip, which any engine answers."""
        return Pending(self._native.ping(terms(timeout)), self._engine)

    def retrying(self) -> Peer:
        """The same peer, whose calls wait for their server, and try again until their deadline.

        A call is repeated only if it did not run, or its RPC is idempotent.
        """
        return Peer(self._native.retrying(), self._engine)
