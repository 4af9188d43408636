"""The same with grpcio. Its messages are raw bytes, which spares it the cost of protobuf."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import work

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
CHUNK = 1 << 17


def serve(listen: str) -> None:
    values = np.ones(work.COUNT)

    def store(message: bytes, context: object) -> bytes:
        return np.frombuffer(message)[-1].tobytes()

    def store_chunks(chunks: Iterator[bytes], context: object) -> bytes:
        for index, chunk in enumerate(chunks):
            values[index * CHUNK : (index + 1) * CHUNK] = np.frombuffer(chunk)
        return values[-1].tobytes()

    methods = {
        "echo": grpc.unary_unary_rpc_method_handler(lambda message, context: message),
        "store": grpc.unary_unary_rpc_method_handler(store),
        "store_chunks": grpc.stream_unary_rpc_method_handler(store_chunks),
    }
    server = grpc.server(ThreadPoolExecutor(8), options=OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
    server.add_registered_method_handlers("bench", methods)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    work.announce_and_serve(f"127.0.0.1:{port}")
    server.stop(0).wait()


def echo(addr: str) -> None:
    with grpc.insecure_channel(addr, OPTIONS) as channel:
        work.time_echoes(channel.unary_unary("/bench/echo", _registered_method=True))


def array(addr: str) -> None:
    with grpc.insecure_channel(addr, OPTIONS) as channel:
        store = channel.unary_unary("/bench/store", _registered_method=True)
        work.time_arrays(lambda values: np.frombuffer(store(values.tobytes()))[0])


def chunks(addr: str) -> None:
    with grpc.insecure_channel(addr, OPTIONS) as channel:
        store = channel.stream_unary("/bench/store_chunks", _registered_method=True)

        def stream(values: work.Values) -> float:
            parts = (part.tobytes() for part in values.reshape(-1, CHUNK))
            return np.frombuffer(store(parts))[0]

        work.time_arrays(stream)


if __name__ == "__main__":
    {"serve": serve, "echo": echo, "array": array, "chunks": chunks}[sys.argv[1]](sys.argv[2])
