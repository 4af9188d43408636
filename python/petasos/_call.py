"""A call, as its handler sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ._memory import Transfers
from ._native import Request
from ._peer import Peer
from ._pending import Pending

if TYPE_CHECKING:
    from ._engine import Engine


class PeerInfo(NamedTuple):
    """What is known of a caller."""

    addr: str
    """Where it says that it listens. It is empty if it does not."""
    transport: str
    """The scheme of the transport in use, such as `shm`."""
    uid: int | None
    """Its effective user id, on transports where the kernel vouches for it."""
    pid: int | None
    """Its process id, on those transports."""


class Call(Transfers):
    """The call that a handler is serving: who made it, and how long they will wait.

    A handler is never interrupted: it sees its operations fail, or asks.
    """

    __slots__ = ("_engine", "_native")

    _native: Request

    def __init__(self, native: Request, engine: Engine) -> None:
        self._native = native
        self._engine = engine

    @property
    def engine(self) -> Engine:
        """The engine that is serving it."""
        return self._engine

    @property
    def caller(self) -> PeerInfo:
        """Who made it."""
        return PeerInfo(*self._native.caller())

    @property
    def peer(self) -> Peer:
        """The caller, to call back over the same link. It need not listen."""
        return Peer(self._native.peer(), self._engine)

    def remaining(self) -> float:
        """The seconds until its deadline."""
        return self._native.remaining()

    def check(self) -> None:
        """Raises if the work is no longer wanted: it is late, cancelled, or its engine is closing."""
        self._native.check()

    def cancelled(self) -> Pending[None]:
        """Ends when `check` would raise."""
        return Pending(self._native.cancelled(), self._engine)
