"""The definition of an RPC."""

from typing import TYPE_CHECKING, Any, Generic

from . import _native
from ._errors import Error, InvalidInput
from ._types import describe

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    A = TypeVar("A", default=Any)
    R = TypeVar("R", default=Any)
else:
    from typing import TypeVar

    A = TypeVar("A")
    R = TypeVar("R")


class Rpc(Generic[A, R]):
    """A remote procedure, which client and server each define. For a type checker it is `Rpc[A, R]`.

    With only a name, its arguments and its reply are ordinary values, and travel with the names of
    their fields. A dataclass then arrives as a dict, a tuple as a list, and a handle as bytes.

    Args:
        name: What it is known by.
        args: The annotation of its argument, which is checked on sending and made on receiving.
        reply: The same for its reply. If no type has `Any` in it, the RPC is called positionally, as
            C needs, and its handler serves callers of both kinds.
        error: The same for the value of an `AppError`, if its Rust definition has an error type.
        version: A server answers only the versions that it has registered.
        service: Which instance of its service it belongs to.
        named: Whether it is called with named fields even so. Its types can then gain fields.
        idempotent: Whether a retrying peer may repeat a call that may have run.
        max_calls: How many of its calls a server runs at once.
    """

    __slots__ = ("_name", "_native", "_service", "_version")

    def __init__(
        self,
        name: str,
        *,
        args: object = Any,
        reply: object = Any,
        error: object = Error,
        version: int = 1,
        service: int = 0,
        named: bool = False,
        idempotent: bool = False,
        max_calls: int | None = None,
    ) -> None:
        if not (0 <= version <= 0xFFFF and 0 <= service <= 0xFFFF):
            raise InvalidInput("the version and the service of an Rpc must be from 0 to 65535")
        if max_calls is not None and max_calls < 1:
            raise InvalidInput("max_calls must be 1 or more")
        types = describe(args), describe(reply), None if error is Error else describe(error)
        self._native = _native.Rpc(name, *types, version, service, named, idempotent, max_calls)
        self._name, self._version, self._service = name, version, service

    @property
    def name(self) -> str:
        """Its name."""
        return self._name

    def __repr__(self) -> str:
        return f"Rpc({self._name!r}, version={self._version}, service={self._service})"


def native_of(rpc: Rpc[Any, Any]) -> _native.Rpc:
    """The extension's form of what a program has passed as an RPC."""
    if not isinstance(rpc, Rpc):
        raise TypeError(f"this needs a petasos.Rpc, and not {type(rpc).__name__}")
    return rpc._native
