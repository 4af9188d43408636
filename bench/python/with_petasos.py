"""The benchmark's server and clients, with default settings, no declared reply and plain handlers."""

import sys

import numpy as np
import work
from petasos import Engine, RemoteRead, Rpc

ECHO = Rpc("bench.echo")
STORE = Rpc("bench.store", args=RemoteRead)


def serve(listen: str) -> None:
    values = np.ones(work.COUNT)
    with Engine(listen=listen) as engine:
        engine.register(ECHO, lambda call, message: message)
        engine.register(STORE, lambda call, source: call.pull(source, values).wait()[-1])
        work.announce_and_serve(engine.addr)


def echo(addr: str) -> None:
    with Engine() as engine:
        peer = engine.peer(addr)
        work.time_echoes(lambda message: peer.call(ECHO, message).wait())


def array(addr: str) -> None:
    with Engine() as engine:
        peer = engine.peer(addr)

        def store(values: work.Values) -> float:
            with engine.expose_read(values) as exposed:
                return peer.call(STORE, exposed.handle).wait()

        work.time_arrays(store)


if __name__ == "__main__":
    {"serve": serve, "echo": echo, "array": array}[sys.argv[1]](sys.argv[2])
