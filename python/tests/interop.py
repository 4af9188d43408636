"""The positional RPCs that each language's test program serves and calls.

usage: interop.py server ADDR_FILE | interop.py client ADDRESS
"""

import signal
import sys

import petasos
from petasos import Engine, RemoteRead, RemoteWrite, Rpc, i32, i64, u8, u64

ADD = Rpc("interop.add", args=tuple[i32, i32], reply=i64)
GREET = Rpc("interop.greet", args=str, reply=str)
SUM = Rpc("interop.sum", args=RemoteRead, reply=u64)
FILL = Rpc("interop.fill", args=tuple[u8, RemoteWrite], reply=None)
FAIL = Rpc("interop.fail", args=None, reply=None)


def register(engine):
    pool = engine.pool(4, 1 << 18)

    def fill(call, args):
        byte, into = args
        call.push(bytes([byte]) * len(into), into).wait()

    def fail(call, args):
        raise petasos.Other("no luck")

    engine.register(ADD, lambda call, pair: pair[0] + pair[1])
    engine.register(GREET, lambda call, name: f"hello, {name}")
    engine.register(SUM, lambda call, data: sum(map(sum, call.pull_chunks(data, pool))))
    engine.register(FILL, fill)
    engine.register(FAIL, fail)


def serve(addr_file):
    with Engine(listen="tcp://127.0.0.1:0") as engine:
        register(engine)
        signal.signal(signal.SIGTERM, lambda *_: engine.shutdown(10))
        engine.write_addr_file(addr_file)
        engine.closed().wait()


def check(what, found, expected):
    if found != expected:
        sys.exit(f"{what} gave {found!r}, and not {expected!r}")


def call(addr):
    with Engine() as engine:
        peer = engine.peer(addr)
        check("add", peer.call(ADD, (2**31 - 1, 2**31 - 1)).wait(), 2**32 - 2)
        check("add", peer.call(ADD, (-50, 8)).wait(), -42)
        check("greet", peer.call(GREET, "Zoë").wait(), "hello, Zoë")
        # The small one travels inside the request.
        for size in [1000, 3_000_001]:
            data = (bytes(range(251)) * (size // 251 + 1))[:size]
            with engine.expose_read(data) as exposed:
                check("sum", peer.call(SUM, exposed.handle).wait(), sum(data))
            memory = bytearray(size)
            with engine.expose_write(memory) as exposed:
                check("fill", peer.call(FILL, (0xA5, exposed.handle)).wait(), None)
            check("the count after fill", memory.count(0xA5), size)
        try:
            failure = peer.call(FAIL).wait()
        except petasos.Other as error:
            failure = str(error), error.may_have_run
        check("fail", failure, ("no luck", True))
    print("ok")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["server", addr_file]:
            serve(addr_file)
        case ["client", addr]:
            call(addr)
        case _:
            sys.exit(__doc__)
