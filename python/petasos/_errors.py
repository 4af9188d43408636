"""The exceptions: a class for each kind of error, with the name that it has in Rust."""

from typing import Any


class Error(Exception):
    """A failure, with a text that names the operation, the peer and the likely cure.

    One that a handler raises reaches its caller as the same kind, with the same text.
    """

    may_have_run: bool = False
    """Whether the failed call may have taken effect. If not, it is safe to repeat."""

    vendor_code: int | None = None
    """The device's own error number, if a fabric reported one."""


class AppError(Error):
    """An error of the RPC's own type. A handler raises `AppError(value)`, and its caller gets that."""

    may_have_run = True

    @property
    def value(self) -> Any:
        """What the handler answered."""
        return self.args[0] if self.args else None


class Other(Error):
    """Anything else. A handler can raise it for an error of its own."""


class InvalidInput(Error, ValueError):
    """An address, setting or argument is not valid."""


class Unsupported(Error):
    """The transport or method is not available here."""


class Unreachable(Error, ConnectionError):
    """No link to the peer could be made."""


class Disconnected(Error, ConnectionError):
    """The link to the peer ended."""


class TimedOut(Error, TimeoutError):
    """The deadline passed."""


class Cancelled(Error):
    """The operation, or the call that it belongs to, was cancelled."""


class ShutDown(Error):
    """This engine, or the peer's, is shutting down or has closed."""


class Protocol(Error):
    """The peer broke the wire protocol."""


class VersionMismatch(Error):
    """The two sides have different versions of the wire protocol or of an RPC."""


class PermissionDenied(Error, PermissionError):
    """The peer is not admitted, or the memory is not exposed for this access."""


class UnknownRpc(Error):
    """The peer has no handler for the RPC."""


class Encoding(Error):
    """Arguments or a reply could not be encoded or decoded."""


class HandlerFailed(Error):
    """The handler raised an exception of no kind here, panicked, or ended without a reply."""


class TooLarge(Error):
    """A message is over the size limit."""


class Exhausted(Error):
    """Descriptors, memory or room in a queue ran out. Trying again later may work."""


class Revoked(Error):
    """The memory behind a handle was reclaimed, or its owner restarted."""


class OutOfRange(Error):
    """A range lies outside its memory."""


class Corrupted(Error):
    """The checksums of the two ends of a transfer differ."""


class Fabric(Error):
    """The fabric reported an error, or its ports do not fit together; see `vendor_code`."""


class Io(Error):
    """The operating system, a file or a device reported an error."""


class AlreadyExists(Error):
    """The address or RPC name is already taken."""


class WrongContext(Error):
    """It is not allowed here: a blocking wait in an async handler, or any use after `fork`."""


class Quarantined(Error):
    """Memory cannot be returned, because nothing proves that the peer has let go of it."""
