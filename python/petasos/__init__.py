"""RPC and bulk transfer for HPC data services, over shared memory, TCP and RDMA fabrics.

An `Engine` makes calls, serves them, or both. An `Rpc` is what client and server share.

>>> greet = Rpc("example.greet")
>>> with Engine(listen="tcp://") as server, Engine() as client:
...     server.register(greet, lambda call, name: f"hello, {name}")
...     client.peer(server.addr).call(greet, "world").wait()
'hello, world'
"""

from ._call import Call, PeerInfo
from ._engine import Engine
from ._errors import (
    AlreadyExists,
    AppError,
    Cancelled,
    Corrupted,
    Disconnected,
    Encoding,
    Error,
    Exhausted,
    Fabric,
    HandlerFailed,
    InvalidInput,
    Io,
    Other,
    OutOfRange,
    PermissionDenied,
    Protocol,
    Quarantined,
    Revoked,
    ShutDown,
    TimedOut,
    TooLarge,
    UnknownRpc,
    Unreachable,
    Unsupported,
    VersionMismatch,
    WrongContext,
)
from ._memory import Exposed, Pool, PullChunks
from ._native import RemoteRead, RemoteReadWrite, RemoteWrite
from ._peer import Peer
from ._pending import Pending
from ._rpc import Rpc
from ._types import f32, f64, i8, i16, i32, i64, u8, u16, u32, u64

__all__ = [
    "AlreadyExists",
    "AppError",
    "Call",
    "Cancelled",
    "Corrupted",
    "Disconnected",
    "Encoding",
    "Engine",
    "Error",
    "Exhausted",
    "Exposed",
    "Fabric",
    "HandlerFailed",
    "InvalidInput",
    "Io",
    "Other",
    "OutOfRange",
    "Peer",
    "PeerInfo",
    "Pending",
    "PermissionDenied",
    "Pool",
    "Protocol",
    "PullChunks",
    "Quarantined",
    "RemoteRead",
    "RemoteReadWrite",
    "RemoteWrite",
    "Revoked",
    "Rpc",
    "ShutDown",
    "TimedOut",
    "TooLarge",
    "UnknownRpc",
    "Unreachable",
    "Unsupported",
    "VersionMismatch",
    "WrongContext",
    "f32",
    "f64",
    "i8",
    "i16",
    "i32",
    "i64",
    "u8",
    "u16",
    "u32",
    "u64",
]

# Tracebacks and pickles then show the names that programs use.
for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
